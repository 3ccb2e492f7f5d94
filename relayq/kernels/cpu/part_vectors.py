"""Loads and stores of the first lanes of a vector, whose number is known only at run time."""

from __future__ import annotations

import numpy as np

from relayq.kernels import tir
from relayq.kernels.builder import Memory, constant, first_lanes, index, lanes_of, shuffle, splat, vector_type
from relayq.kernels.cpu.isa import Isa
from relayq.kernels.tir import Expr, T

# LLVM would fetch the lanes of a strided vector one by one. Up to this stride, loading the gaps too is
# quicker.
DENSE_STRIDE = 4


def load_part(isa: Isa, memory: Memory, address: Expr, lanes: int, count: Expr, stride: int = 1) -> Expr:
    """The other lanes are zero if the stride is 1, and otherwise anything."""
    k, dtype = isa.k, vector_type(memory.dtype, lanes)
    if 1 < stride <= DENSE_STRIDE:
        span = load_part(isa, memory, address, lanes * stride, (count - 1) * stride + 1)
        return shuffle([span], range(0, lanes * stride, stride))
    if stride != 1:
        places = T.min(T.Ramp(index(0), index(1), lanes), splat(tir.hidden(index(count - 1)), lanes))
        return k.let(memory.load(splat(index(address), lanes) + places * splat(index(stride), lanes)))
    mask, zeros = first_lanes(count, lanes), constant(0, memory.dtype, lanes)
    part = tir.masked("load", dtype, memory.address(address), mask, zeros)
    if _has_mask(isa, memory):
        return k.let(part)
    loaded = k.allocate(1, dtype, "part")
    with k.when(index(count) >= lanes):
        k.store(loaded, 0, memory.load(address, lanes))
    with k.otherwise():
        k.store(loaded, 0, part)
    return loaded.load(0)


def store_part(isa: Isa, memory: Memory, address: Expr, value: Expr, count: Expr) -> None:
    k, value = isa.k, isa.k.let(value)
    part = tir.masked("store", "void", value, memory.address(address), first_lanes(count, lanes_of(value)))
    if _has_mask(isa, memory):
        k.call(part)
        return
    with k.when(index(count) >= lanes_of(value)):
        k.store(memory, address, value)
    with k.otherwise():
        k.call(part)


def _has_mask(isa: Isa, memory: Memory) -> bool:
    """Without an instruction for it, LLVM branches on each lane."""
    return np.dtype(memory.dtype).itemsize >= isa.smallest_masked
