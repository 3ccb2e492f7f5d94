"""Put the channels that seldom fire next to each other, so that whole words of a conv's data are zero.

The order of the channels between two convs is free: the first has its filters in that order, the second its
weights, and the arithmetic between them its constants. Integer sums are the same in any order.
"""

from collections import defaultdict
from dataclasses import dataclass, field, replace

import numpy as np

from relayq.graph import build as b
from relayq.graph.node import Graph, Node
from relayq.graph.ops import Kind, kind
from relayq.graph.sizes import is_open, typical

FIRING = "firing"
"""The attribute of a simulated conv: for each channel of its data, the percent of codes that are not 0."""
CHANNELS_IN_A_WORD = 4


@dataclass(eq=False)
class _Span:
    """Channels that may be shuffled among themselves, alike in all the tensors that have them."""

    size: int
    is_fixed: bool = False
    joined: "_Span | None" = field(default=None, repr=False)

    @property
    def leader(self) -> "_Span":
        span = self
        while span.joined:
            span = span.joined
        return span

    def join(self, other: "_Span") -> None:
        if self.leader is not other.leader:
            self.leader.is_fixed |= other.leader.is_fixed
            other.leader.joined = self.leader


def sort_channels(graph: Graph) -> Graph:
    """Afterwards no conv has `FIRING`, and those that had it have a `density` in their `info`."""
    readers = [node for node in graph.nodes if FIRING in node.attrs]
    if not readers:
        return graph
    spans = _spans_of(graph)
    orders = _orders(readers, spans)

    def order_of(node: Node) -> np.ndarray | None:
        """None if the tensor stays as it is."""
        own = [span.leader for span in spans.get(node, ())]
        if not any(span in orders for span in own):
            return None
        starts = np.cumsum([0, *(span.size for span in own)])
        return np.concatenate(
            [i + orders.get(span, np.arange(span.size)) for i, span in zip(starts, own, strict=False)]
        )

    def rule(old: Node, node: Node) -> Node:
        order = order_of(old)
        if old.op == "conv":
            return _sorted_conv(node, order_of(old.inputs[0]), order)
        if order is None or old.op == "concat":
            return node
        sources = zip(old.inputs, node.inputs, strict=True)
        return node.with_inputs(
            new if source in spans else _picked(new, order, -1) for source, new in sources
        )

    return graph.rewrite(rule)


def _spans_of(graph: Graph) -> dict[Node, list[_Span]]:
    """The spans that make up the last axis of each tensor that comes from convs."""
    spans: dict[Node, list[_Span]] = {}

    def fix(*tensors: Node) -> None:
        for span in (span for tensor in tensors for span in spans.get(tensor, ())):
            span.leader.is_fixed = True

    for node in graph.nodes:
        sources = [spans[x] for x in node.inputs if x in spans]
        if node.op == "conv" and _has_own_filters(node):
            groups = node.attrs["groups"]
            spans[node] = [_Span(node.shape[-1] // groups) for _ in range(groups)]
            fix(*(node.inputs[1:] if groups == 1 else node.inputs))  # A group's data must stay together.
        elif node.op == "concat" and node.attrs["axis"] == node.rank - 1 and not is_open(node.shape[-1]):
            spans[node] = [
                span for x in node.inputs for span in spans.get(x, [_Span(x.shape[-1], is_fixed=True)])
            ]
        elif sources and _keeps_channels(node, spans):
            spans[node] = sources[0]
            for other in sources[1:]:
                for span, twin in zip(sources[0], other, strict=True):
                    span.join(twin)
        elif not _ignores_order(node):
            fix(*node.inputs)
    fix(*graph.outputs)
    return spans


def _ignores_order(node: Node) -> bool:
    """The extremes of a pixel's channels, from which its range is measured, are the same in any order."""
    return node.op == "reduce" and node.attrs["kind"] != "sum" and node.rank - 1 in node.attrs["axes"]


def _has_own_filters(conv: Node) -> bool:
    _, weights, fill = conv.inputs
    return weights.rank == conv.rank and _is_constant(weights) and fill.size == 1


def _is_constant(node: Node) -> bool:
    return node.is_const or (node.op == "dequantize" and all(x.is_const for x in node.inputs))


def _keeps_channels(node: Node, spans: dict[Node, list[_Span]]) -> bool:
    """Whether each channel of the result comes from the same channel of its inputs, and from no other."""
    if kind(node) is Kind.ELEMENTWISE or node.op in ("pool", "reshape"):
        treats_alike = True
    elif node.op == "transpose":
        treats_alike = node.attrs["axes"][-1] == node.rank - 1
    elif node.op == "reduce":
        treats_alike = node.rank - 1 not in node.attrs["axes"]
    else:
        return False
    layouts = {tuple(span.size for span in spans[x]) for x in node.inputs if x in spans}
    others_follow = all(x in spans or x.is_const or x.shape[-1:] in ((), (1,)) for x in node.inputs)
    return treats_alike and others_follow and len(layouts) == 1 and (sum(layouts.pop()),) == node.shape[-1:]


def _orders(readers: list[Node], spans: dict[Node, list[_Span]]) -> dict[_Span, np.ndarray]:
    """Each span by how often its channels fire, with each reader counting for its multiply-adds."""
    firing: dict[_Span, np.ndarray] = defaultdict(lambda: np.zeros(1))
    for conv in readers:
        start, work = 0, typical(conv.size) * conv.attrs["window"].taps
        for span in (span.leader for span in spans.get(conv.inputs[0], ())):
            firing[span] = firing[span] + work * np.array(
                conv.attrs[FIRING][start : start + span.size], float
            )
            start += span.size
    return {span: np.argsort(-each, kind="stable") for span, each in firing.items() if not span.is_fixed}


def _sorted_conv(conv: Node, channels: np.ndarray | None, filters: np.ndarray | None) -> Node:
    data, weights, fill = conv.inputs
    weights = _picked(_picked(weights, channels, -1), filters, -weights.rank)
    attrs = dict(conv.attrs)
    if firing := attrs.pop(FIRING, None):
        shares = np.array(firing)[slice(None) if channels is None else channels] / 100
        attrs["info"] = replace(attrs["info"], density=_density(shares))
    return replace(conv, inputs=(data, weights, fill), attrs=attrs)


def _picked(constant: Node, order: np.ndarray | None, axis: int) -> Node:
    """In that order along an axis that is counted from the last, unless it is broadcast along it."""
    if order is None or constant.rank < -axis or constant.shape[axis] == 1:
        return constant
    if not constant.is_const:
        return constant.with_inputs(_picked(x, order, axis) for x in constant.inputs)
    return b.const(constant.value.take(order, axis), name=constant.name)


def _density(shares: np.ndarray) -> float:
    """The share of words that are not zero, if channels fire independently."""
    silent = np.pad(1 - shares, (0, -len(shares) % CHANNELS_IN_A_WORD), constant_values=1)
    zero_words = silent.reshape(-1, CHANNELS_IN_A_WORD).prod(axis=1)
    return round(float(1 - zero_words.mean()), 2)
