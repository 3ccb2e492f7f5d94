"""Histograms that widen as data arrives, with no loss and no dependence on its order."""

from __future__ import annotations

import numpy as np

_SMALLEST_EXPONENT = -100
_CHUNK = 1 << 20


class Histogram:
    """Counts of magnitudes for each channel, the negative values apart from the positive.

    A channel's bins span (0, 2 ** exponent]. When larger values arrive the span doubles and whole bins
    merge, so the counts are exactly those of collecting everything at once. Zeros, which every grid
    holds exactly, are counted on their own.
    """

    def __init__(self, channels: int, bins: int) -> None:
        self.bins = bins
        self.exponent = np.full(channels, _SMALLEST_EXPONENT)
        self.counts = np.zeros((channels, 2, bins), np.int64)  # [channel, is positive, bin]
        self.zeros = np.zeros(channels, np.int64)

    @property
    def bin_width(self) -> np.ndarray:
        return np.ldexp(1 / self.bins, self.exponent)

    def add(self, values: np.ndarray) -> None:
        """Count finite `values`, of shape [channels, any]."""
        channels = len(values)
        step = max(_CHUNK // channels, self.bins)
        for start in range(0, values.shape[1], step):
            chunk = values[:, start : start + step]
            magnitudes = np.abs(chunk)
            self._widen(magnitudes.max(axis=1))
            # Slot 0 of each side takes the zeros, and slot i the magnitudes up to i bin widths.
            slots = np.ceil(magnitudes / self.bin_width[:, None]).astype(np.intp)
            slots += (2 * np.arange(channels)[:, None] + (chunk > 0)) * (self.bins + 1)
            counts = np.bincount(slots.ravel("K"), minlength=channels * 2 * (self.bins + 1))
            by_side = counts.reshape(channels, 2, -1)
            self.zeros += by_side[:, 0, 0]
            self.counts += by_side[:, :, 1:]

    def ordered(self) -> tuple[np.ndarray, np.ndarray]:
        """Each bin's centre and count from the most negative up, with the zeros as the middle bin."""
        centres = np.arange(self.bins) + 0.5
        centres = np.concatenate([-centres[::-1], [0], centres]) * self.bin_width[:, None]
        return centres, np.hstack([self.counts[:, 0, ::-1], self.zeros[:, None], self.counts[:, 1]])

    def _widen(self, peak: np.ndarray) -> None:
        exponent = np.where(peak > 0, np.frexp(peak)[1], _SMALLEST_EXPONENT)
        for channel in np.flatnonzero(exponent > self.exponent):
            merge = min(2 ** int(exponent[channel] - self.exponent[channel]), self.bins)
            merged = np.add.reduceat(self.counts[channel], np.arange(0, self.bins, merge), axis=1)
            self.counts[channel] = np.pad(merged, ((0, 0), (0, self.bins - merged.shape[1])))
            self.exponent[channel] = exponent[channel]
