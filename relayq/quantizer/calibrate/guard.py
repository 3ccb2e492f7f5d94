"""The guard: check the result against float, and keep in float the cheapest layers that mend it."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from relayq.errors import RelayqError
from relayq.graph.node import Graph
from relayq.graph.sizes import at, bind, typical
from relayq.kernels.jit import BadValue
from relayq.numerics.error import WORST
from relayq.passes.marks import FOR_RUNTIMES
from relayq.quantizer.calibrate.decisions import WEIGHT_ONLY, Decisions
from relayq.quantizer.calibrate.fit import LayerFit
from relayq.quantizer.calibrate.judging import Outputs, Verdict
from relayq.quantizer.calibrate.network import Network, Place, QuantizedLayer
from relayq.quantizer.calibrate.probe import Probes
from relayq.quantizer.calibrate.search import apportion, cheapest
from relayq.quantizer.calibrate.weights import without_data
from relayq.quantizer.runner import Sample, run_on
from relayq.quantizer.workers import progress
from relayq.runtime.executor import Port

# With no budget from the user, an error up to TOLERATED is left alone. Otherwise the guard spends up to
# FLOAT_SHARE of the multiply-adds to get it under GOAL, and whatever it takes to get it under LIMIT.
GOAL = 0.07
TOLERATED = 0.1
LIMIT = 0.2
FLOAT_SHARE = 0.1
# Toward GOAL, a layer must account for this much of the noise to be worth its time in float.
WORTHWHILE = 0.05
# Reading or writing a float costs about as much time as this many multiply-adds.
MOVE_COST = 16
SEARCH_SAMPLES = 8
# By chance alone, the kernels' error may be this many times the simulation's.
AGREEMENT = 1.25
# For the speed of 8-bit weights, the error may grow by this factor. So many layers are tried one by one.
WEIGHT_ONLY_SLACK, WEIGHT_ONLY_TRIALS = 1.05, 4
# Rounding an input to 16 bits pays from so many products for each value that is rounded.
WEIGHT_ONLY_SIZE = 128
# The time that such a layer loses, as a share of what it would lose in float. With few pixels it mostly waits
# for its weights, which are no larger than before.
WEIGHT_ONLY_PRICE, FEW_PIXELS, FEW_PIXELS_PRICE = 1 / 3, 8, 0.1
# How the layer table's reason starts for a layer that the guard kept in float.
REASON = "guard"

Compiled = Callable[..., Sequence[np.ndarray]]


@dataclass
class Guard:
    """Layers are named by their `order`. `reference` has the float values of what is judged, for `samples`.

    Verdicts come from the integer kernels that will ship. The search tries its many candidates on the float
    simulation, which needs no compiling, unless its choice then fails on those kernels.
    """

    network: Network
    decisions: Decisions
    probes: Probes
    samples: Sequence[Sample]
    reference: Outputs
    fits: Mapping[Place, LayerFit]

    def __post_init__(self) -> None:
        self._verdicts: dict[tuple[frozenset[int], frozenset[int], bool], Verdict] = {}
        self._on_kernels = True
        self.layers: dict[int, list[QuantizedLayer]] = defaultdict(list)
        for layer in self.network.layers:
            self.layers[layer.order].append(layer)
        self._trials = iter(progress(itertools.count(), "Guarding"))

    @property
    def budget(self) -> float | None:
        """The relative error that the result is held to, if that is how it is judged."""
        config = self.network.config
        return config.max_error or (None if config.metric else LIMIT)

    @property
    def _tolerated(self) -> float:
        """In another runtime a float layer also splits the 8-bit kernels around it, so fewer are worth it."""
        return LIMIT if self.network.graph.attrs.get(FOR_RUNTIMES) else TOLERATED

    def choose(self) -> dict[int, str]:
        """The layers whose inputs are to stay in float, and why. It sets the decisions' `weight_only`."""
        config = self.network.config
        has_budget = config.max_error is not None or config.metric is not None
        if not has_budget and not (config.guard and all(map(_has_default_numerics, self.network.layers))):
            return {}
        search = self._by_users_budget if has_budget else self._by_default
        if self._meets_users_budget(()) if has_budget else self.error(()) <= self._tolerated:
            return {}
        self._on_kernels = False
        raised = search()
        simulated = self.error(raised)
        self._on_kernels = True
        tolerated = min(max(self._tolerated, AGREEMENT * simulated), LIMIT)
        if not (self._meets_users_budget(raised) if has_budget else self.error(raised) <= tolerated):
            raised = search()
        if not raised:
            return {}
        self._keep_weights_in_8_bits(raised, has_budget)
        total = sum(self._noise.values()) or 1
        reasons = {
            order: f"{REASON}: it caused {self._noise[order] / total:.0%} of the error" for order in raised
        }
        return reasons | {order: f"{reasons[order]}; {WEIGHT_ONLY}" for order in self.decisions.weight_only}

    def _keep_weights_in_8_bits(self, raised: Sequence[int], has_budget: bool) -> None:
        """Where the error came from a layer's input, its weights may stay 8-bit, at twice float's speed."""
        if self.network.graph.attrs.get(FOR_RUNTIMES):
            return
        limit = min(max(GOAL, WEIGHT_ONLY_SLACK * self.error(raised)), max(LIMIT, self.error(raised)))
        suited = [
            x
            for order in raised
            for x in self.layers[order]
            if len(self.layers[order]) == 1 and _suits_weight_only(x)
        ]
        suited.sort(key=lambda layer: -self._macs[layer.order])
        weights = {layer.order: without_data(layer, None) for layer in suited}
        singles = [[order] for order in weights][:WEIGHT_ONLY_TRIALS]
        for orders in (list(weights), *singles):
            before = self.decisions.weight_only
            self.decisions.weight_only = before | {order: weights[order] for order in orders}
            if not (self._meets_users_budget(raised) if has_budget else self.error(raised) <= limit):
                self.decisions.weight_only = before

    def verdict(self, raised: Collection[int]) -> Verdict:
        """With these layers in float."""
        key = frozenset(raised), frozenset(self.decisions.weight_only), self._on_kernels
        if key not in self._verdicts:
            self._verdicts[key] = self._judged(self._model(raised), len(self.samples))
        return self._verdicts[key]

    def error(self, raised: Collection[int]) -> float:
        return self.verdict(raised).error

    def _by_users_budget(self) -> list[int]:
        return [] if self._meets_users_budget(()) else self._search(self._ranked, self._meets_users_budget)

    def _by_default(self) -> list[int]:
        if self.error(()) <= self._tolerated:
            return []
        spare = FLOAT_SHARE * sum(self._macs.values())
        remaining = max(sum(self._noise.values()), GOAL**2)
        affordable = []
        for order in self._ranked:
            if self._price(order) <= spare and self._noise[order] >= WORTHWHILE * remaining:
                affordable.append(order)
                spare -= self._price(order)
                remaining = max(remaining - self._noise[order], GOAL**2)
        reached = self.error(affordable)
        if reached > LIMIT:
            return self._search(self._ranked, lambda raised: self.error(raised) <= LIMIT)
        goal = min(max(GOAL, reached * 1.03), LIMIT)
        if self.error(()) <= goal:
            return []
        return self._search(affordable, lambda raised: self.error(raised) <= goal)

    def _price(self, order: int) -> float:
        """The multiply-adds that cost as much time in float as this layer will, once it is out of 8 bits."""
        (layer, *others), macs = self.layers[order], self._macs[order]
        if others or not _suits_weight_only(layer) or self.network.graph.attrs.get(FOR_RUNTIMES):
            return macs
        waits_for_weights = typical(math.prod(layer.node.shape[:-1])) <= FEW_PIXELS
        return macs * (FEW_PIXELS_PRICE if waits_for_weights else WEIGHT_ONLY_PRICE)

    def _search(self, ranked: Sequence[int], enough: Callable[[Sequence[int]], bool]) -> list[int]:
        return cheapest(ranked, self._cost, enough)

    def _meets_users_budget(self, raised: Sequence[int]) -> bool:
        config = self.network.config
        if config.max_error is not None and self.error(raised) > config.max_error:
            return False
        # The slack forgives the rounding of the subtraction, where the drop is exactly the one allowed.
        return not config.metric or self._float_score - self._score(raised) <= config.max_drop + 1e-9

    @cached_property
    def _float_score(self) -> float:
        return self._score(None)

    def _score(self, raised: Collection[int] | None) -> float:
        """None is for the float network."""
        assert self.network.config.metric
        choices = self.probes.choices
        if choices.graph is choices.whole:
            model = self.probes.exact if raised is None else self._model(raised)
        else:
            in_float = dict.fromkeys(self.layers if raised is None else raised, "trial")
            model = self.probes.choosing(self.network.with_float(in_float), self.decisions)
        score = self.network.config.metric(_as_loaded(model, choices.whole))
        if not isinstance(score, int | float | np.number) or not math.isfinite(score):
            raise RelayqError(f"metric must return one finite number, higher for better, not {score!r}.")
        return float(score)

    @cached_property
    def _noise(self) -> dict[int, float]:
        local = {
            order: sum(self.fits[layer.place].alone.relative ** 2 for layer in layers)
            for order, layers in self.layers.items()
        }
        count = -(-SEARCH_SAMPLES // self.samples[0].size)

        def measure(only: Sequence[int]) -> float:
            return self._judged(self.probes.simulating(self.network, self.decisions, only), count).error ** 2

        total = self.error(())
        return apportion(
            local, measure, total**2, min(self.network.config.max_error or GOAL, total) ** 2 / 16
        )

    @cached_property
    def _macs(self) -> dict[int, int]:
        return {
            order: sum(typical(layer.info.macs) for layer in layers) for order, layers in self.layers.items()
        }

    @cached_property
    def _cost(self) -> dict[int, float]:
        def moved(layer: QuantizedLayer) -> int:
            return typical(layer.node.size + sum(x.size for x in layer.node.inputs))

        return {
            order: self._macs[order] + MOVE_COST * sum(map(moved, self.layers[order]))
            for order in self.layers
        }

    @cached_property
    def _ranked(self) -> list[int]:
        """The most noise for the least time first."""
        return sorted(self.layers, key=lambda order: -self._noise[order] / self._cost[order])

    def _model(self, raised: Collection[int]) -> Compiled:
        network = self.network.with_float(dict.fromkeys(raised, "trial"))
        return (self.probes.shipping if self._on_kernels else self.probes.simulating)(network, self.decisions)

    def _judged(self, model: Compiled, count: int) -> Verdict:
        next(self._trials)
        try:
            outputs = list(run_on(self.samples[:count], model))
        except BadValue:
            return Verdict(WORST)
        judge = self.network.judge
        exact, found = (
            [
                list(map(sample.unpadded, values, judge.tensors))
                for sample, values in zip(self.samples, each, strict=False)
            ]
            for each in (self.reference[:count], outputs)
        )
        return judge.verdict(exact, found)


def _suits_weight_only(layer: QuantizedLayer) -> bool:
    if not layer.has_filters or layer.groups > 1:
        return False
    filters, *depth = layer.node.inputs[1].shape
    return min(filters, math.prod(depth)) >= WEIGHT_ONLY_SIZE


def _has_default_numerics(layer: QuantizedLayer) -> bool:
    """A user who picks fewer bits or a calibrator has chosen its error too, unless they give a budget."""
    options = layer.options
    automatic = options.calibrate_mode in ("auto", "dynamic") and options.range_factor == 1
    return automatic and options.nbit_input == options.nbit_weight == 8


def _as_loaded(compiled: Compiled, graph: Graph) -> Callable[..., Any]:
    """What the user's metric is given. It is called as a loaded module is."""
    inputs = graph.inputs

    def model(*arrays: Any, **named: Any) -> np.ndarray | tuple[np.ndarray, ...]:
        given = {**{node.name: array for node, array in zip(inputs, arrays, strict=False)}, **named}
        expected = {node.name: node.shape for node in inputs}
        found = {name: np.shape(array) for name, array in given.items()}
        has_ranks = found.keys() == expected.keys() and all(len(found[x]) == len(expected[x]) for x in found)
        values = bind(expected.values(), map(found.__getitem__, expected)) if has_ranks else {}
        if found != at(expected, values) or len(arrays) + len(named) != len(inputs):
            raise RelayqError(f"metric called the model with inputs {found}, but it takes {expected}.")
        ordered = tuple(np.ascontiguousarray(given[node.name], node.dtype) for node in inputs)
        outputs = compiled(*ordered)[: len(graph.outputs)]
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    model.inputs = tuple(Port(x.name, x.shape, x.dtype) for x in inputs)  # type: ignore[attr-defined]
    return model
