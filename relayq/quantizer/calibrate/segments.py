"""Plan many variants of one network, each for the price of what is new in it.

A probe is cut wherever a tensor passes through NumPy, and the guard's trials differ in a few of the segments.
"""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

from relayq.graph import build as b
from relayq.graph.node import Graph, Node, post_order
from relayq.graph.ops import Kind, kind
from relayq.kernels.planner import backend_for, plan

_UNPLANNED = ("input", "opaque", "item")


class SegmentPlanner:
    """Called as `kernels.plan` is, always with the same target."""

    def __init__(self) -> None:
        # A segment is kept beside its plan, since its key holds the addresses of its constants.
        self._plans: dict[Hashable, tuple[Graph, Graph]] = {}

    def __call__(self, graph: Graph, target: Any) -> Graph:
        results, shared = _cuts(graph)
        machine = backend_for(target).machine_for(target)
        planned: dict[Node, Node] = {}
        for node in graph.nodes:
            if node.op in _UNPLANNED:
                planned[node] = node.with_inputs(planned[source] for source in node.inputs)
            elif node in results:
                sources, segment = _segment(node, shared)
                if (key := _key(segment)) not in self._plans:
                    self._plans[key] = segment, plan(segment, target, machine)
                planned[node] = _applied(self._plans[key][1], [planned[source] for source in sources])
        return graph.with_outputs(planned[node] for node in graph.outputs)


def _cuts(graph: Graph) -> tuple[set[Node], set[Node]]:
    """The result of each segment, and the tensors that a segment is given rather than computes again."""
    results = {*graph.outputs, *(x for node in graph.nodes if node.op in _UNPLANNED for x in node.inputs)}
    constants: set[Node] = set()
    for node in graph.nodes:
        if node.op not in _UNPLANNED and constants.issuperset(node.inputs):
            constants.add(node)
    segments: dict[Node, set[Node]] = {}
    for node in reversed(graph.nodes):
        readers = set().union(*(segments[user] for user in graph.users[node]))
        is_free = node in constants or kind(node) is Kind.VIEW
        if node.op in _UNPLANNED or (len(readers) > 1 and not is_free):
            results.add(node)
        segments[node] = {node} if node in results else readers
    return results, results - constants


def _segment(result: Node, shared: set[Node]) -> tuple[list[Node], Graph]:
    """The tensors that `result` is computed from, and that computation on placeholders for them."""

    def is_source(node: Node) -> bool:
        return node in shared and node is not result

    copies: dict[Node, Node] = {}
    for node in post_order([result], stop=is_source):
        if is_source(node):
            copies[node] = b.placeholder("", node.shape, node.dtype)
        else:
            copies[node] = node.with_inputs(copies[source] for source in node.inputs)
    sources = list(filter(is_source, copies))
    return sources, Graph(tuple(copies[source] for source in sources), (copies[result],))


def _key(segment: Graph) -> Hashable:
    number = {node: i for i, node in enumerate(segment.nodes)}

    def describe(node: Node) -> Hashable:
        if node.is_const:
            return node.type, node.value.ctypes.data, node.value.strides
        attrs = tuple(item for item in node.attrs.items() if item[0] != "info")
        return node.op, node.type, attrs, tuple(number[source] for source in node.inputs)

    return tuple(map(describe, segment.nodes))


def _applied(segment: Graph, operands: list[Node]) -> Node:
    given = dict(zip(segment.inputs, operands, strict=True))
    return segment.rewrite(lambda old, node: given.get(old, node)).outputs[0]
