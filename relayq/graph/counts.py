"""Sizes that depend on the data, such as the number of boxes that a detector keeps.

A `counted` node turns a number that a kernel has computed into a symbol. Its result is an empty tensor with
that extent, so from there on the size is like any other that is open. Nothing reads that tensor. It stays in
the graph because the first output passes through `after`, which lists every count before any of its uses.
"""

from collections.abc import Sequence

from relayq.graph import build as b
from relayq.graph import sizes
from relayq.graph.node import Graph, Node, TensorType
from relayq.graph.sizes import LARGEST, Symbol
from relayq.graph.usual_sizes import LENGTH


def counted(count: Node, name: str, at_most: int = LARGEST) -> Node:
    """A count that is negative, or over the most that `at_most` can be, is an error when it runs."""
    count = b.reshape(b.cast(count, "int64"), (1,))
    high = max(min(sizes.bounds(at_most)[1], LARGEST), 1)
    symbol = Symbol(name, min(sizes.typical(at_most), LENGTH), 0, high, from_data=True)
    is_negative = b.integer("icompare", b.const(0, "int64"), count)
    extent = b.select(is_negative, b.const(LARGEST + 1, "int64"), count)
    shape = b.integer("imul", extent, b.const([1, 0], "int64"))
    return Node("counted", (shape,), TensorType((sizes.of_atom(symbol), 0), "int32"))


def with_counts(graph: Graph, counts: Sequence[Node]) -> Graph:
    """`counts` are in the order in which they were made."""
    if not counts:
        return graph
    first, *others = graph.outputs
    return graph.with_outputs([Node("after", (*counts, first), first.type), *others])


def without_counts(graph: Graph) -> tuple[Graph, list[Node]]:
    """The inverse of `with_counts`."""
    counts: list[Node] = []

    def unwrap(_: Node, node: Node) -> Node:
        if node.op != "after":
            return node
        counts.extend(node.inputs[:-1])
        return node.inputs[-1]

    return graph.rewrite(unwrap), counts
