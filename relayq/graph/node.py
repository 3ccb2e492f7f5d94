"""Nodes and graphs. Both are immutable: a pass returns a new graph that shares what it left alone."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from relayq.graph import sizes
from relayq.graph.codec import storable
from relayq.graph.sizes import Symbol, whole

Shape = tuple[int, ...]


def is_plain(dtype: str) -> bool:
    """Whether a tensor of the graph can have this type: one that both NumPy and TVM have."""
    return re.fullmatch(r"bool|float(16|32|64)|u?int(8|16|32|64)", dtype) is not None


@storable
@dataclass(frozen=True)
class TensorType:
    shape: Shape
    dtype: str

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@storable
@dataclass(frozen=True)
class Window:
    """How a conv or pool slides over the spatial axes: all those between the first and the last."""

    size: Shape
    strides: Shape
    dilation: Shape
    padding: tuple[tuple[int, int], ...]

    @staticmethod
    def of(
        size: Sequence[int],
        strides: Sequence[int] | None = None,
        dilation: Sequence[int] | None = None,
        padding: Sequence[Sequence[int]] | None = None,
    ) -> Window:
        ones = (1,) * len(size)
        return Window(
            tuple(map(whole, size)),
            tuple(map(whole, strides or ones)),
            tuple(map(int, dilation or ones)),
            tuple((whole(before), whole(after)) for before, after in padding or [(0, 0)] * len(size)),
        )

    @property
    def taps(self) -> int:
        return math.prod(self.size)

    @property
    def span(self) -> Shape:
        """The extent that one window covers, gaps included."""
        return tuple((k - 1) * d + 1 for k, d in zip(self.size, self.dilation, strict=True))

    @property
    def padded(self) -> bool:
        return any(before or after for before, after in self.padding)

    def without_padding(self) -> Window:
        return replace(self, padding=((0, 0),) * len(self.size))

    def output(self, spatial: Shape) -> Shape:
        axes = zip(spatial, self.padding, self.span, self.strides, strict=True)
        return tuple((n + sum(pad) - span) // stride + 1 for n, pad, span, stride in axes)


@storable
@dataclass(frozen=True)
class LayerInfo:
    """A row of the layer table. It travels as the `info` attribute of the node that does the layer's work.

    `op` is the user's word for the layer (conv2d, conv1d_transpose, dense, matmul, embedding...), `shape`
    the shape of its weights as the model gave them, and `reason` why it is not in 8 bits. `order` is the
    row's place in the table and identifies the layer; it and `index` are None until layers are numbered.
    A layer is `nested` if the model has it inside a branch, a loop or another function. Its `density`
    is the expected share of the 4-byte words of its data that are not zero.
    """

    op: str
    name: str = ""
    shape: Shape = ()
    macs: int = 0
    order: int | None = None
    index: int | None = None
    precision: str = "float32"
    reason: str = ""
    nested: bool = False
    density: float = 1.0


def int8_share(layers: Sequence[LayerInfo]) -> float:
    """The part of all multiply-adds that is in int8, from 0 to 1."""
    in_int8 = sum(layer.macs for layer in layers if layer.precision == "int8")
    return in_int8 / (sum(layer.macs for layer in layers) or 1)


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    """One operation and its one result. Nodes compare by identity.

    `type` is None only for an opaque node whose result is not a tensor of a known rank. Attributes are
    values that `codec` can store, except a constant's `value` and whatever a host keeps in an opaque node.
    """

    op: str
    inputs: tuple[Node, ...]
    type: TensorType | None
    attrs: Mapping[str, Any] = field(default_factory=dict)
    name: str = ""

    @property
    def tensor(self) -> TensorType:
        assert self.type is not None, f"{self} is not a tensor"
        return self.type

    @property
    def shape(self) -> Shape:
        return self.tensor.shape

    @property
    def dtype(self) -> str:
        return self.tensor.dtype

    @property
    def size(self) -> int:
        return self.tensor.size

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def is_open(self) -> bool:
        """Whether its shape has a size that is chosen at run time."""
        return self.type is not None and sizes.is_open(self.type.shape)

    @property
    def is_const(self) -> bool:
        return self.op == "const"

    @property
    def value(self) -> np.ndarray:
        return self.attrs["value"]

    @property
    def info(self) -> LayerInfo | None:
        return self.attrs.get("info")

    def with_inputs(self, inputs: Iterable[Node]) -> Node:
        """The same operation on other inputs of the same types."""
        inputs = tuple(inputs)
        return self if inputs == self.inputs else Node(self.op, inputs, self.type, self.attrs, self.name)

    def with_attrs(self, **attrs: Any) -> Node:
        return replace(self, attrs={**self.attrs, **attrs})

    def __repr__(self) -> str:
        result = f"{self.dtype}{list(self.shape)}" if self.type else "object"
        return f"<{self.op} {self.name + ' ' if self.name else ''}{result}>"


def _printed(node: Node, operands: Sequence[str]) -> str:
    op = node.attrs["kernel"].name if node.op == "kernel" else node.op
    line = f"{f'{node.dtype}{list(node.shape)}' if node.type else 'object'} = {op}({', '.join(operands)})"
    if node.op != "layer":
        return line
    layer = node.attrs["layer"]
    steps = (layer.core.op if step.op == "core" else step.op for step in layer.program if step.op != "load")
    return f"{line}  # {', '.join(steps) or 'a copy'}"


def post_order(roots: Iterable[Node], stop: Callable[[Node], bool] | None = None) -> list[Node]:
    """Each node once, after its inputs, left to right. Those that `stop` accepts are listed, not entered."""
    order: list[Node] = []
    seen: set[Node] = set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        node, entered = stack.pop()
        if entered:
            order.append(node)
        elif node not in seen:
            seen.add(node)
            stack.append((node, True))
            if not (stop and stop(node)):
                stack.extend((source, False) for source in reversed(node.inputs))
    return order


@dataclass(frozen=True, eq=False)
class Graph:
    """A function from `input` nodes to results. `attrs` is for what belongs to no single node."""

    inputs: tuple[Node, ...]
    outputs: tuple[Node, ...]
    attrs: Mapping[str, Any] = field(default_factory=dict)

    @cached_property
    def nodes(self) -> list[Node]:
        return post_order(self.outputs)

    @cached_property
    def users(self) -> Mapping[Node, list[Node]]:
        """The distinct nodes that read each node."""
        users: dict[Node, list[Node]] = {node: [] for node in (*self.inputs, *self.nodes)}
        for node in self.nodes:
            for source in dict.fromkeys(node.inputs):
                users[source].append(node)
        return users

    @cached_property
    def uses(self) -> Counter[Node]:
        """How often each node is read, being a result of the graph included."""
        return Counter([*self.outputs, *(source for node in self.nodes for source in node.inputs)])

    def __str__(self) -> str:
        """A line for each op, with constants in place."""
        names = {node: node.name for node in self.inputs}
        lines: list[str] = []
        for node in self.nodes:
            if node.is_const:
                names[node] = (
                    f"{node.value.item():g}" if node.size == 1 else f"{node.dtype}{list(node.shape)}"
                )
            elif node not in names:
                names[node] = f"%{len(lines)}"
                lines.append(f"{names[node]}: {_printed(node, [names[x] for x in node.inputs])}")
        return "\n".join([*lines, f"return {', '.join(names[node] for node in self.outputs)}"])

    @cached_property
    def is_open(self) -> bool:
        return any(node.is_open or node.op == "arange" for node in (*self.inputs, *self.nodes))

    def at(self, values: Mapping[Symbol, int]) -> Graph:
        """The graph with other sizes, open or not, in place of these symbols."""
        moved: dict[Node, Node] = {}
        for node in dict.fromkeys((*self.inputs, *self.nodes)):
            inputs = tuple(moved[source] for source in node.inputs)
            moved[node] = Node(
                node.op, inputs, sizes.at(node.type, values), sizes.at(dict(node.attrs), values), node.name
            )
        inputs, outputs = (tuple(moved[node] for node in nodes) for nodes in (self.inputs, self.outputs))
        return Graph(inputs, outputs, sizes.at(dict(self.attrs), values))

    def with_outputs(self, outputs: Iterable[Node]) -> Graph:
        return Graph(self.inputs, tuple(outputs), self.attrs)

    def rewrite(self, rule: Callable[[Node, Node], Node]) -> Graph:
        """Replace each node by `rule(old, new)`, where `new` is `old` on inputs already rewritten."""
        rewritten: dict[Node, Node] = {}
        for node in self.nodes:
            rewritten[node] = rule(node, node.with_inputs(rewritten[source] for source in node.inputs))
        return self.with_outputs(rewritten[node] for node in self.outputs)
