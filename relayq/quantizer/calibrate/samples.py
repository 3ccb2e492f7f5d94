"""One pass over the dataset, keeping a few batches for a second look.

Which batches are kept depends on their content and not on their order, so that the same data gives the
same model however it arrives.
"""

from __future__ import annotations

import itertools
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from relayq.data import ImageFolder, batches
from relayq.graph.node import Graph

HELD_BACK = 16
REVISITED = 8


@dataclass(frozen=True, eq=False)
class Sample:
    """One call's inputs: `size` samples of which the first `count` are new. `seed` is a hash of them."""

    arrays: tuple[np.ndarray, ...]
    count: int = 1
    size: int = 1
    seed: int = 0

    def choose(self, place: int, among: int, count: int) -> np.ndarray:
        """Up to `count` of `among` pixels, evenly spread, and the same whenever this is asked again."""
        if count >= among:
            return np.arange(among)
        # Steps of the golden ratio line up with no row length.
        start = (self.seed + place * 0x9E3779B1) % 2**32 / 2**32
        return ((start + np.arange(count) * 0.6180339887498949) % 1 * among).astype(np.intp)


class Samples:
    """Call `stream` once. When it ends, `revisited` and `held_back` are the batches that it kept.

    `expected` is how many samples there probably are, for the progress bar.
    """

    def __init__(self, dataset: Any, graph: Graph) -> None:
        unread = batches(dataset, {node.name: node.tensor for node in graph.inputs})
        # Data that does not fit the model is refused here, before anything is compiled.
        self._batches = itertools.chain([next(unread)], unread)
        self.expected = len(dataset) if isinstance(dataset, np.ndarray | list | ImageFolder) else None
        self.count = 0
        self.are_all_zero = True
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
        for batch in self._batches:
            arrays = tuple(batch.arrays.values())
            sample = Sample(arrays, batch.count, batch.size, _digest(arrays))
            self.count += batch.count
            self.are_all_zero = self.are_all_zero and not any(array.any() for array in arrays)
            # A repeat replaces its twin: it would pass for evidence that the ranges generalize.
            distinct += sample.seed not in reservoir
            reservoir[sample.seed] = sample
            held_back, revisited = (-(-wanted // batch.size) for wanted in (HELD_BACK, REVISITED))
            if len(reservoir) > held_back + revisited:
                yield reservoir.pop(min(reservoir))
        kept = [reservoir[seed] for seed in sorted(reservoir)]
        held_back = min(held_back, distinct // 4)
        self.held_back, self.revisited = kept[:held_back], kept[held_back:]


def _digest(arrays: Iterable[np.ndarray]) -> int:
    digest = 0
    for array in arrays:
        digest = zlib.crc32(np.ascontiguousarray(array).data, digest)
    return digest
