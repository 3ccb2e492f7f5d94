"""The steps of the GPU benchmark. Each runs in a process of its own, and returns its figures."""

import argparse
import importlib.util
import itertools
import re
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import gpu_networks
import gpu_users
import numpy as np
import onnx
from gpu_qdq import with_qdq

import relayq
from relayq.runtime import installed

Figures = dict[str, Any]
Step = Callable[[], Figures]
Run = Callable[[int], Any]
"""Runs a network so many times on inputs that are on the GPU, and then fetches its result."""

TESTS = Path(__file__).resolve().parent.parent / "tests/cuda"
KINDS = ("mma", "dp4a")
SANITIZER_TOOLS = ("memcheck", "racecheck")


@dataclass(frozen=True)
class Workload:
    network: str
    batch: int
    args: argparse.Namespace

    @property
    def name(self) -> str:
        return f"{self.network}-b{self.batch}"

    def file(self, suffix: str) -> Path:
        return self.args.work / f"{self.name}.{suffix}"

    def inputs(self) -> np.ndarray:
        shape = gpu_networks.input_shape(self.network, self.batch, self.args.size)
        return np.random.default_rng(0).standard_normal(shape, "float32")

    def timed(self, run: Run, compare: bool = True) -> Figures:
        """The median of several bursts, and how far the result is from that of relayq's CPU module."""
        bursts, length = (1, 1) if self.args.rehearse else (15, 100)
        result, times = run(length), []
        for _ in range(bursts):
            start = time.perf_counter()
            run(length)
            times.append(1e3 * (time.perf_counter() - start) / length)
        expected = np.load(self.file("npy"))
        error = (
            {"error": float(np.linalg.norm(result - expected) / np.linalg.norm(expected))} if compare else {}
        )
        return {"ms": statistics.median(times), "least_ms": min(times), "most_ms": max(times), **error}

    def timed_module(self, module: Path, compare: bool = True) -> Figures:
        model = relayq.load(module)
        model(self.inputs())
        return self.timed(model.repeat, compare)


def all_steps(args: argparse.Namespace) -> dict[str, Step]:
    """In order of worth, for a GPU that is lent for a short time: one network beside each peer leads."""
    workloads = [Workload(network, batch, args) for network in args.networks for batch in args.batches]
    first = workloads[: len(args.batches)]
    steps: dict[str, Step] = {"tests-quick": partial(run_tests, args, "not slow")}
    for work in first:
        steps |= _untuned(work)
    steps["peaks"] = partial(peaks, args)
    for work in first:
        steps[f"{work.name}.whole-calls"] = partial(whole_calls, work)
    steps["decoding"] = partial(gpu_users.decoding, args)
    steps[f"{first[0].name}.host-cpu"] = partial(host_cpu, first[0])
    steps["tests-slow"] = partial(run_tests, args, "slow")
    for work in workloads:
        steps |= _untuned(work)
    steps |= {f"tests-{tool}": partial(run_tests, args, "", tool) for tool in SANITIZER_TOOLS}
    for work in workloads:
        steps |= {f"{work.name}.{kind}-tuned": partial(time_relayq, work, kind, tuned=True) for kind in KINDS}
        steps[f"{work.name}.stock-tvm-tuning"] = partial(stock_tvm, work, tune_stock)
        steps[f"{work.name}.stock-tvm-tuned"] = partial(stock_tvm, work, time_stock)
    return steps


def _untuned(work: Workload) -> dict[str, Step]:
    steps: dict[str, Step] = {"build": partial(build, work)}
    steps |= {kind: partial(time_relayq, work, kind, tuned=False) for kind in KINDS}
    steps |= {"cudnn-float16": partial(time_torch, work), "tensorrt": partial(time_tensorrt, work)}
    return {f"{work.name}.{name}": step for name, step in steps.items()}


def run_tests(args: argparse.Namespace, marks: str, sanitizer_tool: str = "") -> Figures:
    command = [sys.executable, "-m", "pytest", "-q", "-m", marks]
    if args.rehearse and marks != "not slow":
        return {"skipped": "a rehearsal runs the quick tests alone"}
    if not sanitizer_tool:
        command += [str(TESTS)]
    elif shutil.which("compute-sanitizer"):
        sanitizer = ["compute-sanitizer", f"--tool={sanitizer_tool}", "--error-exitcode=1"]
        command = [*sanitizer, *command, str(TESTS / "test_cuda_kernels.py")]
    else:
        return {"skipped": "needs compute-sanitizer"}
    result = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=False)
    print(result.stdout)
    result.check_returncode()
    return {"summary": re.findall(r"\d+ passed.*", result.stdout)[-1]}


def whole_calls(work: Workload) -> Figures:
    module = next(path for kind in KINDS if (path := work.file(f"{kind}.so")).exists())
    return gpu_users.whole_calls(module, work.inputs(), work.args)


def host_cpu(work: Workload) -> Figures:
    return gpu_users.host_cpu(work.file("cpu.so"), work.file("qdq.onnx"), work.inputs(), work.args)


def peaks(args: argparse.Namespace) -> Figures:
    import gpu_peaks

    return gpu_peaks.peaks(turns=2 if args.rehearse else 4096)


