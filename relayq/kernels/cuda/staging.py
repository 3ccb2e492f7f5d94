"""Brings a conv's data and weights into shared memory, as tiles of two matrices.

A row of a matrix is a pixel or a filter. Along it run the taps of the window, and within each tap the
channels, padded with zeros to whole 32-bit words. dp4a and the tensor cores read the same tiles.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from relayq.graph.node import Shape
from relayq.graph.sizes import ceil_div, common_factor, is_open
from relayq.kernels.builder import constant, index, unravel
from relayq.kernels.cuda.device import Words, all_of, below, either
from relayq.kernels.cuda.layout import adjacent_channels
from relayq.kernels.cuda.tensor import GpuTensor, Index
from relayq.kernels.cuda.tiling import TileShape
from relayq.kernels.tir import Expr


class Site(NamedTuple):
    """Where a row meets a tap: an index into the tensor and one into its fill, both without the channel.

    The first counts from the address `origin`.
    """

    at: Index
    inside: Expr = True
    fill: Index = ()
    origin: Expr = 0


class Position(NamedTuple):
    """How far along a row: at number `within` of the `width` equal parts that a step takes."""

    step: Expr
    steps: int
    within: Expr
    width: int

    def parts(self, count: int) -> list[Position]:
        return [self._replace(within=self.within * count + i, width=self.width * count) for i in range(count)]

    def is_before(self, end: int) -> Expr:
        return below(self.step * self.width + self.within, end, self.steps * self.width)


Row = Callable[[Index], Site]
"""The place of each tap. What is the same for all was worked out when the row was made, before the loop."""


class StagedMatrix:
    """Each place of a `row` holds `depth` channels, which start at `first_channel`."""

    def __init__(
        self,
        tensor: GpuTensor,
        window: Shape,
        depth: int,
        row: Callable[[Expr], Row],
        first_channel: Expr = 0,
        fill: GpuTensor | None = None,
    ) -> None:
        self.tensor, self.window, self.depth, self.row = tensor, window, depth, row
        self.first_channel, self.fill, self.device = first_channel, fill, tensor.device
        self.per_word = 4 // tensor.itemsize
        self.per_chunk = 4 * self.per_word
        self.words_per_tap = ceil_div(depth, self.per_word)
        self.words = self.words_per_tap * math.prod(window)
        self.run = (
            1 if depth % self.per_word else common_factor(4, self.words_per_tap)
        )  # words that share a tap
        # Where all taps have the same word of fill, a thread reads it just once.
        self._only_fill: Words = []
        if fill and self.words_per_tap == 1 and not any(fill.view.strides[:-1]):
            self._only_fill = list(map(self.device.k.let, self._read(fill, [0] * (len(window) + 1), 0, 1)))

    @property
    def is_contiguous(self) -> bool:
        return self.run == 4 and self.tensor.is_contiguous(self.per_chunk)

    @property
    def adjacent_chunks(self) -> int | None:
        """How many chunks of a row lie together in global memory, or None if all do."""
        chunks = adjacent_channels(self.tensor.view) // self.per_chunk
        return None if chunks and self.tensor.view.is_channel_last else max(1, chunks)

    def chunk(self, row: Row, position: Position) -> Words:
        """A chunk of a row, which is zero past the row's end."""
        return [word for run in position.parts(4 // self.run) for word in self._run(row, run)]

    def copy_async(self, slot: Expr, row: Row, position: Position, cached: bool) -> None:
        """Start a contiguous chunk on its way to shared memory. Padding is copied from the fill."""
        device, (place, channel) = self.device, self._split(row, position)
        source = self._data_or_fill(place, channel)
        copied = all_of([position.is_before(self.words // 4), source is not None or place.inside])
        if copied is not False:
            with device.k.when(copied):
                source = self._pointer(place, channel) if source is None else source
                device.do(f"rq_copy_async<{int(cached)}>", device.shared(slot), source)
        if copied is not True:
            with device.k.scope() if copied is False else device.k.otherwise():
                device.write(slot, self.chunk(row, position))

    def _split(self, row: Row, position: Position) -> tuple[Site, Expr]:
        """The place of a run of a row, and its first channel there."""
        # Runs come in groups that cross neither a step nor a tap. A group's runs share the divisions.
        runs_per_tap = self.words_per_tap // self.run
        size = common_factor(runs_per_tap, position.width)
        groups = position.width // size
        group, run = unravel(position.within, (groups, size))
        shape = (*self.window, runs_per_tap // size)
        *tap, group = self.device.unravel(position.step * groups + group, shape, position.steps * groups)
        return row(tap), (group * size + run) * (self.run * self.per_word)

    def _pointer(self, place: Site, channel: Expr) -> Expr:
        return replace(self.tensor, origin=place.origin).pointer([*place.at, self.first_channel + channel])

    def _data_or_fill(self, place: Site, channel: Expr) -> Expr | None:
        """The address of a run in the tensor or in the fill, if one instruction reads either.

        With a load for each, a warp at the image's edge would wait for the one before it starts the other.
        """
        if not self.fill or self._only_fill or isinstance(place.inside, bool) or self.depth % self.per_word:
            return None
        if not all(each.is_contiguous(self.run * self.per_word) for each in (self.tensor, self.fill)):
            return None
        fill = self.fill.pointer([*place.fill, self.first_channel + channel])
        return self.device.value("handle", "rq_either", place.inside, self._pointer(place, channel), fill)

    def _run(self, row: Row, position: Position) -> Words:
        device, count = self.device, self.run
        place, channel = self._split(row, position)
        source = self._data_or_fill(place, channel)

        def data() -> Words:
            return self._read(replace(self.tensor, origin=place.origin), place.at, channel, count)

        def fill() -> Words:
            assert self.fill
            return self._only_fill or self._read(self.fill, place.fill, channel, count)

        def words() -> Words:
            if source is None:
                return device.choose(place.inside, data, fill, count)
            return device.fetch(source, count)

        return device.choose(position.is_before(self.words // count), words, lambda: [0] * count, count)

    def _read(self, tensor: GpuTensor, at: Index, channel: Expr, count: int) -> Words:
        at, last = [*at, self.first_channel + channel], self.depth % self.per_word
        if not last:
            return tensor.words(at, count * self.per_word, self.device.fetch)
        if is_open(last):
            present = [index(channel + i) < self.depth for i in range(4)]
        else:
            present = [i < last or (self.depth > 4 and index(channel + i) < self.depth) for i in range(4)]
        zero = constant(0, tensor.dtype)
        return self.device.pack(
            [either(there, tensor.element(at, i), zero) for i, there in enumerate(present)]
        )


class Share(NamedTuple):
    """A chunk that this thread brings in at every step, if it is `mine`."""

    tile: SharedTile
    row: Row
    chunk: Expr
    slot: Expr
    mine: Expr

    def position(self, step: Expr, steps: int) -> Position:
        return Position(step, steps, self.chunk, self.tile.shape.chunks)


@dataclass(frozen=True)
class SharedTile:
    """A part of a matrix, from slot `start` of each stage of shared memory."""

    matrix: StagedMatrix
    shape: TileShape
    start: int
    cached: bool = False

    def slot(self, row: Expr, chunk: Expr) -> Expr:
        return self.start + self.shape.slot(row, chunk)

    def shares(self) -> Iterator[Share]:
        """Neighbouring threads take what is adjacent in global memory: a run of chunks from each row."""
        device, shape = self.matrix.device, self.shape
        count = shape.rows * shape.chunks

        def locate(number: Expr) -> tuple[Expr, Expr]:
            runs, row, within = unravel(number, (shape.chunks // shape.run, shape.rows, shape.run))
            return row, runs * shape.run + within

        # All of these are powers of two, so a share's row and chunk are the thread's plus constants.
        my_row, my_chunk = locate(device.thread % count)
        my_slot, mine = device.kept(self.slot(my_row, my_chunk)), below(device.thread, count, device.threads)
        starts = [locate(first) for first in range(0, count, device.threads)]
        rows = {row: self.matrix.row(my_row + row) for row in sorted({row for row, _ in starts})}
        for row, chunk in starts:
            apart = shape.distance(row, chunk)
            slot = self.slot(my_row + row, my_chunk + chunk) if apart is None else my_slot + apart
            yield Share(self, rows[row], my_chunk + chunk, slot, mine)


class Pipeline:
    """Keeps the tiles of the next steps in flight while those of this one are multiplied.

    Contiguous tiles go by `cp.async` where the GPU has it, `stages - 1` steps ahead. The others go through
    registers: loaded before a step's products and stored after them, which hides the same latency.
    """

    def __init__(self, tiles: Sequence[SharedTile], steps: int, stages: int, has_async: bool) -> None:
        self.device, self.steps, self.stages = tiles[0].matrix.device, steps, stages
        self.stage_chunks = sum(tile.shape.size for tile in tiles)
        self.copied: list[Share] = []
        self.carried: list[Share] = []
        for tile in tiles:
            (self.copied if has_async and tile.matrix.is_contiguous else self.carried).extend(tile.shares())
        self.registers = [self.device.k.allocate(4, "int32", "in_flight") for _ in self.carried]

    def __iter__(self) -> Iterator[Expr]:
        """The loop over the reduction. Its body is given the first slot of a stage that has arrived."""
        device, k, ahead = self.device, self.device.k, self.stages - 1
        for step in range(ahead):
            self._copy(step)
            self._fetch(step)
            self._deliver(step)
        for step in k.serial(self.steps, "step"):
            self._fetch(step + ahead)
            if self.copied:
                device.do(f"rq_await_copies<{ahead - 1}>")
            device.barrier()  # This stage is whole, and every thread has left the one about to be refilled.
            self._copy(step + ahead)
            yield self._stage(step)
            self._deliver(step + ahead)

    def _stage(self, step: Expr) -> Expr:
        return self.device.divide(step, self.stages, self.steps + self.stages)[1] * self.stage_chunks

    def _copy(self, step: Expr) -> None:
        for share in self._each(self.copied, step):
            slot = self._stage(step) + share.slot
            share.tile.matrix.copy_async(slot, share.row, share.position(step, self.steps), share.tile.cached)
        if self.copied:
            self.device.do("rq_commit_copies")  # Even if empty: the waits count groups.

    def _fetch(self, step: Expr) -> None:
        for i, share in enumerate(self._each(self.carried, step)):
            for j, word in enumerate(share.tile.matrix.chunk(share.row, share.position(step, self.steps))):
                self.device.k.store(self.registers[i], j, index(word))

    def _deliver(self, step: Expr) -> None:
        for i, share in enumerate(self._each(self.carried, step)):
            self.device.write(self._stage(step) + share.slot, [self.registers[i].load(j) for j in range(4)])

    def _each(self, shares: Sequence[Share], step: Expr) -> Iterator[Share]:
        k, exists = self.device.k, (index(step) if is_open(self.steps) else step) < self.steps
        if shares and exists is not False:
            with k.when(exists):
                for share in shares:
                    with k.when(share.mine):
                        yield share
