"""Convs of any rank, dense layers and matmuls, as one implicit matrix product of pixels by filters."""

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from relayq.errors import RelayqError
from relayq.graph.layer import Layer
from relayq.graph.node import Node, Window
from relayq.graph.sizes import always_at_most, ceil_div, common_factor, is_open, typical
from relayq.graph.view import View
from relayq.kernels.builder import Builder, Memory, constant, divided, index, maximum, minimum, unravel
from relayq.kernels.cuda.device import CHUNK_BYTES, Device, all_of, below, clamped
from relayq.kernels.cuda.driver import BlockTiles
from relayq.kernels.cuda.layout import (
    constant_argument,
    has_constant_weights,
    with_constant_argument,
    with_filters_last,
)
from relayq.kernels.cuda.machine import SECTOR_BYTES, Gpu
from relayq.kernels.cuda.patches import without_stride
from relayq.kernels.cuda.products import Accumulate, Products, ThreadProducts, WarpProducts
from relayq.kernels.cuda.staging import Pipeline, Row, SharedTile, Site, StagedMatrix
from relayq.kernels.cuda.tensor import GpuTensor, Index, LayerTensors, is_inside, seen_by
from relayq.kernels.cuda.tiling import HALO, BlockTiling, Gemm, choices
from relayq.kernels.kernel import Generator, Knobs, Space, Tiles
from relayq.kernels.tir import Expr, T

Requirement = Callable[[Layer, Gpu], str]
"""Says why a conv does not meet it, or "" if it does."""


class ImplicitGemm(Generator):
    """One generator under several names, each for the layers that meet its requirements.

    `mma` says whether it takes the tensor cores by default; None leaves that to the cost model.
    """

    def __init__(self, name: str, *requirements: Requirement, mma: bool | None = False) -> None:
        super().__init__(name)
        self.requirements, self.mma = requirements, mma

    def decline(self, layer: Layer, machine: Gpu) -> str:
        if layer.core is None or layer.core.op != "conv":
            return "not a conv"
        return self.unmet(layer, machine)

    def unmet(self, layer: Layer, machine: Gpu) -> str:
        return next(filter(None, (requirement(layer, machine) for requirement in self.requirements)), "")

    def prepare(self, node: Node, machine: Gpu) -> Node:
        """Lay constant operands out so that a chunk of them is one load, or else a warp's loads adjoin."""
        node = without_stride(node)
        layer: Layer = node.attrs["layer"]
        assert layer.core
        _, weights, fill = layer.arguments
        has_constant_fill = node.inputs[fill.source].is_const and not (
            fill.view.strides[0] or is_open(fill.view.shape[-1])
        )
        if has_constant_weights(node) and layer.dtype(weights) == "int8":
            packed, view = _pack_filters(constant_argument(node, 1), len(layer.shape) - 1)
            node = with_constant_argument(node, 1, packed, view)
        elif has_constant_weights(node) and weights.view.shape[-1] % 4:
            node = with_filters_last(node)
        if has_constant_fill and layer.core.window.padded:
            values = constant_argument(node, 2)[:1].copy()
            view = View.dense(values.shape).broadcast(fill.view.shape)
            node = with_constant_argument(node, 2, values, view)
        return node

    def space(self, layer: Layer, machine: Gpu) -> Space:
        return choices(self.gemm(typical(layer)), machine, self.mma)[1]

    def defaults(self, layer: Layer, machine: Gpu) -> Knobs:
        return choices(self.gemm(typical(layer)), machine, self.mma)[0]

    def tiles(
        self, k: Builder, layer: Layer, machine: Gpu, knobs: Knobs, inputs: Sequence[Memory], output: Memory
    ) -> Iterator[Tiles]:
        gemm, tiling = self.gemm(layer), BlockTiling(**knobs)
        if misfit := tiling.misfit(machine):
            raise RelayqError(f"These settings of {self.name} do not go together: {misfit}.")

        def tile(device: Device) -> None:
            block = _RowBlock if tiling.reuse else self.block
            block(LayerTensors(device, layer, inputs, output), gemm, tiling, machine).run()

        yield BlockTiles(tile, math.prod(tiling.grid(gemm)), tiling.threads, tiling.shared_chunks)

    def gemm(self, layer: Layer) -> Gemm:
        return Gemm.of(layer)

    @property
    def block(self) -> "type[GemmBlock]":
        return GemmBlock


