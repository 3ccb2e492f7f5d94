"""The time that each of a module's kernels takes."""

import ctypes
import itertools
import math
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from relayq.errors import RelayqError
from relayq.runtime.executor import Executor, Port
from relayq.runtime.inputs import shapes_for
from relayq.runtime.manifest import STEP_HOOK, Manifest, ports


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


def time_kernels(
    executor: Executor, manifest: Manifest, rounds: int, symbols: ctypes.CDLL
) -> list[KernelTime]:
    """`symbols` are the module's."""
    times = _time_alone(executor, manifest, rounds)
    times |= _time_in_programs(executor, manifest, rounds, symbols) if manifest.programs else {}
    return [
        _row(call[2], call[3], manifest.kernels[call[1]], times[id(call)]) for call in manifest.calls_here()
    ]


def _time_in_programs(
    executor: Executor, manifest: Manifest, rounds: int, symbols: ctypes.CDLL
) -> dict[int, float]:
    """From each step's start to the next, in whole calls at the typical sizes."""
    if manifest.device != "cpu" or not manifest.inputs:
        raise RelayqError(
            "The kernels of this module cannot be timed one by one. Compile it for one shape to see them."
        )
    executor.set_inputs(
        made_up_inputs(ports(manifest.inputs), shapes_for(ports(manifest.inputs), manifest, {}))
    )
    marks: list[tuple[int, float]] = []
    hook = ctypes.CFUNCTYPE(None, ctypes.c_int)(lambda step: marks.append((step, time.perf_counter())))
    pointer = ctypes.c_void_p.in_dll(symbols, STEP_HOOK)
    pointer.value = ctypes.cast(hook, ctypes.c_void_p).value
    try:
        for _ in range(rounds):
            executor.run()
    except (RuntimeError, ValueError) as error:
        raise RelayqError("The module refuses made-up inputs, so its kernels cannot be timed.") from error
    finally:
        pointer.value = None
    spans = [end - start for (step, start), (_, end) in itertools.pairwise(marks) if step >= 0]
    calls = [call for call in manifest.calls if call[0] in manifest.programs]
    return dict(zip(map(id, calls), np.reshape(spans, (rounds, -1)).min(axis=0).tolist(), strict=True))


def made_up_inputs(inputs: Sequence[Port], shapes: Mapping[str, Sequence[int]]) -> list[np.ndarray]:
    """Noise for floats.

    Integers may be indices, and zero is the one that is always valid. A mask is all ones.
    """
    generator, arrays = np.random.default_rng(0), []
    for name, declared, dtype in inputs:
        shape: Any = shapes.get(name, declared)
        if shape is None or dtype is None or None in shape:
            raise RelayqError(
                f"The module does not fix the shape of {name!r}. Give one: --shape {name}=1,3,..."
            )
        is_float = np.dtype(dtype).kind == "f"
        noise = generator.standard_normal(shape) * is_float
        arrays.append(np.asarray(np.ones(shape) if "mask" in name.lower() else noise, dtype))
    return arrays


def _time_alone(executor: Executor, manifest: Manifest, rounds: int) -> dict[int, float]:
    """Kernels run in the network's order, each on weights of its own, so that caches behave as in a run."""
    activations: dict[Any, Any] = {}

    def bind(symbol: str) -> Callable[[], None]:
        kernel, tensors = manifest.kernels[symbol], []
        for position, (shape, dtype, constant) in enumerate(kernel["arguments"]):
            density = kernel.get("density", 0) if position == 0 else 0
            key = (position, *shape, dtype, density)
            if constant or key not in activations:
                activations[key] = executor.tensor(_made_up_argument(shape, dtype, density))
            tensors.append(activations[key])
        return executor.kernel(symbol, tensors)

    listed = [call for call in manifest.calls_here() if call[0] not in manifest.programs]
    calls = [bind(symbol) for _, symbol, *_ in listed]
    best = [math.inf] * len(calls)
    for _ in range(rounds):
        for index, call in enumerate(calls):
            start = time.perf_counter()
            with suppress(RuntimeError, ValueError):  # A kernel may refuse made-up values, once it has run.
                call()
            best[index] = min(best[index], time.perf_counter() - start)
    return dict(zip(map(id, listed), best, strict=True))


def _made_up_argument(shape: Sequence[int], dtype: str, density: float) -> np.ndarray:
    """Ones for floats, and zeros for integers, which may be indices. A `density` is a share of words."""
    if not density:
        return np.full(shape, "float" in dtype, dtype)
    words = np.random.default_rng(0).random(math.ceil(math.prod(shape) / 4)) < density
    return np.resize(words.repeat(4), shape).astype(dtype)


def _row(layer: str, order: int | None, kernel: dict[str, Any], seconds: float) -> KernelTime:
    size = sum(math.prod(shape) * np.dtype(dtype).itemsize for shape, dtype, _ in kernel["arguments"])
    shape = tuple(kernel["arguments"][-1][0])
    return KernelTime(layer, order, kernel["name"], shape, kernel["precision"], kernel["macs"], size, seconds)
