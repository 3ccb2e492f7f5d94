"""The NumPy definition of each op that takes more than a line."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from relayq.graph.node import Node, Window

REDUCERS: dict[str, np.ufunc] = {"sum": np.add, "max": np.maximum, "min": np.minimum}


def fma(a: np.ndarray, b: np.ndarray, c: np.ndarray) -> np.ndarray:
    return a.astype("float64") * b + c


def sigmoid(x: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(-x))


def erf(x: np.ndarray) -> np.ndarray:
    from scipy import special  # slow to import, and most models have no use for it

    return special.erf(x)


def narrow(x: np.ndarray, dtype: str) -> np.ndarray:
    """Round half to even, and saturate."""
    limits = np.iinfo(dtype)
    return np.clip(np.rint(x.astype("float64")), limits.min, limits.max)


def quantize(node: Node, x: np.ndarray, scale: np.ndarray, zero: np.ndarray) -> np.ndarray:
    steps = np.rint(x / scale) + zero if node.attrs.get("imported") else np.rint(x / scale + zero)
    return np.clip(steps, node.attrs["low"], node.attrs["high"])


def dequantize(node: Node, codes: np.ndarray, scale: np.ndarray, zero: np.ndarray) -> np.ndarray:
    return (codes.astype("float32") - zero) * scale


def strided_slice(node: Node, x: np.ndarray) -> np.ndarray:
    axes = zip(node.attrs["starts"], node.attrs["steps"], strict=True)
    return x[tuple(slice(start, None, step) for start, step in axes)][tuple(map(slice, node.shape))]


def pad(x: np.ndarray, padding: Sequence[tuple[int, int]], fill: np.ndarray) -> np.ndarray:
    padded = np.empty([n + sum(sides) for n, sides in zip(x.shape, padding, strict=True)], x.dtype)
    padded[...] = fill
    padded[tuple(slice(before, before + n) for n, (before, _) in zip(x.shape, padding, strict=True))] = x
    return padded


def truncated_quotient(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    return (x - np.fmod(x, y)) // y


def scatter(node: Node, x: np.ndarray, indices: np.ndarray, updates: np.ndarray) -> np.ndarray:
    result, outer, inner = x.copy(), np.arange(x.shape[0])[:, None, None], np.arange(x.shape[2])
    indices = np.broadcast_to(indices, updates.shape)
    if node.attrs["kind"] == "replace":
        result[outer, indices, inner] = updates
    else:
        {**REDUCERS, "product": np.multiply}[node.attrs["kind"]].at(result, (outer, indices, inner), updates)
    return result


def reduce(node: Node, x: np.ndarray) -> np.ndarray:
    return REDUCERS[node.attrs["kind"]].reduce(x.astype("float64"), node.attrs["axes"], keepdims=True)


def taps(x: np.ndarray, window: Window, fill: np.ndarray) -> Iterator[np.ndarray]:
    """For each place in the window, in row-major order, the input that every output pixel sees there."""
    output = window.output(x.shape[1:-1])
    if window.padded:
        x = pad(x, [(0, 0), *window.padding, (0, 0)], fill)
    for tap in itertools.product(*map(range, window.size)):
        axes = zip(tap, window.dilation, window.strides, output, strict=True)
        yield x[(slice(None), *(slice(k * d, k * d + (n - 1) * s + 1, s) for k, d, s, n in axes))]


def conv(node: Node, x: np.ndarray, weights: np.ndarray, fill: np.ndarray) -> np.ndarray:
    """In float64, which holds any sum of 8-bit products exactly."""
    window, groups = node.attrs["window"], node.attrs["groups"]
    samples, depth = len(x), weights.shape[-1]
    filters = weights.reshape(-1, groups, node.shape[-1] // groups, window.taps, depth).astype("float64")
    total = sum(
        seen.reshape(samples, -1, groups, depth).swapaxes(1, 2).astype("float64")
        @ filters[:, :, :, tap].swapaxes(2, 3)
        for tap, seen in enumerate(taps(x, window, fill))
    )
    return np.swapaxes(total, 1, 2).reshape(node.shape)


def pool(node: Node, x: np.ndarray, fill: np.ndarray) -> np.ndarray:
    seen = np.stack(list(taps(x, node.attrs["window"], fill)), dtype="float64")
    return REDUCERS[node.attrs["kind"]].reduce(seen)
