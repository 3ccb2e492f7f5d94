"""`relayq runtime`: a wheel that only runs modules, made from this install and its TVM's runtime library."""

import shutil
import subprocess
import sys
import sysconfig
import tempfile
from argparse import Namespace
from importlib import metadata
from pathlib import Path

import relayq
from relayq.errors import RelayqError
from relayq.files import atomic_write, check_writable
from relayq.report import text
from relayq.runtime import installed
from relayq.runtime.cuda import loader

# `load`, and the part of `hosts` that `import relayq` runs.
_FILES = (
    "__init__.py",
    "errors.py",
    "system.py",
    "hosts/__init__.py",
    "hosts/autoload.py",
    "hosts/installed.py",
)
_REQUIREMENTS = ("filelock", "numpy>=2", "pyelftools")


def run(args: Namespace) -> None:
    check_writable(args.folder / "relayq.whl")
    host = installed.host_name()
    libraries = [Path(installed.runtime_library()).with_name("libtvm_runtime.so")]
    if not libraries[0].exists():
        raise RelayqError(f"This TVM has no {libraries[0]}. Build its target tvm_runtime.")
    with tempfile.TemporaryDirectory(prefix="relayq-") as scratch:
        root = Path(scratch, "wheel")
        _copy_package(root / "relayq", host, libraries + ([loader.runtime_library()] if args.cuda else []))
        _write_metadata(root, host)
        command = [sys.executable, "-m", "wheel", "pack", "--dest-dir", scratch, str(root)]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        (wheel,) = Path(scratch).glob("*.whl")
        with atomic_write(args.folder / wheel.name) as draft:
            shutil.copyfile(wheel, draft)
        size = text.megabytes(wheel.stat().st_size)
    print(f"Wrote {args.folder / wheel.name} ({size}). Install it with pip where modules are to run.")


def _copy_package(copy: Path, host: str, libraries: list[Path]) -> None:
    package = Path(relayq.__file__).parent
    shutil.copytree(
        package / "runtime", copy / "runtime", ignore=shutil.ignore_patterns("__pycache__", "plugin")
    )
    bundled = copy / installed.BUNDLED.relative_to(package) / host
    for folder in (copy / "hosts", bundled):
        folder.mkdir(parents=True)
    for name in _FILES:
        shutil.copy(package / name, copy / name)
    notices = (path for name in ("LICENSE", "NOTICE") for path in installed.tvm_folder().glob(name))
    for path in (*libraries, *notices):
        shutil.copy(path, bundled)


def _write_metadata(root: Path, host: str) -> None:
    """It has relayq's own name, so that pip never mixes its files with those of a full install."""
    version = f"{relayq.__version__}+runtime.{host}"
    pins = [f"apache-tvm-ffi=={metadata.version('apache-tvm-ffi')}"] if host == "relax" else []
    platform = sysconfig.get_platform().replace("-", "_")
    files = {
        "METADATA": [
            *("Metadata-Version: 2.1", "Name: relayq", f"Version: {version}", "License: Apache-2.0"),
            "Requires-Python: >=3.14",
            *(f"Requires-Dist: {each}" for each in (*_REQUIREMENTS, *pins)),
        ],
        "WHEEL": [
            "Wheel-Version: 1.0",
            "Generator: relayq",
            "Root-Is-Purelib: false",
            f"Tag: py3-none-{platform}",
        ],
    }
    folder = root / f"relayq-{version}.dist-info"
    folder.mkdir()
    for name, lines in files.items():
        (folder / name).write_text("\n".join(lines) + "\n", "utf-8")
