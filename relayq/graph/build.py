"""Constructors of the primitive ops. They infer the result's type, and return the input if nothing changes.

Everything is channel-last: `[samples, *spatial, channels]`. Arithmetic is float32. `compose` builds the
operators that frameworks have out of these.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from relayq.graph import conditions
from relayq.graph.node import LayerInfo, Node, Shape, TensorType, Window
from relayq.graph.sizes import ceil_div, exact_quotient, is_open, least, most, whole

Value = Node | ArrayLike

INT8_TYPES = ("uint8", "int8")


class Misfit(Exception):
    """The operands given to a constructor do not go together."""


def _require(condition: object, reason: str) -> None:
    if not condition:
        raise Misfit(reason)


def _node(op: str, inputs: Sequence[Node], shape: Sequence[int], dtype: str, **attrs: Any) -> Node:
    return Node(op, tuple(inputs), TensorType(tuple(map(whole, shape)), dtype), attrs)


def placeholder(name: str, shape: Sequence[int], dtype: str = "float32") -> Node:
    return replace(_node("input", (), shape, dtype), name=name)


def const(value: ArrayLike, dtype: str | None = None, name: str = "") -> Node:
    array = np.asarray(value, dtype)
    return Node("const", (), TensorType(array.shape, array.dtype.name), {"value": array}, name)


def as_node(value: Value, dtype: str = "float32") -> Node:
    if isinstance(value, Node):
        return value
    return arange(value, (), dtype) if is_open(value) else const(value, dtype)  # type: ignore[arg-type]


def arange(start: int, shape: Shape, dtype: str) -> Node:
    """Whole numbers from `start` on, as a scalar or a vector. This is how an open size becomes a value."""
    if not is_open((start, *shape)):
        return const(np.arange(start, start + math.prod(shape)).reshape(shape), dtype)
    return _node("arange", [], shape, dtype, start=start)


def common_shape(*shapes: Sequence[int]) -> Shape:
    """`np.broadcast_shapes`.

    An open size is never stretched: it must equal the others, if it is not beside 1.
    """
    rank, common = max(map(len, shapes)), []
    for extents in zip(*((1,) * (rank - len(shape)) + tuple(shape) for shape in shapes), strict=True):
        first, *others = [n for n in dict.fromkeys(extents) if n != 1] or [1]
        if not all(conditions.require_equal(first, n) for n in others):
            raise Misfit(f"the shapes {', '.join(str(list(shape)) for shape in shapes)} do not broadcast")
        common.append(min((first, *others), key=lambda n: len(str(n))))
    return tuple(common)


def conformed(x: Node, shape: Sequence[int]) -> Node:
    """`x` with the extents of `shape` in place of those that a condition makes equal to them."""
    extents = [n if n == 1 else m for n, m in zip(x.shape, shape[len(shape) - x.rank :], strict=True)]
    if tuple(extents) == x.shape:
        return x
    _require(all(map(conditions.require_equal, x.shape, extents)), f"{x} cannot be {list(shape)}")
    return _node("slice", [x], extents, x.dtype, starts=(0,) * x.rank, steps=(1,) * x.rank)


def _broadcasting(op: str, inputs: Sequence[Node], dtype: str) -> Node:
    shape = common_shape(*(x.shape for x in inputs))
    return _node(op, [conformed(x, shape) for x in inputs], shape, dtype)


def elementwise(op: str, *operands: Value) -> Node:
    """Any float32 op of the table, on operands that broadcast."""
    inputs = [as_node(operand) for operand in operands]
    _require(all(node.dtype == "float32" for node in inputs), f"{op} takes float32, not {inputs}")
    return _broadcasting(op, inputs, "float32")


def add(a: Value, b: Value) -> Node:
    return elementwise("add", a, b)


def sub(a: Value, b: Value) -> Node:
    return elementwise("sub", a, b)


def mul(a: Value, b: Value) -> Node:
    return elementwise("mul", a, b)


def div(a: Value, b: Value) -> Node:
    return elementwise("div", a, b)


def maximum(a: Value, b: Value) -> Node:
    return elementwise("max", a, b)


def minimum(a: Value, b: Value) -> Node:
    return elementwise("min", a, b)


def integer(op: str, a: Node, b: Value) -> Node:
    """Any integer op of the table, on two int32 or two int64 operands that broadcast."""
    b = as_node(b, a.dtype)
    _require(a.dtype == b.dtype in ("int32", "int64"), f"{op} takes two int32 or int64, not {a} and {b}")
    return _broadcasting(op, [a, b], "float32" if op == "icompare" else a.dtype)


def select(condition: Node, positive: Node, otherwise: Node) -> Node:
    """`np.where(condition > 0, positive, otherwise)`, for values of any one type."""
    return _broadcasting("select", [condition, positive, otherwise], positive.dtype)


def cast(x: Node, dtype: str) -> Node:
    """A C-style conversion between float16, float32 and the integer types."""
    return x if x.dtype == dtype else _node("cast", [x], x.shape, dtype)


def narrow(x: Node, dtype: str) -> Node:
    """float32 to 8 bits: round half to even, and saturate."""
    return _node("narrow", [x], x.shape, dtype)


def quantize(
    x: Node, scale: Value, zero: Value, dtype: str = "uint8", low: int | None = None, high: int | None = None
) -> Node:
    """`clip(round(x / scale + zero), low, high)`. `scale` > 0 and the whole-numbered `zero` are float32."""
    limits = np.iinfo(dtype)
    low, high = int(limits.min if low is None else low), int(limits.max if high is None else high)
    return _node("quantize", [x, as_node(scale), as_node(zero)], x.shape, dtype, low=low, high=high)


def dequantize(codes: Node, scale: Value, zero: Value = 0.0) -> Node:
    """`(codes - zero) * scale`. Constant 8-bit codes under it are never folded into floats."""
    return _node("dequantize", [codes, as_node(scale), as_node(zero)], codes.shape, "float32")


def identity(op: str, x: Node, **attrs: Any) -> Node:
    """A `mark`, `float_begin` or `float_end`."""
    return Node(op, (x,), x.type, attrs)


def reshape(x: Node, shape: Sequence[int]) -> Node:
    """One extent may be -1."""
    known = math.prod(n for n in shape if n != -1)
    shape = tuple(x.size // known if n == -1 else whole(n) for n in shape)
    if math.prod(shape) != x.size:
        x = _of_size(x, shape)
    if x.op == "reshape":
        x = x.inputs[0]
    return x if shape == x.shape else _node("reshape", [x], shape, x.dtype)


def _of_size(x: Node, shape: Shape) -> Node:
    """`x` with as many elements as `shape`, if a condition on one of its open extents can give it that."""
    size = math.prod(shape)
    for axis, extent in enumerate(x.shape):
        wanted = exact_quotient(size, x.size // extent) if is_open(extent) else None
        if wanted is not None:
            return conformed(x, (*x.shape[:axis], wanted, *x.shape[axis + 1 :]))
    _require(is_open((size, x.size)), f"cannot reshape {x} to {shape}")
    return conformed(reshape(x, (x.size,)), (size,))


def transpose(x: Node, axes: Sequence[int]) -> Node:
    axes = tuple(int(axis) % x.rank for axis in axes)
    shape = [x.shape[axis] for axis in axes]
    if x.op == "transpose":
        x, axes = x.inputs[0], tuple(x.attrs["axes"][axis] for axis in axes)
    return x if axes == tuple(range(x.rank)) else _node("transpose", [x], shape, x.dtype, axes=axes)


def strided_slice(x: Node, slices: Sequence[slice]) -> Node:
    """`x[slices]`, by Python's rules."""
    padded = [*slices, *[slice(None)] * (x.rank - len(slices))]
    kept = [_kept(n, part) for n, part in zip(x.shape, padded, strict=True)]
    if all(
        (start, count) == (0, n) and (step == 1 or n == 1)
        for (start, step, count), n in zip(kept, x.shape, strict=True)
    ):
        return x
    starts, steps, shape = zip(*kept, strict=True)
    return _node("slice", [x], shape, x.dtype, starts=starts, steps=steps)


