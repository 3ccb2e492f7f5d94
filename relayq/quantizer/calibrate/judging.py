"""What the guard looks at, and how it scores it.

One figure for a whole output hides damage: small scores vanish beside large boxes, any error vanishes beside
a large offset, and a sigmoid or an argmax hides it until the data comes near a threshold. So the guard also
looks at each piece that an output is joined from, at what goes into each saturating step, and at the last
layer's result before and after its bias.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from relayq.graph.node import Graph, Node
from relayq.graph.ops import Kind, kind
from relayq.graph.sizes import is_open
from relayq.numerics.error import FEWEST_VALUES, SpreadMeter

Outputs = Sequence[Sequence[np.ndarray]]
"""For each sample, an array for each judged tensor."""

# Channels whose spreads are this far apart, with none between, are in different units.
SCALE_GAP = 8

_SATURATING = ("sigmoid", "tanh", "erf", "exp", "min", "select", "round", "opaque")


@dataclass(frozen=True)
class Verdict:
    """`error` is that of the worst part. `changed` of the `answers` differ from float's, if there are any."""

    error: float
    changed: int = 0
    answers: int = 0


class Judge:
    """`tensors` are the graph's outputs, and then the other nodes whose values `verdict` needs."""

    def __init__(self, graph: Graph) -> None:
        order = {node: i for i, node in enumerate(graph.nodes)}
        parts = [part for output in graph.outputs for part in _joined_from(output)]
        logits = [node for part in parts for node in _before_saturating_steps(part, order)]
        linear = [chain for node in (*parts, *logits) if (chain := _linear_chain(node))]
        self._layer_results = {node for chain in linear for node in (chain[-1], _channel_last(chain))}
        self._scores = {_channel_last(chain) for chain in linear if _has_answers(chain, logits)}
        others = (*parts, *logits, *sorted(self._layer_results, key=order.__getitem__))
        self.tensors = (
            *graph.outputs,
            *(node for node in dict.fromkeys(others) if node not in graph.outputs),
        )
        self._integers = {node for node in graph.outputs if node.type and "float" not in node.dtype}

    def verdict(self, reference: Outputs, actual: Outputs) -> Verdict:
        errors, changed, answers = [0.0], 0, 0
        by_tensor = zip(self.tensors, zip(*reference, strict=True), zip(*actual, strict=True), strict=True)
        for node, exact, approximate in by_tensor:
            if list(map(np.shape, exact)) != list(map(np.shape, approximate)):
                errors.append(1.0)
                continue
            width = node.shape[-1] if node in self._layer_results else 1
            expected, found = (
                np.concatenate([np.reshape(x, (-1, width)) for x in xs]) for xs in (exact, approximate)
            )
            if node in self._layer_results:
                errors += [
                    part_error(expected[:, group], found[:, group]) for group in _scale_groups(expected)
                ]
            else:
                errors.append(part_error(expected, found))
            if node in self._integers or (node in self._scores and not self._integers):
                expected, found = (x.argmax(-1) if node in self._scores else x for x in (expected, found))
                changed, answers = changed + int(np.sum(expected != found)), answers + expected.size
        return Verdict(max(errors), changed, answers)


def part_error(expected: np.ndarray, found: np.ndarray) -> float:
    """For floats, the root mean square error over the spread. For integers, the share that differ."""
    if expected.dtype.kind != "f":
        return float(np.mean(expected != found)) if expected.size else 0.0
    return SpreadMeter().add(expected, found).relative


def _scale_groups(rows: np.ndarray) -> list[np.ndarray]:
    """The channels of `[rows, channels]`, in groups of like spread."""
    if len(rows) < FEWEST_VALUES or not np.isfinite(rows).all():
        return [np.arange(rows.shape[1])]
    spreads = rows.std(axis=0, dtype=np.float64)
    ranked = np.argsort(spreads)
    return np.split(ranked, 1 + np.flatnonzero(spreads[ranked[1:]] > SCALE_GAP * spreads[ranked[:-1]]))


def _variables(node: Node) -> list[Node]:
    return [source for source in dict.fromkeys(node.inputs) if not source.is_const]


def _only_rearranges(node: Node) -> bool:
    return node.op in ("reshape", "transpose", "mark") or (node.op == "cast" and node.dtype == "float16")


def _joined_from(output: Node) -> Iterator[Node]:
    source = output
    while _only_rearranges(source):
        source = source.inputs[0]
    if source.op == "concat":
        yield from itertools.chain.from_iterable(map(_joined_from, _variables(source)))
    elif output.type and not output.is_const:
        yield output


def _before_saturating_steps(part: Node, order: dict[Node, int]) -> Iterator[Node]:
    """Going back toward the last layer: each tensor that alone gives `part`, by way of such a step."""
    frontier, saturates = {part}, False
    while frontier:
        latest = max(frontier, key=order.__getitem__)
        is_shifted_by_its_largest = latest.op == "sub" and latest.inputs[1].op == "reduce"
        if (
            saturates
            and len(frontier) == 1
            and not is_shifted_by_its_largest
            and latest.type
            and latest.dtype == "float32"
        ):
            yield latest
            saturates = False
        if kind(latest) in (Kind.LEAF, Kind.CORE) or latest.op == "scan":
            return
        saturates |= latest.op in _SATURATING or (latest.op == "cast" and "float" not in latest.dtype)
        frontier = (frontier - {latest}) | set(_variables(latest))


def _linear_chain(node: Node) -> list[Node]:
    """The nodes from this one back to a layer, if between them are only constant shifts and factors."""
    chain = [node]
    while _only_rearranges(node) or (node.op in ("add", "mul", "div") and node.inputs[1].is_const):
        chain.append(node := node.inputs[0])
    return chain if node.op == "conv" and not is_open(node.shape[-1]) else []


def _channel_last(chain: Sequence[Node]) -> Node:
    """The latest node of a linear chain that is still laid out as its layer's result."""
    return list(itertools.takewhile(lambda node: node.op not in ("reshape", "transpose"), reversed(chain)))[
        -1
    ]


def _has_answers(chain: Sequence[Node], logits: Sequence[Node]) -> bool:
    """Whether a layer's channels look like scores of classes: it is dense, pooled or decided on."""
    layer = chain[-1]
    is_head = (layer.info and layer.info.op == "dense") or max(layer.shape[1:-1], default=1) == 1
    return layer.shape[-1] > 1 and bool(is_head or chain[0] in logits)
