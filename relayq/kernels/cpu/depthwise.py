"""8-bit depthwise convolution on the dot-product instruction.

The instruction sums four bytes a lane, so four rows of the input are interleaved into one word a channel: a
3x3 window then takes three instructions, not nine. The four rows also serve two rows of the result, with the
weights shifted. The kernel walks along the rows, and keeps the words of the last columns in registers.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from relayq.graph import build as b
from relayq.graph.layer import Layer, arguments_of, with_arguments
from relayq.graph.node import Node
from relayq.graph.sizes import ceil_div, typical
from relayq.graph.view import View
from relayq.kernels.builder import Builder, Memory, is_fixed, reinterpret, resize, shuffle
from relayq.kernels.cpu.channelwise import as_image, is_depthwise
from relayq.kernels.cpu.conv import pad_axis
from relayq.kernels.cpu.driver import blocked_tiles
from relayq.kernels.cpu.finisher import Block, Finisher
from relayq.kernels.cpu.isa import Cpu, Isa
from relayq.kernels.cpu.sums import Flip, flip_correction
from relayq.kernels.cpu.tiles import WHOLE, Blocks, Tiling, tap_strides, window_corners
from relayq.kernels.kernel import Generator, Knobs, Space, Tiles
from relayq.kernels.tir import Expr

# Larger windows would unroll into too much code.
MAX_WORDS = 32


@dataclass(frozen=True)
class Stack:
    """The input rows that `rows` rows of the result read, in fours. Result row r starts at `r * shift`."""

    offsets: tuple[int, ...]
    height: int
    rows: int
    shift: int

    @staticmethod
    def of(layer: Layer) -> "Stack":
        assert layer.core
        window = layer.core.window
        taps = View(window.size[:-1], tap_strides(layer)[:-1])
        offsets = [taps.at(tap) for tap in itertools.product(*map(range, taps.shape))]
        height = len(offsets)
        if len(window.size) == 2 and layer.shape[1] > 1 and window.strides[0] % window.dilation[0] == 0:
            shift = window.strides[0] // window.dilation[0]
            if height > 1 and height + shift <= ceil_div(height, 4) * 4:
                return Stack(tuple(i * taps.strides[0] for i in range(height + shift)), height, 2, shift)
        return Stack(tuple(offsets), height, 1, 0)

    @property
    def quads(self) -> int:
        return ceil_div(len(self.offsets), 4)

    def quad(self, number: int) -> list[int]:
        """The numbers of its rows. Missing ones repeat the last; their weights are zero."""
        return [min(4 * number + i, len(self.offsets) - 1) for i in range(4)]


def _interleave(isa: Isa, rows: Sequence[Expr], count: int) -> list[Expr]:
    """`count` vectors whose lanes hold one channel each: its byte from each of four rows."""
    size = count * isa.lanes

    def zipped(x: Expr, y: Expr, start: int, length: int) -> Expr:
        return shuffle([x, y], [start + i // 2 + i % 2 * size for i in range(2 * length)])

    upper, lower = (isa.k.let(reinterpret(zipped(rows[i], rows[i + 1], 0, size), "uint16")) for i in (0, 2))
    return [reinterpret(zipped(upper, lower, j * isa.lanes, isa.lanes), "int32") for j in range(count)]


class Depthwise(Generator):
    """Weights are packed as [vectors, rows, quads, window columns, lanes, 4]."""

    def decline(self, layer: Layer, machine: Cpu) -> str:
        if not (is_depthwise(layer) and layer.core and layer.dtype(layer.arguments[0]) in b.INT8_TYPES):
            return "not an 8-bit depthwise conv"
        size = layer.core.window.size
        return "" if size and Stack.of(layer).quads * size[-1] <= MAX_WORDS else "the window is too large"

    def prepare(self, node: Node, machine: Cpu) -> Node:
        layer, lanes = node.attrs["layer"], machine.isa.lanes
        stack, (data, weights, _) = Stack.of(layer), arguments_of(node)
        weights = pad_axis(b.reshape(weights, (weights.shape[0], 1, stack.height, -1)), 0, lanes)
        shifts = [row * stack.shift for row in range(stack.rows)]
        spare = 4 * stack.quads - stack.height
        shifted = b.concat([b.pad(weights, [(0, 0), (0, 0), (n, spare - n), (0, 0)]) for n in shifts], 1)
        packed = b.reshape(shifted, (-1, lanes, stack.rows, stack.quads, 4, weights.shape[-1]))
        starts = flip_correction(b.reshape(weights, (weights.shape[0], -1)), data.dtype, machine.isa)
        return with_arguments(node, [layer.arguments[0], b.transpose(packed, (0, 2, 3, 5, 1, 4)), *starts])

    def space(self, layer: Layer, machine: Cpu) -> Space:
        vectors = ceil_div(layer.shape[-1], machine.isa.lanes)
        return {"vectors": tuple(sorted({min(n, vectors) for n in (1, 2, 4)})), "chunk": (1, 2, 4, WHOLE)}

    def defaults(self, layer: Layer, machine: Cpu) -> Knobs:
        assert layer.core
        stack, isa = Stack.of(layer), machine.isa
        live = stack.quads * layer.core.window.size[-1] * isa.parts + stack.rows
        fitting = [
            n for n in self.space(layer, machine)["vectors"] if n == 1 or n * live <= isa.registers - 6
        ]
        return {"vectors": fitting[-1], "chunk": 1}

    def tiles(
        self, k: Builder, layer: Layer, machine: Cpu, knobs: Knobs, inputs: Sequence[Memory], output: Memory
    ) -> Iterator[Tiles]:
        assert layer.core
        isa, stack, (image, corners) = machine.isa(k), Stack.of(layer), as_image(layer)
        finisher = Finisher(image, isa, inputs, output)
        tiling = Tiling((*image.shape[:-2], 1), stack.rows, 1)  # Each tile is as wide as the image.
        blocks = Blocks(layer.shape[-1], knobs["vectors"], isa.lanes)
        work = typical(math.prod(layer.shape)) * (stack.quads * layer.core.window.size[-1] + 6) / isa.lanes

        def tile(corner: list[Expr], block: Block, place: Expr) -> None:
            first, rows = k.let(corners.at([*corner, block.start]), "data"), tiling.extent(-2, corner[-2])
            _RowSweep(layer, finisher, block, first, k.let(rows, "rows")).emit(corner)

        yield blocked_tiles(tile, tiling, blocks, knobs["chunk"], work, finisher)


class _RowSweep:
    """One block of channels, along one stack of rows whose data starts at `first`.

    If the result has only one of the stack's two `rows` left, the other is computed on rows that exist, and
    is stored first, where the real one then overwrites it.
    """

    def __init__(self, layer: Layer, finisher: Finisher, block: Block, first: Expr, rows: Expr) -> None:
        assert layer.core
        self.layer, self.finisher, self.block, self.first = layer, finisher, block, first
        self.isa, self.k, self.window, self.stack = (
            finisher.isa,
            finisher.k,
            layer.core.window,
            Stack.of(layer),
        )
        self.data, self.weights = (finisher.inputs[x.source] for x in layer.arguments[:2])
        self.flip = Flip(self.isa, layer, finisher.inputs)
        self.count, self.last_row = len(block.widths), rows - 1
        own, further = self.stack.offsets[: self.stack.height], self.stack.offsets[self.stack.height :]
        self.offsets = [*own, *(self.k.let(offset * self.last_row, "below") for offset in further)]

    def emit(self, corner: list[Expr]) -> None:
        k, span, per_tap = self.k, self.window.size[-1], self.stack.quads * self.count
        # A step to the right turns tap t + advance into tap t.
        advance, uneven = divmod(self.window.strides[-1], self.window.dilation[-1])
        kept = 0 if uneven else max(span - advance, 0)
        history = [k.allocate(1, f"int32x{self.isa.lanes}", "history") for _ in range(kept * per_tap)]

        def remember(words: Sequence[Expr]) -> None:
            for register, each in zip(history, words[len(words) - len(history) :], strict=True):
                k.store(register, 0, each)

        remember(self.read(0, range(kept)))
        for column in k.serial(self.layer.shape[-2], "column"):
            words = [k.let(register.load(0)) for register in history] + self.read(column, range(kept, span))
            remember(words)
            rows = [
                [*corner[:-2], corner[-2] + row * self.last_row, column] for row in range(self.stack.rows)
            ]
            pixels = list(zip(rows, map(self.finisher.with_core, self.sums(words, column)), strict=True))
            self.finisher.write(self.block, pixels if is_fixed(self.last_row) else pixels[::-1])

    def read(self, column: Expr, taps: range) -> list[Expr]:
        """The words under some columns of the window: by column, then quad, then vector."""
        k, size = self.k, self.count * self.isa.lanes
        words: list[Expr] = []
        left = self.first + column * window_corners(self.layer).strides[-2]
        for tap in taps:
            address = left + tap * tap_strides(self.layer)[-1]
            rows = [resize(self.data.load(address + i, self.block.size), size) for i in self.offsets]
            for quad in range(self.stack.quads):
                words += map(
                    k.let, _interleave(self.isa, [rows[i] for i in self.stack.quad(quad)], self.count)
                )
        return words

    def sums(self, words: Sequence[Expr], column: Expr) -> list[list[Expr]]:
        """By row of the result, then by vector."""
        isa, packed = self.isa, self.layer.arguments[1].view
        sums = [
            [self.flip.start(channel) for channel, _ in self.block.vectors] for _ in range(self.stack.rows)
        ]
        first = packed.at([self.block.vector, 0, 0, 0, 0, 0])
        # Weights that must be unpacked are better unpacked once, even if they are then spilled.
        is_kept = isa.parts > 1 or len(words) * (self.stack.rows + 1) <= isa.registers - 6
        weights = self.k.rebased(self.weights, first if is_kept else first + isa.anew(column))
        places = itertools.product(range(self.window.size[-1]), range(self.stack.quads), range(self.count))
        for each, (tap, quad, j) in zip(words, places, strict=True):
            x = self.flip.data(each)
            for row in range(self.stack.rows):
                w = weights.load(packed.at([j, row, quad, tap, 0, 0]), 4 * isa.lanes)
                sums[row][j] = isa.dot(sums[row][j], x, isa.unpack(w, "int8"))
        return [[self.k.let(total) for total in row] for row in sums]
