"""From primitives to nodes that are ONNX ops."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from relayq.graph import Graph, Node, TensorType
from relayq.graph import build as b
from relayq.graph.build import Value
from relayq.graph.ops import value_of
from relayq.graph.sizes import bounds, is_open, most, sizes_in
from relayq.onnx_io.call import element_type
from relayq.onnx_io.idioms import idiom_ending_in
from relayq.onnx_io.patterns import ends
from relayq.onnx_io.rules.indexing import SCATTER_KINDS
from relayq.onnx_io.size_tensors import vector_of, with_sizes_computed

OPSET = 20  # the first that has Gelu


def to_onnx_ops(graph: Graph) -> Graph:
    """Expects `in_runtime_patterns`. No node states its result's first extent, so the batch may change."""
    translated: dict[Node, Node] = {}

    def translate(old: Node, node: Node) -> Node:
        if "onnx" in node.attrs:
            return Node(node.attrs["op"], node.inputs, node.type, node.attrs["onnx"], node.name)
        if node.op in ("input", "const", "opaque", "item"):
            return node
        is_fixed = not any(sizes_in((node.type, node.attrs.get("start"), node.attrs.get("starts"))))
        if node.op != "dequantize" and is_fixed and all(source.is_const for source in node.inputs):
            return b.const(value_of(node))
        if idiom := idiom_ending_in(old):
            scale = [np.ones(old.shape[-1])] if idiom.op == "LayerNormalization" else []
            result = onnx_node(idiom.op, old, translated[idiom.x], *scale, **idiom.attrs)
            return _mul(b.mul(result, idiom.factor))
        return (
            _RULES[node.op](node)
            if node.op in _RULES
            else onnx_node(node.op.capitalize(), node, *node.inputs)
        )

    return with_sizes_computed(
        graph.rewrite(lambda old, node: translated.setdefault(old, translate(old, node)))
    )


def onnx_node(op: str, like: Node, *inputs: Value, dtype: str = "", **attrs: Any) -> Node:
    """An ONNX op whose result is shaped as `like`. Lists among the inputs are int64, and numbers float32."""
    sources = tuple(vector_of(x) if isinstance(x, list) else b.as_node(x) for x in inputs)
    name = like.info.name if like.info else ""
    return Node(op, sources, TensorType(like.shape, dtype or like.dtype), attrs, name)


def _scalar(x: Node) -> float | None:
    return float(x.value.item()) if x.is_const and x.size == 1 else None


def _by_channel(y: Node, x: Node, axis: int) -> bool:
    return y.is_const and y.rank <= x.rank and y.size == x.shape[axis] == b.with_rank(y, x.rank).shape[axis]


def _add(node: Node) -> Node:
    """Constants that follow one another are added up, and a conv or a norm takes them as its bias."""
    x, y = node.inputs
    if y.is_const and x.op == "Add" and x.inputs[1].is_const and x.inputs[0].op == "MatMul":
        return onnx_node("Add", node, x.inputs[0], x.inputs[1].value + y.value)
    if x.op == "MatMul" and {each.rank for each in x.inputs} == {2} and _by_channel(y, x, -1):
        x = replace(x, op="Gemm")
    if x.op in ("Conv", "Gemm", "LayerNormalization") and _by_channel(y, x, 1 if x.op == "Conv" else -1):
        bias = y.value.ravel() + (x.inputs[2].value if len(x.inputs) > 2 else 0)
        return replace(x, inputs=(*x.inputs[:2], b.const(bias)))
    return onnx_node("Add", node, x, y)


def _mul(node: Node) -> Node:
    """Constants that follow one another are multiplied, and a norm takes them as its scale."""
    x, y = node.inputs
    if y.is_const and x.op == "Mul" and x.inputs[1].is_const and x.shape == node.shape:
        x, y = x.inputs[0], b.const(x.inputs[1].value * y.value)
    if y.is_const and x.shape == node.shape and np.allclose(y.value, 1, 0, 1e-6):
        return x
    if x.op == "LayerNormalization" and len(x.inputs) == 2 and _by_channel(y, x, -1):
        return replace(x, inputs=(x.inputs[0], b.const(x.inputs[1].value * y.value.ravel())))
    return onnx_node("Mul", node, x, y)


def _compare(node: Node) -> Node:
    above, below = (
        onnx_node("Cast", node, onnx_node(op, node, *node.inputs, dtype="bool"), to=element_type("float32"))
        for op in ("Greater", "Less")
    )
    return onnx_node("Sub", node, above, below)


def _scatter(node: Node) -> Node:
    x, indices, updates = node.inputs
    reduction = next(name for name, kind in SCATTER_KINDS.items() if kind == node.attrs["kind"])
    spread = onnx_node("Expand", updates, indices, list(updates.shape), dtype=indices.dtype)
    return onnx_node("ScatterElements", node, x, spread, updates, axis=1, reduction=reduction)


def _routine(node: Node) -> Node:
    """Those that a reduction of integers is made of."""
    if node.attrs["kind"] == "running_sum":
        return onnx_node("CumSum", node, *node.inputs, b.const(1, "int64"))
    assert node.attrs["kind"] == "largest" and node.shape[1] == 1
    places = onnx_node("ArgMax", node, *node.inputs, dtype="int64", axis=1)
    return onnx_node("Cast", node, places, to=element_type(node.dtype))


def _max(node: Node) -> Node:
    x, y = node.inputs
    return (
        onnx_node("Relu", node, x)
        if _scalar(y) == 0 and x.shape == node.shape
        else onnx_node("Max", node, x, y)
    )


def _min(node: Node) -> Node:
    x, y = node.inputs
    if x.op == "Relu" and (high := _scalar(y)) and high > 0 and x.shape == node.shape:
        return onnx_node("Clip", node, x.inputs[0], 0.0, high)
    return onnx_node("Min", node, x, y)


