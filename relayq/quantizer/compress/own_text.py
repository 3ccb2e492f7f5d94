"""Text that a decoder writes itself, to stand in for a dataset."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import tvm

from relayq.graph import sizes
from relayq.graph.node import Graph
from relayq.graph.state import LOGITS, TEXT, logits_of, output_names, sequences, state_pairs
from relayq.kernels import tir
from relayq.kernels.jit import Opaque, compile_graph
from relayq.passes.stream_step import stream_step
from relayq.quantizer.whole_calls import Call, first_call
from relayq.quantizer.workers import progress
from relayq.runtime.sampling import Sampler
from relayq.runtime.stream import Stream

TEXTS, LENGTH = 32, 128
# The rows of an encoder's result, which can only be made up.
ENCODED_ROWS = 16


class _Stepper:
    """Runs a stream's step in this process, kernel by kernel."""

    def __init__(self, step: Graph, opaque: Opaque | None) -> None:
        self._step, self._run = step, compile_graph(step, opaque)

    def step(self, feeds: Mapping[str, Any]) -> dict[str, np.ndarray]:
        results = self._run(*(feeds[node.name] for node in self._step.inputs))
        return dict(zip(output_names(self._step), results, strict=True))

    def new_state(self, shape: tuple[int, ...], dtype: str, start: np.ndarray | None = None) -> Any:
        pages = np.zeros(shape, dtype)
        if start is not None:
            pages[: len(start)] = start
        return tir.to_device(pages, tvm.cpu())

    def read_state(self, state: Any) -> np.ndarray:
        return state.numpy()


def own_text(graph: Graph, opaque: Opaque | None) -> list[Call]:
    """Each text starts from a random token, and goes on as the model's probabilities have it."""
    step, plan = stream_step(graph)
    logits, tokens = logits_of(graph), sequences(graph)[0].source
    assert plan and logits
    stream, rng, sampler = (
        Stream(_Stepper(step, opaque), plan),
        np.random.default_rng(0),
        Sampler(1.0, seed=0),
    )
    length = min(LENGTH, stream.capacity or LENGTH, sizes.bounds(tokens.shape[1])[1])
    fewest, most = sizes.bounds(tokens.shape[0])
    samples, start = max(fewest, min(most, TEXTS)), graph.attrs.get(TEXT, {}).get("start", ())
    position = [port.name for port in stream.outputs].index(LOGITS)

    calls = []
    for _ in range(-(-TEXTS // samples)):
        stream.reset()
        ids = new = np.array(
            [[*start, first] for first in rng.integers(logits.shape[-1], size=samples)], tokens.dtype
        )
        others = _made_up(graph, stream, ids, rng, opaque)
        for _ in progress(range(length - ids.shape[1]), "Sampling text"):
            feeds: dict[str, Any] = {tokens.name: new, **others}
            results = stream(**feeds)
            scores = results[position] if isinstance(results, tuple) else results
            new = np.array([[sampler(row[-1])] for row in scores], tokens.dtype)
            ids = np.concatenate([ids, new], 1)
        given, step_size = {tokens.name: ids, **others}, max(fewest, 1)
        for first in range(0, samples, step_size):
            calls.append(first_call(graph, {name: x[first : first + step_size] for name, x in given.items()}))
    return calls


def _made_up(
    graph: Graph, stream: Stream, ids: np.ndarray, rng: np.random.Generator, opaque: Opaque | None
) -> Call:
    """Noise for the inputs besides the tokens.

    An encoder's result is scaled to give keys and values of about 1. Far larger ones would have attention
    flip from key to key at the least error, which real ones do not.
    """
    own, *given_once = sequences(graph)
    noise = {}
    for port in stream.inputs:
        if port.name != own.source.name:
            shape = [len(ids), *(n or ENCODED_ROWS for n in (port.shape or ())[1:])]
            noise[port.name] = rng.standard_normal(shape).astype(port.dtype)
    for sequence in given_once:
        project = compile_graph(graph.with_outputs(state_pairs(graph)[x] for x in sequence.states), opaque)
        projected = project(*first_call(graph, {own.source.name: ids, **noise}).values())
        noise[sequence.source.name] /= max(min(map(np.std, projected)), 1)
    return noise
