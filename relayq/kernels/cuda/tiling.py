"""How a conv, seen as a matrix product, is divided among blocks and threads, and what each way costs."""

from __future__ import annotations

import functools
import itertools
import math
from dataclasses import dataclass, fields, replace

from relayq.graph.layer import Layer
from relayq.graph.sizes import ceil_div, typical
from relayq.kernels.builder import index
from relayq.kernels.cuda.device import CHUNK_BYTES
from relayq.kernels.cuda.layout import adjacent_channels
from relayq.kernels.cuda.machine import STATIC_SHARED_BYTES, WARP, Gpu
from relayq.kernels.kernel import Knobs, Space
from relayq.kernels.knobs import OPTIONAL_KNOBS
from relayq.kernels.tir import Expr

BANK_ROW = 8
"""Chunks across the 32 banks, which is also the number of lanes that a 128-bit access serves at a time."""

HALO = BANK_ROW
"""With `reuse`, the data's tile has so many more rows for the last pixels' taps, and as many of padding."""

# Rough figures that hold from Pascal to Hopper. They only rank tilings; the tuner measures.
LOAD_LATENCY = 500  # cycles, from L2
L2_BYTES_PER_CYCLE = 28  # into one multiprocessor
PORT_BYTES_PER_CYCLE = 56  # the most for one, while others are idle
SHARE_OF_L2_BYTES_PER_CYCLE = 18  # for each, when all draw as much as they can
SCHEDULERS = 4  # in a multiprocessor; each issues an instruction a cycle, and a dp4a every other
MMA_CYCLES = 8  # of one scheduler's tensor core
BARRIER_CYCLES = 100  # until the first operands of a new stage have been read
IDLE_PENALTY = 1.15  # at least, for a grid that leaves multiprocessors without a block
ENOUGH_FOR_L2 = 0.7  # of the multiprocessors, whose tensor cores then already wait for it
SECTOR_PENALTY = 1.2  # for a warp whose stores, and loads of a residual, take part of each sector
REGISTERS = 65536
RESIDENT_THREADS = 1024


@dataclass(frozen=True)
class Gemm:
    """`samples` x `groups` products of `pixels` by `filters`, each a sum over `chunks` of 16 bytes.

    `samples` is 1 unless each has its own weights: otherwise they count among the pixels.
    The costs are the instructions that bring one chunk of the data, and finish one output.
    """

    samples: int
    groups: int
    pixels: int
    filters: int
    chunks: int
    is_float: bool
    channel_last: bool  # whether neighbouring threads store neighbouring channels, and not pixels
    fetch_cost: int
    finish_cost: int
    has_window: bool = False
    row_taps: int = 0  # the width of a window whose taps along a row may share one tile of the data

    @staticmethod
    def of(layer: Layer) -> Gemm:
        assert layer.core
        (data, weights, _), window = layer.arguments, layer.core.window
        depth, is_float = weights.view.shape[-1], layer.dtype(data) == "float32"
        per_word = 1 if is_float else 4
        samples = weights.view.shape[0] if len(weights.view.shape) > len(layer.shape) else 1
        loads = 16 if depth % per_word else ceil_div(4 * per_word, typical(adjacent_channels(data.view)))
        addresses = 4 if depth % (4 * per_word) else 1
        return Gemm(
            samples,
            layer.core.groups,
            math.prod(layer.shape[:-1]) // samples,
            layer.shape[-1] // layer.core.groups,
            ceil_div(window.taps * ceil_div(depth, per_word), 4),
            is_float,
            layer.output.is_channel_last or layer.output.block > 4,
            fetch_cost=loads + addresses * (22 if window.padded else 5),
            finish_cost=len(layer.program),
            has_window=window.taps > 1,
            row_taps=window.size[-1] if _slides_along_rows(layer) else 0,
        )


