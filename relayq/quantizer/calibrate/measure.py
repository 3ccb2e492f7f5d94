"""Run the finished simulation once more, and put what is known of each layer into `LayerFindings`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from relayq.numerics.error import sqnr_db
from relayq.quantizer.calibrate.activations import Static
from relayq.quantizer.calibrate.decisions import Decisions
from relayq.quantizer.calibrate.fit import FloatRun, LayerFit
from relayq.quantizer.calibrate.input_rows import InputRows
from relayq.quantizer.calibrate.network import Network, Place, QuantizedLayer
from relayq.quantizer.calibrate.probe import Probe
from relayq.quantizer.calibrate.statistics import Statistics
from relayq.quantizer.findings import InputFindings, LayerFindings
from relayq.quantizer.runner import Sample
from relayq.quantizer.workers import progress

BINS = 64


def accumulated_sqnr(
    network: Network, probe: Probe, samples: Sequence[Sample], fits: Mapping[Place, LayerFit]
) -> dict[Place, float]:
    """The SQNR that has accumulated at each of the network's layers."""
    decisions = probe.decisions

    def as_multiplied(layer: QuantizedLayer, operand: int, x: np.ndarray) -> np.ndarray:
        return decisions.operands[layer.place][operand].snap(x) if layer.place in probe.layers else x

    input_rows = InputRows(network, samples, as_multiplied)
    for _ in progress(probe.run(samples, input_rows.watch), "Simulating", len(samples)):
        pass
    accumulated = {}
    for layer in network.layers:
        fit = fits[layer.place]
        if fit.reference is None:
            accumulated[layer.place] = fit.alone.sqnr_db
            continue
        weights = decisions.weights.get(layer.place) if layer.place in probe.layers else None
        output = input_rows.product(layer, weights.values if weights else layer.weights)
        if weights and weights.correction is not None:
            output += weights.correction.reshape(layer.groups, 1, -1)
        accumulated[layer.place] = sqnr_db(fit.reference, output)
    return accumulated


def layer_findings(
    layer: QuantizedLayer,
    decisions: Decisions,
    fit: LayerFit,
    accumulated: float,
    statistics: Statistics,
    unseen: FloatRun,
) -> LayerFindings:
    if layer.operands:
        tensor = statistics.tensors[layer.operands[0]]
        values, extremes = np.concatenate([[], *unseen.values[layer.operands[0]]]), (tensor.low, tensor.high)
    else:  # A table has no input to round, so its own values are shown.
        assert layer.weights is not None
        values = layer.weights.flat[:: max(layer.weights.size // 2**15, 1)]
        extremes = float(layer.weights.min()), float(layer.weights.max())
    low, high = extremes if extremes[0] < extremes[1] else (0.0, 1.0)
    counts = tuple(np.histogram(values.astype(np.float64), BINS, (low, high))[0].tolist())
    data = decisions.data(layer)
    if isinstance(data, Static):
        clip, scale = data.grid.range, data.grid.scale
        limits = float(clip.low.min()), float(clip.high.max()), float(scale.max() / scale.min())
    else:
        limits = low, high, 1.0
    seen = InputFindings(low, high, counts, *limits, bits=layer.options.nbit_input)
    return LayerFindings(layer.order, fit.alone.sqnr_db, accumulated, seen)
