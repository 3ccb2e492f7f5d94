"""The CUDA stream that a thread's calls run on, and events, which order work between streams."""

import contextlib
import ctypes
import numbers
import weakref
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

from relayq.errors import RelayqError
from relayq.runtime.cuda.toolkit import call_driver, driver

DEFAULT_STREAM = 1
"""CU_STREAM_LEGACY, which is also DLPack's number for it."""

_UNTIMED = 2  # CU_EVENT_DISABLE_TIMING

_current = ContextVar("relayq_cuda_stream", default=DEFAULT_STREAM)


@contextlib.contextmanager
def cuda_stream(stream: Any) -> Iterator[None]:
    """Calls within the block run on this stream: a `cudaStream_t` as an int, or a library's own object."""
    handle = stream.__cuda_stream__()[1] if hasattr(stream, "__cuda_stream__") else stream
    handle = getattr(handle, "cuda_stream", getattr(handle, "ptr", handle))  # PyTorch, CuPy
    if not isinstance(handle, numbers.Integral) or handle < 0:
        raise RelayqError(f"{stream!r} is not a CUDA stream. Pass its handle, as an int.")
    token = _current.set(int(handle) or DEFAULT_STREAM)
    try:
        yield
    finally:
        _current.reset(token)


def current_stream() -> int:
    return _current.get()


def call_on_stream(name: str, *arguments: Any) -> None:
    """A call of the driver whose last argument is the stream."""
    call_driver(name, *arguments, ctypes.c_void_p(_current.get()))


class Event:
    """A point in a stream's work. Its GPU must be current."""

    def __init__(self) -> None:
        self._handle, self._stream = ctypes.c_void_p(), 0
        call_driver("cuEventCreate", ctypes.byref(self._handle), _UNTIMED)
        weakref.finalize(self, call_driver, "cuEventDestroy_v2", self._handle).atexit = False

    def record(self, stream: int) -> None:
        self._stream = stream
        call_driver("cuEventRecord", self._handle, ctypes.c_void_p(stream))

    def precede(self, stream: int) -> None:
        """Have the stream's later work wait for it."""
        if self._stream and (stream != self._stream or stream != DEFAULT_STREAM):
            call_driver("cuStreamWaitEvent", ctypes.c_void_p(stream), self._handle, 0)

    def wait(self) -> None:
        call_driver("cuEventSynchronize", self._handle)

    @property
    def has_passed(self) -> bool:
        library = driver()
        assert library
        return library.cuEventQuery(self._handle) == 0
