"""A kernel as it is timed: called on many copies of its weights in turn.

Alone in a loop a kernel finds its weights in the nearest cache, which favours the wrong tiles. In a network
the other layers have pushed them out, while its input has only just been written. The copies, which add up
to the network's weights, bring that about.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from relayq.graph import Node, TensorType
from relayq.graph.layer import Core, Layer
from relayq.kernels.builder import Builder, Memory
from relayq.kernels.kernel import GENERATORS, Generator, Kernel, Knobs, Space
from relayq.kernels.scan import Shifted

_ALIGNMENT = 256  # elements; enough for any vector load
_MOST_BYTES = 64 << 20
_MOST_COPIES = 256
_MOST_WORK = 2**30  # Weights that a few milliseconds of work do not push out cost too little to matter.
_MACS_PER_BYTE = 32  # what a core multiplies in the time that it moves a byte


def size_in_bytes(tensor: TensorType) -> int:
    return tensor.size * np.dtype(tensor.dtype).itemsize


def work(kernel: Kernel) -> int:
    """A rough cost, in multiply-adds."""
    moved = sum(map(size_in_bytes, (*kernel.layer.inputs, kernel.layer.result)))
    return kernel.macs + _MACS_PER_BYTE * moved


@dataclass(frozen=True, kw_only=True)
class _Repeat(Core):
    """Call number `i` of `kernel` reads each input from `i * stride` on."""

    kernel: Kernel
    strides: tuple[int, ...]
    calls: int


def _repeat(layer: Layer) -> _Repeat:
    assert isinstance(layer.core, _Repeat)
    return layer.core


class _Repeater(Generator):
    def decline(self, layer: Layer, machine: Any) -> str:
        return "" if isinstance(layer.core, _Repeat) else "it is only for timing"

    def space(self, layer: Layer, machine: Any) -> Space:
        return _repeat(layer).kernel.space()

    def emit(
        self, k: Builder, layer: Layer, machine: Any, knobs: Knobs, inputs: Sequence[Memory], output: Memory
    ) -> None:
        repeat = _repeat(layer)
        for call in k.serial(repeat.calls, "call"):
            copies = [
                Shifted(whole.buffer, whole.dtype, whole.rank, call * stride) if stride else whole
                for whole, stride in zip(inputs, repeat.strides, strict=True)
            ]
            GENERATORS[repeat.kernel.name].emit(k, repeat.kernel.layer, machine, knobs, copies, output)


_REPEATER = _Repeater("trial")


class Trial:
    """`kernel` has the knobs of the node's own kernel, and runs that `calls` times."""

    def __init__(self, node: Node, network_bytes: int) -> None:
        timed: Kernel = node.attrs["kernel"]
        operands = node.inputs[: len(timed.layer.inputs)]
        self.constants = [x.value if x.is_const else None for x in operands]
        strides = tuple(math.ceil(x.size / _ALIGNMENT) * _ALIGNMENT * x.is_const for x in operands)
        own_bytes = sum(
            x.value.itemsize * stride for x, stride in zip(operands, strides, strict=True) if stride
        )
        copies = min(network_bytes, _MOST_BYTES) // own_bytes if own_bytes else 1
        self.calls = max(min(copies, _MOST_WORK // work(timed), _MOST_COPIES), 1)
        inputs = tuple(
            TensorType((self.calls * stride,), x.dtype) if stride else x
            for x, stride in zip(timed.layer.inputs, strides, strict=True)
        )
        core = _Repeat("repeat", (), kernel=timed, strides=strides, calls=self.calls)
        self.kernel = Kernel(_REPEATER.name, replace(timed.layer, inputs=inputs, core=core), timed.machine)
