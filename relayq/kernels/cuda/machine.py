"""What kernels may assume about a GPU. It follows from the architecture alone, so that builds repeat."""

import re
from dataclasses import dataclass
from typing import Any

import tvm

from relayq.graph.codec import storable

DEFAULT_ARCH = "sm_75"
"""The oldest architecture that CUDA 13 compiles for. Its PTX also runs on every later GPU."""

_UNDETECTED_ARCH = "sm_50"
"""What TVM fills in when a target names no architecture and it sees no device."""

WARP = 32
SECTOR_BYTES = 32
"""The least that is moved to or from global memory."""

SHARED_BYTES = 48 << 10
"""What a block may use on every GPU."""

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
    arch: int
    register_scope = "local"
    is_gpu = True

    @property
    def has_dp4a(self) -> bool:
        return self.arch >= 61

    @property
    def has_mma(self) -> bool:
        """`mma.sync` m16n8k32, and `cp.async` with it."""
        return self.arch >= 80

    @property
    def multiprocessors(self) -> int:
        return _MULTIPROCESSORS[max(arch for arch in _MULTIPROCESSORS if arch <= self.arch)]


def architecture(target: Any = None) -> str:
    """The architecture that a TVM target names, such as "sm_80"; else that of this machine's GPU, if any."""
    if target is not None and target.attrs["arch"] != _UNDETECTED_ARCH:
        return str(target.attrs["arch"])
    device = tvm.cuda()
    return "sm_" + device.compute_version.replace(".", "") if device.exist else DEFAULT_ARCH


def machine_for(target: Any) -> Gpu:
    return Gpu(int(re.sub(r"\D", "", architecture(target))))
