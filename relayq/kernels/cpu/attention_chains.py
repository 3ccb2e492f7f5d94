"""Chain attention's two products and the softmax between them into one kernel.

A tile is a band of one head's queries, or the whole head. Its scores stay in cache, on one thread.
"""

import math
from dataclasses import dataclass, replace

from relayq.graph.layer import Layer, Operand
from relayq.graph.node import Graph, Node, TensorType, post_order
from relayq.graph.sizes import ceil_div, exact_quotient, is_open, typical
from relayq.graph.view import View
from relayq.kernels.care import Care
from relayq.kernels.kernel import Kernel
from relayq.kernels.loop import Loop, Slot, Stage

BAND_BYTES = 256 << 10
# Register tiles of 2, 3 and 6 rows divide each of these.
BANDS = range(24, 97, 6)
FEWEST_TILES = 4
_PRODUCTS = ("cpu.conv_int8", "cpu.conv_float")
_BETWEEN = ("cpu.rows", "cpu.elementwise")

Move = tuple[int, int]
"""How far a view moves with each step of a turn, and with each sample."""


@dataclass(frozen=True)
class _Cut:
    """Each of `heads` has `queries` rows. A tile is `rows` of those, or if it is `by_head`, all.

    A loop's samples are then so many heads each, which lets a mask be the same for them all.
    """

    heads: int
    queries: int
    rows: int
    by_head: int = 0

    def of(self, view: View) -> tuple[View, Move] | None:
        """A view of all the rows as that of the first tile."""
        per_sample = self.by_head or 1
        spread = view.reshape((self.heads // per_sample, per_sample, self.queries, view.shape[-1]))
        if spread is None:
            return None
        sample, head, row, channel = spread.strides
        first = View((1, self.rows, view.shape[-1]), (0, row, channel), view.offset)
        return first, (head if self.by_head else row, sample)

    def of_weights(self, view: View) -> tuple[View, Move]:
        first, stride = replace(view, shape=(1, *view.shape[1:])), view.strides[0]
        return first, (stride, self.by_head * stride) if self.by_head else (0, stride)

    def loop(self, stages: list[Stage], scratch: list[TensorType]) -> Loop:
        whole = Loop(
            self.by_head, tuple(stages), scratch=tuple(scratch), samples=self.heads // (self.by_head or 1)
        )
        if self.by_head:
            return whole
        return replace(
            whole, turns=ceil_div(self.queries, self.rows), band=self.rows, last=self.queries - self.rows
        )


def chain_attention(graph: Graph) -> Graph:
    rewritten: dict[Node, Node] = {}

    def rule(old: Node, node: Node) -> Node:
        members = _members(old, graph)
        chains = (_chained(members, cut) for cut in _cuts(members))
        chain = next(filter(None, chains), None)
        rewritten[old] = chain.with_inputs(rewritten[x] for x in chain.inputs) if chain else node
        return rewritten[old]

    return graph.rewrite(rule)


def _layer(node: Node) -> Layer:
    return node.attrs["kernel"].layer


def _is_one_of(node: Node, names: tuple[str, ...]) -> bool:
    return node.op == "kernel" and node.attrs["kernel"].name in names and not _layer(node).border


def _is_product(node: Node) -> bool:
    """Of two activations, with nothing else that differs from head to head."""
    if (
        not _is_one_of(node, _PRODUCTS)
        or len((layer := _layer(node)).arguments) != 2
        or len(layer.shape) != 3
    ):
        return False
    assert layer.core
    is_plain = (
        layer.core.window.taps == layer.core.groups == 1
        and layer.arguments[0].view.shape[:2] == layer.shape[:2]
    )
    return is_plain and not node.inputs[layer.arguments[1].source].is_const


def _members(last: Node, graph: Graph) -> list[Node]:
    """The kernels from the product of the scores to this one, if nothing else reads their results."""
    if not _is_product(last):
        return []

    def is_outside(node: Node) -> bool:
        return node is not last and not (_is_one_of(node, _BETWEEN) and not _layer(node).core)

    data = last.inputs[_layer(last).arguments[0].source]
    behind = post_order([data], stop=is_outside)
    firsts = [x for x in behind if _is_product(x) and _layer(x).shape[:2] == _layer(last).shape[:2]]
    if len(firsts) != 1:
        return []
    members = firsts
    for node in post_order([last], stop=is_outside):
        if (node is last or not is_outside(node)) and any(x in members for x in node.inputs):
            members.append(node)
    is_private = all(x not in graph.outputs and set(graph.users[x]) <= set(members) for x in members[:-1])
    return members if is_private and not any(x.attrs["kernel"].care.precise for x in members) else []


def _cuts(members: list[Node]) -> list[_Cut]:
    """The best first."""
    if not members:
        return []
    heads, queries, keys = _layer(members[0]).shape
    cuts = []
    if not is_open(queries):
        fitting = [n for n in BANDS if n == BANDS[0] or 4 * n * typical(keys) <= BAND_BYTES]
        rows = queries if queries <= fitting[-1] else min(reversed(fitting), key=lambda n: -queries % n)
        cuts.append(_Cut(heads, queries, rows))
    counts = {shape[1] for x in members if len(shape := _layer(x).shape) == 4 and not is_open(shape[1])}
    cuts += [_Cut(heads, queries, queries, n) for n in (*counts, 1) if exact_quotient(heads, n) is not None]
    return [cut for cut in cuts if typical(heads) * typical(queries) >= FEWEST_TILES * typical(cut.rows)]


def _chained(members: list[Node], cut: _Cut) -> Node | None:
    *inner, last = members
    inputs = list(dict.fromkeys(x for node in members for x in node.inputs if x not in inner))
    memories = {x: i for i, x in enumerate([*inputs, last, *inner])}
    stages, scratch = [], []
    own_moves: dict[Node, Move] = {}
    for node in members:
        tile = _tile_of(_layer(node), cut)
        if tile is None:
            return None
        layer, moves, own_moves[node] = tile
        slots = []
        for x, move in zip((*node.inputs, node), (*moves, own_moves[node]), strict=True):
            if x in inner and (move != own_moves[x] or not _layer(x).output.is_dense):
                return None
            slots.append(Slot(memories[x], 0, *((0, 0) if x in inner else move)))
        stages.append(
            Stage(Kernel(node.attrs["kernel"].name, layer, node.attrs["kernel"].machine), tuple(slots))
        )
        scratch.append(TensorType(layer.output.shape, node.dtype))
    whole, care = (
        Layer.without_program([x.tensor for x in inputs], last.tensor),
        Care.for_all(x.attrs["kernel"].care for x in members),
    )
    kernel = Kernel(
        "cpu.attention_in_bands", whole, last.attrs["kernel"].machine, care, cut.loop(stages, scratch[:-1])
    )
    names = {"info": last.info, "earlier": members[0].info}
    return Node(
        "kernel", tuple(inputs), last.type, {"kernel": kernel} | {k: v for k, v in names.items() if v}
    )


def _tile_of(layer: Layer, cut: _Cut) -> tuple[Layer, list[Move], Move] | None:
    """The layer on the first tile, and how its inputs and result move. None if an input moves two ways."""
    if math.prod(layer.shape[:-1]) != cut.heads * cut.queries:
        return None
    output = cut.of(layer.output)
    found = [cut.of(x.view) for x in (*layer.operands, *layer.arguments[:1])]
    found += [cut.of_weights(x.view) for x in layer.arguments[1:]]
    reads = [
        (x.source, each) for x, each in zip((*layer.operands, *layer.arguments), found, strict=True) if each
    ]
    moves = {(source, move) for source, (_, move) in reads}
    if output is None or len(reads) < len(found) or len(moves) != len(layer.inputs):
        return None
    operands, count = tuple(Operand(source, view) for source, (view, _) in reads), len(layer.operands)
    core = layer.core and replace(layer.core, arguments=operands[count:])
    shape = (1, cut.rows, layer.shape[-1])
    tile = replace(layer, shape=shape, output=output[0], operands=operands[:count], core=core)
    return tile, [move for _, move in sorted(moves, key=lambda each: each[0])], output[1]
