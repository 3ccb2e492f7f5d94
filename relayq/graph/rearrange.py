"""The frameworks' operators that only move data, in primitives."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from relayq.graph import build as b
from relayq.graph.conditions import require_at_least
from relayq.graph.node import Node
from relayq.graph.resize import pick
from relayq.graph.sizes import is_open, most, whole


def tile(x: Node, repeats: Sequence[int]) -> Node:
    """`np.tile`, with a count for every axis."""
    pairs = list(zip(repeats, x.shape, strict=True))
    spaced = b.reshape(x, [each for n in x.shape for each in (1, n)])
    copies = b.broadcast(spaced, [each for pair in pairs for each in pair])
    return b.reshape(copies, [math.prod(pair) for pair in pairs])


def take(x: Node, indices: np.ndarray, axis: int) -> Node:
    """`np.take` of constant indices that are in range."""
    n, shape = x.shape[axis], x.shape[:axis] + indices.shape + x.shape[axis + 1 :]
    if not is_open(n):
        return b.reshape(pick(x, axis, indices.ravel() % n), shape)
    require_at_least(n, int(max(indices.max() + 1, -indices.min())))
    if indices.size > 1:
        return b.gather(x, b.const(indices), axis)
    return b.reshape(b.window_of(x, axis, indices.item() + n * (indices.item() < 0), 1), shape)


def pad(x: Node, sides: Any, mode: Any = "constant", fill: b.Value = 0) -> Node:
    """`np.pad` with a `(before, after)` pair for each axis, of which a negative one crops."""
    crops, padding = ([[most(sign * whole(n), 0) for n in pair] for pair in sides] for sign in (-1, 1))

    def cropped(x: Node) -> Node:
        return b.strided_slice(
            x, [slice(start, most(n - end, 0)) for (start, end), n in zip(crops, x.shape, strict=True)]
        )

    if mode == "constant":
        return cropped(b.pad(x, padding, fill))
    x = cropped(x)
    for axis, pair in enumerate(padding):
        if is_open((x.shape[axis], *pair)) and any(pair):
            x = _with_copied_ends(x, axis, pair[0], pair[1], mode)
        elif any(pair):
            x = pick(x, axis, np.pad(np.arange(x.shape[axis]), pair, mode))
    return x


def _with_copied_ends(x: Node, axis: int, before: int, after: int, mode: str) -> Node:
    """Along an open axis, which must then be longer than its padding."""
    n = x.shape[axis]

    def run(start: int, count: int, step: int) -> Node:
        if not step:
            return b.broadcast(run(start, 1, 1), (*x.shape[:axis], count, *x.shape[axis + 1 :]))
        return b.window_of(x, axis, start, count, step)

    skipped = int(mode == "reflect")
    if mode != "edge":
        require_at_least(n, most(before, after) + skipped)
    starts = {"edge": (0, n - 1, 0), "wrap": (n - before, 0, 1)}.get(
        mode, (before - 1 + skipped, n - 1 - skipped, -1)
    )
    return b.concat([run(starts[0], before, starts[2]), x, run(starts[1], after, starts[2])], axis)


def depth_to_space(x: Node, block: int, mode: str = "DCR") -> Node:
    """On channel-last data, whose channels are (row, column, depth) in "DCR" and otherwise depth first."""
    samples, height, width, _ = x.shape
    if mode == "DCR":
        x = b.transpose(b.reshape(x, (samples, height, width, block, block, -1)), (0, 1, 3, 2, 4, 5))
    else:
        x = b.transpose(b.reshape(x, (samples, height, width, -1, block, block)), (0, 1, 4, 2, 5, 3))
    return b.reshape(x, (samples, height * block, width * block, -1))


def space_to_depth(x: Node, block: int, mode: str = "DCR") -> Node:
    """The inverse of `depth_to_space`."""
    samples, height, width = x.shape[0], x.shape[1] // block, x.shape[2] // block
    axes = (0, 1, 3, 2, 4, 5) if mode == "DCR" else (0, 1, 3, 5, 2, 4)
    x = b.transpose(b.reshape(x, (samples, height, block, width, block, -1)), axes)
    return b.reshape(x, (samples, height, width, -1))
