"""Carry a dataset through a network one layer at a time.

Each stretch of the network runs once the layers in it are compressed, so no second copy of the float weights
is ever made, and each layer is fitted to the input that it will really get. The tensors in flight wait in
temporary files, so that memory does not grow with the dataset.
"""

import itertools
import math
import pickle
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from relayq.graph.node import Graph, Node, post_order
from relayq.graph.ops import Kind, kind
from relayq.graph.sizes import at, typical, usual_calls
from relayq.kernels.jit import Opaque, compile_graph
from relayq.numerics import InputMoments
from relayq.passes.matrices import Matrix, patches
from relayq.quantizer.runner import Sample, run_at_their_sizes

# No more batches are read than fill this many bytes with the largest input of any layer.
SPILL_BYTES = 1 << 30
# Correlations are kept among this many neighbouring inputs.
COVARIANCE_BLOCK = 1024
ROWS_A_BATCH = 2048
RANDOM_TOKENS = 2048


def token_inputs(lookups: Iterable[Node]) -> dict[Node, int]:
    """The inputs whose values index a table as they are, and how many rows it has."""
    found: dict[Node, int] = {}
    for lookup in lookups:
        table, indices = lookup.inputs
        while indices.op == "cast" or kind(indices) is Kind.VIEW:
            indices = indices.inputs[0]
        if indices.op == "input":
            found[indices] = min(found.get(indices, table.shape[0]), table.shape[0])
    return found


def random_tokens(graph: Graph, tokens: Mapping[Node, int]) -> Iterator[dict[str, np.ndarray]]:
    """Batches that pick random rows. The other inputs are 1 as masks are, or 0.0 as empty caches are."""
    rng, sizes = np.random.default_rng(0), usual_calls([node.type for node in graph.inputs])[0]

    def draw(node: Node) -> np.ndarray:
        if node in tokens:
            return rng.integers(tokens[node], size=at(node.shape, sizes)).astype(node.dtype)
        return np.full(at(node.shape, sizes), "float" not in node.dtype, node.dtype)

    for _ in range(min(math.ceil(RANDOM_TOKENS / max(typical(node.size) for node in tokens)), 256)):
        yield {node.name: draw(node) for node in graph.inputs}


class Recording:
    """The dataset, read once into `folder`. `samples` counts what it held."""

    def __init__(self, stream: Iterable[Sample], graph: Graph, folder: Path) -> None:
        self.folder, self.samples = folder, 0
        self.batches: list[Sample] = []
        """Without their arrays."""
        self.paths = {node: folder / f"input{i}" for i, node in enumerate(graph.inputs)}
        sizes, spilled = {node.inputs[0].size for node in graph.nodes if node.op == "conv"}, 0
        for batch in stream:
            spilled += 4 * max((typical(at(size, batch.sizes)) for size in sizes), default=1)
            if spilled > SPILL_BYTES and len(self.batches) >= 8:
                break
            _append(self.paths.values(), batch.arrays)
            self.batches.append(replace(batch, arrays=()))
            self.samples += batch.count


class LayerInputs:
    """`replace(old, new)` is a rule of `Graph.rewrite`. It is asked about a node when that is to run."""

    def __init__(
        self, graph: Graph, recording: Recording, replace: Callable[[Node, Node], Node], opaque: Opaque | None
    ) -> None:
        self.graph, self.recording, self.replace, self.opaque = graph, recording, replace, opaque
        self.stored = dict(recording.paths)
        self.done = set(graph.inputs)
        self.files = (recording.folder / f"tensor{i}" for i in itertools.count())

    def moments(self, conv: Node, matrix: Matrix) -> InputMoments:
        """Advance to a conv, and measure the rows that it multiplies."""
        stretch = post_order(conv.inputs, stop=self.stored.__contains__)
        copies: dict[Node, Node] = {}
        for node in stretch:
            if node in self.stored:
                copies[node] = Node("input", (), node.type)
            else:
                copies[node] = self.replace(node, node.with_inputs(copies[x] for x in node.inputs))
        self.done.update(stretch)
        read = [node for node in stretch if node in self.stored]
        kept = [node for node in stretch if node.inputs and node not in self.stored and self._is_needed(node)]
        rows = patches(conv.with_inputs(copies[x] for x in conv.inputs))
        graph = Graph(tuple(copies[node] for node in read), (rows, *(copies[node] for node in kept)))
        run = compile_graph(graph, self.opaque)

        for node, path in zip(kept, self.files, strict=False):
            self.stored[node] = path
            path.write_bytes(b"")
        moments = InputMoments(matrix.sets, matrix.depth, COVARIANCE_BLOCK)
        sources = [_values(self.stored[node]) for node in read]
        calls = (replace(batch, arrays=tuple(map(next, sources))) for batch in self.recording.batches)
        results = run_at_their_sizes(calls, run)
        for batch, (seen, *values) in zip(self.recording.batches, results, strict=True):
            _append([self.stored[node] for node in kept], values)
            seen = batch.unpadded(seen, rows).reshape(matrix.sets, -1, matrix.depth)
            step = seen.shape[1] // ROWS_A_BATCH | 1  # odd, so as not to keep to a few columns of an image
            with np.errstate(all="ignore"):
                moments.add(seen[:, ::step])
        for node in read:
            if node.inputs and not self._is_needed(node):
                self.stored.pop(node).unlink()
        return moments

    def _is_needed(self, node: Node) -> bool:
        return not self.done.issuperset(self.graph.users[node])


def _append(paths: Iterable[Path], values: Sequence[Any]) -> None:
    """As pickles, since a host's op may give a tuple. Only this process reads or writes the folder."""
    for path, value in zip(paths, values, strict=True):
        with path.open("ab") as file:
            pickle.dump(value, file, pickle.HIGHEST_PROTOCOL)


def _values(path: Path) -> Iterator[Any]:
    with path.open("rb") as file:
        while True:
            yield pickle.load(file)
