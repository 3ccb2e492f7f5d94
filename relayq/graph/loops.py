"""Loops whose number of turns is known only at run time. The body lies in the graph once.

A state is two tensors, which both start as copies of its first value. The body reads the `carry`, and each
turn leaves the next value in the `store`. A result that is stacked has a `store` with a row for each turn.
The `repeat` node lists all these, and its kernel writes to them. A `final` reads a store once that has run.

The first state is one float, and the loop goes on while it is positive.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from relayq.graph import build as b
from relayq.graph import routines
from relayq.graph.node import Node, post_order
from relayq.graph.rules import Declined

Body = Callable[[Sequence[Node]], tuple[Sequence[Node], Sequence[Node]]]
"""From the states to their next values, and a row for each stack."""


class Parts(NamedTuple):
    """The operands of a `repeat`. Those of the states come before those of the stacks."""

    carries: Sequence[Node]
    stores: Sequence[Node]
    values: Sequence[Node]

    @staticmethod
    def of(repeat: Node) -> "Parts":
        states, inputs = repeat.attrs["seed"], repeat.inputs
        stores = (len(inputs) - states) // 2
        return Parts(inputs[:states], inputs[states : states + stores], inputs[states + stores :])


def varying(carries: Iterable[Node], results: Iterable[Node]) -> list[Node]:
    """The nodes on the way from the carries to the results, in order and without the carries."""
    found = set(starts := set(carries))
    nodes = post_order(results, stop=starts.__contains__)
    for node in nodes:
        if found.intersection(node.inputs):
            found.add(node)
    return [node for node in nodes if node in found and node not in starts]


def loop(firsts: Sequence[Node], body: Body, most_rows: Callable[[], int], anchor: Node) -> list[Node]:
    """The last value of each state, and then each stack. `anchor` is any tensor that is not constant."""
    stand_ins = [b.placeholder("", x.shape, x.dtype) for x in firsts]
    following, rows = body(stand_ins)
    values = [*following, *rows]
    inside = varying(stand_ins, values)
    needs_host = any(
        node.op in ("opaque", "item", "counted") or routines.is_routine(node, "repeat") for node in inside
    )
    draws = any(routines.is_routine(node, "ticket") for node in post_order(values))
    if needs_host or draws or [x.type for x in following] != [x.type for x in firsts]:
        raise Declined

    # The carries wait for all that the body reads, so that no op of the host's comes between its nodes.
    read = (x for node in inside for x in node.inputs)
    own = {*inside, *stand_ins}
    anchors = list(
        dict.fromkeys(x for x in (anchor, *firsts, *read, *values) if x not in own and not x.is_const)
    )
    empty_stacks = [b.broadcast(b.const(0, x.dtype), (most_rows(), *x.shape)) for x in rows]
    stores = [routines.held("store", x, anchors) for x in (*firsts, *empty_stacks)]
    copies = {x: routines.held("carry", first, stores) for x, first in zip(stand_ins, firsts, strict=True)}
    carries = list(copies.values())
    for node in inside:
        copies[node] = node.with_inputs(copies.get(x, x) for x in node.inputs)
    done = routines.repeat([*carries, *stores, *(copies.get(x, x) for x in values)], len(carries))
    return [routines.held("final", store, [done]) for store in stores]
