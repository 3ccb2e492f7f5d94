"""Builds the C++ in plugin/ once per machine and keeps it in the user's cache folder."""

import ctypes
import hashlib
import os
import platform
import shutil
import subprocess
import tempfile
from pathlib import Path

from filelock import FileLock

from relayq import system
from relayq.errors import RelayqError
from relayq.runtime.cuda import toolkit

_SOURCES = Path(__file__).parent / "plugin"


def folder(tvm_root: Path | None) -> Path:
    """Where the libraries for this TVM are kept. The name changes with anything that they are built from."""
    digest = hashlib.sha256(f"{system.architecture()} {platform.libc_ver()} {tvm_root}".encode())
    for source in sorted(path for path in _SOURCES.rglob("*") if path.suffix in (".cc", ".h", ".txt")):
        digest.update(source.read_bytes())
    return system.cache_folder() / f"cuda-plugin-{digest.hexdigest()[:16]}"


def missing_tools() -> list[str]:
    """The programs that building the plugin needs and this machine lacks."""
    found = {
        "nvcc": toolkit.find_nvcc(),
        "cmake": shutil.which("cmake"),
        "make": shutil.which("make"),
        "g++": shutil.which(os.environ.get("CXX", "c++")),
    }
    return [name for name, path in found.items() if path is None]


def libraries(tvm_root: Path | None) -> Path:
    """The folder of built libraries. It appears whole or not at all, however many processes ask at once."""
    built = folder(tvm_root)
    if built.is_dir():
        return built
    if missing := missing_tools():
        raise RelayqError(
            f"Adding CUDA to this TVM needs {' and '.join(missing)}, not found on PATH. "
            "Install what is missing (nvcc comes with the CUDA toolkit), or use a CPU target."
        )
    built.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(built.with_suffix(".lock")):
        if not built.is_dir():
            _build(built, tvm_root)
    return built


def load_stand_in_driver(tvm_root: Path | None) -> None:
    """Let libraries that link to the NVIDIA driver load on a machine that has none."""
    ctypes.CDLL(str(libraries(tvm_root) / "libno_driver.so"))


def _build(destination: Path, tvm_root: Path | None) -> None:
    log = destination.with_suffix(".log")
    with tempfile.TemporaryDirectory(dir=destination.parent) as scratch, log.open("w") as output:
        options = [f"-DTVM_ROOT={tvm_root or ''}", f"-DCUDAToolkit_NVCC_EXECUTABLE={toolkit.require_nvcc()}"]
        for arguments in (["-S", str(_SOURCES), "-B", scratch, *options], ["--build", scratch, "-j", "4"]):
            if subprocess.run(["cmake", *arguments], stdout=output, stderr=output, check=False).returncode:
                raise RelayqError(f"Building the CUDA plugin failed. The compiler's messages are in {log}.")
        finished = Path(scratch, "finished")
        finished.mkdir()
        for library in Path(scratch).glob("*.so"):
            library.rename(finished / library.name)
        finished.rename(destination)
