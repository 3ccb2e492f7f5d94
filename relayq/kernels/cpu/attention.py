"""Attention over a cache. A tile is a few rows of one group of heads, which share each key and each value.

Its scores stay in cache from the first product to the second, and keys that a mask hides at the end of a row
are never read.
"""

import math
from functools import partial

from relayq.graph.sizes import ceil_div, typical
from relayq.graph.view import View
from relayq.kernels import tir
from relayq.kernels.attention import Cache, CachedAttention
from relayq.kernels.builder import Memory, constant, first_lanes, index, is_fixed, minimum, shuffle, unravel
from relayq.kernels.cpu.driver import TaskTiles
from relayq.kernels.cpu.isa import Cpu, Isa
from relayq.kernels.cpu.part_vectors import load_part
from relayq.kernels.cpu.sums import LINE_BYTES, Sums, across
from relayq.kernels.cpu.tiles import Blocks, Tiling
from relayq.kernels.tir import Expr, T
from relayq.passes.cached_attention import HIDDEN
from relayq.runtime.pages import PAGE, pages_for

ROWS = 6
LOWEST = -3.4028234663852886e38


class Attend(CachedAttention):
    def attending(self, cache: Cache, machine: Cpu, output: Memory, view: View) -> TaskTiles:
        k, isa = cache.k, machine.isa(cache.k)
        heads = max(n for n in range(1, ROWS + 1) if cache.heads_a_group % n == 0)
        tokens = min(ROWS // heads, cache.tokens)
        tiling = Tiling((cache.samples, cache.heads // heads, cache.tokens), 1, tokens)

        def tile(number: Expr) -> None:
            isa.align_stack()
            sample, run, first = tiling.corner(k, number)
            for width in tiling.widths(k, first):
                if is_fixed(width):
                    _Rows(cache, isa, [sample, first, run * heads], width, heads).attend(output, view)
                    continue
                for i in k.serial(width, "token"):
                    _Rows(cache, isa, [sample, first + i, run * heads], 1, heads).attend(output, view)

        work = typical(math.prod(view.shape) * cache.total) * 2 / isa.lanes
        return TaskTiles(tile, tiling.count, work)


def _in_row(memory: Memory, pitch: int, column: Expr, row: Expr) -> Expr:
    return memory.load(row * pitch + column)


class _Rows:
    """So many `tokens` by `heads`, from a sample, token and head on."""

    def __init__(self, cache: Cache, isa: Isa, corner: list[Expr], tokens: int, heads: int) -> None:
        self.cache, self.isa, self.k, self.corner, self.grid = cache, isa, isa.k, corner, (tokens, heads)
        self.count, self.vectors = tokens * heads, isa.registers // 8
        self.group = self.k.let(corner[2] // cache.heads_a_group, "group")
        self.start = cache.start(corner[0])
        # The gap keeps the rows from sharing cache sets.
        self.pitch = pages_for(cache.total) * PAGE + 16
        self.scores = self.k.scratch(self.count * self.pitch, "float32", "scores")

    def attend(self, output: Memory, view: View) -> None:
        k, lanes = self.k, self.isa.lanes
        seen = self._keys_seen()
        self._multiply_keys(seen)
        totals = k.scratch(self.count, "float32", "totals")
        for row in k.serial(self.count, "row"):
            k.store(totals, row, self._exponentiate(row, seen))
        for block in Blocks(view.shape[-1], self.vectors, lanes).each(k):
            sums = self._multiply_values(seen, block.start, len(block.widths))
            for row in k.unrolled(self.count):
                for vector, (channel, width) in zip(sums.at(row), block.vectors, strict=True):
                    result = k.let(self.cache.normalized(vector, totals.load(row)))
                    k.store(output, view.at([*self._place(row), channel]), shuffle([result], range(width)))

    def _place(self, row: Expr) -> list[Expr]:
        (sample, token, head), (i, j) = self.corner, unravel(row, self.grid)
        return [sample, token + i, head + j]

    def _keys_seen(self) -> Expr:
        """After so many keys, all the rest are hidden from each row. A row that sees none needs them all."""
        k, lanes, total = self.k, self.isa.lanes, index(self.cache.total)
        seen, end, looking = (k.allocate(1, "int32", name) for name in ("seen", "end", "looking"))
        k.store(seen, 0, index(0))
        for row in k.serial(self.count, "row"):
            bias, first = self.cache.bias(*self._place(row))
            k.store(end, 0, total)
            k.store(looking, 0, index(1))
            with k.repeat_while(T.And(looking.load(0) > 0, end.load(0) >= lanes)):
                is_hidden = bias.load(first + end.load(0) - lanes, lanes) <= constant(HIDDEN, lanes=lanes)
                flags = T.Select(is_hidden, constant(1, "int32", lanes), constant(0, "int32", lanes))
                k.store(looking, 0, tir.llvm_intrinsic("int32", "llvm.vector.reduce.and", flags, overloads=1))
                k.store(end, 0, end.load(0) - looking.load(0) * lanes)
            k.store(seen, 0, T.max(seen.load(0), T.Select(looking.load(0) > 0, total, end.load(0))))
        return k.let(tir.hidden(seen.load(0)), "seen")

    def _loaded(self, address: Expr, count: int) -> list[Expr]:
        """Vectors of a page.

        A lone token waits for memory, so it also fetches their like in the next page.
        """
        cache, lanes = self.cache, self.isa.lanes
        line = LINE_BYTES // (2 if cache.pages.dtype == "float16" else 4)
        for ahead in range(0, count * lanes, line) if self.grid[0] == 1 else ():
            self.isa.prefetch(cache.pages, address + cache.page_stride + ahead)
        return [cache.load(address + j * lanes, lanes) for j in range(count)]

    def _multiply_keys(self, seen: Expr) -> None:
        k, cache, lanes, shape = self.k, self.cache, self.isa.lanes, self.cache.shape
        queries = k.scratch(self.count * shape.depth, "float32", "queries")
        for row in k.serial(self.count, "row"):
            for channel in k.serial(shape.depth, "channel"):
                k.store(queries, row * shape.depth + channel, cache.query([*self._place(row), channel]))
        run = self.vectors * lanes
        for number in k.serial((seen + (run - 1)) // run, "run"):
            page, slot = unravel(number, (ceil_div(self.pitch, PAGE), PAGE // run))
            first = k.let(
                self.start + page * cache.page_stride + shape.key(self.group, slot * run, 0), "keys"
            )
            sums = Sums(self.isa, self.count, [constant(0, lanes=lanes)] * self.vectors)
            for channel in k.serial(shape.depth, "channel"):
                keys = self._loaded(first + channel * PAGE, self.vectors)
                sums.add(keys, partial(_in_row, queries, shape.depth, channel))
            sums.park(self.scores, number * run, self.pitch)

    def _exponentiate(self, row: Expr, seen: Expr) -> Expr:
        """Turn a row of scores into softmax's numerators, and return their sum."""
        k, lanes, scores = self.k, self.isa.lanes, self.scores
        (bias, first), start = self.cache.bias(*self._place(row)), k.let(index(row * self.pitch), "row")
        largest, total = (k.allocate(1, f"float32x{lanes}", name) for name in ("largest", "total"))
        k.store(largest, 0, constant(LOWEST, lanes=lanes))

        def keep(key: Expr, score: Expr) -> None:
            score = k.let(score)
            k.store(scores, start + key, score)
            k.store(largest, 0, T.max(largest.load(0), score))

        whole = k.let(seen // lanes * lanes, "whole")
        for i in k.serial(seen // lanes, "vector"):
            keep(i * lanes, scores.load(start + i * lanes, lanes) + bias.load(first + i * lanes, lanes))
        with k.when(whole < seen):
            last = scores.load(start + whole, lanes) + load_part(
                self.isa, bias, first + whole, lanes, seen - whole
            )
            keep(whole, T.Select(first_lanes(seen - whole, lanes), last, constant(-math.inf, lanes=lanes)))

        shift = k.let(T.Broadcast(across(k, largest.load(0), T.Max), lanes))
        k.store(total, 0, constant(0, lanes=lanes))
        for i in k.serial((seen + (lanes - 1)) // lanes, "vector"):
            below = self.isa.at_least(scores.load(start + i * lanes, lanes) - shift, -200.0)
            numerator = k.let(self.isa.apply("exp", [below], "float32", coarse=False))
            k.store(scores, start + i * lanes, numerator)
            k.store(total, 0, total.load(0) + numerator)
        return across(k, total.load(0), T.Add)

    def _multiply_values(self, seen: Expr, channel: Expr, vectors: int) -> Sums:
        k, cache, shape = self.k, self.cache, self.cache.shape
        sums = Sums(self.isa, self.count, [constant(0, lanes=self.isa.lanes)] * vectors)
        for page in k.serial(pages_for(seen), "page"):
            first = k.let(
                self.start + page * cache.page_stride + shape.value(self.group, 0, channel), "values"
            )
            for slot in k.serial(minimum(PAGE, seen - page * PAGE), "slot"):
                key = page * PAGE + slot
                values = self._loaded(first + slot * shape.pitch, vectors)
                sums.add(values, partial(_in_row, self.scores, self.pitch, key))
        return sums
