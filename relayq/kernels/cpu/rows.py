"""Layers that reduce along their rows, such as softmax and layer norm: one pass over a row a reduction."""

import math
from collections.abc import Iterator, Sequence
from functools import reduce

from relayq.graph import build as b
from relayq.graph.layer import Layer
from relayq.graph.sizes import ceil_div, typical
from relayq.kernels.arithmetic import Combine
from relayq.kernels.builder import (
    Builder,
    Memory,
    constant,
    element_of,
    first_lanes,
    is_fixed,
    lanes_of,
    minimum,
    shuffle,
)
from relayq.kernels.cpu.driver import TaskTiles
from relayq.kernels.cpu.finisher import Finisher, Known
from relayq.kernels.cpu.isa import Cpu
from relayq.kernels.cpu.tiles import Blocks, Tiling, merged_pixels, on_pixels, run_length
from relayq.kernels.kernel import Generator, Knobs, Tiles
from relayq.kernels.tir import Expr, T

# Rows up to this length keep the values that later passes need; longer ones compute them again.
MAX_KEPT = 1 << 14
# A task takes rows with about this many elements in all, which stay in the first-level cache.
RUN_ELEMENTS = 2048
VECTORS = 4


class Rows(Generator):
    def decline(self, layer: Layer, machine: Cpu) -> str:
        return "" if layer.reduces_rows else "it has no row reduction"

    def tiles(
        self, k: Builder, layer: Layer, machine: Cpu, knobs: Knobs, inputs: Sequence[Memory], output: Memory
    ) -> Iterator[Tiles]:
        isa = machine.isa(k)
        layer = on_pixels(layer, merged_pixels([layer]))
        finisher, (*_, rows, length) = Finisher(layer, isa, inputs, output), layer.shape
        most_rows = min(ceil_div(RUN_ELEMENTS, typical(length)), isa.lanes)
        tiling = Tiling(layer.shape[:-1], 1, run_length(rows, most_rows))

        def tile(task: Expr) -> None:
            corner = tiling.corner(k, task)
            _Run(finisher, corner, tiling.columns, k.let(tiling.extent(-1, corner[-1]), "rows")).emit()

        work = typical(math.prod(layer.shape)) * len(layer.program) / isa.lanes
        yield TaskTiles(tile, tiling.count, work, finisher)


