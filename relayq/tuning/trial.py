"""A kernel as it is timed: called on many copies of its weights in turn.

Alone in a loop a kernel finds its weights in the nearest cache, which favours the wrong tiles. In a network
the other layers have pushed them out, while its input has only just been written. The copies, which add up
to the network's weights, bring that about.
"""

import math

from relayq.graph import Node, TensorType
from relayq.graph.layer import Layer
from relayq.graph.sizes import typical
from relayq.kernels.arena import size_in_bytes
from relayq.kernels.kernel import Kernel
from relayq.kernels.loop import Loop, Slot, Stage

_ALIGNMENT = 256  # elements; enough for any vector load
_MOST_BYTES = 64 << 20
_MOST_COPIES = 256
_MOST_WORK = 2**30  # Weights that a few milliseconds of work do not push out cost too little to matter.
_MACS_PER_BYTE = 32  # what a core multiplies in the time that it moves a byte


def work(kernel: Kernel) -> int:
    """A rough cost, in multiply-adds."""
    moved = typical(sum(map(size_in_bytes, (*kernel.layer.inputs, kernel.layer.result))))
    return kernel.macs + _MACS_PER_BYTE * moved


class Trial:
    """`kernel` has the knobs of the node's own kernel, and runs that `calls` times."""

    def __init__(self, node: Node, network_bytes: int) -> None:
        timed: Kernel = node.attrs["kernel"]
        operands = node.inputs[: len(timed.layer.inputs)]
        self.constants = [x.value if x.is_const else None for x in operands]
        strides = tuple(math.ceil(x.size / _ALIGNMENT) * _ALIGNMENT if x.is_const else 0 for x in operands)
        own_bytes = sum(
            x.value.itemsize * stride for x, stride in zip(operands, strides, strict=True) if stride
        )
        copies = min(network_bytes, _MOST_BYTES) // own_bytes if own_bytes else 1
        self.calls = max(min(copies, _MOST_WORK // work(timed), _MOST_COPIES), 1)
        inputs = tuple(
            TensorType((self.calls * stride,), x.dtype) if stride else x
            for x, stride in zip(timed.layer.inputs, strides, strict=True)
        )
        slots = (*(Slot(i, stride=stride) for i, stride in enumerate(strides)), Slot(len(strides)))
        loop = Loop(self.calls, (Stage(timed, slots),))
        self.kernel = Kernel(
            "trial", Layer.without_program(inputs, timed.layer.result), timed.machine, loop=loop
        )
