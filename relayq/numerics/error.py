"""How far an approximation is from its reference."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import ArrayLike

# Reported for an exact result, so that every figure is finite and can be written as JSON.
EXACT_DB = 200.0
# Likewise the relative error of a result that is NaN.
WORST = 10 ** (EXACT_DB / 20)
# A spread over fewer values than these is mostly chance.
FEWEST_VALUES = 4
# A tensor that varies by less than this share of its size is as good as constant in float32.
RESOLUTION = 1e-5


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


@dataclass
class SpreadMeter:
    """Like `ErrorMeter`, but against the signal's spread, so that a large offset hides no error."""

    meter: ErrorMeter = field(default_factory=ErrorMeter)
    total: float = 0.0
    count: int = 0

    def add(self, reference: np.ndarray, actual: np.ndarray) -> SpreadMeter:
        """Where the reference is infinite or NaN, as a masked score is, nothing is compared."""
        finite = np.isfinite(reference)
        self.meter.add(reference[finite], actual[finite])
        self.total += float(reference[finite].sum(dtype=np.float64))
        self.count += int(finite.sum())
        return self

    @property
    def relative(self) -> float:
        spread = self.meter.signal - self.total**2 / (self.count or 1)
        has_spread = self.count >= FEWEST_VALUES and spread > self.meter.signal * RESOLUTION**2
        return (replace(self.meter, signal=spread) if has_spread else self.meter).relative


def decibels(relative: float) -> float:
    """The signal to noise ratio of a relative error: 0.1 is 20 dB, 0.01 is 40 dB."""
    return min(-20 * math.log10(relative), EXACT_DB) if relative > 0 else EXACT_DB


def relative_error(reference: ArrayLike, actual: ArrayLike) -> float:
    """|actual - reference| / |reference|, in the Euclidean norm."""
    return ErrorMeter().add(reference, actual).relative


def sqnr_db(reference: ArrayLike, actual: ArrayLike) -> float:
    """The signal to quantization noise ratio in decibels."""
    return ErrorMeter().add(reference, actual).sqnr_db
