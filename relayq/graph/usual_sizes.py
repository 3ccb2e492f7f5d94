"""The sizes that an open graph is planned and tuned for: guessed from its bounds, or seen in a dataset."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from relayq.graph import sizes
from relayq.graph.conditions import CONDITIONS, Condition, misfit
from relayq.graph.node import Graph
from relayq.graph.sizes import LARGEST, Symbol

Call = Mapping[Symbol, int]

# The typical call, a small one and a large one, as shares of the way from the least to the greatest.
QUANTILES = (0.5, 0.15, 0.85)
BATCH, LENGTH, SIDE, SIGNAL = 1, 96, 320, 32_000
_FARTHEST_STEP = 2048


def new_symbol(name: str, axis: int, rank: int, dtype: str, low: int = 1, high: int = LARGEST) -> Symbol:
    """For an axis of an input. Without bounds, its place says what it probably counts."""
    if high < LARGEST:
        typical, *others = (round(max(low, 1) ** (1 - q) * high**q) for q in QUANTILES)
        return Symbol(name, typical, low, high, tuple(others))
    if axis == 0 and rank > 1:
        return Symbol(name, max(BATCH, low), low, high, (max(BATCH, low), max(8 * BATCH, low)))
    is_signal = "float" in dtype and rank <= 2
    typical = SIGNAL if is_signal else SIDE if rank == 4 and low else LENGTH
    return Symbol(name, max(typical, low), low, high, (max(typical // 3, low), max(2 * typical, low)))


def with_seen_sizes(graph: Graph, calls: Sequence[Call]) -> Graph:
    """A symbol that the calls say nothing of keeps its sizes."""
    if not any(calls):
        return graph
    ranked = sorted(
        calls, key=lambda call: (math.prod(call.values()), *(call[x] for x in sorted(call, key=str)))
    )
    seen = [ranked[int(q * len(ranked))] for q in QUANTILES]
    return _planned_for(
        graph, [{**before, **call} for before, call in zip(_usual_calls(graph), seen, strict=True)]
    )


def with_fitting_sizes(graph: Graph) -> Graph:
    """Move guessed sizes to the nearest that the model takes, such as multiples of 32."""
    conditions = graph.attrs.get(CONDITIONS, ())
    return (
        _planned_for(graph, [_fitted(call, conditions) for call in _usual_calls(graph)])
        if conditions
        else graph
    )


def _usual_calls(graph: Graph) -> list[dict[Symbol, int]]:
    calls = sizes.usual_calls([node.type for node in graph.inputs])
    return (calls * len(QUANTILES))[: len(QUANTILES)]


def _planned_for(graph: Graph, calls: Sequence[Call]) -> Graph:
    first, *others = calls
    moved = {x: replace(x, typical=first[x], others=tuple(call[x] for call in others)) for x in first}
    changed = {old: sizes.of_atom(new) for old, new in moved.items() if old != new}
    return graph.at(changed) if changed else graph


def _fitted(call: dict[Symbol, int], conditions: Sequence[Condition]) -> dict[Symbol, int]:
    """Each symbol in turn, against the conditions that it is the last to take part in."""
    settled: dict[Symbol, int] = {}
    for symbol in sorted(call, key=str):
        own = [x for x in conditions if symbol in sizes.symbols_in(x)]
        nearby = (call[symbol] + sign * step for step in range(_FARTHEST_STEP) for sign in (1, -1))
        settled[symbol] = next((n for n in nearby if not misfit(own, {**settled, symbol: n})), call[symbol])
    return settled
