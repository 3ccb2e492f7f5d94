"""Import the installed TVM's compiler, with a clear message if it is one that relayq cannot use."""

import importlib
import re
from types import ModuleType

from relayq.errors import RelayqError
from relayq.runtime.installed import HOW_TO_INSTALL, INSTALL, bundled_folder, host_name

# Older versions are refused. Newer ones are tried.
TESTED = {"relay": (0, 19), "relax": (0, 27)}


def import_host() -> ModuleType:
    """`relay/host.py` or `relax/host.py`. Importing it registers relayq's ops with TVM."""
    if bundled_folder():
        raise RelayqError(f"This install of relayq only runs modules. {HOW_TO_INSTALL}")
    name = host_name()
    try:
        import tvm
    except (ImportError, OSError, RuntimeError) as error:
        raise RelayqError(
            f"TVM does not load ({_first_line(error)}). Mend it with `{INSTALL[name]}`."
        ) from error
    version = _release(tvm.__version__)
    if version < TESTED[name]:
        raise RelayqError(f"relayq does not support TVM {tvm.__version__}. {HOW_TO_INSTALL}")
    if not hasattr(tvm, name):
        raise RelayqError("Only TVM's runtime is loaded, so it cannot compile. Unset TVM_USE_RUNTIME_LIB.")
    try:
        host = importlib.import_module(f"relayq.hosts.{name}.host")
        if version > TESTED[name]:
            importlib.import_module("relayq.hosts.self_test").check(host)
    except Exception as error:
        if version == TESTED[name]:
            raise
        tested = ".".join(map(str, TESTED[name]))
        raise RelayqError(
            f"relayq was tested with TVM {tested}, and does not work with this TVM {tvm.__version__} "
            f"({_first_line(error)}). Run `{INSTALL[name]}` for the tested one."
        ) from error
    return host


def _release(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]
