"""What a worker does with a session on the device: load some libraries, and time them side by side."""

import math
import os
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from relayq import system
from relayq.graph import TensorType
from relayq.kernels import tir
from relayq.runtime.threads import POOL_SOURCE
from relayq.tuning.tuner import current_tuner

ENTRY = "trial"
BUILD_SECONDS = 120
CANCELLED = "cancelled"
"""A file in the workers' folder, which tells them to drop the builds that are waiting."""

TIMING = {"number": 1, "repeat": 3, "min_repeat_ms": 1}
"""One turn, as arguments of TVM's `time_evaluator`."""

Timer = Callable[[], Sequence[float]]

_TURNS = 2


@dataclass(frozen=True)
class Job(ABC):
    """`seconds` is the time to spend on each library."""

    libraries: Sequence[Path]
    seconds: float

    def load(self, session: Any) -> list[Any]:
        for library in self.libraries:
            session.upload(str(library))
        return [session.load_module(library.name) for library in self.libraries]

    @abstractmethod
    def timers(self, modules: Sequence[Any], device: Any) -> list[Timer | None]:
        """None stands for a module that gives wrong results."""

    def measure(self, modules: Sequence[Any], device: Any) -> list[float]:
        """The modules take turns, so that whatever else the device does slows them all alike."""
        timers = self.timers(modules, device)
        samples: dict[Timer, list[float]] = {timer: [] for timer in timers if timer}
        end, turns = time.monotonic() + self.seconds * len(samples), 0
        while turns < _TURNS or time.monotonic() < end:
            turns += 1
            for timer, times in samples.items():
                times += timer()
        system.end_process_after(0)
        # Disturbances only add time, but the very least may be luck.
        return [float(np.quantile(samples[timer], 0.15)) if timer else math.inf for timer in timers]


@dataclass(frozen=True)
class KernelJob(Job):
    """Variants of one `Trial`. The first is untuned, and the others must match its result bit for bit."""

    inputs: Sequence[TensorType]
    constants: Sequence[np.ndarray | None]
    result: TensorType
    calls: int

    def timers(self, modules: Sequence[Any], device: Any) -> list[Timer | None]:
        random = np.random.default_rng(0)
        arrays = [
            _made_up(tensor, random) if value is None else self._copies(tensor, value)
            for tensor, value in zip(self.inputs, self.constants, strict=True)
        ]
        unwritten = _made_up(self.result, random)
        tensors = [tir.to_device(array, device) for array in (*arrays, unwritten)]

        def result_of(module: Any) -> bytes:
            tensors[-1].copyfrom(unwritten)
            module[ENTRY](*tensors)
            return tensors[-1].numpy().tobytes()

        def timer(module: Any) -> Timer:
            evaluate = module.time_evaluator(ENTRY, device, **TIMING)
            return lambda: [seconds / self.calls for seconds in evaluate(*tensors).results]

        expected = result_of(modules[0])
        return [timer(module) if result_of(module) == expected else None for module in modules]

    def _copies(self, tensor: TensorType, value: np.ndarray) -> np.ndarray:
        return np.tile(np.pad(value.ravel(), (0, tensor.size // self.calls - value.size)), self.calls)


@dataclass(frozen=True)
class NetworkJob(Job):
    """Builds of one whole network."""

    inputs: dict[str, TensorType]

    def timers(self, modules: Sequence[Any], device: Any) -> list[Timer | None]:
        random = np.random.default_rng(0)
        inputs = {
            name: tir.to_device(_made_up(tensor, random), device) for name, tensor in self.inputs.items()
        }
        return [current_tuner().network_timer(module, device, inputs) for module in modules]


def _made_up(tensor: TensorType, random: np.random.Generator) -> np.ndarray:
    """Floats may be scales, so they are positive. Wide integers may be indices, so they are 0 or 1."""
    dtype = np.dtype(tensor.dtype)
    if dtype.kind == "f":
        return np.asarray(random.uniform(0.05, 1, tensor.shape), dtype)
    return np.asarray(random.integers(256 if dtype.itemsize == 1 else 2, size=tensor.shape)).astype(dtype)


def check_wanted(folder: Path) -> None:
    if (folder / CANCELLED).exists():
        raise InterruptedError("Tuning was stopped.")


def export(folder: Path, module: Any) -> str:
    """As object files and the thread pool, which the device links: this machine may have no linker for it."""
    path = folder / f"{os.urandom(8).hex()}.tar"
    module.export_library(str(path), addons=[str(POOL_SOURCE)])
    return str(path)
