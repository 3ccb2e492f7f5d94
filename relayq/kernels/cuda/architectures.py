"""One planned graph for several architectures of GPU.

They share the layouts, and so the weights. Each product has a kernel for each architecture, with its own
tiles and tuning record, and the host launches the one for the GPU that it finds.
"""

from collections.abc import Sequence
from dataclasses import replace

from relayq.graph.layer import Layer
from relayq.graph.node import Graph, Node
from relayq.kernels.cuda.conv import ImplicitGemm
from relayq.kernels.cuda.machine import Gpu
from relayq.kernels.kernel import GENERATORS, Kernel
from relayq.kernels.loop import Loop, Slot, Stage

_BEYOND_ALL = 10_000


def for_each_architecture(planned: Graph, gpus: Sequence[Gpu]) -> Graph:
    """`planned` is for the first of the `gpus`, which is the oldest."""
    firsts = [0, *(gpu.arch for gpu in gpus[1:])]
    spans = list(zip(firsts, [*firsts[1:], _BEYOND_ALL], strict=True))

    def rule(_: Node, node: Node) -> Node:
        if node.op != "kernel" or not isinstance(GENERATORS.get(node.attrs["kernel"].name), ImplicitGemm):
            return node
        kernel: Kernel = node.attrs["kernel"]
        slots = tuple(map(Slot, range(len(kernel.layer.inputs) + 1)))
        stages = tuple(
            Stage(replace(kernel, machine=gpu, gates=(), architectures=span), slots)
            for gpu, span in zip(gpus, spans, strict=True)
        )
        layer = Layer.without_program(kernel.layer.inputs, kernel.layer.result)
        return node.with_attrs(kernel=replace(kernel, name="cuda.one_of", layer=layer, loop=Loop(1, stages)))

    return planned.rewrite(rule) if len(gpus) > 1 else planned
