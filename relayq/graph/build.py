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

from relayq.graph.node import LayerInfo, Node, Shape, TensorType, Window

Value = Node | ArrayLike

INT8_TYPES = ("uint8", "int8")


class Misfit(Exception):
    """The operands given to a constructor do not go together."""


def _require(condition: object, reason: str) -> None:
    if not condition:
        raise Misfit(reason)


def _node(op: str, inputs: Sequence[Node], shape: Sequence[int], dtype: str, **attrs: Any) -> Node:
    return Node(op, tuple(inputs), TensorType(tuple(map(int, shape)), dtype), attrs)


def placeholder(name: str, shape: Sequence[int], dtype: str = "float32") -> Node:
    return replace(_node("input", (), shape, dtype), name=name)


def const(value: ArrayLike, dtype: str | None = None, name: str = "") -> Node:
    array = np.asarray(value, dtype)
    return Node("const", (), TensorType(array.shape, array.dtype.name), {"value": array}, name)


def as_node(value: Value, dtype: str = "float32") -> Node:
    return value if isinstance(value, Node) else const(value, dtype)


def elementwise(op: str, *operands: Value) -> Node:
    """Any float32 op of the table, on operands that broadcast."""
    inputs = [as_node(operand) for operand in operands]
    _require(all(node.dtype == "float32" for node in inputs), f"{op} takes float32, not {inputs}")
    return _node(op, inputs, np.broadcast_shapes(*(node.shape for node in inputs)), "float32")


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
    return _node(
        op, [a, b], np.broadcast_shapes(a.shape, b.shape), "float32" if op == "icompare" else a.dtype
    )


def select(condition: Node, positive: Node, otherwise: Node) -> Node:
    """`np.where(condition > 0, positive, otherwise)`, for values of any one type."""
    inputs = condition, positive, otherwise
    return _node("select", inputs, np.broadcast_shapes(*(x.shape for x in inputs)), positive.dtype)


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
    shape = tuple(x.size // known if n == -1 else int(n) for n in shape)
    _require(math.prod(shape) == x.size, f"cannot reshape {x} to {shape}")
    if x.op == "reshape":
        x = x.inputs[0]
    return x if shape == x.shape else _node("reshape", [x], shape, x.dtype)


def transpose(x: Node, axes: Sequence[int]) -> Node:
    axes = tuple(int(axis) % x.rank for axis in axes)
    shape = [x.shape[axis] for axis in axes]
    if x.op == "transpose":
        x, axes = x.inputs[0], tuple(x.attrs["axes"][axis] for axis in axes)
    return x if axes == tuple(range(x.rank)) else _node("transpose", [x], shape, x.dtype, axes=axes)


def strided_slice(x: Node, slices: Sequence[slice]) -> Node:
    """`x[slices]`, by Python's rules."""
    padded = [*slices, *[slice(None)] * (x.rank - len(slices))]
    ranges = [range(n)[part] for n, part in zip(x.shape, padded, strict=True)]
    if all(kept == range(n) for kept, n in zip(ranges, x.shape, strict=True)):
        return x
    starts, steps = tuple(kept.start for kept in ranges), tuple(kept.step for kept in ranges)
    return _node("slice", [x], [len(kept) for kept in ranges], x.dtype, starts=starts, steps=steps)


def slice_axis(x: Node, axis: int, start: int | None, stop: int | None, step: int = 1) -> Node:
    return strided_slice(x, [*[slice(None)] * (axis % x.rank), slice(start, stop, step)])


def broadcast(x: Node, shape: Sequence[int]) -> Node:
    shape = np.broadcast_shapes(x.shape, tuple(shape))
    return x if shape == x.shape else _node("broadcast", [with_rank(x, len(shape))], shape, x.dtype)


def with_rank(x: Node, rank: int) -> Node:
    """Add the leading axes that broadcasting implies."""
    return reshape(x, (1,) * (rank - x.rank) + x.shape)


def pad(x: Node, padding: Sequence[Sequence[int]], fill: Value = 0) -> Node:
    """A `(before, after)` pair an axis, none negative. `fill` broadcasts; padded axes must not vary it."""
    sides = tuple((int(before), int(after)) for before, after in padding)
    shape = tuple(n + sum(pair) for n, pair in zip(x.shape, sides, strict=True))
    return x if shape == x.shape else _node("pad", [x, as_node(fill, x.dtype)], shape, x.dtype, padding=sides)


def concat(pieces: Sequence[Node], axis: int) -> Node:
    axis %= pieces[0].rank
    shape = list(pieces[0].shape)
    shape[axis] = sum(piece.shape[axis] for piece in pieces)
    pieces = [piece for piece in pieces if piece.shape[axis]] or pieces[:1]
    return pieces[0] if len(pieces) == 1 else _node("concat", pieces, shape, pieces[0].dtype, axis=axis)


def gather(x: Node, indices: Node, axis: int = 0) -> Node:
    """`np.take`. Negative indices count from the end. Any other out of range is an error when it runs."""
    axis %= x.rank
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
    return (x.shape[0], *window.output(x.shape[1:-1]), channels)


def _sum_type(x: Node) -> str:
    return "int32" if x.dtype in INT8_TYPES else x.dtype
