"""One suite serves both hosts: the marks say what a test needs, and the rest is left out here."""

import os
import shutil

import emulator
import pytest

from relayq.runtime.installed import host_name

os.environ["ORT_DISABLE_TELEMETRY"] = os.environ["RELAYQ_VERIFY"] = "1"
os.environ.setdefault("TVM_NUM_THREADS", "2")  # so that kernels are always tested with threads

HAS_CUDA_TOOLS = bool(shutil.which("nvcc") and shutil.which("cmake"))


def pytest_configure():
    if HAS_CUDA_TOOLS and not emulator.has_gpu():
        emulator.activate()


def pytest_report_header():
    return f"TVM host: {host_name()}" + (", GPU: emulated" if emulator.is_active() else "")


def pytest_collection_modifyitems(config, items):
    other_hosts = {"relay", "relax"} - {host_name()}
    foreign = [item for item in items if any(item.get_closest_marker(host) for host in other_hosts)]
    config.hook.pytest_deselected(items=foreign)
    items[:] = [item for item in items if item not in foreign]


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not HAS_CUDA_TOOLS:
        reason = "the CUDA tests need nvcc and cmake on PATH (no GPU is needed)"
        if os.environ.get("CI"):
            pytest.fail(reason)
        pytest.skip(reason)
