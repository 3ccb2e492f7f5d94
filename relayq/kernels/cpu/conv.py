"""Direct convolution, which is also dense and matmul: a register tile of pixels by vectors of filters."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from relayq.errors import RelayqError
from relayq.graph import build as b
from relayq.graph.layer import Layer, Operand, arguments_of, with_arguments
from relayq.graph.node import Node, Shape
from relayq.graph.sizes import ceil_div, is_open, least, typical
from relayq.graph.view import View
from relayq.kernels.builder import (
    Builder,
    Memory,
    constant,
    convert,
    element_of,
    index,
    is_fixed,
    minimum,
    resize,
    shuffle,
    unravel,
)
from relayq.kernels.cpu.driver import blocked_tiles
from relayq.kernels.cpu.finisher import Block, Finisher
from relayq.kernels.cpu.isa import Cpu, Isa
from relayq.kernels.cpu.part_vectors import load_part
from relayq.kernels.cpu.sums import LINE_BYTES, MAX_PIXELS, Flip, Sums, fits, flip_correction, step_cycles
from relayq.kernels.cpu.tiles import (
    WHOLE,
    Blocks,
    Tiling,
    merged_pixels,
    on_pixels,
    sizes,
    tap_strides,
    window_corners,
)
from relayq.kernels.kernel import Generator, Knobs, Space, Tiles
from relayq.kernels.tir import Expr
from relayq.passes.fuse import copy_of

L1_BYTES, L2_BYTES = 32 << 10, 320 << 10
CHUNK_PIXELS = 56
# A tile of up to this many vectors of sums runs its epilogue straight from the registers.
INLINE_SUMS = 12
# From this many products for each value of the data, a pass that widens it pays.
WIDENED_USES = 24
# Each pixel of a short tile takes a register for its address.
FEW_PIXELS = 6


@dataclass(frozen=True)
class Reduction:
    """One sum of a conv: a run of `length` adjacent elements at each of `taps`, in words of `word` elements.

    If the run ends in part of a word, the last word steps back to end with it, and meets zero weights there.
    A run of open length may be shorter than a word, so its last word is loaded in part.
    """

    taps: Shape
    strides: Shape
    length: int
    word: int

    @staticmethod
    def of(layer: Layer) -> "Reduction":
        assert layer.core
        data, window = layer.arguments[0], layer.core.window
        taps, strides, length = window.size, tap_strides(layer), data.view.shape[-1] // layer.core.groups
        if taps and strides[-1] == length:  # a row of the window is one run
            taps, strides, length = taps[:-1], strides[:-1], length * taps[-1]
        return Reduction(taps, strides, length, 4 // np.dtype(layer.dtype(data)).itemsize)

    @property
    def words(self) -> int:
        return ceil_div(self.length, self.word)

    @property
    def steps(self) -> int:
        return math.prod(self.taps) * self.words


def pad_axis(x: Node, axis: int, multiple: int) -> Node:
    return b.pad(x, [(0, -n % multiple if i == axis % x.rank else 0) for i, n in enumerate(x.shape)])


def _shares_vectors(filters: int, depth: int, word: int, lanes: int) -> bool:
    """Whether several groups of this size fill one vector of filters, with their data in one register."""
    return filters < lanes and lanes % filters == 0 and depth <= filters * word


def _uses_of_each_value(layer: Layer) -> float:
    """The products that a conv makes of each value in the tensor that holds its data."""
    assert layer.core
    data, weights = layer.arguments[:2]
    products = math.prod(layer.shape) * layer.core.window.taps * weights.view.shape[-1]
    return typical(products) / typical(layer.inputs[data.source].size)


def with_wide_data(node: Node) -> Node:
    """Where bytes are multiplied as 16 bits, a layer of its own widens them once, and not for each tile."""
    data, *others = node.attrs["layer"].arguments
    wide = b.cast(node.inputs[data.source], "int16")
    return with_arguments(
        node.with_inputs([*node.inputs, wide]), [Operand(len(node.inputs), data.view), *others]
    )


def _with_adjacent_channels(node: Node) -> Node:
    """Copy each operand that many pixels share, if its vectors would have to be gathered lane by lane."""
    layer, inputs = node.attrs["layer"], list(node.inputs)

    def copied(operand: Operand) -> Operand:
        distinct = operand.view.without_repeats()
        is_shared = typical(math.prod(layer.shape)) >= FEW_PIXELS * typical(math.prod(distinct.shape))
        if operand.view.strides[-1] in (0, 1) or not is_shared:
            return operand
        inputs.append(copy_of(inputs[operand.source], distinct))
        return Operand(len(inputs) - 1, View.dense(distinct.shape).broadcast(layer.shape))

    return replace(layer, operands=tuple(map(copied, layer.operands))).node(inputs, **node.attrs)


@dataclass(frozen=True)
class Problem:
    """A prepared conv, on the fewest axes of pixels that its operands allow."""

    layer: Layer
    corners: View
    sets: View  # where each pixel's weights start
    reduction: Reduction
    groups: int  # 1 if they share vectors

    @staticmethod
    def of(layer: Layer) -> "Problem":
        assert layer.core
        corners, weights = window_corners(layer), layer.arguments[1].view
        sets = View(corners.shape, (weights.strides[0], *[0] * (len(corners.shape) - 1)), weights.offset)
        pixels = merged_pixels([layer], [corners, sets])
        if weights.shape[0] > 1 and len(pixels) == 2:  # a tile must not span two sets of weights
            pixels = (pixels[0], 1, pixels[1]) if pixels[0] > 1 else (pixels[1], 1, 1)
        merged = [view.reshape((*pixels, view.shape[-1])) for view in (corners, sets)]
        assert merged[0] and merged[1]
        return Problem(on_pixels(layer, pixels), merged[0], merged[1], Reduction.of(layer), weights.shape[1])

    @property
    def pixels(self) -> Shape:
        return self.layer.shape[:-1]

    @property
    def filters(self) -> int:
        return self.layer.shape[-1] // self.groups

    @property
    def narrow_groups(self) -> int:
        """How many groups there are, if they share vectors: each lane then takes its own group's data."""
        assert self.layer.core
        return self.layer.core.groups if self.layer.core.groups > self.groups else 0

    def parts(self, isa: type[Isa]) -> int:
        return isa.parts if self.reduction.word == 4 else 1

    def fits(self, rows: int, columns: int, vectors: int, isa: type[Isa]) -> bool:
        return fits(rows * columns, vectors, self.parts(isa), isa)

    def cycles(self, rows: int, columns: int, vectors: int, isa: type[Isa]) -> float:
        pixels, steps = rows * columns, typical(self.reduction.steps)
        full, rest = divmod(ceil_div(typical(self.filters), isa.lanes), vectors)

        def tile(vectors: int) -> float:
            step = step_cycles(pixels, vectors, self.parts(isa), steps * vectors * isa.lanes * 4 > L1_BYTES)
            if self.reduction.word == 2:  # Each product is added by itself, and the weights are widened.
                step += (pixels / 6 + 0.5) * vectors
            parking = pixels * vectors * 0.7 + 10 if pixels * vectors > INLINE_SUMS else 0
            return steps * step + pixels * (vectors + ceil_div(vectors, 4)) + parking + 5

        tiles = Tiling(self.pixels, rows, columns).typical_count * self.groups
        if is_open(self.filters):  # On average, half a block is left for single vectors.
            singles = min((vectors + 1) / 2, full * vectors + rest)
            return tiles * ((full + (rest - singles) / vectors) * tile(vectors) + singles * tile(1))
        return tiles * (full * tile(vectors) + (rest and tile(rest)))


