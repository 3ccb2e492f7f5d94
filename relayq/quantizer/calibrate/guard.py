"""The guard: check the result against float, and keep in float the cheapest layers that mend it."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from relayq.errors import RelayqError
from relayq.graph.node import Graph
from relayq.graph.sizes import at, bind
from relayq.kernels.jit import BadValue
from relayq.numerics.error import WORST
from relayq.passes.marks import FOR_RUNTIMES
from relayq.quantizer.calibrate.decisions import WEIGHT_ONLY, Decisions
from relayq.quantizer.calibrate.fit import LayerFit
from relayq.quantizer.calibrate.judging import Outputs, Verdict
from relayq.quantizer.calibrate.network import Network, Place, QuantizedLayer
from relayq.quantizer.calibrate.prices import Prices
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
# Then, down to an error of FLOOR, it takes bargains: layers that cause BARGAIN times the share of the noise
# that they would add to the time, for up to BARGAIN_TIME in all.
FLOOR, BARGAIN, BARGAIN_TIME = 0.03, 5, 0.1
# A network with more multiply-adds a sample takes long to search. It is searched only past TOLERATED.
QUICK_TO_SEARCH = 1.5e9
# A smaller share of the noise cannot be told from chance.
NOTICEABLE = 0.02
SEARCH_SAMPLES = 8
# By chance alone, the kernels' error may be this many times the simulation's.
AGREEMENT = 1.25
# For the speed of 8-bit weights, the error may grow by this factor. So many layers are tried one by one.
WEIGHT_ONLY_SLACK, WEIGHT_ONLY_TRIALS = 1.05, 4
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
        self._is_for_runtimes = bool(self.network.graph.attrs.get(FOR_RUNTIMES))
        self.prices = Prices(self.layers, may_keep_weights=not self._is_for_runtimes)
        self._noises: dict[frozenset[int], dict[int, float]] = {}
        self._trials = iter(progress(itertools.count(), "Guarding"))

    @property
    def budget(self) -> float | None:
        """The relative error that the result is held to, if that is how it is judged."""
        config = self.network.config
        return config.max_error or (None if config.metric else LIMIT)

    @property
    def _tolerated(self) -> float:
        """In another runtime a float layer also splits the 8-bit kernels around it, so fewer are worth it."""
        return LIMIT if self._is_for_runtimes else TOLERATED

    def choose(self) -> dict[int, str]:
        """The layers whose inputs are to stay in float, and why. It sets the decisions' `weight_only`."""
        config = self.network.config
        has_budget = config.max_error is not None or config.metric is not None
        if not has_budget and not (config.guard and all(map(_has_default_numerics, self.network.layers))):
            return {}
        raised = self._needed(has_budget)
        if not has_budget and self._seeks_bargains(raised):
            raised += self._bargains(raised)
        if not raised:
            return {}
        total = sum(self._noise.values()) or 1
        reasons = {
            order: f"{REASON}: it caused {self._noise[order] / total:.0%} of the error" for order in raised
        }
        return reasons | {order: f"{reasons[order]}; {WEIGHT_ONLY}" for order in self.decisions.weight_only}

    def _needed(self, has_budget: bool) -> list[int]:
        """The layers without which the error is past the user's budget, or past what is tolerated."""
        search = self._by_users_budget if has_budget else self._toward_goal
        if self._meets_users_budget(()) if has_budget else self.error(()) <= self._tolerated:
            return []
        with self._simulated():
            raised = search()
            simulated = self.error(raised)
        tolerated = min(max(self._tolerated, AGREEMENT * simulated), LIMIT)
        if not (self._meets_users_budget(raised) if has_budget else self.error(raised) <= tolerated):
            raised = search()
        limit = min(max(GOAL, WEIGHT_ONLY_SLACK * self.error(raised)), max(LIMIT, self.error(raised)))
        self._keep_weights_in_8_bits(
            raised, lambda: self._meets_users_budget(raised) if has_budget else self.error(raised) <= limit
        )
        return raised

    @contextmanager
    def _simulated(self) -> Iterator[None]:
        self._on_kernels = False
        yield
        self._on_kernels = True

    def _keep_weights_in_8_bits(self, raised: Sequence[int], is_acceptable: Callable[[], bool]) -> None:
        """Where the error came from a layer's input, its weights may stay 8-bit, at twice float's speed."""
        suited = sorted(self.prices.weight_only.intersection(raised), key=lambda x: (-self.prices.macs[x], x))
        weights = {order: without_data(self.layers[order][0], None) for order in suited}
        singles = [[order] for order in weights][:WEIGHT_ONLY_TRIALS]
        for orders in (list(weights), *singles):
            before = self.decisions.weight_only
            self.decisions.weight_only = before | {order: weights[order] for order in orders}
            if not is_acceptable():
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

    def _toward_goal(self) -> list[int]:
        if self.error(()) <= self._tolerated:
            return []
        spare = FLOAT_SHARE * sum(self.prices.macs.values())
        remaining = max(sum(self._noise.values()), GOAL**2)
        affordable = []
        for order in self._ranked:
            if self.prices.float_macs(order) <= spare and self._noise[order] >= WORTHWHILE * remaining:
                affordable.append(order)
                spare -= self.prices.float_macs(order)
                remaining = max(remaining - self._noise[order], GOAL**2)
        reached = self.error(affordable)
        if reached > LIMIT:
            return self._search(self._ranked, lambda raised: self.error(raised) <= LIMIT)
        goal = min(max(GOAL, reached * 1.03), LIMIT)
        if self.error(()) <= goal:
            return []
        return self._search(affordable, lambda raised: self.error(raised) <= goal)

    def _seeks_bargains(self, raised: Sequence[int]) -> bool:
        is_quick = sum(self.prices.macs.values()) <= QUICK_TO_SEARCH * self.samples[0].size
        return not self._is_for_runtimes and bool(is_quick or raised) and self.error(raised) > FLOOR

    def _bargains(self, raised: Sequence[int]) -> list[int]:
        """Further layers, which cause much of the remaining error and take little time."""
        with self._simulated():
            noise, slowdown = self._noise_without(frozenset(raised)), self.prices.slowdown
        before = self.error(raised)
        remaining, spent, chosen = max(sum(noise.values()), before**2), 0.0, []
        for order in sorted(noise, key=lambda order: -noise[order] / slowdown(order)):
            is_bargain = noise[order] >= max(BARGAIN * slowdown(order), NOTICEABLE) * remaining
            if is_bargain and spent + slowdown(order) <= BARGAIN_TIME and remaining > FLOOR**2:
                chosen.append(order)
                remaining, spent = remaining - noise[order], spent + slowdown(order)
        # The shares were measured on few samples, so the whole must keep half of what they promise.
        limit = before * math.sqrt(1 - BARGAIN / 2 * spent)
        after = self.error([*raised, *chosen])
        if after > limit:
            return []
        limit = min(limit, WEIGHT_ONLY_SLACK * after)
        self._keep_weights_in_8_bits(chosen, lambda: self.error([*raised, *chosen]) <= limit)
        return chosen

    def _search(self, ranked: Sequence[int], enough: Callable[[Sequence[int]], bool]) -> list[int]:
        return cheapest(ranked, self.prices.cost, enough)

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

    @property
    def _noise(self) -> dict[int, float]:
        return self._noise_without(frozenset())

    def _noise_without(self, raised: frozenset[int]) -> dict[int, float]:
        """The noise power that each of the other layers causes, with these in float."""
        if raised not in self._noises:
            self._noises[raised] = self._apportioned(raised)
        return self._noises[raised]

    def _apportioned(self, raised: frozenset[int]) -> dict[int, float]:
        local = {
            order: sum(self.fits[layer.place].alone.relative ** 2 for layer in layers)
            for order, layers in self.layers.items()
            if order not in raised
        }
        count = -(-SEARCH_SAMPLES // self.samples[0].size)

        def measure(only: Sequence[int]) -> float:
            return self._judged(self.probes.simulating(self.network, self.decisions, only), count).error ** 2

        total = self.error(raised)
        return apportion(
            local, measure, total**2, min(self.network.config.max_error or GOAL, total) ** 2 / 16
        )

    @cached_property
    def _ranked(self) -> list[int]:
        """The most noise for the least time first."""
        return sorted(self.layers, key=lambda order: -self._noise[order] / self.prices.cost[order])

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
