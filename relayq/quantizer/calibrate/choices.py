"""Calibrate a network whose course depends on its data, by holding it to the choices that it makes in float.

A choice is a branch's condition, a count, a loop's state, a ranking or a draw of random numbers, and each
discrete value that leads to one.
 A little rounding may change it, and then the outputs cannot be compared: there are other boxes,
or the speech is a frame longer. So the choices become inputs, which each sample records from the float
network, and the smooth values that they are made from become outputs, for the guard to judge.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from relayq.graph import build as b
from relayq.graph.counts import with_counts, without_counts
from relayq.graph.node import Graph, Node, post_order
from relayq.graph.routines import is_routine
from relayq.graph.sizes import bind
from relayq.kernels.jit import Opaque, compile_graph
from relayq.quantizer.runner import Sample, samples_of
from relayq.quantizer.workers import in_parallel

CARRIED = "relayq.carried"
"""How an input's name starts if it stands for a loop's state. A sample has that of the last turn alone."""


class HeldChoices:
    """`graph` is the network with its choices held: the `whole` one itself, if it makes none."""

    def __init__(self, whole: Graph) -> None:
        self.whole = self.graph = whole
        plain, self._counts = without_counts(whole)
        self._plain = plain.with_outputs([*self._counts, *plain.outputs])
        nodes = self._plain.nodes
        conditions = [node.inputs[0] for node in nodes if is_routine(node, "branch")]
        roots = [
            *self._counts,
            *conditions,
            *(x for x in nodes if is_routine(x, "largest", "ticket", "carry", "final")),
        ]
        if not roots:
            return
        self._smooth, after_layers = _smooth(nodes, set(roots))
        discrete = {x for x in after_layers - self._smooth if x.type and x.op != "mark"}
        leading_to_choices = post_order([*roots, *discrete.intersection(plain.outputs)])
        held = {*roots, *discrete.intersection(leading_to_choices)}
        stand_ins = {
            x: b.placeholder(f"{CARRIED if is_routine(x, 'carry') else 'choice'} {i}", x.shape, x.dtype)
            for i, x in enumerate(nodes)
            if x in held
        }

        # What lies between the smooth values and the choices is left out, and later put back as it was.
        self._between = set(post_order([*stand_ins, *plain.outputs], stop=self._is_judged))
        self._judged = [x for x in nodes if x in self._between and self._is_judged(x)]
        self.graph = plain.with_outputs(self._judged).rewrite(lambda old, node: stand_ins.get(old, node))
        used = {*self.graph.nodes, *(stand_ins[x] for x in self._counts)}
        self._stand_ins = {node: stand_in for node, stand_in in stand_ins.items() if stand_in in used}
        self.graph = replace(self.graph, inputs=(*whole.inputs, *self._stand_ins.values()))

    def _is_judged(self, node: Node) -> bool:
        return node in self._smooth and node.op != "mark"

    def samples(self, dataset: Any, opaque: Opaque | None) -> Iterator[Sample]:
        """The dataset as calls of `graph`."""
        given = samples_of(dataset, self.whole)
        if self.graph is self.whole:
            return given
        tickets = {x: stand_in for x, stand_in in self._stand_ins.items() if is_routine(x, "ticket")}
        recorder = with_counts(self._plain.with_outputs(self._stand_ins), self._counts)
        recorder = recorder.rewrite(lambda old, node: tickets.get(old, node))
        compiled = compile_graph(replace(recorder, inputs=(*recorder.inputs, *tickets.values())), opaque)
        return in_parallel(partial(self._recorded, compiled, len(tickets)), given)

    def _recorded(self, recorder: Any, tickets: int, sample: Sample) -> Sample:
        """A sample draws the same numbers in each run of relayq."""
        drawn = [np.array([(sample.seed + i) % 2**31], "int32") for i in range(tickets)]
        choices = recorder(*sample.arrays, *drawn)
        counts = bind((x.shape for x in self._stand_ins), (x.shape for x in choices))
        counts = {symbol: n for symbol, n in counts.items() if symbol.from_data}
        return replace(
            sample,
            arrays=(*sample.arrays, *choices),
            sizes={**sample.sizes, **counts},
            given={**sample.given, **{symbol: max(n, 1) for symbol, n in counts.items()}},
        )

    def released(self, changed: Graph) -> Graph:
        """A rewritten `graph` that makes its own choices again."""
        if self.graph is self.whole:
            return changed
        judged = dict(zip(self._judged, changed.outputs, strict=True))
        joined: dict[Node, Node] = {}
        rebuilt: dict[Node, Node] = {}
        for node in self._plain.nodes:
            if node in judged:
                for each in post_order([judged[node]], stop=joined.__contains__):
                    if each not in joined:
                        joined[each] = each.with_inputs(joined[source] for source in each.inputs)
                rebuilt[node] = joined[judged[node]]
            elif node in self._between:
                inputs = [rebuilt[source] for source in node.inputs]
                rebuilt[node] = inputs[0] if node.op == "mark" else node.with_inputs(inputs)
            if node in self._stand_ins:
                joined[self._stand_ins[node]] = rebuilt[node]
        results = [rebuilt[node] for node in self._plain.outputs]
        count = len(self._counts)
        return with_counts(Graph(self.whole.inputs, tuple(results[count:]), changed.attrs), results[:count])


def _smooth(nodes: list[Node], choices: set[Node]) -> tuple[set[Node], set[Node]]:
    """The nodes that change a little when a layer's result does, and all that come after a layer."""
    smooth: set[Node] = set()
    after_layers: set[Node] = set()
    for node in nodes:
        if node.info or after_layers.intersection(node.inputs):
            after_layers.add(node)
        values = node.inputs[1:] if node.op == "select" else node.inputs
        is_discrete = node in choices or node.op in ("round", "icompare") or _gives_indices(node)
        if node.info or (smooth.intersection(values) and not is_discrete):
            smooth.add(node)
    return smooth, after_layers


def _gives_indices(node: Node) -> bool:
    return node.op in ("cast", "routine") and "int" in node.dtype
