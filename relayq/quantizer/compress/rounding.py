"""From a float matrix, and perhaps the moments of its input, to a compressed one."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from relayq.graph import build as b
from relayq.graph.node import Node
from relayq.graph.packed import PANEL, Packed, Packing
from relayq.numerics import ErrorMeter, Grid, InputMoments
from relayq.numerics.groups import GroupScheme, choose_stretch
from relayq.numerics.rounding import Feedback, round_along
from relayq.passes.matrices import Compressed, Matrix
from relayq.quantizer.compress.options import Options

# A power of two brings each matrix's largest weight near this one, where float16 has room for its scales.
LARGEST_EXPONENT = 10


class Rounder:
    """Rounds the matrices that read one input. `moments` is None without data."""

    def __init__(
        self, schemes: Mapping[Matrix, GroupScheme], moments: InputMoments | None, options: Options
    ) -> None:
        self.schemes, first = schemes, next(iter(schemes))
        self.covariance: np.ndarray | None = None
        self.feedback: Feedback | None = None
        self.importance = np.ones((first.sets, first.depth), np.float32)
        self.stretch = np.ones((first.depth, 1), np.float32)
        self.shrink: Node | None = None
        if moments is not None:
            self._study(moments, options)

    def _study(self, moments: InputMoments, options: Options) -> None:
        covariance = moments.covariance(centred=False)
        level = np.einsum("gbii->gbi", covariance).mean()
        if not (np.isfinite(covariance).all() and level > 0):
            return
        covariance /= level
        self.covariance, costs = covariance, np.einsum("gbii->gbi", covariance) + np.float32(0.01)
        if options.error_feedback:
            # What other rows can cancel of a row's error does not count against it.
            self.feedback = Feedback.of(covariance, moments.damping)
            costs = self.feedback.costs
        self.importance = costs.reshape(len(costs), -1)[:, : moments.length]
        # Sets would each need a stretch of their own, and at 8 bits the division does not pay.
        readers = [(scheme, _normalized(matrix, matrix.sample(0))) for matrix, scheme in self.schemes.items()]
        if options.awq and len(costs) == 1 and any(scheme.bits < 8 for scheme, _ in readers):
            stretch = choose_stretch(readers, self.importance[0])
            if stretch is not None:
                self.stretch, self.shrink = stretch[:, None], b.const(1 / stretch)

    def round(self, matrix: Matrix) -> tuple[Compressed, ErrorMeter]:
        """Also the error at the layer's output, or without data that of the weights."""
        scheme, error = self.schemes[matrix], ErrorMeter()
        packing = Packing(scheme.bits, matrix.filters, matrix.depth, scheme.group)
        head = matrix.sets, packing.panels
        words = np.empty((*head, packing.words, PANEL), np.int32)
        scales = np.empty((*head, packing.groups, PANEL), np.float16)
        zeros = np.empty((*head, packing.groups, PANEL // packing.per_word), np.int32)
        for number in range(matrix.sets):
            for slab in matrix.slabs():
                codes, grid = self._round_slab(
                    _normalized(matrix, matrix.columns(number, slab)), number, scheme, error
                )
                panels = number, slice(slab.start // PANEL, slab.stop // PANEL)
                words[panels] = packing.pack_codes(codes.T)
                scales[panels] = packing.pack_scales(grid.scale.T)
                zeros[panels] = packing.pack_zeros(grid.zero.T)
        arrays: list[np.ndarray] = [words, scales] if scheme.symmetric else [words, scales, zeros]
        return Compressed(Packed(packing, tuple(map(b.const, arrays))), _gain(matrix), self.shrink), error

    def _round_slab(
        self, weights: np.ndarray, number: int, scheme: GroupScheme, error: ErrorMeter
    ) -> tuple[np.ndarray, Grid]:
        groups = scheme.fit(weights * self.stretch, self.importance[number] / self.stretch[:, 0] ** 2)
        # To round stretched weights is to round the plain ones on a finer grid.
        grid = scheme.spread(groups, len(weights))
        grid = replace(grid, scale=grid.scale / self.stretch)
        if self.feedback:
            feedback = Feedback(*(part[number : number + 1] for part in self.feedback))
            (codes,) = round_along(weights[None], grid, feedback)
        else:
            codes = grid.quantize(weights)
        some = np.s_[:, ::8]
        missed = weights[some] - (codes[some] - grid.zero[some]) * grid.scale[some]
        error.signal += self._energy(weights[some], number)
        error.noise += self._energy(missed, number)
        return codes.astype(np.uint8), groups

    def _energy(self, weights: np.ndarray, number: int) -> float:
        """The sum of the mean squares of the outputs that these weights would give."""
        if self.covariance is None:
            return float(np.vdot(weights, weights))
        blocks, width, _ = self.covariance[number].shape
        stacked = np.pad(weights, [(0, blocks * width - len(weights)), (0, 0)]).reshape(blocks, width, -1)
        return max(float(np.vdot(stacked, self.covariance[number] @ stacked)), 0.0)


def _gain(matrix: Matrix) -> float:
    return 2.0 ** (max(math.frexp(matrix.magnitude)[1], -100) - LARGEST_EXPONENT)


def _normalized(matrix: Matrix, columns: np.ndarray) -> np.ndarray:
    columns *= 1 / _gain(matrix)
    return columns
