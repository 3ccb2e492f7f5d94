"""The geometry of the page's charts, in the units of their SVG view boxes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from relayq.quantizer.findings import InputFindings

HIGHEST_DB = 60  # Above this a layer is as good as exact, and would flatten the rest of the chart.


@dataclass(frozen=True)
class ErrorAxes:
    """Layers from left to right, and decibels from bottom to top."""

    layers: int
    low: int
    high: int
    left = 44
    right = 990
    top = 10
    bottom = 230

    @staticmethod
    def around(layers: int, decibels: Sequence[float]) -> "ErrorAxes":
        high = min(10 * math.floor(max(decibels) / 10) + 10, HIGHEST_DB)
        return ErrorAxes(layers, max(min(10 * math.floor(min(decibels) / 10), high - 10), -20), high)

    @property
    def step(self) -> float:
        return (self.right - self.left) / self.layers

    def x(self, position: int) -> float:
        return round(self.left + (position + 0.5) * self.step, 1)

    def y(self, decibels: float) -> float:
        share = (min(max(decibels, self.low), self.high) - self.low) / (self.high - self.low)
        return round(self.bottom - share * (self.bottom - self.top), 1)


@dataclass(frozen=True)
class HistogramShape:
    """An outline in a box of 100 by 30, and where the clip range starts and ends in it."""

    outline: str
    clip_start: float
    clip_end: float


def histogram_shape(found: "InputFindings") -> HistogramShape:
    """Heights are logarithmic, since the rare values in the tails are the ones that get clipped."""
    low, high = min(found.low, found.clip_low), max(found.high, found.clip_high)

    def x(value: float) -> float:
        return round(100 * (value - low) / (high - low or 1), 1)

    bins = len(found.counts)
    start, *ends = (x(found.low + (found.high - found.low) * edge / bins) for edge in range(bins + 1))
    tallest = math.log1p(max(found.counts)) or 1
    steps = (
        f"V{30 - 28 * math.log1p(count) / tallest:.0f}H{end}"
        for count, end in zip(found.counts, ends, strict=True)
    )
    return HistogramShape(f"M{start} 30{''.join(steps)}V30Z", x(found.clip_low), x(found.clip_high))
