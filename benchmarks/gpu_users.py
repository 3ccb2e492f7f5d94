"""The steps of the GPU benchmark that time relayq as users call it, on the GPU and on that host's CPU."""

import argparse
import importlib.util
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import engines
import gpu_networks
import numpy as np

import relayq
from relayq.runtime.threads import thread_count

Figures = dict[str, Any]


def _milliseconds(call: Callable[[], Any], args: argparse.Namespace, wait: Callable[[], Any] = int) -> float:
    bursts, length = (1, 1) if args.rehearse else (7, 20)
    times = []
    for _ in range(bursts + 1):
        start = time.perf_counter()
        for _ in range(length):
            call()
        wait()
        times.append(1e3 * (time.perf_counter() - start) / length)
    return round(statistics.median(times[1:]), 4)


def whole_calls(module: Path, batch: np.ndarray, args: argparse.Namespace) -> Figures:
    import tvm

    from relayq.kernels import tir

    model = relayq.load(module)
    on_gpu = tir.to_device(batch, tvm.cuda())
    return {
        "NumPy, ms": _milliseconds(partial(model, batch), args),
        "GPU tensors, ms": _milliseconds(partial(model, on_gpu), args, tvm.cuda().sync),
    }


def decoding(args: argparse.Namespace) -> Figures:
    """Tokens a second, with int4 weights."""
    width, prompt = gpu_networks.transformer_width(args.size), 16 if args.rehearse else 512
    with relayq.qconfig(guard=False):
        mod = relayq.from_onnx(gpu_networks.decoder(width, 64 * width))
        stream = relayq.build(
            relayq.compress_weights(mod, awq=False, error_feedback=False), "cuda"
        ).model.stream()
    tokens = np.ones((1, 2 * prompt), "int64")

    def rate(past: int, count: int) -> int:
        stream.reset()
        stream(tokens)
        return round(1e3 * count / _milliseconds(lambda: (stream.cut(past), stream(tokens[:, :count])), args))

    return {f"prompt of {prompt}": rate(0, prompt), **{f"after {n}": rate(n, 1) for n in (16, 2 * prompt)}}


def host_cpu(module: Path, qdq: Path, batch: np.ndarray, args: argparse.Namespace) -> Figures:
    """Milliseconds from one thread to all. OpenVINO, if it is installed, runs the QDQ file."""
    loaders = {"relayq": partial(engines.load_relayq, module)}
    if importlib.util.find_spec("openvino"):
        loaders["OpenVINO"] = partial(engines.load_openvino, qdq)
    most = thread_count()
    counts = sorted({most, *(1 << i for i in range(most.bit_length()))})
    return {
        name: {threads: _milliseconds(partial(load(threads), batch), args) for threads in counts}
        for name, load in loaders.items()
    }
