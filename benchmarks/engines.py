"""How each tool quantizes an ONNX model, and how it runs the result.

Each engine lives in a process of its own, so it imports its library only when it is used.
"""

import math
import os
import shutil
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

# An array for each input in, and one for each output back.
Run = Callable[..., Sequence[np.ndarray]]
CPUS = sorted(os.sched_getaffinity(0))

Details = dict[str, float]


@dataclass(frozen=True)
class Job:
    """A float model, and its calibration batches. `shapes` has bounds for sizes that it leaves open.

    relayq saves its `ranges` if there are batches, and otherwise loads them.
    """

    model: Path
    feeds: list[dict[str, np.ndarray]]
    avx2: bool
    shapes: dict[str, Any] | None = field(default=None, kw_only=True)
    ranges: Path | None = field(default=None, kw_only=True)

    @property
    def batch(self) -> int:
        return len(next(iter(self.feeds[0].values())))


@dataclass(frozen=True)
class Engine:
    """`prepare` writes a model to a path that ends in `suffix`; `load` takes it and a thread count, or 0."""

    suffix: str
    prepare: Callable[[Job, Path], Details]
    load: Callable[[Path, int], Run]
    can_hold_to_avx2: bool = True


def environment(threads: int, avx2: bool) -> dict[str, str]:
    """What must be set before any of the libraries is imported."""
    no_network = {
        "NNCF_CI": "1",
        "OPENVINO_TELEMETRY_OPTOUT": "1",
        "ORT_DISABLE_TELEMETRY": "1",
        "TOPHUB_LOCATION": "NONE",
    }
    return {**no_network, "TVM_NUM_THREADS": str(threads), "ONEDNN_MAX_CPU_ISA": "AVX2" if avx2 else "ALL"}


def keep_float(job: Job, output: Path) -> Details:
    shutil.copyfile(job.model, output)
    return {}


def prepare_relayq(job: Job, output: Path, *, calibrated: bool) -> Details:
    import relayq
    from relayq.report import int8_share

    mod = relayq.from_onnx(job.model, job.shapes)
    start = time.perf_counter()
    with relayq.qconfig(**{"save_ranges" if job.feeds else "load_ranges": job.ranges}):
        mod = relayq.quantize(mod, dataset=job.feeds if calibrated and job.feeds else None)
    quantized = time.perf_counter()
    relayq.build(mod, "cpu:haswell" if job.avx2 else "cpu").export_library(output)
    return {
        "quantize_s": quantized - start,
        "build_s": time.perf_counter() - quantized,
        "int8_share": 100 * int8_share(relayq.layers(mod)),
    }


def prepare_exported(job: Job, output: Path) -> Details:
    import relayq

    relayq.export_qdq(job.model, output, job.feeds)
    return {}


def load_relayq(path: Path, threads: int) -> Run:
    import relayq

    model = relayq.load(path, threads or None)
    return lambda *arrays: results if isinstance(results := model(*arrays), tuple) else [results]


def prepare_onnxruntime(job: Job, output: Path) -> Details:
    import onnx
    from onnxruntime import quantization

    feeds = iter(job.feeds)
    model = onnx.load(job.model)
    if model.opset_import[0].version < 13:  # the first with a scale for each channel
        model = onnx.version_converter.convert_version(model, 13)
    quantization.quant_pre_process(model, output, skip_symbolic_shape=True)
    quantization.quantize_static(
        output,
        output,
        SimpleNamespace(get_next=lambda: next(feeds, None)),
        per_channel=True,
        activation_type=quantization.QuantType.QUInt8,
    )
    return {}


def prepare_onnxruntime_dynamic(job: Job, output: Path) -> Details:
    """What ONNX Runtime advises for transformers. Its dynamic conv is slower than float, so convs stay so."""
    from onnxruntime import quantization

    quantization.quantize_dynamic(job.model, output, ["MatMul", "Gather"], per_channel=True)
    return {}


def load_onnxruntime(path: Path, threads: int) -> Run:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    if threads > 1:
        # OpenVINO pins its threads too. Unpinned, these may share a core and spin against each other.
        first, *others = CPUS[:threads]
        affinities = ";".join(str(cpu + 1) for cpu in others)
        options.add_session_config_entry("session.intra_op_thread_affinities", affinities)
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    if threads > 1:
        os.sched_setaffinity(0, {first})
    names = [each.name for each in session.get_inputs()]
    return lambda *arrays: session.run(None, dict(zip(names, arrays, strict=True)))


