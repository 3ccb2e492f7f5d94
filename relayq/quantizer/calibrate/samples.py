"""One pass over the dataset, keeping a few batches for a second look.

Which batches are kept depends on their content and not on their order, so that the same data gives the
same model however it arrives.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from relayq.data import Images
from relayq.graph.sizes import Symbol
from relayq.quantizer.runner import Sample

HELD_BACK = 16
REVISITED = 8


class Samples:
    """Call `stream` once. When it ends, `revisited` and `held_back` are the batches that it kept.

    `expected` is how many samples there probably are, for the progress bar.
    """

    def __init__(self, dataset: Any, unread: Iterator[Sample]) -> None:
        # Data that does not fit the model is refused here, before anything is compiled.
        self._batches = itertools.chain([next(unread)], unread)
        self.expected = len(dataset) if isinstance(dataset, np.ndarray | list | Images) else None
        self.count = 0
        self.are_all_zero = True
        self.sizes: list[Mapping[Symbol, int]] = []
        self.revisited: list[Sample] = []
        self.held_back: list[Sample] = []

    @property
    def kept(self) -> list[Sample]:
        return self.revisited + self.held_back

    @property
    def checked(self) -> list[Sample]:
        """What results are judged on. With under four batches, none can be spared for that alone."""
        return self.held_back or self.revisited

    def stream(self) -> Iterator[Sample]:
        """The batches that are not kept."""
        reservoir: dict[int, Sample] = {}
        distinct = 0
        for sample in self._batches:
            self.count += sample.count
            self.sizes.append(sample.given)
            self.are_all_zero = self.are_all_zero and not any(array.any() for array in sample.arrays)
            # A repeat replaces its twin: it would pass for evidence that the ranges generalize.
            distinct += sample.seed not in reservoir
            reservoir[sample.seed] = sample
            held_back, revisited = (-(-wanted // sample.size) for wanted in (HELD_BACK, REVISITED))
            if len(reservoir) > held_back + revisited:
                yield reservoir.pop(min(reservoir))
        kept = [reservoir[seed] for seed in sorted(reservoir)]
        held_back = min(held_back, distinct // 4)
        self.held_back, self.revisited = kept[:held_back], kept[held_back:]
