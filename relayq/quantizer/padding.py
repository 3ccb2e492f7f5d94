"""Keep the padding of short sequences out of what is measured, in a model that has a mask for it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from relayq.graph.node import Node, Shape
from relayq.graph.sizes import exact_quotient, is_open

# A tensor with a value as large as this holds the mask itself, which its watcher must see.
_MASKING = 1e15


@dataclass(frozen=True)
class Padding:
    """For each place of each sequence, `stand_ins` has that place if it is real, and else one that is."""

    batch: int
    length: int
    stand_ins: np.ndarray

    @staticmethod
    def find(inputs: Sequence[Node], arrays: Sequence[np.ndarray]) -> Padding | None:
        """The mask is an input `[batch, open length]` that is called one, and is 0 at the padding."""
        for node, mask in zip(inputs, arrays, strict=True):
            if node.rank == 2 and is_open(node.shape[1]) and _marks_padding(node.name, mask):
                return Padding(node.shape[0], node.shape[1], _stand_ins(mask))
        return None

    @staticmethod
    def of_call(arrays: Mapping[str, np.ndarray]) -> Padding | None:
        """For a model whose graph is not at hand."""
        masks = (x for name, x in arrays.items() if x.ndim == 2 and _marks_padding(name, x))
        return next((Padding(len(mask), mask.shape[1], _stand_ins(mask)) for mask in masks), None)

    def replaced_in_output(self, x: np.ndarray) -> np.ndarray:
        """If it starts with the mask's axes."""
        is_by_token = x.shape[:2] == self.stand_ins.shape and x.ndim > 2
        return x[np.arange(len(x))[:, None], self.stand_ins] if is_by_token else x

    def replaced(self, x: np.ndarray, declared: Shape) -> np.ndarray:
        """A tensor of that shape, with the values of real tokens in place of those of the padding."""
        count, length = self.stand_ins.shape
        by_tokens = [axis for axis, n in enumerate(declared) if n == self.length]
        if self.batch * self.length in declared and not by_tokens:
            axis = declared.index(self.batch * self.length)
            flat = self.stand_ins + np.arange(count)[:, None] * length
            return x if _holds_mask(x) else x.take(flat.ravel(), axis)
        shares = (exact_quotient(n, self.batch) for n in declared)
        by_sample = next((axis for axis, n in enumerate(shares) if n is not None and not is_open(n)), None)
        if not by_tokens or (by_sample is None and count > 1) or _holds_mask(x):
            return x
        parts = np.split(x, count, by_sample or 0)
        for axis in by_tokens:
            parts = [part.take(places, axis) for part, places in zip(parts, self.stand_ins, strict=True)]
        return np.concatenate(parts, by_sample or 0)


def _marks_padding(name: str, mask: np.ndarray) -> bool:
    """PyTorch's `key_padding_mask` is the other way round, and is left alone."""
    is_named = "mask" in name.lower() and "padding" not in name.lower()
    return is_named and bool(np.isin(mask, (0, 1)).all() and not mask.all() and mask.any(axis=1).all())


def _stand_ins(mask: np.ndarray) -> np.ndarray:
    places = np.arange(mask.shape[1])
    return np.stack([np.where(row, places, np.resize(np.flatnonzero(row), len(row))) for row in mask])


def _holds_mask(x: np.ndarray) -> bool:
    return not max(-x.min(initial=0), x.max(initial=0)) < _MASKING
