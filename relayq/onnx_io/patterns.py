"""Bring a calibrated graph to the patterns that other runtimes turn into 8-bit kernels.

It is not simplified again: they expect each QuantizeLinear right before its DequantizeLinear. Convs and pools
become ONNX's own, as opaque nodes with an `op` and its `onnx` attributes.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from relayq.graph import Graph, Node, TensorType, Window, compose
from relayq.graph import build as b
from relayq.graph.ops import value_of
from relayq.graph.sizes import is_open
from relayq.graph.verify import Form, gives
from relayq.passes.attention import is_softmax_sum
from relayq.passes.commute import is_zero, same_value
from relayq.passes.simplify import simplify
from relayq.passes.transposes import cancel_transposes


@gives(Form.SIMULATED)
def in_runtime_patterns(graph: Graph) -> Graph:
    """One grid an activation, and channel-first convs and pools, unless they are products or reductions."""
    for rules in (_GRID_RULES, _LAYOUT_RULES):
        graph = graph.rewrite(partial(_by_rule, rules))
    return cancel_transposes(graph)


def _by_rule(rules: Mapping[str, Callable[[Node], Node]], _: Node, node: Node) -> Node:
    return rules[node.op](node) if node.op in rules else node


def ends(padding: Sequence[Sequence[int]]) -> list[int]:
    """Pairs of `(before, after)` in ONNX's order."""
    return [sides[end] for end in (0, 1) for sides in padding]


def _onnx_op(op: str, like: Node, shape: Sequence[int], *inputs: Node, **attrs: Any) -> Node:
    name = like.info.name if like.info else ""
    return Node("opaque", inputs, TensorType(tuple(shape), like.dtype), {"op": op, "onnx": attrs}, name)


def _channel_first(op: str, node: Node, *others: Node, **attrs: Any) -> Node:
    shape = (node.shape[0], node.shape[-1], *node.shape[1:-1])
    x = compose.channels_first(node.inputs[0])
    return compose.channels_last(_onnx_op(op, node, shape, x, *others, **attrs))


def _window(window: Window) -> dict[str, Any]:
    dilations = {"dilations": window.dilation} if max(window.dilation) > 1 else {}
    return {"kernel_shape": window.size, "strides": window.strides, "pads": ends(window.padding), **dilations}


def _rearranged(weights: Node, move: Callable[[Node], Node]) -> Node:
    """Constant weights are moved now, so that their DequantizeLinear feeds the layer directly."""
    return simplify(Graph((), (move(weights),))).outputs[0] if compose.is_weights(weights) else move(weights)


def _padded_apart(node: Node) -> Node:
    """A conv or pool whose padding is an op before it."""
    (x, *others), window = node.inputs, node.attrs["window"]
    padded = b.pad(x, [(0, 0), *window.padding, (0, 0)], others[-1])
    return node.with_inputs([padded, *others]).with_attrs(window=window.without_padding())


def _without_count(node: Node) -> Node:
    """An average of open size was multiplied by its count, which this division undoes."""
    x, count = node.inputs
    is_undone = x.op == "mul" and count.op == x.inputs[1].op == "arange" and count.attrs == x.inputs[1].attrs
    return x.inputs[0] if is_undone and count.size == x.inputs[1].size == 1 else node


def _conv_layout(node: Node) -> Node:
    node = _padded_apart(node) if any(map(is_open, node.attrs["window"].padding)) else node
    x, weights, _ = node.inputs
    window, groups = node.attrs["window"], node.attrs["groups"]
    # With a symbolic batch, OpenVINO 2026.5 drops a Mul that follows a conv of a single pixel.
    is_product = math.prod(x.shape[1:-1]) == window.taps == groups == 1 and not window.padded
    if node.info and node.info.op.startswith("conv") and not is_product:
        filters = _rearranged(weights, compose.channels_first)
        return _channel_first("Conv", node, filters, group=groups, **_window(window))
    shape = (*weights.shape[: weights.rank - x.rank + 1], x.shape[-1])
    matrix = _rearranged(weights, lambda each: compose.move_axis(b.reshape(each, shape), -1, -2))
    return _onnx_op("MatMul", node, node.shape, x, matrix)


def _pool_layout(node: Node) -> Node:
    x, window, kind = node.inputs[0], node.attrs["window"], node.attrs["kind"]
    if kind == "sum" and window == Window.of(x.shape[1:-1]):
        return b.mul(_channel_first("GlobalAveragePool", node), window.taps)
    extents = zip(window.size, x.shape[1:-1], node.shape[1:-1], strict=True)
    if not window.padded and all(k == n or (k, m) == (1, n) for k, n, m in extents):
        return b.reduce(kind, x, [axis for axis, k in enumerate(window.size, 1) if k > 1])
    if any(max(sides) >= k for sides, k in zip(window.padding, window.size, strict=True)):
        node, window = _padded_apart(node), window.without_padding()
    if kind == "max":
        return _channel_first("MaxPool", node, **_window(window))
    return b.mul(_channel_first("AveragePool", node, count_include_pad=1, **_window(window)), window.taps)


