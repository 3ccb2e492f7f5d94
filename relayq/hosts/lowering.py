"""The part of lowering that is the same for both hosts.

A lowered function is a run of regions, with the host's own ops between them. Each region ends in a
`relayq.plan` marker. When TVM builds the module it legalizes the marker, and that is the moment at which
relayq sees both the whole region and the target, and turns the one into kernels for the other.
"""

from __future__ import annotations

import hashlib
import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Protocol

from relayq import kernels
from relayq.errors import RelayqError
from relayq.graph import Graph, Node, TensorType, codec, sizes
from relayq.graph.branches import gates_of
from relayq.graph.conditions import CONDITIONS, Condition
from relayq.hosts import target as targets
from relayq.hosts.cpu_check import current_generations
from relayq.hosts.encoding import ORIGIN
from relayq.hosts.lifting import Type, flatten
from relayq.kernels.cpu.generations import plan_for_each
from relayq.kernels.cuda.architectures import for_each_architecture
from relayq.kernels.cuda.machine import machines_for
from relayq.kernels.gates import ungated
from relayq.kernels.kernel import import_backend
from relayq.kernels.program import Program
from relayq.runtime.executor import Port
from relayq.runtime.manifest import Manifest

_HOST_OPS = ("opaque", "item", "counted")

_collected: ContextVar[tuple[Manifest, ...]] = ContextVar("relayq_manifests", default=())
_kernel_nodes: ContextVar[tuple[list[Node], ...]] = ContextVar("relayq_kernel_nodes", default=())


@dataclass(frozen=True)
class Sizing:
    """What gives a region's symbols their values: the open inputs, and the open results of the host's ops.

    Their expressions follow the results among the operands of the region's marker.
    """

    expressions: Sequence[Any] = ()
    types: Sequence[TensorType] = ()
    conditions: Sequence[Condition] = ()
    result_types: Sequence[TensorType] = ()

    def attributes(self) -> dict[str, str]:
        return {"sizing": codec.dumps([self.types, self.conditions])} if self.types else {}

    @staticmethod
    def split(operands: Sequence[Any], attributes: Mapping[str, str]) -> tuple[list[Any], Sizing]:
        """A marker's results, and its sizing."""
        types, conditions = codec.loads(attributes.get("sizing", "[[],[]]"))
        count = len(operands) - len(types)
        return list(operands[:count]), Sizing(operands[count:], types, conditions)


class ExpressionMaker(Protocol):
    """Makes a host's expressions."""

    def write(self, node: Node, operands: Sequence[Any]) -> Any:
        """The expression for a node."""

    def end_region(self, results: Sequence[Any], number: int, last: bool, sizing: Sizing) -> Sequence[Any]:
        """Pass `results` through a `relayq.plan` marker, which also takes what `sizing` has."""


def write_regions(graph: Graph, inputs: Sequence[Any], maker: ExpressionMaker) -> list[Any]:
    """The expressions for the graph's outputs, given those for its inputs."""
    stage = _stages(graph)
    last = max(stage.values(), default=0)
    nodes: dict[int, list[Node]] = defaultdict(list)
    exported: dict[int, dict[Node, None]] = defaultdict(dict)
    of_constants: set[Node] = set()  # Later regions read these directly, so that weights stay constants.

    def crosses(source: Node, reader: Node) -> bool:
        if not _is_planned(source):
            return False
        return reader.op in _HOST_OPS or (stage[source] != stage[reader] and source not in of_constants)

    for node in graph.nodes:
        nodes[stage[node]].append(node)
        if node.op not in ("input", *_HOST_OPS) and of_constants.issuperset(node.inputs):
            of_constants.add(node)
        for source in node.inputs:
            if crosses(source, node):
                exported[stage[source]][source] = None
    for node in graph.outputs:
        if node.type:
            exported[stage[node] if _is_planned(node) else last][node] = None

    inside = dict(zip(graph.inputs, inputs, strict=True))
    outside: dict[Node, Any] = {}
    sizers = [node for node in graph.inputs if node.is_open]
    for number in range(last + 1):
        for node in nodes[number]:
            if node not in inside:
                operands = [(outside if crosses(source, node) else inside)[source] for source in node.inputs]
                inside[node] = maker.write(node, operands)
        sizers += [node for node in nodes[number] if node.op in _HOST_OPS and node.is_open]
        sizing = _sizing(graph, nodes[number], {node: inside[node] for node in sizers}, exported[number])
        results = maker.end_region(
            [inside[node] for node in exported[number]], number, number == last, sizing
        )
        outside.update(zip(exported[number], results, strict=True))
    return [outside.get(node, inside[node]) for node in graph.outputs]


