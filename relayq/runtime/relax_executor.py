"""Runs Relax's compiled modules, through `tvm_ffi` and TVM's runtime library alone."""

import ctypes
import functools
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tvm_ffi

from relayq.runtime import installed
from relayq.runtime.cuda import loader
from relayq.runtime.cuda.replay import Replay
from relayq.runtime.executor import DEVICE_TYPES, Executor, Port, allocator

ctypes.CDLL(installed.runtime_library(), ctypes.RTLD_GLOBAL)

_allocate = tvm_ffi.get_global_func("runtime.TVMTensorAllocWithScope")
_copy_in = tvm_ffi.get_global_func("runtime.TVMTensorCopyFromBytes")
_copy_out = tvm_ffi.get_global_func("runtime.TVMTensorCopyToBytes")
_wait = tvm_ffi.get_global_func("runtime.Device_StreamSync")

# The VM's own operations that never look at a tensor's values. A kernel has no dot in its name.
_STATIC_BUILTIN = re.compile(
    r"vm\.builtin\.((alloc|check|match)_\w+|make_(shape|tuple)"
    r"|copy|reshape|null_value|shape_of|tuple_getitem)"
)


class VirtualMachine:
    is_replayed = False

    def __init__(self, executable: Any, device: str, is_open: bool = False, number: int = 0) -> None:
        self.executable, self.number = executable, number
        self.device = tvm_ffi.device(device, number)
        self.module = executable["vm_load_executable"]()
        # The CPU comes last even beside a GPU: shapes are computed there.
        places = dict.fromkeys([(DEVICE_TYPES[device], number), (DEVICE_TYPES["cpu"], 0)])
        self.module["vm_initialization"](*(item for place in places for item in (*place, allocator(is_open))))
        name_of, count = self.module["get_function_param_name"], self.module["get_function_arity"]("main")
        self.inputs = tuple(Port(str(name_of("main", index))) for index in range(count))
        self.buffers: list[Any] = [None] * count
        self._types: list[Any] = [None] * count
        self._main = self.module["main"]
        self._result = None

    def set_inputs(self, arrays: Sequence[Any]) -> None:
        for index, array in enumerate(arrays):
            if isinstance(array, tvm_ffi.Tensor):
                self.buffers[index], self._types[index] = array, None
                continue
            if self._types[index] != (array.shape, array.dtype):
                self.buffers[index] = self.empty(array.shape, array.dtype.name)
                self._types[index] = (array.shape, array.dtype)
            if not isinstance(array, np.ndarray):
                array.copy_to(self.buffers[index].data_ptr())
            else:
                _copy_in(self.buffers[index], ctypes.c_void_p(array.ctypes.data), array.nbytes)

    def run(self) -> None:
        self._result = None  # Its memory goes back to the pool, for this run to use.
        self._result = self._main(*self.buffers)

    def results(self) -> list[Any]:
        return _tensors(self._result)

    def tensor(self, array: np.ndarray) -> Any:
        tensor = self.empty(array.shape, array.dtype.name)
        _copy_in(tensor, ctypes.c_void_p(array.ctypes.data), array.nbytes)
        return tensor

    def kernel(self, symbol: str, tensors: Sequence[Any]) -> Callable[[], None]:
        launch = self.executable.get_function(symbol, query_imports=True)

        def run() -> None:
            launch(*tensors)
            _wait(self.device, 0)

        return run

    def empty(self, shape: Sequence[int], dtype: str) -> Any:
        return _allocate(tvm_ffi.Shape(shape), tvm_ffi.dtype(dtype), self.device, None)

    def read(self, tensor: Any) -> Any:
        """A module may also return a number."""
        if not isinstance(tensor, tvm_ffi.Tensor):
            return tensor
        array = np.empty(tensor.shape, str(tensor.dtype))
        _copy_out(tensor, ctypes.c_void_p(array.ctypes.data), array.nbytes)
        return array


class CudaVirtualMachine(VirtualMachine):
    """Replays the VM's launches as one CUDA graph, unless the host has a part in what it computes."""

    _replay: Callable[[], None] | None = None
    _recorded_for: list[Any] | None = None

    def set_inputs(self, arrays: Sequence[Any]) -> None:
        super().set_inputs(arrays)
        self.is_replayed = bool(self._replay) and self._recorded_for == self._types

    def run(self) -> None:
        if self._recorded_for != self._types:
            self._record()
            self._recorded_for = list(self._types)
        if self._replay:
            self._replay()
        else:
            super().run()

    def _record(self) -> None:
        """On a VM of its own, whose every allocation is held, so that no other work is given that memory."""
        recorder = VirtualMachine(self.executable, "cuda", number=self.number)
        recorder.buffers = self.buffers
        calls: list[tuple[str, Any]] = []
        recorder.module["set_instrument"](lambda _, name, before, result, *rest: calls.append((name, result)))

        def run() -> None:
            calls.clear()
            recorder.run()

        run()
        self._replay = None
        if calls and all("." not in name or _STATIC_BUILTIN.fullmatch(name) for name, _ in calls):
            use_stream = functools.partial(tvm_ffi.get_global_func("runtime.Device_SetStream"), self.device)
            self._replay = Replay(run, use_stream, self.number)
            self._result, self._held = recorder._result, calls


def _tensors(value: Any) -> list[Any]:
    return [x for item in value for x in _tensors(item)] if isinstance(value, Sequence) else [value]


def open_library(path: Path, device: str, is_open: bool, number: int = 0) -> Executor:
    if device == "cuda" and not tvm_ffi.get_global_func("runtime.RuntimeEnabled")("cuda"):
        loader.load_relax_runtime()
    return start(tvm_ffi.load_module(str(path), keep_module_alive=False), device, is_open, number)


def start(executable: Any, device: str, is_open: bool = False, number: int = 0) -> Executor:
    """A CUDA graph is for one size, and recording it would slow the first call at each."""
    is_replayed = device == "cuda" and not is_open
    return (CudaVirtualMachine if is_replayed else VirtualMachine)(executable, device, is_open, number)
