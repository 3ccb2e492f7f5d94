"""The CPU's driver: it owns the loops over the tiles that a generator describes, and the threads."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from relayq.kernels.builder import Builder, ceil_div, index, minimum, unravel
from relayq.kernels.cpu.finisher import Block, Finisher
from relayq.kernels.cpu.tiles import Blocks, Tiling
from relayq.kernels.tir import Expr, Stmt, T

# Waking the other threads costs about as much as this many vector operations.
PARALLEL_WORK = 8_000
# The chunk that holds all the tiles of a sample.
WHOLE = 1 << 20


@dataclass(frozen=True)
class TaskTiles:
    """`tile(number)` writes the code of one of `count` tiles, which together take `work` vector operations.

    Threads take equal runs of tiles, and each has its own `k.scratch`. With a `finisher`, each tile also
    writes its share of the result's border.
    """

    tile: Callable[[Expr], None]
    count: int
    work: float
    finisher: Finisher | None = None

    def run(self, k: Builder) -> None:
        if k.is_in_task:  # These tiles make up one stage of a larger tile.
            self._loop(k.serial)
        elif k.threaded and self.work > PARALLEL_WORK and self.count > 1:
            with k.task_scope(_launched):
                self._loop(k.parallel)
        else:
            with k.task_scope(lambda body: body):
                self._loop(k.serial)

    def _loop(self, loop: Callable[[int, str], Iterator[Expr]]) -> None:
        for number in loop(self.count, "task"):
            if self.finisher:
                self.finisher.isa.align_stack()
                self.finisher.border(number, self.count)
            self.tile(number)


def _launched(body: Stmt) -> Stmt:
    return T.AttrStmt(index(0), "pragma_parallel_launch_point", index(1), body)


def blocked_tiles(
    tile: Callable[[list[Expr], Block, Expr], None],
    tiling: Tiling,
    blocks: Blocks,
    chunk: int,
    work: float,
    finisher: Finisher,
) -> TaskTiles:
    """`tile` is given its corner, its block of channels, and its place in its chunk.

    A chunk of tiles passes through one block after another: its data stays in cache for all the blocks, and
    a block's weights stay there for all the chunk's tiles.
    """
    k, (*outer, height, width) = finisher.k, tiling.grid
    if chunk == WHOLE:  # The blocks are too few to share out evenly, so each tile is a task.
        tile_grid = (*outer, blocks.count, height, width)

        def one_tile(task: Expr) -> None:
            *sample, number, i, j = (k.let(i, "tile") for i in unravel(task, tile_grid))
            for block in blocks.select(k, number):
                tile([*sample, tiling.start(-2, i), tiling.start(-1, j)], block, i * width + j)

        return TaskTiles(one_tile, math.prod(tile_grid), work, finisher)

    rows, columns = tiling.chunk(chunk)
    chunk_grid = (*outer, ceil_div(height, rows), ceil_div(width, columns), blocks.count)

    def extent(first: Expr, size: int, total: int) -> Expr:
        return minimum(size, total - first) if total % size else size

    def one_chunk(task: Expr) -> None:
        *sample, top, left, number = (k.let(i, "chunk") for i in unravel(task, chunk_grid))
        for block in blocks.select(k, number):
            for i in k.serial(extent(top * rows, rows, height), "row"):
                row = tiling.start(-2, top * rows + i)
                for j in k.serial(extent(left * columns, columns, width), "tile"):
                    tile([*sample, row, tiling.start(-1, left * columns + j)], block, i * columns + j)

    return TaskTiles(one_chunk, math.prod(chunk_grid), work, finisher)