def _sizing(
    graph: Graph, region: Sequence[Node], sizers: Mapping[Node, Any], results: Iterable[Node]
) -> Sizing:
    types = [node.tensor for node in sizers]
    known = sizes.bind(*[[each.shape for each in types]] * 2).keys()
    if unknown := sizes.symbols_in([node.type for node in region if node.is_open]) - known:
        raise RelayqError(
            f"No input has {min(map(str, unknown))} as one of its extents, so nothing gives that size. Fix "
            "it."
        )
    conditions = [each for each in graph.attrs.get(CONDITIONS, ()) if sizes.symbols_in(each) <= known]
    return Sizing(list(sizers.values()), types, conditions, [node.tensor for node in results])


def nest(graph: Graph, outputs: Sequence[Any], make_tuple: Callable[[list[Any]], Any]) -> Any:
    """The outputs as one expression, in the tuples that the original function returned them in."""
    origin = graph.attrs.get(ORIGIN)
    if origin is None or len(outputs) != len(list(flatten(origin.results))):
        return outputs[0] if len(outputs) == 1 else make_tuple(list(outputs))
    remaining = iter(outputs)

    def fill(results: Any) -> Any:
        return make_tuple(list(map(fill, results))) if isinstance(results, tuple) else next(remaining)

    return fill(origin.results)


def source_modules(graph: Graph) -> list[Any]:
    """The modules whose other functions the lowered module keeps."""
    modules = [node.attrs["call"].module for node in graph.nodes if node.op == "opaque"]
    modules += [graph.attrs[ORIGIN].module] if ORIGIN in graph.attrs else []
    return list({id(module): module for module in modules}.values())


def _is_planned(node: Node) -> bool:
    return node.op not in ("input", "const", *_HOST_OPS)


def _stages(graph: Graph) -> dict[Node, int]:
    """The number of each node's region. A host's op that reads a region's result starts a later one.

    No node comes before the count that gives one of its sizes, or the condition of its branch.
    """
    stage: dict[Node, int] = {}
    counted_in: dict[sizes.Symbol, int] = {}
    gates = gates_of(graph)
    for node in graph.nodes:
        ends = node.op in _HOST_OPS
        stage[node] = max(
            (stage[source] + (ends and _is_planned(source)) for source in node.inputs), default=0
        )
        if _is_planned(node):
            stage[node] = max([stage[node], *(stage.get(condition, 0) for condition, _ in gates[node])])
        if counted_in:
            used = sizes.symbols_in((node.type, dict(node.attrs))) & counted_in.keys()
            stage[node] = max([stage[node], *(counted_in[symbol] for symbol in used)])
        if node.op == "counted":
            counted_in |= dict.fromkeys(sizes.symbols_in(node.type), stage[node])
    return stage


def kernel_symbol(kernel: kernels.Kernel | Program) -> str:
    """A function name that equal kernels, and only those, share."""
    digest = hashlib.sha256(codec.dumps(kernel).encode()).hexdigest()[:12]
    return re.sub(r"\W", "_", f"relayq_{kernel.name}_{digest}")


