"""Bring a graph to the form that the other passes expect, without changing what it computes.

Afterwards constants and batch norms are folded, transposes are cancelled, equal nodes are shared, padding
belongs to its conv, `reduce` is over the last axis only, and quantize and dequantize enclose the data
movement between them.

Every rule here keeps float results to a few units in the last place. Those that change the last place at
all leave alone the values that are `deciding`.
"""

import math
from collections import Counter
from collections.abc import Hashable
from dataclasses import replace

import numpy as np

from relayq.graph import build as b
from relayq.graph.compose import along
from relayq.graph.node import Graph, Node, Window, post_order
from relayq.graph.ops import OPS, Kind, evaluate_node, kind
from relayq.graph.sizes import is_open
from relayq.graph.verify import Form, gives
from relayq.passes import commute
from relayq.passes.attention import normalize_afterwards
from relayq.passes.sensitivity import deciding
from relayq.passes.transposes import cancel_transposes
from relayq.passes.widen import widen_float16

# Constants up to this size are shared by value, and larger ones if they lie in the same memory.
SMALL_CONSTANT = 4096
_NEUTRAL = {"add": 0, "mul": 1, "div": 1, "iadd": 0, "isub": 0, "imul": 1}


@gives(Form.LIFTED)
def simplify(graph: Graph) -> Graph:
    graph = widen_float16(graph)
    graph = cancel_transposes(graph.rewrite(lambda _, node: _fold(node) or node))
    while (simpler := _Sweep(graph).result).outputs != graph.outputs:
        graph = simpler
    return graph


def without(graph: Graph, *ops: str) -> Graph:
    """Remove identities, such as marks."""
    return graph.rewrite(lambda _, node: node.inputs[0] if node.op in ops else node)


class _Sweep:
    """One pass of the rules over a graph. Whatever a rule builds is simplified in its turn."""

    def __init__(self, graph: Graph) -> None:
        self.uses: Counter[Node] = Counter()
        self.done: dict[Node, Node] = {}
        self.shared: dict[Hashable, Node] = {}
        exact = deciding(graph)

        def visit(old: Node, node: Node) -> Node:
            self.keeps_bits = old in exact
            result = self.simplified(node)
            self.uses[result] += graph.uses[old]
            return result

        self.result = graph.rewrite(visit)

    def private(self, node: Node) -> bool:
        return self.uses[node] <= 1

    def simplified(self, root: Node) -> Node:
        for node in post_order([root], stop=self.done.__contains__):
            if node not in self.done:
                current = node.with_inputs(self.done[source] for source in node.inputs)
                better = _fold(current) or self.rule(current)
                result = self.simplified(better) if better else self.shared.setdefault(_key(current), current)
                self.done[node] = self.done[result] = result
        return self.done[root]

    def rule(self, node: Node) -> Node | None:
        if all(source.is_const for source in node.inputs):
            return None
        if kind(node) is Kind.ELEMENTWISE:
            simpler = _round_trip(node) or _binary(node)
            if not self.keeps_bits:
                simpler = simpler or _without_division(node) or self.fold_into_conv(node)
            return simpler or commute.hoist(node, self.private)
        if node.op == "reduce":
            return _reduce_by_pooling(node)
        if node.op == "conv":
            return _absorb_padding(node) or normalize_afterwards(node)
        source = node.inputs[0]
        if node.op == source.op == "reshape":
            return b.reshape(source, node.shape)
        if node.op == source.op == "transpose":
            return b.transpose(source, node.attrs["axes"])
        return commute.sink(node) if node.op in commute.MOVEMENT else None

    def fold_into_conv(self, node: Node) -> Node | None:
        """`(conv(x, w) + bias) * c` is `conv(x, w * c) + bias * c`; likewise for `+ c`."""
        if node.op not in ("add", "mul") or not _per_channel(node.inputs[1], node):
            return None
        (source, constant), bias = node.inputs, None
        if source.op == "add" and self.private(source) and _per_channel(source.inputs[1], node):
            source, bias = source.inputs
        if source.op != "conv" or not self.private(source) or source.shape != node.shape:
            return None
        if node.op == "add":
            return bias and b.add(source, b.add(bias, constant))
        x, weights, fill = source.inputs
        if not weights.is_const:
            return None
        scaled = source.with_inputs([x, b.mul(weights, along(constant, 0, x.rank)), fill])
        return b.add(scaled, b.mul(bias, constant)) if bias else scaled


