"""Have each kernel in an arm of a branch read the condition, and return at once if the arm is not taken.

The module then has no control flow of its own, so it suits the graph executor and a CUDA graph.
"""

from dataclasses import replace

from relayq.graph.branches import Arms, gates_of
from relayq.graph.node import Graph, Node


def arms_of(node: Node) -> Arms:
    core = node.attrs["kernel"].layer.core if node.op == "kernel" else None
    return tuple(node.inputs[x.source] for x in core.arguments) if core and core.kind == "branch" else None


def with_gates(planned: Graph) -> Graph:
    if not any(map(arms_of, planned.nodes)):
        return planned
    gates, gated = gates_of(planned, arms_of), dict[Node, Node]()
    # A branch lists its condition first, so that comes before all that it gates.
    for node in planned.nodes:
        inputs, kernel = tuple(gated[source] for source in node.inputs), node.attrs.get("kernel")
        own = [(condition, wanted) for condition, wanted in gates[node] if kernel and condition in gated]
        gated[node] = node.with_inputs((*inputs, *(gated[condition] for condition, _ in own)))
        if kernel and own:
            gated[node] = gated[node].with_attrs(kernel=replace(kernel, gates=tuple(x for _, x in own)))
    return planned.with_outputs(gated[node] for node in planned.outputs)


def ungated(node: Node) -> Node:
    """A kernel's node as the tuner runs it."""
    kernel = replace(node.attrs["kernel"], gates=())
    return replace(node, inputs=node.inputs[: len(kernel.inputs)]).with_attrs(kernel=kernel)
