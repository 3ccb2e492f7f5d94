"""All that relayq asks of the operating system beyond what Python makes portable. It is written for Linux."""

import _ctypes
import contextlib
import ctypes
import functools
import math
import mmap
import os
import platform
import shutil
import signal
import tempfile
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path

_CLOSE_ON_EXEC = 1  # MFD_CLOEXEC


def architecture() -> str:
    """Such as "x86_64" or "aarch64"."""
    return platform.machine()


def interpreter_file() -> Path:
    return Path("/proc/self/exe")


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "relayq"


@functools.cache
def cpu_flags() -> set[str]:
    """The extensions that this CPU has, by the kernel's names for them."""
    with Path("/proc/cpuinfo").open(encoding="utf-8") as lines:
        return next((set(line.split()) for line in lines if line.startswith(("flags", "Features"))), set())


def logical_cpus() -> int:
    """How many this process may use."""
    return len(os.sched_getaffinity(0))


def physical_cores() -> int:
    """How many this process may use."""
    return len(set(map(_core_of, os.sched_getaffinity(0))))


@functools.cache
def _core_of(cpu: int) -> str:
    siblings = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
    return siblings.read_text() if siblings.exists() else str(cpu)


def undo_tvm_pinning() -> None:
    """Stock TVM's pool confines the thread that starts it to the first CPUs, by default half of them.

    It shows by its workers, one on each of those CPUs but the first. What the thread had before is lost.
    """
    own = os.sched_getaffinity(0)
    if len(own) in (1, os.cpu_count()):
        return
    pinned: set[int] = set()
    for task in Path("/proc/self/task").iterdir():
        with contextlib.suppress(ProcessLookupError):
            cpus = os.sched_getaffinity(int(task.name))
            pinned |= cpus if len(cpus) == 1 else set()
    if pinned == own - {min(own)} and "libtvm" in Path("/proc/self/maps").read_text():
        os.sched_setaffinity(0, range(os.cpu_count() or 1))


@functools.cache
def cpu_quota() -> int | None:
    """The cores' worth of time that this process's container is allowed, if it has a limit."""
    with contextlib.suppress(OSError, ValueError):  # No control group, or "max".
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        return math.ceil(quota / period)
    return None


def around_fork(before: Callable[[], None], after: Callable[[], None]) -> None:
    """`after` runs in both processes."""
    os.register_at_fork(before=before, after_in_parent=after, after_in_child=after)


def end_process_after(seconds: int) -> None:
    """It takes effect even inside native code. 0 lifts it."""
    signal.alarm(seconds)


def mapped(path: str | os.PathLike[str]) -> memoryview:
    """A file's bytes, which take memory only from when they are read until `release`."""
    with Path(path).open("rb") as file:
        is_empty = not os.fstat(file.fileno()).st_size
        return memoryview(b"" if is_empty else mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))


def release(array: object) -> None:
    """If the array is a view of a file mapped read-only, give back the file's pages. It stays readable."""
    while hasattr(array, "base"):
        array = array.base
    source = array.obj if isinstance(array, memoryview) else array
    if isinstance(source, mmap.mmap) and memoryview(source).readonly:
        source.madvise(mmap.MADV_DONTNEED)


def _file_in_memory() -> int:
    """From the C library, since a Python that was built for old systems, as uv's are, has no such call."""
    descriptor = ctypes.CDLL(None, use_errno=True).memfd_create(b"relayq", _CLOSE_ON_EXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor


@contextlib.contextmanager
def fresh_name(library: Path, private: bool) -> Iterator[Path]:
    """A path to load a library by. Under a name it has seen before, the loader hands back the old contents.

    The loader also shares one instance among all loads of a file. A `private` path is that of a copy.
    """
    with contextlib.ExitStack() as stack:
        link = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="relayq-")), "module.so")
        if private:
            descriptor = _file_in_memory()
            stack.callback(os.close, descriptor)
            link.symlink_to(shutil.copyfile(library, f"/proc/self/fd/{descriptor}"))
        else:
            link.symlink_to(library.resolve())
        yield link


class LoadedLibrary:
    """The symbols of a library that is loaded already. It stays loaded while this object lives."""

    def __init__(self, path: Path) -> None:
        self.symbols = ctypes.PyDLL(str(path), os.RTLD_NOLOAD | os.RTLD_LAZY)
        weakref.finalize(self, _ctypes.dlclose, self.symbols._handle).atexit = False
