"""Attention masks of fixed size, which grow with the square of the context."""

import numpy as np

from relayq.graph import build as b
from relayq.graph.node import Graph, Node
from relayq.graph.ops import Kind, kind
from relayq.quantizer.compress.positions import LARGE


def compress_masks(graph: Graph) -> Graph:
    """Store as bytes each large constant that holds only zeros and one finite number. That is exact."""

    def rule(old: Node, node: Node) -> Node:
        if not (node.is_const and node.dtype == "float32" and node.size >= LARGE) or old in graph.outputs:
            return node
        if any(kind(user) is not Kind.ELEMENTWISE for user in graph.users[old]):
            return node
        is_set = node.value != 0
        value = node.value.flat[is_set.argmax()]
        if not (np.isfinite(value) and np.array_equal(node.value, is_set * value)):
            return node
        return b.dequantize(b.const(is_set, "uint8"), value)

    return graph.rewrite(rule)
