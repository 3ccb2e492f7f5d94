"""The part of attention's kernel that every target shares: its operands, and the storing of new tokens."""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from relayq.graph.layer import Core, Layer, Operand
from relayq.graph.node import Node
from relayq.graph.sizes import typical
from relayq.graph.view import View
from relayq.kernels.builder import Builder, Memory, constant, convert, index, lanes_of, splat, unravel
from relayq.kernels.kernel import Knobs, Tiles
from relayq.kernels.lone_core import LoneCore, lone_layer
from relayq.kernels.tir import Expr, T
from relayq.runtime.pages import PAGE, CacheShape, pages_for


def attention_layer(node: Node) -> Node:
    arguments = tuple(Operand(i, View.dense(x.shape)) for i, x in enumerate(node.inputs))
    layer = lone_layer(node, Core("attention", arguments, attention=node.attrs["attention"]), node.shape)
    return layer.with_attrs(info=node.info) if node.info else layer


class Cache:
    """The operands of one attention, with all its keys and values in pages.

    Unless it works in place, those are borrowed for this call, and the past is copied into them too.
    """

    def __init__(self, k: Builder, layer: Layer, inputs: Sequence[Memory], on_gpu: bool) -> None:
        assert layer.core and layer.core.attention
        self.k, self.inputs, self.attention = k, inputs, layer.core.attention
        self._queries, keys, values, self._bias, *rest = layer.arguments
        self.samples, self.tokens, self.heads, _ = layer.shape
        _, new, groups, depth = keys.view.shape
        self.shape, self.total = CacheShape(groups, depth, layer.shape[-1]), self._bias.view.shape[-1]
        self.heads_a_group = self.heads // groups
        self._unstored = [(keys, values, self.total - new)]
        if self.attention.in_place:
            state, self._place = rest
            self.pages, self._width = inputs[state.source], state.view.shape[-1]
        else:
            self._width = self.shape.width
            size = pages_for(self.total) * self.samples * self._width
            self.pages = k.borrow(size, self.attention.stored, "pages", on_gpu)
            past_keys, past_values = (Operand(x.source, x.view.transpose((0, 2, 1, 3))) for x in rest)
            self._unstored.append((past_keys, past_values, 0))

    @property
    def page_stride(self) -> int:
        return self.samples * self._width

    def start(self, sample: Expr) -> Expr:
        """Where this cache lies in a sample's first page."""
        place = self.inputs[self._place.source].load(0) if self.attention.in_place else 0
        return self.k.let(sample * self._width + place, "start")

    def load(self, address: Expr, lanes: int = 1) -> Expr:
        return convert(self.pages.load(address, lanes), "float32")

    def query(self, at: Sequence[Expr], lanes: int = 1) -> Expr:
        """Already scaled."""
        query = self.inputs[self._queries.source].load(self._queries.view.at(at), lanes)
        return query * constant(self.attention.scale, lanes=lanes)

    def bias(self, sample: Expr, token: Expr, head: Expr) -> tuple[Memory, Expr]:
        """The memory of a row of biases, and where in it the row starts."""
        return self.inputs[self._bias.source], self.k.let(
            index(self._bias.view.at([sample, head, token, 0])), "bias"
        )

    def normalized(self, sums: Expr, total: Expr) -> Expr:
        lanes = lanes_of(sums)
        total, zero = splat(total, lanes), constant(0, lanes=lanes)
        return T.Select(total > zero, sums / total, zero) if self.attention.zero_if_nan else sums / total

    def storing(self, target_tiles: Callable[..., Tiles]) -> Iterator[Tiles]:
        """A tile for each token and group."""
        for keys, values, first in self._unstored:
            samples, tokens, groups, _ = keys.view.shape
            grid = (samples, groups, tokens)

            def tile(
                number: Expr, grid: Any = grid, operands: Any = (keys, values), first: int = first
            ) -> None:
                sample, group, token = (self.k.let(i, "place") for i in unravel(number, grid))
                self._store(operands, [sample, token, group], self.k.let(index(token + first), "position"))

            work = typical(math.prod(grid)) * (self.shape.depth + self.shape.value_depth / 4)
            yield target_tiles(tile, math.prod(grid), work)

    def _store(self, operands: Sequence[Operand], at: list[Expr], position: Expr) -> None:
        k, (sample, _, group) = self.k, at
        page = k.let(self.start(sample) + position // PAGE * self.page_stride, "page")
        for operand, place in zip(operands, (self.shape.key, self.shape.value), strict=True):
            source, slot = self.inputs[operand.source], k.let(position % PAGE, "slot")
            for channel in k.serial(operand.view.shape[-1], "channel"):
                value = convert(source.load(operand.view.at([*at, channel])), self.pages.dtype)
                k.store(self.pages, page + place(group, slot, channel), value)


class CachedAttention(LoneCore):
    """A target supplies the tiles that attend."""

    op = "attention"

    def tiles(
        self, k: Builder, layer: Layer, machine: Any, knobs: Knobs, inputs: Sequence[Memory], output: Memory
    ) -> Iterator[Tiles]:
        cache = Cache(k, layer, inputs, machine.is_gpu)
        yield from cache.storing(self.target_tiles)
        yield self.attending(cache, machine, output, layer.output)

    @abstractmethod
    def attending(self, cache: Cache, machine: Any, output: Memory, view: View) -> Tiles: ...
