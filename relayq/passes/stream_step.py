"""From a model with state to the step of a stream, which keeps its caches in place.

The step's inputs are the model's, less those caches. For each sequence that has any, they gain its pages and
an empty tensor whose length is that of the past. A decoder also gains one whose length is the number of
positions to give logits for.
"""

from __future__ import annotations

import bisect
from dataclasses import replace
from functools import cached_property

import numpy as np

from relayq.graph import build as b
from relayq.graph import sizes
from relayq.graph.conditions import CONDITIONS, Condition, misfit
from relayq.graph.node import Graph, Node, post_order
from relayq.graph.ops import OPS, evaluate
from relayq.graph.sizes import LARGEST, Symbol
from relayq.graph.state import STATE, TEXT, Sequence, logits_of, output_names, sequences, state_pairs
from relayq.passes.cached_attention import HIDDEN, fuse_cached_attention
from relayq.passes.unread import drop_unread
from relayq.runtime.executor import Port
from relayq.runtime.pages import PAGE, CacheShape, pages_for
from relayq.runtime.stream_plan import CachePlan, CarriedPlan, SequencePlan, StreamPlan

# So many tokens of a prompt run at once: enough to share each weight, and few enough to stay in cache.
CHUNK = 192
_POSITIONS_WANTED = "relayq.logits"


def stream_step(graph: Graph, in_place: bool = True) -> tuple[Graph, StreamPlan | None]:
    """Unless it may work `in_place`, the graph stays as it is, and a stream hands its state back to it."""
    if STATE not in graph.attrs:
        return graph, None
    model = fuse_cached_attention(graph) if in_place else graph
    step, names, found = _Step(model), output_names(model), sequences(model)
    plans = [step.add_sequence(each, number, in_place) for number, each in enumerate(found)]
    logits = logits_of(model) if in_place else None
    if logits and sizes.is_open(logits.shape[1]):
        step.shorten(logits)
    carried = [
        CarriedPlan(x.name, names[number])
        for x, (_, number) in zip(state_pairs(model), model.attrs[STATE], strict=True)
        if x not in step.dropped
    ]
    plan = StreamPlan(
        inputs=tuple(_port(x.name, x) for x in model.inputs),
        outputs=tuple(map(_port, names, model.outputs)),
        sizes={x.name: tuple(map(str, x.shape)) for x in model.inputs},
        carried=tuple(carried),
        sequences=tuple(plans),
        positions_wanted=_POSITIONS_WANTED if step.shortened else "",
    )
    return step.graph(), plan


def _port(name: str, node: Node) -> Port:
    return Port(name, tuple(None if sizes.is_open(n) else n for n in node.shape), node.dtype)


def _sizer(name: str, length: int) -> Node:
    return b.placeholder(name, (length, 0), "int32")