class DirectConv(Generator):
    """Weights are packed as [samples, groups, vectors, steps, lanes, word]: one stream a vector."""

    def __init__(self, name: str, integer: bool) -> None:
        super().__init__(name)
        self.integer = integer

    def decline(self, layer: Layer, machine: Cpu) -> str:
        if layer.core is None or layer.core.op != "conv":
            return "not a conv"
        integer = layer.dtype(layer.arguments[0]) in b.INT8_TYPES
        return "" if integer == self.integer else f"the data is {'' if integer else 'not '}8-bit"

    def prepare(self, node: Node, machine: Cpu) -> Node:
        isa, node = machine.isa, _with_adjacent_channels(node)
        if self.integer and isa.parts == 2 and _uses_of_each_value(node.attrs["layer"]) >= WIDENED_USES:
            node = with_wide_data(node)
        layer = node.attrs["layer"]
        data, weights, _ = arguments_of(node)
        groups, depth = layer.core.groups, weights.shape[-1]
        reduction = Reduction.of(layer)
        if _shares_vectors(layer.shape[-1] // groups, depth, reduction.word, isa.lanes):
            groups = 1
        weights = b.reshape(weights, (-1, groups, layer.shape[-1] // groups, layer.core.window.taps, depth))
        weights = pad_axis(weights, 2, isa.lanes)
        samples, _, filters, *_ = weights.shape
        runs = b.reshape(weights, (samples, groups, filters, -1, reduction.length))
        whole = reduction.length // reduction.word * reduction.word
        if not is_open(reduction.length) and 0 < whole < reduction.length:
            tail = b.pad(
                b.slice_axis(runs, -1, whole, None), [(0, 0)] * 4 + [(-reduction.length % reduction.word, 0)]
            )
            runs = b.concat([b.slice_axis(runs, -1, 0, whole), tail], -1)
        words = b.reshape(
            pad_axis(runs, -1, reduction.word),
            (samples, groups, -1, isa.lanes, reduction.steps, reduction.word),
        )
        starts = flip_correction(b.reshape(weights, (samples, groups, filters, -1)), data.dtype, isa)
        packed = b.transpose(words, (0, 1, 2, 4, 3, 5))
        return with_arguments(node, [layer.arguments[0], packed, *starts])

    def space(self, layer: Layer, machine: Cpu) -> Space:
        problem, isa = Problem.of(layer), machine.isa
        most_vectors = 1 if problem.narrow_groups else 8
        return {
            "rows": (1,) if is_open(problem.pixels[-2:]) else sizes(problem.pixels[-2], 4),
            "columns": sizes(problem.pixels[-1], MAX_PIXELS),
            "vectors": tuple(range(1, min(ceil_div(problem.filters, isa.lanes), most_vectors) + 1)),
            "chunk": (1, 2, 4, 8, 16, 32, 64, WHOLE),
            "prefetch": (0, 1),
        }

    def defaults(self, layer: Layer, machine: Cpu) -> Knobs:
        return _defaults(self, layer, machine)

    def tiles(
        self, k: Builder, layer: Layer, machine: Cpu, knobs: Knobs, inputs: Sequence[Memory], output: Memory
    ) -> Iterator[Tiles]:
        problem, isa = Problem.of(layer), machine.isa(k)
        rows, columns, vectors = knobs["rows"], knobs["columns"], knobs["vectors"]
        if not problem.fits(rows, columns, vectors, machine.isa):
            raise RelayqError(
                f"A tile of {rows}x{columns} pixels by {vectors} vectors does not fit the registers."
            )
        finisher = Finisher(problem.layer, isa, inputs, output)
        tiling, blocks = (
            Tiling(problem.pixels, rows, columns),
            Blocks(problem.filters, vectors, isa.lanes, problem.groups),
        )
        work = 2 * problem.cycles(rows, columns, vectors, machine.isa)

        def tile(corner: list[Expr], block: Block, place: Expr) -> None:
            in_chunk = least(math.prod(tiling.grid[-2:]), math.prod(tiling.chunk(knobs["chunk"])))
            ahead = (place, in_chunk) if knobs["prefetch"] else None
            for width in tiling.widths(k, corner[-1]):
                if is_fixed(width):
                    sums = _multiply_tile(problem, isa, inputs, tiling, corner, block, ahead)
                    _finish_tile(finisher, tiling, corner, block, sums)
                else:
                    _short_tile(problem, finisher, tiling, corner, block, ahead, width)

        yield blocked_tiles(tile, tiling, blocks, knobs["chunk"], work, finisher)


@cache
def _defaults(generator: DirectConv, layer: Layer, machine: Cpu) -> Knobs:
    problem, isa, space = Problem.of(layer), machine.isa, generator.space(layer, machine)
    tiles = itertools.product(space["rows"], space["columns"], space["vectors"])
    costs = {(r, c, v): problem.cycles(r, c, v, isa) for r, c, v in tiles if problem.fits(r, c, v, isa)}
    rows, columns, vectors = min(costs, key=costs.__getitem__)
    weights = typical(layer.inputs[layer.arguments[1].source].size) * (
        4 if problem.reduction.word == 1 else 1
    )
    # Going by pixels lets each thread read mostly what it wrote in the layer before, and stream it once.
    # That needs weights that stay in cache; larger ones are streamed once instead, a block at a time.
    by_blocks = weights > L2_BYTES or Tiling(problem.pixels, rows, columns).typical_count < 4
    pixels = CHUNK_PIXELS if typical(math.prod(problem.pixels)) > 4 * CHUNK_PIXELS else CHUNK_PIXELS // 4
    chunk = WHOLE if by_blocks else min(n for n in space["chunk"] if n * rows * columns >= pixels)
    # Even weights that stay in cache start out of it, since the other layers have run in between.
    prefetch = int(by_blocks or weights > L1_BYTES // 2)
    return {"rows": rows, "columns": columns, "vectors": vectors, "chunk": chunk, "prefetch": prefetch}


def _multiply_tile(
    problem: Problem,
    isa: Isa,
    inputs: Sequence[Memory],
    tiling: Tiling,
    corner: list[Expr],
    block: Block,
    ahead: tuple[Expr, int] | None,
    last: Expr | None = None,
) -> Sums:
    """With `ahead`, this tile, one of so many in its chunk, fetches its share of the next block's weights.

    The pixels after the `last` repeat it.
    """
    k, reduction, count = isa.k, problem.reduction, len(block.widths)
    data, weights = (inputs[operand.source] for operand in problem.layer.arguments[:2])
    width, depth = isa.lanes * reduction.word, problem.corners.shape[-1] // problem.groups
    vectors, stream = ceil_div(problem.filters, isa.lanes), reduction.steps * width
    channel = block.group * depth
    if problem.narrow_groups:
        depth, per_group = depth // problem.narrow_groups, problem.filters // problem.narrow_groups
        channel = block.vector * (isa.lanes // per_group * depth)
    first = k.let(problem.corners.at([*corner, channel]), "data")
    filters = problem.sets.at([*corner, 0]) + (block.group * vectors + block.vector) * stream
    pixels = View((tiling.rows, tiling.columns), problem.corners.strides[-3:-1])

    flip, starts = Flip(isa, problem.layer, inputs), [constant(0, "float32", isa.lanes)] * count
    if reduction.word > 1:
        starts = [flip.start((filters // stream + j) * isa.lanes) for j in range(count)]
    sums = Sums(isa, tiling.rows * tiling.columns, starts, flip)

    def distance(pixel: Expr) -> Expr:
        return pixels.at(unravel(pixel if last is None else minimum(pixel, last), pixels.shape))

    def load_word(address: Expr, start: Expr) -> Expr:
        size = min(reduction.word, reduction.length)
        if is_open(start):
            return load_part(isa, data, address + start, reduction.word, reduction.length - start)
        if not problem.narrow_groups:
            return resize(data.load(address + start, size), reduction.word)
        lanes = (min(lane, block.size - 1) // per_group * depth + start for lane in range(isa.lanes))
        order = [lane + i % size for lane in lanes for i in range(reduction.word)]
        return shuffle([data.load(address, block.size // per_group * depth)], order)

    def step(offset: Expr, start: Expr, number: Expr) -> None:
        if ahead:
            share, line = ceil_div(count * width, ahead[1]), LINE_BYTES // np.dtype(weights.dtype).itemsize
            position = filters + count * stream + (ahead[0] * reduction.steps + number) * share
            # A short tile may be the only one in its chunk, and a whole one is taken to have company.
            reach = count * width // (2 if last is None else 1) if is_open(share) else share
            for extra in range(0, reach, line):
                isa.prefetch(weights, position + extra)
        loaded = [weights.load(filters + j * stream + number * width, width) for j in range(count)]
        sums.add(
            [convert(w, "int16") for w in loaded] if data.dtype == "int16" else loaded,
            lambda pixel: load_word(first + offset + distance(pixel), start),
        )

    whole = reduction.length // reduction.word
    for tap in k.grid(reduction.taps, "tap"):
        offset = View(reduction.taps, reduction.strides).at(tap)
        number = View.dense(reduction.taps).at(tap) * reduction.words
        for word in range(whole) if problem.narrow_groups else k.serial(whole, "word"):
            step(offset, word * reduction.word, number + word)
        if is_open(reduction.length) and reduction.length % reduction.word:
            with k.when(index(reduction.length % reduction.word) > 0):
                step(offset, whole * reduction.word, number + whole)
        elif whole < reduction.words:
            step(offset, max(reduction.length - reduction.word, 0), number + whole)
    return sums


def _short_tile(
    problem: Problem,
    finisher: Finisher,
    whole: Tiling,
    corner: list[Expr],
    block: Block,
    ahead: tuple[Expr, int] | None,
    width: Expr,
) -> None:
    """The end of an open row, a few pixels at a time."""
    k, pitch = finisher.k, len(block.widths) * finisher.isa.lanes
    few = replace(whole, columns=min(ceil_div(whole.columns, 2), FEW_PIXELS))
    for part in k.serial((width + (few.columns - 1)) // few.columns, "part"):
        start = [*corner[:-1], corner[-1] + part * few.columns]
        pixels = k.let(minimum(few.columns, width - part * few.columns), "pixels")
        sums = _multiply_tile(problem, finisher.isa, finisher.inputs, few, start, block, ahead, pixels - 1)
        parked = k.scratch(few.columns * pitch, element_of(sums.at(0)[0]), "parked")
        sums.park(parked, 0, pitch)
        finisher.write_tile(block, start, 1, pixels, parked, few.columns)


def _finish_tile(finisher: Finisher, tiling: Tiling, corner: list[Expr], block: Block, sums: Sums) -> None:
    count, lanes = len(block.widths), finisher.isa.lanes
    if sums.pixels * count <= INLINE_SUMS:
        places = itertools.product(range(tiling.rows), range(tiling.columns))
        pixels = [[*corner[:-2], corner[-2] + i, corner[-1] + j] for i, j in places]
        finisher.write(block, [(pixel, finisher.with_core(sums.at(n))) for n, pixel in enumerate(pixels)])
        return
    parked = finisher.k.scratch(sums.pixels * count * lanes, element_of(sums.at(0)[0]), "parked")
    sums.park(parked, 0, count * lanes)
    finisher.write_tile(block, corner, tiling.rows, tiling.columns, parked)
