"""The kernel of a `scatter`, for any target. One thread makes all the updates of a column, in order."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from relayq.graph.layer import Core, Layer, Operand
from relayq.graph.node import Node
from relayq.graph.sizes import ceil_div, typical
from relayq.graph.view import View
from relayq.kernels.arithmetic import Arithmetic
from relayq.kernels.builder import Builder, Memory, minimum, unravel
from relayq.kernels.indexing import table_row
from relayq.kernels.kernel import Knobs, Tiles
from relayq.kernels.lone_core import LoneCore, lone_layer
from relayq.kernels.tir import Expr, T


def scatter_layer(node: Node) -> Node:
    x, indices, updates = node.inputs
    views = View.dense(x.shape), View.dense(indices.shape).broadcast(updates.shape), View.dense(updates.shape)
    core = Core("scatter", tuple(map(Operand, range(3), views)), kind=node.attrs["kind"], axis=1)
    return lone_layer(node, core, x.shape)


class Scatter(LoneCore):
    op = "scatter"

    def tiles(
        self, k: Builder, layer: Layer, machine: Any, knobs: Knobs, inputs: Sequence[Memory], output: Memory
    ) -> Iterator[Tiles]:
        assert layer.core
        (data, indices, updates), (outer, rows, inner) = layer.arguments, layer.shape
        grid, kind = (outer, ceil_div(inner, self.run)), layer.core.kind
        special = {"replace": lambda old, new: new, "product": T.Mul}
        combine = special.get(kind) or Arithmetic(k).combiner(kind)

        def load(operand: Operand, at: list[Expr]) -> Expr:
            return inputs[operand.source].load(operand.view.at(at))

        def tile(task: Expr) -> None:
            i, block = unravel(task, grid)
            first = block * self.run
            width = minimum(self.run, inner - first)
            for row, column in k.grid((rows, width)):
                at = [i, row, first + column]
                k.store(output, layer.output.at(at), load(data, at))
            for update, column in k.grid((updates.view.shape[1], width)):
                at = [i, update, first + column]
                place = layer.output.at([i, table_row(k, load(indices, at), rows), first + column])
                k.store(output, place, combine(output.load(place), load(updates, at)))

        yield self.target_tiles(tile, math.prod(grid), typical(math.prod(layer.shape)))
