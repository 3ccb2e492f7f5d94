"""Split a realized graph into its conversions from float, its integer core, and its conversions back."""

from dataclasses import replace

from relayq.errors import RelayqError
from relayq.graph import build as b
from relayq.graph.layer import Operand, Step
from relayq.graph.node import Graph, Node, TensorType, post_order
from relayq.graph.view import View
from relayq.passes.marks import INTEGRAL

STAGES = ("quantize_inputs", "quantized_main", "dequantize_outputs")


def split_conversions(graph: Graph, fully_integral: bool) -> dict[str, Graph]:
    """Three graphs, of which each takes the results of the one before."""
    graph = graph.rewrite(lambda old, node: _apart(node) if _ends_in_float(old, graph) else node)
    before = set(graph.inputs)
    after: set[Node] = set()
    for node in graph.nodes:
        if _converts(node) and all(x.is_const or (x in before and _is_float(x)) for x in node.inputs):
            before.add(node)
    for node in reversed(graph.nodes):
        if node not in before and _converts(node) and _is_float(node) and after.issuperset(graph.users[node]):
            after.add(node)
    if fully_integral:
        _check_integral(graph, [node for node in graph.nodes if node not in before and node not in after])

    def frontier(roots: tuple[Node, ...], inside: set[Node]) -> tuple[Node, ...]:
        reached = post_order(roots, stop=lambda node: node not in inside)
        return tuple(node for node in reached if node not in inside and not node.is_const)

    sums = frontier(graph.outputs, after)
    codes = frontier(sums, set(graph.nodes) - before)
    stages = graph.with_outputs(codes), _between(graph, codes, sums), _between(graph, sums, graph.outputs)
    return dict(zip(STAGES, stages, strict=True))


def _is_float(node: Node) -> bool:
    return node.type is None or node.dtype.startswith("float")


def _converts(node: Node) -> bool:
    return node.op == "layer" and node.attrs["layer"].core is None


def _ends_in_float(node: Node, graph: Graph) -> bool:
    """Whether this layer turns integer sums into floats that reach the results through conversions alone."""
    if node.op != "layer" or not _is_float(node):
        return False
    if not any(
        step.op == "core" and not step.dtype.startswith("float") for step in node.attrs["layer"].program
    ):
        return False
    readers = list(graph.users[node])
    while readers:
        reader = readers.pop()
        if not (_converts(reader) and _is_float(reader)):
            return False
        readers += graph.users[reader]
    return True


def _apart(node: Node) -> Node:
    """A layer as two: its core, which stores its integer sums, and its epilogue."""
    layer = node.attrs["layer"]
    core = next(step for step in layer.program if step.op == "core")
    dense = View.dense(layer.shape)
    sums = replace(
        layer, result=TensorType(layer.shape, core.dtype), output=dense, program=(core,), operands=()
    )
    load = Step("load", (len(layer.operands),), core.dtype)
    epilogue = replace(
        layer,
        core=None,
        operands=(*layer.operands, Operand(len(node.inputs), dense)),
        program=tuple(load if step == core else step for step in layer.program),
    )
    return epilogue.node([*node.inputs, sums.node(node.inputs, info=node.info)])


def _check_integral(graph: Graph, core: list[Node]) -> None:
    floats = [
        x for x in core if not x.is_const and any(_is_float(y) and not y.is_const for y in (x, *x.inputs))
    ]
    if not floats:
        return
    layers = [node.info for node in floats if node.info]
    if skipped := next((info for info in layers if info.precision != "int8"), None):
        cause = f"layer {skipped.name!r} is in float ({skipped.reason})"
    elif getattr(graph.attrs.get("findings"), "mode", "") == "dynamic":
        cause = "ranges that are measured at run time are floats, so it needs a dataset"
    elif not graph.attrs.get(INTEGRAL):
        cause = "the module was quantized without that option, and stores some tensors in float"
    else:
        cause = f"{f'layer {layers[0].name!r}' if layers else floats[0]} needs a float tensor"
    raise RelayqError(f'partition_conversions="fully_integral" cannot be met: {cause}. Or use "enabled".')


def _between(graph: Graph, inputs: tuple[Node, ...], outputs: tuple[Node, ...]) -> Graph:
    if graph.is_open or not all(node.type for node in inputs):
        raise RelayqError(
            "partition_conversions needs static shapes at the inputs and outputs. Leave it out."
        )
    copies = {node: b.placeholder(f"input{i}", node.shape, node.dtype) for i, node in enumerate(inputs)}
    for node in post_order(outputs, stop=inputs.__contains__):
        if node not in copies:
            copies[node] = node.with_inputs(copies[source] for source in node.inputs)
    return Graph(tuple(copies[node] for node in inputs), tuple(copies[node] for node in outputs), graph.attrs)
