"""Fit each layer to the data: clipping, weight rounding and bias, each kept only if held-back rows agree."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from relayq.numerics import ErrorMeter, InputMoments, Range
from relayq.quantizer.calibrate.activations import Static
from relayq.quantizer.calibrate.decisions import Decisions
from relayq.quantizer.calibrate.input_rows import InputRows
from relayq.quantizer.calibrate.network import Network, Place, QuantizedLayer
from relayq.quantizer.calibrate.probe import Probe
from relayq.quantizer.calibrate.samples import Samples
from relayq.quantizer.calibrate.weights import Weights, as_matrices, nearest, with_feedback, without_data
from relayq.quantizer.runner import Sample
from relayq.quantizer.workers import for_each, progress


@dataclass(frozen=True)
class LayerFit:
    """`reference` is the float layer's output for the held-back rows, and `alone` its error in 8 bits."""

    reference: np.ndarray | None
    alone: ErrorMeter


class FloatRun:
    """The float network on a few samples, once the ranges are known: its outputs and its layers' rows."""

    def __init__(
        self, network: Network, decisions: Decisions, probe: Probe, samples: Sequence[Sample]
    ) -> None:
        self.exact = InputRows(network, samples)
        self.rounded = InputRows(
            network, samples, lambda layer, i, x: decisions.operands[layer.place][i].snap(x)
        )
        self.values: dict[Place, list[np.ndarray]] = {place: [] for place in network.tensors}
        self._values_each = 2**15 // len(samples)
        self.outputs = list(progress(probe.run(samples, self._watch), "Checking", len(samples)))

    def _watch(self, sample: Sample, place: Place, x: np.ndarray) -> None:
        if place in self.values:
            self.exact.watch(sample, place, x)
            self.rounded.watch(sample, place, x)
            self.values[place].append(x.ravel()[sample.choose(place, x.size, self._values_each)])


def fit_layers(
    network: Network, decisions: Decisions, moments: dict[Place, InputMoments], probe: Probe, samples: Samples
) -> tuple[dict[Place, LayerFit], FloatRun]:
    """Add the weights to `decisions`. The moments are used up, to free their memory."""

    def look() -> tuple[FloatRun, FloatRun]:
        seen = FloatRun(network, decisions, probe, samples.revisited)
        return seen, FloatRun(network, decisions, probe, samples.held_back) if samples.held_back else seen

    seen, unseen = look()
    if any(layer.options.learn_clipping for layer in network.layers):
        _learn_clipping(network, decisions, seen.exact, unseen.exact)
        seen, unseen = look()

    def fit(layer: QuantizedLayer) -> tuple[Weights | None, LayerFit]:
        if layer.has_filters:
            return _fit(layer, decisions, moments.pop(layer.place), seen, unseen)
        weights = None if layer.weights is None else without_data(layer, None)
        return weights, _measure(layer, weights, unseen)

    fitted = for_each(fit, network.layers, "Rounding weights")
    decisions.weights = {layer.place: weights for layer, (weights, _) in fitted.items() if weights}
    return {layer.place: found for layer, (_, found) in fitted.items()}, unseen


def _fit(
    layer: QuantizedLayer, decisions: Decisions, moments: InputMoments, seen: FloatRun, unseen: FloatRun
) -> tuple[Weights, LayerFit]:
    assert layer.weights is not None
    exact = as_matrices(layer, layer.weights)
    reference, rows = unseen.exact.rows(layer) @ exact, unseen.rounded.rows(layer)
    if not (reference.size and seen.exact.rows(layer).size):  # Too few samples reach it to check a fit.
        weights = without_data(layer, decisions.data(layer))
        return weights, LayerFit(
            reference, ErrorMeter().add(reference, rows @ as_matrices(layer, weights.values))
        )
    drift = _trusted_mean(seen.rounded.rows(layer) - seen.exact.rows(layer))
    mean = moments.mean[:, None] * _trust(moments.count)
    roundings = [nearest(layer, decisions.data(layer))]
    if layer.options.error_feedback:
        roundings.append(with_feedback(layer, roundings[0], moments))
    candidates = []
    for weights in roundings:
        matrices = as_matrices(layer, weights.values)
        output = rows @ matrices
        candidates.append((ErrorMeter().add(reference, output), weights))
        if layer.options.bias_correction:
            correction = mean @ (exact - matrices) - drift @ matrices
            corrected = replace(weights, correction=correction.ravel())
            candidates.append((ErrorMeter().add(reference, output + correction), corrected))
    error, weights = min(candidates, key=lambda candidate: candidate[0].noise)
    return weights, LayerFit(reference, error)


def _trust(rows: int) -> float:
    """The mean of a few rows is mostly chance."""
    return rows / (rows + 4)


def _trusted_mean(rows: np.ndarray) -> np.ndarray:
    return rows.mean(axis=1, keepdims=True) * _trust(rows.shape[1])


def _measure(layer: QuantizedLayer, weights: Weights | None, unseen: FloatRun) -> LayerFit:
    """The error of a layer that has nothing to fit: a table, a recurrence, or a batched matmul."""
    exact, rounded = layer.weights, weights.values if weights else None
    if not layer.operands:
        assert exact is not None and rounded is not None
        step = max(exact.size // 2**20, 1)
        return LayerFit(None, ErrorMeter().add(exact[::step], rounded[::step]))
    reference = unseen.exact.product(layer, exact)
    return LayerFit(reference, ErrorMeter().add(reference, unseen.rounded.product(layer, rounded)))


def _learn_clipping(network: Network, decisions: Decisions, seen: InputRows, unseen: InputRows) -> None:
    """Refine each shared range against the output error of all the layers that read it."""
    readers: dict[Static, list[QuantizedLayer]] = {}
    for layer in network.layers:
        data = decisions.data(layer)
        if (
            layer.has_filters
            and isinstance(data, Static)
            and seen.rows(layer).size
            and unseen.rows(layer).size
        ):
            readers.setdefault(data, []).append(layer)
    for start, layers in progress(readers.items(), "Learning ranges"):
        if any(layer.options.learn_clipping for layer in layers):
            learned = _descend(start, layers, seen)
            if _output_error(learned, layers, unseen) < _output_error(start, layers, unseen):
                decisions.operands.update({layer.place: (learned,) for layer in layers})


def _descend(rounding: Static, layers: list[QuantizedLayer], input_rows: InputRows) -> Static:
    """A pattern search on the two bounds. Rounding error is a staircase, with no gradient to follow."""
    error = _output_error(rounding, layers, input_rows)
    for step in (2, 2, 2**0.5, 2**0.25, 2**0.125, 2**0.0625):
        for low, high in ((1, 1 / step), (1 / step, 1), (1, step), (step, 1)):
            trial = Static(Range(rounding.bounds.low * low, rounding.bounds.high * high), rounding.scheme)
            if (trial_error := _output_error(trial, layers, input_rows)) < error:
                rounding, error = trial, trial_error
    return rounding


def _output_error(rounding: Static, layers: list[QuantizedLayer], input_rows: InputRows) -> float:
    total = 0.0
    for layer in layers:
        assert layer.weights is not None
        rows, taps = input_rows.rows(layer), layer.node.attrs["window"].taps
        shape = (layer.groups, 1, -1)
        bounds = (np.repeat(bound, taps).reshape(shape) if bound.ndim else bound for bound in rounding.bounds)
        error = rounding.scheme.grid(Range(*bounds)).snap(rows) - rows
        total += float(np.square(error @ as_matrices(layer, layer.weights), dtype=np.float64).mean())
    return total
