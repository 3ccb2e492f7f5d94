"""8-bit convolution that skips the words of its data that are zero, as many are after a relu.

It takes two pixels at a time. Bit masks say which words of each are not zero, and three loops visit the words
that both have, those of the first alone, and those of the second alone. A weight then serves at most two
products, so it must come from the first-level cache: all the pixels pass through one slab of the weights
before the next, and their sums wait in memory in between.
"""

import math
from collections.abc import Iterator, Sequence

from relayq.graph import build as b
from relayq.graph.layer import Layer, arguments_of, with_arguments
from relayq.graph.node import Node
from relayq.graph.sizes import ceil_div, is_open, typical
from relayq.graph.view import View
from relayq.kernels import tir
from relayq.kernels.builder import Builder, Memory, constant, convert, index, minimum, unravel
from relayq.kernels.cpu.conv import L1_BYTES, L2_BYTES, pad_axis, with_wide_data
from relayq.kernels.cpu.driver import TaskRuns
from relayq.kernels.cpu.finisher import Block, Finisher
from relayq.kernels.cpu.isa import Avx2, Cpu, Isa
from relayq.kernels.cpu.sparse_cut import MASK_BITS, Cut
from relayq.kernels.cpu.sums import LINE_BYTES, Sums
from relayq.kernels.cpu.tiles import window_corners
from relayq.kernels.cpu.winograd import time_over_direct
from relayq.kernels.kernel import Generator, Knobs, Space, Tiles
from relayq.kernels.tir import Expr, T

# Weights are fetched ahead at a pace that ends after so many words.
PREFETCH_STEPS = 16
# With fewer pixels, fetching the weights takes longer than multiplying by them.
FEWEST_PIXELS = 16
# A smaller gain is not worth the risk that other data has fewer zeros.
MOST_TIME = 0.96


