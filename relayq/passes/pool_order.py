"""Swap an average pool and the 1x1 conv beside it, where the other order is less work. Both are linear."""

import math

from relayq.graph import build as b
from relayq.graph.node import Graph, Node, Window
from relayq.graph.sizes import is_open, typical
from relayq.passes.commute import is_zero
from relayq.passes.marks import FOR_RUNTIMES, is_quantized, mark_tensors
from relayq.passes.simplify import simplify, without


def reorder_pools(annotated: Graph) -> Graph:
    """The same graph if there is nothing to swap. A model that rounds its own tensors has no marks."""
    if annotated.attrs.get(FOR_RUNTIMES) or not any(node.op == "mark" for node in annotated.nodes):
        return annotated
    graph = without(annotated, "mark")

    def rule(old: Node, node: Node) -> Node:
        if _is_sum(old) and _has_fewer_pixels(old) and _follows_conv(old, graph):
            conv, _ = _without_bias(node.inputs[0])
            has_moved = conv.op != "conv"  # It has changed places with a pool before it.
            return node if has_moved else _pool_first(node)
        if _is_pointwise(old) and _follows_pool(old, graph):
            return _conv_first(node)
        return node

    swapped = graph.rewrite(rule)
    return annotated if swapped.outputs == graph.outputs else mark_tensors(simplify(swapped))


def _is_sum(node: Node) -> bool:
    return node.op == "pool" and node.attrs["kind"] == "sum" and is_zero(node.inputs[1])


def _is_pointwise(node: Node) -> bool:
    if not is_quantized(node):
        return False
    weights, plain = node.inputs[1], Window.of([1] * (node.rank - 2))
    return weights.is_const and weights.rank == node.rank and node.attrs["window"] == plain


def _has_fewer_pixels(pool: Node) -> bool:
    """A global pool is left alone: one pixel a sample would be too few to calibrate the conv on."""
    before, after = (typical(math.prod(x.shape[1:-1])) for x in (pool.inputs[0], pool))
    window = pool.attrs["window"]
    return 1 < after <= before / 2 and not window.padded and not is_open(window.size)


def _without_bias(node: Node) -> tuple[Node, Node | None]:
    is_bias = node.op == "add" and node.inputs[1].is_const and math.prod(node.inputs[1].shape[:-1]) == 1
    return (
        (node.inputs[0], node.inputs[1]) if is_bias and node.inputs[0].shape == node.shape else (node, None)
    )


def _without_factor(node: Node) -> tuple[Node, Node | None]:
    """The factor may vary by pixel, as it does where an average leaves out the padding."""
    is_factor = node.op == "mul" and node.inputs[1].is_const and node.inputs[1].shape[-1:] in ((), (1,))
    return (
        (node.inputs[0], node.inputs[1]) if is_factor and node.inputs[0].shape == node.shape else (node, None)
    )


def _follows_conv(pool: Node, graph: Graph) -> bool:
    conv, _ = _without_bias(pool.inputs[0])
    return _is_pointwise(conv) and graph.uses[conv] == graph.uses[pool.inputs[0]] == 1


def _follows_pool(conv: Node, graph: Graph) -> bool:
    """One that keeps all the pixels, and would have half the channels or fewer after the conv."""
    pool, _ = _without_factor(conv.inputs[0])
    is_private = graph.uses[pool] == graph.uses[conv.inputs[0]] == 1
    keeps_pixels = _is_sum(pool) and pool.shape == pool.inputs[0].shape
    return is_private and keeps_pixels and 2 * conv.shape[-1] <= pool.shape[-1]


def _on(conv: Node, data: Node) -> Node:
    return b.conv(data, conv.inputs[1], conv.attrs["window"], conv.attrs["groups"], info=conv.info)


def _pool_first(pool: Node) -> Node:
    (conv, bias), window = _without_bias(pool.inputs[0]), pool.attrs["window"]
    result = _on(conv, b.mul(b.pool("sum", conv.inputs[0], window), 1 / window.taps))
    return b.mul(b.add(result, bias) if bias else result, window.taps)


def _conv_first(conv: Node) -> Node:
    pool, factor = _without_factor(conv.inputs[0])
    result = b.pool("sum", _on(conv, pool.inputs[0]), pool.attrs["window"])
    return b.mul(result, factor) if factor else result
