"""Compute in float32 whatever a model keeps in float16, so that both quantize to the same graph."""

from dataclasses import replace

from relayq.graph import build as b
from relayq.graph.node import Graph, Node, TensorType
from relayq.graph.ops import Kind, kind
from relayq.graph.verify import Form, gives


@gives(Form.LIFTED)
def widen_float16(graph: Graph) -> Graph:
    """Casts remain only at the graph's inputs and outputs, and around what the host runs."""
    wide: dict[Node, Node] = {}

    def rule(old: Node, node: Node) -> Node:
        if node.op == "cast" and node.inputs[0] in wide:
            node = b.cast(wide[node.inputs[0]], node.dtype)
        if node.type is None or node.dtype != "float16":
            return node
        if node.op == "cast":
            wide[node] = b.cast(node.inputs[0], "float32")
        elif kind(node) in (Kind.VIEW, Kind.CORE):
            inputs = tuple(wide.get(source, source) for source in node.inputs)
            result = replace(node, inputs=inputs, type=TensorType(node.shape, "float32"))
            node = b.cast(result, "float16")
            wide[node] = result
        else:
            wide[node] = b.cast(node, "float32")
        return node

    return graph.rewrite(rule)
