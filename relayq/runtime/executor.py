"""What `Model` needs from a host's runtime. Each host has an `executor` module that supplies it."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

DEVICE_TYPES = {"cpu": 1, "cuda": 2}
"""DLPack's numbers, which both runtimes use."""


def allocator(has_open_sizes: bool) -> int:
    """The number of a VM's allocator. The pooled one would keep a block for each size that it has seen."""
    naive, pooled = 1, 2
    return naive if has_open_sizes else pooled


class Port(NamedTuple):
    """An input of a module. None stands for what is known only at run time, or was not recorded."""

    name: str
    shape: tuple[int | None, ...] | None = None
    dtype: str | None = None


class Executor(Protocol):
    """One instance of a compiled module on a device. It serves one call at a time."""

    inputs: tuple[Port, ...]
    is_replayed: bool
    """Whether its next run is one CUDA graph."""

    def set_inputs(self, arrays: Sequence[Any]) -> None:
        """Copy contiguous arrays, or what has `copy_to`, into buffers that are aligned as kernels assume.

        If sizes are open, one of its own tensors is passed as it is.
        """

    def run(self) -> None:
        """Run on the inputs that are on the device."""

    def results(self) -> list[Any]:
        """The tensors of the last run, which the next may write over. They are never nested."""

    def tensor(self, array: np.ndarray) -> Any:
        """A copy on the device."""

    def empty(self, shape: Sequence[int], dtype: str) -> Any:
        """A tensor on the device that holds anything."""

    def read(self, tensor: Any) -> np.ndarray: ...

    def kernel(self, symbol: str, tensors: Sequence[Any]) -> Callable[[], None]:
        """A function that runs one of the module's kernels on such tensors, and waits for it."""
