"""A decoder that optimum has merged from two: one for the first call, and one that takes a past.

It becomes one graph for every call. The arm with a past does the work, and the other lends only its keys and
values of the encoder's result. Those join a cache as tokens do, and calls after the first add none.
"""

from collections.abc import Callable
from dataclasses import replace

from relayq.errors import RelayqError
from relayq.graph import build as b
from relayq.graph import sizes
from relayq.graph.conditions import CONDITIONS, Condition
from relayq.graph.node import Graph, Node, post_order
from relayq.graph.sizes import Symbol
from relayq.graph.state import PAST, PRESENT, output_names

SWITCH = "use_cache_branch"


def joined_arms(read: Callable[[bool], Graph]) -> Graph:
    """`read` gives the model with its switch set."""
    later = read(True)
    names = output_names(later)
    held = {
        node: names.index(name)
        for node in later.inputs
        if (name := PRESENT + node.name.removeprefix(PAST)) in names
        and later.outputs[names.index(name)].is_const
    }
    if not held:
        return later
    length = sizes.atom_of(next(iter(held)).shape[2])
    if not isinstance(length, Symbol):
        raise RelayqError(
            "A merged decoder needs its encoder's length open. Give bounds for it, or no shape."
        )
    kept, fresh = (sizes.of_atom(replace(length, name=f"{word} {length}", low=0)) for word in ("past", "new"))
    first, joined = read(False).at({length: fresh}), later.at({length: kept + fresh})
    projections = [first.outputs[number] for number in held.values()]
    sources = {node.name: node for node in post_order(projections) if node.op == "input"}

    inputs, outputs = [], list(joined.outputs)
    replaced: dict[Node, Node] = {}
    for old, node in zip(later.inputs, joined.inputs, strict=True):
        if old in held:
            inputs.append(b.placeholder(node.name, sizes.at(old.shape, {length: kept}), node.dtype))
            replaced[node] = outputs[held[old]] = b.concat([inputs[-1], first.outputs[held[old]]], 2)
        else:
            inputs.append(sources.get(node.name, node))
            if node.name in sources and joined.uses[node]:
                raise RelayqError(
                    f"This merged decoder reads {node.name!r} at every step. Compile its two files."
                )
    conditions = (
        *joined.attrs.get(CONDITIONS, ()),
        Condition(kept + fresh, 1, False, "attention to the encoder"),
    )
    graph = Graph(tuple(inputs), tuple(outputs), {**joined.attrs, CONDITIONS: conditions})
    return graph.rewrite(lambda old, node: replaced.get(old, node))
