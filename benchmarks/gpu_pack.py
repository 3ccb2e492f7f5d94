"""Packs the GPU benchmark with TVM 0.19 and what else it imports, for a host with no network.

That host must have Python with NumPy, SciPy and Pillow, the CUDA toolkit, cmake and g++.
"""

import importlib.util
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from relayq.runtime import installed

LIMIT_BYTES = 60 << 20
ROOT = Path(__file__).resolve().parent.parent
PACKAGES = (
    *("attrs", "cloudpickle", "decorator", "psutil", "tornado", "typing_extensions", "xgboost-cpu"),  # TVM's
    *("filelock", "ml_dtypes", "onnx", "protobuf", "pyelftools", "threadpoolctl", "tqdm"),  # relayq's
    *("iniconfig", "packaging", "pluggy", "pygments", "pytest"),
)
# Of TVM's sources and third-party code, only what the CUDA plugin is built from.
TVM_SOURCES = ("src/runtime", "3rdparty/dlpack/include", "3rdparty/dmlc-core/include")
TVM_UNUSED = ("3rdparty", "src", "golang", "jvm", "rust", "web", "libtvm_runtime.so")
UNUSED = ("onnx/backend", "onnx/test", "tornado/test", "bin")

LAUNCHER = """#!/bin/sh
here=$(dirname "$(readlink -f "$0")")
PYTHONPATH="$here:$here/packages" exec python3 "$here/benchmarks/gpu.py" "$@"
"""


def pack(archive: Path, python_version: str) -> None:
    if installed.host_name() != "relay":
        sys.exit(
            f"Only TVM 0.19 is small enough to pack. Use an environment with `{installed.INSTALL['relay']}`."
        )
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "relayq-gpu")
        for name in ("relayq", "benchmarks", "tests"):
            shutil.copytree(ROOT / name, folder / name)
        shutil.copy(ROOT / "pyproject.toml", folder)
        (folder / "run").write_text(LAUNCHER)
        (folder / "run").chmod(0o755)
        _add_packages(folder / "packages", python_version)
        _add_tvm(folder / "packages")
        compress = "xz --threads=1 --x86 --lzma2=preset=6,dict=64MiB"
        command = ["tar", "--exclude=__pycache__", "-I", compress, "-cf", str(archive.resolve()), folder.name]
        subprocess.run(command, cwd=scratch, check=True)
    size = archive.stat().st_size
    print(f"{archive}: {size / 2**20:.1f} MiB. Unpack it with `tar xf`, and start relayq-gpu/run.")
    if size > LIMIT_BYTES:
        sys.exit("That is over 60 MiB.")


def _add_packages(folder: Path, python_version: str) -> None:
    options = [
        "--quiet",
        "--no-deps",
        "--no-compile",
        "--only-binary=:all:",
        f"--python-version={python_version}",
    ]
    subprocess.run(
        [sys.executable, "-m", "pip", "install", *options, f"--target={folder}", *PACKAGES], check=True
    )
    for name in UNUSED:
        shutil.rmtree(folder / name, ignore_errors=True)


def _add_tvm(folder: Path) -> None:
    """Its Python is the same for every version, since it calls its library through ctypes."""
    tvm, llvm = installed.tvm_folder(), importlib.util.find_spec("llvm")
    assert llvm and llvm.submodule_search_locations
    shutil.copytree(tvm, folder / "tvm", ignore=lambda parent, _: TVM_UNUSED if Path(parent) == tvm else ())
    for name in TVM_SOURCES:
        shutil.copytree(tvm / name, folder / "tvm" / name)
    (folder / "llvm/lib").mkdir(parents=True)
    shutil.copy(Path(llvm.submodule_search_locations[0], "lib/libLLVM.so"), folder / "llvm/lib")
