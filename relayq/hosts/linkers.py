"""The compiler that links a module for another machine."""

import os
import re
import shutil
from pathlib import Path

from relayq.errors import RelayqError

_ANDROID_API = 24


def cross_compiler(triple: str) -> str:
    """Raises if it is not installed, with the way to get it."""
    machine = triple.partition("-")[0]
    machine = "aarch64" if machine == "arm64" else re.sub(r"^(arm|thumb).*", "arm", machine)
    if "android" in triple:
        return _android_compiler(machine, triple)
    if "linux" not in triple:
        raise RelayqError(f"relayq knows no linker for {triple}. Pass cc=, or export a .tar file.")
    abi = re.search(r"(gnu|musl)\w*$", triple)
    prefix = f"{machine}-linux-{abi[0] if abi else 'gnu'}"
    for name in (f"{prefix}-g++", f"{prefix}-gcc"):
        if shutil.which(name):
            return name
    package = f" (the package g++-{prefix.replace('_', '-')} on Debian)" if "gnu" in prefix else ""
    raise RelayqError(f"Linking for {triple} needs {prefix}-g++{package}. Install it, or export a .tar file.")


def _android_compiler(machine: str, triple: str) -> str:
    """A GNU/Linux compiler would link glibc, which Android cannot load."""
    if chosen := os.environ.get("TVM_NDK_CC"):
        return chosen
    level = re.search(r"\d+$", triple)
    prefix = "armv7a-linux-androideabi" if machine == "arm" else f"{machine}-linux-android"
    name = f"{prefix}{level[0] if level else _ANDROID_API}-clang++"
    if root := os.environ.get("ANDROID_NDK_HOME"):
        for path in Path(root).glob(f"toolchains/llvm/prebuilt/*/bin/{name}"):
            return str(path)
    raise RelayqError(
        f"Linking for Android needs the NDK's {name}. Set ANDROID_NDK_HOME or TVM_NDK_CC, or export a .tar "
        "file."
    )
