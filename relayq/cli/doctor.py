"""`relayq doctor`: what works on this machine, found by trying it. CUDA is optional; the rest is not."""

import logging
import platform
import tempfile
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path

import numpy as np

import relayq
from relayq import hosts
from relayq.errors import RelayqError
from relayq.graph import Graph, LayerInfo, Window, ops
from relayq.graph import build as b
from relayq.numerics import relative_error
from relayq.runtime import installed
from relayq.runtime.cuda import toolkit
from relayq.runtime.threads import thread_count


def run(args: Namespace) -> None:
    logging.getLogger("relayq").setLevel(logging.ERROR)  # Advice on calibrating the example is of no use.
    print(f"relayq {relayq.__version__}, Python {platform.python_version()}, {platform.platform()}")
    with tempfile.TemporaryDirectory(prefix="relayq-") as folder:
        cpu_module, cuda_module = Path(folder, "cpu.so"), Path(folder, "cuda.so")
        works = _passes(
            {
                "TVM": _tvm,
                "CPU": _cpu,
                "CPU build": lambda: _build("cpu", cpu_module),
                "CPU run": lambda: _run(cpu_module),
            },
            "FAILED",
        )
        if not works:
            raise RelayqError("relayq cannot build modules on this machine; the line above says why.")
        _passes(
            {
                "nvcc": toolkit.require_nvcc,
                "CUDA build": lambda: _build("cuda", cuda_module),
                "GPU run": lambda: _run(cuda_module),
            },
            "absent",
        )


def _passes(checks: dict[str, Callable[[], str]], failure: str) -> bool:
    """Each check needs those before it, so they stop at the first that fails."""
    for name, check in checks.items():
        try:
            print(f"{name:<11} ok      {check()}")
        except RelayqError as error:
            print(f"{name:<11} {failure}  {error}")
            return False
    return True


def _tvm() -> str:
    hosts.current()
    import tvm

    llvm = tvm.target.codegen.llvm_version_major(allow_none=True)
    if llvm is None:
        raise RelayqError(f"This TVM was built without LLVM. {installed.HOW_TO_INSTALL}")
    return (
        f"{tvm.__version__} with {installed.host_name().title()} and LLVM {llvm}, in {installed.tvm_folder()}"
    )


def _cpu() -> str:
    from relayq.hosts import target as targets
    from relayq.kernels.cpu import machine_for

    target = targets.parse("cpu")
    return f"{target.attrs['mcpu']}, {machine_for(target).name} kernels, {thread_count()} thread(s)"


def _example() -> tuple[Graph, np.ndarray]:
    generator = np.random.default_rng(0)
    x, weights = b.placeholder("x", (1, 8, 8, 16)), generator.standard_normal((16, 3, 3, 16), np.float32)
    conv = b.conv(x, b.const(weights), Window.of((3, 3)), info=LayerInfo("conv2d"))
    return Graph((x,), (conv,)), generator.standard_normal(x.shape, np.float32)


def _build(target: str, path: Path) -> str:
    graph, sample = _example()
    library = relayq.build(relayq.quantize(hosts.current().lower(graph), dataset=sample), target)
    library.export_library(path)
    return "quantized, built and exported a convolution"


def _run(path: Path) -> str:
    graph, sample = _example()
    error = relative_error(ops.evaluate(graph, sample)[0], relayq.load(path)(sample))
    if error > 0.05:
        raise RelayqError(f"The int8 convolution is {error:.0%} away from float. Please report this.")
    return f"its result is within {error:.1%} of float"
