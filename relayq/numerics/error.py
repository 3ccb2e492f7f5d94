"""How far an approximation is from its reference."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

# Reported for an exact result, so that every figure is finite and can be written as JSON.
EXACT_DB = 200.0
# Likewise the relative error of a result that is NaN.
WORST = 10 ** (EXACT_DB / 20)


@dataclass
class ErrorMeter:
    """Sums of squares of a signal and of its error, over any number of batches."""

    signal: float = 0.0
    noise: float = 0.0

    def add(self, reference: ArrayLike, actual: ArrayLike) -> ErrorMeter:
        reference = np.asarray(reference, np.float64).ravel()
        error = np.asarray(actual).ravel() - reference
        self.signal += float(np.einsum("i,i", reference, reference))
        self.noise += float(np.einsum("i,i", error, error))
        return self

    @property
    def relative(self) -> float:
        """The root mean square of the error over that of the signal. NaNs count as the worst error."""
        if self.noise == 0:
            return 0.0
        return math.sqrt(self.noise / self.signal) if self.noise < self.signal * WORST**2 else WORST

    @property
    def sqnr_db(self) -> float:
        return decibels(self.relative)


def decibels(relative: float) -> float:
    """The signal to noise ratio of a relative error: 0.1 is 20 dB, 0.01 is 40 dB."""
    return min(-20 * math.log10(relative), EXACT_DB) if relative > 0 else EXACT_DB


def relative_error(reference: ArrayLike, actual: ArrayLike) -> float:
    """|actual - reference| / |reference|, in the Euclidean norm."""
    return ErrorMeter().add(reference, actual).relative


def sqnr_db(reference: ArrayLike, actual: ArrayLike) -> float:
    """The signal to quantization noise ratio in decibels."""
    return ErrorMeter().add(reference, actual).sqnr_db
