"""Find the few layers that cause most of a network's error, with far fewer trials than it has layers."""

from __future__ import annotations

import heapq
from collections.abc import Callable, Mapping, Sequence

MAX_SPLITS = 20
MAX_PRUNINGS = 6


def apportion(
    local: Mapping[int, float], measure: Callable[[Sequence[int]], float], total: float, negligible: float
) -> dict[int, float]:
    """Each layer's share of the output's noise power.

    `measure` gives the noise when only some layers are quantized. Noise powers add, so the noisiest run of
    layers is halved again and again, and a quiet run is never looked into. Within a run that is left whole,
    the noise is shared out in proportion to `local`, each layer's noise at its own output.
    """
    runs = [(-total, list(local))]
    shares: dict[int, float] = {}
    splits = 0
    while runs:
        noise, run = heapq.heappop(runs)
        if len(run) > 1 and -noise > negligible and splits < MAX_SPLITS:
            splits += 1
            for half in (run[: len(run) // 2], run[len(run) // 2 :]):
                heapq.heappush(runs, (-measure(half), half))
        else:
            weights = {layer: local[layer] + 1e-20 for layer in run}
            shares.update(
                {layer: -noise * weight / sum(weights.values()) for layer, weight in weights.items()}
            )
    return shares


def cheapest(
    ranked: Sequence[int], cost: Mapping[int, float], enough: Callable[[Sequence[int]], bool]
) -> list[int]:
    """The shortest start of `ranked` that is enough, less the costly layers that it turns out not to need.

    No layers must be too few. If even all of them are, all are returned.
    """
    too_few, count = 0, 1
    while count < len(ranked) and not enough(ranked[:count]):
        too_few, count = count, min(2 * count, len(ranked))
    while count - too_few > 1:
        middle = (too_few + count) // 2
        too_few, count = (too_few, middle) if enough(ranked[:middle]) else (middle, count)
    chosen = list(ranked[:count])
    for layer in sorted(chosen[:-1], key=lambda layer: -cost[layer])[:MAX_PRUNINGS]:
        others = [other for other in chosen if other != layer]
        if enough(others):
            chosen = others
    return chosen
