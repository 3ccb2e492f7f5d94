"""Ops that are a short serial algorithm, and no part of a layer: sorting, running totals, random numbers.

They are the kinds of one primitive, `routine`. Each has a constructor and a NumPy reference here, and its TIR
in `kernels/routines.py`.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np

from relayq.graph import build as b
from relayq.graph.node import Node, TensorType

# A round of the hash behind `uniform` shifts, xors and multiplies by one of these pairs.
HASH_ROUNDS = ((16, 0x21F0AAAD), (15, 0x735A2D97), (15, 1))
RANDOM_BITS = 23


def _routine(kind: str, inputs: Sequence[Node], shape: Sequence[int], dtype: str, seed: int = 0) -> Node:
    return Node("routine", tuple(inputs), TensorType(tuple(shape), dtype), {"kind": kind, "seed": seed})


def is_routine(node: Node, *kinds: str) -> bool:
    return node.op == "routine" and node.attrs["kind"] in kinds


def running(kind: str, x: Node, axis: int) -> Node:
    """The "sum" or "product" up to and with each element of an axis."""
    axis %= x.rank
    shape = math.prod(x.shape[:axis]), x.shape[axis], math.prod(x.shape[axis + 1 :])
    return b.reshape(_routine(f"running_{kind}", [b.reshape(x, shape)], shape, x.dtype), x.shape)


def largest(x: Node, count: int) -> Node:
    """The int32 places of the `count` largest along the last axis, in order. The first of equals wins."""
    rows = b.reshape(x, (math.prod(x.shape[:-1]), x.shape[-1]))
    return b.reshape(_routine("largest", [rows], (rows.shape[0], count), "int32"), (*x.shape[:-1], count))


def places(flags: Node) -> Node:
    """For n floats, n + 1 int32: the places of the positive ones, then zeros, and last their count."""
    return _routine("places", [b.reshape(flags, (flags.size,))], (flags.size + 1,), "int32")


def suppress(boxes: Node, scores: Node, limits: Node) -> Node:
    """For each row of `[samples, classes, n]` scores, the boxes that no better one covers, and then -1.

    A box is its least two coordinates and its greatest two. The three `limits` are the overlap that is
    allowed, the score to exceed, and how many boxes to keep.
    """
    return _routine("suppress", [boxes, scores, limits], scores.shape, "int32")


def ticket(anchor: Node, seed: int) -> Node:
    """How often the module has drawn from this seed. `anchor` is not read, but keeps it from being folded."""
    return _routine("ticket", [anchor], (1,), "int32", seed)


def uniform(drawn: Node, shape: Sequence[int]) -> Node:
    """Numbers between 0 and 1 and never either, which depend only on a `ticket` and its seed."""
    return b.reshape(_routine("uniform", [drawn], (math.prod(shape),), "float32", drawn.attrs["seed"]), shape)


def branch(condition: Node, positive: Node, otherwise: Node) -> Node:
    """One of two tensors of a type, by one float. What only the other one needs is not computed."""
    return _routine("branch", [condition, positive, otherwise], positive.shape, positive.dtype)


def held(kind: str, x: Node, anchors: Sequence[Node]) -> Node:
    """A copy of `x` that is made after the `anchors`. `graph/loops.py` says what each kind is for."""
    return _routine(kind, [x, *anchors], x.shape, x.dtype)


def repeat(operands: Sequence[Node], states: int) -> Node:
    return _routine("repeat", operands, (1,), "int32", states)


def _largest(node: Node, x: np.ndarray) -> np.ndarray:
    backwards = np.argsort(x[:, ::-1], axis=1, kind="stable")[:, ::-1]
    return x.shape[1] - 1 - backwards[:, : node.shape[1]]


def _places(node: Node, flags: np.ndarray) -> np.ndarray:
    found = np.flatnonzero(flags > 0)
    return np.concatenate([found, np.zeros(len(flags) - len(found), int), [len(found)]])


def _suppress(node: Node, boxes: np.ndarray, scores: np.ndarray, limits: np.ndarray) -> np.ndarray:
    (overlap, floor, most), result = limits, np.full(node.shape, -1)
    for sample, label in np.ndindex(*node.shape[:2]):
        low, high, row = boxes[sample, :, :2], boxes[sample, :, 2:], scores[sample, label]
        areas, kept = np.prod(high - low, axis=1), list[int]()
        for box in np.argsort(-row, kind="stable"):
            sides = np.minimum(high[box], high[kept]) - np.maximum(low[box], low[kept])
            shared = np.prod(np.maximum(sides, 0), axis=1)
            is_covered = np.any(shared / (areas[box] + areas[kept] - shared) > overlap)
            if row[box] > floor and len(kept) < most and not is_covered:
                kept.append(box)
        result[sample, label, : len(kept)] = kept
    return result


def _hashed(words: np.ndarray) -> np.ndarray:
    for shift, factor in HASH_ROUNDS:
        words = (words ^ (words >> shift)) * np.uint32(factor)
    return words


def _uniform(node: Node, drawn: np.ndarray) -> np.ndarray:
    key = _hashed(_hashed(drawn.view("uint32")) + np.uint32(node.attrs["seed"]))
    words = _hashed(_hashed(np.arange(node.size, dtype="uint32") + key) ^ key)
    return ((words >> (32 - RANDOM_BITS)) + 0.5) / 2**RANDOM_BITS


_REFERENCES: dict[str, Callable[..., np.ndarray]] = {
    "running_sum": lambda node, x: np.cumsum(x, 1, x.dtype),
    "running_product": lambda node, x: np.cumprod(x, 1, x.dtype),
    "largest": _largest,
    "places": _places,
    "suppress": _suppress,
    "ticket": lambda node, anchor: np.zeros(1),
    "uniform": _uniform,
    "branch": lambda node, condition, positive, otherwise: positive if condition.item() > 0 else otherwise,
}


def reference(node: Node, *arrays: np.ndarray) -> np.ndarray:
    return _REFERENCES[node.attrs["kind"]](node, *arrays)
