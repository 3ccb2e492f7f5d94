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


def tvm_folder() -> Path:
    spec = importlib.util.find_spec("tvm")
    if spec is None or spec.origin is None:
        raise RelayqError(f"relayq needs Apache TVM, which is not installed. {HOW_TO_INSTALL}")
    return Path(spec.origin).parent


def host_name() -> str:
    """Either "relay" or "relax"."""
    folder = tvm_folder()
    if (folder / "relay").is_dir():
        return "relay"
    if (folder / "tirx").is_dir():
        return "relax"
    raise RelayqError(f"The TVM in {folder} is not one that relayq supports. {HOW_TO_INSTALL}")


def tvm_script(path: str) -> dict[str, Any]:
    """The names that one self-contained file of TVM defines, without importing the package around it."""
    return runpy.run_path(str(tvm_folder() / path))
