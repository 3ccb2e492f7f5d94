"""Which TVM is installed. Told from its files, since importing TVM loads the whole compiler."""

import importlib.util
import runpy
from pathlib import Path
from typing import Any

from relayq.errors import RelayqError

INSTALL = {"relay": "pip install 'relayq[relay]'", "relax": "pip install 'relayq[relax]'"}
HOW_TO_INSTALL = (
    f"Run `{INSTALL['relay']}` for TVM 0.19 (Relay, AutoTVM) or `{INSTALL['relax']}` for current TVM (Relax)."
)
BUNDLED = Path(__file__).with_name("bundled")
"""In the install that only runs modules: a folder named after the host, with TVM's runtime libraries."""


def bundled_folder() -> Path | None:
    return next(BUNDLED.glob("*"), None)


def runtime_library() -> str:
    """In a full TVM 0.19 that is the compiler's library, which a later `import tvm` must find loaded."""
    if bundled := bundled_folder():
        return str(bundled / "libtvm_runtime.so")
    if host_name() == "relay":
        return tvm_script("_ffi/libinfo.py")["find_lib_path"]()[0]
    return tvm_script("libinfo.py")["find_libtvm_runtime"]()


def tvm_folder() -> Path:
    spec = importlib.util.find_spec("tvm")
    if spec is None or spec.origin is None:
        raise RelayqError(f"relayq needs Apache TVM, which is not installed. {HOW_TO_INSTALL}")
    return Path(spec.origin).parent


def host_name() -> str:
    """Either "relay" or "relax"."""
    if bundled := bundled_folder():
        return bundled.name
    folder = tvm_folder()
    if (folder / "relay").is_dir():
        return "relay"
    if (folder / "tirx").is_dir():
        return "relax"
    raise RelayqError(f"The TVM in {folder} is not one that relayq supports. {HOW_TO_INSTALL}")


def tvm_script(path: str) -> dict[str, Any]:
    """The names that one self-contained file of TVM defines, without importing the package around it."""
    return runpy.run_path(str(tvm_folder() / path))
