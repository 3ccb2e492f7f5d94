"""How far a decoder's probabilities are from float's: the Kullback-Leibler divergence, in nats a token."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from scipy.special import log_softmax

from relayq.graph.node import Graph, Node, post_order
from relayq.graph.state import logits_of
from relayq.kernels.jit import BadValue, Opaque, compile_graph
from relayq.quantizer.runner import Sample, run_at_their_sizes
from relayq.quantizer.workers import in_parallel
from relayq.system import release

# The float model runs in stretches with about so many bytes of weights, so that it is never all in memory.
STRETCH_BYTES = 128 << 20


class Divergence:
    def __init__(self, graph: Graph, samples: Sequence[Sample], opaque: Opaque | None) -> None:
        self._samples, self._opaque, self._logits = samples, opaque, logits_of(graph)
        assert self._logits
        self._number = graph.outputs.index(self._logits)
        self._probabilities, self._entropies = [], []
        for sample, logits in zip(samples, _in_stretches(graph, self._logits, samples, opaque), strict=True):
            logarithms = self._logarithms(sample, logits)
            self._probabilities.append(probabilities := np.exp(logarithms))
            self._entropies.append(_cross_entropy(probabilities, logarithms))
        self.tokens = sum(map(len, self._probabilities))

    def of(self, graph: Graph, step: int = 1) -> float:
        """For a graph with the same ports, on one in `step` of the samples. Infinite if it fails on them."""
        run = compile_graph(graph.with_outputs([graph.outputs[self._number]]), self._opaque)
        numbers = range(0, len(self._samples), step)

        def total(i: int) -> float:
            sample = self._samples[i]
            logarithms = self._logarithms(sample, run(*sample.arrays)[0])
            return _cross_entropy(self._probabilities[i], logarithms) - self._entropies[i]

        try:
            mean = sum(in_parallel(total, numbers)) / sum(len(self._probabilities[i]) for i in numbers)
        except BadValue:
            return math.inf
        return max(mean, 0.0) if math.isfinite(mean) else math.inf

    def _logarithms(self, sample: Sample, logits: np.ndarray) -> np.ndarray:
        assert self._logits
        rows = (
            sample.unpadded(logits, self._logits).reshape(-1, logits.shape[-1]).astype("float32", copy=False)
        )
        with np.errstate(all="ignore"):
            return np.maximum(log_softmax(rows, -1), -1e4)


def _cross_entropy(probabilities: np.ndarray, logarithms: np.ndarray) -> float:
    return -float(np.einsum("ij,ij->i", probabilities, logarithms).sum(dtype="float64"))


def _in_stretches(graph: Graph, result: Node, samples: Sequence[Sample], opaque: Opaque | None) -> list[Any]:
    """The value of `result` for each sample."""
    graph = graph.with_outputs([result])
    values: dict[Node, list[Any]] = {
        x: [each.arrays[i] for each in samples] for i, x in enumerate(graph.inputs)
    }
    done: set[Node] = set()
    weight = 0
    for end in graph.nodes:
        weight += end.value.nbytes if end.is_const else 0
        if end is not result and (weight < STRETCH_BYTES or end.op != "conv"):
            continue
        stretch, weight = post_order([end], stop=values.__contains__), 0
        done.update(stretch)
        copies = {node: Node("input", (), node.type) for node in stretch if node in values}
        read = list(copies)
        for node in stretch:
            copies.setdefault(node, node.with_inputs(copies.get(x, x) for x in node.inputs))
        kept = [
            x
            for x in stretch
            if x.inputs and x not in values and (x is end or not done.issuperset(graph.users[x]))
        ]
        run = compile_graph(Graph(tuple(copies[x] for x in read), tuple(copies[x] for x in kept)), opaque)
        calls = (replace(each, arrays=tuple(values[x][i] for x in read)) for i, each in enumerate(samples))
        results = list(run_at_their_sizes(calls, run))
        values = {x: each for x, each in values.items() if not done.issuperset(graph.users[x])}
        values |= {x: [each[i] for each in results] for i, x in enumerate(kept)}
        for node in filter(lambda node: node.is_const, stretch):
            release(node.value)
    return values[result]
