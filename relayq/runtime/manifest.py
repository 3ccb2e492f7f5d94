"""What relayq records inside a compiled module, where it can be read without loading the module.

The ELF section `SECTION` holds any number of manifests, each JSON that ends in a zero byte: one for each
planned region, and one from `export_library`. They add up.
"""

import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from typing import Any

from relayq import system
from relayq.errors import RelayqError
from relayq.runtime.executor import Port

SECTION = "relayq_manifests"  # Assemblers take any name that starts with ".rela" for relocations.
STEP_HOOK = "relayq_step_hook"
"""A pointer to a function.

If it is set, a program calls it with the number of each step, and then with -1.
"""
_VERSION = 2

# The extensions that LLVM may emit for a kernel: its name for each, and the name in /proc/cpuinfo.
_CPU_FLAGS = {
    **{name: name for name in ("ssse3", "sse4a", "popcnt", "movbe", "avx", "avx2", "fma", "fma4", "xop")},
    **{name: name for name in ("f16c", "bmi2", "gfni", "sve", "sve2", "i8mm")},
    **{f"avx512{name}": f"avx512{name}" for name in ("f", "bw", "cd", "dq", "vl", "ifma", "vbmi")},
    **{
        f"avx512{name}": f"avx512_{name}" for name in ("vnni", "vbmi2", "bitalg", "vpopcntdq", "bf16", "fp16")
    },
    "sse4.1": "sse4_1",
    "sse4.2": "sse4_2",
    "bmi": "bmi1",
    "lzcnt": "abm",
    "avxvnni": "avx_vnni",
    "amx-int8": "amx_int8",
    "dotprod": "asimddp",
    "fullfp16": "asimdhp",
}


@dataclass
class Manifest:
    """`kernels` maps a symbol to its name, macs, precision and arguments, each [shape, dtype, is constant].

    A kernel that looks up rows by an index that may be out of range also has `rows`, their number.
    One whose first argument is expected to have words of zeros has the `density` of the others.
    `calls` lists [region, symbol, layer's name, layer's order] in the order they run. `chained` lists
    [layer's order, symbol] for the layers that run inside a later layer's call. `preprocessing` has the
    settings that the calibration images were read with. A module for several CPUs has the flags of each
    in `generations`, the best first, and a kernel that only some of them run has their numbers, from 1.

    `open_inputs` has, for each input with open sizes, the `sizes` as text and its `typical` shape. A kernel
    that is `open` has its arguments at those shapes. A model with state has a `stream`, which is a
    `StreamPlan`, and its `inputs` and `outputs` are then those of its step.
    """

    cpu_flags: list[str] = field(default_factory=list)
    inputs: list[Any] | None = None
    kernels: dict[str, dict[str, Any]] = field(default_factory=dict)
    calls: list[Any] = field(default_factory=list)
    device: str | None = None
    chained: list[Any] = field(default_factory=list)
    outputs: list[Any] | None = None
    preprocessing: dict[str, Any] | None = None
    generations: list[list[str]] = field(default_factory=list)
    open_inputs: dict[str, Any] = field(default_factory=dict)
    stream: dict[str, Any] | None = None
    text_settings: dict[str, Any] | None = None

    def text(self) -> str:
        return json.dumps({"version": _VERSION, **asdict(self)}, separators=(",", ":"))

    def c_source(self) -> str:
        """A file that puts this manifest in the library that it is linked into."""
        codes = ",".join(map(str, as_stored(self.text())))
        return f'__attribute__((used, section("{SECTION}"))) static const char manifest[] = {{{codes}}};\n'

    @classmethod
    def total(cls, texts: Iterable[bytes]) -> "Manifest":
        total = cls()
        for text in dict.fromkeys(filter(None, texts)):
            fields = json.loads(text)
            if fields.pop("version", 1) > _VERSION:
                raise RelayqError("This module was built by a later relayq. Upgrade, or compile it again.")
            total.add(cls(**fields))
        return total

    def add(self, other: "Manifest") -> None:
        self.cpu_flags = sorted({*self.cpu_flags, *other.cpu_flags})
        self.inputs = self.inputs or other.inputs
        self.outputs = self.outputs or other.outputs
        self.preprocessing = self.preprocessing or other.preprocessing
        self.device = self.device or other.device
        self.generations = self.generations or other.generations
        self.open_inputs = self.open_inputs or other.open_inputs
        self.stream = self.stream or other.stream
        self.text_settings = self.text_settings or other.text_settings
        self.chained += other.chained
        self.kernels.update(other.kernels)
        self.calls = sorted(self.calls + other.calls, key=lambda call: call[0])

    @property
    def programs(self) -> set[int]:
        """The regions that have open sizes."""
        return {region for region, symbol, *_ in self.calls if self.kernels[symbol].get("open")}

    def calls_here(self) -> list[Any]:
        """Those of the generation that this CPU runs."""
        fitting = (number for number, flags in enumerate(self.generations, 1) if not missing_flags(flags))
        number = next(fitting, 1)
        return [call for call in self.calls if number in self.kernels[call[1]].get("generations", [number])]

    def check_cpu(self, module: str) -> None:
        """Refuse a module that would stop this process with an illegal instruction."""
        if missing := min(map(missing_flags, self.generations or [self.cpu_flags]), key=len):
            raise RelayqError(
                f"{module} was compiled for a CPU with {', '.join(missing)}, which this CPU lacks. "
                "Compile it on this machine, or for a CPU that both match, such as cpu:haswell."
            )


def ports(stored: list[Any] | None) -> tuple[Port, ...]:
    return tuple(
        Port(name, None if shape is None else tuple(shape), dtype) for name, shape, dtype in stored or ()
    )


def as_stored(text: str) -> bytes:
    return text.encode() + b"\0"


def cpu_flags(llvm_features: Iterable[str]) -> list[str]:
    """What a CPU must have to run code that LLVM made with these features."""
    return sorted({_CPU_FLAGS[feature] for feature in llvm_features if feature in _CPU_FLAGS})


def missing_flags(flags: Iterable[str]) -> list[str]:
    return [flag for flag in flags if flag not in system.cpu_flags()]
