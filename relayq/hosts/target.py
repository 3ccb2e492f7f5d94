"""TVM targets from the short names of the command line."""

import difflib
import re
from typing import Any

import tvm

from relayq import system
from relayq.errors import RelayqError
from relayq.kernels.cuda.machine import architecture
from relayq.kernels.jit import native_target
from relayq.runtime import manifest

_MACHINES = ("x86_64", "aarch64")
_FORMS = "Use cpu, cpu:NAME (such as cpu:haswell), cuda, cuda:ARCH (such as cuda:sm_80), or a TVM target."


def parse(target: Any) -> Any:
    """A TVM target from "cpu" (this machine), "cpu:haswell", "cuda", "cuda:sm_75" or TVM's own forms."""
    short = re.fullmatch(r"(cpu|cuda)(?::(\S*))?", target) if isinstance(target, str) else None
    if short:
        kind, model = short.groups()
        if kind == "cuda":
            return _cuda(model)
        return native_target() if model is None else _cpu(model)
    try:
        parsed = target if isinstance(target, tvm.target.Target) else tvm.target.Target(target)
    except (ValueError, TypeError, RuntimeError):
        raise RelayqError(f"{target!r} is not a target. {_FORMS}") from None
    if parsed.kind.name not in ("llvm", "cuda"):
        raise RelayqError(f"relayq has no kernels for {parsed.kind.name} targets. {_FORMS}")
    return parsed


def device(target: Any) -> str:
    return "cuda" if target.kind.name == "cuda" else "cpu"


def cpu_flags(target: Any) -> list[str]:
    """What the CPU must have to run a module built for this target."""
    host = target if target.kind.name == "llvm" else target.host
    if host is None or host.kind.name != "llvm":
        return []
    return manifest.cpu_flags(map(str, tvm.target.codegen.llvm_get_cpu_features(host)))


def cross_compiler(target: Any) -> str | None:
    """The usual name of the linker for a target whose architecture is not this machine's."""
    host = target if target.host is None else target.host
    machine = str(host.attrs.get("mtriple", "")).partition("-")[0]
    return f"{machine}-linux-gnu-g++" if machine not in ("", system.architecture()) else None


def _cpu(model: str) -> Any:
    known: dict[str, dict[str, str]] = {}
    for machine in (*_MACHINES, system.architecture()):
        family = {"kind": "llvm"}
        if machine != system.architecture():
            family["mtriple"] = f"{machine}-linux-gnu"
        for name in tvm.target.codegen.llvm_get_cpu_archlist(tvm.target.Target(family)):
            known[str(name)] = family
    if model not in known:
        nearest = difflib.get_close_matches(model, known, n=1)
        hint = f"Did you mean cpu:{nearest[0]}?" if nearest else _FORMS
        raise RelayqError(f"LLVM knows no CPU named {model!r}. {hint}")
    return tvm.target.Target({**known[model], "mcpu": model})


def _cuda(arch: str | None) -> Any:
    if arch is None:
        arch = architecture()
    if not re.fullmatch(r"sm_\d{2,3}[af]?", arch):
        raise RelayqError(f"{arch!r} is not a CUDA architecture. {_FORMS}")
    return tvm.target.Target({"kind": "cuda", "arch": arch}, host="llvm")
