"""What the kernels of a core with no arithmetic after it share. They serve every target."""

from collections.abc import Callable
from typing import Any

from relayq.graph.layer import Core, Layer, Step
from relayq.graph.node import Node, Shape
from relayq.graph.view import View
from relayq.kernels.kernel import Generator, Tiles


def lone_layer(node: Node, core: Core, shape: Shape) -> Node:
    """The node as a layer that stores its core's result, seen in that shape."""
    layer = Layer((), node.tensor, shape, View.dense(shape), (Step("core", (), node.dtype),), core=core)
    return layer.node(node.inputs)


class LoneCore(Generator):
    """`target_tiles(tile, count, work)` makes the target's tiles. Each takes a `run` of neighbours."""

    op: str

    def __init__(self, name: str, run: int, target_tiles: Callable[..., Tiles]) -> None:
        super().__init__(name)
        self.run, self.target_tiles = run, target_tiles

    def decline(self, layer: Layer, machine: Any) -> str:
        return "" if layer.core and layer.core.op == self.op else f"its core is no {self.op}"
