"""Per-channel activation ranges that hold on unseen data: the default, "auto", calibration.

A channel's own extremes give it the finest grid, but they clip unseen data, and uneven scales stretch the
weights that absorb them. So each channel is widened toward the tensor's range, by the amount that costs
the tensor's readers least. Clipping is judged by holding back each sample in turn, which needs only the
few most extreme samples of each channel.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from relayq.numerics.scheme import Range, Scheme

# How many of each channel's farthest reaches are kept, and the mean of how many is its usual one.
_RANKS = 8
_USUAL = 4
# Relative noise below which a sample's clipping is lost in the rest of the network's rounding.
_HARMLESS = 1e-3
# A sample's extreme has neighbours that clip with it, and their errors add up where rounding errors cancel.
_CLIP_WEIGHT = 30.0
# The share of the weights' rounding noise that error feedback typically leaves.
_FEEDBACK_GAIN = 0.5
# (quantile of the channels' extremes to widen toward, how far to go on a log scale)
_PULLS = ((1.0, 0.0), (0.5, 0.5), (0.5, 1.0), (0.9, 0.5), (0.9, 1.0), (1.0, 0.25), (1.0, 0.5), (1.0, 1.0))
# Factors on the widened reaches. One below 1 clips the widest channels.
_MARGINS = (1.0, 1.25, 1.5, 1.9, 2.5, 0.8, 0.6, 0.4)


def channel_extremes(values: np.ndarray) -> np.ndarray:
    """From [samples, pixels, channels], the reach below and above zero as [samples, 2, channels]."""
    samples, pixels, channels = values.shape
    # NumPy is slow on short rows, so several pixels are taken as one row first.
    wide = values.reshape(samples, -1, channels * pixels_per_row(pixels, channels))
    low = wide.min(axis=1).reshape(samples, -1, channels).min(axis=1)
    high = wide.max(axis=1).reshape(samples, -1, channels).max(axis=1)
    return np.maximum(np.stack([-low, high], axis=1), 0)


def pixels_per_row(pixels: int, channels: int) -> int:
    """A divisor of `pixels` that makes rows of about a thousand values."""
    return next(n for n in range(max(min(pixels, 1024 // channels), 1), 0, -1) if pixels % n == 0)


@dataclass(frozen=True)
class Reader:
    """What matters about a layer that reads the tensor, for a sample of its filters.

    `power` is the sum of its squared weights for each channel, and `peaks` their greatest magnitude by
    [group, channel in the group, filter]. `peaks` is None where the channel scales do not enter weights.
    """

    power: np.ndarray
    peaks: np.ndarray | None = None
    taps: int = 1
    qmax: int = 127

    @staticmethod
    def of(weights: np.ndarray, groups: int, bits: int) -> Reader:
        """From [filters, *window, channels / groups] weights."""
        grouped = weights.reshape(groups, len(weights) // groups, -1, weights.shape[-1])
        grouped = grouped[:, :: max(grouped.shape[1] // 64, 1)].astype(np.float64)
        peaks = np.abs(grouped).max(axis=2).swapaxes(1, 2) if weights.shape[-1] > 1 else None
        return Reader(np.square(grouped).sum(axis=(1, 2)).ravel(), peaks, grouped.shape[2], Scheme(bits).qmax)

    def importance(self, variance: np.ndarray) -> np.ndarray:
        """The noise at the layer's output, relative to its signal, for a unit of noise in each channel."""
        return self.power / max(self.power @ variance, 1e-100)

    def weight_noise(self, variance: np.ndarray, scale: np.ndarray) -> float:
        """The relative noise from rounding the weights, once they have absorbed these channel scales."""
        if self.peaks is None:
            return 0.0
        groups = len(self.peaks)
        steps = (self.peaks * scale.reshape(groups, -1, 1)).max(axis=1) / self.qmax
        codes = (variance / np.square(scale)).reshape(groups, -1).sum(axis=1) * self.taps
        return _FEEDBACK_GAIN * np.square(steps).sum(axis=1) @ codes / 12 / max(self.power @ variance, 1e-100)