def _grid(node: Node, dtype: str) -> tuple[list[Node], dict[str, Any]] | None:
    """Scale and zero point as ONNX's inputs and attributes, if they are constant and vary along one axis."""
    if not all(each.is_const for each in node.inputs[1:]):
        return None
    scale, zero = np.broadcast_arrays(*(each.value for each in node.inputs[1:]))
    if (scale == scale.flat[0]).all() and (zero == zero.flat[0]).all():
        return [b.const(scale.flat[0]), b.const(zero.flat[0], dtype)], {}
    axis = int(np.argmax(scale.shape))
    if scale.shape[axis] != scale.size:
        return None
    return [b.const(scale.ravel()), b.const(zero.ravel(), dtype)], {"axis": node.rank - scale.ndim + axis}


def _quantize(node: Node) -> Node:
    (x, scale, zero), low, high = node.inputs, node.attrs["low"], node.attrs["high"]
    if grid := _grid(node, node.dtype):
        if high < np.iinfo(node.dtype).max:  # fewer than 8 bits
            x = onnx_node("Max", x, x, (low - zero.value) * scale.value)
            x = onnx_node("Min", x, x, (high - zero.value) * scale.value)
        return onnx_node("QuantizeLinear", node, x, *grid[0], **grid[1])
    steps = onnx_node("Round", x, onnx_node("Add", x, onnx_node("Div", x, x, scale), zero))
    return onnx_node("Cast", node, onnx_node("Clip", x, steps, low, high), to=element_type(node.dtype))


def _dequantize(node: Node) -> Node:
    codes, scale, zero = node.inputs
    if grid := _grid(node, codes.dtype):
        return onnx_node("DequantizeLinear", node, codes, *grid[0], **grid[1])
    values = onnx_node("Cast", node, codes, to=element_type("float32"))
    return onnx_node("Mul", node, onnx_node("Sub", node, values, zero), scale)


def _slice(node: Node) -> Node:
    x, cuts = node.inputs[0], []
    ranges = zip(node.attrs["starts"], node.attrs["steps"], node.shape, strict=True)
    for axis, (start, step, n) in enumerate(ranges):
        if (step, n) != (1, x.shape[axis]):
            end = start + n * step
            from_the_end = most(end, -1) - x.shape[axis]  # Going down, it may lie before the first element.
            cuts.append((start, end if step > 0 else from_the_end, axis, step))
    return onnx_node("Slice", node, x, *map(list, zip(*cuts, strict=True))) if cuts else x


def _broadcast(node: Node) -> Node:
    x = node.inputs[0]
    return onnx_node(
        "Expand", node, x, [1 if n == m else m for n, m in zip(x.shape, node.shape, strict=True)]
    )


def _select(node: Node) -> Node:
    condition, *branches = node.inputs
    return onnx_node("Where", node, onnx_node("Greater", condition, condition, 0.0, dtype="bool"), *branches)


def _reshape(node: Node) -> Node:
    """Runtimes do best with a constant shape, in which 0 keeps an extent and -1 stands for one more."""
    (x,), shape = node.inputs, list(node.shape)
    if not node.is_open:
        return onnx_node("Reshape", node, x, [-1, *shape[1:]][: node.rank])
    kept = [0 if is_open(n) and x.shape[axis : axis + 1] == (n,) else n for axis, n in enumerate(shape)]
    if sum(map(is_open, kept)) > 1 or bounds(node.size)[0] < 1:
        return onnx_node("Reshape", node, x, shape, allowzero=1)
    return onnx_node("Reshape", node, x, [-1 if is_open(n) else n for n in kept])


def _arange(node: Node) -> Node:
    start = node.attrs["start"]
    first, end = (onnx_node("Reshape", b.const(0, "int64"), [n], []) for n in (start, start + node.size))
    numbers = onnx_node("Range", node, first, end, b.const(1, "int64"), dtype="int64") if node.rank else first
    return onnx_node("Cast", node, numbers, to=element_type(node.dtype))


def _pad(node: Node) -> Node:
    x, fill = node.inputs
    scalar = b.const(fill.value.flat[0]) if fill.is_const else onnx_node("Reshape", fill, fill, [])
    return onnx_node("Pad", node, x, ends(node.attrs["padding"]), scalar)


def _same_operands(op: str, node: Node) -> Node:
    return onnx_node(op, node, *node.inputs)


# Any other primitive is the ONNX op of the same name.
_RULES: dict[str, Callable[[Node], Node]] = {
    **{f"i{op.lower()}": partial(_same_operands, op) for op in ("Add", "Sub", "Mul", "Div")},
    "arange": _arange,
    "icompare": _compare,
    "scatter": _scatter,
    "routine": _routine,
    "add": _add,
    "mul": _mul,
    "max": _max,
    "min": _min,
    "select": _select,
    "quantize": _quantize,
    "dequantize": _dequantize,
    "slice": _slice,
    "broadcast": _broadcast,
    "reshape": _reshape,
    "pad": _pad,
    "cast": lambda node: onnx_node("Cast", node, *node.inputs, to=element_type(node.dtype)),
    "transpose": lambda node: onnx_node("Transpose", node, *node.inputs, perm=node.attrs["axes"]),
    "concat": lambda node: onnx_node("Concat", node, *node.inputs, axis=node.attrs["axis"]),
    "gather": lambda node: onnx_node("Gather", node, *node.inputs, axis=node.attrs["axis"]),
    "reduce": lambda node: onnx_node(
        f"Reduce{node.attrs['kind'].capitalize()}", node, *node.inputs, list(node.attrs["axes"])
    ),
}
