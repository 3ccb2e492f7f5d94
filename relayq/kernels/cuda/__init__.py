"""CUDA kernels: which one runs each layer. docs/cuda.md describes them."""

import math

from relayq.graph.layer import Layer
from relayq.graph.node import Graph
from relayq.graph.sizes import typical
from relayq.kernels.arange import Arange
from relayq.kernels.cuda.attention import Attend
from relayq.kernels.cuda.conv import ImplicitGemm
from relayq.kernels.cuda.direct import Concat, Gather, Map, thread_tiles
from relayq.kernels.cuda.driver import next_ticket
from relayq.kernels.cuda.layout import lay_out
from relayq.kernels.cuda.machine import Gpu, machine_for
from relayq.kernels.cuda.packed import PackedGather, PackedGemm, PackedGemv
from relayq.kernels.cuda.ranges import measure_in_epilogues
from relayq.kernels.cuda.refusals import report_refusals
from relayq.kernels.cuda.rows import Rows
from relayq.kernels.cuda.tiling import Gemm
from relayq.kernels.cuda.windows import Windows
from relayq.kernels.planner import assign_generators
from relayq.kernels.routines import Routines
from relayq.kernels.scatter import Scatter

__all__ = ["ARANGE", "ATTENTION", "ROUTINES", "SCATTER", "arrange", "finish", "machine_for"]

ARANGE = Arange("cuda.arange", 1, thread_tiles)
ATTENTION = Attend("cuda.attention", 1, thread_tiles)
ROUTINES = Routines("cuda.routine", 1, thread_tiles, next_ticket)
SCATTER = Scatter("cuda.scatter", 1, thread_tiles)


def _depth(layer: Layer) -> int:
    return layer.arguments[1].view.shape[-1]


def _float(layer: Layer, gpu: Gpu) -> str:
    return "" if Gemm.of(layer).is_float else "its data is 8-bit"


def _dense(layer: Layer, gpu: Gpu) -> str:
    assert layer.core
    return (
        ""
        if layer.core.window.taps == layer.core.groups == 1 and len(layer.shape) <= 3
        else "it is no matmul"
    )


def _packed(layer: Layer, gpu: Gpu) -> str:
    return "its channels are not a multiple of 4" if _depth(layer) % 4 or Gemm.of(layer).filters % 4 else ""


def _dp4a(layer: Layer, gpu: Gpu) -> str:
    return "" if gpu.has_dp4a else "dp4a needs sm_61"


def _mma(layer: Layer, gpu: Gpu) -> str:
    if not gpu.has_mma:
        return "8-bit tensor cores need sm_75, and to be wanted"
    gemm = Gemm.of(layer)
    suits = _depth(layer) % 16 == 0 and gemm.filters % 8 == 0 and typical(gemm.pixels) >= 16
    return "" if suits else "tensor cores take channels in 16s, filters in 8s and 16 pixels or more"


def _float_mma(layer: Layer, gpu: Gpu) -> str:
    """An architecture without the instruction runs the same kernel on fma."""
    suits = gpu.has_mma and typical(math.prod(layer.shape[:-1])) >= 16 and layer.shape[-1] >= 16
    return "" if suits else "tensor cores take 16 pixels and filters or more"


# It rounds its operands to float16's precision, so it is only for a model that came in that type.
FOR_FLOAT16 = ImplicitGemm("cuda.conv2d_half_mma", _float, _float_mma, mma=True)

# The first that accepts a layer runs it.
CANDIDATES = (
    Map("cuda.map", None),
    Rows("cuda.rows"),
    Concat("cuda.concat", "concat"),
    Gather("cuda.gather", "gather"),
    PackedGather("cuda.packed_gather", "packed_gather"),
    PackedGemv("cuda.packed_gemv"),
    PackedGemm("cuda.packed_mma", _float_mma, mma=True),
    PackedGemm("cuda.packed_gemm"),
    Windows("cuda.pool", "pool"),
    Windows("cuda.depthwise", "conv"),
    FOR_FLOAT16,
    ImplicitGemm("cuda.dense_float", _float, _dense),
    ImplicitGemm("cuda.conv2d_float", _float),
    ImplicitGemm("cuda.dense_mma", _dense, _mma, mma=True),
    ImplicitGemm("cuda.dense_dp4a", _dense, _dp4a),
    ImplicitGemm("cuda.dense", _dense),
    ImplicitGemm("cuda.conv2d_mma", _mma, mma=True),
    ImplicitGemm("cuda.conv2d_nchwc_dp4a", _packed, _dp4a),
    ImplicitGemm("cuda.conv2d_nchwc", _packed),
    ImplicitGemm("cuda.conv2d_nchw", mma=None),
)


def finish(planned: Graph, gpu: Gpu) -> Graph:
    return report_refusals(measure_in_epilogues(planned, gpu), gpu)


def arrange(graph: Graph, gpu: Gpu) -> Graph:
    is_half = any(node.type and node.dtype == "float16" for node in (*graph.inputs, *graph.outputs))
    candidates = [each for each in CANDIDATES if is_half or each is not FOR_FLOAT16]
    return lay_out(assign_generators(graph, candidates, gpu), gpu)
