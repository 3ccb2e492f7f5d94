// The wheel's runtime/metadata.h includes this header, which the wheel lacks. The plugin never uses a Span.
#pragma once

namespace tvm::support {
template <class Element, class Value>
struct Span {
  Span(Element*, Element*) {}
};
}  // namespace tvm::support
