"""Products of 8-bit codes less their int32 zero points, as exact int32 sums."""

from collections.abc import Sequence

import numpy as np

from relayq.graph import build as b
from relayq.graph import compose
from relayq.graph.node import LayerInfo, Node, Window
from relayq.graph.ops import value_of


def matmul(x: Node, zero: Node, weights: Node, weight_zero: Node, info: LayerInfo | None) -> Node:
    (weights, weight_zero), depth = _signed(weights, weight_zero), x.shape[-1]

    def times(y: Node, info: LayerInfo | None = None) -> Node:
        column_totals = compose.ordered_matmul(_ones((1, depth), "uint8"), y)
        return _centred(compose.ordered_matmul(x, y, info), zero, column_totals)

    return _centred(times(weights, info), weight_zero, times(_ones((depth, 1), "int8")))


def conv(
    x: Node, zero: Node, weights: Node, weight_zero: Node, window: Window, groups: int, info: LayerInfo | None
) -> Node:
    weights, weight_zero = _signed(weights, weight_zero)

    def convolved(filters: Node, info: LayerInfo | None = None) -> Node:
        one_window = _ones((1, *window.span, x.shape[-1]), "uint8")
        filter_totals = b.conv(one_window, filters, window.without_padding(), groups)
        return _centred(b.conv(x, filters, window, groups, b.cast(zero, x.dtype), info), zero, filter_totals)

    summing = _ones((1 if groups == 1 else weights.shape[0], *weights.shape[1:]), "int8")
    return _centred(convolved(weights, info), weight_zero, convolved(summing))


def _signed(weights: Node, zero: Node) -> tuple[Node, Node]:
    """Kernels take int8 weights, so unsigned ones move down by 128 with their zero point."""
    if weights.dtype == "int8":
        return weights, zero
    lowered = b.cast(b.integer("isub", b.cast(weights, "int32"), 128), "int8")
    return lowered, b.integer("isub", zero, 128)


def _ones(shape: Sequence[int], dtype: str) -> Node:
    return compose.filled(shape, np.dtype(dtype).type(1))


def _centred(sums: Node, zero: Node, totals: Node) -> Node:
    """`sum(x (w - v))` is `sum(x w) - v sum(x)`. It is all in int32, which floats would round above 2^24."""
    if compose.is_constant(zero) and not value_of(zero).any():
        return sums
    return b.integer("isub", sums, b.integer("imul", totals, zero))
