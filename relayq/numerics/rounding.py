"""Weight rounding with error feedback (GPTQ, in the form that needs one Cholesky factor).

Rounding errors E cost tr(E' H E) at a layer's output, where H is the covariance of its inputs. With
H = L L' that is |L' E|^2, and row j of L' E holds only E[j], E[j + 1]... So rows are rounded from the last
to the first, each aimed to cancel what the rows already rounded have left.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from relayq.numerics.scheme import Grid

_PANEL = 32


class InputMoments:
    """The mean and covariance of a layer's input rows, streamed in constant memory.

    Only diagonal blocks of the covariance are kept, at most `block` wide, so that time and memory are
    linear in the row length. The last block is padded with zeros.
    """

    def __init__(self, groups: int, length: int, block: int = 576) -> None:
        self.length = length
        blocks = math.ceil(length / block)
        width = math.ceil(length / blocks)
        self.count = 0
        self._products = np.zeros((groups, blocks, width, width), np.float32)
        self._sums = np.zeros((groups, blocks * width))
        self._origin = np.zeros((groups, 1, length), np.float32)
        self._pending: list[np.ndarray] = []

    def add(self, rows: np.ndarray) -> None:
        """Pool `rows`, of shape [groups, any, length]."""
        if not self.count:
            # Sums about a point near the mean do not cancel in float32.
            self._origin = rows.mean(axis=1, keepdims=True, dtype=np.float32)
        self.count += rows.shape[1]
        self._pending.append(rows - self._origin)
        # A product of few rows would spend its time on reading and writing the sums.
        if sum(part.shape[1] for part in self._pending) >= 256:
            self._flush()

    @property
    def mean(self) -> np.ndarray:
        """[groups, length]"""
        self._flush()
        return (self._origin[:, 0] + self._sums[:, : self.length] / self.count).astype(np.float32)

    @property
    def variance(self) -> np.ndarray:
        """[groups, length]"""
        self._flush()
        squares = np.einsum("gbii->gbi", self._products).reshape(self._sums.shape)
        return np.maximum(squares / self.count - np.square(self._sums / self.count), 0)[:, : self.length]

    def covariance(self, centred: bool = True) -> np.ndarray:
        """[groups, blocks, width, width]. Use the centred one only if the bias will absorb the mean error."""
        self._flush()
        shape = self._products.shape[:3]
        offset = (self._sums / self.count).astype(np.float32).reshape(shape)
        result = self._products / np.float32(self.count) - offset[..., :, None] * offset[..., None, :]
        if not centred:
            mean = _padded(self.mean, self._sums.shape[1], axis=1).reshape(shape)
            result += mean[..., :, None] * mean[..., None, :]
        return result

    @property
    def damping(self) -> float:
        """How far to distrust the correlations: the fewer the rows, the more of them are chance."""
        return max(0.01, self._products.shape[-1] / self.count)

    def _flush(self) -> None:
        if not self._pending:
            return
        groups, blocks, width, _ = self._products.shape
        rows = _padded(np.concatenate(self._pending, axis=1), blocks * width, axis=2)
        self._pending = []
        self._sums += rows.sum(axis=1)
        rows = rows.reshape(groups, -1, blocks, width).swapaxes(1, 2)
        self._products += rows.swapaxes(2, 3) @ rows


def round_with_feedback(
    weights: np.ndarray, grid: Grid, covariance: np.ndarray, damping: float = 0.01
) -> np.ndarray:
    """Codes for `weights` [groups, length, outputs] that keep `inputs @ weights` close, as float32.

    `covariance` is [groups or 1, blocks or 1, width, width], as from `InputMoments`. The grid broadcasts
    against the weights, so scales and zero points may vary along the length too.
    """
    return round_along(weights, grid, Feedback.of(covariance, damping))


def round_along(weights: np.ndarray, grid: Grid, plan: Feedback) -> np.ndarray:
    """The same, for a covariance that is factored already: many filters can then be rounded in slabs."""
    groups, length, outputs = weights.shape
    order, feedback, _ = plan
    width = order.shape[-1]
    blocks = math.ceil(length / width)
    shape = (groups, blocks, width, outputs)
    index = (np.arange(groups)[:, None, None], np.arange(blocks)[None, :, None], order)

    def arranged(array: np.ndarray, fill: float = 0) -> np.ndarray:
        """[groups, blocks, width, outputs], each block in the order of its factor."""
        array = np.asarray(array, np.float32)
        if array.ndim < 2 or array.shape[-2] == 1:
            return np.broadcast_to(np.broadcast_to(array, (groups, 1, outputs))[:, None], shape)
        whole = _padded(np.broadcast_to(array, weights.shape), blocks * width, axis=1, fill=fill)
        return whole.reshape(shape)[index]

    exact, scale, zero = arranged(weights), arranged(grid.scale, fill=1), arranged(grid.zero)
    codes, errors = np.empty(shape, np.float32), np.empty(shape, np.float32)
    for end in range(width, 0, -_PANEL):
        start = max(end - _PANEL, 0)
        aims = exact[:, :, start:end] + feedback[:, :, start:end, end:] @ errors[:, :, end:]
        for row in range(end - 1, start - 1, -1):
            recent = feedback[:, :, row : row + 1, row + 1 : end] @ errors[:, :, row + 1 : end]
            row_grid = Grid(scale[:, :, row], zero[:, :, row], grid.qmin, grid.qmax)
            codes[:, :, row] = row_grid.quantize(aims[:, :, row - start] + recent[:, :, 0])
            errors[:, :, row] = exact[:, :, row] - row_grid.dequantize(codes[:, :, row])
    errors[index] = codes  # The errors are spent; their memory takes the codes in the original order.
    return errors.reshape(groups, -1, outputs)[:, :length]


class Feedback(NamedTuple):
    """The rows from the least variance up, and the share of row k's error that row j < k takes on.

    `costs` is what each row's squared error still costs after that, in the rows' own order.
    """

    order: np.ndarray
    shares: np.ndarray
    costs: np.ndarray

    @staticmethod
    def of(covariance: np.ndarray, damping: float) -> Feedback:
        variance = np.maximum(np.einsum("gbii->gbi", covariance), 0)
        order = np.argsort(variance, axis=-1, kind="stable")
        typical = variance.mean(axis=-1, keepdims=True)
        # The floor keeps an input that was quiet in calibration from taking on large errors for free.
        ridge = damping * variance + np.where(typical > 0, 0.01 * typical, 1)
        damped = np.take_along_axis(covariance, order[..., :, None], axis=-2)
        damped = np.take_along_axis(damped, order[..., None, :], axis=-1)
        np.einsum("gbii->gbi", damped)[...] += np.take_along_axis(ridge, order, axis=-1)
        factor = np.linalg.cholesky(damped).swapaxes(-1, -2)
        pivots = np.einsum("gbii->gbi", factor).astype(np.float32)
        costs = np.take_along_axis(np.square(pivots), np.argsort(order, axis=-1), axis=-1)
        return Feedback(order, np.ascontiguousarray(factor / pivots[..., None], np.float32), costs)


def _padded(array: np.ndarray, size: int, axis: int, fill: float = 0) -> np.ndarray:
    if array.shape[axis] == size:
        return array
    widths = [(0, size - extent if at == axis else 0) for at, extent in enumerate(array.shape)]
    return np.pad(array, widths, constant_values=fill)
