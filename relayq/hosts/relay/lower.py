"""Graph to Relay."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tvm
from tvm import relay

from relayq.graph import Graph, Node
from relayq.hosts import encoding, lowering
from relayq.hosts.relay import expressions, opaque
from relayq.system import release


class _RelayMaker:
    def write(self, node: Node, operands: Sequence[Any]) -> Any:
        if node.is_const:
            return constant(node)
        if node.op == "opaque":
            return opaque.write(node.attrs["call"], operands)
        if node.op == "item":
            return relay.TupleGetItem(operands[0], node.attrs["index"])
        return expressions.own_call(node.op, operands, **encoding.call_attributes(node))

    def end_region(self, results: Sequence[Any], number: int, last: bool) -> Sequence[Any]:
        """Legalization can only turn a call into a call, so each result is picked by a call of its own."""
        marker = expressions.own_call(
            "plan", results, version=str(encoding.FORMAT_VERSION), region=str(number)
        )
        return [expressions.call("result", [marker], index=str(index)) for index in range(len(results))]


def constant(node: Node) -> Any:
    data = tvm.nd.array(np.asarray(node.value, order="C"))
    release(node.value)
    return relay.Constant(data)


def lower(graph: Graph) -> Any:
    variables = _variables(graph)
    outputs = lowering.write_regions(graph, variables, _RelayMaker())
    return _module(graph, {"main": relay.Function(variables, lowering.nest(graph, outputs, relay.Tuple))})


def inline(graph: Graph, operands: Sequence[Any]) -> list[Any]:
    return lowering.write_regions(graph, operands, _RelayMaker())


def lower_stages(whole: Graph, stages: Mapping[str, Graph]) -> Any:
    """As in stock TVM, the first two stages return tuples, and the last returns what main does."""
    mod = _module(whole, {})
    inputs = values = _variables(whole)
    for number, (name, stage) in enumerate(stages.items(), 1):
        variables = _variables(stage)
        outputs = lowering.write_regions(stage, variables, _RelayMaker())
        last = number == len(stages)
        body = lowering.nest(whole, outputs, relay.Tuple) if last else relay.Tuple(outputs)
        mod[name] = relay.Function(variables, body).with_attr("Inline", 1)  # The graph executor has no calls.
        mod = relay.transform.InferType()(mod)
        result = mod.get_global_var(name)(*values)
        values = [relay.TupleGetItem(result, index) for index in range(len(outputs))]
    mod["main"] = relay.Function(inputs, result)
    return relay.transform.InferType()(mod)


def _variables(graph: Graph) -> list[Any]:
    return [
        relay.var(node.name, shape=node.shape, dtype=node.dtype) if node.type else node.attrs["variable"]
        for node in graph.inputs
    ]


def _module(graph: Graph, functions: Mapping[str, Any]) -> Any:
    mod = opaque.module_of(functions, lowering.source_modules(graph))
    return relay.transform.InferType()(encoding.write_graph_attributes(mod, graph))
