"""How a conv, seen as a matrix product, is divided among blocks and threads, and what each way costs."""

from __future__ import annotations

import functools
import itertools
import math
from dataclasses import dataclass, fields

from relayq.graph.layer import Layer
from relayq.graph.sizes import ceil_div, typical
from relayq.kernels.builder import index
from relayq.kernels.cuda.device import CHUNK_BYTES
from relayq.kernels.cuda.layout import adjacent_channels
from relayq.kernels.cuda.machine import SHARED_BYTES, WARP, Gpu
from relayq.kernels.kernel import Space
from relayq.kernels.tir import Expr

BANK_ROW = 8
"""Chunks across the 32 banks, which is also the number of lanes that a 128-bit access serves at a time."""

# Rough figures that hold from Pascal to Hopper. They only rank tilings; the tuner measures.
LOAD_LATENCY = 500  # cycles, from L2
L2_BYTES_PER_CYCLE = 28  # into one multiprocessor
SCHEDULERS = 4  # in a multiprocessor; each issues an instruction a cycle, and a dp4a every other
MMA_CYCLES = 8  # of one scheduler's tensor core
BARRIER_CYCLES = 100  # until the first operands of a new stage have been read
IDLE_PENALTY = 1.15  # at least, for a grid that leaves multiprocessors without a block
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
        )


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
    def stage_chunks(self) -> int:
        return (self.pixels + self.filters) * self.chunks

    @property
    def shared_chunks(self) -> int:
        partial_sums = self.threads * self.rows * self.columns // 4 if self.slices > 1 else 0
        stage = sum(self.tile(rows, 2).size for rows in (self.pixels, self.filters))  # Pairs leave most gaps.
        return max(self.stages * stage, partial_sums)

    def registers(self, gpu: Gpu) -> int:
        """An estimate: the sums, the operands, and the tile in flight with its addresses."""
        operands = 2 * (self.rows + self.columns) * (1 if self.mma else min(self.unroll, 4))
        in_flight = ceil_div(self.stage_chunks, self.threads) * (4 if gpu.has_mma else 8)
        return self.rows * self.columns + operands + in_flight + 20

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
        if self.chunks > WARP or self.shared_chunks * CHUNK_BYTES > SHARED_BYTES:
            return "the tiles do not fit in shared memory"
        if self.registers(gpu) > min(224, REGISTERS // self.threads) or self.stage_chunks > 12 * self.threads:
            return "a thread's share does not fit in its registers"
        return ""

    def cycles(self, gemm: Gemm, gpu: Gpu) -> float:
        """The time of the busiest multiprocessor: the worst of its arithmetic, traffic and latency."""
        sums, warps = self.rows * self.columns, self.threads // WARP
        fetched = (self.pixels * gemm.fetch_cost + self.filters * 4) * self.chunks / self.threads
        if self.mma:
            products, reads = (
                self.unroll * sums / 8 * MMA_CYCLES,
                self.unroll * (self.rows + self.columns / 2) / 4,
            )
            shared_cycles = 4 * reads
        else:
            products, reads = self.unroll * sums * 8, self.unroll * (self.rows + self.columns)
            shared_cycles = 2.5 * reads
        # One warp's cycles on its scheduler, for a step and for the end. All four share shared memory.
        shared_cycles += 4 * self.stage_chunks / self.threads
        step = max(products + 3 * (reads + fetched + 15), SCHEDULERS * shared_cycles)
        step += BARRIER_CYCLES
        end = ceil_div(self.rows, self.slices) * self.columns * (gemm.finish_cost + self.slices) + 100
        end += 8 * sums if self.slices > 1 else 0

        steps = ceil_div(gemm.chunks, self.chunks)
        # The number of multiprocessors is a guess, so count on a last wave that is half full.
        share = math.prod(self.grid(gemm)) / gpu.multiprocessors
        blocks = max(1, share + 0.5)
        resident = min(
            round(blocks),
            REGISTERS // (self.registers(gpu) * self.threads),
            (96 << 10 if gpu.has_mma else 64 << 10) // (self.shared_chunks * CHUNK_BYTES),
            RESIDENT_THREADS // self.threads,
            16,
        )
        # A lone warp on a scheduler stalls on its own results; more warps fill those gaps.
        per_scheduler = resident * warps / SCHEDULERS
        work = blocks * warps / SCHEDULERS * (steps * step + end) / min(1, per_scheduler)
        work *= 1 + 0.25 / max(1, per_scheduler)
        traffic = blocks * steps * self.stage_chunks * CHUNK_BYTES / L2_BYTES_PER_CYCLE
        latency = max(1, blocks / resident) * LOAD_LATENCY * (2 + steps / (self.stages - 1))
        fills_sectors = self.across * min(self.columns, 8) >= 32 if gemm.channel_last else self.down >= 8
        fills_sectors &= self.chunks > 1
        penalty = (1 if share >= 1 else IDLE_PENALTY / math.sqrt(share)) * (
            1 if fills_sectors else SECTOR_PENALTY
        )
        return math.hypot(work, traffic, latency) * penalty


@functools.cache
def _fitting(gpu: Gpu) -> list[BlockTiling]:
    powers = (1, 2, 4, 8, 16, 32)
    stages = (2, 3, 4) if gpu.has_mma else (2,)
    values = (
        (0, 1) if gpu.has_mma else (0,),
        powers[:4],
        (4, 8, 16),
        powers,
        powers,
        powers,
        powers[:4],
        stages,
    )
    return [
        tiling
        for tiling in itertools.starmap(BlockTiling, itertools.product(*values))
        if not tiling.misfit(gpu)
    ]


@functools.lru_cache(maxsize=1024)
def choices(gemm: Gemm, gpu: Gpu, mma: bool | None) -> tuple[BlockTiling, Space]:
    """The default tiling, and the values of each knob that are worth a trial."""
    fitting = [tiling for tiling in _fitting(gpu) if not (tiling.mma and mma is False)]
    fitting = [tiling for tiling in fitting if tiling.pixels < 2 * max(gemm.pixels, 16 * tiling.mma)]
    ranked = sorted(fitting, key=lambda tiling: tiling.cycles(gemm, gpu))
    default = next(tiling for tiling in ranked if mma in (None, tiling.mma))
    if gemm.is_float:  # Slices set the order of the additions, and so the result.
        ranked = [tiling for tiling in ranked if tiling.slices == default.slices]
    by_kind = ([tiling for tiling in ranked if tiling.mma == kind] for kind in (0, 1))
    best = [default, *(tiling for kind in by_kind for tiling in kind[:60])]
    return default, {
        f.name: tuple(sorted({getattr(tiling, f.name) for tiling in best})) for f in fields(BlockTiling)
    }
