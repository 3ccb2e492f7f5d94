"""What one pass over the dataset gathers: the ranges of tensors, and the moments of layers' inputs."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from relayq.config import LayerOptions
from relayq.numerics import Calibrator, InputMoments, Range, Scheme, make_calibrator
from relayq.numerics.channel_ranges import ChannelRanges, Reader, channel_extremes
from relayq.numerics.look_alikes import group_look_alikes
from relayq.passes.attention import are_scores
from relayq.quantizer.calibrate.activations import Dynamic, Rounding, Static, scheme_of
from relayq.quantizer.calibrate.decisions import Decisions
from relayq.quantizer.calibrate.input_rows import row_width, rows_of
from relayq.quantizer.calibrate.network import MarkedTensor, Network, Place, QuantizedLayer
from relayq.quantizer.calibrate.probe import Outputs, Probe
from relayq.quantizer.calibrate.samples import Samples
from relayq.quantizer.calibrate.weights import method_options
from relayq.quantizer.runner import Sample
from relayq.quantizer.workers import for_each, progress

TYPICAL_PIXELS = 192
# Greater values count as infinite: they are masks or overflows, and sums of their squares would not fit.
LARGEST = 1e15
# A tensor of this many floats stays in cache, so rounding it saves no time unless a layer multiplies it.
FITS_IN_CACHE = 2**17
# Look-alikes are sought among this many samples, if each has at least that many values.
COMPARED_SAMPLES, RICH_SAMPLE = 192, 1024


class Recipe(NamedTuple):
    """How a range is found. The readers of a tensor that have the same recipe share one 8-bit copy."""

    method: object
    scheme: Scheme
    per_channel: bool
    factor: float
    options: tuple[tuple[str, float], ...]

    @staticmethod
    def of(options: LayerOptions, scheme: Scheme, per_channel: bool) -> Recipe:
        method = options.calibrate_mode
        wanted = method == "auto" if options.per_channel_input is None else options.per_channel_input
        own = tuple(method_options(method, options).items())
        return Recipe(method, scheme, per_channel and wanted, options.range_factor, own)

    @staticmethod
    def of_operand(layer: QuantizedLayer, operand: int) -> Recipe:
        return Recipe.of(layer.options, scheme_of(layer, operand), per_channel=layer.has_filters)

    def calibrator(self) -> Calibrator:
        return make_calibrator(
            self.method,  # type: ignore[arg-type]
            axis=-1 if self.per_channel else None,
            bits=self.scheme.bits,
            signed=self.scheme.signed,
            **dict(self.options),
        )


class TensorDigest(NamedTuple):
    """What is kept of one batch of a tensor until its turn comes. `values` is empty if nothing needs it."""

    extremes: np.ndarray
    pixels: int
    typical: np.ndarray
    values: np.ndarray


class TensorStatistics:
    def __init__(self, tensor: MarkedTensor, recipes: set[Recipe]) -> None:
        self.tensor = tensor
        self.finite = True
        self.size = 0
        """The most values that it had in a call."""
        self.has_range = False
        """Whether any sample that is not held back has reached it."""
        self.low = self.high = 0.0
        self.channels = ChannelRanges(tensor.channels)
        self._compared: dict[int, np.ndarray] = {}
        self.calibrators = {r: r.calibrator() for r in recipes if r.method not in ("auto", "dynamic")}

    def collect(self, digest: TensorDigest, sample: Sample, for_ranges: bool) -> None:
        below, above = digest.extremes.max(axis=(0, 2))
        self.finite &= bool(below < LARGEST and above < LARGEST)
        if not self.finite:
            return
        self.low, self.high = min(self.low, -float(below)), max(self.high, float(above))
        if for_ranges:
            self.has_range = True
            self.channels.keep_typical(digest.typical)
            self.channels.collect(digest.extremes, digest.pixels)
            for calibrator in self.calibrators.values():
                calibrator.collect(digest.values)
            self._compared[sample.seed] = digest.extremes
            if len(self._compared) > max(COMPARED_SAMPLES // sample.size, 1):
                del self._compared[min(self._compared)]

    @cached_property
    def compared(self) -> np.ndarray:
        """The extremes of some samples: the same ones for each tensor, in whichever order they came."""
        return np.concatenate([self._compared.pop(seed) for seed in sorted(self._compared)])

    def rounding(self, recipe: Recipe, readers: list[QuantizedLayer]) -> Static:
        if recipe in self.calibrators:
            bounds = (np.asarray(bound, np.float32) for bound in self.calibrators[recipe].compute())
            found = Range(*(bound.ravel() if bound.size > 1 else bound.reshape(()) for bound in bounds))
        else:
            views = [
                Reader.of(layer.weights, layer.groups, layer.options.nbit_weight)
                for layer in readers
                if layer.weights is not None and layer.has_filters
            ]
            if self.tensor.has_other_readers or not views:
                views.append(Reader(np.ones(self.tensor.channels)))
            found = self.channels.compute(recipe.scheme, views, recipe.per_channel)
        return Static(found.scaled(recipe.factor), recipe.scheme)


class Statistics:
    """Neither ranges nor moments see the samples that are held back, so those stand for unseen data."""

    def __init__(self, network: Network, probe: Probe, samples: Samples) -> None:
        self._network, self._samples = network, samples
        self._stored = Recipe.of(network.config, Scheme(network.config.nbit_input, signed=False), True)
        self.tensors = {
            place: TensorStatistics(tensor, set(self._recipes(place)))
            for place, tensor in network.tensors.items()
        }
        self.moments = {
            layer.place: InputMoments(layer.groups, row_width(layer) // layer.groups)
            for layer in network.layers
            if layer.has_filters
        }
        for _ in progress(self._runs(probe), "Calibrating", samples.expected):
            pass
        self.groups = self._regroup()

    def _regroup(self) -> int:
        """Count look-alikes as one sample in each range.

        Returns the number of groups, or 0 if none are found.
        """
        first, finite = (
            self._samples.revisited[0],
            [x for x in self.tensors.values() if x.finite and x.has_range],
        )
        if not finite or sum(array.size for array in first.arrays) < RICH_SAMPLE * first.size:
            return 0
        count = max(len(x.compared) for x in finite)
        by_sample = [x for x in finite if len(x.compared) == count]
        groups = group_look_alikes([x.compared.reshape(count, -1) for x in by_sample])
        if groups is None:
            return 0
        for statistics in by_sample:
            statistics.channels.regroup(statistics.compared, groups)
        return int(groups.max()) + 1

    def ranges(self, network: Network) -> Decisions:
        """The rounding of every marked tensor of `network`, which may have lost layers to float by now."""
        wanted = {
            (place, recipe): readers
            for place in network.tensors
            if place in self.tensors and self.tensors[place].finite and self.tensors[place].has_range
            for recipe, readers in self._recipes(place).items()
            if recipe.method != "dynamic" and (readers or self._is_worth_storing(place))
        }
        chosen = for_each(
            lambda key: self.tensors[key[0]].rounding(key[1], wanted[key]), wanted, "Choosing ranges"
        )
        decisions = Decisions(stored={key[0]: chosen[key] for key, readers in wanted.items() if not readers})
        for layer in network.layers:
            roundings: list[Rounding] = [
                chosen.get((place, Recipe.of_operand(layer, operand))) or Dynamic.of(layer, operand)
                for operand, place in enumerate(layer.operands)
            ]
            decisions.operands[layer.place] = tuple(roundings)
        return decisions

    def _is_worth_storing(self, place: Place) -> bool:
        """The size of an open tensor is known only once it has been seen.

        Attention's scores stay in cache however many they are, and rounding them does much harm.
        """
        tensor = self._network.tensors[place]
        if not tensor.required and are_scores(tensor.node, self._network.graph):
            return False
        return tensor.required or not tensor.node.is_open or self.tensors[place].size > FITS_IN_CACHE

    def _recipes(self, place: Place) -> dict[Recipe, list[QuantizedLayer]]:
        """Each 8-bit copy to make of a tensor, and the layers that multiply it."""
        tensor = self._network.tensors[place]
        if not tensor.readers:
            return {self._stored: []} if tensor.required or tensor.node.size > FITS_IN_CACHE else {}
        recipes: dict[Recipe, list[QuantizedLayer]] = {}
        for layer in tensor.readers:
            for operand, source in enumerate(layer.operands):
                if source == place:
                    recipes.setdefault(Recipe.of_operand(layer, operand), []).append(layer)
        return recipes

    def _runs(self, probe: Probe) -> Iterator[Outputs]:
        """The kept samples come last, once it is known which they are and how many there were."""
        samples = self._samples
        yield from probe.run(samples.stream(), partial(self._watch, 0, 1))
        # A small dataset makes up for it with more rows from each sample.
        watch = partial(
            self._watch, -(-TYPICAL_PIXELS // len(samples.revisited)), max(96 // samples.count, 1)
        )
        yield from probe.run(samples.kept, watch)

    def _watch(
        self, typical: int, boost: int, sample: Sample, place: Place, x: np.ndarray
    ) -> Callable[[], None] | None:
        statistics, held_back = self.tensors[place], sample in self._samples.held_back
        # The first axis counts samples, unless the network has mixed it with others.
        size, count = (sample.size, sample.count) if x.ndim > 1 and len(x) % sample.size == 0 else (1, 1)
        values = x.reshape(size, -1, statistics.tensor.channels)[:count]
        pixels = values.reshape(-1, statistics.tensor.channels)
        digest = TensorDigest(
            channel_extremes(values),
            values.shape[1],
            pixels[sample.choose(place, len(pixels), typical)],
            values[: count if statistics.calibrators else 0].copy(),
        )
        rows = {
            layer.place: rows_of(layer, x, sample, _rows_a_sample(layer) * sample.count * boost)
            for layer in statistics.tensor.readers
            if layer.has_filters and not held_back
        }

        def accumulate() -> None:
            statistics.size = max(statistics.size, size * digest.pixels * statistics.tensor.channels)
            statistics.collect(digest, sample, for_ranges=not held_back)
            for layer in rows if statistics.finite else ():
                self.moments[layer].add(rows[layer])

        return accumulate


def _rows_a_sample(layer: QuantizedLayer) -> int:
    return min(max(2**14 // row_width(layer), 32), 256)
