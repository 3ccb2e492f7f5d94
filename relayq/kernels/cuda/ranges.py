"""Ranges that are measured at run time take no launches of their own.

The kernel that writes a tensor also keeps its extremes, in one table for the whole graph. The few steps from
an extreme to a scale or a zero point join each kernel that reads those.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from relayq.graph.layer import Layer, Operand, Step
from relayq.graph.node import Graph, Node, TensorType
from relayq.graph.view import View
from relayq.kernels.builder import Builder, Memory, constant, index
from relayq.kernels.cuda.direct import Map, thread_tiles
from relayq.kernels.cuda.machine import Gpu
from relayq.kernels.cuda.refusals import has_epilogue
from relayq.kernels.cuda.tensor import Index, LayerTensors
from relayq.kernels.kernel import Generator, Kernel, Knobs, Tiles
from relayq.kernels.tir import Expr

# The table has a row for each, which starts at this value.
_KINDS = {"max": -math.inf, "min": math.inf}


class _Extreme(NamedTuple):
    """Of what `view` sees in `tensor`. The values that share one have one address in `places`."""

    kind: str
    tensor: Node
    view: View
    places: View
    size: int


class _Scalar(NamedTuple):
    tensor: Node
    offset: int


@dataclass(frozen=True)
class _Applied:
    op: str
    args: "tuple[_Formula, ...]"
    dtype: str


_Formula = _Extreme | _Scalar | _Applied
"""Gives each element of a tensor from the extremes with that element's number."""


class _Clear(Generator):
    def decline(self, layer: Layer, machine: Gpu) -> str:
        return "it only clears the table of extremes"

    def tiles(
        self, k: Builder, layer: Layer, machine: Gpu, knobs: Knobs, inputs: Sequence[Memory], output: Memory
    ) -> Iterator[Tiles]:
        def tile(place: Expr) -> None:
            for row, start in enumerate(_KINDS.values()):
                k.store(output, index(layer.output.at([row, place])), constant(start))

        yield thread_tiles(tile, layer.shape[1], 0)


class _Measure(Map):
    """For a tensor that no epilogue writes. Its result only puts it ahead of the table's readers."""

    def finish(self, tensors: LayerTensors, at: Index, lanes: int) -> None:
        tensors.note_extremes(at, tensors.of(tensors.layer.operands[0]).load(at, lanes))


_CLEAR, _MEASURE = _Clear("cuda.clear_extremes"), _Measure("cuda.measure", None)


def measure_in_epilogues(graph: Graph, gpu: Gpu) -> Graph:
    """Expects a planned graph."""
    formulas: dict[Node, _Formula] = {}
    for node in graph.nodes:
        if _layer(node) and (formula := _formula(node, formulas, graph)):
            formulas[node] = formula
    read = (
        node.inputs[x.source]
        for node in graph.nodes
        if (layer := _layer(node)) and node not in formulas
        for x in layer.operands
    )
    extremes = list(dict.fromkeys(each for x in read if x in formulas for each in _extremes_in(formulas[x])))
    return graph.rewrite(_Rewriter(graph, gpu, formulas, extremes)) if extremes else graph


def _layer(node: Node) -> Layer | None:
    return node.attrs["kernel"].layer if has_epilogue(node) else None


def _formula(node: Node, known: dict[Node, _Formula], graph: Graph) -> _Formula | None:
    layer = node.attrs["kernel"].layer
    if node.dtype != "float32" or layer.output.block or layer.output.offset:
        return None
    values: list[_Formula | None] = []
    for step in layer.program:
        value: _Formula | None = None
        if step.op == "load":
            source, view = node.inputs[layer.operands[step.args[0]].source], layer.operands[step.args[0]].view
            if source.is_const and not any(view.strides):
                value = _Scalar(source, view.offset)
            elif view == replace(layer.output, shape=layer.shape):
                value = known.get(source)
        elif step.op == "core" and _reduces_whole_axes(layer):
            value = _extreme(layer.core.kind, node, layer.arguments[0], graph)
        elif step.op.startswith("row_"):
            argument = layer.program[step.args[0]]
            if argument.op == "load" and layer.output.shape[-1] == 1:
                value = _extreme(step.op.removeprefix("row_"), node, layer.operands[argument.args[0]], graph)
        elif step.op != "core":
            args = tuple(x for i in step.args if (x := values[i]))
            value = _Applied(step.op, args, step.dtype) if len(args) == len(step.args) else None
        values.append(value)
    return values[-1]


def _reduces_whole_axes(layer: Layer) -> bool:
    if not layer.core or layer.core.op != "pool" or layer.core.window.padded:
        return False
    axes = zip(layer.core.window.size, layer.arguments[0].view.shape[1:-1], layer.shape[1:-1], strict=True)
    return all((size, after) in ((before, 1), (1, before)) for size, before, after in axes)


def _extreme(kind: str, reader: Node, operand: Operand, graph: Graph) -> _Extreme | None:
    """Only of a tensor that is also rounded, and so refused if it has a NaN, which atomics would lose."""
    tensor, view = reader.inputs[operand.source], operand.view
    while (layer := _layer(tensor)) and _reduces_whole_axes(layer) and len(layer.program) == 1:
        if not (layer.core and layer.core.kind == kind and view == layer.output):
            break
        tensor, view = tensor.inputs[layer.arguments[0].source], layer.arguments[0].view
    readers = filter(None, map(_layer, graph.users[tensor]))
    if kind not in _KINDS or tensor.dtype != "float32" or all(x.program[-1].op != "narrow" for x in readers):
        return None
    return _Extreme(
        kind, tensor, view, View(view.shape, reader.attrs["kernel"].layer.output.strides), reader.size
    )