def prepare_nncf(job: Job, output: Path, *, thorough: bool = False, transformer: bool = False) -> Details:
    import nncf
    import openvino

    options = {"preset": nncf.QuantizationPreset.MIXED, "fast_bias_correction": False} if thorough else {}
    options |= {"model_type": nncf.ModelType.TRANSFORMER} if transformer else {}
    # With a model from `Core.read_model`, NNCF would skip its bias correction.
    model = openvino.convert_model(job.model)
    start = time.perf_counter()
    model = nncf.quantize(model, nncf.Dataset(job.feeds), subset_size=len(job.feeds), **options)
    seconds = time.perf_counter() - start
    openvino.save_model(model, output, compress_to_fp16=False)
    return {"quantize_s": seconds}


def load_openvino(path: Path, threads: int, **properties: str) -> Run:
    import openvino

    options: dict[str, Any] = {"PERFORMANCE_HINT": "LATENCY"}
    if threads:  # They are pinned only if they fill the machine.
        options |= {"INFERENCE_NUM_THREADS": threads, "ENABLE_CPU_PINNING": threads >= len(CPUS)}
    if os.environ.get("ONEDNN_MAX_CPU_ISA") == "AVX2":  # It would still choose this CPU's bfloat16, and fail.
        options["INFERENCE_PRECISION_HINT"] = "f32"
    request = openvino.Core().compile_model(path, "CPU", options | properties).create_infer_request()
    return lambda *arrays: request.infer(arrays, share_inputs=True).to_tuple()


def stock_from_onnx(path: Path) -> tuple[Any, Any]:
    import onnx
    from tvm import relay

    # TVM 0.19 reads a table that ONNX has since dropped.
    dtypes = {
        code: onnx.helper.tensor_dtype_to_np_dtype(code) for code in onnx.helper.get_all_tensor_dtypes()
    }
    sys.modules["onnx.mapping"] = SimpleNamespace(TENSOR_TYPE_TO_NP_TYPE=dtypes)  # type: ignore[assignment]
    return relay.frontend.from_onnx(onnx.load(path))


def prepare_stock_tvm(job: Job, output: Path) -> Details:
    import tvm
    from tvm import relay

    mod, params = stock_from_onnx(job.model)
    # Its most accurate mode keeps every activation in memory, hence 32 samples.
    feeds = job.feeds[: math.ceil(32 / job.batch)]
    with relay.quantize.qconfig(calibrate_mode="kl_divergence", weight_scale="max"):
        mod = relay.quantize.quantize(mod, params, dataset=feeds)
    # Its VNNI schedules abort on current LLVM, so it is built for AVX2.
    with tvm.transform.PassContext(opt_level=3):
        relay.build(mod, "llvm -mcpu=haswell").export_library(str(output))
    return {}


def load_stock_tvm(path: Path, threads: int) -> Run:
    import tvm
    from tvm.contrib.graph_executor import GraphModule

    module = GraphModule(tvm.runtime.load_module(str(path))["default"](tvm.cpu()))

    def run(batch: np.ndarray) -> list[np.ndarray]:
        module.set_input(0, batch)
        module.run()
        return [module.get_output(0).numpy()]

    return run


ENGINES = {
    "float": Engine(".onnx", keep_float, load_onnxruntime, can_hold_to_avx2=False),
    "relayq": Engine(".so", partial(prepare_relayq, calibrated=True), load_relayq),
    "relayq-dynamic": Engine(".so", partial(prepare_relayq, calibrated=False), load_relayq),
    "openvino": Engine(".xml", partial(prepare_nncf, thorough=False), load_openvino),
    "openvino-thorough": Engine(".xml", partial(prepare_nncf, thorough=True), load_openvino),
    "onnxruntime": Engine(".onnx", prepare_onnxruntime, load_onnxruntime, can_hold_to_avx2=False),
    "stock-tvm": Engine(".so", prepare_stock_tvm, load_stock_tvm),
}
DEFAULT_IMAGE_ENGINES = list(ENGINES)
ENGINES |= {
    "exported-onnxruntime": Engine(".onnx", prepare_exported, load_onnxruntime, can_hold_to_avx2=False),
    "exported-openvino": Engine(".onnx", prepare_exported, load_openvino),
}
IMAGE_ENGINES = list(ENGINES)
ENGINES |= {
    "openvino-transformer": Engine(".xml", partial(prepare_nncf, transformer=True), load_openvino),
    "onnxruntime-dynamic": Engine(
        ".onnx", prepare_onnxruntime_dynamic, load_onnxruntime, can_hold_to_avx2=False
    ),
}