def _look_up_codes(node: Node) -> Node:
    """Gather a table's 8-bit rows, and dequantize only those."""
    table, indices = node.inputs
    if table.op != "dequantize" or not table.inputs[0].is_const:
        return node
    codes, scale, _ = table.inputs
    scales = b.const(np.broadcast_to(scale.value, (len(codes.value), 1)).ravel())
    rows = b.cast(b.gather(codes, indices), "float32")
    return b.mul(rows, b.reshape(b.gather(scales, indices), (*indices.shape, 1)))


def _on_one_grid(node: Node) -> Node:
    """Runtimes take one scale and zero point for an activation, so those by channel become arithmetic."""
    codes, scale, zero = node.inputs
    if codes.op != "quantize" or not (scale.is_const and zero.is_const) or scale.size == zero.size == 1:
        return node
    shift = zero.value - zero.value.min()
    steps = b.mul(codes.inputs[0], 1 / scale.value)
    steps = _round_trip(b.add(steps, shift) if shift.any() else steps, codes)
    return b.mul(b.add(steps, -shift) if shift.any() else steps, scale)


def _round_trip(steps: Node, like: Node) -> Node:
    """Round to whole steps, with the type, the limits and the lowest zero point of a `quantize`."""
    zero = like.inputs[2].value.min()
    return b.dequantize(b.quantize(steps, 1.0, zero, like.dtype, **like.attrs), 1.0, zero)


def _absorbed_scales(node: Node) -> Node:
    x, divisor = node.inputs
    return x.inputs[0] if x.op == "mul" and same_value(x.inputs[1], divisor) else node


def _reading_codes(conv: Node) -> Node:
    """Move what `_on_one_grid` left between a DequantizeLinear and its conv into the conv."""
    (x, weights, fill), window = conv.inputs, conv.attrs["window"]
    if weights.op != "dequantize" or not weights.inputs[0].is_const or weights.rank > x.rank:
        return conv
    if x.op == "mul" and x.inputs[1].is_const and x.inputs[1].rank == weights.shape[-1] == 1:
        (x, scale), (codes, own_scale, _) = x.inputs, weights.inputs
        by_filter = scale.value.repeat(conv.shape[-1] // scale.size).reshape(-1, *[1] * (x.rank - 1))
        weights = b.dequantize(codes, own_scale.value * by_filter)
    if x.op == "add" and x.inputs[0].op == "dequantize":
        x, shift = x.inputs
        if window.padded:  # with each channel's zero point, which only a Pad before the shift can give
            codes, window = x.inputs[0], window.without_padding()
            steps, opposite = codes.inputs[0].inputs
            steps = b.add(b.pad(steps, [(0, 0), *conv.attrs["window"].padding, (0, 0)]), opposite)
            x = _round_trip(steps, codes)
        level = b.broadcast(shift, (1, *window.span, x.shape[-1]))
        bias = value_of(b.conv(level, weights, window, conv.attrs["groups"]))
        return b.add(conv.with_inputs([x, weights, fill]).with_attrs(window=window), bias.ravel())
    return conv.with_inputs([x, weights, fill])


def _within_limits(node: Node) -> Node:
    """Runtimes fuse a relu or a cap only if the rounding after it does the same, so here it is made to."""
    codes, scale, zero = node.inputs
    if codes.op != "quantize" or not (scale.is_const and zero.is_const) or scale.size * zero.size > 1:
        return node
    x, low, high = codes.inputs[0], codes.attrs["low"], codes.attrs["high"]
    cap = (
        x.inputs[1].value.item()
        if x.op == "min" and x.inputs[1].is_const and x.inputs[1].size == 1
        else math.inf
    )
    relu = x.inputs[0] if cap < math.inf else x
    if not (relu.op == "max" and is_zero(relu.inputs[1]) and zero.value.item() == low and cap > 0):
        return node
    step = min(scale.value.item(), cap / (high - low))
    return b.dequantize(b.quantize(relu.inputs[0], step, zero, codes.dtype, low, high), step, zero)


def _normalize_first(node: Node) -> Node:
    """`(e @ v) * (c / sum(e))` as `((e / sum(e)) @ v) * c`, in which runtimes see a softmax."""
    product, factor = node.inputs
    if product.op != "conv" or factor.op != "div" or not is_softmax_sum(factor.inputs[1]):
        return node
    (e, *others), (numerator, total) = product.inputs, factor.inputs
    if total.inputs[0] is not e:
        return node
    source = e.inputs[0] if e.op == "reshape" else e
    probabilities = b.reshape(b.mul(source, b.div(1.0, b.reduce("sum", source, [-1]))), e.shape)
    return b.mul(product.with_inputs([probabilities, *others]), numerator)


_GRID_RULES = {
    "dequantize": lambda node: _on_one_grid(_within_limits(node)),
    "div": _absorbed_scales,
    "conv": _reading_codes,
    "gather": _look_up_codes,
    "mul": _normalize_first,
}
_LAYOUT_RULES = {"div": _without_count, "conv": _conv_layout, "pool": _pool_layout}
