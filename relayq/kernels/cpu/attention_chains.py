"""Chain attention's two products and the softmax between them into one kernel.

A tile is a band of one head's queries, or the whole head. Its scores stay in cache, on one thread.
"""

import math
from dataclasses import dataclass, replace

from relayq.graph.layer import Layer, Operand
from relayq.graph.node import Graph, Node, post_order
from relayq.graph.sizes import ceil_div, exact_quotient, is_open, typical
from relayq.graph.view import View
from relayq.kernels.cpu.chains import Move, Tile, is_kernel, is_pass, joined, layer_of, with_chains
from relayq.kernels.loop import Loop

BAND_BYTES = 256 << 10
# Register tiles of 2, 3 and 6 rows divide each of these.
BANDS = range(24, 97, 6)
FEWEST_TILES = 4
_PRODUCTS = ("cpu.conv_int8", "cpu.conv_float")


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

    def tile_of(self, layer: Layer) -> Tile | None:
        if math.prod(layer.shape[:-1]) != self.heads * self.queries:
            return None
        output, count = self.of(layer.output), len(layer.operands)
        found = [self.of(x.view) for x in (*layer.operands, *layer.arguments[:1])]
        found += [self.of_weights(x.view) for x in layer.arguments[1:]]
        reads = [
            (x.source, each) for x, each in zip(layer.operands + layer.arguments, found, strict=True) if each
        ]
        if output is None or len(reads) < len(found):
            return None
        operands = tuple(Operand(source, view) for source, (view, _) in reads)
        core = layer.core and replace(layer.core, arguments=operands[count:])
        first = replace(
            layer,
            shape=(1, self.rows, layer.shape[-1]),
            output=output[0],
            operands=operands[:count],
            core=core,
        )
        return Tile.of(first, ((source, move) for source, (_, move) in reads), output[1])

    @property
    def loop(self) -> Loop:
        if self.by_head:
            return Loop(self.by_head, (), samples=self.heads // self.by_head)
        bands = ceil_div(self.queries, self.rows)
        return Loop(bands, (), samples=self.heads, band=self.rows, last=self.queries - self.rows)


def chain_attention(graph: Graph) -> Graph:
    def ending_in(node: Node) -> Node | None:
        members = _members(node, graph)
        chains = (joined("cpu.attention_in_bands", members, cut.tile_of, cut.loop) for cut in _cuts(members))
        return next(filter(None, chains), None)

    return with_chains(graph, ending_in)


def _is_product(node: Node) -> bool:
    """Of two activations, with nothing else that differs from head to head."""
    if not is_kernel(node, *_PRODUCTS):
        return False
    layer = layer_of(node)
    if layer.border or len(layer.arguments) != 2 or len(layer.shape) != 3:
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
        return node is not last and not is_pass(node)

    data = last.inputs[layer_of(last).arguments[0].source]
    behind = post_order([data], stop=is_outside)
    firsts = [x for x in behind if _is_product(x) and layer_of(x).shape[:2] == layer_of(last).shape[:2]]
    if len(firsts) != 1:
        return []
    members = firsts
    for node in post_order([last], stop=is_outside):
        if (node is last or not is_outside(node)) and any(x in members for x in node.inputs):
            members.append(node)
    is_private = all(x not in graph.outputs and set(graph.users[x]) <= set(members) for x in members[:-1])
    return members if is_private else []


def _cuts(members: list[Node]) -> list[_Cut]:
    """The best first."""
    if not members:
        return []
    heads, queries, keys = layer_of(members[0]).shape
    cuts = []
    if not is_open(queries):
        fitting = [n for n in BANDS if n == BANDS[0] or 4 * n * typical(keys) <= BAND_BYTES]
        rows = queries if queries <= fitting[-1] else min(reversed(fitting), key=lambda n: -queries % n)
        cuts.append(_Cut(heads, queries, rows))
    counts = {shape[1] for x in members if len(shape := layer_of(x).shape) == 4 and not is_open(shape[1])}
    cuts += [_Cut(heads, queries, queries, n) for n in (*counts, 1) if exact_quotient(heads, n) is not None]
    return [cut for cut in cuts if typical(heads) * typical(queries) >= FEWEST_TILES * typical(cut.rows)]
