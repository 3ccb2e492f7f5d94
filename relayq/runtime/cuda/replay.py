"""CUDA graphs: a network's launches, recorded once and then issued by a single call."""

import ctypes
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from relayq.runtime.cuda.streams import call_on_stream
from relayq.runtime.cuda.toolkit import call_driver, on_gpu

_NON_BLOCKING = 1  # CU_STREAM_NON_BLOCKING
# Relax pools memory for all threads, so another may take what the first run freed. This mode allows a
# recording run to allocate.
_RELAXED = 2  # CU_STREAM_CAPTURE_MODE_RELAXED


class Replay:
    """Calling it repeats, on the current stream, the launches that `run` made, on the same memory.

    `use_stream` sends the calling thread's launches to a stream. `run` is called twice: first to load
    the kernels and fill the pools of memory.
    """

    def __init__(self, run: Callable[[], Any], use_stream: Callable[[int], Any], gpu: int) -> None:
        self._graph = ctypes.c_void_p()
        # TVM pools scratch memory by thread. No other work must take or free what the graph refers to,
        # so it is recorded on a thread of its own, which lives as long as the graph.
        self._thread = ThreadPoolExecutor(1, "relayq-cuda-graph")
        self._thread.submit(on_gpu(gpu)(self._record), run, use_stream).result()
        weakref.finalize(self, call_driver, "cuGraphExecDestroy", self._graph).atexit = False

    def __call__(self) -> None:
        call_on_stream("cuGraphLaunch", self._graph)

    def _record(self, run: Callable[[], Any], use_stream: Callable[[int], Any]) -> None:
        run()
        call_driver("cuStreamSynchronize", None)
        stream, recording = ctypes.c_void_p(), ctypes.c_void_p()
        call_driver("cuStreamCreate", ctypes.byref(stream), _NON_BLOCKING)
        use_stream(stream.value or 0)
        call_driver("cuStreamBeginCapture_v2", stream, _RELAXED)
        try:
            run()
        finally:
            use_stream(0)
            call_driver("cuStreamEndCapture", stream, ctypes.byref(recording))
            call_driver("cuStreamDestroy_v2", stream)
        call_driver("cuGraphInstantiateWithFlags", ctypes.byref(self._graph), recording, ctypes.c_uint64(0))
        call_driver("cuGraphDestroy", recording)
