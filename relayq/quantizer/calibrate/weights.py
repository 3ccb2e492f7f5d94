"""A layer's weights in 8 bits: their scales, their rounding, and the correction of the bias."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from relayq.config import LayerOptions
from relayq.graph import build as b
from relayq.graph.node import Node
from relayq.numerics import Grid, InputMoments, Scheme, pairs, round_with_feedback, weight_range
from relayq.quantizer.calibrate.activations import Rounding, Static
from relayq.quantizer.calibrate.network import QuantizedLayer


@dataclass(frozen=True, eq=False)
class Weights:
    """The real weights are about `codes * scale / absorbed`.

    `absorbed` holds the input's scale for each channel, which the layer then divides its input by.
    `correction` is added to the layer's output.
    """

    codes: np.ndarray
    scale: np.ndarray
    absorbed: np.ndarray | None = None
    correction: np.ndarray | None = None

    def emit(self) -> Node:
        return b.dequantize(b.const(self.codes), self.scale)

    @cached_property
    def values(self) -> np.ndarray:
        """Float weights with the same effect."""
        values = self.codes * self.scale
        return values if self.absorbed is None else times_channels(values, 1 / self.absorbed)


def nearest(layer: QuantizedLayer, data: Rounding | None) -> Weights:
    """Each weight rounded to its nearest code, with the channel scales of a static input absorbed first."""
    assert layer.weights is not None
    absorbed = None
    if isinstance(data, Static) and data.grid.scale.ndim and layer.weights.shape[-1] > 1:
        absorbed = data.grid.scale
    exact = _absorbing(layer, absorbed)
    axis = exact.ndim - layer.node.rank if layer.node.op == "conv" else layer.node.attrs.get("axis", 0)
    options, scheme = layer.options, Scheme(layer.options.nbit_weight)
    bounds = weight_range(
        pairs.beside_sums(exact, scheme.qmax) if layer.is_summed_in_pairs else exact,
        options.weight_scale,
        axis=axis if options.per_channel_weight else None,
        bits=options.nbit_weight,
        signed=True,
        **method_options(options.weight_scale, options),
    )
    grid = scheme.grid(bounds)
    return Weights(_as_codes(layer, grid.quantize(exact)), grid.scale, absorbed)


def _as_codes(layer: QuantizedLayer, rounded: np.ndarray) -> np.ndarray:
    codes = rounded.astype(np.int8, order="C")
    return pairs.with_small_sums(codes) if layer.is_summed_in_pairs else codes


def method_options(method: object, options: LayerOptions) -> dict[str, float]:
    """The option that has the calibrator's own name, if it has one."""
    return {name: getattr(options, name) for name in ("percentile", "global_scale") if method == name}


def with_feedback(layer: QuantizedLayer, weights: Weights, moments: InputMoments) -> Weights:
    """Round again, so that the errors cancel on inputs with these moments."""
    covariance = moments.covariance(centred=layer.options.bias_correction)
    if weights.absorbed is not None:
        groups, blocks, width, _ = covariance.shape
        gain = np.repeat(1 / weights.absorbed.reshape(groups, -1), layer.node.attrs["window"].taps, axis=1)
        gain = np.pad(gain, ((0, 0), (0, blocks * width - gain.shape[1]))).reshape(groups, blocks, width)
        covariance *= gain[..., :, None]
        covariance *= gain[..., None, :]
    return _rounded(layer, weights, covariance, moments.damping)


def without_data(layer: QuantizedLayer, data: Rounding | None) -> Weights:
    """Feedback from what holds for most inputs: channels share a mean, and neighbouring pixels are alike."""
    weights = nearest(layer, data)
    if not (layer.has_filters and layer.options.error_feedback):
        return weights
    window, depth = layer.node.attrs["window"], weights.codes.shape[-1]
    taps = np.indices(window.size).reshape(len(window.size), window.taps).T * window.dilation
    alike = 0.8 ** np.linalg.norm(taps[:, None] - taps, axis=-1)
    channels = min(depth, max(64 // window.taps, 1))
    covariance = np.kron(np.eye(channels), alike) + 0.3
    return _rounded(layer, weights, covariance[None, None].astype(np.float32), 0.01)


def as_matrices(layer: QuantizedLayer, weights: np.ndarray) -> np.ndarray:
    """[groups, channels of a group * taps, filters of a group]: what the layer multiplies its rows by."""
    grouped = weights.reshape(layer.groups, len(weights) // layer.groups, -1, weights.shape[-1])
    return grouped.transpose(0, 3, 2, 1).reshape(layer.groups, -1, grouped.shape[1])


def _rounded(layer: QuantizedLayer, weights: Weights, covariance: np.ndarray, damping: float) -> Weights:
    shape, scheme = weights.codes.shape, Scheme(layer.options.nbit_weight)
    scale = np.broadcast_to(weights.scale.ravel(), shape[:1]).reshape(layer.groups, 1, -1)
    grid = Grid(scale, np.zeros((), np.float32), scheme.qmin, scheme.qmax)
    codes = round_with_feedback(
        as_matrices(layer, _absorbing(layer, weights.absorbed)), grid, covariance, damping
    )
    by_filter = codes.reshape(layer.groups, shape[-1], -1, scale.shape[-1]).transpose(0, 3, 2, 1)
    return replace(weights, codes=_as_codes(layer, by_filter.reshape(shape)))


def _absorbing(layer: QuantizedLayer, absorbed: np.ndarray | None) -> np.ndarray:
    assert layer.weights is not None
    return layer.weights if absorbed is None else times_channels(layer.weights, absorbed)


def times_channels(weights: np.ndarray, factors: np.ndarray) -> np.ndarray:
    """Multiply each weight by the factor of the input channel that it meets."""
    factors = factors.reshape(-1, 1, weights.shape[-1])
    return (weights.reshape(len(factors), -1, weights.shape[-1]) * factors).reshape(weights.shape)