def _extremes_in(formula: _Formula) -> list[_Extreme]:
    if isinstance(formula, _Applied):
        return [each for argument in formula.args for each in _extremes_in(argument)]
    return [formula] if isinstance(formula, _Extreme) else []


def _as_written(extreme: _Extreme) -> View | None:
    """Its places on the axes of the layer that writes its tensor, if that layer can keep it."""
    layer, view = _layer(extreme.tensor), extreme.view
    if not layer or layer.output.shape != layer.shape or math.prod(view.shape) != math.prod(layer.shape):
        return None
    is_same = view == layer.output or (not view.block and view.reshape(layer.shape) == layer.output)
    return extreme.places.reshape(layer.shape) if is_same else None


class _Rewriter:
    """A rule for `Graph.rewrite`. The graph cannot show that the table changes, so inputs give the order."""

    def __init__(
        self, graph: Graph, gpu: Gpu, formulas: dict[Node, _Formula], extremes: list[_Extreme]
    ) -> None:
        self.gpu, self.formulas = gpu, formulas
        starts, width = {}, 0
        for extreme in extremes:
            starts[extreme], width = width, width + extreme.size
        self.starts = {x: list(_KINDS).index(x.kind) * width + start for x, start in starts.items()}
        any_input = next(x for x in graph.nodes if x.type and x.op != "const")
        layer = Layer.without_program([any_input.tensor], TensorType((len(_KINDS), width), "float32"))
        self.table = Node("kernel", (any_input,), layer.result, {"kernel": Kernel(_CLEAR.name, layer, gpu)})
        self.keepers: dict[_Extreme, Node] = {}
        self.followers: dict[Node, set[Node]] = {}
        """For each kernel that keeps extremes, itself and the readers of those."""

    def __call__(self, old: Node, node: Node) -> Node:
        awaited: list[Node] = []
        if _layer(old) and old not in self.formulas:
            node, awaited = self._with_formulas(old, node)
        own = [x for x in self.starts if x.tensor is old]
        if written := {x: places for x in own if (places := _as_written(x))}:
            node = self._keeping(node, written)
        for view in dict.fromkeys(x.view for x in own if x not in written):
            self._keeping(self._measuring(node, view), {x: x.places for x in own if x.view == view})
        for keeper in awaited:
            self.followers[keeper].add(node)
        return node

    def _measuring(self, tensor: Node, view: View) -> Node:
        result, program = TensorType((1,), "float32"), (Step("load", (0,)),)
        layer = Layer((tensor.tensor,), result, view.shape, view, program, (Operand(0, view),))
        return Node("kernel", (tensor,), result, {"kernel": Kernel(_MEASURE.name, layer, self.gpu)})

    def _keeping(self, node: Node, places: dict[_Extreme, View]) -> Node:
        inputs = list(dict.fromkeys([*node.inputs, self.table]))
        table = inputs.index(self.table)
        extremes = tuple(
            (x.kind, Operand(table, replace(view, offset=self.starts[x]))) for x, view in places.items()
        )
        node = _with_layer(node, replace(node.attrs["kernel"].layer, extremes=extremes), inputs)
        self.keepers |= dict.fromkeys(places, node)
        self.followers[node] = {node}
        return node

    def _with_formulas(self, old: Node, node: Node) -> tuple[Node, list[Node]]:
        """Also returns the kernels whose extremes it now reads."""
        layer: Layer = node.attrs["kernel"].layer
        sources = {x: old.inputs[x.source] for x in layer.operands if not x.view.block}
        inlined = {x: self.formulas[source] for x, source in sources.items() if source in self.formulas}
        if not inlined:
            return node, []
        inputs: dict[Node, int] = {}
        operands: dict[Operand, int] = {}
        program: dict[Step, int] = {}

        def operand(source: Node, view: View) -> Operand:
            return Operand(inputs.setdefault(source, len(inputs)), view)

        def add(step: Step) -> int:
            return program.setdefault(step, len(program))

        def load(source: Node, view: View) -> int:
            number = operands.setdefault(operand(source, view), len(operands))
            return add(Step("load", (number,), source.dtype))

        def write(formula: _Formula, view: View) -> int:
            if isinstance(formula, _Scalar):
                return load(formula.tensor, View((), (), formula.offset).broadcast(view.shape))
            if isinstance(formula, _Extreme):
                return load(self.table, replace(view, offset=view.offset + self.starts[formula]))
            return add(Step(formula.op, tuple(write(x, view) for x in formula.args), formula.dtype))

        arguments = tuple(operand(node.inputs[x.source], x.view) for x in layer.arguments)
        numbers: list[int] = []
        for step in layer.program:
            if step.op != "load":
                numbers.append(add(replace(step, args=tuple(numbers[i] for i in step.args))))
            elif (read := layer.operands[step.args[0]]) in inlined:
                numbers.append(write(inlined[read], read.view))
            else:
                numbers.append(load(node.inputs[read.source], read.view))
        awaited = list(
            dict.fromkeys(self.keepers[x] for each in inlined.values() for x in _extremes_in(each))
        )
        unmet = [keeper for keeper in awaited if self.followers[keeper].isdisjoint(inputs)]
        core = layer.core and replace(layer.core, arguments=arguments)
        layer = replace(layer, core=core, operands=tuple(operands), program=tuple(program))
        return _with_layer(node, layer, [*inputs, *unmet]), awaited


def _with_layer(node: Node, layer: Layer, inputs: list[Node]) -> Node:
    kernel = replace(node.attrs["kernel"], layer=replace(layer, inputs=tuple(x.tensor for x in inputs)))
    return replace(node, inputs=tuple(inputs)).with_attrs(kernel=kernel)