class SparseConv(Generator):
    """Weights are packed as [blocks, words, filters of a block, word]."""

    def decline(self, layer: Layer, machine: Cpu) -> str:
        core = layer.core
        if not (core and core.op == "conv" and core.groups == 1 and issubclass(machine.isa, Avx2)):
            return "not a plain conv on AVX2 or later"
        data, weights = layer.arguments[:2]
        if layer.dtype(data) != "uint8" or len(weights.view.shape) > len(layer.shape):
            return "it needs unsigned data, and one set of weights"
        if is_open((layer.shape[-1], data.view.shape[-1])) or data.view.shape[-1] % 4:
            return "its channels are not whole words"
        return "it has few pixels" if typical(Cut(layer, machine.isa).pixels) < FEWEST_PIXELS else ""

    def decline_values(self, node: Node, machine: Cpu) -> str:
        layer, density = node.attrs["layer"], node.info.density if node.info else 1
        if density == 1:
            return "its data is not known to have zeros"
        fastest_other = min(time_over_direct(layer, machine), MOST_TIME)
        is_faster = Cut(layer, machine.isa).time_over_direct(density) < fastest_other
        return "" if is_faster else "its data has too few zeros"

    def prepare(self, node: Node, machine: Cpu) -> Node:
        node = with_wide_data(node) if machine.isa.parts == 2 else node
        layer = node.attrs["layer"]
        cut, weights = Cut(layer, machine.isa), arguments_of(node)[1]
        filters = pad_axis(weights, 0, cut.blocks.size)
        words = b.reshape(filters, (cut.blocks.count, cut.blocks.size, -1, cut.word))
        return with_arguments(node, [layer.arguments[0], b.transpose(words, (0, 2, 1, 3))])

    def space(self, layer: Layer, machine: Cpu) -> Space:
        cut = Cut(layer, machine.isa)
        slabs = {cut.slab(L1_BYTES * quarters // 4) for quarters in (2, 3, 4, 5)}
        return {"slab": tuple(sorted(slabs)), "chunk": (32, 64, 128, 256)}

    def defaults(self, layer: Layer, machine: Cpu) -> Knobs:
        """As in the direct kernel, threads share out the pixels if the weights stay in cache."""
        weights_stay = layer.inputs[layer.arguments[1].source].size <= L2_BYTES
        return {"slab": Cut(layer, machine.isa).slab(L1_BYTES), "chunk": 128 if weights_stay else 256}

    def tiles(
        self, k: Builder, layer: Layer, machine: Cpu, knobs: Knobs, inputs: Sequence[Memory], output: Memory
    ) -> Iterator[Tiles]:
        """A tile is a pair of pixels in a block of filters. They go by chunks of pixels, then by blocks."""
        cut, finisher = Cut(layer, machine.isa), Finisher(layer, machine.isa(k), inputs, output)
        pairs, most = ceil_div(cut.pixels, 2), knobs["chunk"] // 2
        chunk = most if is_open(pairs) else ceil_div(pairs, ceil_div(pairs, most))

        def run(first: Expr, stop: Expr) -> Expr:
            earlier_pairs = k.let(first // (chunk * cut.blocks.count) * chunk, "earlier")
            in_chunk = k.let(minimum(chunk, pairs - earlier_pairs), "in_chunk")
            place = k.let(first - earlier_pairs * cut.blocks.count, "place")
            number, pair = (k.let(op(place, in_chunk), "tile") for op in (T.truncdiv, T.truncmod))
            count = k.let(minimum(in_chunk - pair, stop - first), "count")
            for block in cut.blocks.select(k, number):
                _Sweep(cut, finisher, block, knobs["slab"], chunk).emit(2 * (earlier_pairs + pair), count)
            return count

        work = typical(math.prod(layer.shape)) * cut.reduction.steps / machine.isa.lanes
        yield TaskRuns(run, pairs * cut.blocks.count, work, finisher)


class _Sweep:
    """Takes up to `most` pairs of pixels through every slab of one block of filters."""

    def __init__(self, cut: Cut, finisher: Finisher, block: Block, slab: int, most: int) -> None:
        self.cut, self.finisher, self.block, self.slab, self.most = cut, finisher, block, slab, most
        self.k, self.isa = finisher.k, finisher.isa
        self.data, self.weights = (finisher.inputs[x.source] for x in cut.layer.arguments[:2])
        self.pitch = len(block.widths) * self.isa.lanes
        self.step = cut.blocks.size * cut.word
        """The weights that one word meets."""
        self.parked = self.k.scratch(2 * most * self.pitch, "int32", "parked")
        self.corners = self.k.scratch(2 * (most + 1), "int32", "corners")
        self.masks = self.k.scratch(2 * (most + 1), "uint64", "masks")

    def emit(self, first_pixel: Expr, pairs: Expr) -> None:
        k, cut, reduction = self.k, self.cut, self.cut.reduction
        first_pixel, corners = k.let(first_pixel, "first_pixel"), window_corners(cut.layer)
        for i in k.serial(2 * (pairs + 1), "pixel"):
            k.store(self.corners, i, index(corners.at([*self._coordinates(first_pixel + i), 0])))
        slabs = (*reduction.taps, ceil_div(cut.words, self.slab))
        words_of_earlier_blocks = self.block.vector // cut.vectors * reduction.steps
        for number in map(index, k.serial(math.prod(slabs), "slab")):
            *tap, in_run = unravel(number, slabs)
            # The last slab of a run steps back, and leaves out the words that the one before it has had.
            first_word = k.let(minimum(in_run * self.slab, cut.words - self.slab), "first_word")
            repeated = convert(index(in_run * self.slab - first_word), "uint64")
            fresh = k.let(~constant(0, "uint64") << repeated, "fresh")
            in_window = View(reduction.taps, reduction.strides).at(tap) + first_word * cut.word
            word = words_of_earlier_blocks + View.dense(reduction.taps).at(tap) * cut.words + first_word
            data, weights = k.rebased(self.data, in_window), k.rebased(self.weights, word * self.step)
            for pair, sums in self._through_slab(pairs, data, weights, fresh, has_sums=number > 0):
                with k.when(number < math.prod(slabs) - 1):
                    sums.park(self.parked, 2 * pair * self.pitch, self.pitch)
                with k.otherwise():
                    self._finish(first_pixel + 2 * pair, sums)

    def _coordinates(self, pixel: Expr) -> list[Expr]:
        """A pixel past the end repeats the last."""
        return unravel(self.k.let(minimum(pixel, self.cut.pixels - 1), "pixel"), self.cut.layer.shape[:-1])

    def _through_slab(
        self, pairs: Expr, data: Memory, weights: Memory, fresh: Expr, has_sums: Expr
    ) -> Iterator[tuple[Expr, Sums]]:
        """Loop over the pairs. Each finds the masks of the next, so that no branch waits for its mask."""
        k, size, zeros = self.k, self.slab * self.step, constant(0, "int32", self.isa.lanes)

        def find_masks(pair: Expr) -> None:
            for pixel in (2 * pair, 2 * pair + 1):
                words = data.address(self.corners.load(pixel))
                k.store(self.masks, pixel, _nonzero_words(k, words, self.slab) & fresh)

        next_weights, weights = k.rebased(weights, size), self._as_multiplied(weights)
        find_masks(0)
        for pair in k.serial(pairs, "pair"):
            masks = [k.let(self.masks.load(2 * pair + i), "mask") for i in (0, 1)]
            words = {i: k.rebased(data, self.corners.load(2 * pair + i)) for i in (0, 1)}
            find_masks(pair + 1)
            sums = Sums(self.isa, 2, [zeros] * len(self.block.widths))
            with k.when(has_sums):
                sums.resume(self.parked, 2 * pair * self.pitch, self.pitch)
            shared = k.let(masks[0] & masks[1], "shared")
            ahead = _Prefetcher(self.isa, next_weights, pair, ceil_div(size, self.most))
            for word in _set_bits(k, shared):
                ahead.advance()
                self._multiply(sums, words, weights, word)
            for i in (0, 1):
                for word in _set_bits(k, masks[i] ^ shared):
                    self._multiply(sums, {i: words[i]}, weights, word)
            ahead.complete()
            yield pair, sums

    def _as_multiplied(self, weights: Memory) -> Memory:
        """Where bytes are multiplied as 16 bits, a slab of weights is widened first."""
        if self.data.dtype != "int16":
            return weights
        wide, width = self.k.scratch(self.slab * self.step, "int16", "wide"), 2 * self.isa.lanes
        for i in self.k.serial(self.slab * self.step // width, "widened"):
            self.k.store(wide, i * width, convert(weights.load(i * width, width), "int16"))
        return wide

    def _multiply(self, sums: Sums, data: dict[int, Memory], weights: Memory, word: Expr) -> None:
        size, row = self.cut.word, self.k.rebased(weights, word * self.step)
        width = size * self.isa.lanes
        loaded = [row.load(j * width, width) for j in range(len(self.block.widths))]
        sums.add_to({pixel: words.load(word * size, size) for pixel, words in data.items()}, loaded)

    def _finish(self, first_pixel: Expr, sums: Sums) -> None:
        for i in (0, 1):
            pixel = [self.k.let(x, "at") for x in self._coordinates(first_pixel + i)]
            self.finisher.write(self.block, [(pixel, self.finisher.with_core(sums.at(i)))])


class _Prefetcher:
    """Fetches share number `turn` of some weights. Requests that came all at once would stall the core."""

    def __init__(self, isa: Isa, weights: Memory, turn: Expr, share: int) -> None:
        self.isa, self.k, self.share = isa, isa.k, share
        self.weights, self.done = (
            self.k.rebased(weights, turn * share),
            self.k.allocate(1, "int32", "fetched"),
        )
        self.k.store(self.done, 0, index(0))

    def advance(self, by: int = 0) -> None:
        self.isa.prefetch(self.weights, self.done.load(0))
        self.k.store(self.done, 0, self.done.load(0) + (by or min(self.share // PREFETCH_STEPS, LINE_BYTES)))

    def complete(self) -> None:
        with self.k.repeat_while(self.done.load(0) < self.share):
            self.advance(LINE_BYTES)


def _nonzero_words(k: Builder, address: Expr, count: int) -> Expr:
    """A uint64 with a bit for each of `count` words. TIR cannot turn a vector of conditions into bits."""
    padded = "%bits" if count == MASK_BITS else "%padded"
    source = f"""
define i64 @relayq_nonzero_{count}(ptr %address) {{
  %words = load <{count} x i32>, ptr %address, align 1
  %is_set = icmp ne <{count} x i32> %words, zeroinitializer
  %bits = bitcast <{count} x i1> %is_set to i{count}
  {f"%padded = zext i{count} %bits to i64" if count < MASK_BITS else ""}
  ret i64 {padded}
}}
"""
    k.enclose(lambda body: tir.with_llvm(body, source))
    return T.call_extern("uint64", f"relayq_nonzero_{count}", address)


def _set_bits(k: Builder, mask: Expr) -> Iterator[Expr]:
    """Loop over the numbers of the bits that are set."""
    left = k.allocate(1, "uint64", "left")
    k.store(left, 0, mask)
    with k.repeat_while(left.load(0) != constant(0, "uint64")):
        lowest = tir.llvm_intrinsic(
            "uint64", "llvm.cttz", left.load(0), T.const(True), overloads=2, pure=False
        )
        yield k.let(convert(lowest, "int32"), "word")
        k.store(left, 0, left.load(0) & (left.load(0) - constant(1, "uint64")))
