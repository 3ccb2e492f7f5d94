"""Which nodes a call needs. Both arms of a branch lie in the graph, so their layers are like any others."""

from collections.abc import Callable

from relayq.graph.node import Graph, Node
from relayq.graph.routines import is_routine

Gate = tuple[Node, bool]
"""A condition, and whether it must be positive."""
Arms = tuple[Node, ...] | None
"""A branch's condition and its two results. None for any other node."""


def _arms(node: Node) -> Arms:
    return node.inputs if is_routine(node, "branch") else None


def gates_of(graph: Graph, arms: Callable[[Node], Arms] = _arms) -> dict[Node, list[Gate]]:
    """For each node, what holds in every call that needs it. Outer conditions come first."""
    gates: dict[Node, list[Gate]] = {node: [] for node in graph.outputs}
    for node in reversed(graph.nodes):
        reads: list[tuple[Node, list[Gate]]] = [(source, []) for source in node.inputs]
        if chosen := arms(node):
            condition, positive, otherwise = chosen
            reads = [(condition, []), (positive, [(condition, True)]), (otherwise, [(condition, False)])]
        for source, own in reads:
            needed = gates[node] + own
            gates[source] = [gate for gate in gates.get(source, needed) if gate in needed]
    return gates
