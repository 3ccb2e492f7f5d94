"""A model's state: the inputs that take what an output gave in the call before."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

from relayq.errors import RelayqError
from relayq.graph import sizes
from relayq.graph.conditions import CONDITIONS, Condition
from relayq.graph.node import Graph, Node
from relayq.graph.sizes import Symbol

STATE = "state"
"""The attribute of a graph that pairs each such input's name with its output's number."""
TEXT = "text"
"""The attribute of a graph that has the fields of its `runtime.text.TextSettings`."""

PAST, PRESENT, LOGITS, MASK = "past_key_values", "present", "logits", "attention_mask"
TOKENS = "input_ids"
POSITIONS = ("position_ids", "cache_position")


def output_names(graph: Graph) -> list[str]:
    return list(graph.attrs.get("output_names") or map("output{}".format, range(len(graph.outputs))))


def with_state(graph: Graph, wanted: Mapping[str, str | int] | None = None) -> Graph:
    """`wanted` has an output's name or number for some inputs. A past of open length pairs up unasked."""
    inputs, outputs = {node.name: node for node in graph.inputs}, output_names(graph)
    pairs = dict(graph.attrs.get(STATE, ()))
    for name, node in inputs.items():
        present = PRESENT + name.removeprefix(PAST)
        if (
            name.startswith(PAST)
            and present in outputs
            and _growth(node, graph.outputs[outputs.index(present)])
        ):
            pairs[name] = outputs.index(present)
    for name, output in (wanted or {}).items():
        if name not in inputs:
            raise RelayqError(
                f"The state {name!r} is no input. The inputs are {', '.join(map(repr, inputs))}."
            )
        if output not in (*outputs, *range(len(outputs))):
            raise RelayqError(
                f"The state {output!r} is no output. The outputs are {', '.join(map(repr, outputs))}."
            )
        pairs[name] = outputs.index(output) if isinstance(output, str) else output
        before, after = inputs[name], graph.outputs[pairs[name]]
        if before.type != after.type and not _growth(before, after):
            raise RelayqError(
                f"Output {output!r} is {after.dtype}{list(after.shape)}, so it cannot be the next {name!r}, "
                f"which is {before.dtype}{list(before.shape)}. A state keeps its shape, or grows from empty "
                "along one open axis."
            )
    return (
        _with_whole_mask(replace(graph, attrs={**graph.attrs, STATE: tuple(pairs.items())}))
        if pairs
        else graph
    )


def _with_whole_mask(graph: Graph) -> Graph:
    """A mask covers the past and the new tokens. A model that only picks from it leaves its length free."""
    own = next(iter(sequences(graph)), None)
    mask = next((node for node in graph.inputs if node.name == MASK and node.type and node.rank == 2), None)
    length = sizes.atom_of(mask.shape[1]) if own and mask and not own.mask else None
    if not own or not isinstance(length, Symbol):
        return graph
    if length in sizes.symbols_in([node.type for node in graph.inputs if node is not mask]):
        return graph
    bound = [Condition(length.high, own.total, False, f"input {MASK!r}")] * (length.high < sizes.LARGEST)
    graph = graph.at({length: own.total})
    return replace(graph, attrs={**graph.attrs, CONDITIONS: (*graph.attrs.get(CONDITIONS, ()), *bound)})


def state_pairs(graph: Graph) -> dict[Node, Node]:
    """Each input that is state, and its output."""
    inputs = {node.name: node for node in graph.inputs}
    return {inputs[name]: graph.outputs[number] for name, number in graph.attrs.get(STATE, ())}


def _growth(before: Node, after: Node) -> tuple[int, Symbol, int] | None:
    """The one axis along which a state grows, its length there, and what a call adds to that."""
    if not (before.type and after.type) or (before.rank, before.dtype) != (after.rank, after.dtype):
        return None
    axes = [axis for axis in range(before.rank) if before.shape[axis] != after.shape[axis]]
    past = sizes.atom_of(before.shape[axes[0]]) if len(axes) == 1 else None
    if not isinstance(past, Symbol) or past.low:
        return None
    added = after.shape[axes[0]] - before.shape[axes[0]]
    return None if past in sizes.symbols_in(added) else (axes[0], past, added)


@dataclass(frozen=True)
class Sequence:
    """The states that grow together, each with its axis. A call adds the items of `source` along `axis`.

    A stream supplies the `mask` and the `positions`.
    """

    past: Symbol
    states: Mapping[Node, int]
    source: Node
    axis: int
    mask: Node | None
    positions: tuple[Node, ...]

    @property
    def added(self) -> int:
        return self.source.shape[self.axis]

    @property
    def total(self) -> int:
        return sizes.of_atom(self.past) + self.added

    @property
    def is_of_tokens(self) -> bool:
        return "int" in self.source.dtype and (self.source.rank, self.axis) == (2, 1)


def sequences(graph: Graph) -> list[Sequence]:
    """The model's own comes first, and then any that is given once, as an encoder's result is."""
    pairs = state_pairs(graph)
    groups: dict[tuple[Symbol, int], dict[Node, int]] = {}
    for before, after in pairs.items():
        if growth := _growth(before, after):
            groups.setdefault(growth[1:], {})[before] = growth[0]
    others = [node for node in graph.inputs if node not in pairs]
    found = [_sequence(past, added, states, others) for (past, added), states in groups.items()]
    return sorted(found, key=lambda each: sizes.bounds(each.added)[0] == 0)


def _sequence(past: Symbol, added: int, states: Mapping[Node, int], others: list[Node]) -> Sequence:
    total = sizes.of_atom(past) + added
    masks = [x for x in others if "mask" in x.name and x.rank == 2 and x.shape[1] == total]
    positions = tuple(x for x in others if x.name in POSITIONS and x.shape[-1:] == (added,) and x.rank <= 2)
    # A fixed extent of 1 is more likely the tokens' on a later axis than on the first.
    places = [
        (x, axis)
        for x in others
        if x not in (*masks, *positions)
        for axis in (*range(1, x.rank), 0)[: x.rank]
        if x.shape[axis] == added
    ]
    if not places:
        name = next(iter(states)).name
        raise RelayqError(f"The state {name!r} grows by {added} a call, which is the length of no input.")
    return Sequence(past, states, *places[0], masks[0] if masks else None, positions)


def supplied_inputs(graph: Graph) -> set[Node]:
    """Those that a stream does not ask its caller for."""
    own = (x for each in sequences(graph) for x in (each.mask, *each.positions) if x)
    return {*state_pairs(graph), *own}


def logits_of(graph: Graph) -> Node | None:
    """The scores of the next token at each position, if the graph is a decoder of tokens."""
    found, names = sequences(graph), output_names(graph)
    if not (found and found[0].is_of_tokens and LOGITS in names):
        return None
    logits = graph.outputs[names.index(LOGITS)]
    return logits if logits.shape[:-1] == found[0].source.shape and "float" in logits.dtype else None
