"""Compressed weights: how they are stored, and the two ops that read them.

One layout serves every target and both ops, so nothing is ever repacked, and an embedding shares its
constants with the dense layer that is tied to it. Filters come in panels of 16, which lie side by side:

    words   int32   [sets, panels, depth / per_word, 16]   each holds adjacent codes of one filter
    scales  float16 [sets, panels, groups, 16]
    zeros   int32   [sets, panels, groups, 16 / per_word]  packed like the codes; absent if symmetric

Codes are unsigned, and a weight is `(code - zero) * scale`. With several sets, each sample has its own.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from relayq.graph import build as b
from relayq.graph.codec import storable
from relayq.graph.node import LayerInfo, Node, TensorType

PANEL = 16
# Rows are padded to a multiple of this, and groups are multiples of it: a word of 4-bit codes.
DEPTH_UNIT = 8


def whole_words(depth: int) -> int:
    """The length of a row once it is padded."""
    return depth + -depth % DEPTH_UNIT


@storable
@dataclass(frozen=True)
class Packing:
    """Each set has `filters` rows of `depth` weights. The last `group` of a row may be short.

    A kernel may round each run of the data to `data_bits`, on a scale of its own. That is 8 only for 4-bit
    codes.
    """

    bits: int
    filters: int
    depth: int
    group: int
    data_bits: int = 16

    @property
    def per_word(self) -> int:
        return 32 // self.bits

    @property
    def panels(self) -> int:
        return math.ceil(self.filters / PANEL)

    @property
    def padded_depth(self) -> int:
        return whole_words(self.depth)

    @property
    def words(self) -> int:
        return self.padded_depth // self.per_word

    @property
    def groups(self) -> int:
        return math.ceil(self.depth / self.group)

    @property
    def mask(self) -> int:
        return 2**self.bits - 1

    @property
    def middle(self) -> int:
        """The zero point of symmetric weights."""
        return 2 ** (self.bits - 1)

    def shift(self, position: Any) -> Any:
        """Where its word holds a code. Neighbours lie 16 bits apart, so one mask yields both as int16."""
        return (position & 1) * 16 + (position & self.per_word - 2) * (self.bits // 2)

    def pack_codes(self, codes: np.ndarray) -> np.ndarray:
        """`[filters, depth]` as `[panels, words, 16]`, for any number of filters."""
        return _in_panels(self._pack(np.pad(codes, [(0, 0), (0, self.padded_depth - self.depth)])))

    def pack_scales(self, scales: np.ndarray) -> np.ndarray:
        return _in_panels(scales.astype(np.float16))

    def pack_zeros(self, zeros: np.ndarray) -> np.ndarray:
        return self._pack(_in_panels(zeros))

    def unpack(self, words: np.ndarray, scales: np.ndarray, zeros: np.ndarray | None = None) -> np.ndarray:
        """The float32 weights, as `[sets, filters, depth]`."""
        group = np.arange(self.depth) // self.group
        codes = self._unpack(self._in_rows(words))[..., : self.depth]
        zero = self.middle if zeros is None else self._in_rows(self._unpack(zeros))[..., group]
        return (codes - zero).astype(np.float32) * self._in_rows(scales)[..., group]

    def _pack(self, codes: np.ndarray) -> np.ndarray:
        fields = codes.astype(np.uint8).reshape(*codes.shape[:-1], -1, self.per_word)
        words = np.zeros(fields.shape[:-1], np.int32)
        for position in range(self.per_word):
            words |= fields[..., position].astype(np.int32) << self.shift(position)
        return words

    def _unpack(self, words: np.ndarray) -> np.ndarray:
        fields = words[..., None] >> self.shift(np.arange(self.per_word, dtype=np.int32)) & self.mask
        return fields.reshape(*words.shape[:-1], -1)

    def _in_rows(self, panels: np.ndarray) -> np.ndarray:
        return panels.swapaxes(-1, -2).reshape(len(panels), -1, panels.shape[-2])[:, : self.filters]


def _in_panels(rows: np.ndarray) -> np.ndarray:
    whole = np.pad(rows, [(0, -len(rows) % PANEL), (0, 0)])
    return whole.reshape(-1, PANEL, rows.shape[1]).swapaxes(1, 2)


@dataclass(frozen=True, eq=False)
class Packed:
    """`constants` are the words, the scales, and the zeros if there are any."""

    packing: Packing
    constants: tuple[Node, ...]

    def matmul(self, x: Node, info: LayerInfo | None = None) -> Node:
        """`x @ weights.T`. With several sets, `x` is `[sets, rows, depth]`."""
        padding = [*[(0, 0)] * (x.rank - 1), (0, self.packing.padded_depth - x.shape[-1])]
        return self._node("packed_matmul", b.pad(x, padding), (*x.shape[:-1], self.packing.filters), info)

    def gather(self, indices: Node, info: LayerInfo | None = None) -> Node:
        """The rows at `indices`, which count as those of `build.gather` do."""
        listed = b.with_rank(indices, max(indices.rank, 1))
        rows = self._node("packed_gather", listed, (*listed.shape, self.packing.depth), info)
        return b.reshape(rows, (*indices.shape, -1))

    def _node(self, op: str, x: Node, shape: tuple[int, ...], info: LayerInfo | None) -> Node:
        attrs = {"packing": self.packing, **({"info": info} if info else {})}
        return Node(op, (x, *self.constants), TensorType(shape, "float32"), attrs)


def matmul_reference(node: Node, x: np.ndarray, *constants: np.ndarray) -> np.ndarray:
    weights = node.attrs["packing"].unpack(*constants).astype("float64")
    rows = x.reshape(len(weights), -1, x.shape[-1])[..., : weights.shape[-1]]
    return (rows @ weights.swapaxes(1, 2)).reshape(node.shape)


def gather_reference(node: Node, indices: np.ndarray, *constants: np.ndarray) -> np.ndarray:
    (table,) = node.attrs["packing"].unpack(*constants)
    return np.take(table, indices, 0)
