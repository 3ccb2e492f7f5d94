"""A GPU kernel cannot raise an error. It sets a flag instead, and the flag then poisons the outputs."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from relayq.graph.layer import Layer
from relayq.graph.node import Graph, Node
from relayq.graph.view import View
from relayq.kernels.builder import Builder, Memory, index
from relayq.kernels.cuda.driver import BlockTiles
from relayq.kernels.cuda.machine import Gpu
from relayq.kernels.kernel import FLAG, Generator, Kernel, Knobs, Tiles
from relayq.passes.fuse import copy_of

_POISONED_TYPES = ("float32", "float16", "int32", "int64")
_WITHOUT_EPILOGUE = ("cuda.arange", "cuda.attention", "cuda.routine", "cuda.scatter")


class ClearFlag(Generator):
    def decline(self, layer: Layer, machine: Gpu) -> str:
        return "it only clears the flag of refusals"

    def tiles(
        self, k: Builder, layer: Layer, machine: Gpu, knobs: Knobs, inputs: Sequence[Memory], output: Memory
    ) -> Iterator[Tiles]:
        yield BlockTiles(lambda device: k.store(output, 0, index(0)), count=1, threads=1)


CLEAR_FLAG = ClearFlag("cuda.clear_flag")


def report_refusals(graph: Graph, gpu: Gpu) -> Graph:
    """Give the flag to the kernels that refuse, and to those that write the outputs after them."""
    after_refusal: set[Node] = set()
    for node in graph.nodes:
        if _refuses(node) or after_refusal.intersection(node.inputs):
            after_refusal.add(node)
    if not after_refusal:
        return graph
    flag = _cleared_flag(next(x for x in graph.nodes if x.type and x.op != "const"), gpu)
    poisoned = {
        x for x in graph.outputs if x in after_refusal and x.op == "kernel" and x.dtype in _POISONED_TYPES
    }

    def with_flag(node: Node, kernel: Kernel) -> Node:
        return replace(node, inputs=(*node.inputs, flag)).with_attrs(kernel=kernel)

    def poisoning(node: Node) -> Node:
        kernel = node.attrs["kernel"]
        return with_flag(node, replace(kernel, care=replace(kernel.care, poisons=True)))

    def wire(old: Node, node: Node) -> Node:
        if _refuses(node):
            node = with_flag(node, node.attrs["kernel"])
            # Its own threads cannot wait for one another's refusals, so a copy does the poisoning.
            return poisoning(_copy(node, gpu)) if old in poisoned else node
        if old not in poisoned:
            return node
        return poisoning(node if has_epilogue(node) else _copy(node, gpu))

    return graph.rewrite(wire)


def has_epilogue(node: Node) -> bool:
    kernel = node.attrs.get("kernel")
    return bool(kernel and not kernel.loop and kernel.name not in _WITHOUT_EPILOGUE)


def _refuses(node: Node) -> bool:
    return node.op == "kernel" and node.attrs["kernel"].care.refuses


def _cleared_flag(any_input: Node, gpu: Gpu) -> Node:
    """It takes an input that it does not read, so that no pass of TVM's folds it into a constant."""
    layer = Layer.without_program([any_input.tensor], FLAG)
    return Node("kernel", (any_input,), FLAG, {"kernel": Kernel(CLEAR_FLAG.name, layer, gpu)})


def _copy(node: Node, gpu: Gpu) -> Node:
    layer = copy_of(node, View.dense(node.shape)).attrs["layer"]
    return Node("kernel", (node,), node.type, {"kernel": Kernel("cuda.map", layer, gpu)})
