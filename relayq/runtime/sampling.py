"""Choose the next token from its logits."""

from __future__ import annotations

import math
import numbers
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from relayq.errors import RelayqError


@dataclass(frozen=True)
class Sampler:
    """A `temperature` of 0 takes the likeliest. Otherwise it draws among the `top_k`, if that is not 0,
    and of those the fewest that hold `top_p` of the probability.
    """

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    seed: int | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.temperature, numbers.Real) or not 0 <= float(self.temperature) < math.inf:
            raise RelayqError(f"The temperature must be 0 or more, not {self.temperature!r}.")
        if not isinstance(self.top_k, numbers.Integral) or self.top_k < 0:
            raise RelayqError(f"top_k must be a whole number of tokens, or 0 for all, not {self.top_k!r}.")
        if not isinstance(self.top_p, numbers.Real) or not 0 < float(self.top_p) <= 1:
            raise RelayqError(f"top_p must be over 0 and at most 1, not {self.top_p!r}.")

    @cached_property
    def _generator(self) -> np.random.Generator:
        return np.random.default_rng(self.seed)

    def __call__(self, logits: np.ndarray) -> int:
        best = int(logits.argmax())
        if not np.isfinite(logits[best]):
            raise RelayqError("The model's logits are not finite, so no token can be chosen.")
        if not self.temperature:
            return best
        weights = np.exp((logits.astype("float32") - logits[best]) / np.float32(self.temperature))
        if self.top_k or self.top_p < 1:
            ranked = np.sort(weights)[::-1][: self.top_k or None]
            running = ranked.cumsum(dtype="float64")
            weights *= weights >= ranked[running.searchsorted(self.top_p * running[-1])]
        running = weights.cumsum(dtype="float64")
        return int(running.searchsorted(self._generator.random() * running[-1], side="right"))
