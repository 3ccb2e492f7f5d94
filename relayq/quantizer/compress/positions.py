"""Position embeddings. Their indices are constant, so they arrive as a float constant added to a lookup."""

import numpy as np

from relayq.graph import build as b
from relayq.graph.node import Graph, Node
from relayq.numerics import Range, Scheme, relative_error

# Smaller ones are not worth their rounding.
LARGE = 1 << 14
MAX_ERROR = 0.015


def compress_positions(graph: Graph) -> Graph:
    """Store those that follow a compressed lookup in int8. Its kernel decodes them as it adds them."""
    embedded: set[Node] = set()

    def rule(old: Node, node: Node) -> Node:
        follows = old.op in ("add", "mul", "reshape") and embedded.intersection(old.inputs)
        if follows or old.op == "packed_gather":
            embedded.add(old)
        if follows and old.op == "add" and node.inputs[1].is_const and node.inputs[1].size >= LARGE:
            return b.add(node.inputs[0], _in_int8(node.inputs[1]))
        return node

    return graph.rewrite(rule)


def _in_int8(constant: Node) -> Node:
    """With a scale for each position or for each channel, whichever is closer, if that is close."""
    values = constant.value
    if constant.rank < 2 or not np.isfinite(values).all():
        return constant
    sizes = (np.abs(values).max(axis, keepdims=True) for axis in (-1, tuple(range(constant.rank - 1))))
    grids = [Scheme().grid(Range(-size, size)) for size in sizes if 8 * size.size <= values.size]
    errors = [relative_error(values, grid.snap(values)) for grid in grids]
    if min(errors, default=1) > MAX_ERROR:
        return constant
    grid = grids[int(np.argmin(errors))]
    return b.dequantize(b.const(grid.quantize(values), "int8"), grid.scale)
