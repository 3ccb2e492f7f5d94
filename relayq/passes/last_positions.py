"""Compute a result for its last positions alone, from as far upstream as the tokens stay apart."""

from relayq.graph import build as b
from relayq.graph.node import Graph, Node
from relayq.graph.ops import Kind, kind


def last_positions(graph: Graph, result: Node, count: int) -> Node:
    """`result[:, -count:]`, for an output that is `[samples, tokens, channels]`."""
    tokens = result.shape[1]
    shortened: set[Node] = set()
    for node in reversed(graph.nodes):
        is_private = node is result or (node not in graph.outputs and shortened.issuperset(graph.users[node]))
        if is_private and node.type and node.shape[:-1] == result.shape[:-1] and _is_by_token(node):
            shortened.add(node)
    copies: dict[Node, Node] = {}

    def short(x: Node) -> Node:
        if x not in copies:
            has_tokens = x.shape[-2:-1] == (tokens,) and x.rank <= 3
            copies[x] = b.window_of(x, x.rank - 2, tokens - count, count) if has_tokens else x
        return copies[x]

    for node in filter(shortened.__contains__, graph.nodes):
        inputs = (
            map(short, node.inputs)
            if kind(node) is Kind.ELEMENTWISE
            else (short(node.inputs[0]), *node.inputs[1:])
        )
        shape = (node.shape[0], count, node.shape[2])
        copies[node] = Node(
            node.op, tuple(inputs), b.placeholder("", shape, node.dtype).type, node.attrs, node.name
        )
    return short(result)


def _is_by_token(node: Node) -> bool:
    if kind(node) is Kind.ELEMENTWISE:
        return True
    if not node.inputs or not node.inputs[0].type or node.inputs[0].shape[:-1] != node.shape[:-1]:
        return False
    if node.op == "conv":
        return node.attrs["window"].taps == 1 and not node.attrs["window"].padded
    return node.op in ("packed_matmul", "reduce")
