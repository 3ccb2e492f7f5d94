"""How many threads a module runs on. `pool.c` has the threads themselves."""

import ctypes
import functools
import logging
import numbers
import os
from collections.abc import Callable
from pathlib import Path

from relayq import system
from relayq.errors import RelayqError

logger = logging.getLogger("relayq")

POOL_SOURCE = Path(__file__).with_name("pool.c")

_LAUNCH_POINTER = "__TVMBackendParallelLaunch"

# Only calls shorter than this can lose more to the traffic between cores than they gain.
_SHORT_CALL_SECONDS = 0.003
# A pace is measured over calls that add up to this long.
_STRETCH_SECONDS = 0.01
_MOST_STRETCHES_BETWEEN_TRIALS = 128


def thread_count(requested: int | None = None) -> int:
    """`requested`, or what TVM's environment variables say, or one thread for each physical core."""
    if requested is None:
        setting = os.environ.get("TVM_NUM_THREADS") or os.environ.get("OMP_NUM_THREADS", "")
        cores = system.physical_cores()
        requested = (
            int(setting) if setting.isdecimal() and int(setting) else min(cores, system.cpu_quota() or cores)
        )
    if not isinstance(requested, numbers.Integral) or requested < 1:
        raise RelayqError(f"threads must be a positive integer, not {requested!r}.")
    return min(int(requested), system.logical_cpus())


class Pool:
    """The pool that a loaded module's kernels run on. `use(count)` holds for the calling thread.

    A module that relayq exported has a pool in it. Any other is pointed at the one installed with relayq.
    """

    def __init__(self, module: Path) -> None:
        self._library = system.LoadedLibrary(module)
        self.symbols = symbols = self._library.symbols
        self.use: Callable[[int], object] = lambda count: None
        if hasattr(symbols, "relayq_set_threads"):
            self.use = symbols.relayq_set_threads
        elif hasattr(symbols, _LAUNCH_POINTER) and (pool := _installed_pool()):
            launch = ctypes.cast(pool.relayq_launch, ctypes.c_void_p)
            ctypes.c_void_p.in_dll(symbols, _LAUNCH_POINTER).value = launch.value
            self.use = pool.relayq_set_threads


@functools.cache
def _installed_pool() -> ctypes.PyDLL | None:
    for library in POOL_SOURCE.parent.glob("_pool.*.so"):
        return ctypes.PyDLL(str(library))
    logger.warning(
        "This module has no thread pool of its own, and relayq was installed without a C compiler. It runs "
        "on TVM's pool, which ignores `threads` and is slow on a busy machine. Export it with relayq.build."
    )
    return None


class ThreadChoice:
    """Whether a model's short calls are faster on all its threads or on one.

    That depends on how far apart the cores are and on what else runs, and both change. So now and then a
    stretch of calls tries the other count, ever more rarely while it keeps losing.
    """

    def __init__(self, threads: int) -> None:
        self.count = self._best = self._most = threads
        self._pace = 0.0
        self._between_trials = self._until_trial = 2
        self._calls, self._seconds = 0.0, 0.0

    def record(self, seconds: float, size: float = 1) -> None:
        """Take in the time of a call that ran on `count` threads. Times are compared per unit of `size`."""
        self._calls += size
        self._seconds += seconds
        if self._seconds < _STRETCH_SECONDS or self._most == 1:
            return
        pace = self._seconds / self._calls
        self._calls, self._seconds = 0, 0.0
        if self.count == self._best:
            self._end_usual_stretch(pace)
        else:
            self._end_trial(pace)

    def _end_usual_stretch(self, pace: float) -> None:
        self._pace = pace
        self._until_trial -= 1
        if self._until_trial <= 0 and self._best == 1:
            self.count = self._most
        elif self._until_trial <= 0 and pace < _SHORT_CALL_SECONDS:
            self.count = 1

    def _end_trial(self, pace: float) -> None:
        if pace < self._pace:
            self._best, self._between_trials = self.count, 2
        else:
            self._between_trials = min(4 * self._between_trials, _MOST_STRETCHES_BETWEEN_TRIALS)
        self.count, self._until_trial = self._best, self._between_trials
