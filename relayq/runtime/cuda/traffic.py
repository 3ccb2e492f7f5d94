"""Takes a module's inputs and results to and from its GPU, on the caller's stream.

Once the sizes have been seen it allocates nothing, and it waits only for results that go to the host.
"""

from __future__ import annotations

import collections
import contextlib
import ctypes
import math
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from relayq.runtime.cuda import dlpack
from relayq.runtime.cuda.dlpack import GpuInput
from relayq.runtime.cuda.streams import DEFAULT_STREAM, Event, call_on_stream, cuda_stream, current_stream
from relayq.runtime.cuda.toolkit import call_driver, on_gpu
from relayq.runtime.executor import Executor

_ALIGNMENT = 256


def _room_for(size: int) -> int:
    """A power of two, so that sizes which vary share a few blocks."""
    return max(1 << (size - 1).bit_length(), _ALIGNMENT)


class _Pinned:
    """Host memory that the GPU copies to and from by itself."""

    def __init__(self, size: int) -> None:
        pointer = ctypes.c_void_p()
        call_driver("cuMemAllocHost_v2", ctypes.byref(pointer), ctypes.c_size_t(size))
        weakref.finalize(self, call_driver, "cuMemFreeHost", pointer).atexit = False
        self.bytes = np.ctypeslib.as_array(ctypes.cast(pointer, ctypes.POINTER(ctypes.c_uint8)), (size,))

    def array(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        return self.bytes[: math.prod(shape) * dtype.itemsize].view(dtype).reshape(shape)


class _Staged:
    """An input in pinned memory."""

    def __init__(self, array: np.ndarray) -> None:
        self._array, self.shape, self.dtype = array, array.shape, array.dtype

    def copy_to(self, address: int) -> None:
        source, size = ctypes.c_void_p(self._array.ctypes.data), ctypes.c_size_t(self._array.nbytes)
        call_on_stream("cuMemcpyHtoDAsync_v2", ctypes.c_uint64(address), source, size)


@dataclass(eq=False)
class _Block:
    """GPU memory for one result at a time. `readers` are the streams that were given the last."""

    tensor: Any
    address: int
    written: Event = field(default_factory=Event)
    readers: set[int] = field(default_factory=set)


class GpuResult:
    """A DLPack tensor. Its memory serves a later call once it, and all that were made of it, are gone."""

    def __init__(self, block: _Block, shape: tuple[int, ...], dtype: np.dtype, gpu: int) -> None:
        self._block, self.shape, self.dtype, self._gpu = block, shape, dtype, gpu

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.CUDA, self._gpu

    def __dlpack__(self, stream: int | None = None, **_: Any) -> Any:
        if stream != dlpack.NO_STREAM:
            self._block.readers.add(stream or DEFAULT_STREAM)
            with on_gpu(self._gpu):
                self._block.written.precede(stream or DEFAULT_STREAM)
        return dlpack.export(self, self._block.address)


class Traffic:
    """It serves one call at a time, with the GPU current."""

    def __init__(self, executor: Executor, gpu: int) -> None:
        self._executor, self._gpu = executor, gpu
        self._last_call, self._between, self._inputs_copied = Event(), Event(), Event()
        self._pinned: dict[tuple[str, int], _Pinned] = {}
        self._free: dict[int, list[_Block]] = collections.defaultdict(list)
        self._borrowed: collections.deque[tuple[Event, list[GpuInput]]] = collections.deque()

    @contextlib.contextmanager
    def turn(self) -> Iterator[None]:
        """Calls share the module's memory, so each follows the last, whatever their streams."""
        self._last_call.precede(current_stream())
        try:
            yield
        finally:
            self._last_call.record(current_stream())

    @contextlib.contextmanager
    def on_default_stream(self) -> Iterator[None]:
        """For work that TVM launches. It keeps its place in the current stream."""
        self._join(current_stream(), DEFAULT_STREAM)
        try:
            with cuda_stream(DEFAULT_STREAM):
                yield
        finally:
            self._join(DEFAULT_STREAM, current_stream())

    def set_inputs(self, arrays: Sequence[Any]) -> None:
        on_host = [i for i, x in enumerate(arrays) if isinstance(x, np.ndarray) and x.size]
        if on_host and not self._inputs_copied.has_passed:
            self._inputs_copied.wait()
        staged = list(arrays)
        for i in on_host:
            copy = self._pinned_array(("input", i), arrays[i].shape, arrays[i].dtype)
            copy[...], staged[i] = arrays[i], _Staged(copy)
        self._executor.set_inputs(staged)
        if on_host:
            self._inputs_copied.record(current_stream())
        if borrowed := [x for x in arrays if isinstance(x, GpuInput)]:
            self._hold_until_copied(borrowed)

    def run(self) -> None:
        with contextlib.nullcontext() if self._executor.is_replayed else self.on_default_stream():
            self._executor.run()

    def outputs(self, stay_on_gpu: bool) -> list[Any]:
        tensors = self._executor.results()
        if stay_on_gpu:
            return [self._kept(x) if dlpack.is_on_gpu(x) else self._executor.read(x) for x in tensors]
        fetched = [self._fetched(i, x) for i, x in enumerate(tensors)]
        call_on_stream("cuStreamSynchronize")
        return [finish() for finish in fetched]

    def _join(self, earlier: int, later: int) -> None:
        if earlier != later:
            self._between.record(earlier)
            self._between.precede(later)

    def _pinned_array(self, key: tuple[str, int], shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        size = math.prod(shape) * dtype.itemsize
        if key not in self._pinned or self._pinned[key].bytes.size < size:
            self._pinned[key] = _Pinned(_room_for(size))
        return self._pinned[key].array(shape, dtype)

    def _hold_until_copied(self, inputs: list[GpuInput]) -> None:
        """Their library could otherwise hand their memory to work on another stream."""
        event = None
        while self._borrowed and self._borrowed[0][0].has_passed:
            event, _ = self._borrowed.popleft()
        event = event or Event()
        event.record(current_stream())
        self._borrowed.append((event, inputs))

    def _fetched(self, number: int, tensor: Any) -> Callable[[], np.ndarray]:
        """Start a copy to the host. The function gives the array, once the stream is done."""
        if not dlpack.is_on_gpu(tensor):
            return lambda: self._executor.read(tensor)
        source = GpuInput("result", tensor, is_ready=True)
        array = self._pinned_array(("result", number), source.shape, source.dtype)
        if array.size:
            addresses = ctypes.c_void_p(array.ctypes.data), ctypes.c_uint64(source.address)
            call_on_stream("cuMemcpyDtoHAsync_v2", *addresses, ctypes.c_size_t(array.nbytes))
        return array.copy

    def _kept(self, tensor: Any) -> GpuResult:
        source = GpuInput("result", tensor, is_ready=True)
        room = _room_for(math.prod(source.shape) * source.dtype.itemsize)
        free = self._free[room]
        if free:
            block = free.pop()
        else:
            memory = self._executor.empty((room,), "uint8")
            block = _Block(memory, GpuInput("result", memory, is_ready=True).address)
        while block.readers:
            self._join(block.readers.pop(), current_stream())
        source.copy_to(block.address)
        block.written.record(current_stream())
        result = GpuResult(block, source.shape, source.dtype, self._gpu)
        weakref.finalize(result, free.append, block).atexit = False
        return result