def _slides_along_rows(layer: Layer) -> bool:
    """Whether a pixel's next tap is its neighbour's last, in whole chunks, and all padding is alike."""
    assert layer.core
    (data, weights, fill), window = layer.arguments, layer.core.window
    if (
        not window.size
        or not 1 < window.size[-1] <= HALO
        or (window.strides[-1], window.dilation[-1]) != (1, 1)
    ):
        return False
    is_in_chunks = all(
        x.view.is_channel_last and x.view.shape[-1] % CHUNK_BYTES == 0 for x in (data, weights)
    )
    keeps_width = sum(window.padding[-1]) == window.size[-1] - 1
    return is_in_chunks and keeps_width and layer.dtype(data) != "float32" and not any(fill.view.strides[:-1])


@dataclass(frozen=True)
class TileShape:
    """Lays `rows` x `chunks` out so that the eight chunks that are written or read together share no bank.

    Those that are read lie in neighbouring rows. Those that are written do too, in runs of `run` a row.
    """

    rows: int
    chunks: int
    run: int
    swizzled: bool

    @property
    def pitch(self) -> int:
        return self.rows + (0 if self.swizzled else max(1, BANK_ROW // self.run) % BANK_ROW)

    @property
    def size(self) -> int:
        return self.pitch * self.chunks

    def slot(self, row: Expr, chunk: Expr) -> Expr:
        """Gaps make each read of a register tile a constant offset. Swizzling wastes no room on them."""
        if not self.swizzled:
            return chunk * self.pitch + row
        swap = row // max(1, BANK_ROW // self.chunks) % min(self.chunks, BANK_ROW)
        return row * self.chunks + (index(chunk) ^ index(swap))

    def distance(self, rows: int, chunks: int) -> int | None:
        """How many slots apart two chunks are that lie so far apart, if that is the same for any two."""
        if not self.swizzled:
            return self.slot(rows, chunks)
        return None if chunks or rows % BANK_ROW else rows * self.chunks


@dataclass(frozen=True)
class BlockTiling:
    """The knobs. A block is `slices` groups of `down` x `across` threads, all powers of two."""

    mma: int  # 1 for tensor cores
    rows: int  # pixels that a thread sums
    columns: int  # filters that a thread sums
    down: int
    across: int
    slices: int  # groups that share out the reduction, and add their sums at the end
    unroll: int  # chunks that each slice takes from a stage
    stages: int  # tiles in shared memory at once
    reuse: int = 0  # the taps along a row that share one tile of the data, or 0 if each has its own
    cached: int = 0  # 1 if asynchronous copies of the data go through L1

    @property
    def threads(self) -> int:
        return self.down * self.across * self.slices

    @property
    def pixels(self) -> int:
        return self.rows * self.down

    @property
    def filters(self) -> int:
        return self.columns * self.across

    @property
    def chunks(self) -> int:
        """Along the reduction, in one stage."""
        return self.unroll * self.slices

    def tile(self, rows: int, adjacent: int | None) -> TileShape:
        """For a matrix in whose rows `adjacent` chunks lie together; None stands for all."""
        if rows < BANK_ROW or adjacent == 1:
            run = 1
        else:
            run = self.chunks if adjacent is None or self.mma else math.gcd(adjacent, self.chunks)
        return TileShape(rows, self.chunks, run, swizzled=bool(self.mma))

    @property
    def taps(self) -> int:
        """Those that one step multiplies."""
        return self.reuse or 1

    @property
    def tile_rows(self) -> list[int]:
        """Those of each tile of a stage."""
        return [self.pixels, *([2 * HALO] if self.reuse else []), *[self.filters] * self.taps]

    @property
    def stage_chunks(self) -> int:
        return sum(self.tile_rows) * self.chunks

    def steps(self, gemm: Gemm) -> int:
        return ceil_div(gemm.chunks // self.taps, self.chunks)

    @property
    def shared_chunks(self) -> int:
        partial_sums = self.threads * self.rows * self.columns // 4 if self.slices > 1 else 0
        stage = sum(self.tile(rows, 2).size for rows in self.tile_rows)  # Pairs leave most gaps.
        return max(self.stages * stage, partial_sums)

    def registers(self, gpu: Gpu) -> int:
        """An estimate: the sums, the operands, and the tile in flight with its addresses."""
        operands = 2 * (self.rows + self.columns) * (1 if self.mma else min(self.unroll, 4))
        in_flight = ceil_div(self.stage_chunks, self.threads) * (4 if gpu.has_async_copy else 8)
        if self.mma and gpu.has_async_copy:  # The taps of a row share their addresses.
            in_flight //= self.taps
        return self.rows * self.columns + operands + in_flight + self.reuse * self.rows // 2 + 20

    def grid(self, gemm: Gemm) -> tuple[int, int, int, int]:
        """Neighbouring blocks share their pixels, which are then in L2."""
        return (
            gemm.samples,
            gemm.groups,
            ceil_div(gemm.pixels, self.pixels),
            ceil_div(gemm.filters, self.filters),
        )

    def misfit(self, gpu: Gpu) -> str:
        """Why these knobs do not go together, or "" if they do."""
        if not WARP <= self.threads <= 256 or self.down * self.across < 8:
            return "a block takes 32 to 256 threads, and at least 8 a slice"
        if self.mma and (self.rows < 2 or self.down < 8 or self.across < 4 or self.unroll < 2):
            return "tensor cores take warps of 8 x 4 threads, 2 rows and 2 chunks"
        if not self.mma and self.columns > 8:
            return "only tensor cores take 16 columns"
        if (self.reuse and not self.mma) or (self.cached and not (self.mma and gpu.has_async_copy)):
            return "only tensor cores reuse rows, and only their asynchronous copies choose a cache"
        room = gpu.block_shared_bytes if self.mma else STATIC_SHARED_BYTES
        if self.chunks > WARP or self.shared_chunks * CHUNK_BYTES > room:
            return "the tiles do not fit in shared memory"
        if self.registers(gpu) > min(224, REGISTERS // self.threads) or self.stage_chunks > 12 * self.threads:
            return "a thread's share does not fit in its registers"
        return ""

    def cycles(self, gemm: Gemm, gpu: Gpu) -> float:
        """The time of the busiest multiprocessor: the worst of its arithmetic, traffic and latency."""
        steps, warps = self.steps(gemm), self.threads // WARP
        # The number of multiprocessors is a guess, so count on a last wave that is half full.
        share = math.prod(self.grid(gemm)) / gpu.multiprocessors
        blocks = max(1, share + 0.5)
        resident = min(round(blocks), self._most_resident(gpu))
        # A lone warp on a scheduler stalls on its own results; more warps fill those gaps.
        per_scheduler = resident * warps / SCHEDULERS
        work = blocks * warps / SCHEDULERS * (steps * self._step_cycles(gemm) + self._end_cycles(gemm))
        work *= (1 + 0.25 / max(1, per_scheduler)) / min(1, per_scheduler)
        block_bytes = steps * self.stage_chunks * CHUNK_BYTES
        if self.mma:  # Only tensor cores are quick enough to meet the limit of the whole L2.
            traffic = block_bytes * max(share / SHARE_OF_L2_BYTES_PER_CYCLE, blocks / PORT_BYTES_PER_CYCLE)
        else:
            traffic = blocks * block_bytes / L2_BYTES_PER_CYCLE
        latency = max(1, blocks / resident) * LOAD_LATENCY * (2 + steps / (self.stages - 1))
        fills_sectors = self.across * min(self.columns, 8) >= 32 if gemm.channel_last else self.down >= 8
        penalty = 1 if fills_sectors and self.chunks > 1 else SECTOR_PENALTY
        if share < (ENOUGH_FOR_L2 if self.mma else 1):
            penalty *= IDLE_PENALTY / math.sqrt(share)
        return math.hypot(work, traffic, latency) * penalty

    def _most_resident(self, gpu: Gpu) -> int:
        """Blocks on one multiprocessor. Loads through registers need some of its memory as a cache."""
        room = gpu.shared_bytes if self.mma else min(gpu.shared_bytes, 96 << 10)
        by_registers = REGISTERS // (self.registers(gpu) * self.threads)
        return min(
            by_registers, room // (self.shared_chunks * CHUNK_BYTES), RESIDENT_THREADS // self.threads, 16
        )

    def _step_cycles(self, gemm: Gemm) -> float:
        """Those of one warp on its scheduler. All four schedulers share shared memory."""
        sums = self.rows * self.columns
        fetched = (self.pixels * gemm.fetch_cost + self.filters * self.taps * 4) * self.chunks / self.threads
        if self.mma:  # Other instructions issue while the tensor core works.
            reads = self.taps * self.unroll * (self.rows + self.columns / 2) / 4
            products = self.taps * self.unroll * sums / 8 * MMA_CYCLES
            arithmetic, shared_cycles = math.hypot(products, 3 * (reads + fetched + 15)), 4 * reads
        else:
            reads = self.unroll * (self.rows + self.columns)
            arithmetic, shared_cycles = self.unroll * sums * 8 + 3 * (reads + fetched + 15), 2.5 * reads
        shared_cycles += 4 * self.stage_chunks / self.threads
        return max(arithmetic, SCHEDULERS * shared_cycles) + BARRIER_CYCLES

    def _end_cycles(self, gemm: Gemm) -> float:
        finishing = ceil_div(self.rows, self.slices) * self.columns * (gemm.finish_cost + self.slices)
        return finishing + 100 + (8 * self.rows * self.columns if self.slices > 1 else 0)


@functools.cache
def _fitting(gpu: Gpu, mma: int, reuse: int) -> list[BlockTiling]:
    powers, stages = (1, 2, 4, 8, 16, 32), (2, 3, 4) if gpu.has_async_copy else (2,)
    values = [mma], powers[:4], (4, 8, 16), powers, powers, powers, powers[:4], stages, [reuse]
    return [x for x in itertools.starmap(BlockTiling, itertools.product(*values)) if not x.misfit(gpu)]


@functools.lru_cache(maxsize=1024)
def choices(gemm: Gemm, gpu: Gpu, mma: bool | None) -> tuple[Knobs, Space]:
    """The default knobs, and the values of each that are worth a trial.

    For floats, the instruction and the slices set the result, so they have just one value.
    """
    has_mma = mma is not False and (gpu.has_float_mma if gemm.is_float else gpu.has_mma)
    kinds = [] if has_mma and gemm.is_float else [(0, 0)]
    kinds += [(1, reuse) for reuse in sorted({0, gemm.row_taps})] if has_mma else []
    cycles = functools.cache(lambda tiling: tiling.cycles(gemm, gpu))
    rankings = [
        sorted((x for x in _fitting(gpu, *kind) if x.pixels < 2 * max(gemm.pixels, 16 * x.mma)), key=cycles)
        for kind in kinds
    ]
    firsts = [x for ranked in rankings for x in ranked[:1] if x.mma or not (mma and has_mma)]
    default = min(firsts, key=cycles)
    if gemm.is_float:
        rankings = [[x for x in ranked if x.slices == default.slices] for ranked in rankings]
    # Smaller tiles leave room for more blocks, which may count for more than the model knows.
    rankings += [
        [x for x in each if x.shared_chunks * CHUNK_BYTES <= STATIC_SHARED_BYTES] for each in rankings
    ]
    best = [
        default,
        *(tiling for ranked in rankings for tiling in ranked[: 120 if ranked and ranked[0].mma else 60]),
    ]
    space = {f.name: tuple(sorted({getattr(tiling, f.name) for tiling in best})) for f in fields(BlockTiling)}
    if has_mma and gpu.has_async_copy:
        # Through L1, a window's overlap and its padding are read from L2 just once.
        space["cached"], default = (0, 1), replace(default, cached=int(bool(default.mma and gemm.has_window)))
    space = {name: values for name, values in space.items() if name not in OPTIONAL_KNOBS or any(values)}
    return {name: getattr(default, name) for name in space}, space
