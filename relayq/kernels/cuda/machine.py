"""What kernels may assume about a GPU. It follows from the architecture alone, so that builds repeat."""

import re
from dataclasses import dataclass
from typing import Any

import tvm

from relayq.graph.codec import storable

DEFAULT_ARCHITECTURES = ("sm_75", "sm_80", "sm_90")
"""For a build that names none and sees no GPU. Together they serve every GPU that CUDA 13 compiles for."""

NO_TENSOR_CORES = "no_tensor_cores"
"""A key of a target. Its other keys may name further architectures."""

ARCHITECTURE = re.compile(r"sm_(\d{2,3})[af]?")

_UNDETECTED_ARCH = "sm_50"
"""What TVM fills in when a target names no architecture and it sees no device."""

WARP = 32
SECTOR_BYTES = 32
"""The least that is moved to or from global memory."""

STATIC_SHARED_BYTES = 48 << 10
"""What a block may use on every GPU. More must be asked for at its launch."""

# Multiprocessors of a typical device, from each architecture up to the next one listed.
_MULTIPROCESSORS = {
    0: 24,
    53: 2,
    60: 56,
    61: 28,
    62: 2,
    70: 80,
    72: 8,
    75: 40,
    80: 108,
    86: 72,
    87: 16,
    89: 58,
    90: 132,
}


@storable
@dataclass(frozen=True)
class Gpu:
    """It uses tensor cores from sm_80 on, unless `tensor_cores` says otherwise."""

    arch: int
    tensor_cores: bool | None = None
    register_scope = "local"
    is_gpu = True

    @staticmethod
    def of(arch: int, tensor_cores: bool = True) -> "Gpu":
        """With them if they are wanted and it has them. Tuning logs know each GPU in just this form."""
        has_mma = tensor_cores and arch >= 75
        return Gpu(arch) if Gpu(arch).has_mma == has_mma else Gpu(arch, has_mma)

    @property
    def has_dp4a(self) -> bool:
        return self.arch >= 61

    @property
    def has_mma(self) -> bool:
        """`ldmatrix`, and `mma.sync` on bytes."""
        return self.arch >= 80 if self.tensor_cores is None else self.tensor_cores

    @property
    def has_float_mma(self) -> bool:
        return self.has_mma and self.arch >= 80

    @property
    def has_async_copy(self) -> bool:
        return self.arch >= 80

    @property
    def block_shared_bytes(self) -> int:
        """The most for one block, here and on every later GPU."""
        return 99 << 10 if self.arch >= 80 else 64 << 10 if self.arch == 75 else STATIC_SHARED_BYTES

    @property
    def shared_bytes(self) -> int:
        """That of a multiprocessor."""
        return {80: 164, 87: 164, 90: 228, 100: 228}.get(self.arch, 100 if self.arch > 80 else 64) << 10

    @property
    def multiprocessors(self) -> int:
        return _MULTIPROCESSORS[max(arch for arch in _MULTIPROCESSORS if arch <= self.arch)]


def number_of(architecture: str) -> int:
    return int(re.sub(r"\D", "", architecture))


def architectures(target: Any = None) -> list[str]:
    """Those that a TVM target names, the oldest first; else that of this machine's GPU, if it has one."""
    if target is not None and target.attrs["arch"] != _UNDETECTED_ARCH:
        further = filter(ARCHITECTURE.fullmatch, map(str, target.keys))
        return sorted({str(target.attrs["arch"]), *further}, key=number_of)
    device = tvm.cuda()
    return ["sm_" + device.compute_version.replace(".", "")] if device.exist else list(DEFAULT_ARCHITECTURES)


def machines_for(target: Any) -> list[Gpu]:
    tensor_cores = target is None or NO_TENSOR_CORES not in map(str, target.keys)
    return [Gpu.of(number_of(name), tensor_cores) for name in architectures(target)]


def machine_for(target: Any) -> Gpu:
    """The oldest, for which a module is planned."""
    return machines_for(target)[0]
