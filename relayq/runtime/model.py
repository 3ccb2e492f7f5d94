"""`load`: an exported module as a function of NumPy arrays."""

import importlib
import math
import os
import sys
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np

from relayq import system
from relayq.errors import RelayqError
from relayq.runtime import inputs, installed
from relayq.runtime.cuda.dlpack import GpuInput
from relayq.runtime.cuda.toolkit import on_gpu, require_gpu
from relayq.runtime.cuda.traffic import Traffic
from relayq.runtime.executor import DEVICE_TYPES, Executor, Port
from relayq.runtime.manifest import Manifest, ports
from relayq.runtime.module_file import read_manifest
from relayq.runtime.plain_call import plain_call
from relayq.runtime.poison import is_poisoned
from relayq.runtime.stream import Stream
from relayq.runtime.stream_plan import StreamPlan
from relayq.runtime.text import TextSettings
from relayq.runtime.threads import Pool, ThreadChoice, thread_count
from relayq.runtime.timing import KernelTime, time_kernels

_turns: weakref.WeakSet[threading.Lock] = weakref.WeakSet()
_turns_lock = threading.Lock()
_held_for_fork: list[threading.Lock] = []


class Model:
    """A compiled network. Call it with arrays, by position or name; it returns an array or a tuple.

    A CUDA module also takes DLPack tensors on the GPU, and then returns its results there.
    Calls from several threads are safe, and take turns: each one already uses every core.
    """

    def __init__(
        self, executor: Executor, manifest: Manifest, pool: Pool, threads: int | None, gpu: int = 0
    ) -> None:
        self._plan = StreamPlan.of(manifest.stream) if manifest.stream else None
        self.has_state = self._plan is not None
        self._step_inputs = ports(manifest.inputs) or executor.inputs
        self._step_outputs = ports(manifest.outputs)
        self.inputs: tuple[Port, ...] = self._plan.inputs if self._plan else self._step_inputs
        self.outputs = self._plan.outputs if self._plan else self._step_outputs
        self.preprocessing, self.text = manifest.preprocessing, TextSettings(**manifest.text_settings or {})
        self.device, self.gpu = manifest.device, gpu
        self._traffic = Traffic(executor, gpu) if self.device == "cuda" else None
        self._is_open = any(port.shape is None or None in port.shape for port in self.inputs)
        given = {port.name for port in (self._plan.given if self._plan else self.inputs)}
        self._count_as_work = [port.name in given for port in self._step_inputs]
        self.threads = thread_count(threads)
        self._executor, self._manifest, self._pool = executor, manifest, pool
        self._choices: dict[int, ThreadChoice] = defaultdict(partial(ThreadChoice, self.threads))
        self._turn = threading.Lock()
        with _turns_lock:
            _turns.add(self._turn)

    def __call__(self, /, *arrays: Any, **named: Any) -> Any:
        if named or len(arrays) != len(self.inputs):
            arrays = inputs.in_order(self.inputs, arrays, named)
        checked = list(map(inputs.checked, self.inputs, arrays))
        if self._plan and self._plan.changes_ports:
            results = plain_call(
                self, self._plan, {x.name: array for x, array in zip(self.inputs, checked, strict=True)}
            )
        else:
            results = self._results(
                checked, stay_on_gpu=any(isinstance(array, GpuInput) for array in checked)
            )
        return results[0] if len(results) == 1 else tuple(results)

    def stream(self, capacity: int | None = None) -> Stream:
        """A run of calls with an empty state.

        It holds at most `capacity` tokens, or what the model allows.
        """
        if self._plan is None:
            raise RelayqError(
                "This module has no state. Compile it with --state INPUT=OUTPUT, or from a model whose "
                "past_key_values have an open length."
            )
        return Stream(self, self._plan, capacity)

    def step(self, feeds: Mapping[str, Any]) -> dict[str, np.ndarray]:
        """For streams: one call of the module's own function, by name."""
        results = self._results([feeds[port.name] for port in self._step_inputs], stay_on_gpu=False)
        return {port.name: result for port, result in zip(self._step_outputs, results, strict=True)}

    def new_state(self, shape: tuple[int, ...], dtype: str, start: np.ndarray | None = None) -> Any:
        if start is None:
            return self._in_turn(partial(self._executor.empty, shape, dtype))
        whole = np.zeros(shape, dtype)
        whole[: len(start)] = start
        return self._in_turn(partial(self._executor.tensor, whole))

    def read_state(self, state: Any) -> np.ndarray:
        return self._in_turn(partial(self._executor.read, state))

    def _results(self, arrays: Sequence[Any], stay_on_gpu: bool) -> list[Any]:
        for gpu in {array.gpu for array in arrays if isinstance(array, GpuInput)}:
            if not self._traffic:
                raise RelayqError(
                    "This module is for the CPU, and an input is on the GPU. Pass NumPy arrays."
                )
            if gpu != self.gpu:
                raise RelayqError(
                    f"An input is on GPU {gpu}. Move it to GPU {self.gpu}, or load with gpu={gpu}."
                )
        results = self._in_turn(partial(self._run, arrays, stay_on_gpu), keeps_stream=True)
        if self.device == "cuda" and any(isinstance(x, np.ndarray) and is_poisoned(x) for x in results):
            raise inputs.bad_value_error(self._step_inputs, arrays, self._manifest)
        return results

    def __del__(self) -> None:
        if getattr(self, "device", None) == "cuda" and not sys.is_finalizing():
            with on_gpu(self.gpu):  # Freeing memory makes its GPU current.
                self.__dict__.clear()

    def shapes(self, given: Mapping[str, Sequence[int]] = {}) -> dict[str, tuple[int, ...]]:
        """A shape for each input with open sizes: typical, but for what is `given` by input or by symbol."""
        return inputs.shapes_for(self.inputs, self._manifest, given)

    def repeat(self, times: int) -> Any:
        """Run so many more times on the inputs of the last call, with no copies in between. For timing."""

        def run() -> Any:
            for _ in range(times):
                self._executor.run()
            return tuple(self._outputs(stay_on_gpu=False))

        return self._in_turn(run)

    def time_kernels(self, rounds: int = 20) -> list[KernelTime]:
        """The best of `rounds` timings of each relayq kernel, in the order they run.

        Ops that were left to TVM are not listed. Open sizes take their typical values.
        """
        return self._in_turn(
            partial(time_kernels, self._executor, self._manifest, rounds, self._pool.symbols)
        )

    def _in_turn(self, job: Callable[[], Any], keeps_stream: bool = False) -> Any:
        with self._turn:
            if not self._traffic:
                self._pool.use(self.threads)
                return job()
            with on_gpu(self.gpu), self._traffic.turn():
                return job() if keeps_stream else self._traffic.on_default_stream()(job)()

    def _outputs(self, stay_on_gpu: bool) -> list[Any]:
        if self._traffic:
            return self._traffic.outputs(stay_on_gpu)
        return list(map(self._executor.read, self._executor.results()))

    def _run(self, arrays: Sequence[Any], stay_on_gpu: bool) -> list[Any]:
        runner = self._traffic or self._executor
        runner.set_inputs(arrays)
        # Calls of about one size, within a factor of two, share a choice of threads.
        size, scale = math.frexp(self._size_of(arrays) or 1) if self._is_open else (1, 0)
        choice = self._choices[scale]
        if choice.count != self.threads:
            self._pool.use(choice.count)
        start = perf_counter()
        try:
            runner.run()
        except (RuntimeError, ValueError, TypeError) as error:
            if inputs.BAD_VALUE in str(error):
                raise inputs.bad_value_error(self._step_inputs, arrays, self._manifest) from None
            if self._is_open or inputs.BAD_SIZE in str(error):
                raise inputs.bad_size_error(
                    self._step_inputs, arrays, self._manifest, _reason(error)
                ) from None
            raise
        choice.record(perf_counter() - start, size)
        return self._outputs(stay_on_gpu)

    def _size_of(self, arrays: Sequence[Any]) -> int:
        """The work of a stream's step goes by what it is given, and not by its state."""
        return sum(
            math.prod(x.shape) for x, counts in zip(arrays, self._count_as_work, strict=True) if counts
        )


