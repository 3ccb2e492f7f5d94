"""AutoTVM's `LocalBuilder` and `LocalRunner`, for any task, with CUDA added and no port open.

The stock runner starts a server that runs any code that it is sent, for whoever connects.
"""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tvm
from tvm import autotvm
from tvm.contrib import tar
from tvm.contrib.popen_pool import PopenPoolExecutor

from relayq.runtime.threads import POOL_SOURCE, thread_count


def _archive(output: str, files: list[str]) -> None:
    """Stock TVM's way to pack a build. A worker that unpickles this imports relayq, which adds CUDA."""
    tar.tar(output, [*files, str(POOL_SOURCE)])


_archive.output_format = tar.tar.output_format  # type: ignore[attr-defined]


class LocalBuilder(autotvm.LocalBuilder):
    def __init__(self, timeout: float = 60, **options: Any) -> None:
        super().__init__(timeout, **{"build_func": _archive, **options})


class LocalRunner(autotvm.LocalRunner):
    """Candidates run in a worker process, which is replaced if one of them crashes or hangs."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.module_loader: Any = self.module_loader or _load_here
        self.executor = PopenPoolExecutor(1, self.timeout, _use_threads, (thread_count(),))

    def set_task(self, task: Any) -> None:
        self.task = task

    def get_build_kwargs(self) -> dict[str, Any]:
        """The limits of the GPU, against which the builder checks each candidate."""
        if "cuda" not in self.task.target.keys:
            return {"checks": {}}
        gpu = tvm.cuda()
        limits = dict(
            zip(("max_thread_x", "max_thread_y", "max_thread_z"), gpu.max_thread_dimensions, strict=True)
        )
        limits["max_threads_per_block"] = gpu.max_threads_per_block
        limits["max_shared_memory_per_block"] = gpu.max_shared_memory_per_block
        return {"checks": {"gpu": limits}}


def _use_threads(count: int) -> None:
    os.environ["TVM_NUM_THREADS"] = str(count)


@contextlib.contextmanager
def _load_here(server: Any, build: Any) -> Iterator[tuple[Any, Any]]:
    session = tvm.rpc.LocalSession()
    session.upload(build.filename)
    yield session, session.load_module(Path(build.filename).name)
