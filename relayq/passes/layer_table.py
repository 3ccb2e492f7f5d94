"""Number a network's weighted layers, and find those that the user's indices and names refer to."""

import difflib
from collections.abc import Iterable, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase

from relayq.errors import RelayqError
from relayq.graph.node import Graph, LayerInfo, Node
from relayq.graph.sizes import typical

HINT = "`relayq layers model.onnx` lists them."
MAX_LAYERS = 2048


def _is_conv(info: LayerInfo) -> bool:
    return info.op.startswith("conv")


def number_layers(graph: Graph) -> Graph:
    """2-D convs first, in post-order as stock TVM counts them; then other convs; then all other layers.
    Nested convs follow the rest, so that the indices of those do not depend on them.

    A layer that depends on no input folds to a constant, and has no number.
    """
    variable: set[Node] = set(graph.inputs)
    for node in graph.nodes:
        if any(source in variable for source in node.inputs):
            variable.add(node)
    found = [(node, node.info) for node in graph.nodes if node.info and node in variable]
    if len(found) > MAX_LAYERS:
        raise RelayqError(
            f"This model has {len(found)} layers; the limit is {MAX_LAYERS}. Split it in parts."
        )
    if all(info.order is not None for _, info in found):
        return graph
    found.sort(key=lambda layer: (not _is_conv(layer[1]), layer[1].nested, layer[1].op != "conv2d"))
    numbered = {
        node: replace(info, order=i, index=i if _is_conv(info) else None, name=info.name or f"{info.op}_{i}")
        for i, (node, info) in enumerate(found)
    }
    return graph.rewrite(lambda old, node: node.with_attrs(info=numbered[old]) if old in numbered else node)


def layer_table(graph: Graph) -> list[LayerInfo]:
    """Open sizes count at their typical values."""
    rows = {node.info.order: typical(node.info) for node in number_layers(graph).nodes if node.info}
    return [rows[order] for order in sorted(order for order in rows if order is not None)]


def by_index(table: Sequence[LayerInfo], indices: Iterable[int], option: str) -> list[LayerInfo]:
    convs = [info for info in table if info.index is not None]
    for index in indices:
        if not -len(convs) <= index < len(convs):
            count = f"{len(convs)} convolution{'s' * (len(convs) != 1)} (0 to {len(convs) - 1})"
            raise RelayqError(
                f"{option} has {index}, but this model has {count if convs else 'no convolutions'}. {HINT}"
            )
    from_the_end = sorted(convs, key=lambda info: not info.nested)
    return [(convs if index >= 0 else from_the_end)[index] for index in indices]


def by_name(table: Sequence[LayerInfo], patterns: Iterable[str], option: str) -> list[LayerInfo]:
    """A pattern is a layer's exact name, or else a glob."""
    found = []
    for pattern in patterns:
        matches = [info for info in table if info.name == pattern]
        matches = matches or [info for info in table if fnmatchcase(info.name, pattern)]
        if not matches:
            nearest = difflib.get_close_matches(pattern, [info.name for info in table], 1)
            guess = f" The nearest is {nearest[0]!r}." if nearest else ""
            raise RelayqError(
                f"{option} has {pattern!r}, which matches none of the {len(table)} layers.{guess} {HINT}"
            )
        found += matches
    return found
