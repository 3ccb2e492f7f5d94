"""The layers whose weights can be compressed, each seen as a product with a matrix or a lookup in one."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from relayq.graph import build as b
from relayq.graph.node import LayerInfo, Node
from relayq.graph.packed import PANEL, Packed, Packing
from relayq.graph.view import View
from relayq.system import release

# Weights are worked on in slabs of about this many, so that no step needs a copy of a whole matrix.
SLAB = 1 << 20


@dataclass(frozen=True, eq=False)
class Matrix:
    """`values` is a `[sets, filters, ...]` view of the model's weights. Its other axes are the depth."""

    values: np.ndarray

    @staticmethod
    def of(layer: Node) -> Matrix | None:
        """None unless the layer is a float conv with constant weights, or picks rows of a constant table."""
        if layer.op not in ("conv", "gather") or layer.dtype != "float32":
            return None
        if layer.op == "gather":
            table = layer.inputs[0]
            return Matrix(table.value[None]) if table.is_const and layer.attrs["axis"] == 0 else None
        weights, groups = layer.inputs[1], layer.attrs["groups"]
        if not weights.is_const or (weights.rank > layer.rank and groups > 1):
            return None
        return Matrix(weights.value.reshape(-1, layer.shape[-1] // groups, *weights.shape[1 - layer.rank :]))

    @property
    def sets(self) -> int:
        return len(self.values)

    @property
    def filters(self) -> int:
        return self.values.shape[1]

    @property
    def depth(self) -> int:
        return math.prod(self.values.shape[2:])

    @cached_property
    def magnitude(self) -> float:
        """NaN if any weight is."""
        largest = np.maximum(self.values.max(), -self.values.min())
        release(self.values)
        return float(largest)

    def shrinks(self, bits: int) -> bool:
        """Whether whole panels of codes take less room than the floats."""
        packing = Packing(bits, self.filters, self.depth, self.depth)
        return packing.panels * PANEL * (packing.words + 1) < self.filters * self.depth

    def columns(self, number: int, filters: slice) -> np.ndarray:
        """A new `[depth, filters]` array of some filters of one set."""
        columns = np.array(self.values[number, filters].reshape(-1, self.depth).T, order="C")
        release(self.values)
        return columns

    def sample(self, number: int, count: int = 128) -> np.ndarray:
        return self.columns(number, slice(None, None, math.ceil(self.filters / count)))

    def slabs(self) -> Iterator[slice]:
        """Runs of whole panels."""
        step = max(SLAB // (self.depth * PANEL), 4) * PANEL
        return (slice(start, start + step) for start in range(0, self.filters, step))

    def equals(self, other: Matrix) -> bool:
        """By value: exporters write a tied matrix twice, once transposed."""
        if (self.sets, self.filters, self.depth) != (other.sets, other.filters, other.depth):
            return False
        parts = [slice(1), *self.slabs()]
        return all(
            np.array_equal(self.columns(number, part), other.columns(number, part))
            for number in range(self.sets)
            for part in parts
        )


@dataclass(frozen=True, eq=False)
class Compressed:
    """The matrix is about `packed * gain * shrink`, where `shrink` varies along the depth."""

    packed: Packed
    gain: float
    shrink: Node | None = None

    def apply(self, layer: Node, info: LayerInfo | None) -> Node:
        """What takes the layer's place."""
        if layer.op == "gather":
            rows = b.mul(self.packed.gather(layer.inputs[1], info), self.gain)
            return b.reshape(self._shrunk(rows), layer.shape)
        product = b.mul(self.packed.matmul(self._shrunk(patches(layer)), info), self.gain)
        if layer.attrs["groups"] > 1:
            product = b.transpose(product, (1, 0, 2))
        return b.reshape(product, layer.shape)

    def _shrunk(self, rows: Node) -> Node:
        return b.mul(rows, self.shrink) if self.shrink else rows


def patches(conv: Node) -> Node:
    """The values that each sum of a conv multiplies, as rows. With several sets, they are the first axis."""
    (x, weights, fill), window, groups = conv.inputs, conv.attrs["window"], conv.attrs["groups"]
    x = b.pad(x, [(0, 0), *window.padding, (0, 0)], fill)
    sample, *spatial, _ = View.dense(x.shape).strides
    depth, pixels = weights.shape[-1], conv.shape[:-1]
    steps = [
        unit * n
        for factors in (window.strides, window.dilation)
        for unit, n in zip(spatial, factors, strict=True)
    ]
    seen = View((groups, *pixels, *window.size, depth), (depth, sample, *steps, 1)).of(x)
    sets = groups * (weights.shape[0] if weights.rank > conv.rank else 1)
    return b.reshape(seen, (*(pixels if sets == 1 else (sets, -1)), window.taps * depth))
