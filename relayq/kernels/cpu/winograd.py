"""3x3 convolution by Winograd's F(4x4, 3x3), in integers and exact to the bit.

A tile of 4x4 results takes 36 products a channel instead of 144. Data and weights are transformed into 16
bits without rounding, and 16-bit products run at half the rate of 8-bit ones, so the multiplies take half
the time. With the transforms scaled to whole numbers the result is 576 times the sum, modulo 2^32. Since
576 = 9 * 64 and 9 is invertible, that determines any sum below 2^25.

The weights stay 8-bit in the module and in memory. Each thread transforms them as it needs them.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial

import numpy as np

from relayq.errors import RelayqError
from relayq.graph import build as b
from relayq.graph.layer import Layer, arguments_of, with_arguments
from relayq.graph.node import Node, Window
from relayq.graph.sizes import bounds, ceil_div, is_open, typical
from relayq.kernels.builder import (
    Builder,
    Memory,
    constant,
    convert,
    index,
    is_fixed,
    lanes_of,
    maximum,
    minimum,
)
from relayq.kernels.cpu.conv import L1_BYTES, pad_axis
from relayq.kernels.cpu.driver import TaskTiles
from relayq.kernels.cpu.finisher import Block, Finisher
from relayq.kernels.cpu.isa import Cpu, Isa, Sse2, wrapping
from relayq.kernels.cpu.sums import LINE_BYTES, MAX_PIXELS, Sums, fits, step_cycles
from relayq.kernels.cpu.tiles import Blocks, Tiling, sizes
from relayq.kernels.kernel import Generator, Knobs, Space, Tiles
from relayq.kernels.tir import Expr, T

TILE, POINTS = 4, 6
POSITIONS = POINTS * POINTS
MAX_SUM = 2**25
INVERSE_OF_9 = pow(9, -1, 2**32)
# What a thread's transformed data and weights may take of the second-level cache.
CACHE_BYTES = 900 << 10
# The direct kernel's time over that of its multiplies alone.
DIRECT_OVERHEAD = 1.1

Transform = Callable[[Builder, Sequence[Expr]], list[Expr]]


def _times(x: Expr, factor: int) -> Expr:
    return x * constant(factor, "int16", lanes_of(x))


def _transform_data(k: Builder, d: Sequence[Expr]) -> list[Expr]:
    """At the points 0, 1, -1, 2, -2 and infinity. Applied twice it reaches 100 * 255, within int16."""
    even, odd = k.let(d[4] - _times(d[2], 4)), k.let(d[3] - _times(d[1], 4))
    near, far = k.let(d[4] - d[2]), k.let(d[3] - d[1])
    first, last = _times(d[0] - d[2], 4) + near, d[5] - d[3] - _times(far, 4)
    return [first, even + odd, even - odd, near + _times(far, 2), near - _times(far, 2), last]


def _transform_weights(k: Builder, g: Sequence[Expr]) -> list[Expr]:
    """24 times the usual transform, but for a factor 2 at infinity. Applied twice it reaches 144 * 128."""
    ends, spread = k.let(g[0] + g[2]), k.let(g[0] + _times(g[2], 4))
    middle = [
        _times(ends + g[1], -4),
        _times(g[1] - ends, 4),
        spread + _times(g[1], 2),
        spread - _times(g[1], 2),
    ]
    return [_times(g[0], 6), *middle, _times(g[2], 12)]


def _transform_sums(k: Builder, m: Sequence[Expr]) -> list[Expr]:
    def add(x: Expr, y: Expr, shift: int = 0) -> Expr:
        return wrapping(T.Add, x, y << constant(shift, "int32", lanes_of(y)) if shift else y)

    even1, even2 = (k.let(add(m[i], m[i + 1])) for i in (1, 3))
    odd1, odd2 = (k.let(wrapping(T.Sub, m[i], m[i + 1])) for i in (1, 3))
    return [
        add(add(m[0], even1), even2),
        add(odd1, odd2, 1),
        add(even1, even2, 2),
        add(add(odd1, odd2, 3), m[5], 1),
    ]


@dataclass(frozen=True)
class _Plan:
    """A task takes `chunk` tiles through a block of `vectors` vectors of filters, `group` at a time."""

    layer: Layer
    isa: type[Isa]
    chunk: int
    group: int
    vectors: int

    @property
    def tiling(self) -> Tiling:
        return Tiling(self.layer.shape[:-1], TILE, TILE)

    @property
    def channels(self) -> int:
        return self.layer.arguments[0].view.shape[-1]

    @property
    def chunks(self) -> int:
        return ceil_div(self.tiling.count, self.chunk)

    @property
    def blocks(self) -> Blocks:
        return Blocks(self.layer.shape[-1], self.vectors, self.isa.lanes)

    @property
    def filters(self) -> int:
        """With the zeros that fill their last vector."""
        return ceil_div(self.layer.shape[-1], self.isa.lanes) * self.isa.lanes

    @property
    def resident(self) -> bool:
        """Whether all the transformed weights stay in cache, so that a thread transforms them only once."""
        return 2 * POSITIONS * self.channels * self.filters <= CACHE_BYTES // 2

    @property
    def fits(self) -> bool:
        return self.group <= self.chunk and fits(self.group, self.vectors, 1, self.isa)

    @property
    def cycles(self) -> float:
        lanes, filters, steps = self.isa.lanes, self.filters, POSITIONS * self.channels // 2
        full, rest = divmod(filters // lanes, self.vectors)

        def block(vectors: int) -> float:
            step = step_cycles(self.group, vectors, self.isa.parts, streamed=True)
            group = steps * step + self.group * vectors * (POSITIONS + 100) + POSITIONS * 10
            if POSITIONS * self.group * vectors * lanes * 4 > L1_BYTES:  # The sums leave that cache.
                group += 2 * POSITIONS * self.group * vectors
            return ceil_div(self.chunk, self.group) * group

        data = self.chunk * ceil_div(self.channels, 2 * lanes) * 130
        weights = steps * filters / lanes * 2.5 * (1 if self.resident else self.chunks)
        held = 2 * POSITIONS * self.channels * (self.chunk + (filters if self.resident else self.blocks.size))
        total = weights + self.chunks * (data + full * block(self.vectors) + (rest and block(rest)))
        # A single block of filters cannot be shared between threads, nor an odd number of chunks evenly.
        tasks = self.chunks * self.blocks.count
        return total * (1 + 0.1 * (held / CACHE_BYTES) ** 2) * (1 + tasks % 2 / tasks / 2)


def _planned_for(layer: Layer) -> Layer:
    """The sizes that costs are counted at.

    Few tiles lose more to a bad choice than many, so an open batch is small.
    """
    if not is_open(layer.shape):
        return layer
    fixed = typical(layer)
    return replace(fixed, shape=(max(bounds(layer.shape[0])[0], 1), *fixed.shape[1:]))


def _obstacle(layer: Layer, isa: type[Isa]) -> str:
    core = layer.core
    if not (core and core.op == "conv" and core.groups == 1 and core.window == Window.of((3, 3))):
        return "not a plain 3x3 conv"
    data, weights = layer.arguments[:2]
    if layer.dtype(data) not in b.INT8_TYPES or len(weights.view.shape) > 4 or not issubclass(isa, Sse2):
        return "it needs 8-bit operands and a 16-bit dot product"
    channels, (_, height, width, filters) = data.view.shape[-1], layer.shape
    if channels < 2 * isa.lanes or channels % 2 or filters < isa.lanes or min(height, width) < TILE:
        return "its channels or pixels do not fill the vectors or the tiles"
    return ""


def _space(layer: Layer, isa: type[Isa]) -> Space:
    tiles = Tiling(_planned_for(layer).shape[:-1], TILE, TILE).count
    return {
        "chunk": tuple(n for n in sizes(tiles, 70) if n >= min(tiles, 6)),
        "group": tuple(range(1, min(tiles, MAX_PIXELS) + 1)),
        "vectors": tuple(range(1, min(ceil_div(layer.shape[-1], isa.lanes), 4) + 1)),
    }


@cache
def _best(layer: Layer, machine: Cpu) -> _Plan:
    isa = machine.isa
    every_setting = itertools.product(*_space(layer, isa).values())
    plans = (_Plan(_planned_for(layer), isa, *knobs) for knobs in every_setting)
    return min((plan for plan in plans if plan.fits), key=lambda plan: plan.cycles)


def time_over_direct(layer: Layer, machine: Cpu) -> float:
    """What the cost model expects of this kernel. Infinite if it cannot run the layer."""
    isa = machine.isa
    if _obstacle(layer, isa):
        return math.inf
    layer = _planned_for(layer)
    best = _best(layer, machine)
    products = math.prod(layer.shape[:-1]) * best.filters * 9 * best.channels
    return best.cycles / (DIRECT_OVERHEAD * products * isa.parts**2 / (8 * isa.lanes))


class Winograd(Generator):
    """Weights are packed as [vectors, pairs of channels, taps, lanes, 2]."""

    def decline(self, layer: Layer, machine: Cpu) -> str:
        return _obstacle(layer, machine.isa) or (
            "" if time_over_direct(layer, machine) < 1 else "the direct kernel is as fast"
        )

    def decline_values(self, node: Node, machine: Cpu) -> str:
        operand = node.attrs["layer"].arguments[1]
        if not node.inputs[operand.source].is_const:
            return "its weights are not constant"
        weights = operand.view.read(node.inputs[operand.source].value).astype("int32")
        size, total = (x.sum((1, 2, 3)) for x in (np.abs(weights), weights))
        largest = np.maximum(255 * (size + np.abs(total)) // 2, 128 * size)
        return "" if largest.max() < MAX_SUM else "its sums could exceed 2^25"

    def prepare(self, node: Node, machine: Cpu) -> Node:
        weights = pad_axis(arguments_of(node)[1], 0, machine.isa.lanes)
        pairs = b.reshape(weights, (-1, machine.isa.lanes, 9, weights.shape[-1] // 2, 2))
        return with_arguments(node, [node.attrs["layer"].arguments[0], b.transpose(pairs, (0, 3, 2, 1, 4))])

    def space(self, layer: Layer, machine: Cpu) -> Space:
        return _space(layer, machine.isa)

    def defaults(self, layer: Layer, machine: Cpu) -> Knobs:
        best = _best(layer, machine)
        return {"chunk": best.chunk, "group": best.group, "vectors": best.vectors}

    def tiles(
        self, k: Builder, layer: Layer, machine: Cpu, knobs: Knobs, inputs: Sequence[Memory], output: Memory
    ) -> Iterator[Tiles]:
        plan = _Plan(layer, machine.isa, **knobs)
        if not plan.fits:
            raise RelayqError(
                f"{plan.group} tiles by {plan.vectors} vectors do not fit the registers or the chunk."
            )
        finisher = Finisher(layer, machine.isa(k), inputs, output)
        blocks = plan.blocks

        def tile(task: Expr) -> None:
            chunks = Tiling((1, plan.tiling.count), 1, plan.chunk)
            first = k.let(chunks.start(-1, task // blocks.count), "first")
            count = k.let(chunks.extent(-1, first), "count")
            transforms = _Transforms(plan, finisher, first)
            held = k.scratch(1, "int32", "held", first=-1)
            if plan.resident:
                with k.when(held.load(0) < 0):
                    transforms.load_weights(0, plan.filters // machine.isa.lanes)
            with k.when(held.load(0) != first):
                k.store(held, 0, index(first))
                transforms.load_data(count)
            for block in blocks.select(k, task % blocks.count):
                if not plan.resident:
                    transforms.load_weights(block.vector, len(block.widths))
                for i in k.serial((count + (plan.group - 1)) // plan.group, "group"):
                    start = k.let(minimum(i * plan.group, maximum(count - plan.group, 0)), "start")
                    transforms.multiply(block, start, i)
                    transforms.finish(block, start, minimum(plan.group, count))

        work = 2 * replace(plan, layer=typical(layer)).cycles
        yield TaskTiles(tile, plan.chunks * blocks.count, work, finisher)


@dataclass(frozen=True)
class _Square:
    """`size` by `size` vectors in memory. Rows and columns beyond the `last` ones repeat those."""

    memory: Memory
    start: Expr
    row_stride: int
    column_stride: int
    size: int
    last: Sequence[Expr] = ()

    def at(self, row: Expr, column: Expr) -> Expr:
        if not all(map(is_fixed, self.last)):
            row, column = map(minimum, (row, column), self.last)
        return self.start + row * self.row_stride + column * self.column_stride

    def load(self, row: Expr, column: Expr, lanes: int) -> Expr:
        return self.memory.load(self.at(row, column), lanes)


class _Transforms:
    """A thread's transformed data, weights and sums: one matrix of each for each of the 36 positions."""

    def __init__(self, plan: _Plan, finisher: Finisher, first: Expr) -> None:
        self.plan, self.finisher, self.first, self.k, self.lanes = (
            plan,
            finisher,
            first,
            finisher.k,
            plan.isa.lanes,
        )
        k, width = self.k, plan.vectors * self.lanes
        filters = plan.filters if plan.resident else width

        def matrices(size: int, line: int, dtype: str, name: str) -> tuple[Memory, int]:
            stride = (ceil_div(size, line) | 1) * line  # an odd number of cache lines, to use all the sets
            return k.scratch(POSITIONS * stride, dtype, name), stride

        self.data, self.data_stride = matrices(plan.chunk * plan.channels, 32, "int16", "data")
        self.weights, self.weights_stride = matrices(plan.channels * filters, 32, "int16", "weights")
        self.sums, self.sums_stride = matrices(plan.group * width, 16, "int32", "sums")

    def transform(self, function: Transform, source: _Square) -> Iterator[tuple[Expr, list[Expr]]]:
        """Apply `function` down the columns of a square of vectors, then loop over its transformed rows."""
        k, size = self.k, source.size
        dtype, lanes = ("int32", self.lanes) if source.memory is self.sums else ("int16", 2 * self.lanes)
        between = _Square(k.scratch(POSITIONS * lanes, dtype, "between"), 0, size * lanes, lanes, size)
        for j in k.unrolled(size):
            column = function(k, [k.let(convert(source.load(i, j, lanes), dtype)) for i in range(size)])
            for i, value in enumerate(column):
                k.store(between.memory, between.at(i, j), value)
        for i in k.serial(len(column), "row"):
            yield i, function(k, [k.let(between.load(i, j, lanes)) for j in range(size)])

    def scatter(self, function: Transform, source: _Square, memory: Memory, start: Expr, stride: int) -> None:
        for i, row in self.transform(function, source):
            for j, value in enumerate(row):
                self.k.store(memory, start + (i * POINTS + j) * stride, value)

    def load_data(self, count: Expr) -> None:
        k, plan, width = self.k, self.plan, 2 * self.lanes
        operand = plan.layer.arguments[0]
        memory, (row, column) = self.finisher.inputs[operand.source], operand.view.strides[1:3]
        for tile in k.serial(count, "tile"):
            corner = plan.tiling.corner(k, self.first + tile)
            last = [k.let(plan.tiling.extent(axis, corner[axis]) + 1, "last") for axis in (-2, -1)]
            for vector in k.serial(ceil_div(plan.channels, width), "vector"):
                channel = minimum(vector * width, plan.channels - width)
                source = _Square(memory, operand.view.at([*corner, channel]), row, column, POINTS, last)
                self.scatter(
                    _transform_data, source, self.data, tile * plan.channels + channel, self.data_stride
                )

    def load_weights(self, first: Expr, count: int) -> None:
        operand, width, pairs = self.plan.layer.arguments[1], 2 * self.lanes, self.plan.channels // 2
        memory = self.finisher.inputs[operand.source]
        for vector, pair in self.k.grid((count, pairs), "pair"):
            source = _Square(memory, operand.view.at([first + vector, pair, 0, 0, 0]), 3 * width, width, 3)
            start = (vector * pairs + pair) * width
            self.scatter(_transform_weights, source, self.weights, start, self.weights_stride)

    def prefetch_weights(self, block: Block, turn: Expr) -> None:
        """A share of the next block's, whose transform would otherwise wait for memory."""
        operand, turns = self.plan.layer.arguments[1], POSITIONS * ceil_div(self.plan.chunk, self.plan.group)
        memory, size = self.finisher.inputs[operand.source], 9 * self.plan.channels * block.size
        first, lines = operand.view.at([block.vector, 0, 0, 0, 0]) + size, ceil_div(size, turns * LINE_BYTES)
        for line in self.k.serial(lines, "line"):
            self.finisher.isa.prefetch(memory, first + (turn * lines + line) * LINE_BYTES)

    def multiply(self, block: Block, start: Expr, group: Expr) -> None:
        k, channels, width, count = self.k, self.plan.channels, 2 * self.lanes, len(block.widths)
        first, stream = block.vector if self.plan.resident else 0, channels * self.lanes

        def word(address: Expr, tile: Expr) -> Expr:
            return self.data.load(address + tile * channels, 2)

        for position in k.serial(POSITIONS, "position"):
            if not self.plan.resident:
                self.prefetch_weights(block, group * POSITIONS + position)
            sums = Sums(self.finisher.isa, self.plan.group, [constant(0, "int32", self.lanes)] * count)
            for pair in k.serial(channels // 2, "pair"):
                weights = position * self.weights_stride + first * stream + pair * width
                data = position * self.data_stride + start * channels + pair * 2
                sums.add(
                    [self.weights.load(weights + j * stream, width) for j in range(count)],
                    partial(word, data),
                )
            sums.park(self.sums, position * self.sums_stride, count * self.lanes)

    def finish(self, block: Block, start: Expr, tiles: Expr) -> None:
        k, lanes, count, stride = self.k, self.lanes, len(block.widths), self.sums_stride
        inverse, shift = (constant(n, "int32", lanes) for n in (INVERSE_OF_9, 6))
        parked = k.scratch(TILE * TILE * count * lanes, "int32", "parked")
        for tile in k.serial(tiles, "tile"):
            for vector in k.serial(count, "vector"):
                source = _Square(self.sums, (tile * count + vector) * lanes, POINTS * stride, stride, POINTS)
                for i, row in self.transform(_transform_sums, source):
                    for j, x in enumerate(row):
                        place = ((i * TILE + j) * count + vector) * lanes
                        k.store(parked, place, wrapping(T.Mul, x, inverse) >> shift)
            corner = self.plan.tiling.corner(k, self.first + start + tile)
            rows, columns = (self.plan.tiling.extent(axis, corner[axis]) for axis in (-2, -1))
            self.finisher.write_tile(block, corner, rows, columns, parked, TILE)
