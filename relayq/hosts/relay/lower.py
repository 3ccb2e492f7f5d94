"""Graph to Relay."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tvm
from tvm import relay

from relayq.graph import Graph, Node
from relayq.hosts import encoding, lowering
from relayq.hosts.relay import expressions, opaque
from relayq.hosts.stock_ops import for_stock_ops, stock_call
from relayq.system import release


class _RelayMaker:
    def write(self, node: Node, operands: Sequence[Any]) -> Any:
        if node.is_const:
            return constant(node)
        if node.op == "opaque":
            return opaque.write(node.attrs["call"], operands)
        if node.op == "item":
            return relay.TupleGetItem(operands[0], node.attrs["index"])
        if node.op == "counted":  # A shape function cannot read the values in a tuple.
            return expressions.call(node.op, operands, **encoding.call_attributes(node))
        return expressions.own_call(node.op, operands, **encoding.call_attributes(node))

    def end_region(
        self, results: Sequence[Any], number: int, last: bool, sizing: lowering.Sizing
    ) -> Sequence[Any]:
        """Legalization can only turn a call into a call, so each result is picked by a call of its own."""
        marker = expressions.own_call(
            "plan",
            [*results, *sizing.expressions],
            version=str(encoding.FORMAT_VERSION),
            region=str(number),
            **sizing.attributes(),
        )
        return [expressions.call("result", [marker], index=str(index)) for index in range(len(results))]


class StockMaker(_RelayMaker):
    """For a graph that is `for_stock_ops`."""

    def write(self, node: Node, operands: Sequence[Any]) -> Any:
        is_primitive = node.op in encoding.PRIMITIVES
        return stock_call(node, operands) if is_primitive else super().write(node, operands)

    def end_region(
        self, results: Sequence[Any], number: int, last: bool, sizing: lowering.Sizing
    ) -> Sequence[Any]:
        return results


def constant(node: Node) -> Any:
    data = tvm.nd.array(np.asarray(node.value, order="C"))
    release(node.value)
    return relay.Constant(data)


def lower(graph: Graph, stock: bool = False) -> Any:
    graph, maker = (for_stock_ops(graph), StockMaker()) if stock else (graph, _RelayMaker())
    variables = _variables(graph)
    outputs = lowering.write_regions(graph, variables, maker)
    return _module(graph, {"main": relay.Function(variables, lowering.nest(graph, outputs, relay.Tuple))})


def inline(graph: Graph, operands: Sequence[Any]) -> list[Any]:
    return lowering.write_regions(graph, operands, _RelayMaker())


def lower_stages(whole: Graph, stages: Mapping[str, Graph]) -> Any:
    """As in stock TVM, the first two stages return tuples, and the last returns what main does.

    `main` repeats their bodies: the graph executor has no calls, and the VM fails on inline functions.
    """

    def result(outputs: list[Any], name: str) -> Any:
        return (
            lowering.nest(whole, outputs, relay.Tuple) if name == list(stages)[-1] else relay.Tuple(outputs)
        )

    functions = {}
    inputs = values = _variables(whole)
    for name, stage in stages.items():
        variables = _variables(stage)
        functions[name] = relay.Function(variables, result(inline(stage, variables), name))
        values = inline(stage, values)
    return _module(whole, {**functions, "main": relay.Function(inputs, result(values, name))})


def _variables(graph: Graph) -> list[Any]:
    return [
        relay.var(node.name, shape=expressions.relay_shape(node.shape), dtype=node.dtype)
        if node.type
        else node.attrs["variable"]
        for node in graph.inputs
    ]


def _module(graph: Graph, functions: Mapping[str, Any]) -> Any:
    mod = opaque.module_of(functions, lowering.source_modules(graph))
    return relay.transform.InferType()(encoding.write_graph_attributes(mod, graph))
