"""Whether a graph treats each sample of a batch by itself."""

from __future__ import annotations

from relayq.graph.node import Graph, Node
from relayq.graph.ops import Kind, kind


def keeps_samples_apart(graph: Graph, samples: int) -> bool:
    """Whether each tensor holds the samples one after another on its first axis, and no op crosses it."""
    varying = set(graph.inputs)
    for node in graph.nodes:
        if varying.intersection(node.inputs):
            varying.add(node)
            in_whole_samples = node.type is not None and node.rank > 0 and node.shape[0] % samples == 0
            if not (in_whole_samples and _is_per_sample(node, varying)):
                return False
    return all(node in varying for node in graph.outputs)


def _is_per_sample(node: Node, varying: set[Node]) -> bool:
    def in_step(x: Node) -> bool:
        """Whether `x` has a row for each of the node's, or else one constant row for all."""
        if x in varying:
            return x.rank == node.rank and x.shape[0] == node.shape[0]
        return x.rank < node.rank or x.shape[0] == 1

    if kind(node) is Kind.ELEMENTWISE:
        return all(map(in_step, node.inputs))
    x, attrs = node.inputs[0], node.attrs
    match node.op:
        case "reshape" | "mark":
            return True
        case "pool" | "broadcast":
            return in_step(x)
        case "conv":
            weights = node.inputs[1]
            shared = weights.rank == x.rank  # else there is a set a sample
            return x in varying and (weights in varying) != shared
        case "transpose":
            return attrs["axes"][0] == 0
        case "reduce":
            return 0 not in attrs["axes"]
        case "slice":
            return in_step(x) and attrs["steps"][0] == 1
        case "pad":
            return in_step(x) and node.inputs[1] not in varying
        case "concat":
            return attrs["axis"] > 0 and varying.issuperset(node.inputs)
        case "gather":
            return (x in varying) != (node.inputs[1] in varying) and (x in varying) == (attrs["axis"] > 0)
    return False
