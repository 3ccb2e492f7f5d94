"""Graph to Relax."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

from tvm import relax

from relayq.graph import Graph, Node
from relayq.graph.sizes import is_open
from relayq.hosts import encoding, lowering
from relayq.hosts.relax import expressions, opaque
from relayq.hosts.relax.symbols import SizeWriter
from relayq.hosts.stock_ops import for_stock_ops, stock_call


class _RelaxMaker:
    def __init__(self, builder: Any, sizes: SizeWriter) -> None:
        self.builder, self.sizes = builder, sizes

    def write(self, node: Node, operands: Sequence[Any]) -> Any:
        if node.is_const:
            return expressions.constant(node)
        if node.op == "opaque":
            return opaque.write(self.builder, node.attrs["call"], operands)
        if node.op == "item":
            return self.builder.emit(relax.TupleGetItem(operands[0], node.attrs["index"]))
        value = self.builder.emit(expressions.own_call(node.op, operands, **encoding.call_attributes(node)))
        return self.builder.match_cast(value, self.sizes.type(node.tensor)) if node.op == "counted" else value

    def end_region(
        self, results: Sequence[Any], number: int, last: bool, sizing: lowering.Sizing
    ) -> Sequence[Any]:
        attributes = {"version": str(encoding.FORMAT_VERSION), "region": str(number), **sizing.attributes()}
        marker = self.builder.emit(
            expressions.own_call(
                "plan", [*results, *sizing.expressions], **attributes, **({"last": ""} if last else {})
            )
        )
        picked = [self.builder.emit(relax.TupleGetItem(marker, index)) for index in range(len(results))]
        return [
            self.builder.match_cast(each, self.sizes.type(tensor)) if is_open(tensor.shape) else each
            for each, tensor in zip(picked, sizing.result_types, strict=True)
        ]


class StockMaker(_RelaxMaker):
    """For a graph that is `for_stock_ops`."""

    def write(self, node: Node, operands: Sequence[Any]) -> Any:
        is_primitive = node.op in encoding.PRIMITIVES
        return (
            self.builder.emit(stock_call(node, operands)) if is_primitive else super().write(node, operands)
        )

    def end_region(
        self, results: Sequence[Any], number: int, last: bool, sizing: lowering.Sizing
    ) -> Sequence[Any]:
        return results


def lower(graph: Graph, stock: bool = False) -> Any:
    graph, maker = (for_stock_ops(graph), StockMaker) if stock else (graph, _RelaxMaker)
    builder = opaque.builder_with_functions(lowering.source_modules(graph))
    _write_function(builder, "main", graph, lambda outputs: lowering.nest(graph, outputs, relax.Tuple), maker)
    return encoding.write_graph_attributes(builder.get(), graph)


def inline(graph: Graph, operands: Sequence[Any]) -> list[Any]:
    """The calls stay nested, and are bound by whichever builder they are given to."""
    return lowering.write_regions(
        graph, operands, _RelaxMaker(SimpleNamespace(emit=lambda call: call), SizeWriter())
    )


def lower_stages(whole: Graph, stages: Mapping[str, Graph]) -> Any:
    """As in Relay, the first two stages return tuples, and the last returns what main does."""
    builder = opaque.builder_with_functions(lowering.source_modules(whole))
    results = [*[relax.Tuple] * (len(stages) - 1), lambda outputs: lowering.nest(whole, outputs, relax.Tuple)]
    functions = list(map(_write_function, [builder] * len(stages), stages, stages.values(), results))
    values = _variables(whole, _size_writer(whole))
    with expressions.function_scope(builder, "main", values):
        for function, stage in zip(functions, stages.values(), strict=True):
            result = builder.emit(relax.Call(function, values))
            values = [relax.TupleGetItem(result, index) for index in range(len(stage.outputs))]
        builder.emit_func_output(result)
    return encoding.write_graph_attributes(builder.get(), whole)


def _write_function(
    builder: Any,
    name: str,
    graph: Graph,
    result: Callable[[list[Any]], Any],
    maker: type[_RelaxMaker] = _RelaxMaker,
) -> Any:
    """Stock passes fuse only inside a dataflow block, which cannot hold control flow."""
    expressions_held = [node.attrs["call"].expression for node in graph.nodes if node.op == "opaque"]
    is_dataflow = not any(isinstance(each, relax.If | relax.Function) for each in expressions_held)
    sizes = _size_writer(graph)
    variables = _variables(graph, sizes)
    with expressions.function_scope(builder, name, variables):
        with builder.dataflow() if is_dataflow else contextlib.nullcontext():
            body = result(lowering.write_regions(graph, variables, maker(builder, sizes)))
            body = builder.emit_output(body) if is_dataflow else body
        return builder.emit_func_output(body)


def _size_writer(graph: Graph) -> SizeWriter:
    """Opaque nodes refer to the variables of the module that they came from."""
    origin = graph.attrs.get(encoding.ORIGIN)
    return SizeWriter(origin.size_variables if origin else {})


def _variables(graph: Graph, sizes: SizeWriter) -> list[Any]:
    return [
        relax.Var(node.name, sizes.type(node.type) if node.type else node.attrs["variable"].ty)
        for node in graph.inputs
    ]
