"""The kernel of an `arange`, for any target."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from relayq.graph.layer import Core, Layer, Step
from relayq.graph.node import Node
from relayq.graph.sizes import ceil_div, typical
from relayq.graph.view import View
from relayq.kernels.builder import Builder, Memory, convert, index, minimum
from relayq.kernels.kernel import Generator, Knobs, Tiles
from relayq.kernels.tir import Expr


def arange_layer(node: Node) -> Node:
    shape, core = (node.size,), Core("arange", (), start=node.attrs["start"])
    return Layer((), node.tensor, shape, View.dense(shape), (Step("core", (), node.dtype),), core=core).node(
        []
    )


class Arange(Generator):
    """`target_tiles(tile, count, work)` makes the target's tiles. Each writes a `run` of numbers."""

    def __init__(self, name: str, run: int, target_tiles: Callable[..., Tiles]) -> None:
        super().__init__(name)
        self.run, self.target_tiles = run, target_tiles

    def decline(self, layer: Layer, machine: Any) -> str:
        return "" if layer.core and layer.core.op == "arange" else "not an arange"

    def tiles(
        self, k: Builder, layer: Layer, machine: Any, knobs: Knobs, inputs: Sequence[Memory], output: Memory
    ) -> Iterator[Tiles]:
        assert layer.core
        (count,), start = layer.shape, layer.core.start

        def tile(task: Expr) -> None:
            first = task * self.run
            for i in k.serial(minimum(self.run, count - first)):
                k.store(output, first + i, convert(index(start + first + i), output.dtype))

        yield self.target_tiles(tile, ceil_div(count, self.run), typical(count) / 8)
