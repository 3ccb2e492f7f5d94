"""Products with compressed weights, and lookups in them.

Widening each code to a float would take longer than fetching it from memory. So the data is first written as
int16 times one float step for each *run* of up to 128 values, which keeps 15 bits of the run's largest. A
shift and a mask then turn a word of codes into int16 pairs, and the sums over a run are exact.

Where the packing allows 8-bit data, the same goes for bytes, at twice the rate.
"""

import math
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial, reduce

from relayq.errors import RelayqError
from relayq.graph.layer import Layer
from relayq.graph.node import Shape
from relayq.graph.packed import DEPTH_UNIT, PANEL, Packing
from relayq.graph.sizes import ceil_div, typical
from relayq.graph.view import View
from relayq.kernels import tir
from relayq.kernels.arithmetic import ROUNDER
from relayq.kernels.builder import (
    Builder,
    Memory,
    constant,
    convert,
    index,
    is_fixed,
    minimum,
    reinterpret,
    shuffle,
    splat,
    unravel,
)
from relayq.kernels.cpu.driver import TaskTiles, blocked_tiles
from relayq.kernels.cpu.finisher import Block, Finisher
from relayq.kernels.cpu.isa import Cpu, Isa
from relayq.kernels.cpu.sums import MAX_PIXELS, Sums, across
from relayq.kernels.cpu.tiles import Blocks, Tiling, merged_pixels, on_pixels, sizes
from relayq.kernels.indexing import table_row
from relayq.kernels.kernel import Generator, Knobs, Space, Tiles
from relayq.kernels.packed import field, fields, packing_of, unless_op, weight
from relayq.kernels.tir import Expr, T

# The sum of this many products of 8-bit codes and int16 fits in int32.
LONGEST_RUN = 128
# Independent sums that keep two multipliers with a latency of four busy.
CHAINS = 8
CACHED_BYTES = 256 << 10
# Weights of this size stay there instead. Each thread then keeps its own tokens from layer to layer.
CACHED_WEIGHT_BYTES = 640 << 10
# The lines ahead that few tokens fetch their weights.
STREAMING_PREFETCH = 32


@dataclass(frozen=True)
class Product:
    """A packed matmul, on the fewest axes of pixels that its operands allow."""

    layer: Layer
    data: View
    packing: Packing
    sets: int

    @staticmethod
    def of(layer: Layer) -> "Product":
        data, sets = layer.arguments[0].view, layer.arguments[1].view.shape[0]
        # A tile must not span two sets of weights.
        pixels = merged_pixels([layer], [data]) if sets == 1 else (sets, 1, layer.shape[1])
        merged = data.reshape((*pixels, data.shape[-1]))
        assert merged
        return Product(on_pixels(layer, pixels), merged, packing_of(layer), sets)

    @property
    def pixels(self) -> Shape:
        return self.layer.shape[:-1]

    @property
    def run(self) -> int:
        """No run spans two groups."""
        if self.packing.groups == 1:
            return min(LONGEST_RUN, self.packing.padded_depth)
        return max(n for n in range(DEPTH_UNIT, LONGEST_RUN + 1, DEPTH_UNIT) if self.packing.group % n == 0)

    @property
    def runs(self) -> int:
        return ceil_div(self.packing.padded_depth, self.run)

    def length(self, run: Expr, unit: int) -> Expr:
        """The length of a run, in `unit`s. The last may be short."""
        full, total = self.run // unit, self.packing.padded_depth // unit
        return minimum(full, total - run * full) if total % full else full


