"""The end of every CPU kernel: run the layer's program on vectors of channels, and store the result."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from relayq.graph.layer import Layer, Operand
from relayq.graph.view import View
from relayq.kernels.builder import Memory, convert, index, is_fixed, lanes_of, resize, shuffle, unravel
from relayq.kernels.cpu.isa import Isa
from relayq.kernels.cpu.part_vectors import DENSE_STRIDE, load_part, store_part
from relayq.kernels.epilogue import Epilogue
from relayq.kernels.tir import Expr, T


@dataclass(frozen=True)
class Block:
    """Consecutive channels from `start` on, as vectors of these `widths`. Only the last may be short.

    A width that is known only at run time is the block's only one.
    """

    start: Expr
    widths: tuple[Expr, ...]
    group: Expr = 0
    vector: Expr = 0  # the number of its first vector within its group

    @property
    def size(self) -> int:
        return sum(self.widths)

    @property
    def vectors(self) -> list[tuple[Expr, int]]:
        """The first channel and the width of each vector."""
        return [(self.start + i * self.widths[0], width) for i, width in enumerate(self.widths)]


Known = dict[int, Expr]


class Finisher:
    """Short vectors are loaded and stored at their exact width, and computed on at the full one."""

    def __init__(self, layer: Layer, isa: Isa, inputs: Sequence[Memory], output: Memory) -> None:
        self.layer, self.isa, self.k, self.inputs, self.output = layer, isa, isa.k, inputs, output
        self.epilogue = Epilogue(layer, isa)

    def load(self, operand: Operand, at: Sequence[Expr], width: Expr, axis: int = -1) -> Expr:
        stride, memory = operand.view.strides[axis], self.inputs[operand.source]
        if stride == 0:
            return memory.load(operand.view.at(at), self.isa.lanes, 0)
        if not is_fixed(width):
            return load_part(self.isa, memory, operand.view.at(at), self.isa.lanes, width, stride)
        if 1 < stride <= DENSE_STRIDE and width > 1:
            span = (width - 1) * stride + 1
            return self.widened(shuffle([memory.load(operand.view.at(at), span)], range(0, span, stride)))
        return self.widened(memory.load(operand.view.at(at), width, stride))

    def widened(self, value: Expr) -> Expr:
        return value if lanes_of(value) == self.isa.lanes else resize(self.k.let(value), self.isa.lanes)

    def evaluate(self, step: int, known: Known, at: Sequence[Expr], width: Expr, axis: int = -1) -> Expr:
        load = partial(self.load, at=at, width=width, axis=axis)
        with self.k.on_first_lanes(width):
            return self.epilogue.evaluate(step, known, load, width)

    def with_core(self, sums: Sequence[Expr]) -> list[Known]:
        return [{self.epilogue.core: vector} for vector in sums]

    def results(self, vectors: Sequence[tuple[Known, Sequence[Expr], int]], axis: int = -1) -> list[Expr]:
        """The layer's results for vectors at an index and of a width. Bytes come four vectors to one."""
        last = self.layer.program[-1]
        if last.op != "narrow":
            return [self.evaluate(self.epilogue.last, *vector, axis) for vector in vectors]
        values = [self.evaluate(last.args[0], *vector, axis) for vector in vectors]
        with self.k.on_first_lanes(vectors[0][2]):
            self.isa.refuse_nan([(value, width) for value, (*_, width) in zip(values, vectors, strict=True)])
        fours = [values[i : i + 4] for i in range(0, len(values), 4)]
        return [self.k.let(self.isa.pack(four, last.dtype)) for four in fours]

    def write(self, block: Block, pixels: Sequence[tuple[Sequence[Expr], Sequence[Known]]]) -> None:
        """Finish a block of channels at some pixels, given what is known for each vector of each."""
        view, count = self.layer.output, len(block.widths)
        with self.k.scope():
            vectors = [
                (known, [*pixel, channel], width)
                for pixel, knowns in pixels
                for known, (channel, width) in zip(knowns, block.vectors, strict=True)
            ]
            results = self.results(vectors)
            per_result = 4 if self.layer.program[-1].op == "narrow" else 1
            # One store takes the vectors that share both a result and a pixel.
            runs = itertools.groupby(range(len(vectors)), key=lambda n: (n // per_result, n // count))
            for (result, _), run in runs:
                first, *others = run
                size, address = sum(vectors[n][2] for n in (first, *others)), view.at(vectors[first][1])
                lane = first % per_result * self.isa.lanes
                if is_fixed(size):
                    value = shuffle([results[result]], range(lane, lane + size))
                    self.k.store(self.output, address, value, view.strides[-1])
                else:
                    value = shuffle([results[result]], range(lane, lane + self.isa.lanes))
                    store_part(self.isa, self.output, address, value, size)

    def write_tile(
        self, block: Block, corner: Sequence[Expr], rows: Expr, columns: Expr, sums: Memory, pitch: int = 0
    ) -> None:
        """Finish a tile whose sums lie in memory, pixel by pixel: a short loop, with registers to spare.

        Its rows lie `pitch` pixels apart, if that is not their length.
        """
        count, lanes = len(block.widths), self.isa.lanes
        together = math.gcd(columns, max(4 // count, 1)) if is_fixed(columns) else 1
        for row, run in self.k.grid((rows, columns // together), "pixel"):
            pixels = []
            for column in (run * together + i for i in range(together)):
                vectors = [
                    sums.load(((row * (pitch or columns) + column) * count + j) * lanes, lanes)
                    for j in range(count)
                ]
                pixels.append(
                    ([*corner[:-2], corner[-2] + row, corner[-1] + column], self.with_core(vectors))
                )
            self.write(block, pixels)

    def border(self, task: Expr, tasks: int, count: Expr = 1) -> None:
        """Write the share of `count` tasks of the padding around the result: that of the rows near theirs."""
        if self.layer.border is None:
            return
        k, shape, padding = self.k, self.layer.result.shape, self.layer.border.padding
        rows, (left, right) = math.prod(shape[:-2]), padding[-1]
        # In int64, since the product of two counts may not fit in int32.
        wide_rows, wide_tasks = (convert(index(n), "int64") for n in (rows, tasks))
        first, stop = (T.Cast("int32", T.truncdiv((task + i) * wide_rows, wide_tasks)) for i in (0, count))
        first = k.let(first, "first_row")
        for i in k.serial(stop - first, "row"):
            row = unravel(first + i, shape[:-2])
            sides = zip(row[1:], shape[1:-2], padding[:-1], strict=True)
            inside = T.all(T.const(True), *(T.all(y >= index(a), y < index(n - b)) for y, n, (a, b) in sides))
            skipped = k.let(T.Select(inside, index(shape[-2] - left - right), index(0)), "skipped")
            for j in k.serial(shape[-2] - skipped, "column"):
                self._fill([*row, T.Select(j < index(left), j, j + skipped)])

    def _fill(self, pixel: list[Expr]) -> None:
        assert self.layer.border
        fill, view = self.layer.border.fill, View.dense(self.layer.result.shape)
        size = self.isa.lanes * (4 if self.output.dtype.endswith("int8") else 1)

        def copy(channel: Expr, width: int) -> None:
            at = [*pixel, channel]
            value = self.inputs[fill.source].load(fill.view.at(at), width, fill.view.strides[-1])
            self.k.store(self.output, view.at(at), value)

        full, rest = divmod(view.shape[-1], size)
        for i in self.k.serial(full, "fill"):
            copy(i * size, size)
        if not is_fixed(rest):
            for i in self.k.serial(rest, "fill"):
                copy(full * size + i, 1)
        elif rest:
            copy(full * size, rest)
