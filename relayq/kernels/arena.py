"""Where the tensors between a program's kernels lie: in a few slots, which tensors take turns to use."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from relayq.graph.node import Node, TensorType
from relayq.graph.sizes import typical
from relayq.system import release

# What CUDA's allocator gives, and more than any kernel assumes.
ALIGNMENT = 256


def size_in_bytes(tensor: TensorType) -> int:
    return tensor.size * np.dtype(tensor.dtype).itemsize


def assign_slots(kernels: Sequence[Node], kept: Sequence[Node]) -> dict[Node, int]:
    """The number of a slot for the result of each kernel, in the order they run, unless it is `kept`.

    A result takes the free slot that is nearest in size, and of those the one freed last, which is in cache.
    """
    last_reader = {source: node for node in kernels for source in node.inputs}
    slots: dict[Node, int] = {}
    capacities: list[int] = []
    free: list[int] = []
    for node in kernels:
        if node not in kept:
            size = max(typical(size_in_bytes(node.tensor)), ALIGNMENT)
            if not free:
                free.append(len(capacities))
                capacities.append(size)
            slot = min(reversed(free), key=lambda n: max(capacities[n] / size, size / capacities[n]))
            free.remove(slot)
            slots[node], capacities[slot] = slot, max(capacities[slot], size)
        free += [slots[x] for x in dict.fromkeys(node.inputs) if x in slots and last_reader[x] is node]
    return slots


def pack_constants(constants: Sequence[Node]) -> tuple[np.ndarray, dict[Node, int]]:
    """One array that holds them all, and the byte at which each starts."""
    starts, end = {}, 0
    for node in constants:
        starts[node] = end
        end += node.value.nbytes + -node.value.nbytes % ALIGNMENT
    packed = np.zeros(max(end, ALIGNMENT), "uint8")
    for node, start in starts.items():
        packed[start : start + node.value.nbytes].view(node.dtype).reshape(node.shape)[...] = node.value
        release(node.value)
    return packed.view("int32"), starts
