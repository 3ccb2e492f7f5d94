"""Windows over each channel alone: pools, and the depthwise convs that the dot-product kernel declines."""

import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from relayq.graph import build as b
from relayq.graph.layer import Layer, arguments_of, with_arguments
from relayq.graph.node import Node, Shape
from relayq.graph.sizes import ceil_div, typical
from relayq.graph.view import View
from relayq.kernels.builder import Builder, Memory, constant, convert, is_fixed, minimum, resize, shuffle
from relayq.kernels.cpu.driver import PARALLEL_WORK, blocked_tiles
from relayq.kernels.cpu.finisher import Block, Finisher
from relayq.kernels.cpu.isa import Cpu
from relayq.kernels.cpu.part_vectors import load_part
from relayq.kernels.cpu.tiles import Blocks, Tiling, on_pixels, sizes, tap_strides, window_corners
from relayq.kernels.kernel import Generator, Knobs, Space, Tiles
from relayq.kernels.pools import by_bands
from relayq.kernels.tir import Expr

# A sum of this many bytes fits in 16 bits, of which a vector holds twice as many.
SHORT_SUM = 128


def is_depthwise(layer: Layer) -> bool:
    if layer.core is None or layer.core.op != "conv":
        return False
    data, weights = (operand.view.shape for operand in layer.arguments[:2])
    return 1 < layer.core.groups == data[-1] == layer.shape[-1] and len(weights) == len(data)


def as_image(layer: Layer) -> tuple[Layer, View]:
    """The layer and its windows' corners, with at least the axes of rows and columns."""
    pixels = (1, *layer.shape[:-1]) if len(layer.shape) < 3 else layer.shape[:-1]
    corners = window_corners(layer).reshape((*pixels, layer.shape[-1]))
    assert corners
    return on_pixels(layer, pixels), corners


def _taps(k: Builder, size: Shape) -> Iterator[list[Expr]]:
    for outer in k.grid(size[:-1], "tap"):
        for last in (k.unrolled if math.prod(size[-1:]) <= 5 else k.serial)(math.prod(size[-1:]), "tap"):
            yield [*outer, last][: len(size)]


def _work(layer: Layer, machine: Cpu) -> float:
    assert layer.core
    return typical(math.prod(layer.shape) * (layer.core.window.taps + 4)) / machine.isa.lanes


class Channelwise(Generator):
    def __init__(self, name: str, op: str) -> None:
        super().__init__(name)
        self.op = op

    def decline(self, layer: Layer, machine: Cpu) -> str:
        accepted = is_depthwise(layer) if self.op == "conv" else layer.core and layer.core.op == "pool"
        return "" if accepted else f"not a {'depthwise conv' if self.op == 'conv' else 'pool'}"

    def prepare(self, node: Node, machine: Cpu) -> Node:
        # By bands, each thread pools the rows that it wrote. By channels, it would read the other threads'.
        if _work(node.attrs["layer"], machine) > PARALLEL_WORK:
            node = by_bands(node)
        arguments = [node.attrs["layer"].arguments[0]]
        if self.op == "conv":
            weights = arguments_of(node)[1]
            arguments.append(b.transpose(b.reshape(weights, (weights.shape[0], -1)), (1, 0)))
        return with_arguments(node, arguments)

    def space(self, layer: Layer, machine: Cpu) -> Space:
        vectors = ceil_div(layer.shape[-1], machine.isa.lanes)
        return {
            "columns": sizes(as_image(layer)[0].shape[-2], 3),
            "vectors": tuple(sorted({min(n, vectors) for n in (1, 2, 4)})),
        }

    def defaults(self, layer: Layer, machine: Cpu) -> Knobs:
        space = self.space(layer, machine)
        vectors = space["vectors"][-1]
        most = 1 if self.op == "pool" else max(machine.isa.registers // 4 // vectors, 1)
        return {"columns": max(n for n in space["columns"] if n <= most), "vectors": vectors}

    def tiles(
        self, k: Builder, layer: Layer, machine: Cpu, knobs: Knobs, inputs: Sequence[Memory], output: Memory
    ) -> Iterator[Tiles]:
        isa, (image, corners) = machine.isa(k), as_image(layer)
        finisher = Finisher(image, isa, inputs, output)
        tiling = Tiling(image.shape[:-1], 1, knobs["columns"])
        blocks = Blocks(layer.shape[-1], knobs["vectors"], isa.lanes)

        def tile(corner: list[Expr], block: Block, place: Expr) -> None:
            last = tiling.extent(-1, corner[-1]) - 1  # A tile that is cut short repeats its last pixel.
            pixels = [[*corner[:-1], corner[-1] + minimum(i, last)] for i in range(tiling.columns)]
            totals = _reduce(layer, finisher, block, [corners.at([*pixel, 0]) for pixel in pixels])
            finisher.write(block, list(zip(pixels, map(finisher.with_core, totals), strict=True)))

        yield blocked_tiles(tile, tiling, blocks, typical(tiling.grid[-1]), _work(layer, machine), finisher)


def _reduce(layer: Layer, finisher: Finisher, block: Block, windows: Sequence[Expr]) -> list[list[Expr]]:
    """For the windows that start at these addresses, the total of each vector of a block."""
    assert layer.core
    k, isa, window, kind = finisher.k, finisher.isa, layer.core.window, layer.core.kind or "sum"
    data, *weights = layer.arguments
    result = dtype = layer.program[finisher.epilogue.core].dtype
    if not weights and kind == "sum" and layer.dtype(data) in b.INT8_TYPES and window.taps <= SHORT_SUM:
        dtype = "int16"
    # Narrow totals take a whole block at a time.
    spans = [(block.start, block.size)] if np.dtype(dtype).itemsize < 4 else block.vectors
    lanes = isa.lanes * len(block.widths) // len(spans)
    totals = [[k.allocate(1, f"{dtype}x{lanes}", "total") for _ in spans] for _ in windows]
    for total in itertools.chain(*totals):
        k.store(total, 0, constant(b.neutral(kind, dtype), dtype, lanes))

    for tap in _taps(k, window.size):
        offset, number = View(window.size, tap_strides(layer)).at(tap), View.dense(window.size).at(tap)
        for j, (channel, width) in enumerate(spans):
            factors = [k.let(convert(finisher.load(w, [number, channel], width), dtype)) for w in weights]
            for start, row in zip(windows, totals, strict=True):
                memory, address = finisher.inputs[data.source], start + offset + channel
                x = (
                    memory.load(address, width)
                    if is_fixed(width)
                    else load_part(isa, memory, address, lanes, width)
                )
                x, total = convert(resize(k.let(x), lanes), dtype), row[j].load(0)
                if factors and dtype == "float32":
                    k.store(row[j], 0, isa.accumulate(total, x, factors[0]))
                else:
                    k.store(row[j], 0, isa.combiner(kind)(total, x * factors[0] if factors else x))

    starts = range(0, lanes, isa.lanes)
    return [
        [convert(shuffle([x.load(0)], range(i, i + isa.lanes)), result) for x in row for i in starts]
        for row in totals
    ]
