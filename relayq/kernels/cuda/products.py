"""The two ways to multiply tiles. Each thread ends with the sums of `rows` pixels by `columns` filters.

Row `i` of a thread is row `i * down + y` of the data tile, so neighbouring threads read adjacent rows.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial

from relayq.kernels.builder import Memory, index, unravel
from relayq.kernels.cuda.device import Device, Words
from relayq.kernels.cuda.machine import WARP, Gpu
from relayq.kernels.cuda.staging import SharedTile
from relayq.kernels.cuda.tiling import BlockTiling, TileShape
from relayq.kernels.tir import Expr

Accumulate = Callable[[Expr], None]
"""Adds the products of this thread's slice of a stage, given the stage's first slot."""


class Products(ABC):
    """`slice`, `y` and `x` are the thread's place in the block."""

    slice: Expr
    y: Expr
    x: Expr

    adjacent = 1
    """How many of a thread's columns are adjacent rows of the weight tile."""

    def __init__(self, device: Device, tiling: BlockTiling, dtype: str) -> None:
        self.device, self.tiling, self.dtype = device, tiling, dtype

    def owner(self, tile_row: Expr) -> tuple[Expr, Expr]:
        """The `x` of the threads that use a row of the weight tile, and which of their columns it is."""
        group, x, within = unravel(
            tile_row, (self.tiling.columns // self.adjacent, self.tiling.across, self.adjacent)
        )
        return x, group * self.adjacent + within

    @abstractmethod
    def over(self, data: SharedTile, weights: SharedTile, sums: Memory) -> Accumulate: ...


class ThreadProducts(Products):
    """A register tile in each thread: `rows + columns` reads feed `4 * rows * columns` dp4a or fma."""

    def __init__(
        self, device: Device, tiling: BlockTiling, dtype: str, gpu: Gpu, pixels_adjacent: bool
    ) -> None:
        super().__init__(device, tiling, dtype)
        self.dot = f"rq_dp4a_{dtype}" if gpu.has_dp4a else f"rq_products_{dtype}"
        if pixels_adjacent:  # Neighbouring threads then store neighbouring outputs.
            self.slice, self.x, self.y = unravel(device.thread, (tiling.slices, tiling.across, tiling.down))
        else:
            self.slice, self.y, self.x = unravel(device.thread, (tiling.slices, tiling.down, tiling.across))

    def over(self, data: SharedTile, weights: SharedTile, sums: Memory) -> Accumulate:
        my_pixels = self.device.kept(data.slot(self.y, self.slice))
        my_filters = self.device.kept(weights.slot(self.x, self.slice))
        return lambda stage: self._accumulate(
            sums, data.shape, stage + my_pixels, weights.shape, stage + my_filters
        )

    def _accumulate(
        self, sums: Memory, data: TileShape, my_pixels: Expr, weights: TileShape, my_filters: Expr
    ) -> None:
        device, k, tiling = self.device, self.device.k, self.tiling
        for turn in k.unrolled(tiling.unroll, "turn"):
            chunk = turn * tiling.slices
            pixels = k.allocate(tiling.rows * 4, sums.dtype, "pixels")
            for row in k.unrolled(tiling.rows, "row"):
                words = device.read(my_pixels + data.slot(row * tiling.down, chunk))
                for i, value in enumerate(device.unpack(words, sums.dtype)):
                    k.store(pixels, row * 4 + i, value)
            for column in k.unrolled(tiling.columns, "column"):
                words = device.read(my_filters + weights.slot(column * tiling.across, chunk))
                for i, value in enumerate(device.unpack(words, sums.dtype)):
                    for row in k.unrolled(tiling.rows, "row"):
                        at = row * tiling.columns + column
                        k.store(sums, at, self._multiply_add(pixels.load(row * 4 + i), value, sums.load(at)))

    def _multiply_add(self, a: Expr, b: Expr, total: Expr) -> Expr:
        if self.dtype == "float32":
            return self.device.arithmetic.fma(a, b, total)
        return self.device.value("int32", self.dot, a, b, total)


class WarpProducts(Products):
    """`mma.sync` on 16 rows by 2 chunks: a warp is 8 x 4 threads, and it adds to 2 x 2 sums of each."""

    adjacent = 2

    def __init__(self, device: Device, tiling: BlockTiling, dtype: str) -> None:
        super().__init__(device, tiling, dtype)
        shape = (tiling.slices, tiling.down // 8, tiling.across // 4, WARP)
        self.slice, self.warp_y, self.warp_x, self.lane = unravel(device.thread, shape)
        self.y, self.x = self.warp_y * 8 + self.lane // 4, self.warp_x * 4 + self.lane % 4

    def over(
        self, data: SharedTile, weights: SharedTile, sums: Memory, moved: Callable[[Expr], Expr] | None = None
    ) -> Accumulate:
        """`moved` gives the row of the data's tile that is read in place of each pixel's own."""
        k, tiling, pairs = self.device.k, self.tiling, self.tiling.rows // 2
        # ldmatrix loads four matrices of 8 rows by 1 chunk, and each lane names one of the 32 rows.
        major, minor, line = unravel(self.lane, (2, 2, 8))

        def row(pair: Expr) -> Expr:
            return (pair * 2 + minor) * tiling.down + self.warp_y * 8 + line

        if moved is None:
            return partial(
                self._accumulate, sums, lambda pair, chunk: data.slot(row(pair), chunk + major), weights
            )
        slots = k.allocate(pairs, "int32", "slots")
        for pair in range(pairs):
            k.store(slots, pair, self.device.kept(data.slot(moved(row(pair)), major)))
        # The tile is swizzled and starts the stage, so an even chunk only flips bits of a slot.
        return partial(self._accumulate, sums, lambda pair, chunk: slots.load(pair) ^ index(chunk), weights)

    def _accumulate(
        self, sums: Memory, data_slot: Callable[[Expr, Expr], Expr], weights: SharedTile, stage: Expr
    ) -> None:
        device, k, tiling = self.device, self.device.k, self.tiling
        major, minor, line = unravel(self.lane, (2, 2, 8))
        for turn in k.unrolled(tiling.unroll // 2, "turn"):
            chunk = (turn * tiling.slices + self.slice) * 2
            pixels = k.allocate(tiling.rows * 2, "int32", "pixels")
            for pair in k.unrolled(tiling.rows // 2, "pair"):
                for i, word in enumerate(self._matrices(stage + data_slot(pair, chunk))):
                    k.store(pixels, pair * 4 + i, word)
            for quad in k.unrolled(tiling.columns // 4, "quad"):
                tile_row = (quad * 2 + major) * 2 * tiling.across + self.warp_x * 8 + line
                filters = self._matrices(stage + weights.slot(tile_row, chunk + minor))
                for column in (0, 2):
                    for pair in k.unrolled(tiling.rows // 2, "pair"):
                        corner = pair * 2 * tiling.columns + quad * 4 + column
                        places = [corner, corner + 1, corner + tiling.columns, corner + tiling.columns + 1]
                        a, b = [pixels.load(pair * 4 + i) for i in range(4)], filters[column : column + 2]
                        before = device.pack(list(map(sums.load, places)))
                        after = device.receive(f"rq_mma_{self.dtype}", *a, *b, *before)
                        for at, result in zip(places, device.unpack(after, sums.dtype), strict=True):
                            k.store(sums, at, result)

    def _matrices(self, slot: Expr) -> Words:
        return self.device.receive("rq_load_matrices", self.device.shared(slot))
