"""Turn each group of primitives into one `layer` node, which a target runs as one kernel."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from relayq.graph import build as b
from relayq.graph.layer import Core, Layer, Operand, Step
from relayq.graph.node import Graph, Node, Window, post_order
from relayq.graph.ops import Kind, kind, value_of
from relayq.graph.verify import Form, gives
from relayq.graph.view import View
from relayq.passes.affine import shorten
from relayq.passes.groups import Group, Storage, find_groups
from relayq.passes.sensitivity import deciding, fragile

# Float constants up to this size share one input of their layer, each starting on a 64-byte line.
SMALL_CONSTANT = 1 << 13
ALIGNMENT = 16


@gives(Form.FUSED)
def fuse(graph: Graph) -> Graph:
    """Expects a simplified graph. Afterwards it holds only layers, leaves and barriers."""
    graph = graph.rewrite(lambda _, node: _prepare(node))
    groups, storage = find_groups(graph)
    exact, delicate = deciding(graph), fragile(graph)
    fused: dict[Node, Node] = {}
    for node in graph.nodes:
        if node in groups:
            shortened = partial(shorten, decides=node in exact, is_fragile=node in delicate)
            fused[node] = _LayerBuilder(groups[node], storage, fused).build(graph, shortened)
        elif node in storage.stored:
            fused[node] = node.with_inputs(fused[source] for source in node.inputs)
    return graph.with_outputs(fused[node] for node in graph.outputs)


def _prepare(node: Node) -> Node:
    """Leave only the cores that kernels know, and give float convs their weights as floats."""
    if node.op == "pad":
        return _pad_by_pooling(node)
    if node.op == "conv":
        x, weights, fill = node.inputs
        if weights.op == "dequantize" and all(source.is_const for source in weights.inputs):
            return node.with_inputs([x, b.const(value_of(weights)), fill])
    return node


def _pad_by_pooling(node: Node) -> Node:
    """Spatial padding is a pool with a window of one; the first and last axes are padded by concat."""
    (x, fill), padding = node.inputs, node.attrs["padding"]
    fill = b.with_rank(fill, x.rank)
    spatial = Window.of([1] * (x.rank - 2), padding=padding[1:-1])
    by_pooling = spatial.padded and max(fill.shape[1:-1]) == 1
    if by_pooling:
        x = b.pool("max", x, spatial, fill)
    for axis in {0, x.rank - 1} if by_pooling else range(x.rank):
        head, tail = x.shape[:axis], x.shape[axis + 1 :]
        before, after = ([b.broadcast(fill, (*head, n, *tail))] if n else [] for n in padding[axis])
        x = b.concat([*before, x, *after], axis)
    return x


class _LayerBuilder:
    def __init__(self, group: Group, storage: Storage, fused: dict[Node, Node]) -> None:
        self.group, self.storage, self.fused = group, storage, fused
        self.inputs: dict[Node, int] = {}
        self.core = next((node for node in group.members if kind(node) is Kind.CORE), None)
        rows = any(node.op == "reduce" for node in group.members)
        self.shape = (group.shape if rows else group.root.shape) or (1,)

    def build(self, graph: Graph, shortened: Callable[[Graph], Graph]) -> Node:
        root = self.group.root
        if kind(root) is Kind.VIEW:
            return self.copy(root, graph)
        expression, leaves = self.expression()
        expression = shortened(expression)
        core = self.describe(self.core) if self.core else None
        table = _Table([node for node in expression.nodes if node.is_const])
        steps: dict[Node, int] = {}
        program: list[Step] = []
        operands: list[Operand] = []
        for node in expression.nodes:
            if self.core and leaves.get(node) is self.core:
                step = Step("core", (), node.dtype)
            elif not node.inputs:
                source, view = table.locate(node) if node.is_const else self.locate(leaves[node])
                step = Step("load", (len(operands),), node.dtype)
                operands.append(self.operand(source, view.broadcast(self.shape)))
            else:
                op = f"row_{node.attrs['kind']}" if node.op == "reduce" else node.op
                step = Step(op, tuple(steps[source] for source in node.inputs), node.dtype)
            steps[node] = len(program)
            program.append(step)
        output = View.dense(root.shape or (1,))
        layer = Layer((), root.tensor, self.shape, output, tuple(program), tuple(operands), core)
        return layer.node(list(self.inputs), info=self.core and self.core.info)

    def expression(self) -> tuple[Graph, dict[Node, Node]]:
        """The group's arithmetic, on placeholders for the core's result and the tensors that it reads."""
        inner = self.group.members - {self.core}
        copies: dict[Node, Node] = {}
        leaves: dict[Node, Node] = {}
        for node in post_order([self.group.root], stop=lambda node: node not in inner):
            if node in inner:
                copies[node] = node.with_inputs(copies[source] for source in node.inputs)
            elif node.is_const:
                copies[node] = node
            else:
                copies[node] = b.placeholder("", node.shape, node.dtype)
                leaves[copies[node]] = node
        return Graph(tuple(leaves), (copies[self.group.root],)), leaves

    def describe(self, node: Node) -> Core:
        located = [self.locate(source) for source in node.inputs]
        if node.op in ("conv", "pool"):
            x, (fill, view) = node.inputs[0], located[-1]
            located[-1] = fill, view.broadcast((x.shape[0], *[1] * (x.rank - 2), x.shape[-1]))
        attrs = {name: value for name, value in node.attrs.items() if name != "info"}
        return Core(node.op, tuple(self.operand(*each) for each in located), **attrs)

    def locate(self, node: Node) -> tuple[Node, View]:
        source, view = self.storage.place(node)
        return self.fused[source], view

    def operand(self, source: Node, view: View) -> Operand:
        return Operand(self.inputs.setdefault(source, len(self.inputs)), view)

    def copy(self, root: Node, graph: Graph) -> Node:
        """Store a view. If it is the only reader of a layer, that layer may write it directly."""
        chain = [root]
        while kind(chain[-1].inputs[0]) is Kind.VIEW and chain[-1].inputs[0] not in self.storage.stored:
            chain.append(chain[-1].inputs[0])
        producer = self.fused.get(chain[-1].inputs[0])
        if producer and producer.op == "layer" and all(graph.uses[step.inputs[0]] == 1 for step in chain):
            direct = _written_as(producer, chain[::-1])
            if direct:
                return direct
        source, view = self.locate(root.inputs[0])
        through = view.through(root)
        if through is None:
            source = copy_of(source, view)
            through = View.dense(view.shape).through(root)
        assert through
        return copy_of(source, through)


def _written_as(producer: Node, views: list[Node]) -> Node | None:
    layer: Layer = producer.attrs["layer"]
    result = views[-1].tensor
    if all(view.op == "reshape" for view in views):
        return replace(layer, result=result).node(producer.inputs, info=producer.info)
    if layer.core or layer.reduces_rows or layer.shape != producer.shape or not result.shape:
        return None
    operands = []
    for operand in layer.operands:
        view: View | None = operand.view
        for step in views:
            view = view and view.through(step)
        if view is None:
            return None
        operands.append(Operand(operand.source, view))
    moved = replace(layer, result=result, shape=result.shape, output=View.dense(result.shape))
    return replace(moved, operands=tuple(operands)).node(producer.inputs)


def copy_of(source: Node, view: View) -> Node:
    """A layer that stores what `view` sees of `source`."""
    result, shape = replace(source.tensor, shape=view.shape), view.shape or (1,)
    load, operand = Step("load", (0,), source.dtype), Operand(0, view.broadcast(shape))
    return Layer((), result, shape, View.dense(shape), (load,), (operand,)).node([source])


class _Table:
    """A layer's small constants in one array, so that its kernel takes few arguments and holds no data."""

    def __init__(self, constants: list[Node]) -> None:
        self.offsets: dict[Node, int] = {}
        parts, size = [np.zeros(0, "float32")], 0
        for node in constants:
            if node.dtype == "float32" and node.size <= SMALL_CONSTANT:
                self.offsets[node] = size
                parts.append(np.pad(node.value.ravel(), (0, -node.size % ALIGNMENT)))
                size += len(parts[-1])
        self.node = b.const(np.concatenate(parts))

    def locate(self, constant: Node) -> tuple[Node, View]:
        if constant in self.offsets:
            return self.node, View.dense(constant.shape, self.offsets[constant])
        return constant, View.dense(constant.shape)
