"""A few of the rows that each layer multiplies. On them a layer's error is a small matrix product away."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from relayq.graph.sizes import at, bind
from relayq.quantizer.calibrate.network import Network, Place, QuantizedLayer
from relayq.quantizer.calibrate.weights import as_matrices
from relayq.quantizer.runner import Sample

# Given a layer, one of its operands and that operand's values, the values to take rows from.
Transform = Callable[[QuantizedLayer, int, np.ndarray], np.ndarray]


def unchanged(layer: QuantizedLayer, operand: int, x: np.ndarray) -> np.ndarray:
    return x


def row_width(layer: QuantizedLayer) -> int:
    """The values that one output pixel reads, in all groups."""
    return layer.node.attrs["window"].taps * layer.node.inputs[0].shape[-1]


def rows_of(layer: QuantizedLayer, x: np.ndarray, sample: Sample, count: int) -> np.ndarray:
    """[groups, rows, channels of a group * taps]: what up to `count` output pixels read, padding included."""
    window = at(layer.node.attrs["window"], {**sample.sizes, **bind([layer.node.inputs[0].shape], [x.shape])})
    outputs = (len(x), *window.output(x.shape[1:-1]))
    chosen = sample.choose(layer.place, math.prod(outputs), count)
    pixels = x.reshape(-1, x.shape[-1])
    if window.taps == 1 and outputs == x.shape[:-1] and not window.padded:
        seen = pixels[chosen, None]
    else:
        index, *position = (axis[:, None] for axis in np.unravel_index(chosen, outputs))
        inside = np.ones((len(chosen), window.taps), bool)
        for axis, tap in enumerate(np.unravel_index(np.arange(window.taps), window.size)):
            place = (
                position[axis] * window.strides[axis] + tap * window.dilation[axis] - window.padding[axis][0]
            )
            inside &= (place >= 0) & (place < x.shape[axis + 1])
            index = index * x.shape[axis + 1] + place
        seen = pixels[index * inside]
        seen[~inside] = 0
    grouped = seen.reshape(len(chosen), window.taps, layer.groups, x.shape[-1] // layer.groups)
    return grouped.transpose(2, 0, 3, 1).reshape(layer.groups, len(chosen), row_width(layer) // layer.groups)


class InputRows:
    """The same rows whenever the same samples are watched, and about as many however few the samples are."""

    def __init__(self, network: Network, samples: Sequence[Sample], transform: Transform = unchanged) -> None:
        self._network, self._samples, self._transform = network, samples, transform
        self._parts: dict[tuple[Place, int, Sample], np.ndarray] = {}

    def watch(self, sample: Sample, place: Place, x: np.ndarray) -> None:
        tensor = self._network.tensors.get(place)
        for layer in tensor.readers if tensor else ():
            for operand, source in enumerate(layer.operands):
                if source == place and sample in self._sources(layer):
                    part = self._part(layer, operand, self._transform(layer, operand, x), sample)
                    self._parts[layer.place, operand, sample] = part

    def rows(self, layer: QuantizedLayer) -> np.ndarray:
        none = np.empty((layer.groups, 0, row_width(layer) // layer.groups), "float32")
        return np.concatenate([none, *self._all_parts(layer, 0)], axis=1)

    def product(self, layer: QuantizedLayer, weights: np.ndarray | None) -> np.ndarray:
        """The layer's output for these rows, [groups, rows, filters of a group], without its bias.

        Without constant filters it is flat, since each sample may have other sizes.
        """
        if layer.has_filters:
            assert weights is not None
            return self.rows(layer) @ as_matrices(layer, weights)
        data = self._all_parts(layer, 0)
        pairs = zip(
            data, self._all_parts(layer, 1) if weights is None else [weights] * len(data), strict=True
        )
        products = (
            rows @ filters.reshape(len(rows), -1, rows.shape[-1]).swapaxes(1, 2) for rows, filters in pairs
        )
        return np.concatenate([np.empty(0, "float32"), *(product.ravel() for product in products)])

    def _sources(self, layer: QuantizedLayer) -> Sequence[Sample]:
        """Without constant filters each sample brings its own, so only two are kept."""
        return self._samples if layer.has_filters else self._samples[:2]

    def _all_parts(self, layer: QuantizedLayer, operand: int) -> list[np.ndarray]:
        """Of the samples that reached the layer."""
        operands = range(len(layer.operands))
        reached = (
            x for x in self._sources(layer) if all((layer.place, i, x) in self._parts for i in operands)
        )
        return [self._parts[layer.place, operand, sample] for sample in reached]

    def _part(self, layer: QuantizedLayer, operand: int, x: np.ndarray, sample: Sample) -> np.ndarray:
        if layer.has_filters:
            total = min(max(2**18 // row_width(layer), 128), 2048)
            return rows_of(layer, x, sample, -(-total // len(self._samples)))
        if operand == 1:
            return x.copy()
        sets = len(x) if layer.node.inputs[1].rank > layer.node.rank else 1
        rows = x.reshape(sets, -1, x.shape[-1])
        return rows[:, sample.choose(layer.place, rows.shape[1], 32)]