def _kept(extent: int, part: slice) -> tuple[int, int, int]:
    """The start, the step and the number of the elements that a slice keeps."""
    step = int(part.step or 1)
    first, last = (0, extent) if step > 0 else (-1, extent - 1)

    def clamped(end: int | None, otherwise: int) -> int:
        if end is None:
            return otherwise
        if end < 0:
            conditions.require_at_least(-1, end)
            return most(whole(end) + extent, first)
        conditions.require_at_least(end, 0)
        return least(whole(end), last)

    start, stop = (
        (clamped(part.start, first), clamped(part.stop, last))
        if step > 0
        else (clamped(part.start, last), clamped(part.stop, first))
    )
    return start, step, most(ceil_div(stop - start, step), 0)


def window_of(x: Node, axis: int, start: int, count: int, step: int = 1) -> Node:
    """A slice along one axis that the caller knows to lie within it."""

    def along(others: Sequence[int], own: int) -> Shape:
        return (*others[:axis], own, *others[axis + 1 :])

    starts, steps = along((0,) * x.rank, start), along((1,) * x.rank, step)
    return _node("slice", [x], along(x.shape, count), x.dtype, starts=starts, steps=steps)


def slice_axis(x: Node, axis: int, start: int | None, stop: int | None, step: int = 1) -> Node:
    return strided_slice(x, [*[slice(None)] * (axis % x.rank), slice(start, stop, step)])