def _key(node: Node) -> Hashable:
    if node.is_const and node.size <= SMALL_CONSTANT:
        return node.type, node.value.tobytes()
    if node.is_const:  # Such as each layer's view of one attention mask.
        return node.type, node.value.ctypes.data, node.value.strides
    if kind(node) in (Kind.LEAF, Kind.BARRIER) and node.op != "arange":
        return node
    return node.op, node.inputs, node.type, tuple(node.attrs.items())


def _fold(node: Node) -> Node | None:
    if not node.inputs or OPS[node.op].reference is None or not all(x.is_const for x in node.inputs):
        return None
    if node.op == "dequantize" and node.inputs[0].dtype in b.INT8_TYPES:
        return None
    if node.is_open or is_open(node.attrs.get("starts")):
        return None
    return b.const(evaluate_node(node, *(x.value for x in node.inputs)), name=node.inputs[0].name)


def _per_channel(constant: Node, node: Node) -> bool:
    return (
        constant.is_const
        and math.prod(constant.shape[:-1]) == 1
        and constant.rank <= node.rank
        and bool(np.isfinite(constant.value).all())
    )


def _round_trip(node: Node) -> Node | None:
    """Quantizing dequantized codes on their own grid gives them back."""
    x, *grid = node.inputs
    if node.op != "quantize" or x.op != "dequantize" or x.inputs[0].dtype != node.dtype:
        return None
    limits = np.iinfo(node.dtype)
    unclipped = (node.attrs["low"], node.attrs["high"]) == (limits.min, limits.max)
    return x.inputs[0] if unclipped and all(map(commute.same_value, x.inputs[1:], grid)) else None


def _binary(node: Node) -> Node | None:
    """Constants go on the right, as an `add` where they can, and away if they change nothing."""
    if len(node.inputs) != 2:
        return None
    x, y = node.inputs
    if (
        node.op == "div"
        and x.op == "dequantize"
        and x.shape == node.shape
        and commute.same_value(x.inputs[1], y)
    ):
        return b.dequantize(x.inputs[0], 1.0, x.inputs[2])
    if x.is_const and node.op in ("add", "mul", "max", "min"):
        return node.with_inputs([y, x])
    if y.is_const and node.op == "sub":
        return b.add(x, -y.value)
    if y.is_const and x.shape == node.shape and node.op in _NEUTRAL:
        return x if np.all(y.value == _NEUTRAL[node.op]) else None
    return None


def _without_division(node: Node) -> Node | None:
    """A constant divisor becomes a factor, or joins the scale of the codes that it divides."""
    if node.op != "div" or not node.inputs[1].is_const:
        return None
    x, y = node.inputs
    if x.op == "dequantize" and x.shape == node.shape and y.size < x.size and (y.value > 0).all():
        codes, scale, zero = x.inputs
        return b.dequantize(codes, b.div(scale, y), zero)
    size, tiny = np.abs(y.value), np.finfo("float32").tiny
    has_precise_inverse = np.all((size > tiny) & (size < 1 / tiny))
    return b.mul(x, 1 / y.value) if has_precise_inverse else None


def _reduce_by_pooling(node: Node) -> Node | None:
    """Reducing any axes but the last is a pool whose window covers them."""
    x, axes, how = node.inputs[0], node.attrs["axes"], node.attrs["kind"]
    leading = [axis for axis in axes if axis < x.rank - 1]
    if not leading:
        return None
    if 0 in leading:
        return b.reshape(b.reduce(how, b.with_rank(x, x.rank + 1), [axis + 1 for axis in axes]), node.shape)
    window = Window.of([x.shape[axis] if axis in leading else 1 for axis in range(1, x.rank - 1)])
    return b.reduce(how, b.pool(how, x, window), sorted(set(axes) - set(leading)))


def _absorb_padding(node: Node) -> Node | None:
    (padded, weights, fill), window = node.inputs, node.attrs["window"]
    if padded.op != "pad" or not (commute.is_zero(padded.inputs[1]) and commute.is_zero(fill)):
        return None
    first, *spatial, last = padded.attrs["padding"]
    if any(first + last):
        return None
    padding = tuple((p + r, q + s) for (p, q), (r, s) in zip(spatial, window.padding, strict=True))
    unpadded = node.with_inputs([padded.inputs[0], weights, fill])
    return unpadded.with_attrs(window=replace(window, padding=padding))
