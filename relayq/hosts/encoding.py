"""How a node of the graph is written as a call of a `relayq.<op>` op, the same in both hosts.

A call has up to three attributes, all text: its `signature`, its `attrs` as JSON, and its `name`.
"""

import functools
import re
from collections.abc import Mapping, Sequence
from typing import Any

from relayq.errors import RelayqError
from relayq.graph import Graph, Node, TensorType, codec
from relayq.graph.conditions import require_equal
from relayq.graph.ops import OPS
from relayq.graph.sizes import is_open
from relayq.quantizer import findings  # noqa: F401 (the codec must know what a module may store)

FORMAT_VERSION = 1

FLOAT_MARKERS = ("float_begin", "float_end")
"""Users place these in their own modules, where no signature is known yet."""

PRIMITIVES = tuple(op for op in OPS if op not in ("input", "const", "opaque", "item", "kernel", "counted"))

ORIGIN = "origin"
"""The attribute of a graph in which a host keeps the rest of the module that it was lifted from."""

_GRAPH_ATTRIBUTE = "relayq.graph"
_OPEN_INPUTS = "open_inputs"
_WHERE = " where "


def call_attributes(node: Node) -> dict[str, str]:
    attributes = {"signature": signature(node)}
    if node.attrs:
        attributes["attrs"] = codec.dumps(dict(node.attrs))
    if node.name:
        attributes["name"] = node.name
    return attributes


def read_value(op: str, operands: Any, attributes: Mapping[str, str]) -> Any:
    """What any call of relayq's stands for. The markers around a region stand for their operands."""
    if op == "plan":
        check_version(attributes["version"])
        return operands
    return operands[int(attributes["index"])] if op == "result" else read_node(op, operands, attributes)


def read_node(op: str, inputs: Sequence[Node], attributes: Mapping[str, str]) -> Node:
    """The inverse of `call_attributes`."""
    if "signature" not in attributes:
        return Node(op, tuple(inputs), inputs[0].type) if inputs[0].type else inputs[0]
    operands, result = parse_signature(attributes["signature"])
    if len(operands) != len(inputs) or not all(map(_is_of_type, inputs, operands)):
        raise RelayqError(
            f"relayq.{op} was made for `{attributes['signature']}`, but its operands are now {list(inputs)}. "
            "Change shapes and types before quantizing, not after."
        )
    attrs = codec.loads(attributes.get("attrs", "{}"))
    return Node(op, tuple(inputs), result, attrs, attributes.get("name", ""))


def signature(node: Node) -> str:
    """Such as `uint8[1,8], float32[] -> float32[1,8]`. Open sizes are `$0`, `$1`..., and follow as JSON."""
    opened = list(dict.fromkeys(n for each in (*node.inputs, node) for n in each.shape if is_open(n)))

    def shown(shape: Sequence[int]) -> str:
        return ",".join(f"${opened.index(n)}" if is_open(n) else str(n) for n in shape)

    *operands, result = (f"{each.dtype}[{shown(each.shape)}]" for each in (*node.inputs, node))
    return f"{', '.join(operands)} -> {result}" + (f"{_WHERE}{codec.dumps(opened)}" if opened else "")


def _is_of_type(node: Node, declared: TensorType) -> bool:
    """A host's op gives new symbols each time that it is lifted. This finds what they stood for."""
    if node.type is None or (node.rank, node.dtype) != (len(declared.shape), declared.dtype):
        return False
    return all(map(require_equal, node.shape, declared.shape))


@functools.lru_cache(maxsize=4096)
def parse_signature(text: str) -> tuple[tuple[TensorType, ...], TensorType]:
    types, _, stored = text.partition(_WHERE)
    opened = {f"${i}": size for i, size in enumerate(codec.loads(stored or "[]"))}
    *operands, result = (
        TensorType(tuple(opened.get(n) or int(n) for n in shape.split(",") if n), dtype)
        for dtype, shape in re.findall(r"(\w+)\[([$\d,]*)\]", types)
    )
    return tuple(operands), result


def check_version(version: Any) -> None:
    if int(version) != FORMAT_VERSION:
        raise RelayqError("This module was quantized by another version of relayq. Quantize it again.")


def write_graph_attributes(mod: Any, graph: Graph) -> Any:
    """Store in the module what its calls cannot hold, such as the layer table's rows for stock calls."""
    stored = {name: value for name, value in graph.attrs.items() if name != ORIGIN}
    if opened := [(node.name, node.type) for node in graph.inputs if node.is_open]:
        stored[_OPEN_INPUTS] = opened
    if layers := _opaque_layers(graph):
        stored["opaque_layers"] = [node.info for node in layers]
    return mod.with_attr(_GRAPH_ATTRIBUTE, codec.dumps(stored))


def stored_attributes(mod: Any) -> dict[str, Any]:
    return codec.loads(str(mod.attrs.get(_GRAPH_ATTRIBUTE, "{}")))


def stored_input_types(mod: Any) -> dict[str, TensorType]:
    """Those with open sizes, by name. A host's types have no room for bounds."""
    return dict(stored_attributes(mod).get(_OPEN_INPUTS, ()))


def read_graph_attributes(mod: Any, graph: Graph) -> Graph:
    stored = stored_attributes(mod)
    stored.pop(_OPEN_INPUTS, None)
    layers, rows = _opaque_layers(graph), stored.pop("opaque_layers", ())
    if layers and len(layers) == len(rows):
        row = dict(zip(layers, rows, strict=True))
        graph = graph.rewrite(lambda old, node: node.with_attrs(info=row[old]) if old in row else node)
    return Graph(graph.inputs, graph.outputs, {**stored, **graph.attrs})


def _opaque_layers(graph: Graph) -> list[Node]:
    return [node for node in graph.nodes if node.op == "opaque" and node.info]
