"""Products with compressed weights, and lookups in them. Sums are float32 throughout."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from relayq.graph.layer import Layer
from relayq.graph.node import Node
from relayq.graph.packed import PANEL
from relayq.graph.sizes import ceil_div, typical
from relayq.kernels.builder import Builder, Memory, constant, convert, index, unravel
from relayq.kernels.cuda.conv import GemmBlock, ImplicitGemm
from relayq.kernels.cuda.device import Device, Words, below, clamped
from relayq.kernels.cuda.direct import Direct
from relayq.kernels.cuda.driver import BlockTiles
from relayq.kernels.cuda.machine import Gpu
from relayq.kernels.cuda.staging import Row, Site, StagedMatrix
from relayq.kernels.cuda.tensor import GpuTensor, Index, LayerTensors
from relayq.kernels.cuda.tiling import Gemm
from relayq.kernels.indexing import table_row
from relayq.kernels.kernel import Generator, Knobs, Space, Tiles
from relayq.kernels.packed import centred, field, packing_of, unless_op
from relayq.kernels.tir import Expr, T

# A thread's filters in the streaming kernel: their words are one 16-byte load.
QUAD = 4
# Up to this many tokens each stream the weights, which all but the first then find in L2.
FEW_TOKENS = 4


class PackedWeights:
    """The compressed operand of a layer."""

    def __init__(self, tensors: LayerTensors) -> None:
        self.device, self.packing = tensors.device, packing_of(tensors.layer)
        _, self.words, self.scales, *self.zeros = tensors.arguments

    def load(self, number: Expr, first: Expr, word: Expr, count: int) -> list[tuple[Expr, Expr, Expr]]:
        """A word of codes, its zero point and its scale, for each of `count` filters of a set."""
        k, packing, (panel, lane) = self.device.k, self.packing, (first // PANEL, first % PANEL)
        at = [number, panel, k.let(word // (packing.group // packing.per_word), "group")]
        zeros = [index(packing.middle)] * count
        for tensor in self.zeros:
            packed = k.let(tensor.element([*at, lane // packing.per_word]))
            zeros = [k.let(field(packing, packed, lane + i)) for i in range(count)]
        scales = [k.let(convert(self.scales.element([*at, lane], i), "float32")) for i in range(count)]
        return list(zip(self.words.load([number, panel, word, lane], count), zeros, scales, strict=True))

    def values(self, number: Expr, row: Expr, first: Expr, count: int) -> list[Expr]:
        """Adjacent weights of one filter, which lie in one word."""
        ((word, zero, scale),) = self.load(number, row, first // self.packing.per_word, 1)
        return [centred(field(self.packing, word, first + i), zero) * scale for i in range(count)]


class PackedGemv(Generator):
    """A block streams one panel. Each warp reads 512 adjacent bytes: 8 words of each of the 16 filters."""

    def decline(self, layer: Layer, machine: Gpu) -> str:
        if reason := unless_op(layer, "packed_matmul"):
            return reason
        return "it has many tokens" if typical(_gemm(layer).pixels) > FEW_TOKENS else ""

    def space(self, layer: Layer, machine: Gpu) -> Space:
        return {"unroll": (1, 2, 4, 8)}

    def defaults(self, layer: Layer, machine: Gpu) -> Knobs:
        return {"unroll": 4}

    def tiles(
        self, k: Builder, layer: Layer, machine: Gpu, knobs: Knobs, inputs: Sequence[Memory], output: Memory
    ) -> Iterator[Tiles]:
        packing, pixels, quads = packing_of(layer), math.prod(layer.shape[:-1]), PANEL // QUAD
        # Enough threads to fill the GPU. They set the order of the sums, so they are no knob.
        wanted = min(
            1024 * machine.multiprocessors // (quads * typical(pixels) * packing.panels), packing.words // 2
        )
        slices = 1 << min(max(wanted, 8), 128).bit_length() - 1
        turns = ceil_div(packing.words, slices)
        unroll = min(knobs["unroll"], turns)

        def tile(device: Device) -> None:
            tensors = LayerTensors(device, layer, inputs, output)
            panel, number = unravel(device.block, (packing.panels, pixels))
            part, quad = unravel(device.thread, (slices, quads))
            pixel, first = unravel(number, layer.shape[:-1]), panel * PANEL + quad * QUAD
            sums = k.allocate(QUAD, "float32", "sums")
            for i in range(QUAD):
                k.store(sums, i, constant(0))
            for turn in k.serial(ceil_div(turns, unroll), "turn"):
                for step in k.unrolled(unroll, "step"):
                    word = (turn * unroll + step) * slices + part
                    with k.when(below(word, packing.words, ceil_div(turns, unroll) * unroll * slices)):
                        _add_word(tensors, sums, pixel, first, word)
            totals = device.all_reduce([sums.load(i) for i in range(QUAD)], T.Add, slices, stride=quads)
            lanes = math.gcd(QUAD, packing.filters)
            with k.when(part < 1):
                for i in range(0, QUAD, lanes):
                    with k.when(below(first + i, packing.filters, packing.panels * PANEL)):
                        tensors.finish([*pixel, first + i], totals[i : i + lanes])

        yield BlockTiles(tile, packing.panels * pixels, quads * slices, shared_chunks=quads * slices)


def _add_word(tensors: LayerTensors, sums: Memory, pixel: Index, first: Expr, word: Expr) -> None:
    weights, k, fma = PackedWeights(tensors), tensors.device.k, tensors.device.arithmetic.fma
    packing, number = weights.packing, pixel[0] if weights.words.view.shape[0] > 1 else 0
    data = tensors.arguments[0].load([*pixel, word * packing.per_word], packing.per_word)
    for i, (codes, zero, scale) in enumerate(weights.load(number, first, word, QUAD)):
        total = constant(0)
        for position, x in enumerate(data):
            total = fma(centred(field(packing, codes, position), zero), x, total)
        k.store(sums, i, fma(total, scale, sums.load(i)))


class PackedGemm(ImplicitGemm):
    """The float kernel for dense layers, with each weight decoded on its way to shared memory."""

    def decline(self, layer: Layer, machine: Gpu) -> str:
        return unless_op(layer, "packed_matmul") or self.unmet(layer, machine)

    def prepare(self, node: Node, machine: Gpu) -> Node:
        return node

    def gemm(self, layer: Layer) -> Gemm:
        return _gemm(layer)

    @property
    def block(self) -> type[GemmBlock]:
        return _PackedBlock


def _gemm(layer: Layer) -> Gemm:
    packing, sets = packing_of(layer), layer.arguments[1].view.shape[0]
    return Gemm(
        samples=sets,
        groups=1,
        pixels=math.prod(layer.shape[:-1]) // sets,
        filters=packing.filters,
        chunks=packing.padded_depth // 4,
        is_float=True,
        channel_last=layer.output.is_channel_last,
        fetch_cost=6,
        finish_cost=len(layer.program),
    )


class _PackedBlock(GemmBlock):
    def _data(self) -> StagedMatrix:
        def token_row(row: Expr) -> Row:
            token = clamped(self.first_pixel + row, self.gemm.pixels, self.pixel_reach)
            return lambda _: Site(self._coordinates(token))

        return StagedMatrix(self.tensors.arguments[0], (), 4 * self.gemm.chunks, token_row)

    def _weights(self) -> StagedMatrix:
        def filter_row(row: Expr) -> Row:
            within = self._filter(*self.products.owner(row))
            return lambda _: Site([self.sample, clamped(within, self.gemm.filters, self.filter_reach)])

        return _Decoded(PackedWeights(self.tensors), filter_row)


class _Decoded(StagedMatrix):
    def __init__(self, weights: PackedWeights, row: Callable[[Expr], Row]) -> None:
        # Seen filter by filter the words are not contiguous, so adjacent threads take adjacent filters.
        by_filter = replace(weights.words, view=weights.words.view.transpose((0, 1, 3, 2)))
        super().__init__(by_filter, (), weights.packing.padded_depth, row)
        self.weights = weights

    def _read(self, tensor: GpuTensor, at: Index, channel: Expr, count: int) -> Words:
        return self.device.pack(self.weights.values(at[0], at[1], channel, count))


class PackedGather(Direct):
    def core(self, tensors: LayerTensors, at: Index, lanes: int) -> list[Expr]:
        weights, indices = PackedWeights(tensors), tensors.arguments[0]
        given = indices.memory.load(indices.view.at(at[:-1]))
        return weights.values(0, table_row(tensors.device.k, given, weights.packing.filters), at[-1], lanes)
