"""The CPU's driver: it owns the loops over the tiles that a generator describes, and the threads."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from relayq.graph.sizes import bounds, ceil_div, most, typical
from relayq.kernels import tir
from relayq.kernels.builder import Builder, Memory, index, minimum, unravel
from relayq.kernels.cpu.finisher import Block, Finisher
from relayq.kernels.cpu.tiles import WHOLE, Blocks, Tiling
from relayq.kernels.tir import Expr, Stmt, T

# Waking the other threads costs about as much as this many vector operations.
PARALLEL_WORK = 8_000


@dataclass(frozen=True)
class TaskTiles:
    """`tile(number)` writes the code of one of `count` tiles, which together take `work` vector operations.

    Threads take equal runs of tiles, and each has its own `k.scratch`. With a `finisher`, each tile also
    writes its share of the result's border. Where sizes are open, `work` is that at the typical ones.
    With a `preview`, each thread first runs that for all the numbers of its tiles.
    """

    tile: Callable[[Expr], None]
    count: int
    work: float
    finisher: Finisher | None = None
    preview: Callable[[Expr], None] | None = None

    def run(self, k: Builder) -> None:
        if k.is_in_task:  # These tiles make up one stage of a larger tile.
            self._loop(k.serial)
        elif k.threaded and bounds(self.count)[1] >= self._fewest_to_share:
            with k.task_scope(_launched):
                self._loop(lambda count, name: self._shared_out(k, count, name))
        else:
            with k.task_scope(lambda body: body):
                self._loop(k.serial)

    @property
    def _fewest_to_share(self) -> int:
        """From so many tiles on, threads pay."""
        return max(math.floor(PARALLEL_WORK * typical(self.count) / max(self.work, 1)) + 1, 2)

    def _shared_out(self, k: Builder, count: int, name: str) -> Iterator[Expr]:
        """When an open count turns out small, the first thread takes all the tiles."""
        if bounds(count)[0] >= self._fewest_to_share:
            yield from k.parallel(count, name)
            return
        is_shared = index(count) >= self._fewest_to_share
        for share in k.parallel(T.Select(is_shared, index(count), index(1)), name):
            for number in k.serial(T.Select(is_shared, index(1), index(count)), name):
                yield k.let(share + number, name)

    def _loop(self, loop: Callable[[int, str], Iterator[Expr]]) -> None:
        has_border = bool(self.finisher and self.finisher.layer.border)
        tasks = most(self.count, 1) if has_border else self.count  # An empty tensor still has its border.
        if self.preview:
            for number in loop(tasks, "task"):
                self.preview(number)
        for number in loop(tasks, "task"):
            if self.finisher:
                self.finisher.isa.align_stack()
                self.finisher.border(number, tasks)
            if self.finisher and tasks != self.count:
                with self.finisher.k.when(index(self.count) > 0):
                    self.tile(number)
            else:
                self.tile(number)


@dataclass(frozen=True)
class TaskRuns:
    """Like `TaskTiles`, for tiles so small that they should be taken many at a time.

    `run_from(first, stop)` writes the code of some of a thread's tiles from `first` on, and returns how many.
    """

    run_from: Callable[[Expr, Expr], Expr]
    count: int
    work: float
    finisher: Finisher

    def run(self, k: Builder) -> None:
        """Only within a loop over tiles does TVM give each thread its own registers and stack."""
        tasks = most(self.count, 1)  # An empty tensor still has its border.
        own: Memory
        """The number after the thread's last tile, and that of the first which it has not yet taken."""

        def note(number: Expr) -> None:
            nonlocal own
            own = k.scratch(2, "int32", "own")
            k.store(own, 0, index(number + 1))
            k.store(own, 1, index(0))

        def take(number: Expr) -> None:
            with k.when(index(number) >= own.load(1)):
                first, stop = k.let(index(number), "first"), k.let(own.load(0), "stop")
                self.finisher.isa.align_stack()
                k.store(own, 1, stop)
                with k.when(first < index(self.count) if tasks != self.count else True):
                    k.store(own, 1, first + self.run_from(first, stop))
                self.finisher.border(first, tasks, own.load(1) - first)

        TaskTiles(take, tasks, self.work, preview=note).run(k)


def next_ticket(k: Builder, seed: int) -> Expr:
    source = f"""
@relayq_drawn_{seed} = weak hidden global i32 0

define i32 @relayq_ticket_{seed}() {{
  %before = atomicrmw add ptr @relayq_drawn_{seed}, i32 1 monotonic
  ret i32 %before
}}
"""
    k.enclose(lambda body: tir.with_llvm(body, source))
    return T.call_extern("int32", f"relayq_ticket_{seed}")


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