class _Step:
    def __init__(self, model: Graph) -> None:
        self.model, self.pairs, self.names = model, state_pairs(model), output_names(model)
        self.added: list[Node] = []
        self.dropped: set[Node] = set()
        self.conditions: list[Condition] = []
        self.caches: dict[Node, tuple[Node, Node]] = {}
        """The pages and the place of each attention that works in place."""
        self.shortened: dict[Node, Node] = {}

    def add_sequence(self, sequence: Sequence, number: int, in_place: bool) -> SequencePlan:
        readers = [
            node for node in self.model.nodes if node.op == "attention" and node.inputs[4] in sequence.states
        ]
        owners = [node for node in readers if in_place and self._owns_its_past(node)]
        caches, width = [], 0
        for node in owners:
            keys, values = node.inputs[4:]
            shape = CacheShape(keys.shape[1], keys.shape[3], values.shape[3])
            all_keys, all_values = (self.names[dict(self.model.attrs[STATE])[x.name]] for x in (keys, values))
            caches.append(CachePlan(keys.name, values.name, all_keys, all_values, width, *shape))
            width += shape.width
        plan = SequencePlan(
            source=sequence.source.name,
            axis=sequence.axis,
            is_given_once=sizes.bounds(sequence.added)[0] == 0,
            mask=sequence.mask.name if sequence.mask else "",
            positions=tuple(x.name for x in sequence.positions),
            growing={x.name: axis for x, axis in sequence.states.items()},
            capacity=min(_capacity(self.model, sequence), LARGEST // max(width, PAGE) * PAGE),
            chunk=_chunk(self.model, sequence, readers),
        )
        return self._with_pages(plan, sequence, owners, caches, f"relayq.state{number}") if owners else plan

    def _owns_its_past(self, attention: Node) -> bool:
        """Whether nothing else that a stream returns depends on that past."""
        return all(self._for_results.users[past] == [attention] for past in attention.inputs[4:])

    @cached_property
    def _for_results(self) -> Graph:
        """The model without the outputs that extend attention's caches."""
        pasts = {x for node in self.model.nodes if node.op == "attention" for x in node.inputs[4:]}
        numbers = {
            number for x, (_, number) in zip(self.pairs, self.model.attrs[STATE], strict=True) if x in pasts
        }
        return self.model.with_outputs(
            x for number, x in enumerate(self.model.outputs) if number not in numbers
        )

    def _with_pages(
        self, plan: SequencePlan, sequence: Sequence, owners: list[Node], caches: list[CachePlan], name: str
    ) -> SequencePlan:
        pages = sizes.of_atom(Symbol(f"{name}.pages", pages_for(sizes.typical(sequence.total))))
        width, dtype = sum(cache.shape.width for cache in caches), owners[0].attrs["attention"].stored
        state = b.placeholder(name, (pages, owners[0].shape[0], width), dtype)
        self.added += [state, _sizer(f"{name}.length", sizes.of_atom(sequence.past))]
        self.conditions.append(Condition(pages * PAGE, sequence.total, False, "the state"))
        for node, cache in zip(owners, caches, strict=True):
            self.caches[node] = state, b.const([cache.start], "int32")
            self.dropped.update(x for past in node.inputs[4:] for x in (past, self.pairs[past]))
        return replace(plan, pages=name, length=f"{name}.length", dtype=dtype, caches=tuple(caches))

    def shorten(self, logits: Node) -> None:
        count = sizes.of_atom(Symbol(_POSITIONS_WANTED, 1))  # Relay's VM skips a call with an empty result.
        self.added.append(_sizer(_POSITIONS_WANTED, count))
        self.conditions.append(Condition(logits.shape[1], count, False, "the logits"))
        self.shortened[logits] = b.window_of(logits, 1, logits.shape[1] - count, count)

    def graph(self) -> Graph:
        def rule(old: Node, node: Node) -> Node:
            if old not in self.caches:
                return node
            attention = replace(node.attrs["attention"], in_place=True)
            return node.with_inputs([*node.inputs[:4], *self.caches[old]]).with_attrs(attention=attention)

        model = self.model
        kept = {name: x for name, x in zip(self.names, model.outputs, strict=True) if x not in self.dropped}
        attrs = {name: value for name, value in model.attrs.items() if name not in (STATE, TEXT)}
        if self.conditions:
            attrs[CONDITIONS] = (*attrs.get(CONDITIONS, ()), *self.conditions)
        inputs = (*(x for x in model.inputs if x not in self.dropped), *self.added)
        outputs = tuple(self.shortened.get(x, x) for x in kept.values())
        return drop_unread(Graph(inputs, outputs, {**attrs, "output_names": tuple(kept)}).rewrite(rule))


def _of_places_alone(root: Node, sequence: Sequence, past: int, added: int) -> np.ndarray | None:
    """Its value in a call of one sample with no padding, if no data has a part in it."""
    nodes, supplied = post_order([root]), [x for x in (sequence.mask, *sequence.positions) if x]
    if any(OPS[node.op].reference is None for node in nodes if node not in supplied):
        return None
    graph = Graph(tuple(supplied), (root,))
    values = {x: max(x.low, 1) for x in sizes.symbols_in([node.type for node in (*nodes, *supplied)])}
    values |= {sequence.past: past} | dict.fromkeys(sizes.symbols_in(sequence.added), added)
    graph = graph.at(values)
    arrays = [
        np.broadcast_to(1 if x is sequence.mask else np.arange(past, past + added), fixed.shape).astype(
            x.dtype
        )
        for x, fixed in zip(supplied, graph.inputs, strict=True)
    ]
    return evaluate(graph, *arrays)[0]


def _chunk(model: Graph, sequence: Sequence, readers: list[Node]) -> int:
    """The most items of one step, or 0 if a call cannot be cut: a token might see the ones after it."""
    low, high = sizes.bounds(sequence.added)
    if not sequence.is_of_tokens or low != 1 or 2 * len(readers) != len(sequence.states):
        return 1 if high == 1 else 0
    if high == 1:
        return 1
    if set(model.outputs) - set(state_pairs(model).values()) != {logits_of(model)}:
        return 0
    past, added = 2, min(high, 5)
    for bias in dict.fromkeys(node.inputs[3] for node in readers):
        values = _of_places_alone(bias, sequence, past, added)
        is_later = np.arange(past + added) > np.arange(past, past + added)[:, None]
        if values is None or not np.all((values <= HIDDEN) | ~is_later):
            return 0
    return min(CHUNK, high)


def _capacity(model: Graph, sequence: Sequence) -> int:
    """The most items that the sizes' bounds, the tables of positions and the model's settings allow."""
    if sizes.bounds(sequence.added)[0] == 0:
        return LARGEST
    limit = min(
        model.attrs.get(TEXT, {}).get("context") or LARGEST,
        sequence.past.high + sizes.bounds(sequence.added)[0],
    )
    for node in model.nodes:
        if rows := _rows_by_position(node, sequence):
            limit = min(limit, rows)

    def is_refused(past: int) -> bool:
        values = {sequence.past: past} | {x: x.low for x in sizes.symbols_in(sequence.added)}
        return bool(misfit(model.attrs.get(CONDITIONS, ()), values))

    return bisect.bisect(range(limit), False, key=is_refused)


def _rows_by_position(node: Node, sequence: Sequence) -> int:
    """If the node looks each token's position up in a table, the number of positions that has."""
    layer = node.attrs.get("layer")
    if layer and layer.indices:
        indices, rows = node.inputs[layer.indices.source], layer.indexed_extent
    elif node.op == "gather":
        indices, rows = node.inputs[1], node.inputs[0].shape[node.attrs["axis"]]
    elif node.op == "packed_gather":
        indices, rows = node.inputs[0], node.attrs["packing"].filters
    else:
        return 0
    if sizes.is_open(rows) or sizes.bounds(sequence.added)[0] != 1 or sequence.added not in indices.shape:
        return 0
    first, second = (_of_places_alone(indices, sequence, past, 1) for past in (0, 1))
    if first is None or second is None or first.size != second.size or np.any(second != first + 1):
        return 0
    return rows - int(first.max())
