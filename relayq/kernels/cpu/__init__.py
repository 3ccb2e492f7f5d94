"""Vector kernels for CPUs. Tensors are channel-last, and bordered by the padding that their readers need."""

from relayq.graph.node import Graph
from relayq.kernels.arange import Arange
from relayq.kernels.cpu.attention import Attend
from relayq.kernels.cpu.attention_chains import chain_attention
from relayq.kernels.cpu.borders import add_borders
from relayq.kernels.cpu.chains import chain_kernels, turns_as_tiles
from relayq.kernels.cpu.channelwise import Channelwise
from relayq.kernels.cpu.conv import DirectConv
from relayq.kernels.cpu.depthwise import Depthwise
from relayq.kernels.cpu.driver import TaskTiles, next_ticket
from relayq.kernels.cpu.elementwise import Elementwise, Interleave
from relayq.kernels.cpu.isa import Cpu, machine_for
from relayq.kernels.cpu.packed import PackedGather, PackedMatmul
from relayq.kernels.cpu.rows import Rows
from relayq.kernels.cpu.sparse import SparseConv
from relayq.kernels.cpu.winograd import Winograd
from relayq.kernels.planner import assign_generators
from relayq.kernels.routines import Routines
from relayq.kernels.scatter import Scatter

__all__ = [
    "ARANGE",
    "ATTENTION",
    "CANDIDATES",
    "ROUTINES",
    "SCATTER",
    "Cpu",
    "arrange",
    "finish",
    "machine_for",
    "turns_as_tiles",
]

ARANGE = Arange("cpu.arange", 4096, TaskTiles)
ATTENTION = Attend("cpu.attention", 1, TaskTiles)
ROUTINES = Routines("cpu.routine", 4096, TaskTiles, next_ticket)
SCATTER = Scatter("cpu.scatter", 256, TaskTiles)

CANDIDATES = (
    Depthwise("cpu.depthwise_int8"),
    Channelwise("cpu.depthwise", "conv"),
    Channelwise("cpu.pool", "pool"),
    SparseConv("cpu.conv_sparse"),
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


def finish(planned: Graph, machine: Cpu) -> Graph:
    return chain_attention(chain_kernels(planned))


def arrange(graph: Graph, machine: Cpu) -> Graph:
    return assign_generators(graph, CANDIDATES, machine, first=add_borders)