def read_kernel(description: str) -> kernels.Kernel:
    """The inverse of `Kernel.description`, also in a process that has planned nothing yet."""
    import_backend(json.loads(description)["name"])
    return codec.loads(description)


def plan_region(region: Graph, number: int, target: Any) -> tuple[Graph, Manifest]:
    """A region as kernels for a target, and what the compiled module should record about them."""
    generations = current_generations()
    planned = plan_for_each(region, generations) if generations else kernels.plan(region, target)
    if targets.device(target) == "cuda":
        planned = for_each_architecture(planned, machines_for(target))
    manifest = manifest_for(target)
    for node in planned.nodes:
        if node.op == "kernel":
            symbol = kernel_symbol(node.attrs["kernel"])
            manifest.kernels[symbol] = _describe(node)
            layer = (node.info.name, node.info.order) if node.info else ("", None)
            manifest.calls.append((number, symbol, *layer))
            if earlier := node.attrs.get("earlier"):
                manifest.chained.append((earlier.order, symbol))
    for total in _collected.get():
        total.add(manifest)
    for nodes in _kernel_nodes.get():
        nodes.extend(ungated(node) for node in planned.nodes if node.op == "kernel")
    return planned, manifest


def is_program(planned: Graph) -> bool:
    """Whether a planned region is to be one function, and not a call for each kernel."""
    return any(node.op == "kernel" and node.attrs["kernel"].symbols for node in planned.nodes)


def manifest_for(target: Any) -> Manifest:
    each = [targets.cpu_flags(x) for x in current_generations()]
    common = sorted(set(targets.cpu_flags(target)).intersection(*each))
    return Manifest(common, device=targets.device(target), generations=each)


def collect_manifests() -> AbstractContextManager[Manifest]:
    """The sum of the manifests of the regions that are planned within the block."""
    return _collecting(_collected, Manifest())


def collect_kernels() -> AbstractContextManager[list[Node]]:
    """The kernel nodes of the regions that are planned within the block."""
    return _collecting(_kernel_nodes, [])


@contextmanager
def _collecting(variable: ContextVar[Any], total: Any) -> Iterator[Any]:
    token = variable.set((*variable.get(), total))
    try:
        yield total
    finally:
        variable.reset(token)


def port(name: str, declared: Type) -> Port:
    if not isinstance(declared, TensorType):
        return Port(name)
    return Port(name, tuple(None if sizes.is_open(n) else n for n in declared.shape), declared.dtype)


def open_inputs(inputs: Iterable[Node]) -> dict[str, Any]:
    """As a manifest has them."""
    typical = {x: x.typical for x in sizes.symbols_in([node.type for node in inputs])}
    return {
        node.name: {"sizes": list(map(str, node.shape)), "typical": sizes.at(node.shape, typical)}
        for node in inputs
        if node.is_open
    }


def _describe(node: Node) -> dict[str, Any]:
    whole = node.attrs["kernel"]
    kernel = next(iter(whole.alternatives), whole)
    stages = [stage.kernel for stage in kernel.loop.stages] if kernel.loop else [kernel]
    layer = max(stages, key=lambda stage: (bool(stage.layer.core), stage.macs)).layer
    rows = layer.indexed_extent
    is_conv = layer.core and layer.core.op == "conv"
    packing = layer.core.packing if layer.core and layer.core.op == "packed_matmul" else None
    precision = layer.dtype(layer.arguments[1]) if is_conv else node.dtype
    return {
        "name": kernel.name,
        **({"generations": whole.generations} if whole.generations else {}),
        "macs": kernel.macs if is_conv or packing else 0,
        "precision": f"int{packing.bits}" if packing else precision,
        "arguments": [
            (sizes.typical(each.shape), each.dtype, each.is_const) for each in (*node.inputs, node)
        ],
        **({"rows": rows} if kernel.care.refuses and rows and not sizes.is_open(rows) else {}),
        **({"open": True} if whole.symbols else {}),
        **({"density": node.info.density} if node.info and node.info.density < 1 else {}),
    }
