"""Runs Relay's compiled modules: the graph executor, the AOT executor, or the VM."""

import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from relayq.runtime import relay_capi as capi
from relayq.runtime.cuda import loader
from relayq.runtime.cuda.replay import Replay
from relayq.runtime.executor import DEVICE_TYPES, Executor, Port, allocator


class _RelayExecutor:
    """What the two executors share. TVM names a kernel `symbol_prefix` plus the name of its op."""

    symbol_prefix: str
    is_replayed = False

    def __init__(self, kernels: capi.Module, device: capi.DeviceId) -> None:
        self.kernels, self.device = kernels, device

    def tensor(self, array: np.ndarray) -> capi.Tensor:
        return capi.Tensor.holding(array, self.device)

    def empty(self, shape: Sequence[int], dtype: str) -> capi.Tensor:
        return capi.Tensor.empty(shape, np.dtype(dtype), self.device)

    def read(self, tensor: capi.Tensor) -> np.ndarray:
        return tensor.read()

    def kernel(self, symbol: str, tensors: Sequence[capi.Tensor]) -> Callable[[], None]:
        launch = self.kernels[self.symbol_prefix + symbol].bind(*tensors)

        def run() -> None:
            launch()
            self.device.wait()

        return run


class _StaticExecutor(_RelayExecutor):
    """One whose inputs and outputs stay where they are. `fed` has the name of each input, by its index."""

    symbol_prefix = "tvmgen_default_fused_"

    def __init__(self, factory: capi.Module, device: capi.DeviceId) -> None:
        # The factory is let go, since it holds a second copy of the weights.
        super().__init__(capi.function("runtime.ModuleGetImport")(factory, 0), device)
        self.module = factory["default"](self.device)
        fed, outputs = self.fed(factory), self.module["get_num_outputs"]()
        self.buffers: list[capi.Tensor] = [self.module["get_input"](index) for index in fed]
        self._results: list[capi.Tensor] = [self.module["get_output"](i) for i in range(outputs)]
        self.inputs = tuple(
            Port(name, buffer.shape, buffer.dtype.name)
            for name, buffer in zip(fed.values(), self.buffers, strict=True)
        )
        self.run = self.module["run"].bind()

    def fed(self, factory: capi.Module) -> dict[int, str]:
        raise NotImplementedError

    def set_inputs(self, arrays: Sequence[Any]) -> None:
        for buffer, array in zip(self.buffers, arrays, strict=True):
            buffer.write(array)

    def results(self) -> list[Any]:
        return self._results


class AotExecutor(_StaticExecutor):
    def fed(self, factory: capi.Module) -> dict[int, str]:
        return {
            index: self.module["get_input_name"](index) for index in range(self.module["get_num_inputs"]())
        }


class GraphExecutor(_StaticExecutor):
    def fed(self, factory: capi.Module) -> dict[int, str]:
        graph, weights = json.loads(factory["get_graph_json"]()), factory["get_graph_params"]()
        is_weight, string = capi.function("runtime.MapCount"), capi.function("runtime.String")
        names = [graph["nodes"][node]["name"] for node in graph["arg_nodes"]]
        return {index: name for index, name in enumerate(names) if not is_weight(weights, string(name))}


class CudaGraphExecutor(GraphExecutor):
    """Replays the executor's launches as one CUDA graph."""

    is_replayed = True

    def __init__(self, factory: capi.Module, device: capi.DeviceId) -> None:
        super().__init__(factory, device)
        self.run = Replay(self.run, device.use_stream, device.number)


class VirtualMachine(_RelayExecutor):
    symbol_prefix = "vm_mod_fused_"

    def __init__(self, executable: capi.Module, device: capi.DeviceId, is_open: bool) -> None:
        super().__init__(executable, device)
        name_of, count = executable["get_function_param_name"], executable["get_function_arity"]("main")
        self.inputs = tuple(Port(name_of("main", index)) for index in range(count))
        self._allocator = allocator(is_open)
        self._start()

    def _start(self) -> None:
        self.module = self.kernels["vm_load_executable"]()
        self.module["init"](*self.device, self._allocator, DEVICE_TYPES["cpu"], 0, self._allocator)
        self._invoke, self._set_input = self.module["invoke"].bind("main"), self.module["set_input"]
        self._passed: list[Any] = []
        self._buffers: list[Any] = [None] * len(self.inputs)
        self._result = None

    def set_inputs(self, arrays: Sequence[Any]) -> None:
        passed = [x if isinstance(x, capi.Tensor) else self._in_buffer(i, x) for i, x in enumerate(arrays)]
        if passed != self._passed:
            self._set_input("main", *passed)
            self._passed = passed

    def _in_buffer(self, index: int, array: Any) -> capi.Tensor:
        buffer = self._buffers[index]
        if buffer is None or (buffer.shape, buffer.dtype) != (array.shape, array.dtype):
            buffer = self._buffers[index] = capi.Tensor.empty(array.shape, array.dtype, self.device)
        buffer.write(array)
        return buffer

    def run(self) -> None:
        self._result = None  # Its memory is free for this run.
        try:
            self._result = self._invoke()
        except RuntimeError:
            self._start()  # The VM would hold the tensors of the failed call for good.
            raise

    def results(self) -> list[Any]:
        return _tensors(self._result)


def _tensors(value: Any) -> list[capi.Tensor]:
    if isinstance(value, capi.Tensor):
        return [value]
    field, size = capi.function("runtime.GetADTFields"), capi.function("runtime.GetADTSize")(value)
    return [tensor for index in range(size) for tensor in _tensors(field(value, index))]


def open_library(path: Path, device: str, is_open: bool, number: int = 0) -> Executor:
    if device == "cuda" and not capi.function("runtime.RuntimeEnabled")("cuda"):
        loader.load_plugin()
    return start(capi.function("runtime.ModuleLoadFromFile")(str(path), "so"), device, is_open, number)


def start(module: capi.Module, device: str, is_open: bool = False, number: int = 0) -> Executor:
    place = capi.DeviceId(DEVICE_TYPES[device], number)
    if module.find("vm_load_executable"):
        return VirtualMachine(module, place, is_open)
    if not module.find("get_graph_json"):
        return AotExecutor(module, place)
    return CudaGraphExecutor(module, place) if device == "cuda" else GraphExecutor(module, place)
