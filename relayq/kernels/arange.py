"""The kernel of an `arange`, for any target."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from relayq.graph.layer import Core, Layer
from relayq.graph.node import Node
from relayq.graph.sizes import ceil_div, typical
from relayq.kernels.builder import Builder, Memory, convert, index, minimum
from relayq.kernels.kernel import Knobs, Tiles
from relayq.kernels.lone_core import LoneCore, lone_layer
from relayq.kernels.tir import Expr


def arange_layer(node: Node) -> Node:
    return lone_layer(node, Core("arange", (), start=node.attrs["start"]), (node.size,))


class Arange(LoneCore):
    op = "arange"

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