class RoundedData:
    """The data as words of integers, with the step of each run and its sum negated.

    A word holds the values that meet the codes which one shift and mask give.
    """

    def __init__(self, product: Product, k: Builder) -> None:
        self.product, self.k, rows = product, k, math.prod(product.pixels)
        # The gap keeps rows of a power of two in length from sharing cache sets.
        self.bits = product.packing.data_bits
        self.per_word, self.largest = 32 // self.bits, 2 ** (self.bits - 1) - 1
        self.pitch = ceil_div(product.packing.padded_depth, 16 * self.per_word) * 16 + 16
        self.words = k.scratch(rows * self.pitch, "int32", "words")
        self.steps = k.scratch(rows * product.runs, "float32", "steps")
        self.negated_sums = k.scratch(rows * product.runs, "int32", "negated_sums")

    def word(self, row: Expr, number: Expr, below: Expr) -> Expr:
        return self.words.load((row + below) * self.pitch + number)

    def filling(self, data: Memory, lanes: int) -> TaskTiles:
        k, product, rows = self.k, self.product, math.prod(self.product.pixels)
        lanes = math.gcd(max(lanes, DEPTH_UNIT), product.run, product.packing.padded_depth)

        def fill(row: Expr) -> None:
            first = k.let(product.data.at([*unravel(row, product.pixels), 0]), "first")
            for run in k.serial(product.runs, "run"):
                self._round(data, first, row, run, lanes)

        return TaskTiles(fill, rows, work=8 * typical(rows) * product.packing.depth / lanes)

    def _order(self, lanes: int) -> list[int]:
        packing = self.product.packing

        def place(position: int) -> tuple[int, int, int]:
            field, shift = divmod(packing.shift(position), self.bits)
            return position // packing.per_word, shift, field

        return sorted(range(lanes), key=place)

    def _round(self, data: Memory, first: Expr, row: Expr, run: Expr, lanes: int) -> None:
        k, product, stride = self.k, self.product, self.product.data.strides[-1]

        def load(i: Expr) -> Expr:
            return data.load(first + (run * product.run + i * lanes) * stride, lanes, stride)

        # Compared as integers, a NaN is the largest: it reaches the step, and so every result.
        largest, total = (k.allocate(1, f"int32x{lanes}", name) for name in ("largest", "total"))
        k.store(largest, 0, reinterpret(constant(1e-30, lanes=lanes), "int32"))
        for i in k.serial(product.length(run, lanes)):
            size = reinterpret(load(i), "int32") & constant(2**31 - 1, "int32", lanes)
            k.store(largest, 0, T.max(largest.load(0), size))
        size = k.let(reinterpret(across(k, largest.load(0), T.Max), "float32"))
        gain = k.let(splat(constant(self.largest) / size, lanes))

        rounder = constant(ROUNDER, lanes=lanes)
        k.store(total, 0, constant(0, "int32", lanes))
        for i in k.serial(product.length(run, lanes)):
            whole = k.let(reinterpret(load(i) * gain + rounder, "int32") - reinterpret(rounder, "int32"))
            address = row * self.pitch + run * (product.run // self.per_word) + i * (lanes // self.per_word)
            narrow = shuffle([k.let(convert(whole, f"int{self.bits}"))], self._order(lanes))
            k.store(self.words, address, reinterpret(narrow, "int32"))
            k.store(total, 0, total.load(0) - whole)
        k.store(self.steps, row * product.runs + run, size * constant(1 / self.largest))
        k.store(self.negated_sums, row * product.runs + run, across(k, total.load(0), T.Add))


class _PackedTile:
    """The results of `columns` pixels for a block of filters, summed run by run."""

    def __init__(
        self, data: RoundedData, finisher: Finisher, corner: list[Expr], columns: int, block: Block
    ) -> None:
        self.data, self.finisher, self.corner, self.columns, self.block = (
            data,
            finisher,
            corner,
            columns,
            block,
        )
        self.k, self.isa, self.product = finisher.k, finisher.isa, data.product
        self.packing, self.count = self.product.packing, len(block.widths)
        self.row = self.k.let(View.dense(self.product.pixels).at(corner), "row")
        panel = block.vector // (PANEL // self.isa.lanes)
        self.panel = self.k.let(panel + (corner[0] * self.packing.panels if self.product.sets > 1 else 0))
        self.words, self.scales, *self.zeros = (
            finisher.inputs[x.source] for x in finisher.layer.arguments[1:]
        )

    def compute(self, totals: Memory, prefetch: int) -> None:
        k, lanes, product, packing = self.k, self.isa.lanes, self.product, self.packing
        for slot in k.unrolled(self.columns * self.count):
            k.store(totals, slot * lanes, constant(0, lanes=lanes))
        # A small tile splits each sum, so that its multiplies do not wait for one another.
        chains = max(1, min(packing.per_word // self.data.per_word, CHAINS // (self.columns * self.count)))
        for run in k.serial(product.runs, "run"):
            sums = [
                Sums(self.isa, self.columns, [constant(0, "int32", lanes)] * self.count)
                for _ in range(chains)
            ]
            first = run * (product.run // packing.per_word)
            ahead = self._look_ahead(first, prefetch) if prefetch else None
            for word in k.serial(product.length(run, packing.per_word), "word"):
                self._multiply(sums, first + word, ahead)
            self._accumulate(totals, sums, run)
        for column in k.serial(self.columns, "pixel"):
            vectors = [totals.load((column * self.count + j) * lanes, lanes) for j in range(self.count)]
            pixel = [*self.corner[:-1], self.corner[-1] + column]
            self.finisher.write(self.block, [(pixel, self.finisher.with_core(vectors))])

    def _place(self, vector: int, line: Expr, lines: int) -> tuple[Expr, int]:
        """The number of a line of 16 values in an array with `lines` a panel, and a vector's lane in it."""
        panel, lane = divmod(vector * self.isa.lanes, PANEL)
        return (self.panel + panel) * lines + line, lane

    def _look_ahead(self, word: Expr, distance: int) -> Expr:
        """How many lines ahead a run prefetches: from the end of a panel, on to its like in the next block.

        It also fetches its share of the next block's scales and zero points, and touches a page of the block
        after that, whose address is then translated in time.
        """
        packing, panels = self.packing, ceil_div(self.block.size, PANEL)
        line = (self.panel + panels) * packing.groups + word // (packing.group // packing.per_word) * panels
        self.isa.prefetch(self.words, ((self.panel + 2 * panels) * packing.words + word * panels) * PANEL)
        for i in range(0, panels, 2):
            self.isa.prefetch(self.scales, (line + i) * PANEL)
        for zeros in self.zeros:
            self.isa.prefetch(zeros, line * (PANEL // packing.per_word))
        return self.k.let(
            distance + (word + distance) // packing.words * packing.words * (panels - 1), "ahead"
        )

    def _multiply(self, sums: list[Sums], word: Expr, ahead: Expr | None) -> None:
        k, isa, packing, parts = self.k, self.isa, self.packing, self.packing.per_word // self.data.per_word
        loaded = []
        for j in range(self.count):
            line, lane = self._place(j, word, packing.words)
            loaded.append(k.let(reinterpret(self.words.load(line * PANEL + lane, isa.lanes), "uint16")))
            if ahead is not None and not lane:
                k.call(tir.prefetch(self.words.address((line + ahead) * PANEL), locality=3))
        in_bytes = self.data.bits == 8
        mask = constant(packing.mask * (0x101 if in_bytes else 1), "uint16", 2 * isa.lanes)
        for part in range(parts):
            shift = constant(part * packing.bits, "uint16", 2 * isa.lanes)
            codes = [reinterpret(words >> shift & mask, "int16") for words in loaded]
            chain, data = sums[part % len(sums)], partial(self.data.word, self.row, word * parts + part)
            (chain.add_small if in_bytes else chain.add)(codes, data)

    def _accumulate(self, totals: Memory, sums: list[Sums], run: Expr) -> None:
        k, lanes, packing = self.k, self.isa.lanes, self.packing
        group = k.let(run // ceil_div(packing.group, self.product.run), "group")
        for j in range(self.count):
            line, lane = self._place(j, group, packing.groups)
            scale = k.let(convert(self.scales.load(line * PANEL + lane, lanes), "float32"))
            zero, width = constant(packing.middle, "int32", lanes), PANEL // packing.per_word
            for zeros in self.zeros:
                zero = k.let(fields(packing, zeros.load(line * width, width), range(lane, lane + lanes)))
            for column in k.unrolled(self.columns):
                at, slot = (self.row + column) * self.product.runs + run, (column * self.count + j) * lanes
                exact = reduce(operator.add, (part.at(column)[j] for part in sums))
                exact = self._centred(exact, zero, self.data.negated_sums.load(at, lanes, 0))
                step, total = self.data.steps.load(at, lanes, 0), totals.load(slot, lanes)
                k.store(totals, slot, self.isa.accumulate(total, convert(exact, "float32") * scale, step))

    def _centred(self, sums: Expr, zero: Expr, negated_sum: Expr) -> Expr:
        """The sum of a run of bytes fits in 16 bits, where one instruction multiplies and adds."""
        if self.data.bits > 8:
            return sums + zero * negated_sum
        return self.isa.dot_halves(sums, reinterpret(zero, "int16"), reinterpret(negated_sum, "int16"))


def _fits(columns: int, panels: int, isa: type[Isa]) -> bool:
    """Each vector of filters takes a register for its words, and one for their codes."""
    vectors = panels * PANEL // isa.lanes
    return (columns + 2) * vectors + 2 <= isa.registers


class PackedMatmul(Generator):
    """A single token streams a few panels at once. Many share each decoded word among a tile of pixels."""

    def __init__(self, name: str, single: bool) -> None:
        super().__init__(name)
        self.single = single

    def decline(self, layer: Layer, machine: Cpu) -> str:
        return unless_op(layer, "packed_matmul") or (
            "it has several tokens" if self.single and Product.of(layer).pixels[-1] > 1 else ""
        )

    def space(self, layer: Layer, machine: Cpu) -> Space:
        product = Product.of(layer)
        return {
            "columns": sizes(product.pixels[-1], MAX_PIXELS),
            "panels": tuple(
                n for n in range(1, min(product.packing.panels, 8) + 1) if _fits(1, n, machine.isa)
            ),
            "chunk": (1,) if self.single else (1, 2, 4, 8, 16, 32, 64),
            "prefetch": (0, 8, 16, 32, 64, 128),
        }

    def defaults(self, layer: Layer, machine: Cpu) -> Knobs:
        product, isa, space = Product.of(layer), machine.isa, self.space(layer, machine)
        if self.single:
            panels = max(n for n in space["panels"] if n == 1 or n * PANEL <= 4 * isa.lanes)
            return {"columns": 1, "panels": panels, "chunk": 1, "prefetch": STREAMING_PREFETCH}

        def cycles(tile: tuple[int, int]) -> float:
            """A step multiplies, decodes at a third of that cost a vector, and broadcasts the data."""
            (columns, panels), (full, rest) = tile, divmod(product.packing.panels, tile[1])
            steps = [max(columns * n, CHAINS) + 1.5 * n + 0.3 * columns for n in (panels, rest)]
            return Tiling(product.pixels, 1, columns).typical_count * (full * steps[0] + (rest and steps[1]))

        tiles = [(c, p) for c in space["columns"] for p in space["panels"] if _fits(c, p, isa)]
        columns, panels = min(tiles, key=cycles)
        # A chunk's data stays in the second-level cache while the blocks of filters pass over it.
        chunk = max(
            n for n in space["chunk"] if n == 1 or 2 * n * columns * product.packing.depth <= CACHED_BYTES
        )
        if 4 * typical(layer.inputs[layer.arguments[1].source].size) <= CACHED_WEIGHT_BYTES:
            chunk = 1
        return {
            "columns": columns,
            "panels": panels,
            "chunk": chunk,
            "prefetch": STREAMING_PREFETCH * (typical(product.pixels[-1]) <= 16),
        }

    def tiles(
        self, k: Builder, layer: Layer, machine: Cpu, knobs: Knobs, inputs: Sequence[Memory], output: Memory
    ) -> Iterator[Tiles]:
        product, isa, columns, panels = Product.of(layer), machine.isa(k), knobs["columns"], knobs["panels"]
        if not _fits(columns, panels, machine.isa):
            raise RelayqError(f"A tile of {columns} pixels by {panels} panels does not fit the registers.")
        rounded = RoundedData(product, k)
        yield rounded.filling(inputs[layer.arguments[0].source], isa.lanes)
        finisher, tiling = Finisher(product.layer, isa, inputs, output), Tiling(product.pixels, 1, columns)
        blocks = Blocks(product.packing.filters, panels * PANEL // isa.lanes, isa.lanes)
        work = typical(math.prod(layer.shape)) * product.packing.depth / isa.lanes

        def tile(corner: list[Expr], block: Block, place: Expr) -> None:
            totals = k.scratch(columns * blocks.size, "float32", "totals")
            for width in tiling.widths(k, corner[-1]):
                if is_fixed(width):
                    _PackedTile(rounded, finisher, corner, columns, block).compute(totals, knobs["prefetch"])
                    continue
                for i in k.serial(width, "token"):
                    token = [*corner[:-1], corner[-1] + i]
                    _PackedTile(rounded, finisher, token, 1, block).compute(totals, STREAMING_PREFETCH)

        yield blocked_tiles(tile, tiling, blocks, knobs["chunk"], work, finisher)


class PackedGather(Generator):
    def decline(self, layer: Layer, machine: Cpu) -> str:
        return unless_op(layer, "packed_gather")

    def tiles(
        self, k: Builder, layer: Layer, machine: Cpu, knobs: Knobs, inputs: Sequence[Memory], output: Memory
    ) -> Iterator[Tiles]:
        isa, packing, pixels = machine.isa(k), packing_of(layer), layer.shape[:-1]
        finisher, blocks = Finisher(layer, isa, inputs, output), Blocks(packing.depth, 4, isa.lanes)
        indices, words, scales, *zeros = layer.arguments

        def tile(task: Expr) -> None:
            pixel = unravel(task, pixels)
            row = table_row(k, inputs[indices.source].load(indices.view.at(pixel)), packing.filters)
            panel, lane = row // PANEL, row % PANEL
            for block in blocks.each(k):
                decoded = k.allocate(blocks.size, "float32", "decoded")
                for i in k.serial(ceil_div(block.size, packing.per_word), "word"):
                    word = block.start // packing.per_word + i
                    at, zero = [0, panel, word // (packing.group // packing.per_word)], index(packing.middle)
                    for x in zeros:
                        packed = inputs[x.source].load(x.view.at([*at, lane // packing.per_word]))
                        zero = field(packing, packed, lane)
                    packed = inputs[words.source].load(words.view.at([0, panel, word, lane]))
                    scale = inputs[scales.source].load(scales.view.at([*at, lane]))
                    codes = fields(packing, packed, range(packing.per_word))
                    k.store(decoded, i * packing.per_word, weight(codes, zero, scale))
                vectors = [decoded.load(j * isa.lanes, width) for j, width in enumerate(block.widths)]
                finisher.write(block, [(pixel, finisher.with_core(list(map(finisher.widened, vectors))))])

        yield TaskTiles(tile, math.prod(pixels), typical(math.prod(layer.shape)), finisher)
