"""The two ways to round an activation: on a grid chosen ahead of time, or on one measured at run time."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from relayq.graph import build as b
from relayq.graph.node import Graph, Node
from relayq.graph.ops import evaluate
from relayq.numerics.channel_ranges import pixels_per_row
from relayq.numerics.scheme import SMALLEST_SCALE, Grid, Range, Scheme
from relayq.quantizer.calibrate.network import QuantizedLayer


@dataclass(frozen=True, eq=False)
class Static:
    """`bounds` are scalars, or have one value for each channel."""

    bounds: Range
    scheme: Scheme

    @cached_property
    def grid(self) -> Grid:
        return self.scheme.grid(self.bounds)

    def emit(self, x: Node, dtype: str) -> Node:
        return _round_trip(x, b.const(self.grid.scale), b.const(self.grid.zero), self.scheme, dtype)

    def snap(self, x: np.ndarray) -> np.ndarray:
        """`grid.snap(x)` at several times its speed: on long rows, in place, and with no zero point added."""
        grid = self.grid
        repeats = pixels_per_row(x.size // grid.scale.size, grid.scale.size) if grid.scale.ndim else 1
        scale, zero = (np.tile(values, repeats) for values in (grid.scale, grid.zero))
        steps = x.reshape(-1, scale.size) * (1 / scale) if scale.size > 1 else x * (1 / scale[0])
        np.rint(steps, out=steps)
        np.maximum(steps, grid.qmin - zero, out=steps)
        np.minimum(steps, grid.qmax - zero, out=steps)
        return np.multiply(steps, scale, out=steps).reshape(x.shape)


@dataclass(frozen=True)
class Dynamic:
    """The range is that of the values along `axes`."""

    axes: tuple[int, ...]
    scheme: Scheme

    @staticmethod
    def of(layer: QuantizedLayer, operand: int) -> Dynamic:
        """The finest ranges that are still the same for all the terms of each of the layer's sums."""
        x, window = layer.node.inputs[operand], layer.node.attrs["window"]
        pixels, channels = tuple(range(1, x.rank - 1)), (x.rank - 1,)
        if operand == 1 or (window.taps == 1 and not window.padded):
            axes = channels if layer.groups < x.shape[-1] else pixels
        else:
            axes = pixels if layer.groups == x.shape[-1] else pixels + channels
        return Dynamic(axes, scheme_of(layer, operand))

    def emit(self, x: Node, dtype: str) -> Node:
        levels = self.scheme.qmax - self.scheme.qmin
        below = b.maximum(b.mul(b.reduce("min", x, self.axes), -1.0), 0.0)
        above = b.maximum(b.reduce("max", x, self.axes), 0.0)
        if self.scheme.signed:
            scale = b.maximum(b.mul(b.maximum(below, above), 2 / levels), SMALLEST_SCALE)
            return _round_trip(x, scale, b.const(0, "float32"), self.scheme, dtype)
        if is_never_negative(x):
            scale = b.maximum(b.mul(above, 1 / levels), SMALLEST_SCALE)
            return _round_trip(x, scale, b.const(0, "float32"), self.scheme, dtype)
        scale = b.maximum(b.mul(b.add(below, above), 1 / levels), SMALLEST_SCALE)
        zero = b.elementwise("round", b.div(below, scale)).with_attrs(tolerant=True)
        return _round_trip(x, scale, zero, self.scheme, dtype)

    def snap(self, x: np.ndarray) -> np.ndarray:
        source = b.placeholder("x", x.shape)
        return evaluate(Graph((source,), (self.emit(source, "uint8"),)), x)[0]


Rounding = Static | Dynamic


def scheme_of(layer: QuantizedLayer, operand: int) -> Scheme:
    """A second activation takes the weights' place in the dot product, so it is symmetric as they are."""
    return Scheme(layer.options.nbit_input, signed=operand == 1)


def _round_trip(x: Node, scale: Node, zero: Node, scheme: Scheme, dtype: str) -> Node:
    """`dtype` is the storage of unsigned codes. As int8, they and their zero point move down by half."""
    shift = 2 ** (scheme.bits - 1) if dtype == "int8" and not scheme.signed else 0
    if shift:
        zero = b.const(zero.value - np.float32(shift)) if zero.is_const else b.sub(zero, shift)
    codes = b.quantize(
        x, scale, zero, "int8" if scheme.signed else dtype, scheme.qmin - shift, scheme.qmax - shift
    )
    return b.dequantize(codes, scale, zero)


def is_never_negative(x: Node) -> bool:
    """Whether `x` is a relu's result, perhaps capped, pooled or rearranged. It then needs no zero point."""
    while x.op in ("reshape", "transpose", "slice") or _keeps_sign(x):
        x = x.inputs[0]
    return x.op == "max" and _has_positive_constant(x)


def _keeps_sign(x: Node) -> bool:
    if x.op == "pool":
        return x.attrs["kind"] == "max" or _has_positive_constant(x)
    return x.op in ("min", "mul") and _has_positive_constant(x)


def _has_positive_constant(x: Node) -> bool:
    return x.inputs[1].is_const and bool((x.inputs[1].value >= 0).all())