class GemmBlock:
    """The work of one block: a tile of `tiling.pixels` by `tiling.filters` outputs."""

    def __init__(self, tensors: LayerTensors, gemm: Gemm, tiling: BlockTiling, gpu: Gpu) -> None:
        self.tensors, self.layer, self.gemm, self.tiling, self.gpu = tensors, tensors.layer, gemm, tiling, gpu
        self.device: Device = tensors.device
        self.sample, self.group, pixel_tile, filter_tile = unravel(self.device.block, tiling.grid(gemm))
        self.first_pixel, self.first_filter = pixel_tile * tiling.pixels, filter_tile * tiling.filters
        self.pixel_reach = tiling.grid(gemm)[2] * tiling.pixels
        self.filter_reach = tiling.grid(gemm)[3] * tiling.filters
        output, dtype = tensors.output, tensors.arguments[0].dtype
        self.products: Products = (
            WarpProducts(self.device, tiling, dtype)
            if tiling.mma
            else ThreadProducts(self.device, tiling, dtype, gpu, pixels_adjacent=not gemm.channel_last)
        )
        # A thread's filters come in runs of this length, so that a few threads' stores fill a sector.
        self.run_length = min(tiling.columns, 8) if gemm.channel_last and output.itemsize == 1 else 4

    def run(self) -> None:
        device, k, tiling = self.device, self.device.k, self.tiling
        tiles: list[SharedTile] = []
        for matrix, rows in zip(self._matrices(), tiling.tile_rows, strict=True):
            start, is_data = sum(tile.shape.size for tile in tiles), len(tiles) < 1 + bool(tiling.reuse)
            shape = tiling.tile(rows, matrix.adjacent_chunks)
            tiles.append(SharedTile(matrix, shape, start, cached=bool(tiling.cached and is_data)))
        sums = k.allocate(tiling.rows * tiling.columns, "float32" if self.gemm.is_float else "int32", "sums")
        for i in k.unrolled(tiling.rows * tiling.columns):
            k.store(sums, i, constant(0, sums.dtype))

        products = self._products(tiles[0], tiles[-tiling.taps :], sums)
        for stage in Pipeline(tiles, tiling.steps(self.gemm), tiling.stages, self.gpu.has_async_copy):
            for accumulate in products:
                accumulate(stage)

        if tiling.slices > 1:
            device.barrier()  # The partial sums take the place of the tiles.
            for quad in k.unrolled(tiling.rows * tiling.columns // 4):
                partial = device.pack([sums.load(quad * 4 + i) for i in range(4)])
                device.write(quad * tiling.threads + device.thread, partial)
            device.barrier()
        for column in k.unrolled(tiling.columns // self.run_length, "run"):
            self._finish(sums, column * self.run_length)

    def _matrices(self) -> list[StagedMatrix]:
        """One for each of the tiling's tiles."""
        return [self._data(), self._weights()]

    def _products(self, data: SharedTile, weights: list[SharedTile], sums: Memory) -> list[Accumulate]:
        return [self.products.over(data, weights[0], sums)]

    def _finish(self, sums: Memory, column: Expr) -> None:
        """The epilogue for one run of the thread's columns. The slices share out the rows."""
        k, gemm, tiling = self.device.k, self.gemm, self.tiling
        lanes = common_factor(self.run_length, gemm.filters)
        first = self._filter(self.products.x, column)
        for offset in range(0, self.run_length, lanes):
            with k.when(below(first + offset, gemm.filters, self.filter_reach)):
                channel = self.group * gemm.filters + first + offset
                loaded = self.tensors.by_channel(channel, lanes)
                for turn in k.unrolled(ceil_div(tiling.rows, tiling.slices), "row"):
                    row = turn * tiling.slices + self.products.slice
                    pixel = self.first_pixel + row * tiling.down + self.products.y
                    mine = [
                        below(row, tiling.rows, tiling.slices),
                        below(pixel, gemm.pixels, self.pixel_reach),
                    ]
                    with k.when(all_of(mine)):
                        totals = self._totals(sums, row * tiling.columns + column)[offset : offset + lanes]
                        self.tensors.finish([*self._coordinates(pixel), channel], totals, loaded)

    def _totals(self, sums: Memory, first: Expr) -> list[Expr]:
        """A run of sums, added up over the slices in their order."""
        device, k, tiling = self.device, self.device.k, self.tiling
        if tiling.slices == 1:
            return [sums.load(first + i) for i in range(self.run_length)]
        totals, slice_threads = k.allocate(self.run_length, sums.dtype, "totals"), tiling.down * tiling.across
        for i in k.unrolled(self.run_length):
            k.store(totals, i, constant(0, sums.dtype))
        for part in k.unrolled(tiling.slices, "part"):
            for quad in k.unrolled(self.run_length // 4, "quad"):
                owner = part * slice_threads + device.thread % slice_threads
                partial = device.read((first // 4 + quad) * tiling.threads + owner)
                for i, value in enumerate(device.unpack(partial, sums.dtype)):
                    k.store(totals, quad * 4 + i, totals.load(quad * 4 + i) + value)
        return [totals.load(i) for i in range(self.run_length)]

    def _coordinates(self, pixel: Expr) -> list[Expr]:
        return unravel(self.sample * self.gemm.pixels + pixel, self.layer.shape[:-1])

    def _filter(self, x: Expr, column: Expr) -> Expr:
        """Which filter of the group a column of the threads at `x` is."""
        run = self.run_length
        return self.first_filter + (column // run * self.tiling.across + x) * run + column % run

    def _data(self) -> StagedMatrix:
        assert self.layer.core
        (data, weights, fill), window = self.tensors.arguments, self.layer.core.window
        depth, padding = weights.view.shape[-1], fill if window.padded else None
        return StagedMatrix(data, window.size, depth, self._pixel_row, self.group * depth, padding)

    def _pixel_row(self, row: Expr) -> Row:
        assert self.layer.core
        flat = clamped(self.first_pixel + row, self.gemm.pixels, self.pixel_reach)
        return self._row_under(self.layer.core.window, flat)

    def _row_under(self, window: Window, flat: Expr) -> Row:
        device, view = self.device, self.tensors.arguments[0].view
        sample, *pixel = self._coordinates(flat)
        corner = seen_by(window, pixel, [0] * len(pixel))
        origin = view.at([sample, *corner, 0]) - view.offset
        if window.taps > 1:
            origin = device.kept(origin)
        if window.padded:
            corner = list(map(device.kept, corner))

        def place(tap: Index) -> Site:
            offsets = list(map(operator.mul, tap, window.dilation))
            inside = is_inside(device, window, view.shape[1:-1], list(map(operator.add, corner, offsets)))
            return Site([0, *offsets], inside, [sample, *tap], origin)

        return place

    def _weights(self) -> StagedMatrix:
        weights, rank = self.tensors.arguments[1], len(self.layer.shape)
        if not self.gemm.is_float:
            size = self.layer.inputs[self.layer.arguments[1].source].size
            weights = replace(weights, view=_as_rows(weights.view, rank - 1, size) or weights.view)
        return self._filters_of(weights)

    def _filters_of(self, weights: GpuTensor) -> StagedMatrix:
        rank = len(self.layer.shape)
        sample = [self.sample] if len(weights.view.shape) > rank else []

        def filter_row(row: Expr) -> Row:
            within = clamped(self._filter(*self.products.owner(row)), self.gemm.filters, self.filter_reach)
            return lambda tap: Site([*sample, self.group * self.gemm.filters + within, *tap])

        return StagedMatrix(weights, weights.view.shape[1 - rank : -1], weights.view.shape[-1], filter_row)


class _RowBlock(GemmBlock):
    """A step takes a whole row of the window, from one tile of the data.

    That tile has the pixels under the window's centre column. A later tap reads it one row further down, or
    where that row is beyond the image's side, one of the rows of padding that follow it.
    """

    def _matrices(self) -> list[StagedMatrix]:
        assert self.layer.core
        (data, weights, fill), tiling = self.tensors.arguments, self.tiling
        column, depth = (*self.layer.core.window.size[:-1], 1), weights.view.shape[-1]

        def pixels(row: Callable[[Expr], Row]) -> StagedMatrix:
            return StagedMatrix(data, column, depth, row, self.group * depth, fill)

        def filters(tap: int) -> StagedMatrix:
            *outer, _, _ = weights.view.shape
            view = weights.view.slice([*[0] * len(outer), tap, 0], (*outer, 1, depth))
            return self._filters_of(replace(weights, view=view))

        after = pixels(lambda row: self._centre_row(tiling.pixels + row, index(row) < tiling.reuse - 1))
        return [pixels(self._centre_row), after, *map(filters, range(tiling.reuse))]

    @property
    def _before(self) -> int:
        assert self.layer.core
        return self.layer.core.window.padding[-1][0]

    def _centre_row(self, row: Expr, is_pixel: Expr = True) -> Row:
        flat = minimum(maximum(self.first_pixel + row - self._before, 0), self.gemm.pixels - 1)
        assert self.layer.core
        window = self.layer.core.window
        column = replace(window, size=(*window.size[:-1], 1), padding=(*window.padding[:-1], (0, 0)))
        place = self._row_under(column, flat)
        return lambda tap: place(tap)._replace(inside=all_of([place(tap).inside, is_pixel]))

    def _products(self, data: SharedTile, weights: list[SharedTile], sums: Memory) -> list[Accumulate]:
        assert isinstance(self.products, WarpProducts)
        device, width = self.device, self.layer.shape[-2]

        def moved(tap: int, row: Expr) -> Expr:
            if tap == self._before:
                return row + tap
            x = divided(index(self.first_pixel + row), width)[1] + (tap - self._before)
            padding = self.tiling.pixels + HALO + (row + tap) % HALO  # in the same banks
            return T.Select(device.value("bool", "rq_within", x, width), row + tap, padding)

        return [self.products.over(data, tile, sums, partial(moved, tap)) for tap, tile in enumerate(weights)]


def _pack_filters(filters: np.ndarray, axes: int) -> tuple[np.ndarray, View]:
    """Pad each tap to whole words and each filter to whole sectors. A filter is the last `axes` axes."""
    words = np.pad(filters, [*[(0, 0)] * (filters.ndim - 1), (0, -filters.shape[-1] % 4)])
    rows = words.reshape(*filters.shape[:-axes], -1)
    unit = SECTOR_BYTES if rows.shape[-1] > CHUNK_BYTES else CHUNK_BYTES
    rows = np.pad(rows, [*[(0, 0)] * (rows.ndim - 1), (0, -rows.shape[-1] % unit)])
    strides = View.dense(rows.shape).strides[:-1] + View.dense(words.shape[-axes:]).strides
    return rows, View(filters.shape, strides)


def _as_rows(view: View, axes: int, size: int) -> View | None:
    """8-bit filters that lie as `_pack_filters` lays them, with each as one run of whole chunks.

    What lies in the gaps does not matter, since the data has zeros there.
    """
    padded = (*view.shape[-axes:-1], ceil_div(view.shape[-1], 4) * 4)
    length = ceil_div(math.prod(padded), CHUNK_BYTES) * CHUNK_BYTES
    rows = View((*view.shape[:-axes], *[1] * (axes - 1), length), (*view.strides[:-1], 1), view.offset)
    in_order = View(view.shape[-axes:], View.dense(padded).strides).strides == view.strides[-axes:]
    last = rows.at([n - 1 if stride > 0 else 0 for n, stride in zip(rows.shape, rows.strides, strict=True)])
    return rows if in_order and always_at_most(last, size - 1) else None
