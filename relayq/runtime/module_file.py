"""What a module's file says about it. None of its code runs, so a file that would crash is only refused."""

import re
from pathlib import Path
from typing import BinaryIO

from elftools.common.exceptions import ELFError
from elftools.elf.elffile import ELFFile

from relayq import system
from relayq.errors import RelayqError
from relayq.runtime import installed
from relayq.runtime.manifest import SECTION, Manifest

# The symbol under which each TVM packs a network into a library.
_HOST_SYMBOLS = {"relay": "__tvm_dev_mblob", "relax": "__tvm_ffi__library_bin"}
# Manifests of version 1 have no section, and may lie anywhere in the file.
_VERSION_1_MANIFEST = re.compile(rb"relayq-manifest-v1:(\{[ -~]*\})\n")
# How TVM packs device code: the kind of module, on Relax its size, and its format. Strings have a length.
_PACKED_CUDA = re.compile(rb"\x04\0{7}cuda(?:.{8})?.\0{7}(?:cubin|fatbin|ptx|cuda)", re.DOTALL)


def read_manifest(path: Path) -> Manifest:
    """The sum of the module's manifests. If relayq had no part in the module, it holds only the device."""
    try:
        with path.open("rb") as file:
            library = _whole_library(path, file)
            _check_host(path, library)
            if section := library.get_section_by_name(SECTION):
                return Manifest.total(section.data().split(b"\0"))
        content = system.mapped(path)
    except OSError as error:
        raise RelayqError(f"Cannot read {path}: {error.strerror}.") from None
    except ELFError:
        raise RelayqError(f"{path} is truncated. Copy or compile it again.") from None
    manifest = Manifest.total(map(bytes, _VERSION_1_MANIFEST.findall(content)))
    manifest.device = "cuda" if _PACKED_CUDA.search(content) else "cpu"
    return manifest


def _whole_library(path: Path, file: BinaryIO) -> ELFFile:
    """Loading a truncated library kills the process. A whole one ends with its table of sections."""
    if file.read(4) != b"\x7fELF":
        raise RelayqError(
            f"{path} is not a shared library. `relayq compile MODEL.onnx -o model.so` makes one."
        )
    library = ELFFile(file)
    if library["e_shoff"] + library["e_shentsize"] * library["e_shnum"] > library.stream_len:
        raise ELFError
    with system.interpreter_file().open("rb") as interpreter:
        if library["e_machine"] != ELFFile(interpreter)["e_machine"]:
            raise RelayqError(f"{path} was compiled for another kind of CPU. Compile it with `--target cpu`.")
    return library


def _check_host(path: Path, library: ELFFile) -> None:
    names = library.get_section_by_name(".dynstr")
    symbols = names.data() if names else b""
    host = next((name for name, symbol in _HOST_SYMBOLS.items() if f"{symbol}\0".encode() in symbols), None)
    if host is None:
        raise RelayqError(f"{path} is not a network exported by TVM. `relayq compile` makes one.")
    if host != installed.host_name():
        raise RelayqError(
            f"{path} was built with {host.title()}, and this TVM cannot load it. Compile it again here, "
            f"or load it in an environment made with `{installed.INSTALL[host]}`."
        )