class ChannelRanges:
    """Streams a tensor's samples in constant memory. Their order does not matter."""

    def __init__(self, channels: int) -> None:
        self.samples = 0
        self._pixels = 0
        # [rank, side, channel]: the farthest reaches, and the numbers of the samples that had them.
        self._reaches = np.zeros((0, 2, channels), np.float32)
        self._owners = np.zeros((0, 2, channels), np.int32)
        self._pending: list[np.ndarray] = []
        self._typical: list[np.ndarray] = []

    def collect(self, extremes: np.ndarray, pixels: int) -> None:
        """Take the `channel_extremes` of some samples of that many pixels each."""
        self.samples += len(extremes)
        self._pixels = pixels
        self._pending.extend(extremes)
        if len(self._pending) >= 3 * _RANKS:
            self._rank()

    def regroup(self, extremes: np.ndarray, groups: np.ndarray) -> None:
        """Count each group of these samples as one. Whatever reached farthest so far is still covered."""
        self._rank()
        farthest = self._reaches[0]
        self._reaches, self._owners, self.samples = self._reaches[:0], self._owners[:0], 0
        self.collect(np.stack([extremes[groups == n].max(axis=0) for n in np.unique(groups)]), self._pixels)
        self._rank()
        self._reaches[0] = farthest

    def keep_typical(self, pixels: np.ndarray) -> None:
        """Keep some [pixels, channels], on which rounding error is measured. A few hundred are enough."""
        if len(pixels):
            self._typical.append(pixels)

    def compute(self, scheme: Scheme, readers: Sequence[Reader], per_channel: bool = True) -> Range:
        self._rank()
        ranked = self._reaches.astype(np.float64)
        if self.samples < 2:
            pull = 0.5 if per_channel and self._pixels > 16 else 1.0
            return _as_range(_pulled(ranked[0], 1.0, pull) * 1.25)
        typical = np.concatenate(self._typical)
        variance = typical.var(axis=0, dtype=np.float64)
        importance = sum(reader.importance(variance) for reader in readers)
        # Coarse grids have so much rounding noise that clipping no longer stands out from it.
        clip_weight = min(max(_CLIP_WEIGHT * 2.0 ** (scheme.bits - 8), 1) / self._pixels, 1)
        harmless = _HARMLESS * 4.0 ** (8 - scheme.bits)

        def cost(widening: _Widening, margin: float) -> float:
            grid = scheme.grid(_as_range(widening.bounds(margin)))
            scale = np.broadcast_to(grid.scale, variance.shape).astype(np.float64)
            error = (grid.snap(typical) - typical) / grid.scale
            rounding = np.einsum("pc,pc->c", error, error) * np.square(scale) @ importance / len(error)
            overshoots = np.square(widening.overshoots(margin)) * importance
            clipping = np.bincount(self._owners.ravel(), overshoots.ravel()) * clip_weight
            # One sample can lose only its own answer, so heavy clipping counts by its size, not its square.
            clipping = 2 * harmless * (np.sqrt(1 + clipping / harmless) - 1)
            weights = sum(reader.weight_noise(variance, scale) for reader in readers)
            return rounding + weights + clipping.sum() / self.samples

        widenings = [_Widening(ranked, *pull) for pull in (_PULLS if per_channel else _PULLS[-1:])]
        widening, margin = min(itertools.product(widenings, _MARGINS), key=lambda choice: cost(*choice))
        return _as_range(widening.bounds(margin))

    def _rank(self) -> None:
        if not self._pending:
            return
        new = np.stack(self._pending)
        numbers = np.arange(self.samples - len(new), self.samples, dtype=np.int32)[:, None, None]
        reaches = np.concatenate([self._reaches, new])
        owners = np.concatenate([self._owners, np.broadcast_to(numbers, new.shape)])
        farthest = np.argsort(-reaches, axis=0)[:_RANKS]
        self._reaches, self._owners = (np.take_along_axis(each, farthest, 0) for each in (reaches, owners))
        self._pending = []


class _Widening:
    """One way to turn each channel's farthest reaches into its bounds."""

    def __init__(self, ranked: np.ndarray, quantile: float, pull: float) -> None:
        self.ranked = ranked
        # From all samples, and for each channel without the sample that reaches farthest. The margin is
        # on the mean of a few reaches, so that a freak value is covered but gets no margin of its own.
        self.farthest = [_pulled(ranked[first], quantile, pull) for first in (0, 1)]
        self.usual = [
            _pulled(ranked[first : first + _USUAL].mean(axis=0), quantile, pull) for first in (0, 1)
        ]
        # Several samples at one extreme mean that the activation is bounded there, and needs no margin.
        extremes = ranked.max(axis=2, keepdims=True)
        self.limit = np.where(extremes[:4].min(axis=0) > 0.999 * extremes[0], extremes[0], np.inf)

    def bounds(self, margin: float, held_back: bool = False) -> np.ndarray:
        farthest, usual = self.farthest[held_back], self.usual[held_back]
        if margin < 1:
            return np.minimum(farthest, margin * farthest.max(axis=0))
        return np.maximum(farthest, np.minimum(usual * margin, self.limit))

    def overshoots(self, margin: float) -> np.ndarray:
        """How far each ranked sample passes the bounds that the other samples give."""
        overshoots = self.ranked - self.bounds(margin)
        overshoots[0] = self.ranked[0] - self.bounds(margin, held_back=True)
        return np.maximum(overshoots, 0)


def _pulled(reach: np.ndarray, quantile: float, pull: float) -> np.ndarray:
    """[side, channel] reaches, widened. A channel that never fired gets a range like the wider ones'."""
    alive = reach.any(axis=0)
    if not alive.any():
        return np.ones_like(reach)
    target, wide = np.quantile(reach[:, alive], [quantile, 0.9], axis=1, keepdims=True)
    reach = np.where(alive, reach, wide)
    return np.maximum(reach, reach ** (1 - pull) * target**pull)


def _as_range(bounds: np.ndarray) -> Range:
    bounds = bounds[:, 0] if (bounds == bounds[:, :1]).all() else bounds
    return Range(np.asarray(-bounds[0], np.float32), np.asarray(bounds[1], np.float32))