def build(work: Workload) -> Figures:
    """The untuned modules, and the result that they must give. It leaves the GPU idle."""
    import tvm

    from relayq.kernels.cuda.machine import machine_for

    onnx.save(gpu_networks.model(work.network, work.batch, work.args.size), work.file("onnx"))
    with relayq.qconfig(guard=False):  # Every layer stays 8-bit, whatever these weights make of it.
        mod = relayq.quantize(relayq.from_onnx(work.file("onnx")), dataset=[work.inputs()])
    work.file("ir").write_text(tvm.ir.save_json(mod))
    relayq.build(mod, "cpu").export_library(work.file("cpu.so"))
    np.save(work.file("npy"), relayq.load(work.file("cpu.so"))(work.inputs()))
    onnx.save(with_qdq(onnx.load(work.file("onnx"))), work.file("qdq.onnx"))
    for kind in KINDS if machine_for(None).has_mma else ["dp4a"]:
        relayq.build(mod, "cuda", tensor_cores=kind == "mma").export_library(work.file(f"{kind}.so"))
    return {"macs": sum(layer.macs for layer in relayq.layers(mod))}


def time_relayq(work: Workload, instruction: str, tuned: bool) -> Figures:
    if not work.file(f"{instruction}.so").exists():
        return {"skipped": "the build step made no such module"}
    module = _tuned(work, instruction) if tuned else work.file(f"{instruction}.so")
    figures = work.timed_module(module)
    # A float sum in another order may tip a few codes, and each layer of the encoder has several.
    if not figures["error"] < (0.1 if work.network == "encoder" else 3e-3):
        figures["failed"] = "its results differ from the CPU's"
    return figures | {"instruction": instruction}


def _tuned(work: Workload, instruction: str) -> Path:
    import tvm

    mod, tensor_cores = tvm.ir.load_json(work.file("ir").read_text()), instruction == "mma"
    log, module = work.file(f"{instruction}.log"), work.file(f"{instruction}-tuned.so")
    log.unlink(missing_ok=True)  # A step that is run again gets no more time than its peers.
    relayq.tune(mod, "cuda", work.args.tune_seconds, log, tensor_cores=tensor_cores)
    relayq.build(mod, "cuda", log, tensor_cores=tensor_cores).export_library(module)
    return module


def stock_tvm(work: Workload, step: Callable[[Workload, Any, Any], Figures]) -> Figures:
    """With a fixed scale, which changes its results and not its speed."""
    if installed.host_name() != "relay" or work.network == "encoder":
        return {"skipped": "only TVM 0.19 has a quantizer, and that is for convs"}
    from engines import stock_from_onnx
    from tvm import relay

    from relayq.hosts.target import parse

    skipped = [0] if work.inputs().shape[1] == 3 else []  # It has no int8 kernel for 3 channels.
    with relay.quantize.qconfig(weight_scale="max", skip_conv_layers=skipped):
        return step(work, relay.quantize.quantize(*stock_from_onnx(work.file("onnx"))), parse("cuda"))


def tune_stock(work: Workload, mod: Any, target: Any) -> Figures:
    """The tasks take turns, largest first, until the time is up."""
    from tvm import autotvm

    from relayq.hosts.relay.local import LocalBuilder, LocalRunner

    tasks = autotvm.task.extract_from_program(mod["main"], params={}, target=target)
    options = autotvm.measure_option(LocalBuilder(timeout=20), LocalRunner(timeout=10, min_repeat_ms=20))
    log, end = work.file("stock.log"), time.monotonic() + work.args.tune_seconds
    log.write_text("")
    tuners = [autotvm.tuner.XGBTuner(task) for task in sorted(tasks, key=lambda task: -task.flop)]
    for tuner in itertools.takewhile(lambda _: time.monotonic() < end, itertools.cycle(tuners)):
        tuner.tune(
            2 if work.args.rehearse else 16, options, callbacks=[autotvm.callback.log_to_file(str(log))]
        )
    return {"tasks": len(tasks), "trials": len(log.read_text().splitlines())}


def time_stock(work: Workload, mod: Any, target: Any) -> Figures:
    import tvm
    from tvm import autotvm, relay

    with autotvm.apply_history_best(str(work.file("stock.log"))), tvm.transform.PassContext(opt_level=3):
        relay.build(mod, target).export_library(str(work.file("stock.so")))
    return work.timed_module(work.file("stock.so"), compare=False) | {"instruction": "dp4a"}


def time_torch(work: Workload) -> Figures:
    if importlib.util.find_spec("torch") is None:
        return {"skipped": "needs PyTorch"}
    import gpu_torch

    return work.timed(gpu_torch.load(work.file("onnx"), work.inputs(), on_gpu=not work.args.rehearse))


def time_tensorrt(work: Workload) -> Figures:
    """Its version 11 takes its types from the file alone, and has dropped the options for them."""
    if work.args.rehearse or shutil.which("trtexec") is None:
        return {"skipped": "needs trtexec and a real GPU"}
    usage = subprocess.run(["trtexec", "--help"], stdout=subprocess.PIPE, text=True, check=False).stdout
    wanted = ("--int8", "--fp16", "--useCudaGraph", "--noDataTransfers")
    options = [option for option in wanted if re.search(rf"^\s*{option}\s", usage, re.MULTILINE)]
    command = ["trtexec", f"--onnx={work.file('qdq.onnx')}", *options]
    report = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    return {"ms": float(re.findall(r"GPU Compute Time: .*?median = ([\d.]+) ms", report)[-1])}
