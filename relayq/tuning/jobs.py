"""What a worker does with a session on the device: load some libraries, and time them side by side."""

import math
import os
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import tvm

from relayq import system
from relayq.graph import TensorType
from relayq.kernels import tir
from relayq.runtime.cuda.replay import Replay
from relayq.runtime.cuda.toolkit import on_gpu
from relayq.runtime.model import load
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
_LAUNCHES_A_GRAPH = 8


@dataclass(frozen=True)
class Job(ABC):
    """`seconds` is the time to spend on each library."""

    libraries: Sequence[Path]
    seconds: float
    as_graphs: bool = field(default=False, kw_only=True)
    """Whether it is for this machine's GPU, where a module's launches are replayed as a CUDA graph."""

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
            if self.as_graphs:
                return _graph_timer(partial(module[ENTRY], *tensors), self.calls)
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
        arrays = {name: _made_up(tensor, random) for name, tensor in self.inputs.items()}
        if self.as_graphs:
            return [_loaded_timer(library, arrays) for library in self.libraries]
        inputs = {name: tir.to_device(array, device) for name, array in arrays.items()}
        return [current_tuner().network_timer(module, device, inputs) for module in modules]


def _graph_timer(launch: Callable[[], Any], calls: int) -> Timer:
    """Launched one by one, small kernels would all take as long as a launch."""
    gpu, times = tvm.cuda(), math.ceil(_LAUNCHES_A_GRAPH / calls)
    replay = Replay(lambda: [launch() for _ in range(times)], tir.use_gpu_stream, 0)

    def run(count: int, _kept_alive: Any = launch) -> None:
        with on_gpu(0):
            for _ in range(count):
                replay()
            gpu.sync()

    return _burst_timer(run, times * calls)


def _loaded_timer(library: Path, inputs: dict[str, np.ndarray]) -> Timer:
    tvm.runtime.load_module(str(library))  # It links the archive into a library beside it.
    model = load(f"{library}.so")
    model(*inputs.values())
    return _burst_timer(model.repeat, 1)


def _burst_timer(run: Callable[[int], Any], calls: int) -> Timer:
    """`run` does so many times its `calls`, and waits. A burst is long enough to dwarf that wait."""

    def seconds_each(count: int) -> float:
        start = time.perf_counter()
        run(count)
        return (time.perf_counter() - start) / count

    count = math.ceil(TIMING["min_repeat_ms"] / 1e3 / min(seconds_each(1), seconds_each(1)))
    return lambda: [seconds_each(count) / calls]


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