def load(path: str | os.PathLike[str], threads: int | None = None, *, gpu: int = 0) -> Model:
    """Load a module exported by relayq or by TVM's `export_library`.

    `threads` defaults to TVM_NUM_THREADS, or else to the number of physical cores. A CUDA module runs
    on `gpu`. A module is native code, so load only files that you trust.
    """
    manifest = read_manifest(Path(path))
    manifest.check_cpu(str(path))
    if manifest.device not in DEVICE_TYPES:
        raise RelayqError(
            f"{path} is for {manifest.device}. Load it with a TVM runtime that has that device."
        )
    if manifest.device != "cuda":
        if gpu:
            raise RelayqError(f"{path} is for the CPU, so it cannot run on GPU {gpu}.")
        system.undo_tvm_pinning()
        return _open(Path(path), manifest, threads)
    require_gpu(gpu)
    with on_gpu(gpu):
        return _open(Path(path), manifest, threads, int(gpu))


def _open(path: Path, manifest: Manifest, threads: int | None, gpu: int = 0) -> Model:
    runtime = importlib.import_module(f"relayq.runtime.{installed.host_name()}_executor")
    # A CUDA library remembers the kernels of the load that first ran it, and they go when that load does.
    with system.fresh_name(path, private=manifest.device == "cuda") as link:
        try:
            executor = runtime.open_library(link, manifest.device, bool(manifest.programs), gpu)
        except RuntimeError as error:
            reason = _reason(error).replace(str(link), str(path))
            raise RelayqError(f"TVM cannot load {path} on this machine: {reason}") from error
        return Model(executor, manifest, Pool(link), threads, gpu)


def _reason(error: Exception) -> str:
    """TVM's messages end with the cause, after a backtrace. A refusal of sizes may come before one."""
    lines = str(error).strip().splitlines()
    return next((line for line in lines if inputs.BAD_SIZE in line), lines[-1])


def _finish_calls() -> None:
    """A call that is under way when the process forks would never end in the child."""
    _turns_lock.acquire()
    _held_for_fork.append(_turns_lock)
    for turn in list(_turns):
        turn.acquire()
        _held_for_fork.append(turn)


def _allow_calls() -> None:
    while _held_for_fork:
        _held_for_fork.pop().release()


system.around_fork(_finish_calls, _allow_calls)
