"""TVM targets from the short names of the command line."""

import difflib
import itertools
import re
from typing import Any

import tvm

from relayq import system
from relayq.config import check_flag
from relayq.errors import RelayqError
from relayq.kernels.cuda.machine import ARCHITECTURE, NO_TENSOR_CORES, architectures, number_of
from relayq.kernels.jit import native_target
from relayq.kernels.planner import BACKENDS
from relayq.runtime import manifest

# The triple of each family of CPUs. LLVM also lists 64-bit cores as 32-bit ones, so the later family wins.
_TRIPLES = {"arm": "armv7-linux-gnueabihf", "aarch64": "aarch64-linux-gnu", "x86_64": "x86_64-linux-gnu"}
_FORMS = "Use cpu, cpu:NAME (such as cpu:haswell), cuda, cuda:ARCH (such as cuda:sm_80), or a TVM target."


def parse_all(target: Any, tensor_cores: bool = True) -> list[Any]:
    """TVM targets from "cpu" (this machine), "cpu:haswell,znver4", "cuda", "cuda:sm_75" or TVM's own forms.

    Several are generations of one family of CPUs, and the most demanding comes first. Several
    architectures of GPU are one target.
    """
    check_flag("tensor_cores", tensor_cores)
    parsed = _parsed(target)
    if tensor_cores:
        return parsed
    if device(parsed[0]) != "cuda":
        raise RelayqError("Only a CUDA target has tensor cores to go without. Add --target cuda.")
    return [_with_keys(parsed[0], [NO_TENSOR_CORES])]


def _parsed(target: Any) -> list[Any]:
    short = re.fullmatch(r"(cpu|cuda)(?::(.*))?", target) if isinstance(target, str) else None
    if short and short[1] == "cuda":
        return [_cuda(short[2])]
    if short and short[2] is None:
        return [native_target()]
    if short:
        parsed = [_cpu(name) for name in dict.fromkeys(name.strip() for name in short[2].split(","))]
        if len(parsed) > 1 and (len(set(map(triple, parsed))) > 1 or not any(map(can_ask_cpu, parsed))):
            raise RelayqError(
                f"The CPUs of one module must all be x86-64 or all be AArch64, unlike {target}."
            )
        return sorted(parsed, key=lambda each: -len(cpu_flags(each)))
    try:
        parsed = target if isinstance(target, tvm.target.Target) else tvm.target.Target(target)
    except (ValueError, TypeError, RuntimeError):
        raise RelayqError(f"{target!r} is not a target. {_FORMS}") from None
    return [_with_float_abi(parsed)]


def parse(target: Any, tensor_cores: bool = True) -> Any:
    """One target that relayq has kernels for, as tuning needs."""
    first, *others = parse_all(f"cuda:{architectures()[0]}" if target == "cuda" else target, tensor_cores)
    if others or (device(first) == "cuda" and any(map(ARCHITECTURE.fullmatch, map(str, first.keys)))):
        raise RelayqError(
            "Tune for one CPU or GPU at a time, into the same log. Then build for them all with it."
        )
    if not has_kernels(first):
        raise RelayqError(
            f"relayq has no kernels to tune for {first.kind.name}. Tune relayq.to_stock_ops(mod) with TVM's "
            "tuners."
        )
    return first


def has_kernels(target: Any) -> bool:
    return target.kind.name in BACKENDS


def device(target: Any) -> str:
    return "cpu" if target.kind.name in ("llvm", "c") else target.kind.name


def triple(target: Any) -> str:
    """That of the CPU that runs the module, or drives its device."""
    host = target if target.host is None else target.host
    return str(host.attrs.get("mtriple") or tvm.target.codegen.llvm_get_system_triple())


def can_ask_cpu(target: Any) -> bool:
    """Whether its code needs more than every CPU of the family has, and there is a way to check for that."""
    name = triple(target)
    is_known = name.startswith("x86_64") or (name.startswith("aarch64") and "linux" in name)
    return is_known and bool(cpu_flags(target))


def cpu_flags(target: Any) -> list[str]:
    """What the CPU must have to run a module built for this target."""
    host = target if target.kind.name == "llvm" else target.host
    if host is None or host.kind.name != "llvm":
        return []
    return manifest.cpu_flags(map(str, tvm.target.codegen.llvm_get_cpu_features(host)))


def is_foreign(target: Any) -> bool:
    """Whether the module is for another architecture or system than this machine's."""
    name = triple(target)
    return not name.startswith(system.architecture()) or "linux" not in name or "android" in name


def _cpu(model: str) -> Any:
    known: dict[str, dict[str, str]] = {}
    for machine, name in sorted(_TRIPLES.items(), key=lambda family: family[0] == system.architecture()):
        family = {"kind": "llvm"} if machine == system.architecture() else {"kind": "llvm", "mtriple": name}
        known |= dict.fromkeys(
            map(str, tvm.target.codegen.llvm_get_cpu_archlist(tvm.target.Target(family))), family
        )
    if model not in known:
        nearest = difflib.get_close_matches(model, known, n=1)
        hint = f"Did you mean cpu:{nearest[0]}?" if nearest else _FORMS
        raise RelayqError(f"LLVM knows no CPU named {model!r}. {hint}")
    return _with_float_abi(tvm.target.Target({**known[model], "mcpu": model}))


def _with_float_abi(target: Any) -> Any:
    """LLVM does not take it from the triple, and the linker refuses to mix the two."""
    if target.kind.name != "llvm" or not triple(target).endswith("hf") or "mfloat-abi" in target.attrs:
        return target
    return tvm.target.Target({**target.export(), "mfloat-abi": "hard"})


def _cuda(listed: str | None) -> Any:
    names = architectures() if listed is None else [name.strip() for name in listed.split(",")]
    for name in itertools.filterfalse(ARCHITECTURE.fullmatch, names):
        raise RelayqError(f"{name!r} is not a CUDA architecture. {_FORMS}")
    oldest, *later = sorted(set(names), key=number_of)
    if later and number_of(oldest) < 75 <= number_of(later[-1]):
        raise RelayqError(f"{oldest} and {later[-1]} need other layouts. Build a module for each.")
    return _with_keys(tvm.target.Target({"kind": "cuda", "arch": oldest}, host="llvm"), later)


def _with_keys(target: Any, keys: list[str]) -> Any:
    return tvm.target.Target({**target.export(), "keys": [*target.keys, *keys]}) if keys else target