def broadcast(x: Node, shape: Sequence[int]) -> Node:
    shape = common_shape(x.shape, tuple(map(whole, shape)))
    x = conformed(x, shape)
    return x if shape == x.shape else _node("broadcast", [with_rank(x, len(shape))], shape, x.dtype)


def with_rank(x: Node, rank: int) -> Node:
    """Add the leading axes that broadcasting implies."""
    return reshape(x, (1,) * (rank - x.rank) + x.shape)


def pad(x: Node, padding: Sequence[Sequence[int]], fill: Value = 0) -> Node:
    """A `(before, after)` pair an axis, none negative. `fill` broadcasts; padded axes must not vary it."""
    sides = tuple((whole(before), whole(after)) for before, after in padding)
    shape = tuple(n + sum(pair) for n, pair in zip(x.shape, sides, strict=True))
    return x if shape == x.shape else _node("pad", [x, as_node(fill, x.dtype)], shape, x.dtype, padding=sides)


def concat(pieces: Sequence[Node], axis: int) -> Node:
    axis %= pieces[0].rank
    shape = list(pieces[0].shape)
    shape[axis] = sum(piece.shape[axis] for piece in pieces)
    pieces = [piece for piece in pieces if piece.shape[axis]] or pieces[:1]
    pieces = [conformed(x, [*shape[:axis], x.shape[axis], *shape[axis + 1 :]]) for x in pieces]
    return pieces[0] if len(pieces) == 1 else _node("concat", pieces, shape, pieces[0].dtype, axis=axis)


def gather(x: Node, indices: Node, axis: int = 0) -> Node:
    """`np.take`. Negative indices count from the end. Any other out of range is an error when it runs."""
    axis %= x.rank
    conditions.require_at_least(x.shape[axis], least(indices.size, 1))
    shape = x.shape[:axis] + indices.shape + x.shape[axis + 1 :]
    return _node("gather", [x, indices], shape, x.dtype, axis=axis)


def scatter(x: Node, indices: Node, updates: Node, kind: str = "replace") -> Node:
    """`x` with `updates[i, j, k]` put at `[i, indices[i, j, k], k]`, in order of `j`. `indices` broadcasts.

    Indices count as those of `gather` do. A `kind` of "sum", "product", "max" or "min" combines the values.
    """
    return _node("scatter", [x, with_rank(indices, 3), updates], x.shape, x.dtype, kind=kind)


def reduce(kind: str, x: Node, axes: Sequence[int]) -> Node:
    """The float32 "sum", "max" or "min" over `axes`, which stay with extent 1."""
    axes = tuple(sorted({axis % x.rank for axis in axes if x.shape[axis] > 1}))
    shape = [1 if axis in axes else n for axis, n in enumerate(x.shape)]
    return _node("reduce", [x], shape, x.dtype, kind=kind, axes=axes) if axes else x


def conv(
    x: Node, weights: Node, window: Window, groups: int = 1, fill: Value = 0, info: LayerInfo | None = None
) -> Node:
    """Weights are `[filters, *window, channels / groups]`, or have a further first axis with a set a sample.

    Dense layers are convs with a window of ones, and batched matmuls those with weights per sample. 8-bit
    operands give int32. `fill` is the value of the padding, and may vary by sample and channel.
    """
    filters, *size, depth = weights.shape[-x.rank :]
    if is_open((depth, x.shape[-1])):
        x = conformed(x, (*x.shape[:-1], depth * groups))
    _require((tuple(size), depth * groups) == (window.size, x.shape[-1]), f"{weights} does not fit {x}")
    shape = _windowed(x, window, filters)
    attrs: dict[str, Any] = {"window": window, "groups": int(groups)}
    if info:
        attrs["info"] = replace(info, macs=info.macs or math.prod(shape) * window.taps * depth)
    return _node("conv", [x, weights, as_node(fill, x.dtype)], shape, _sum_type(x), **attrs)


def pool(kind: str, x: Node, window: Window, fill: Value | None = None) -> Node:
    """The "sum", "max" or "min" of each window. By default the padding is the value that changes nothing."""
    if fill is None:
        fill = neutral(kind, x.dtype)
    dtype = _sum_type(x) if kind == "sum" else x.dtype
    shape = _windowed(x, window, x.shape[-1])
    return _node("pool", [x, as_node(fill, x.dtype)], shape, dtype, kind=kind, window=window)


def neutral(kind: str, dtype: str) -> float:
    low, high = (-math.inf, math.inf) if "float" in dtype else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return {"sum": 0, "max": low, "min": high}[kind]


def _windowed(x: Node, window: Window, channels: int) -> Shape:
    spatial = window.output(x.shape[1:-1])
    for extent in filter(is_open, spatial):
        conditions.require_at_least(extent, 1)
    return (x.shape[0], *spatial, channels)


def _sum_type(x: Node) -> str:
    return "int32" if x.dtype in INT8_TYPES else x.dtype
