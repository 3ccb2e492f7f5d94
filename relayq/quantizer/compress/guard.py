"""The guard of a decoder's compression: it holds the divergence from float to a budget.

It chooses the type of the cache, whether 4-bit products round their data to 8 bits, the size of the groups,
and last the matrices to raise to 8 bits, those first that mend the most for their size.
"""

from __future__ import annotations

import bisect
import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

from relayq.graph.node import Graph, Node
from relayq.passes.matrices import Compressed, Matrix
from relayq.quantizer.compress.attempt import Attempt
from relayq.quantizer.compress.divergence import Divergence
from relayq.quantizer.workers import progress

BUDGET = 0.11
GROUP, SMALL_GROUP = 64, 32
# So far over the budget, smaller groups cost less than the matrices that would have to be raised.
FAR_OVER = 1.5
# A quicker kind of arithmetic may use this share of the budget.
SLACK = 0.05
# A matrix is large if it has this share of the weights that were raised before it.
LARGE = 0.25
MOST_ROLES = 12
# The trials that rank the matrices take one in so many of the samples.
RANKING_STEP = 2


@dataclass(frozen=True)
class Arithmetic:
    cache: str = "float16"
    data_bits: int = 8

    def applied(self, graph: Graph) -> Graph:
        def rule(_: Node, node: Node) -> Node:
            if node.op == "attention":
                return node.with_attrs(attention=replace(node.attrs["attention"], stored=self.cache))
            if node.op == "packed_matmul" and node.attrs["packing"].bits == 4:
                return node.with_attrs(packing=replace(node.attrs["packing"], data_bits=self.data_bits))
            return node

        return graph.rewrite(rule)


class Guard:
    """`graph` is the float decoder. `in_int8` has all its matrices in 8 bits."""

    def __init__(self, graph: Graph, divergence: Divergence, in_int8: Attempt, budget: float) -> None:
        self._graph, self._divergence, self._in_int8, self.budget = graph, divergence, in_int8, budget
        self.arithmetic = Arithmetic()
        self._trials = iter(progress(itertools.count(), "Guarding"))
        self._measured: dict[tuple[tuple[Compressed, ...], Arithmetic, int], float] = {}

    def measure(self, attempt: Attempt, arithmetic: Arithmetic | None = None, step: int = 1) -> float:
        key = tuple(attempt.compressed.values()), arithmetic or self.arithmetic, step
        if key not in self._measured:
            next(self._trials)
            self._measured[key] = self._divergence.of(
                key[1].applied(self._graph.rewrite(attempt.replace)), step
            )
        return self._measured[key]

    def choose_arithmetic(self, attempt: Attempt) -> None:
        """Only a model that is over its budget is worth the trial of a slower kind."""
        for slower in ({"cache": "float32"}, {"data_bits": 16}):
            if self.measure(attempt) > self.budget:
                candidate = replace(self.arithmetic, **slower)  # type: ignore[arg-type]
                if self.measure(attempt, candidate) + SLACK * self.budget < self.measure(attempt):
                    self.arithmetic = candidate

    def mended(self, attempt: Attempt, in_small_groups: Callable[[], Attempt] | None) -> Attempt:
        if in_small_groups and self.measure(attempt) > FAR_OVER * self.budget:
            attempt = in_small_groups()
        if self.measure(attempt) <= self.budget or "int4" not in attempt.dtypes.values():
            return attempt
        gains = self._gains(attempt)
        ranked = sorted(gains, key=lambda matrix: -gains[matrix] / matrix.values.size)
        total = self.measure(attempt)
        reasons = {x: f"guard: it caused {gains[x] / total:.1%} of the divergence" for x in ranked}
        *before, last = self._fewest_to_raise(attempt, ranked)
        if last.values.size > LARGE * sum(x.values.size for x in before):  # It may do without some of those.
            before = self._fewest_to_raise(self._raised(attempt, [last]), before)
        return attempt.with_those_of(self._in_int8, {x: reasons[x] for x in (*before, last)})

    def _raised(self, attempt: Attempt, matrices: Iterable[Matrix]) -> Attempt:
        return attempt.with_those_of(self._in_int8, dict.fromkeys(matrices, ""))

    def _fewest_to_raise(self, attempt: Attempt, ranked: list[Matrix]) -> list[Matrix]:
        """The first few that bring it within the budget, or else all."""

        def is_enough(count: int) -> bool:
            return self.measure(self._raised(attempt, ranked[:count])) <= self.budget

        return ranked[: bisect.bisect(range(len(ranked)), False, key=is_enough)]

    def _gains(self, attempt: Attempt) -> dict[Matrix, float]:
        """What raising each 4-bit matrix would mend.

        A role is measured whole, and shared by its matrices' errors.
        """
        before, gains = self.measure(attempt, step=RANKING_STEP), dict[Matrix, float]()
        for matrices in _roles(attempt):
            after = self.measure(self._raised(attempt, matrices), step=RANKING_STEP)
            noises = {matrix: attempt.errors[matrix].relative ** 2 + 1e-20 for matrix in matrices}
            mended = before - after if before > after else 0.0
            gains |= {
                matrix: min(mended, 1e3) * noise / sum(noises.values()) for matrix, noise in noises.items()
            }
        return gains


def _roles(attempt: Attempt) -> list[list[Matrix]]:
    """The 4-bit matrices that have one shape, and names that differ only in their numbers."""
    names = {matrix: node.info.name for node, matrix in attempt.matrices.items() if node.info}
    narrow = [matrix for matrix in names if attempt.dtypes[matrix] == "int4"]
    for by_name in (True, False):
        roles: dict[object, list[Matrix]] = defaultdict(list)
        for matrix in narrow:
            roles[by_name and re.sub(r"\d+", "", names[matrix]), matrix.filters, matrix.depth].append(matrix)
        if len(roles) <= MOST_ROLES:
            break
    return list(roles.values())
