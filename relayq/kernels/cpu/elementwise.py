"""Layers without a window: arithmetic, copies, concat and gather."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from relayq.graph.layer import Layer
from relayq.graph.sizes import ceil_div, is_open, typical
from relayq.kernels.builder import Builder, Memory, index, is_fixed, minimum, shuffle, unravel
from relayq.kernels.cpu.driver import TaskTiles
from relayq.kernels.cpu.finisher import Block, Finisher, Known
from relayq.kernels.cpu.isa import Cpu
from relayq.kernels.cpu.maps import LONG_ROW, is_transposed, with_adjacent_pixels, with_better_rows
from relayq.kernels.cpu.part_vectors import store_part
from relayq.kernels.cpu.tiles import Blocks, Tiling, merged_pixels, on_pixels, run_length
from relayq.kernels.indexing import concat_pieces, gathered
from relayq.kernels.kernel import Generator, Knobs, Tiles
from relayq.kernels.tir import Expr

# A task covers about this many pixels, so that its per-channel constants are loaded once for all of them.
RUN = 16


def _work(layer: Layer, lanes: int) -> float:
    return typical(math.prod(layer.shape)) * (len(layer.program) + 1) / lanes


class Elementwise(Generator):
    def decline(self, layer: Layer, machine: Cpu) -> str:
        return "it has a window" if layer.core and layer.core.op in ("conv", "pool") else ""

    def tiles(
        self, k: Builder, layer: Layer, machine: Cpu, knobs: Knobs, inputs: Sequence[Memory], output: Memory
    ) -> Iterator[Tiles]:
        isa, op = machine.isa(k), layer.core and layer.core.op
        pieces = []
        for piece in (
            concat_pieces(layer) if op == "concat" else [with_better_rows(layer, isa.lanes) or layer]
        ):
            turned = _turned(piece, isa.lanes)
            if turned:
                yield from _transpose(Finisher(turned, isa, inputs, output))
            else:
                pieces.append(piece)
        side_by_side = len({piece.shape[:-1] for piece in pieces}) == 1
        for sweep in [pieces] if side_by_side else [[piece] for piece in pieces]:
            pixels = (1, 1, *layer.shape[:-1]) if op == "gather" else merged_pixels(sweep)
            finishers = [Finisher(on_pixels(piece, pixels), isa, inputs, output) for piece in sweep]
            has_open_rows = len(sweep) == 1 and is_open(sweep[0].shape[-1])
            yield from _sweep_open_rows(finishers[0]) if has_open_rows else _sweep(k, finishers)


def _turned(layer: Layer, lanes: int) -> Layer | None:
    """The layer as `_transpose` takes it, if it has an operand to transpose and fills half of each square."""
    moved = None if layer.core or layer.shape[-1] < lanes // 2 else with_adjacent_pixels(layer, lanes)
    return moved and on_pixels(moved, merged_pixels([moved]))


def _transpose(finisher: Finisher) -> Iterator[TaskTiles]:
    """By squares, a vector a side. Transposed operands are read along the pixels, and turned in registers."""
    k, layer, lanes = finisher.k, finisher.layer, finisher.isa.lanes
    tiling = Tiling(layer.shape[:-1], 1, min(lanes, layer.shape[-2]))
    loads = {i: layer.operands[step.args[0]] for i, step in enumerate(layer.program) if step.op == "load"}
    turned = {i: operand for i, operand in loads.items() if is_transposed(operand.view)}

    def tile(task: Expr) -> None:
        *outer, first = tiling.corner(k, task)
        width = k.let(tiling.extent(-1, first), "width")
        together = math.gcd(tiling.columns, 4)
        squares = {i: k.scratch(lanes * lanes, layer.dtype(x), "square") for i, x in turned.items()}
        for block in Blocks(layer.shape[-1], 1, lanes).each(k):
            count = block.size if is_fixed(block.size) else lanes
            for i, operand in turned.items():
                channels = (block.start + minimum(n, block.size - 1) for n in range(count))
                rows = [k.let(finisher.load(operand, [*outer, first, n], width, -2)) for n in channels]
                for pixel, vector in enumerate(_turn(k, rows, lanes)[: tiling.columns]):
                    k.store(squares[i], pixel * lanes, vector)
            for run in k.serial((width + (together - 1)) // together, "run"):
                places = [run * together + j for j in range(together)]
                if not is_fixed(width):  # A square that is cut short repeats its last pixel.
                    places = [k.let(minimum(n, width - 1), "pixel") for n in places]
                pixels = [
                    (
                        [*outer, first + n],
                        [{i: square.load(n * lanes, lanes) for i, square in squares.items()}],
                    )
                    for n in places
                ]
                finisher.write(block, pixels)

    yield TaskTiles(tile, tiling.count, _work(layer, lanes), finisher)


def _turn(k: Builder, rows: list[Expr], lanes: int) -> list[Expr]:
    """The columns of a square, by zipping its upper half with its lower until each lane has gone round."""
    rows, half = rows + rows[-1:] * (lanes - len(rows)), lanes // 2
    zips = [[start + lane // 2 + lane % 2 * lanes for lane in range(lanes)] for start in (0, half)]
    for _ in range(half.bit_length()):
        rows = [k.let(shuffle([rows[i], rows[i + half]], order)) for i in range(half) for order in zips]
    return rows


def _sweep(k: Builder, finishers: Sequence[Finisher]) -> Iterator[TaskTiles]:
    """One pass over the pixels that these layers share."""
    pixels, lanes = finishers[0].layer.shape[:-1], finishers[0].isa.lanes
    # LLVM unrolls the run of each piece, so with many pieces long runs only take long to compile.
    tiling = Tiling(pixels, 1, run_length(pixels[-1], ceil_div(RUN, len(finishers))))

    def tile(task: Expr) -> None:
        *outer, first = tiling.corner(k, task)
        for finisher in finishers:
            for block in _blocks(finisher.layer, lanes).each(k):
                for i in k.serial(tiling.extent(-1, first), "pixel"):
                    pixel = [*outer, first + i]
                    finisher.write(block, [(pixel, _known(finisher, pixel, block))])

    yield TaskTiles(
        tile, tiling.count, sum(_work(finisher.layer, lanes) for finisher in finishers), finishers[0]
    )


def _sweep_open_rows(finisher: Finisher) -> Iterator[TaskTiles]:
    """A row may be the whole tensor, so a tile is one stretch of a row."""
    k, layer, lanes = finisher.k, finisher.layer, finisher.isa.lanes
    stretch = LONG_ROW * lanes
    grid = (*layer.shape[:-1], ceil_div(layer.shape[-1], stretch))

    def tile(task: Expr) -> None:
        *pixel, number = (k.let(i, "tile") for i in unravel(task, grid))
        length = k.let(minimum(stretch, layer.shape[-1] - index(number) * stretch), "length")
        for within in replace(_blocks(layer, lanes), channels=length).each(k):
            block = replace(within, start=number * stretch + within.start)
            finisher.write(block, [(pixel, _known(finisher, pixel, block))])

    yield TaskTiles(tile, math.prod(grid), _work(layer, lanes), finisher)


def _blocks(layer: Layer, lanes: int) -> Blocks:
    """A gather along the last axis finds each element by itself."""
    scattered = layer.core and layer.core.axis == len(layer.arguments[0].view.shape) - 1
    return Blocks(layer.shape[-1], 1, 1) if scattered else Blocks(layer.shape[-1], 4, lanes)


def _known(finisher: Finisher, pixel: Sequence[Expr], block: Block) -> list[Known]:
    """What a gather finds for each vector of a block. No other layer here has a core."""
    layer = finisher.layer
    if layer.core is None:
        return [{} for _ in block.widths]
    rows = [
        finisher.load(
            layer.arguments[0], gathered(finisher.k, layer, finisher.inputs, [*pixel[2:], channel]), width
        )
        for channel, width in block.vectors
    ]
    return finisher.with_core(rows)


class Interleave(Generator):
    """For a few channels, as in an image that arrives channel-first: vectors run along the pixels instead."""

    def decline(self, layer: Layer, machine: Cpu) -> str:
        if layer.core or not (len(layer.shape) > 1 and layer.shape[-1] <= 4):
            return "it has a core, or many channels"
        if with_better_rows(layer, machine.isa.lanes):
            return "its channels and pixels can be run as one axis"
        if len(layer.program) == 1 and layer.shape[-1] == 4 and layer.operands[0].view.strides[-1] == 1:
            return "copying each pixel whole is quicker"
        pixels = merged_pixels([layer])
        if pixels[-1] < machine.isa.lanes:
            return "its rows are shorter than a vector"
        adjacent = on_pixels(layer, pixels).output.strides[-2] == layer.shape[-1]
        return "" if adjacent else "its border lies between its pixels"

    def tiles(
        self, k: Builder, layer: Layer, machine: Cpu, knobs: Knobs, inputs: Sequence[Memory], output: Memory
    ) -> Iterator[Tiles]:
        isa, channels = machine.isa(k), layer.shape[-1]
        layer = on_pixels(layer, merged_pixels([layer]))
        finisher = Finisher(layer, isa, inputs, output)
        tiling = Tiling(layer.shape[:-1], 1, min(RUN, layer.shape[-2] // isa.lanes) * isa.lanes)

        def tile(task: Expr) -> None:
            *outer, first = tiling.corner(k, task)
            for vector in Blocks(k.let(tiling.extent(-1, first), "width"), 1, isa.lanes).each(k):
                pixel, (width,) = [*outer, first + vector.start], vector.widths
                planes = finisher.results(
                    [({}, [*pixel, channel], width) for channel in range(channels)], axis=-2
                )
                order = [
                    channel * isa.lanes + lane for lane in range(isa.lanes) for channel in range(channels)
                ]
                address, values = layer.output.at([*pixel, 0]), shuffle(planes, order)
                if is_fixed(width):
                    k.store(output, address, values)
                else:
                    store_part(isa, output, address, values, width * channels)

        yield TaskTiles(tile, tiling.count, _work(layer, isa.lanes), finisher)
