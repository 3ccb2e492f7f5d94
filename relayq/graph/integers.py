"""Arithmetic on integers of up to 64 bits, and the lookups whose indices take some. Results wrap as in C."""

import math
from collections.abc import Callable

from relayq.graph import build as b
from relayq.graph import compose
from relayq.graph.node import Node

TYPES = ("int8", "uint8", "int16", "uint16", "int32", "int64")
EXACT_IN_FLOAT32 = 2**24


def compare(x: Node, y: Node) -> Node:
    """As float32: -1, 0 or 1 if `x` is below, at or above `y`."""
    return b.integer("icompare", _widened(x), _widened(y))


def _widened(x: Node) -> Node:
    return x if x.dtype == "int64" else b.cast(x, "int32")


def _remainder(x: Node, y: Node) -> Node:
    """It has the sign of `x`."""
    return b.integer("isub", x, b.integer("imul", b.integer("idiv", x, y), y))


def _rounds_up(remainder: Node, y: Node) -> Node:
    """Positive where the truncated quotient is above the true one: the remainder and `y` differ in sign."""
    return b.mul(b.mul(b.integer("icompare", remainder, 0), b.integer("icompare", y, 0)), -1.0)


def _floor_remainder(x: Node, y: Node) -> Node:
    """It has the sign of `y`."""
    remainder = _remainder(x, y)
    return b.select(_rounds_up(remainder, y), b.integer("iadd", remainder, y), remainder)


def _floor_quotient(x: Node, y: Node) -> Node:
    quotient = b.integer("idiv", x, y)
    return b.select(_rounds_up(_remainder(x, y), y), b.integer("isub", quotient, 1), quotient)


_BINARY: dict[str, Callable[[Node, Node], Node]] = {
    "add": lambda x, y: b.integer("iadd", x, y),
    "sub": lambda x, y: b.integer("isub", x, y),
    "mul": lambda x, y: b.integer("imul", x, y),
    "div": lambda x, y: b.integer("idiv", x, y),
    "floor_div": _floor_quotient,
    "mod": _remainder,
    "floor_mod": _floor_remainder,
    "max": lambda x, y: b.select(compare(x, y), x, y),
    "min": lambda x, y: b.select(compare(x, y), y, x),
}


def binary(op: str, x: Node, y: Node) -> Node:
    """One of `_BINARY`, on operands of one type."""
    return b.cast(_BINARY[op](_widened(x), _widened(y)), x.dtype)


def arg_extreme(kind: str, x: Node, axis: int, last: bool = False) -> Node:
    """The int64 place of the first or `last` "max" or "min" along a float32 axis, which stays."""
    count, extreme = x.shape[axis], b.reduce(kind, x, [axis])
    shortfall = b.sub(extreme, x) if kind == "max" else b.sub(x, extreme)
    places = compose.along(b.arange(0, (count,), "float32"), axis, x.rank)
    candidates = b.elementwise("select", shortfall, -1 if last else count, places)
    return b.cast(b.reduce("max" if last else "min", candidates, [axis]), "int64")


def in_range(indices: Node, extent: int) -> Node:
    """Indices as int32 from 0 on. Looking them up counts negative ones from the end, and checks the rest."""
    return b.gather(b.arange(0, (extent,), "int32"), indices)


def flat_index(coordinates: Node, extents: tuple[int, ...]) -> Node:
    """The row-major places among `extents`, for coordinates along the last axis. That axis goes."""
    columns = [
        b.reshape(b.slice_axis(coordinates, -1, i, i + 1), coordinates.shape[:-1])
        for i in range(len(extents))
    ]
    if len(columns) == 1:
        return columns[0]
    flat = in_range(columns[0], extents[0])
    for column, extent in zip(columns[1:], extents[1:], strict=True):
        flat = b.integer("iadd", b.integer("imul", flat, extent), in_range(column, extent))
    return flat


def element_places(shape: tuple[int, ...], indices: Node, axis: int) -> Node:
    """The row-major place in `shape` of each element of `indices`, once its value replaces its `axis`."""
    places = b.integer("imul", in_range(indices, shape[axis]), math.prod(shape[axis + 1 :]))
    for other, count in enumerate(indices.shape):
        if other != axis and count > 1:
            starts = b.integer("imul", b.arange(0, (count,), "int32"), math.prod(shape[other + 1 :]))
            places = b.integer("iadd", places, compose.along(starts, other, len(shape)))
    return places
