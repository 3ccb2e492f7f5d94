"""Attention's second product reads softmax's exponentials, and divides by their sum afterwards.

Probabilities are mostly tiny, and fill few of 8 bits. The exponentials reach 1 in every row, so one grid
fits all rows; and dividing by the sum of the rounded values cancels part of their error.
"""

from relayq.graph import build as b
from relayq.graph.node import Graph, Node


def normalize_afterwards(product: Node) -> Node | None:
    """`(e / sum(e)) @ v` is `(e @ v) / sum(e)`."""
    x, window = product.inputs[0], product.attrs["window"]
    if x.op == "reshape" and x.inputs[0].shape[-1:] == x.shape[-1:]:
        x = x.inputs[0]
    by_rows = window.taps == 1 and product.shape[:-1] == product.inputs[0].shape[:-1] and not window.padded
    if not (by_rows and x.op == "mul" and x.inputs[1].op == "div"):
        return None
    exponentials, (numerator, total) = x.inputs[0], x.inputs[1].inputs
    if not (numerator.is_const and numerator.size == 1 and is_softmax_sum(total)):
        return None
    if total.inputs[0] is not exponentials:
        return None
    rows = product.with_inputs([b.reshape(exponentials, product.inputs[0].shape), *product.inputs[1:]])
    return b.mul(rows, b.div(b.reshape(numerator, ()), b.reduce("sum", rows.inputs[0], [-1])))


def is_exponentials(x: Node) -> bool:
    """Whether it is `exp(y - max(y))`, and so lies between 0 and 1."""
    while x.op in ("reshape", "mark"):
        x = x.inputs[0]
    if x.op != "exp" or x.inputs[0].op != "sub":
        return False
    y, largest = x.inputs[0].inputs
    return largest.op == "reduce" and largest.attrs["kind"] == "max" and largest.inputs[0] is y


def is_softmax_sum(node: Node) -> bool:
    by_rows = node.op == "reduce" and (node.attrs["kind"], node.attrs["axes"]) == ("sum", (node.rank - 1,))
    return by_rows and is_exponentials(node.inputs[0])


def are_scores(x: Node, graph: Graph) -> bool:
    """Whether a softmax is all that reads it."""
    users = graph.users[x]
    while len(users) == 1 and users[0].op in ("reshape", "mark"):
        users = graph.users[users[0]]
    return len(users) == 2 and any(is_exponentials(y) for user in users for y in graph.users[user])