class _Run:
    """Each pass goes over all the rows of a run, so that none waits for the result of the pass before.

    What is the same all along a row is worked out for the whole run at once, with a lane for each row.
    """

    def __init__(self, finisher: Finisher, corner: list[Expr], rows: int, present: Expr) -> None:
        """It has room for so many `rows`, of which some are `present`."""
        self.present = present
        self.finisher, self.k, self.lanes = finisher, finisher.k, finisher.isa.lanes
        self.corner, self.rows, self.length = corner, rows, finisher.layer.shape[-1]
        self.blocks = Blocks(self.length, VECTORS, self.lanes)
        self.pitch = self.length + -self.length % self.lanes
        self.by_row: dict[int, Memory] = {}
        self.kept: dict[int, Memory] = {}

    def emit(self) -> None:
        finisher = self.finisher
        for step in finisher.epilogue.reductions:
            self.conclude(step, self.accumulate(step))
        if finisher.layer.output.shape[-1] == 1:
            self.write_one_a_row()
            return
        for row, pixel, shared in self.each_row():
            for block in self.blocks.each(self.k):
                finisher.write(block, [(pixel, [shared | self.recall(row, i) for i, _ in block.vectors])])

    def write_one_a_row(self) -> None:
        k, finisher = self.k, self.finisher
        (results,) = finisher.results([(self.across_rows(), [*self.corner, 0], self.present)], axis=-2)
        held = k.allocate(lanes_of(results), element_of(results), "results")
        k.store(held, 0, results)
        for row, pixel, _ in self.each_row():
            k.store(finisher.output, finisher.layer.output.at([*pixel, 0]), held.load(row))

    def across_rows(self) -> Known:
        return {step: x.load(0, self.lanes) for step, x in self.by_row.items()}

    def each_row(self) -> Iterator[tuple[Expr, list[Expr], Known]]:
        """Its number, its place, and the values that are the same all along it."""
        for row in self.k.serial(self.present, "row"):
            shared = {i: self.k.let(x.load(row, self.lanes, 0)) for i, x in self.by_row.items()}
            yield row, [*self.corner[:-1], self.corner[-1] + row], shared

    def recall(self, row: Expr, channel: Expr) -> Known:
        return {step: x.load(row * self.pitch + channel, self.lanes) for step, x in self.kept.items()}

    def worth_keeping(self, step: int) -> bool:
        """Whether the argument of reduction `step` takes arithmetic and is wanted again."""
        epilogue = self.finisher.epilogue
        argument = epilogue.program[step].args[0]
        later = [epilogue.program[i].args[0] for i in epilogue.reductions if i > step] + [epilogue.last]
        wanted = any(argument in epilogue.needs(target, set(epilogue.reductions)) for target in later)
        return (
            wanted
            and epilogue.program[argument].op != "load"
            and argument not in self.kept
            and typical(self.length) <= MAX_KEPT
        )

    def accumulate(self, step: int) -> Memory:
        """For each row, a vector whose lanes together hold a reduction."""
        k, lanes, (argument,) = self.k, self.lanes, self.finisher.layer.program[step].args
        combine, neutral = (
            self.finisher.epilogue.combiner(step),
            constant(b.neutral(self.kind(step), "float32"), lanes=lanes),
        )
        values = k.scratch(self.rows * self.pitch, "float32", "kept") if self.worth_keeping(step) else None
        totals = k.scratch(self.rows * lanes, "float32", "totals")
        count = min(VECTORS, ceil_div(self.length, 2 * lanes))
        for row, pixel, shared in self.each_row():
            partial = k.allocate(count, f"float32x{lanes}", "partial")
            for j in k.unrolled(count):
                k.store(partial, j, neutral)
            for block in self.blocks.each(k):
                for j, (channel, width) in enumerate(block.vectors):
                    known = shared | self.recall(row, channel)
                    value = self.finisher.evaluate(argument, known, [*pixel, channel], width)
                    if values:
                        k.store(values, row * self.pitch + channel, value)
                    if not is_fixed(width):
                        value = T.Select(first_lanes(width, lanes), value, neutral)
                    elif width < lanes:
                        value = shuffle([value, neutral], [i + lanes * (i >= width) for i in range(lanes)])
                    k.store(partial, j % count, combine(partial.load(j % count), value))
            k.store(totals, row * lanes, reduce(combine, map(partial.load, range(count))))
        if values:
            self.kept[argument] = values
        return totals

    def conclude(self, step: int, totals: Memory) -> None:
        """Finish a reduction, and work out what follows from it once for each row."""
        k, lanes, combine = self.k, self.lanes, self.finisher.epilogue.combiner(step)
        last = self.present - 1
        vectors = [totals.load(minimum(row, last) * lanes, lanes) for row in range(self.rows)]
        known = self.across_rows() | {step: _lane_for_each(k, vectors, combine)}
        for i in self.derived(step):
            self.by_row[i] = k.scratch(lanes, "float32", "by_row")
            value = self.finisher.evaluate(i, known, [*self.corner, 0], self.present, axis=-2)
            k.store(self.by_row[i], 0, value)

    def kind(self, step: int) -> str:
        return self.finisher.layer.program[step].op.removeprefix("row_")

    def derived(self, step: int) -> list[int]:
        """The floats that are the same along a row, wait for no later reduction, and are read by others."""
        epilogue, program = self.finisher.epilogue, self.finisher.layer.program
        reductions = set(epilogue.reductions)
        ready = {
            i
            for i in epilogue.uniform()
            if program[i].dtype == "float32"
            and max(epilogue.needs(i, reductions) & reductions, default=-1) == step
        }
        readers = (each for i, each in enumerate(program) if i not in ready and each.op != "load")
        return sorted(ready & {epilogue.last, *(i for each in readers for i in each.args)})


def _lane_for_each(k: Builder, vectors: list[Expr], combine: Combine) -> Expr:
    """Lane i is the total of vector i. Each round halves the lanes of each, so that two share a vector."""
    lanes = width = lanes_of(vectors[0])
    while (width := width // 2) >= 1:
        halves = [[i for i in range(2 * lanes) if i // width % 2 == half] for half in (0, 1)]
        pairs = [(vectors[i], vectors[min(i + 1, len(vectors) - 1)]) for i in range(0, len(vectors), 2)]
        vectors = [k.let(combine(*(shuffle(pair, half) for half in halves))) for pair in pairs]
    return vectors[0]
