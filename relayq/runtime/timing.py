"""The time that each of a module's kernels takes."""

import math
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from relayq.runtime.executor import Executor
from relayq.runtime.manifest import Manifest


@dataclass(frozen=True)
class KernelTime:
    """One call of a kernel. `layer` and `order` are its row in the layer table, if it has one.

    `shape` is that of its result, and `bytes` the size of all that it reads and writes.
    """

    layer: str
    order: int | None
    kernel: str
    shape: tuple[int, ...]
    precision: str
    macs: int
    bytes: int
    seconds: float


def time_kernels(executor: Executor, manifest: Manifest, rounds: int) -> list[KernelTime]:
    """Kernels run in the network's order, each on weights of its own, so that caches behave as in a run."""
    activations: dict[Any, Any] = {}

    def bind(symbol: str) -> Callable[[], None]:
        tensors = []
        for position, (shape, dtype, constant) in enumerate(manifest.kernels[symbol]["arguments"]):
            key = (position, *shape, dtype)
            if constant or key not in activations:
                activations[key] = executor.tensor(np.full(shape, "float" in dtype, dtype))
            tensors.append(activations[key])
        return executor.kernel(symbol, tensors)

    listed = manifest.calls_here()
    calls = [bind(symbol) for _, symbol, *_ in listed]
    best = [math.inf] * len(calls)
    for _ in range(rounds):
        for index, call in enumerate(calls):
            start = time.perf_counter()
            with suppress(RuntimeError, ValueError):  # A kernel may refuse made-up values, once it has run.
                call()
            best[index] = min(best[index], time.perf_counter() - start)
    return [
        _row(layer, order, manifest.kernels[symbol], seconds)
        for (_, symbol, layer, order), seconds in zip(listed, best, strict=True)
    ]


def _row(layer: str, order: int | None, kernel: dict[str, Any], seconds: float) -> KernelTime:
    size = sum(math.prod(shape) * np.dtype(dtype).itemsize for shape, dtype, _ in kernel["arguments"])
    shape = tuple(kernel["arguments"][-1][0])
    return KernelTime(layer, order, kernel["name"], shape, kernel["precision"], kernel["macs"], size, seconds)
