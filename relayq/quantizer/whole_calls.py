"""A dataset that has only what a user would give a stream, or is plain text, as whole calls of the model."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from relayq.data import batches, text
from relayq.errors import RelayqError
from relayq.graph import sizes
from relayq.graph.node import Graph, Node
from relayq.graph.state import (
    LOGITS,
    MASK,
    POSITIONS,
    STATE,
    TEXT,
    TOKENS,
    output_names,
    sequences,
    state_pairs,
    supplied_inputs,
)
from relayq.kernels.jit import Opaque, compile_graph
from relayq.runtime.text import TextSettings

Call = dict[str, np.ndarray]
_TOKEN_TYPES = "token_type_ids"


def text_calls(graph: Graph, path: Path) -> list[Call]:
    """A model that gives logits for each position reads the text in windows, and any other line by line."""
    settings, tokens = (
        TextSettings(**graph.attrs.get(TEXT, {})),
        next(x for x in graph.inputs if x.name == TOKENS),
    )
    known = {tokens, *supplied_inputs(graph)}
    if other := next(
        (x for x in graph.inputs if x not in known and x.name not in (MASK, _TOKEN_TYPES, *POSITIONS)), None
    ):
        raise RelayqError(
            f"Text gives nothing for input {other.name!r}. Calibrate on .npz files that have it."
        )
    low, high = sizes.bounds(tokens.shape[-1])
    if high == 1:
        raise RelayqError(
            "This model takes one token a call, so it cannot read a text. Leave that size open."
        )
    has_positions = any(
        name == LOGITS and x.rank == 3 for name, x in zip(output_names(graph), graph.outputs, strict=False)
    )
    rows = text.windows(path, settings, low, high) if has_positions else text.lines(path, settings, high)
    samples = max(sizes.bounds(tokens.shape[0])[0], 1)
    calls = []
    for first in range(0, len(rows), samples):
        together = [rows[(first + i) % len(rows)] for i in range(samples)]
        length = max(low, *map(len, together))
        ids, mask = (
            np.stack([np.pad(x, (0, length - len(x))) for x in each])
            for each in (together, map(np.ones_like, together))
        )
        calls.append(first_call(graph, {TOKENS: ids, MASK: mask}))
    return calls


def first_call(graph: Graph, given: Mapping[str, np.ndarray]) -> Call:
    """With an empty past, zeros for any other state, and no padding unless a mask is given."""
    present = [node for node in graph.inputs if node.name in given]
    values = {x: x.low for x in sizes.symbols_in([node.type for node in graph.inputs])}
    values |= sizes.bind((x.shape for x in present), (given[x.name].shape for x in present))

    def value(node: Node) -> np.ndarray:
        shape = sizes.at(node.shape, values)
        if node.name in given:
            return given[node.name]
        if node.name in POSITIONS:
            return np.broadcast_to(np.arange(shape[-1]), shape)
        return np.full(shape, "mask" in node.name)

    return {node.name: np.ascontiguousarray(value(node), node.dtype) for node in graph.inputs}


def with_state_filled_in(graph: Graph, dataset: Any, opaque: Opaque | None) -> Any:
    """A dataset that has the state already is left as it is."""
    if dataset is None or STATE not in graph.attrs:
        return dataset
    first = dataset
    if isinstance(dataset, Iterable) and not isinstance(dataset, np.ndarray | Mapping | tuple):
        items = iter(dataset)
        peeked = list(itertools.islice(items, 1))
        first, dataset = next(iter(peeked), ()), itertools.chain(peeked, items)
    states = [node.name for node in state_pairs(graph)]
    names = first if isinstance(first, Mapping) else ()
    is_listed = isinstance(first, tuple | list) and len(first) == len(graph.inputs)
    if is_listed or all(name in names for name in states):
        return dataset
    supplied = supplied_inputs(graph)
    given = {
        x.name: _at_start(graph, x)
        for x in graph.inputs
        if x not in supplied or (x.name in names and x.name not in states)
    }
    calls = (first_call(graph, batch.arrays) for batch in batches(dataset, given, separable=False))
    return calls if sequences(graph) else _in_a_row(graph, calls, opaque)


def _at_start(graph: Graph, node: Node) -> Any:
    return sizes.at(node.tensor, {each.past: 0 for each in sequences(graph)})


def _in_a_row(graph: Graph, calls: Iterable[Call], opaque: Opaque | None) -> Iterator[Call]:
    """Each call gets the state that the float model has left, for as long as that has its shape."""
    pairs = state_pairs(graph)
    advance, state = compile_graph(graph.with_outputs(pairs.values()), opaque), dict[str, np.ndarray]()
    for call in calls:
        if all(x.shape == call[name].shape for name, x in state.items()):
            call = call | state
        yield call
        state = {x.name: np.array(value) for x, value in zip(pairs, advance(*call.values()), strict=True)}
