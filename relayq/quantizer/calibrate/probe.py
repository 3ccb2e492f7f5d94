"""Run a network on this machine, in float or as simulated, and look at its tensors on the way.

Each marked tensor passes through NumPy, where it is watched and rounded. The kernels in between are float
whatever is simulated, so they are compiled once for calibration and all of the guard's trials.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from functools import partial
from typing import Any

import numpy as np

from relayq.graph import build as b
from relayq.graph.branches import gates_of
from relayq.graph.loops import varying
from relayq.graph.node import Graph, Node
from relayq.kernels.jit import CompiledGraph, Opaque, compile_graph
from relayq.passes.realize import realize
from relayq.quantizer.calibrate.activations import Rounding
from relayq.quantizer.calibrate.choices import CARRIED, HeldChoices
from relayq.quantizer.calibrate.decisions import Decisions, Simulation
from relayq.quantizer.calibrate.network import MarkedTensor, Network, Place
from relayq.quantizer.calibrate.segments import SegmentPlanner
from relayq.quantizer.calibrate.weights import Weights
from relayq.quantizer.runner import Sample
from relayq.quantizer.workers import in_parallel

Outputs = list[np.ndarray]
Deferred = Callable[[], None] | None
# Sees a tensor before it is rounded, on a worker's thread, and only borrows it. It may return a step to
# be taken later on the caller's thread, in the order of the samples. It never sees one that is empty, or
# in an arm of a branch that the sample does not take, or in a loop, of which it would see just one turn.
Watcher = Callable[[Sample, Place, np.ndarray], Deferred]

# Several samples run through one compiled graph at once, each with its own watcher.
_on_tap: ContextVar[Callable[[Place, np.ndarray], None] | None] = ContextVar("relayq_on_tap")


class Probe(Simulation):
    """A compiled simulation whose tensors at `taps` can be watched. It returns those at `shown`."""

    def __init__(
        self,
        network: Network,
        decisions: Decisions,
        only: Collection[int] | None,
        taps: Mapping[Place, MarkedTensor],
        shown: Sequence[Place],
        compiler: Callable[[Graph], CompiledGraph],
    ) -> None:
        super().__init__(network, decisions, only)
        self._taps = taps
        gates, inputs = gates_of(network.graph), network.graph.inputs
        self._gates = {
            network.places[node]: [(inputs.index(x), wanted) for x, wanted in gates[node] if x in inputs]
            for node in network.graph.nodes
            if node.op != "mark"
        }
        carried = [x for x in inputs if x.name.startswith(CARRIED)]
        in_loops = (*carried, *varying(carried, network.graph.outputs))
        self._in_loops = {network.places[node] for node in in_loops if node in network.places}
        self._compiled = compiler(self.showing(shown))

    def __call__(self, *arrays: np.ndarray) -> Outputs:
        return self._run(None, Sample(arrays))[0]

    def run(self, samples: Iterable[Sample], watch: Watcher | None = None) -> Iterator[Outputs]:
        for outputs, steps in in_parallel(partial(self._run, watch), samples):
            for step in filter(None, steps):
                step()
            yield outputs

    def tensor(self, place: Place, x: Node) -> Node:
        return b.identity("opaque", x, numpy=partial(_tap, place)) if place in self._taps else x

    def round(self, x: Node, rounding: Rounding) -> Node:
        return b.identity("opaque", x, numpy=partial(_snap, rounding))

    def operands(self, data: Node, weights: Weights) -> tuple[Node, Node]:
        return data, b.const(weights.values)

    def _run(self, watch: Watcher | None, sample: Sample) -> tuple[Outputs, list[Deferred]]:
        steps: list[Deferred] = []

        def on_tap(place: Place, x: np.ndarray) -> None:
            assert watch
            is_reached = all((sample.arrays[i].item() > 0) == wanted for i, wanted in self._gates[place])
            if is_reached and x.size and place not in self._in_loops:
                steps.append(watch(sample, place, sample.unpadded(x, self._taps[place].node)))

        _on_tap.set(watch and on_tap)
        with np.errstate(all="ignore"):
            return self._compiled(*sample.arrays), steps


def _snap(rounding: Rounding, x: np.ndarray) -> np.ndarray:
    return rounding.snap(x) if x.size else x


def _tap(place: Place, x: np.ndarray) -> np.ndarray:
    if on_tap := _on_tap.get():
        on_tap(place, x)
    return x


class Probes:
    """Makes the probes of one network and of its variants with more float layers."""

    def __init__(self, network: Network, opaque: Opaque | None, choices: HeldChoices) -> None:
        self._network, self._opaque, self.choices = network, opaque, choices
        self._host_calls: dict[int, tuple[Node, Callable[..., Any]]] = {}
        self._compiler = partial(
            compile_graph, opaque=opaque and self._compiled_once, planner=SegmentPlanner()
        )
        self._shown = [network.places[node] for node in network.judge.tensors]
        self.exact = self.simulating(network, Decisions(), only=())

    def simulating(
        self, network: Network, decisions: Decisions, only: Collection[int] | None = None
    ) -> Probe:
        return Probe(network, decisions, only, self._network.tensors, self._shown, self._compiler)

    def shipping(self, network: Network, decisions: Decisions) -> CompiledGraph:
        """The integer kernels that the module will have, returning what a probe does."""
        realized = realize(Simulation(network, decisions).showing(self._shown))
        return compile_graph(realized, self._opaque and self._compiled_once)

    def choosing(self, network: Network, decisions: Decisions) -> CompiledGraph:
        """The module itself, which makes its own choices."""
        realized = realize(self.choices.released(Simulation(network, decisions).graph()))
        return compile_graph(realized, self._opaque and self._compiled_once)

    def _compiled_once(self, node: Node) -> Callable[..., Any]:
        """Copies of a node share their attributes. The entry holds the node, so that the id stays taken."""
        assert self._opaque
        if id(node.attrs) not in self._host_calls:
            self._host_calls[id(node.attrs)] = node, self._opaque(node)
        return self._host_calls[id(node.attrs)][1]
