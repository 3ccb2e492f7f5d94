"""Vector kernels for CPUs. Tensors are channel-last, and framed by the padding that their readers need."""

from relayq.graph.node import Graph
from relayq.kernels.cpu.channelwise import Channelwise
from relayq.kernels.cpu.conv import DirectConv
from relayq.kernels.cpu.depthwise import Depthwise
from relayq.kernels.cpu.elementwise import Elementwise, Interleave
from relayq.kernels.cpu.frames import frame_tensors
from relayq.kernels.cpu.isa import Cpu, machine_for
from relayq.kernels.cpu.packed import PackedGather, PackedMatmul
from relayq.kernels.cpu.rows import Rows
from relayq.kernels.cpu.tiles import each_task
from relayq.kernels.cpu.winograd import Winograd
from relayq.kernels.planner import assign_generators
from relayq.kernels.scan import Scan
from relayq.kernels.scatter import Scatter

__all__ = ["CANDIDATES", "SCAN", "SCATTER", "Cpu", "arrange", "machine_for"]

SCAN = Scan("cpu.scan")
SCATTER = Scatter("cpu.scatter", 256, each_task)

CANDIDATES = (
    Depthwise("cpu.depthwise_int8"),
    Channelwise("cpu.depthwise", "conv"),
    Channelwise("cpu.pool", "pool"),
    Winograd("cpu.conv_winograd"),
    DirectConv("cpu.conv_int8", integer=True),
    DirectConv("cpu.conv_float", integer=False),
    PackedMatmul("cpu.packed_gemv", single=True),
    PackedMatmul("cpu.packed_gemm", single=False),
    PackedGather("cpu.packed_gather"),
    Rows("cpu.rows"),
    Interleave("cpu.interleave"),
    Elementwise("cpu.elementwise"),
)


def arrange(graph: Graph, machine: Cpu) -> Graph:
    return assign_generators(graph, CANDIDATES, machine, first=frame_tensors)
