"""Loads each TVM's CUDA runtime into the process. This imports no compiler, so `relayq.load` can use it."""

import ctypes
import functools
from pathlib import Path

from relayq.errors import RelayqError
from relayq.runtime import installed
from relayq.runtime.cuda import native, toolkit

DEVICE_API = "device_api.cuda"
MODULE_LOADER = "runtime.module.loadbinary_cuda"

_PLUGIN_FITS = "0.19."


def plugin_folder() -> Path:
    """The plugin's libraries for the installed TVM 0.19, built if need be."""
    root, version = installed.tvm_folder(), installed.tvm_script("_ffi/libinfo.py")["__version__"]
    if not version.startswith(_PLUGIN_FITS) or not (root / "src/runtime/cuda").is_dir():
        raise RelayqError(
            f"This TVM ({version}) was built without CUDA, and the plugin fits only the 0.19 wheel. "
            f"Install that with `{installed.INSTALL['relay']}`, or rebuild TVM with USE_CUDA=ON."
        )
    return native.libraries(root)


def runtime_library() -> Path:
    """The library that gives the installed TVM's runtime its CUDA device."""
    name = "libtvm_cuda_runtime.so" if installed.host_name() == "relay" else "libtvm_runtime_cuda.so"
    if bundled := installed.bundled_folder():
        if not (bundled / name).exists():
            raise RelayqError("This runtime has no CUDA. Make one that has, with `relayq runtime --cuda`.")
        return bundled / name
    return (plugin_folder() if installed.host_name() == "relay" else installed.tvm_folder() / "lib") / name


@functools.cache
def load_plugin() -> None:
    """Give TVM 0.19's runtime, which must be loaded, its CUDA device and modules."""
    library = runtime_library()
    if toolkit.driver() is None:
        native.load_stand_in_driver(installed.tvm_folder())
    # The library refuses to replace what `hosts.relay.cuda.register` put there.
    for name in (DEVICE_API, MODULE_LOADER):
        ctypes.CDLL(None).TVMFuncRemoveGlobal(name.encode())
    _open(library)


@functools.cache
def load_relax_runtime() -> None:
    """TVM 0.27 ships its CUDA runtime, but skips it where there is no driver."""
    if toolkit.driver() is None:
        native.load_stand_in_driver(None)
    _open(runtime_library())


def _open(library: Path) -> None:
    try:
        ctypes.CDLL(str(library))
    except OSError as error:
        raise RelayqError(
            f"TVM's CUDA runtime does not load ({error}). "
            "Install that version of the CUDA toolkit and put its lib64 folder on LD_LIBRARY_PATH."
        ) from None
