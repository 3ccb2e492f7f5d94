"""Attention over a cache, with a warp for each head of each token. No score is stored.

Each thread takes every 32nd key, so that a warp reads neighbouring keys of a page. It keeps the largest score
so far, and rescales its sums whenever that rises. At the end the threads bring theirs to one scale.
"""

from relayq.graph.sizes import ceil_div
from relayq.graph.view import View
from relayq.kernels.attention import Cache, CachedAttention
from relayq.kernels.builder import Memory, constant, index, unravel
from relayq.kernels.cuda.device import Device, all_of, below, clamped
from relayq.kernels.cuda.driver import BlockTiles
from relayq.kernels.cuda.machine import WARP, Gpu
from relayq.kernels.tir import Expr, T
from relayq.passes.cached_attention import HIDDEN
from relayq.runtime.pages import PAGE

WARPS = 2
LOWEST = -3.4028234663852886e38


class Attend(CachedAttention):
    def attending(self, cache: Cache, machine: Gpu, output: Memory, view: View) -> BlockTiles:
        k, rows = cache.k, cache.samples * cache.tokens * cache.heads
        blocks = ceil_div(rows, WARPS)

        def tile(device: Device) -> None:
            warp, lane = unravel(device.thread, (WARPS, WARP))
            row = device.block * WARPS + warp
            place = [k.let(i, "place") for i in unravel(clamped(row, rows, blocks * WARPS), view.shape[:3])]
            share = _Share(cache, device, place)
            for turn in k.serial(ceil_div(cache.total, WARP), "turn"):
                key = k.let(turn * WARP + lane, "key")
                with k.when(key < index(cache.total)):
                    share.add(key)
            (largest,) = device.all_reduce([share.largest.load(0)], T.Max, WARP)
            factor = share.exp(share.largest.load(0) - largest)
            (total,) = device.all_reduce([share.total.load(0) * factor], T.Add, WARP)
            for channel in k.unrolled(cache.shape.value_depth, "channel"):
                (sums,) = device.all_reduce([share.sums.load(channel) * factor], T.Add, WARP)
                with k.when(all_of([below(row, rows, blocks * WARPS), T.EQ(lane, index(channel % WARP))])):
                    k.store(output, view.at([*place, channel]), cache.normalized(sums, total))

        return BlockTiles(tile, blocks, WARPS * WARP)


class _Share:
    """One thread's part of the row at a sample, token and head."""

    def __init__(self, cache: Cache, device: Device, place: list[Expr]) -> None:
        self.cache, self.k, self.arithmetic, self.place = cache, device.k, device.arithmetic, place
        k = self.k
        self.start, self.group = cache.start(place[0]), k.let(index(place[2] // cache.heads_a_group), "group")
        self.biases, self.first_bias = cache.bias(*place)
        self.largest, self.total = (k.allocate(1, "float32", name) for name in ("largest", "total"))
        self.sums = k.allocate(cache.shape.value_depth, "float32", "sums")
        k.store(self.largest, 0, constant(LOWEST))
        k.store(self.total, 0, constant(0))
        for channel in k.unrolled(cache.shape.value_depth, "channel"):
            k.store(self.sums, channel, constant(0))

    def exp(self, x: Expr) -> Expr:
        return self.k.let(self.arithmetic.apply("exp", [x], "float32", coarse=False))

    def add(self, key: Expr) -> None:
        k, cache, shape, fma = self.k, self.cache, self.cache.shape, self.arithmetic.fma
        bias = k.let(self.biases.load(self.first_bias + key))
        has_no_weight = T.And(bias <= constant(HIDDEN), self.largest.load(0) > constant(HIDDEN / 2))
        with k.when(T.Not(has_no_weight)):
            page, slot = (
                k.let(self.start + key // PAGE * cache.page_stride, "page"),
                k.let(key % PAGE, "slot"),
            )
            product = k.allocate(1, "float32", "product")
            k.store(product, 0, constant(0))
            for channel in k.serial(shape.depth, "channel"):
                stored = cache.load(page + shape.key(self.group, slot, channel))
                k.store(product, 0, fma(cache.query([*self.place, channel]), stored, product.load(0)))
            score = k.let(product.load(0) + bias)
            largest = k.let(T.max(self.largest.load(0), score))
            fading, weight = self.exp(self.largest.load(0) - largest), self.exp(score - largest)
            k.store(self.largest, 0, largest)
            k.store(self.total, 0, fma(self.total.load(0), fading, weight))
            for channel in k.unrolled(shape.value_depth, "channel"):
                stored = cache.load(page + shape.value(self.group, slot, channel))
                k.store(self.sums, channel, fma(weight, stored, self.sums.load(channel) * fading))
