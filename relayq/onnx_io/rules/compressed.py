"""Weights that come in blocks of codes. They go onto the packed kernels, and keep their codes."""

import math
from dataclasses import dataclass, replace

import numpy as np

from relayq.graph import Node
from relayq.graph import build as b
from relayq.graph.packed import DEPTH_UNIT, Packed, Packing
from relayq.graph.rules import Declined
from relayq.onnx_io.call import OnnxCall, rule

IMPORTED = "its codes are the model's own"


@dataclass(frozen=True)
class Blocks:
    """Unsigned `[filters, depth]` codes, with a scale and a zero point for each `size` of them in a row."""

    bits: int
    size: int
    codes: np.ndarray
    scales: np.ndarray
    zeros: np.ndarray

    def product(self, call: OnnxCall, x: Node) -> Node:
        """Packed scales are float16, so a power of two first brings them to where it is precise."""
        filters, depth = self.codes.shape
        packing = Packing(self.bits, filters, depth, self.size)
        gain = 2.0 ** math.frexp(np.abs(self.scales).max())[1] / 256
        parts = [packing.pack_codes(self.codes), packing.pack_scales(self.scales.astype("float32") / gain)]
        if np.any(self.zeros != packing.middle):
            parts.append(packing.pack_zeros(self.zeros))
        packed = Packed(packing, tuple(b.const(part[None]) for part in parts))
        rows = b.with_rank(x, max(x.rank, 2))
        info = replace(call.info("dense", b.const(self.codes)), macs=rows.size * packing.filters)
        y = packed.matmul(rows, replace(info, precision=f"int{self.bits}", reason=IMPORTED))
        return b.reshape(b.mul(y, gain), (*x.shape[:-1], packing.filters))


def blocks_of_matrix(call: OnnxCall) -> Blocks | None:
    """For a `DequantizeLinear` of a constant matrix, if packed kernels can read it. Blocks are the depth."""
    size, codes, scales = call.attrs.get("block_size"), call.source(0), call.source(1)
    bits = {"int4": 4, "uint4": 4, "int8": 8, "uint8": 8}.get(codes.dtype)
    is_constant = all(x.is_const for x in call.sources if x)
    if not (size and bits and is_constant and codes.rank == 2) or size % DEPTH_UNIT:
        return None
    offset = 0 if codes.dtype.startswith("u") else 2 ** (bits - 1)
    zeros = call.source(2).value if call.has(2) else np.zeros(scales.shape)
    unsigned, zeros = (x.astype("int16") + offset for x in (codes.value, zeros))
    by_filter = (np.moveaxis(x, call.attrs["axis"], 1) for x in (unsigned, scales.value, zeros))
    return Blocks(bits, size, *by_filter)


def _fields(packed: np.ndarray, bits: int, rows: int, count: int) -> np.ndarray:
    """Each byte holds its first field in its lowest bits."""
    fields = packed.reshape(rows, -1, 1) >> np.arange(0, 8, bits, dtype="uint8") & (2**bits - 1)
    return fields.reshape(rows, -1)[:, :count]


@rule("com.microsoft.MatMulNBits")
def product_with_blocks(call: OnnxCall) -> Node:
    codes, scales, zeros, block_of_each = map(call.constant, range(1, 5))
    filters, depth, size, bits = (
        call.attrs["N"],
        call.attrs["K"],
        call.attrs["block_size"],
        call.attrs.get("bits", 4),
    )
    blocks = math.ceil(depth / size)
    is_in_order = block_of_each is None or np.array_equal(block_of_each[:depth], np.arange(depth) // size)
    if codes is None or scales is None or bits not in (2, 4, 8) or not is_in_order:
        raise Declined
    if zeros is None:
        zeros = np.full((filters, blocks), 2 ** (bits - 1))
    elif zeros.dtype == "uint8":
        zeros = _fields(zeros, bits, filters, blocks)
    elif np.any(zeros != np.clip(np.rint(zeros), 0, 2**bits - 1)):
        raise Declined
    by_block = (x.reshape(filters, blocks) for x in (scales, zeros))
    y = Blocks(max(bits, 4), size, _fields(codes, bits, filters, depth), *by_block).product(
        call, call.real(0)
    )
    return b.add(y, call.real(5)) if call.has(5) else y
