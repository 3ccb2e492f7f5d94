"""A layer: one core op and the elementwise ops after it, which together become one kernel."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from relayq.graph import build as b
from relayq.graph.attention import Attention
from relayq.graph.codec import storable
from relayq.graph.node import Graph, Node, Shape, TensorType, Window
from relayq.graph.packed import Packing
from relayq.graph.view import View

NO_WINDOW = Window.of(())

_CORE_ATTRS = {
    "conv": ("window", "groups"),
    "pool": ("window", "kind"),
    "scatter": ("kind",),
    "arange": ("start",),
    "attention": ("attention",),
    **dict.fromkeys(("concat", "gather"), ("axis",)),
    **dict.fromkeys(("packed_matmul", "packed_gather"), ("packing",)),
}


@storable
@dataclass(frozen=True)
class Operand:
    """A tensor that a layer reads: a view of its input number `source`."""

    source: int
    view: View


@storable
@dataclass(frozen=True)
class Core:
    """A core op, such as a conv or a gather, with the attributes and the arguments of that primitive.

    The fill of a conv or pool is broadcast to `[samples, 1..., channels]`.
    """

    op: str
    arguments: tuple[Operand, ...]
    window: Window = NO_WINDOW
    groups: int = 1
    kind: str = ""
    axis: int = 0
    packing: Packing | None = None
    start: int = 0
    attention: Attention | None = None


@storable
@dataclass(frozen=True)
class Step:
    """One value of a layer's program; `args` are the numbers of earlier steps.

    Besides the elementwise ops there are "core", "load" (its one arg is the number of an operand), and,
    in a layer without a core, "row_sum", "row_max" and "row_min" over the last axis.
    """

    op: str
    args: tuple[int, ...] = ()
    dtype: str = "float32"


@storable
@dataclass(frozen=True)
class Border:
    """Padding that a layer writes around its result, so that its readers need no bounds checks."""

    padding: tuple[tuple[int, int], ...]
    fill: Operand

    stored_as = "Frame"


@storable
@dataclass(frozen=True)
class Layer:
    """For each index of `shape`, run `program` and store its last step at `output` of the result.

    The views of `operands` have that shape. So has `output`, except that its last extent is 1 if the last
    step is the same along each row. A layer holds no data and no names: equal layers share a kernel.

    On a GPU it may also keep `extremes`: the "max" or "min" of its results, in an input that it updates.
    """

    inputs: tuple[TensorType, ...]
    result: TensorType
    shape: Shape
    output: View
    program: tuple[Step, ...]
    operands: tuple[Operand, ...] = ()
    core: Core | None = None
    border: Border | None = field(default=None, metadata={"stored_as": "frame"})
    extremes: tuple[tuple[str, Operand], ...] = ()

    @staticmethod
    def without_program(inputs: Sequence[TensorType], result: TensorType) -> Layer:
        """One with no program, which only describes the tensors of a kernel that computes in another way."""
        return Layer(tuple(inputs), result, result.shape, View.dense(result.shape), ())

    @property
    def arguments(self) -> tuple[Operand, ...]:
        return self.core.arguments if self.core else ()

    @property
    def reduces_rows(self) -> bool:
        return any(step.op.startswith("row_") for step in self.program)

    @property
    def indices(self) -> Operand | None:
        """The argument by which the core picks places, if it does."""
        position = {"gather": 1, "scatter": 1, "packed_gather": 0}.get(self.core.op if self.core else "")
        return None if position is None else self.arguments[position]

    @property
    def indexed_extent(self) -> int:
        """How many places `indices` picks among, or 0."""
        if self.core is None or self.indices is None:
            return 0
        return (
            self.core.packing.filters if self.core.packing else self.arguments[0].view.shape[self.core.axis]
        )

    def dtype(self, operand: Operand) -> str:
        return self.inputs[operand.source].dtype

    @property
    def reads(self) -> tuple[Operand, ...]:
        return (*self.arguments, *self.operands, *([self.border.fill] if self.border else []))

    def with_reads(self, change: Callable[[Operand], Operand]) -> Layer:
        return replace(
            self,
            operands=tuple(map(change, self.operands)),
            core=self.core and replace(self.core, arguments=tuple(map(change, self.arguments))),
            border=self.border and replace(self.border, fill=change(self.border.fill)),
        )

    def with_views(self, change: Callable[[View], View | None]) -> Layer | None:
        """The layer on other axes, or None if a view cannot follow. The core's arguments stay as they are."""
        whole, output = change(View.dense(self.shape)), change(self.output)
        operands = tuple(Operand(old.source, view) for old in self.operands if (view := change(old.view)))
        extremes = tuple(
            (kind, Operand(x.source, view)) for kind, x in self.extremes if (view := change(x.view))
        )
        if not whole or not output or len(operands + extremes) < len(self.operands + self.extremes):
            return None
        return replace(self, shape=whole.shape, output=output, operands=operands, extremes=extremes)

    def node(self, inputs: Sequence[Node], **attrs: Any) -> Node:
        """This layer on `inputs`, which may be of new types. Those that no operand reads are dropped."""
        number = {node: i for i, node in enumerate(dict.fromkeys(inputs[each.source] for each in self.reads))}
        layer = self.with_reads(lambda operand: Operand(number[inputs[operand.source]], operand.view))
        layer = replace(layer, inputs=tuple(node.tensor for node in number))
        attrs = {name: value for name, value in attrs.items() if value is not None}
        return Node("layer", tuple(number), self.result, {**attrs, "layer": layer})

    def graph(self) -> Graph:
        """The same computation in primitives, for a layer that no planner has changed: its reference."""
        inputs = [b.placeholder(f"x{i}", each.shape, each.dtype) for i, each in enumerate(self.inputs)]

        def read(operand: Operand) -> Node:
            return operand.view.of(inputs[operand.source])

        values: list[Node] = []
        for step in self.program:
            result = TensorType(self.shape, step.dtype)
            if step.op == "load":
                values.append(read(self.operands[step.args[0]]))
            elif step.op == "core":
                assert self.core
                attrs = {name: getattr(self.core, name) for name in _CORE_ATTRS[self.core.op]}
                values.append(Node(self.core.op, tuple(map(read, self.arguments)), result, attrs))
            elif step.op.startswith("row_"):
                total = b.reduce(step.op.removeprefix("row_"), values[step.args[0]], [-1])
                values.append(b.broadcast(total, self.shape))
            else:
                values.append(Node(step.op, tuple(values[i] for i in step.args), result))
        stored = b.slice_axis(values[-1], -1, 0, self.output.shape[-1])
        return Graph(tuple(inputs), (b.reshape(stored, self.result.shape),))


def arguments_of(node: Node) -> list[Node]:
    """The arguments of the core of a layer's node, as tensors."""
    return [operand.view.of(node.inputs[operand.source]) for operand in node.attrs["layer"].arguments]


def with_arguments(node: Node, arguments: Sequence[Node | Operand], **core: Any) -> Node:
    """A layer's node with other arguments for its core, and perhaps other attributes of it."""
    layer, inputs, operands = node.attrs["layer"], list(node.inputs), []
    for argument in arguments:
        if isinstance(argument, Node):
            operands.append(Operand(len(inputs), View.dense(argument.shape)))
            inputs.append(argument)
        else:
            operands.append(argument)
    changed = replace(layer, core=replace(layer.core, arguments=tuple(operands), **core))
    return changed.node(inputs, **node.attrs)
