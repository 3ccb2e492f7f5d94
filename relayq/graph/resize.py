"""Resizing, as gathers of neighbours and one weighted sum. Once quantized, the gathers move 8-bit data."""

import itertools
import math
from collections.abc import Callable, Mapping
from functools import reduce

import numpy as np

from relayq.graph import build as b
from relayq.graph.node import Node
from relayq.graph.open_resize import repeated, resize_open_axes
from relayq.graph.rules import Declined
from relayq.graph.sizes import is_open

# The input indices that make each output, and their weights: both `[taps, outputs]`.
Taps = tuple[np.ndarray, np.ndarray]

# Where output `i` lies in an input of extent `n`, for an output of extent `m`. ONNX and TVM share the names.
COORDINATES: dict[str, Callable[[np.ndarray, int, int, float], np.ndarray]] = {
    "asymmetric": lambda i, n, m, scale: i / scale,
    "align_corners": lambda i, n, m, scale: i * (n - 1) / max(m - 1, 1),
    "half_pixel": lambda i, n, m, scale: (i + 0.5) / scale - 0.5,
    "half_pixel_symmetric": lambda i, n, m, scale: (n - m / scale) / 2 + (i + 0.5) / scale - 0.5,
    "pytorch_half_pixel": lambda i, n, m, scale: ((i + 0.5) / scale - 0.5) * (m > 1),
    "tf_half_pixel_for_nn": lambda i, n, m, scale: (i + 0.5) / scale,
}
ROUNDINGS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "floor": np.floor,
    "ceil": np.ceil,
    "round": np.rint,
    "round_prefer_floor": lambda place: np.ceil(place - 0.5),
    "round_prefer_ceil": lambda place: np.floor(place + 0.5),
}


def resize(
    x: Node,
    sizes: Mapping[int, int],
    method: str,
    coordinates: str = "half_pixel",
    rounding: str = "round_prefer_floor",
    scales: Mapping[int, float] | None = None,
    cubic_slope: float = -0.75,
    exclude_outside: bool = False,
    antialias: bool = False,
) -> Node:
    """Give each axis of `sizes` a new extent, by the "nearest", "linear" or "cubic" `method`.

    `scales` are for frameworks that place the samples by a given factor, and not by the ratio of extents.
    With `antialias`, the filter widens by as much as an axis shrinks.
    """
    opened = {axis: m for axis, m in sizes.items() if is_open((m, x.shape[axis]))}
    if opened:
        if antialias or (method == "cubic" and exclude_outside):
            raise Declined
        x = resize_open_axes(x, opened, method, coordinates, rounding, scales, cubic_slope)
        sizes = {axis: m for axis, m in sizes.items() if axis not in opened}
    picks: dict[int, np.ndarray] = {}
    taps: dict[int, Taps] = {}
    for axis, m in sizes.items():
        n = x.shape[axis]
        scale = scales[axis] if scales else m / n
        if scales and method == "nearest":  # In float32, as ONNX Runtime does: there 3 / 0.33333334 is 9.
            place = COORDINATES[coordinates](np.arange(m, dtype="float32"), n, m, scale)
        else:  # Rounded, so that a place that is whole or halfway on paper is not tipped over.
            place = COORDINATES[coordinates](np.arange(m), n, m, scale).round(9)
        if np.array_equal(place, np.arange(n)):
            continue
        if method == "nearest":
            picks[axis % x.rank] = ROUNDINGS[rounding](place).clip(0, n - 1)
        else:
            indices, weights = _taps(place, method, cubic_slope, 1 / min(scale, 1) if antialias else 1)
            if exclude_outside:
                weights = weights * ((indices >= 0) & (indices < n))
            taps[axis % x.rank] = indices, weights / weights.sum(0)
    if method == "nearest":
        return _nearest(x, picks)
    if method == "linear" and not antialias:  # Two taps an axis are few enough for one sum over all axes.
        return _interpolate(x, taps)
    for axis, each in taps.items():
        x = _interpolate(x, {axis: each})
    return x


def pick(x: Node, axis: int, indices: np.ndarray) -> Node:
    """`np.take` of a constant vector of indices, none negative: a view where they follow a pattern."""
    indices = indices.astype("int32")
    first, last = int(indices[0]), int(indices[-1])
    step = int(indices[1]) - first if len(indices) > 1 else 1
    if step > 0 and np.array_equal(indices, np.arange(first, last + 1, step)):
        return b.slice_axis(x, axis, first, last + 1, step)
    return b.gather(x, b.const(indices), axis)


def _nearest(x: Node, chosen: Mapping[int, np.ndarray]) -> Node:
    """Whole factors make one view, for all their axes at once."""
    repeats = [1] * x.rank
    for axis, indices in chosen.items():
        factor = len(indices) // x.shape[axis]
        if np.array_equal(indices, np.arange(x.shape[axis]).repeat(factor)):
            repeats[axis] = factor
        else:
            x = pick(x, axis, indices)
    return repeated(x, repeats)


def _taps(place: np.ndarray, method: str, slope: float, stretch: float) -> Taps:
    """A triangle, or Keys' cubic with that `slope`, made `stretch` times as wide."""
    reach = math.ceil((1 if method == "linear" else 2) * stretch)
    indices = np.floor(place) + np.arange(1 - reach, 1 + reach)[:, None]
    d = abs(indices - place) / stretch
    if method == "linear":
        return indices, np.maximum(1 - d, 0)
    inner, outer = ((slope + 2) * d - slope - 3) * d * d + 1, slope * (d - 1) * (d - 2) ** 2
    return indices, np.select([d <= 1, d < 2], [inner, outer])


def _interpolate(x: Node, taps: Mapping[int, Taps]) -> Node:
    """Indices past an edge read that edge."""
    if not taps:
        return x
    for axis, (indices, _) in taps.items():
        x = pick(x, axis, indices.clip(0, x.shape[axis] - 1).ravel())
    terms = []
    for choice in itertools.product(*(range(len(weights)) for _, weights in taps.values())):
        neighbours, factors = x, []
        for tap, (axis, (_, weights)) in zip(choice, taps.items(), strict=True):
            outputs = weights.shape[1]
            neighbours = b.slice_axis(neighbours, axis, tap * outputs, (tap + 1) * outputs)
            factors.append(weights[tap].reshape(-1, *[1] * (x.rank - 1 - axis)))
        terms.append(b.mul(neighbours, math.prod(factors)))
    return reduce(b.add, terms)
