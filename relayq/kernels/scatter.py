"""The kernel of a `scatter`, for any target. One thread makes all the updates of a column, in order."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from relayq.graph.layer import Core, Layer, Operand, Step
from relayq.graph.node import Node
from relayq.graph.sizes import ceil_div, typical
from relayq.graph.view import View
from relayq.kernels.arithmetic import Arithmetic
from relayq.kernels.builder import Builder, Memory, minimum, unravel
from relayq.kernels.indexing import table_row
from relayq.kernels.kernel import Generator, Knobs, Tiles
from relayq.kernels.tir import Expr, T


def scatter_layer(node: Node) -> Node:
    x, indices, updates = node.inputs
    views = View.dense(x.shape), View.dense(indices.shape).broadcast(updates.shape), View.dense(updates.shape)
    core = Core("scatter", tuple(map(Operand, range(3), views)), kind=node.attrs["kind"], axis=1)
    return Layer((), x.tensor, x.shape, views[0], (Step("core", (), x.dtype),), core=core).node(node.inputs)


class Scatter(Generator):
    """`target_tiles(tile, count, work)` makes the target's tiles. Each takes `columns` columns."""

    def __init__(self, name: str, columns: int, target_tiles: Callable[..., Tiles]) -> None:
        super().__init__(name)
        self.columns, self.target_tiles = columns, target_tiles

    def decline(self, layer: Layer, machine: Any) -> str:
        return "" if layer.core and layer.core.op == "scatter" else "not a scatter"

    def tiles(
        self, k: Builder, layer: Layer, machine: Any, knobs: Knobs, inputs: Sequence[Memory], output: Memory
    ) -> Iterator[Tiles]:
        assert layer.core
        (data, indices, updates), (outer, rows, inner) = layer.arguments, layer.shape
        grid, kind = (outer, ceil_div(inner, self.columns)), layer.core.kind
        special = {"replace": lambda old, new: new, "product": T.Mul}
        combine = special.get(kind) or Arithmetic(k).combiner(kind)

        def load(operand: Operand, at: list[Expr]) -> Expr:
            return inputs[operand.source].load(operand.view.at(at))

        def tile(task: Expr) -> None:
            i, block = unravel(task, grid)
            first = block * self.columns
            width = minimum(self.columns, inner - first)
            for row, column in k.grid((rows, width)):
                at = [i, row, first + column]
                k.store(output, layer.output.at(at), load(data, at))
            for update, column in k.grid((updates.view.shape[1], width)):
                at = [i, update, first + column]
                place = layer.output.at([i, table_row(k, load(indices, at), rows), first + column])
                k.store(output, place, combine(output.load(place), load(updates, at)))

        yield self.target_tiles(tile, math.prod(grid), typical(math.prod(layer.shape)))
