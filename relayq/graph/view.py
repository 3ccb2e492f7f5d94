"""Strided views: how a kernel addresses a tensor inside a flat buffer."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from relayq.graph.build import reshape
from relayq.graph.codec import storable
from relayq.graph.node import Node, Shape, TensorType
from relayq.graph.sizes import exact_quotient, is_open


def reshape_groups(old: Shape, new: Shape) -> Iterator[tuple[list[int], list[int]]]:
    """The smallest runs of axes that a reshape turns into one another. Axes of extent 1 are in none."""
    sources = [axis for axis, n in enumerate(old) if n != 1]
    targets = [axis for axis, n in enumerate(new) if n != 1]
    while sources:
        before, after = [sources.pop(0)], [targets.pop(0)]
        while (have := math.prod(old[i] for i in before)) != (want := math.prod(new[i] for i in after)):
            is_short = exact_quotient(have, want) is None if is_open((have, want)) else have < want
            if sources and (is_short or not targets):
                before.append(sources.pop(0))
            else:
                after.append(targets.pop(0))
        yield before, after


@storable
@dataclass(frozen=True)
class View:
    """Element `index` is at `offset + sum(index * strides)`. An axis of extent 1 has stride 0.

    With a `block`, the last axis is stored in runs of that length which lie `block_stride` apart, as the
    channels of NCHW4c are. Only planners make such views, and they do not transform them further.
    """

    shape: Shape
    strides: Shape
    offset: int = 0
    block: int = 0
    block_stride: int = 0

    def __post_init__(self) -> None:
        strides = tuple(0 if n == 1 else s for n, s in zip(self.shape, self.strides, strict=True))
        object.__setattr__(self, "strides", strides)

    @staticmethod
    def dense(shape: Sequence[int], offset: int = 0) -> View:
        return View(tuple(shape), tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape))), offset)

    @property
    def is_dense(self) -> bool:
        return self == View.dense(self.shape)

    @property
    def is_channel_last(self) -> bool:
        """Whether the whole of the last axis lies together."""
        return not self.block and self.strides[-1] == 1

    def at(self, index: Sequence[Any]) -> Any:
        """The address of an element. The index may hold numbers, arrays or TIR expressions."""
        address: Any = self.offset
        if self.block:
            address = address + index[-1] // self.block * self.block_stride
            index = [*index[:-1], index[-1] % self.block]
        for i, stride in zip(index, self.strides, strict=True):
            if stride:
                address = address + i * stride
        return address

    def read(self, buffer: np.ndarray) -> np.ndarray:
        flat = buffer.ravel()
        if self.block:
            return flat[np.broadcast_to(self.at(np.indices(self.shape, sparse=True)), self.shape)]
        strides = [stride * flat.itemsize for stride in self.strides]
        return np.lib.stride_tricks.as_strided(flat[self.offset :], self.shape, strides, writeable=False)

    def of(self, buffer: Node) -> Node:
        """The tensor that this view sees in `buffer`, as a node."""
        if self.is_dense and math.prod(self.shape) == buffer.size:
            return reshape(buffer, self.shape)
        return Node("strided", (buffer,), TensorType(self.shape, buffer.dtype), {"view": self})

    def without_repeats(self) -> View:
        """With extent 1 on the axes along which it is broadcast."""
        extents = zip(self.shape, self.strides, strict=True)
        return replace(self, shape=tuple(n if stride else 1 for n, stride in extents))

    def transpose(self, axes: Sequence[int]) -> View:
        return View(tuple(self.shape[i] for i in axes), tuple(self.strides[i] for i in axes), self.offset)

    def slice(self, starts: Sequence[int], shape: Sequence[int], steps: Sequence[int] | None = None) -> View:
        strides = tuple(s * step for s, step in zip(self.strides, steps or [1] * len(shape), strict=True))
        return View(tuple(shape), strides, self.at(starts))

    def broadcast(self, shape: Shape) -> View:
        return replace(self, shape=shape, strides=(0,) * (len(shape) - len(self.shape)) + self.strides)

    def reshape(self, shape: Sequence[int]) -> View | None:
        """None if it would merge axes that do not follow one another in memory."""
        strides = [0] * len(shape)
        for before, after in reshape_groups(self.shape, tuple(shape)):
            pairs = itertools.pairwise(before)
            if any(self.strides[i] != self.strides[j] * self.shape[j] for i, j in pairs):
                return None
            stride = self.strides[before[-1]]
            for axis in reversed(after):
                strides[axis] = stride
                stride *= shape[axis]
        return View(tuple(shape), tuple(strides), self.offset)

    def through(self, node: Node) -> View | None:
        """This view of a view op's input, as a view of its result."""
        if node.op == "strided":
            return node.attrs["view"] if self.is_dense else None
        if node.op == "transpose":
            return self.transpose(node.attrs["axes"])
        if node.op == "slice":
            return self.slice(node.attrs["starts"], node.shape, node.attrs["steps"])
        return self.broadcast(node.shape) if node.op == "broadcast" else self.reshape(node.shape)
