"""Cancel the transposes between channel-last ops by carrying each down until it meets its inverse."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from relayq.graph import build as b
from relayq.graph.node import Graph, Node, TensorType
from relayq.graph.ops import Kind, kind
from relayq.graph.verify import Form, gives
from relayq.graph.view import reshape_groups

Axes = tuple[int, ...]


@dataclass(frozen=True)
class Pending:
    """A value that is `transpose(stored, axes)`. It is anchored if `stored` has a conv's layout."""

    stored: Node
    axes: Axes = ()
    anchored: bool = False

    @staticmethod
    def plain(node: Node, anchored: bool = False) -> "Pending":
        return Pending(node, tuple(range(node.rank)) if node.type else (), anchored)


@gives(Form.LIFTED)
def cancel_transposes(graph: Graph) -> Graph:
    transpose = cache(_transpose)
    pending: dict[Node, Pending] = {}

    def stored_as(node: Node, axes: Axes) -> Node:
        """`node` in the layout of another value, which is `transpose(stored, axes)`."""
        value, extra = pending[node], len(axes) - node.rank
        own = (*range(extra), *(axis + extra for axis in value.axes))
        return transpose(b.with_rank(value.stored, len(axes)), _permute(own, _inverse(axes)))

    def settled(node: Node) -> Node:
        value = pending[node]
        return transpose(value.stored, value.axes) if value.axes else value.stored

    for node in graph.nodes:
        if node.op == "transpose":
            value = pending[node.inputs[0]]
            pending[node] = replace(value, axes=_permute(value.axes, node.attrs["axes"]))
        elif node.op == "reshape":
            pending[node] = _reshape(node, pending[node.inputs[0]])
        elif node.op == "gather" and node.inputs[1].rank == 1:
            value = pending[node.inputs[0]]
            picked = b.gather(value.stored, settled(node.inputs[1]), value.axes[node.attrs["axis"]])
            pending[node] = replace(value, stored=picked.with_attrs(info=node.info) if node.info else picked)
        elif kind(node) is Kind.ELEMENTWISE or node.op in ("concat", "pad", "slice", "reduce"):
            lead = _leader(node, pending)
            inputs = [stored_as(x, lead.axes) if x.size > 1 or x.rank else settled(x) for x in node.inputs]
            pending[node] = replace(lead, stored=_in_layout(node, inputs, lead.axes))
        else:
            result = node.with_inputs(map(settled, node.inputs))
            pending[node] = Pending.plain(result, node.op in ("conv", "pool"))
    return graph.with_outputs(map(settled, graph.outputs))


def _permute(values: Sequence, axes: Sequence[int]) -> tuple:
    return tuple(values[axis] for axis in axes)


def _inverse(axes: Sequence[int]) -> Axes:
    return tuple(map(int, np.argsort(axes)))


def _transpose(x: Node, axes: Axes) -> Node:
    moved = [axis for axis in axes if x.shape[axis] > 1]
    return b.reshape(x, _permute(x.shape, axes)) if moved == sorted(moved) else b.transpose(x, axes)


def _leader(node: Node, pending: dict[Node, Pending]) -> Pending:
    """The input whose layout the result takes: a conv's if there is one, else the one that all agree on."""
    inputs = [x for x in node.inputs if x.rank == node.rank and not x.is_const]
    values = [pending[x] for x in inputs if x.size == node.size] or [pending[x] for x in inputs]
    for value in values:
        if value.anchored:
            return value
    return values[0] if len({value.axes for value in values}) == 1 else Pending.plain(node)


def _in_layout(node: Node, inputs: list[Node], axes: Axes) -> Node:
    inverse, attrs = _inverse(axes), dict(node.attrs)
    for name in attrs.keys() & {"padding", "starts", "steps"}:
        attrs[name] = _permute(attrs[name], inverse)
    if node.op == "concat":
        attrs["axis"] = axes[attrs["axis"]]
    if node.op == "reduce":
        attrs["axes"] = tuple(sorted(_permute(axes, attrs["axes"])))
    return Node(node.op, tuple(inputs), TensorType(_permute(node.shape, inverse), node.dtype), attrs)


def _reshape(node: Node, value: Pending) -> Pending:
    """Reshape the stored tensor instead, moving only what must become adjacent. Unit axes go first."""
    old = node.inputs[0].shape
    if value.axes == tuple(range(len(old))):
        return Pending.plain(b.reshape(value.stored, node.shape), value.anchored)
    groups = sorted(reshape_groups(old, node.shape), key=lambda group: max(_permute(value.axes, group[0])))
    sources = [axis for axis, n in enumerate(old) if n == 1] + [i for before, _ in groups for i in before]
    targets = [axis for axis, n in enumerate(node.shape) if n == 1] + [
        i for _, after in groups for i in after
    ]
    moved = _transpose(value.stored, _permute(value.axes, sources))
    anchored = value.anchored and moved.op != "transpose"
    return Pending(b.reshape(moved, _permute(node.shape, targets)), _inverse(targets), anchored)
