"""Sorting, and the reductions that the `reduce` primitive lacks, for floats and integers alike."""

import math
from collections.abc import Sequence

from relayq.graph import build as b
from relayq.graph import compose, integers, routines
from relayq.graph.conditions import require_at_least
from relayq.graph.node import Node


def ranked(x: Node, count: int, descending: bool = True) -> Node:
    """The places of the first `count` along the last axis, once it is sorted. A NaN is the largest."""
    if x.dtype == "float32":
        x = b.elementwise("select", b.add(b.elementwise("abs", x), 1.0), x, math.inf)
        return routines.largest(x if descending else b.mul(x, -1.0), count)
    x = x if x.dtype == "int64" else b.cast(x, "int32")
    return routines.largest(x if descending else b.integer("isub", b.const(-1, x.dtype), x), count)


def taken_along(x: Node, places: Node, axis: int = -1) -> Node:
    """`np.take_along_axis`."""
    return b.gather(b.reshape(x, (x.size,)), integers.element_places(x.shape, places, axis % x.rank))


def running(kind: str, x: Node, axis: int, exclusive: bool = False, reverse: bool = False) -> Node:
    """The "sum" or "product" so far. An `exclusive` one leaves out the element itself."""
    axis, step = axis % x.rank, -1 if reverse else 1
    wide = x if x.dtype in ("float32", "int64") else b.cast(x, "int32")
    totals = routines.running(kind, b.slice_axis(wide, axis, None, None, step), axis)
    if exclusive:
        shifted = b.pad(totals, [(int(i == axis), 0) for i in range(x.rank)], int(kind == "product"))
        totals = b.window_of(shifted, axis, 0, x.shape[axis])
    return b.cast(b.slice_axis(totals, axis, None, None, step), x.dtype)


def reduced(kind: str, x: Node, axes: Sequence[int]) -> Node:
    """The "sum", "product", "max" or "min" over `axes`, which stay with extent 1."""
    if x.dtype == "float32" and kind != "product":
        return b.reduce(kind, x, axes)
    for axis in axes:
        rows = compose.move_axis(x, axis, -1)
        if kind in ("max", "min"):
            require_at_least(rows.shape[-1], 1)
            result = taken_along(rows, ranked(rows, 1, descending=kind == "max"))
        else:
            padded = b.pad(rows, [*[(0, 0)] * (x.rank - 1), (1, 0)], int(kind == "product"))
            result = b.window_of(running(kind, padded, -1), x.rank - 1, rows.shape[-1], 1)
        x = compose.move_axis(result, -1, axis)
    return x
