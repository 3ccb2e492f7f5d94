"""Open sizes in a model that is being written: ONNX ops work them out from the shapes of the inputs."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from relayq.graph import Graph, Node, TensorType, sizes
from relayq.graph import build as b

_ONE_SIZE = TensorType((1,), "int64")


def vector_of(values: Sequence[int]) -> Node:
    """An int64 tensor. If it is not constant, `with_sizes_computed` must see it."""
    if not sizes.is_open(values):
        return b.const(values, "int64")
    return Node("sizes", (), TensorType((len(values),), "int64"), {"values": tuple(values)})


@dataclass(frozen=True)
class _Value:
    """An int64 of shape [1], with the arithmetic that `sizes.evaluate` uses."""

    node: Node

    def apply(self, op: str, other: Any) -> _Value:
        return _Value(Node(op, (self.node, _value(other).node), _ONE_SIZE))

    def __add__(self, other: Any) -> _Value:
        return self if other == 0 else self.apply("Add", other)

    def __mul__(self, other: Any) -> _Value:
        return self if other == 1 else self.apply("Mul", other)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> _Value:
        return self * -1

    def __floordiv__(self, other: Any) -> _Value:
        """ONNX's Div truncates, and its Mod has the divisor's sign."""
        return self.apply("Sub", self.apply("Mod", other)).apply("Div", other)

    def __rfloordiv__(self, other: Any) -> _Value:
        return _value(other) // self


def _value(x: _Value | int) -> _Value:
    return x if isinstance(x, _Value) else _Value(b.const([x], "int64"))


def with_sizes_computed(graph: Graph) -> Graph:
    extents = (
        [_Value(Node("Shape", (x,), _ONE_SIZE, {"start": axis, "end": axis + 1})) for axis in range(x.rank)]
        for x in graph.inputs
    )
    symbols = sizes.bind((x.shape for x in graph.inputs), extents)

    @functools.cache
    def element(size: int) -> Node:
        return _value(sizes.evaluate(size, symbols.__getitem__, lambda x, y: _value(x).apply("Min", y))).node

    @functools.cache
    def vector(values: tuple[int, ...]) -> Node:
        return Node("Concat", tuple(map(element, values)), TensorType((len(values),), "int64"), {"axis": 0})

    return graph.rewrite(lambda _, node: vector(node.attrs["values"]) if node.op == "sizes" else node)
