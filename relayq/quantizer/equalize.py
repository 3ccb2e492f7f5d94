"""Even out the channels of each rounded tensor, for runtimes that give a tensor a single scale.

A tensor is divided by a gain for each channel, and whatever reads it multiplies by that gain again. A conv
does either for nothing, in its weights. Tensors joined by relus, pools and residual adds share one gain.
"""

from collections.abc import Iterable, Sequence

import numpy as np

from relayq.graph import build as b
from relayq.graph.node import Graph, Node
from relayq.graph.ops import Kind, kind
from relayq.graph.sizes import is_open
from relayq.graph.verify import Form, gives
from relayq.kernels.jit import Opaque, compile_graph
from relayq.passes.marks import is_quantized, mark_tensors
from relayq.passes.simplify import simplify, without
from relayq.quantizer.calibrate.weights import times_channels
from relayq.quantizer.runner import Sample, run_on
from relayq.quantizer.workers import progress

# No channel is stretched as if it were smaller than this share of the typical one: it may wake up on other
# data.
LEAST_SHARE = 1 / 4


@gives(Form.ANNOTATED)
def equalize(graph: Graph, samples: Sequence[Sample], opaque: Opaque | None) -> Graph:
    """Takes and returns an annotated graph.

    Results keep all but their last places, and values below a cap.
    """
    marked = [node.inputs[0] for node in graph.nodes if node.op == "mark"]
    plain = without(graph.with_outputs([*graph.outputs, *marked]), "mark")
    rounded = [
        x
        for x in dict.fromkeys(plain.outputs[len(graph.outputs) :])
        if x.shape[-1] > 4 and not is_open(x.shape[-1])
    ]
    plain = plain.with_outputs(plain.outputs[: len(graph.outputs)])
    gains = _gains(plain, dict(zip(rounded, _reaches(plain, rounded, samples, opaque), strict=True)))
    return mark_tensors(simplify(_with_gains(plain, gains, set(rounded))))


def _reaches(
    graph: Graph, tensors: Sequence[Node], samples: Iterable[Sample], opaque: Opaque | None
) -> list[np.ndarray]:
    """The greatest magnitude in each channel of each tensor."""
    largest = [b.reduce("max", b.elementwise("abs", x), range(x.rank - 1)) for x in tensors]
    run = compile_graph(graph.with_outputs(largest), opaque)
    found = progress(run_on(samples, run), "Measuring channels")
    return [np.max(each, axis=0).ravel() for each in zip(*found, strict=True)]


def _carried(node: Node) -> tuple[Node, ...]:
    """The inputs that, if divided by some gains, divide the node's result by the same."""
    if (
        kind(node) in (Kind.LEAF, Kind.BARRIER)
        or node.dtype != "float32"
        or node.inputs[0].shape[-1:] != node.shape[-1:]
    ):
        return ()
    x, *others = node.inputs
    if node.op == "add" and others[0].shape == x.shape and not others[0].is_const:
        return node.inputs
    if node.op in ("add", "max", "min") and others[0].is_const and others[0].size in (1, node.shape[-1]):
        return (x,)
    is_channel_gate = node.op == "mul" and others[0].size < x.size and others[0].shape[-1:] == x.shape[-1:]
    if is_channel_gate or (node.op == "mul" and others[0].is_const):
        return (x,)
    is_neutral_fill = (
        node.op == "pool" and others[0].is_const and np.isin(others[0].value, (0, -np.inf)).all()
    )
    return (x,) if node.op == "reshape" or is_neutral_fill else ()


def _families(graph: Graph, rounded: Iterable[Node]) -> list[set[Node]]:
    """The rounded tensors with those that carry gains into them, in sets that must share their gains."""
    family = {node: {node} for node in rounded}
    for node in reversed(graph.nodes):
        for source in _carried(node) if node in family else ():
            if family.setdefault(source, {source}) is not family[node]:
                family[node] |= family[source]
                family.update(dict.fromkeys(family[source], family[node]))
    return list({id(members): members for members in family.values()}.values())


def _gains(graph: Graph, reaches: dict[Node, np.ndarray]) -> dict[Node, np.ndarray]:
    gains: dict[Node, np.ndarray] = {}
    for family in _families(graph, reaches):
        measured = [
            reaches[x] / reaches[x].max() for x in family if x in reaches and 0 < reaches[x].max() < np.inf
        ]
        if not measured or any(x.op == "input" for x in family):
            continue
        reach = np.max(measured, axis=0)
        reach = np.maximum(reach, LEAST_SHARE * np.median(reach[reach > 0]))
        # A filter that sums channels takes their spread into its weights, so it and the tensor each bear
        # half.
        readers = (user for x in family for user in graph.users[x] if is_quantized(user))
        is_summed = any(reader.inputs[1].shape[-1] > 1 for reader in readers)
        gains.update(dict.fromkeys(family, np.sqrt(reach) if is_summed else reach))
    return gains


def _has_filters(node: Node) -> bool:
    return node.op == "conv" and node.inputs[1].is_const and node.inputs[1].rank == node.rank


def _with_gains(graph: Graph, gains: dict[Node, np.ndarray], rounded: set[Node]) -> Graph:
    divided: dict[Node, Node] = {}

    def whole(node: Node) -> Node:
        return b.mul(divided[node], gains[node]) if node in gains else divided[node]

    for node in graph.nodes:
        carried = _carried(node) if node in gains else ()
        inputs = [divided[x] if x in carried else whole(x) for x in node.inputs]
        if _has_filters(node) and node.inputs[0] in gains:
            inputs[:2] = (
                divided[node.inputs[0]],
                b.const(times_channels(inputs[1].value, gains[node.inputs[0]])),
            )
        if carried and node.op in ("add", "max", "min") and inputs[1].is_const:
            inputs[1] = inputs[1] if _is_limit(node, rounded) else b.const(inputs[1].value / gains[node])
        result = node.with_inputs(inputs)
        divided[node] = b.div(result, gains[node]) if node in gains and not carried else result
    return graph.with_outputs(map(whole, graph.outputs))


def _is_limit(node: Node, rounded: set[Node]) -> bool:
    """A relu's zero and the cap of a rounded tensor stay one number, which runtimes fuse.

    Gains are at most 1 and follow the channels' reach, so what the cap then cuts off was never seen.
    """
    value = node.inputs[1].value
    if value.size > 1:
        return False
    return value.item() > 0 and node in rounded if node.op == "min" else value.item() == 0
