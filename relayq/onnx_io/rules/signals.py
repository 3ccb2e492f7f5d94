"""Fourier transforms, as float products with a constant basis.

They are no layers, so they are never rounded.
"""

import numpy as np

from relayq.graph import Node, Window, compose, rearrange
from relayq.graph import build as b
from relayq.graph.rules import Declined
from relayq.graph.sizes import is_open
from relayq.onnx_io.call import OnnxCall, rule

LONGEST = 4096


def _basis(length: int, parts: int, bins: int, sign: int) -> np.ndarray:
    """`[bins, 2, length, parts]`, where a signal's `parts` are the real, and perhaps the imaginary."""
    if is_open(length) or length > LONGEST:
        raise Declined
    turns = np.exp(sign * 2j * np.pi * (np.outer(np.arange(bins), np.arange(length)) % length) / length)
    by_part = np.stack([turns, 1j * turns][:parts], -1)
    return np.stack([by_part.real, by_part.imag], 1)


@rule("STFT")
def short_time(call: OnnxCall) -> Node:
    signal, (step,), window = call.real(0), call.ints(1), call.optional(2)
    signal = signal if signal.rank == 3 else b.reshape(signal, (*signal.shape, 1))
    (length,) = window.shape if window else call.ints(3)
    bins = length // 2 + 1 if call.attrs["onesided"] else length
    filters = b.const(_basis(length, signal.shape[2], bins, -1).reshape(2 * bins, length, -1), "float32")
    if window:
        filters = b.mul(filters, b.reshape(window, (length, 1)))
    spectra = b.conv(signal, filters, Window.of([length], [step]))
    return b.reshape(spectra, (*spectra.shape[:2], bins, 2))


@rule("DFT")
def transform(call: OnnxCall) -> Node:
    x, inverse, onesided = call.real(0), call.attrs["inverse"], call.attrs["onesided"]
    (axis,) = call.ints(2, "axis") or [-2]
    x = compose.move_axis(x, axis, -2)
    *outer, given, parts = x.shape
    (length,) = call.ints(1) or [2 * (given - 1) if inverse and onesided else given]
    half = length // 2 + 1
    basis = _basis(length, parts, half if onesided and not inverse else length, 1 if inverse else -1)
    if inverse and onesided:  # Each bin but the first and the middle one stands for its mirror image too.
        basis = basis[:, :1, :half] * np.where(2 * np.arange(half) % length, 2, 1)[:, None]
    bins, result_parts, read, _ = basis.shape
    x = rearrange.pad(x, [*[(0, 0)] * len(outer), (0, read - given), (0, 0)])
    filters = b.const(basis.reshape(bins * result_parts, -1) / (length if inverse else 1), "float32")
    y = compose.dense(b.reshape(x, (*outer, read * parts)), filters)
    return compose.move_axis(b.reshape(y, (*outer, bins, result_parts)), -2, axis % x.rank)
