"""Layers on random compressed weights, for the kernels of every target."""

import numpy as np
from graphs import graph_of

from relayq.graph import build as b
from relayq.graph import compose as c
from relayq.graph.packed import Packed, Packing


def random_packed(rng, bits, filters, depth, group, symmetric=False, sets=1):
    packing = Packing(bits, filters, depth, group)
    by_group = (sets, filters, packing.groups)
    arrays = [
        map(packing.pack_codes, rng.integers(0, 2**bits, (sets, filters, depth), np.uint8)),
        map(packing.pack_scales, rng.uniform(-1, 1, by_group) / 2**bits),
        map(packing.pack_zeros, rng.integers(0, 2**bits, by_group)),
    ]
    return Packed(packing, tuple(b.const(np.stack(list(each))) for each in arrays[: 3 - symmetric]))


def product(rng, pixels, *packing):
    """With a bias, an activation and a residual after it."""
    packed = random_packed(rng, *packing)
    y = packed.matmul(b.placeholder("x", (*pixels, packed.packing.depth)))
    y = c.relu(b.add(y, rng.normal(size=y.shape[-1])))
    return graph_of(b.add(y, b.placeholder("residual", y.shape)))


def lookup(rng, shape, *packing):
    return graph_of(b.mul(random_packed(rng, *packing).gather(b.placeholder("ids", shape, "int64")), 3.0))


# Pixels, bits, filters, depth, group, symmetric, sets.
PRODUCTS = [
    ((1,), 4, 150, 300, 128),
    ((2, 9), 4, 70, 136, 32, True),
    ((1, 1), 8, 33, 267, 272, True),
    ((13,), 8, 48, 100, 24),
    ((3, 5), 4, 10, 20, 8, False, 3),
    ((2, 1), 8, 20, 64, 64, False, 2),
    ((40,), 4, 130, 520, 256),
    ((3,), 4, 16, 5, 8),
]
LOOKUPS = [
    ((2, 9), 4, 70, 150, 32),
    ((5,), 8, 37, 21, 24, True),
    ((), 8, 20, 64, 16),
    ((1,), 4, 99, 72, 72, True),
]
