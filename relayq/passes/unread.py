"""Compute only the part of a tensor that is read, from as far upstream as its places stay apart.

A transformer that classifies reads one token of its last block, and one that generates reads the last few.
"""

from dataclasses import replace
from typing import NamedTuple

from relayq.graph import build as b
from relayq.graph.node import Graph, Node, TensorType
from relayq.graph.ops import Kind, kind
from relayq.graph.sizes import symbols_in
from relayq.graph.view import reshape_groups


class Part(NamedTuple):
    """`length` places from `start` on, along an axis."""

    axis: int
    start: int
    length: int


def drop_unread(graph: Graph) -> Graph:
    """Each tensor of which all its readers want the same part becomes that part, if that spares a layer."""
    parts: dict[Node, Part] = {}
    known_from_the_start = symbols_in([node.type for node in graph.inputs])
    for node in reversed(graph.nodes):
        wanted = {
            _wanted(user, parts.get(user), i) for user in graph.users[node] for i in _places(node, user)
        }
        part = wanted.pop() if len(wanted) == 1 and node not in graph.outputs else None
        if part and _splits(node, part) and symbols_in(tuple(part)) <= known_from_the_start:
            parts[node] = part
    if not any(node.op in ("conv", "packed_matmul") for node in parts):
        return graph

    def rule(old: Node, node: Node) -> Node:
        if old not in parts:
            return node.inputs[0] if old.op == "slice" and old.inputs[0] in parts else node
        inputs = []
        for i, (source, new) in enumerate(zip(old.inputs, node.inputs, strict=True)):
            wanted = _wanted(old, parts[old], i)
            inputs.append(b.window_of(new, *wanted) if wanted and source not in parts else new)
        shape = list(old.shape)
        shape[parts[old].axis] = parts[old].length
        return replace(old, inputs=tuple(inputs), type=TensorType(tuple(shape), old.dtype))

    return graph.rewrite(rule)


def _places(source: Node, user: Node) -> list[int]:
    return [i for i, each in enumerate(user.inputs) if each is source]


def _splits(node: Node, part: Part) -> bool:
    """Whether the node can compute a part of its result from parts of its inputs."""
    return kind(node) is Kind.ELEMENTWISE or (bool(node.inputs) and _source_axis(node, part.axis) is not None)


def _wanted(user: Node, part: Part | None, position: int) -> Part | None:
    """What a node reads of one of its inputs, to compute a part of its result or all. None stands for all."""
    source = user.inputs[position]
    if user.op == "slice":
        return _sliced(user)
    if part is None:
        return None
    axis: int | None = None
    if kind(user) is Kind.ELEMENTWISE:
        axis = part.axis - (user.rank - source.rank)
        axis = axis if axis >= 0 and source.shape[axis] != 1 else None
    elif position == 0:
        axis = _source_axis(user, part.axis)
    return None if axis is None else part._replace(axis=axis)


def _sliced(node: Node) -> Part | None:
    extents = zip(node.inputs[0].shape, node.shape, node.attrs["starts"], strict=True)
    cuts = [
        Part(axis, start, new) for axis, (old, new, start) in enumerate(extents) if (old, 0) != (new, start)
    ]
    return cuts[0] if len(cuts) == 1 and set(node.attrs["steps"]) == {1} else None


def _source_axis(node: Node, axis: int) -> int | None:
    """The axis of the node's data whose places are those of an axis of its result, if they stay apart."""
    source = node.inputs[0]
    if node.op == "transpose":
        return node.attrs["axes"][axis]
    if node.op == "reshape":
        kept = (old for old, new in reshape_groups(source.shape, node.shape) if new == [axis])
        return next((old[0] for old in kept if len(old) == 1), None)
    if node.op == "reduce":
        return None if axis in node.attrs["axes"] else axis
    is_by_pixel = node.op == "packed_matmul" or (
        node.op == "conv" and node.attrs["window"].taps == 1 and not node.attrs["window"].padded
    )
    keeps_pixels = is_by_pixel and source.shape[:-1] == node.shape[:-1]
    return axis if keeps_pixels and 0 < axis < node.rank - 1 else None
