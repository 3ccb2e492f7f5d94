"""Find attention that reads a cache, however its exporter spelled it, and make it one op.

The softmax and the two products are matched by their ops. What lies between the cache and a product (repeats
of heads, transposes, a share of the scale) is run on a small example, which must come out as attention needs.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from relayq.graph import build as b
from relayq.graph import compose, sizes
from relayq.graph.attention import Attention, attend
from relayq.graph.node import Graph, Node, post_order
from relayq.graph.ops import Kind, evaluate, kind
from relayq.graph.state import state_pairs
from relayq.passes.attention import is_softmax_sum

REASON = "it reads the cache"
HIDDEN = -1e30
"""Whatever is added to a score of this or less is lost in its rounding."""


def fuse_cached_attention(graph: Graph) -> Graph:
    """Expects a graph that has not been simplified."""
    pasts = {after: before for before, after in state_pairs(graph).items()}
    if not pasts:
        return graph
    rewritten: dict[Node, Node] = {}

    def rule(old: Node, node: Node) -> Node:
        if old.op == "conv":
            node = _fused(node, {rewritten[x]: past for x, past in pasts.items() if x in rewritten}) or node
        elif node.op == "reshape" and node.inputs[0].op == "reshape":  # so that no copy joins two axes
            node = b.reshape(node.inputs[0], node.shape)
        rewritten[old] = node
        return node

    return graph.rewrite(rule)


@dataclass(frozen=True)
class _Scores:
    """`product * scale + sum(biases)`."""

    product: Node
    scale: float = 1.0
    biases: tuple[Node, ...] = ()


def _fused(mixing: Node, pasts: Mapping[Node, Node]) -> Node | None:
    """The op in place of the product of weights and values. `pasts` has the input that each cache extends."""
    values = _cache_behind(mixing.inputs[1], pasts)
    if not values:
        return None
    weights, zero_if_nan = _without_nan_guard(_without_reshapes(mixing.inputs[0]))
    softened = _argument_of_softmax(weights)
    scores = softened and _scores(softened)
    keys = scores and _cache_behind(scores.product.inputs[1], pasts)
    if not (scores and keys) or keys.shape[:3] != values.shape[:3]:
        return None

    (samples, groups, total, depth), tokens = keys.shape, mixing.shape[-2]
    heads = sizes.exact_quotient(mixing.size, samples * tokens * values.shape[-1])
    if heads is None or sizes.is_open((heads, groups, depth, values.shape[-1])) or heads % groups:
        return None
    shape = (samples, heads, tokens, total)
    if scores.product.shape[-2:] != shape[2:] or weights.shape[-2:] != shape[2:]:
        return None
    key_scale = _factor(keys, scores.product.inputs[1], heads, turned=False)
    if key_scale is None or _factor(values, mixing.inputs[1], heads, turned=True) != 1:
        return None

    queries = b.reshape(scores.product.inputs[0], (samples, heads, tokens, depth))
    by_token = (compose.move_axis(x, 1, 2) for x in (queries, keys.inputs[1], values.inputs[1]))
    info = scores.product.info
    if info and mixing.info:
        info = replace(info, op="attention", macs=info.macs + mixing.info.macs, reason=REASON)
    inputs = [*by_token, _bias(scores.biases, shape), pasts[keys], pasts[values]]
    result = attend(inputs, Attention(scores.scale * key_scale, zero_if_nan), info)
    return b.reshape(compose.move_axis(result, 1, 2), mixing.shape)


def _without_reshapes(x: Node) -> Node:
    """Only those that keep the tokens and the keys as the last two axes."""
    while x.op == "reshape" and x.inputs[0].shape[-2:] == x.shape[-2:]:
        x = x.inputs[0]
    return x


def _number(x: Node) -> float | None:
    return float(x.value.item()) if x.is_const and x.size == 1 else None


def _without_nan_guard(x: Node) -> tuple[Node, bool]:
    """PyTorch writes `where(isnan(weights), 0, weights)`."""
    if x.op != "select" or _number(x.inputs[1]) != 0:
        return x, False
    condition, _, weights = x.inputs
    found, expected = (
        [(node.op, _number(node)) for node in post_order([root], stop=lambda node: node is weights)]
        for root in (condition, compose.is_nan(weights))
    )
    reads_weights = weights in post_order([condition], stop=lambda node: node is weights)
    return (weights, True) if found == expected and reads_weights else (x, False)


def _argument_of_softmax(x: Node) -> Node | None:
    if x.op != "mul" or x.inputs[1].op != "div":
        return None
    exponentials, (one, total) = x.inputs[0], x.inputs[1].inputs
    if not (_number(one) == 1 and is_softmax_sum(total) and total.inputs[0] is exponentials):
        return None
    scores, largest = exponentials.inputs[0].inputs
    return scores if largest.attrs["axes"] == (x.rank - 1,) else None


def _scores(x: Node) -> _Scores | None:
    x = _without_reshapes(x)
    if x.op == "conv":
        return _Scores(x) if x.attrs["window"].taps == x.attrs["groups"] == 1 else None
    for position, source in enumerate(x.inputs if x.op in ("add", "mul", "div", "select") else ()):
        inner = _scores(source) if source.shape == x.shape else None
        if inner and (outer := _through(inner, x, position)):
            return outer
    return None


def _through(scores: _Scores, node: Node, position: int) -> _Scores | None:
    """The result of an elementwise node that has the scores as this input."""
    if node.op == "select":
        condition, *arms = node.inputs
        if not position or (hidden := _number(arms[2 - position])) is None or hidden > HIDDEN:
            return None
        arms[position - 1] = b.const(0, "float32")
        return replace(scores, biases=(*scores.biases, _for_scores(b.select(condition, *arms), node)))
    other = node.inputs[1 - position]
    if node.op == "add":
        return replace(scores, biases=(*scores.biases, _for_scores(other, node)))
    if not (number := _number(other)) or (node.op == "div" and position):
        return None
    factor = 1 / number if node.op == "div" else number
    return _Scores(scores.product, scores.scale * factor, tuple(b.mul(x, factor) for x in scores.biases))


def _for_scores(term: Node, scores: Node) -> Node:
    """With the scores' rank. If it has four axes they mean what attention's do, and otherwise it is whole."""
    term = b.with_rank(term, scores.rank)
    is_shared = all(n == 1 for n in term.shape[:-2])
    return (
        term if scores.rank == 4 or is_shared else b.broadcast(term, (*scores.shape[:-2], *term.shape[-2:]))
    )


def _bias(terms: tuple[Node, ...], shape: tuple[int, ...]) -> Node:
    total = b.const(np.zeros((1, 1, 1, 1), "float32"))
    for number, term in enumerate(terms):
        if all(n == 1 for n in term.shape[:-2]):
            term = b.reshape(term, (1, 1, *term.shape[-2:]))
        elif term.rank != 4:
            term = b.reshape(term, (*shape[:2], *term.shape[-2:]))
        total = b.add(total, term) if number else term
    return b.broadcast(total, (*total.shape[:3], shape[3]))


def _cache_behind(x: Node, pasts: Mapping[Node, Node]) -> Node | None:
    """The past with the new tokens joined to it, if `x` only rearranges and scales that."""
    while x not in pasts:
        is_scaled = x.op in ("mul", "div") and _number(x.inputs[1]) is not None
        if not (is_scaled or kind(x) is Kind.VIEW):
            return None
        x = x.inputs[0]
    is_joined = x.op == "concat" and (x.rank, x.attrs["axis"], len(x.inputs)) == (4, 2, 2)
    return x if is_joined and x.inputs[0] is pasts[x] and x.dtype == "float32" else None


def _factor(cache: Node, operand: Node, heads: int, turned: bool) -> float | None:
    """What `operand` is of the cache with its groups repeated for each head, and perhaps transposed."""
    samples, groups, total, depth = cache.shape
    if operand.size != samples * heads * total * depth or operand.shape[-1] != (total if turned else depth):
        return None
    stand_in = b.placeholder("cache", cache.shape)
    copies = {cache: stand_in}
    for node in post_order([operand], stop=lambda node: node is cache):
        if node.op == "slice" and node.shape != node.inputs[0].shape:  # A small example may not show its cut.
            return None
        copies.setdefault(node, node.with_inputs(copies.get(x, x) for x in node.inputs))
    small = {symbol: n for n, symbol in enumerate(sorted(sizes.symbols_in(cache.type), key=str), 2)}
    example = Graph((stand_in,), (copies[operand],)).at(small)
    if example.is_open:
        return None
    numbered = np.arange(1, example.inputs[0].size + 1, dtype="float32").reshape(example.inputs[0].shape)
    repeated = np.repeat(numbered, heads // groups, 1)
    ratios = (
        evaluate(example, numbered)[0].ravel() / (repeated.swapaxes(2, 3) if turned else repeated).ravel()
    )
    return float(ratios[0]) if np.allclose(ratios, ratios[0], rtol=1e-6, atol=0) else None
