"""Run a graph on a dataset: for calibration, the guard, weight compression and export alike."""

import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from relayq.data import batches
from relayq.errors import RelayqError
from relayq.graph.conditions import CONDITIONS, misfit
from relayq.graph.node import Graph, Node
from relayq.graph.sizes import Symbol, bind, is_open
from relayq.passes.samples import keeps_samples_apart
from relayq.quantizer.padding import Padding
from relayq.quantizer.workers import in_parallel


@dataclass(frozen=True, eq=False)
class Sample:
    """One call's inputs: `size` samples of which the first `count` are new. `seed` is a hash of them."""

    arrays: tuple[np.ndarray, ...]
    count: int = 1
    size: int = 1
    seed: int = 0
    sizes: Mapping[Symbol, int] = field(default_factory=dict)
    given: Mapping[Symbol, int] = field(default_factory=dict)
    """The open sizes of the user's call that this is, or is a part of."""
    padding: Padding | None = None

    def unpadded(self, x: Any, node: Node) -> Any:
        """The value of a node, with real tokens in place of any padding."""
        return (
            self.padding.replaced(x, node.shape)
            if self.padding and node.is_open and "float" in node.dtype
            else x
        )

    def choose(self, place: int, among: int, count: int) -> np.ndarray:
        """Up to `count` of `among` pixels, evenly spread, and the same whenever this is asked again."""
        if count >= among:
            return np.arange(among)
        # Steps of the golden ratio line up with no row length.
        start = (self.seed + place * 0x9E3779B1) % 2**32 / 2**32
        return ((start + np.arange(count) * 0.6180339887498949) % 1 * among).astype(np.intp)


def samples_of(dataset: Any, graph: Graph) -> Iterator[Sample]:
    """The dataset, read once, as calls of the graph."""
    inputs = {node.name: node.tensor for node in graph.inputs}
    first = graph.inputs[0].shape[:1] if graph.inputs else ()
    for batch in batches(dataset, inputs, separable=is_open(first) and keeps_samples_apart(graph, *first)):
        arrays = tuple(batch.arrays.values())
        found = bind((node.shape for node in graph.inputs), (x.shape for x in arrays))
        if reason := misfit(graph.attrs.get(CONDITIONS, ()), found):
            raise RelayqError(f"A sample of the dataset does not fit the model: {reason}.")
        padding = Padding.find(graph.inputs, arrays)
        yield Sample(arrays, batch.count, batch.size, _digest(arrays), found, batch.given, padding)


def as_dataset(samples: Iterable[Sample]) -> Iterator[tuple[np.ndarray, ...]]:
    """The inverse of `samples_of`, which leaves out the repeats that fill a last batch."""
    for sample in samples:
        yield (
            sample.arrays if sample.count == sample.size else tuple(x[: sample.count] for x in sample.arrays)
        )


def run_on[R](samples: Iterable[Sample], compiled: Callable[..., R]) -> Iterator[R]:
    """Each sample's results in order. Several run at once, each on one thread."""
    return in_parallel(lambda sample: compiled(*sample.arrays), samples)


def run_at_their_sizes[R](samples: Iterable[Sample], compiled: Callable[..., R]) -> Iterator[R]:
    """Likewise for a part of a network, whose inputs may not show all its sizes."""
    return in_parallel(lambda sample: compiled(*sample.arrays, known=sample.sizes), samples)


def _digest(arrays: Iterable[np.ndarray]) -> int:
    digest = 0
    for array in arrays:
        digest = zlib.crc32(np.ascontiguousarray(array).ravel().data, digest)
    return digest
