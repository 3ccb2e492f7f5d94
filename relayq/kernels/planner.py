"""From any graph to one of kernels for a target. Each target's package chooses the layouts."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from relayq.errors import RelayqError
from relayq.graph.counts import without_counts
from relayq.graph.node import Graph, Node
from relayq.graph.routines import is_routine
from relayq.graph.sizes import LARGEST, bounds
from relayq.graph.verify import Form, gives
from relayq.kernels.arange import arange_layer
from relayq.kernels.attention import attention_layer
from relayq.kernels.care import assign_care
from relayq.kernels.gates import with_gates
from relayq.kernels.kernel import Generator, Kernel, import_backend
from relayq.kernels.repeat import plan_repeat
from relayq.kernels.routines import routine_layer
from relayq.kernels.scan import plan_scan
from relayq.kernels.scatter import scatter_layer
from relayq.passes.fuse import fuse
from relayq.passes.simplify import simplify, without

BACKENDS = {"llvm": "cpu", "cuda": "cuda"}


def backend_for(target: Any) -> Any:
    """The package with the target's kernels."""
    if target.kind.name not in BACKENDS:
        raise RelayqError(
            f"relayq has no kernels of its own for {target.kind.name}. Build at opt_level 1 or more, "
            "or call relayq.to_stock_ops first."
        )
    return import_backend(BACKENDS[target.kind.name])


@gives(Form.PLANNED)
def plan(graph: Graph, target: Any, machine: Any = None) -> Graph:
    """Afterwards there are only `kernel` nodes, inputs, constants, and what the host runs itself.

    Finding the target's `machine` takes as long as planning a layer, so a frequent caller may pass it.
    If the graph has `counted` nodes, they lead the outputs.
    """
    backend = backend_for(target)
    for node in graph.nodes:
        if node.type and bounds(node.size)[0] > LARGEST:
            raise RelayqError(f"A tensor of shape {node.shape} has over 2^30 elements. Use a smaller batch.")
    machine = machine or backend.machine_for(target)
    graph, counts = without_counts(graph)
    graph = graph.with_outputs([*(x for x in counts if x.op == "counted"), *graph.outputs])
    return with_gates(backend.finish(assign_care(_to_kernels(graph, backend, machine)), machine))


def _to_kernels(graph: Graph, backend: Any, machine: Any) -> Graph:
    graph = backend.arrange(fuse(simplify(without(graph, "mark", "float_begin", "float_end"))), machine)

    prefix = backend.__name__.rpartition(".")[2]

    def to_kernel(_: Node, node: Node) -> Node:
        if node.op == "scan":
            node = plan_scan(node, partial(_to_kernels, backend=backend, machine=machine), f"{prefix}.scan")
        elif is_routine(node, "repeat"):
            node = plan_repeat(node, lambda each: to_kernel(each, each).attrs["kernel"], f"{prefix}.loop")
        elif node.op == "scatter":
            node = scatter_layer(node).with_attrs(generator=backend.SCATTER.name)
        elif node.op == "routine":
            node = routine_layer(node).with_attrs(generator=backend.ROUTINES.name)
        elif node.op == "attention":
            node = attention_layer(node).with_attrs(generator=backend.ATTENTION.name)
        elif node.op == "arange":
            node = arange_layer(node).with_attrs(generator=backend.ARANGE.name)
        if node.op != "layer":
            return node
        attrs = {"kernel": Kernel(node.attrs["generator"], node.attrs["layer"], machine)}
        return Node("kernel", node.inputs, node.type, {**attrs, "info": node.info} if node.info else attrs)

    return graph.rewrite(to_kernel)


@gives(Form.FUSED)
def assign_generators(
    graph: Graph,
    candidates: Sequence[Generator],
    machine: Any,
    first: Callable[[Graph], Graph] = lambda graph: graph,
) -> Graph:
    """Give each layer, as its attribute `generator`, the first candidate that accepts it.

    Preparing a layer adds primitives: they fold if they pack constants, and otherwise become layers too.
    `first` rewrites the graph whenever it has new layers.
    """

    def assign(_: Node, node: Node) -> Node:
        if node.op != "layer" or "generator" in node.attrs:
            return node
        reasons = []
        for generator in candidates:
            reason = generator.decline(node.attrs["layer"], machine) or generator.decline_values(
                node, machine
            )
            if not reason:
                return generator.prepare(node, machine).with_attrs(generator=generator.name)
            reasons.append(f"{generator.name}: {reason}")
        raise RelayqError(
            f"No kernel can run {node.info.name if node.info else node} ({'; '.join(reasons)})."
        )

    while any(node.op == "layer" and "generator" not in node.attrs for node in graph.nodes):
        graph = fuse(simplify(first(graph).rewrite(assign)))
    return graph
