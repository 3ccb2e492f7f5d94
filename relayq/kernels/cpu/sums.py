"""The inner loop of every dense kernel: a tile of sums in registers, pixels by vectors of filters."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from relayq.graph import build as b
from relayq.graph.layer import Layer
from relayq.graph.node import Node
from relayq.kernels.builder import (
    Builder,
    Memory,
    constant,
    element_of,
    lanes_of,
    reinterpret,
    shuffle,
    splat,
)
from relayq.kernels.cpu.isa import Isa
from relayq.kernels.tir import Expr

# The sums of one vector of filters must stay under the 1 KiB that TVM keeps on the stack.
MAX_PIXELS = 14
LINE_BYTES = 64


def flip_correction(filters: Node, dtype: str, isa: type[Isa]) -> list[Node]:
    """The further argument of a conv whose data is not the kind of byte that `isa.dot` takes.

    Flipping the top bit turns one kind into the other, 128 away. The argument has what each sum must start
    from to make up for that, and then the bits to flip: as a literal, they can hang LLVM 22's instruction
    selection. `filters` has each sum's weights on its last axis.
    """
    if dtype not in b.INT8_TYPES or dtype == isa.data_type:
        return []
    total = b.reduce("sum", b.cast(filters, "float32"), [-1])
    starts = b.cast(b.mul(total, 128 if dtype == "uint8" else -128), "int32")
    return [b.concat([b.reshape(starts, (-1,)), b.const(np.full(4, 0x80, "uint8").view("int32"))], 0)]


class Flip:
    """What a kernel does with the argument from `flip_correction`, or without one."""

    def __init__(self, isa: Isa, layer: Layer | None = None, inputs: Sequence[Memory] = ()) -> None:
        self.isa, self.starts = isa, None
        for operand in layer.arguments[2:] if layer else ():
            self.starts = inputs[operand.source]
            self.bits = isa.k.let(self.starts.load(operand.view.shape[0] - 1, isa.lanes, 0))

    def start(self, channel: Expr) -> Expr:
        return (
            self.starts.load(channel, self.isa.lanes) if self.starts else constant(0, "int32", self.isa.lanes)
        )

    def data(self, words: Expr) -> list[Expr]:
        """A vector of words, as `isa.dot` takes it."""
        return self.isa.unpack(words ^ self.bits if self.starts else words, self.isa.data_type)


def fits(pixels: int, vectors: int, parts: int, isa: type[Isa]) -> bool:
    """Whether the sums, a step's weights and one pixel's data fit the registers, each operand in `parts`."""
    products = 2 if parts > 1 else int(isa.parts > 1 and vectors > 1)  # those on their way to a sum
    return pixels <= MAX_PIXELS and pixels * vectors + (vectors + 1) * parts + products <= isa.registers


def step_cycles(pixels: int, vectors: int, parts: int, streamed: bool) -> float:
    """For a core that does two multiplies and two loads a cycle, with a multiply taking four.

    `streamed` weights come from beyond the first-level cache.
    """
    loads = (pixels + vectors) * 0.55 + streamed * vectors * 0.7
    return max(pixels * vectors * parts / 2, loads, 4) + 0.05 * loads + 0.2


def across(k: Builder, vector: Expr, combine: Callable[[Expr, Expr], Expr]) -> Expr:
    """Combine the lanes of a vector into one."""
    while (lanes := lanes_of(vector)) > 1:
        halves = range(lanes // 2), range(lanes // 2, lanes)
        vector = k.let(combine(*(shuffle([vector], half) for half in halves)))
    return vector


class Sums:
    def __init__(self, isa: Isa, pixels: int, starts: Sequence[Expr], flip: Flip | None = None) -> None:
        """`starts` has the value that the sums begin with, for each vector."""
        self.isa, self.k, self.pixels, self.flip = isa, isa.k, pixels, flip or Flip(isa)
        self.vectors = [self.k.allocate(pixels, f"{element_of(x)}x{isa.lanes}", "sums") for x in starts]
        for pixel in self.k.unrolled(pixels):
            for vector, start in zip(self.vectors, starts, strict=True):
                self.k.store(vector, pixel, start)

    def add(self, weights: Sequence[Expr], word: Callable[[Expr], Expr]) -> None:
        """One step: weights for each vector of sums, and for each pixel a word of data, or one a lane."""
        dtype, loaded = element_of(weights[0]), list(map(self._unpacked, weights))
        for pixel in self.k.unrolled(self.pixels):
            x = self._spread(word(pixel), dtype)
            for vector, w in zip(self.vectors, loaded, strict=True):
                self._accumulate(vector, pixel, x, w, dtype)

    def add_to(self, words: Mapping[int, Expr], weights: Sequence[Expr]) -> None:
        """Like `add`, for a few of the pixels. It holds their data in registers, and not the weights."""
        dtype = element_of(weights[0])
        spread = {pixel: self._spread(word, dtype) for pixel, word in words.items()}
        for vector, each in zip(self.vectors, weights, strict=True):
            w = self._unpacked(each)
            for pixel, x in spread.items():
                self._accumulate(vector, pixel, x, w, dtype)

    def _unpacked(self, weights: Expr) -> Expr:
        return self.isa.unpack(weights, "int8") if element_of(weights) == "int8" else self.k.let(weights)

    def _accumulate(self, vector: Memory, pixel: Expr, x: Expr, w: Expr, dtype: str) -> None:
        isa = self.isa
        multiply: dict[str, Callable] = {"int8": isa.dot, "int16": isa.dot_halves, "float32": isa.accumulate}
        self.k.store(vector, pixel, multiply[dtype](vector.load(pixel), x, w))

    def add_small(self, codes: Sequence[Expr], word: Callable[[Expr], Expr]) -> None:
        """Like `add`, for weights from 0 to 127 and words of int8 data."""
        isa, k, loaded = self.isa, self.k, list(map(self.k.let, codes))
        for pixel in k.unrolled(self.pixels):
            x = k.let(splat(word(pixel), isa.lanes))
            for vector, w in zip(self.vectors, loaded, strict=True):
                k.store(vector, pixel, isa.dot_small(vector.load(pixel), w, x))

    def _spread(self, word: Expr, dtype: str) -> Expr:
        """A pixel's data in every lane, in the form that is multiplied by weights of `dtype`."""
        if dtype == "int8":
            return self.flip.data(splat(reinterpret(word, "int32"), self.isa.lanes))
        lane = word if dtype == "float32" else reinterpret(word, "int32")
        return self.k.let(reinterpret(splat(lane, self.isa.lanes), dtype))

    def at(self, pixel: Expr) -> list[Expr]:
        return [vector.load(pixel) for vector in self.vectors]

    def park(self, memory: Memory, start: Expr, stride: int) -> None:
        """Store each pixel's vectors together, the pixels `stride` apart."""
        for pixel in self.k.unrolled(self.pixels):
            for j, sums in enumerate(self.at(pixel)):
                self.k.store(memory, start + pixel * stride + j * self.isa.lanes, sums)

    def resume(self, memory: Memory, start: Expr, stride: int) -> None:
        """Take up the sums that `park` has stored."""
        lanes = self.isa.lanes
        for pixel in self.k.unrolled(self.pixels):
            for j, vector in enumerate(self.vectors):
                self.k.store(vector, pixel, memory.load(start + pixel * stride + j * lanes, lanes))
