"""The CUDA toolkit and driver of this machine: finding them, and compiling kernels."""

import contextlib
import ctypes
import functools
import numbers
import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from relayq.errors import RelayqError


def find_nvcc() -> str | None:
    homes = [os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH"), "/usr/local/cuda"]
    folders = [*os.get_exec_path(), *(f"{home}/bin" for home in homes if home)]
    return shutil.which("nvcc", path=os.pathsep.join(folders))


def require_nvcc() -> str:
    nvcc = find_nvcc()
    if nvcc is None:
        raise RelayqError(
            "Building for CUDA needs nvcc, which was not found. "
            "Install the CUDA toolkit, and put nvcc on PATH or set CUDA_HOME."
        )
    return nvcc


@functools.cache
def driver() -> ctypes.CDLL | None:
    """NVIDIA's driver library, or None where none is installed."""
    try:
        library = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    return library if hasattr(library, "cuInit") else None


def require_gpu(number: int = 0) -> None:
    library, count = driver(), ctypes.c_int()
    if library is None or library.cuInit(0):
        raise RelayqError(
            "Running a CUDA module needs an NVIDIA GPU and its driver, and this machine has none that works. "
            "Run it on another, or compile the model with `--target cpu`."
        )
    call_driver("cuDeviceGetCount", ctypes.byref(count))
    if not isinstance(number, numbers.Integral) or not 0 <= number < count.value:
        raise RelayqError(f"There is no GPU {number!r}. This machine's are 0 to {count.value - 1}.")


@contextlib.contextmanager
def on_gpu(number: int) -> Iterator[None]:
    """Make it current on this thread, as the driver's calls need. Afterwards the caller's own is again."""
    callers = ctypes.c_void_p()
    call_driver("cuCtxGetCurrent", ctypes.byref(callers))
    call_driver("cuCtxSetCurrent", _primary_context(number))
    try:
        yield
    finally:
        call_driver("cuCtxSetCurrent", callers)


@functools.cache
def _primary_context(number: int) -> ctypes.c_void_p:
    context = ctypes.c_void_p()
    call_driver("cuDevicePrimaryCtxRetain", ctypes.byref(context), int(number))
    return context


def call_driver(name: str, *arguments: Any) -> None:
    library = driver()
    assert library is not None
    if status := getattr(library, name)(*arguments):
        text = ctypes.c_char_p()
        library.cuGetErrorString(status, ctypes.byref(text))
        raise RuntimeError(f"{name} failed: {(text.value or b'unknown error').decode()}")


def compile_kernels(source: str, architectures: Sequence[str]) -> bytearray:
    """A fatbin without fast math. For each architecture it has machine code, and PTX for later ones."""
    with tempfile.TemporaryDirectory(prefix="relayq-") as folder:
        code, image = Path(folder, "kernels.cu"), Path(folder, "kernels.fatbin")
        code.write_text(source, encoding="utf-8")
        command = [require_nvcc(), "--fatbin", "-O3", "-DRQ_EACH_ARCHITECTURE", "-o", str(image), str(code)]
        for real in architectures:
            virtual = real.replace("sm", "compute")
            command.append(f"-gencode=arch={virtual},code=[{real},{virtual}]")
        command += ["--threads=0"] if len(architectures) > 1 else []
        result = subprocess.run(command, capture_output=True, text=True, check=False)
        if lacking := re.search(r"Unsupported gpu architecture '[a-z]+_(\w+)'", result.stderr):
            raise RelayqError(
                f"{command[0]} cannot compile for sm_{lacking[1]}. Choose an architecture from "
                "`nvcc --list-gpu-code`, or another toolkit (before sm_75, CUDA 12)."
            )
        if result.returncode:
            raise RuntimeError(f"nvcc failed:\n{result.stdout}{result.stderr}")
        return bytearray(image.read_bytes())
