"""The emulator runs right kernels, and refuses or spoils wrong ones. It is driven here without TVM."""

import ctypes
from pathlib import Path

import numpy as np
import pytest
from gpus import counted, only_emulated

from relayq.runtime.cuda.toolkit import call_driver, compile_kernels

pytestmark = [pytest.mark.cuda, pytest.mark.hostless, only_emulated]

TO_DEVICE, TO_HOST = 1, 2


@pytest.fixture(scope="module")
def launch():
    """Runs a kernel of faulty.cu on the numbers 0 to 255, and returns the first 64 afterwards."""
    module = ctypes.c_void_p()
    image = compile_kernels(Path(__file__).with_name("faulty.cu").read_text(), ["sm_80"])
    call_driver("cuModuleLoadData", ctypes.byref(module), bytes(image))

    def run(name):
        data, function, memory = np.arange(256, dtype="int32"), ctypes.c_void_p(), ctypes.c_void_p()
        size = ctypes.c_size_t(data.nbytes)
        call_driver("cuModuleGetFunction", ctypes.byref(function), module, name.encode())
        call_driver("cudaMalloc", ctypes.byref(memory), size)
        call_driver("cudaMemcpyAsync", memory, data.ctypes, size, TO_DEVICE, None)
        arguments = ctypes.pointer(ctypes.pointer(memory))
        call_driver("cuLaunchKernel", function, 1, 1, 1, 64, 1, 1, 0, None, arguments, None)
        call_driver("cudaMemcpyAsync", data.ctypes, memory, size, TO_HOST, None)
        return data[:64]

    return run


def test_barriers_divergence_and_shuffles(launch):
    np.testing.assert_array_equal(launch("reverse"), np.arange(64)[::-1])
    expected = [value * 3 ** (value % 5) + [0, 0, 1, 5, 18][value % 5] for value in np.arange(64) ^ 1]
    np.testing.assert_array_equal(launch("diverge"), expected)


@pytest.mark.parametrize(
    ("kernel", "message"),
    [
        ("no_barrier", "race"),
        ("shared_overrun", "shared memory is accessed out of bounds"),
        ("global_overrun", "global memory is accessed out of bounds"),
        ("misaligned", "misaligned"),
    ],
)
def test_faults_name_the_kernel(launch, kernel, message):
    with pytest.raises(RuntimeError, match=f"{message}.* in {kernel}"):
        launch(kernel)


def test_a_copy_that_is_not_awaited_has_not_arrived(launch):
    assert (launch("no_wait").view("uint8") == 0xCD).all()


def test_counters(launch):
    dense, strided = counted(lambda: [launch("reverse"), launch("strided")])
    assert (dense["bank_conflicts"], dense["load_sectors"], dense["load_bytes"]) == (0, 8, 256)
    # Two warps write and read, each time four deep in a bank.
    assert (strided["bank_conflicts"], strided["load_sectors"], strided["load_bytes"]) == (12, 32, 256)
