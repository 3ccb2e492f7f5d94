// Reaches the CUDA code generator that libtvm.so contains, but does not register, when built without CUDA.
//
// The wheel ships no compiler headers, so the few classes used are declared here by name alone. That holds
// for one TVM version, which loader.py checks before this library is built or loaded.
#include <tvm/runtime/registry.h>

#include <string>

#pragma GCC visibility push(default)
namespace tvm {
struct GlobalVar : runtime::ObjectRef {};
namespace tir {
struct PrimFunc : runtime::ObjectRef {};
}  // namespace tir

namespace codegen {
struct CodeGenC {
  void DeclareFunction(const GlobalVar& name, const tir::PrimFunc& function);
  void AddFunction(const GlobalVar& name, const tir::PrimFunc& function);
};
struct CodeGenCUDA : CodeGenC {
  CodeGenCUDA();
  ~CodeGenCUDA();
  void Init(bool output_ssa);
  std::string Finish();
  alignas(16) char members[1 << 14];  // Several times the size of the real class.
};
}  // namespace codegen
}  // namespace tvm
#pragma GCC visibility pop

namespace {
using tvm::runtime::Array;
using tvm::runtime::ObjectRef;

std::string CudaSource(Array<ObjectRef> names, Array<ObjectRef> kernels) {
  tvm::codegen::CodeGenCUDA generator;
  generator.Init(/*output_ssa=*/false);
  for (size_t i = 0; i < names.size(); ++i) generator.DeclareFunction({names[i]}, {kernels[i]});
  for (size_t i = 0; i < names.size(); ++i) generator.AddFunction({names[i]}, {kernels[i]});
  return generator.Finish();
}
}  // namespace

TVM_REGISTER_GLOBAL("relayq.cuda_source").set_body_typed(CudaSource);
