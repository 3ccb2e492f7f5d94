"""Chain a 1x1 conv and what it alone reads into one kernel, which goes by bands of rows.

That is a depthwise conv, and without a dataset also the kernels that measure and round each pixel. On a large
map the tensors between them would leave the cache before they are read. A band of them does not, and a thread
reads only what it has just written.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from relayq.graph.layer import Layer, Operand
from relayq.graph.node import Graph, Node, TensorType, Window, post_order
from relayq.graph.sizes import is_open, typical
from relayq.graph.view import View
from relayq.kernels.arena import size_in_bytes
from relayq.kernels.builder import Builder, Memory
from relayq.kernels.care import Care
from relayq.kernels.cpu.driver import TaskTiles
from relayq.kernels.cpu.finisher import Finisher
from relayq.kernels.kernel import Kernel
from relayq.kernels.loop import Loop, Slot, Stage
from relayq.kernels.tir import Expr

# A smaller tensor stays in the second-level cache as it is. Several short passes are worth joining sooner.
LARGE_BYTES, LARGE_FOR_PASSES = 512 << 10, 64 << 10
BAND_BYTES = 32 << 10
FEWEST_BANDS = 8
# Each band reads all of the conv's weights.
MOST_WEIGHT_BYTES = 256 << 10

_DEPTHWISE, _PASSES = "cpu.depthwise_int8", ("cpu.rows", "cpu.elementwise")
_CONVS = ("cpu.conv_int8", "cpu.conv_sparse")

Move = tuple[int, int]
"""How far a view moves with each turn of a loop, and with each sample."""


class Tile(NamedTuple):
    """A layer on its first tile, and how each of its inputs and its result move."""

    layer: Layer
    inputs: list[Move]
    result: Move

    @staticmethod
    def of(layer: Layer, reads: Iterable[tuple[int, Move]], result: Move) -> "Tile | None":
        """From the source and the move of each operand. None if two of one input move apart."""
        moves = set(reads)
        by_source = dict(moves)
        inputs = [by_source.get(source, (0, 0)) for source in range(len(layer.inputs))]
        return Tile(layer, inputs, result) if len(moves) == len(by_source) else None


def chain_kernels(graph: Graph) -> Graph:
    return with_chains(graph, lambda node: _chained(_members(node, graph)))


def with_chains(graph: Graph, ending_in: Callable[[Node], Node | None]) -> Graph:
    """`ending_in` may give a kernel on the graph's own nodes, to take the place of a chain's last."""
    rewritten: dict[Node, Node] = {}

    def rule(old: Node, node: Node) -> Node:
        chain = ending_in(old)
        rewritten[old] = chain.with_inputs(rewritten[x] for x in chain.inputs) if chain else node
        return rewritten[old]

    return graph.rewrite(rule)


def layer_of(node: Node) -> Layer:
    return node.attrs["kernel"].layer


def is_kernel(node: Node, *names: str) -> bool:
    return node.op == "kernel" and node.attrs["kernel"].name in names


def is_pass(node: Node) -> bool:
    """Whether each row of its result comes from the same row of its operands."""
    return is_kernel(node, *_PASSES) and not layer_of(node).core and not layer_of(node).border


def joined(
    name: str, members: Sequence[Node], tile_of: Callable[[Layer], Tile | None], loop: Loop
) -> Node | None:
    """One kernel in which `loop` takes the members through their tiles, or None if one cannot be cut so."""
    *inner, last = members
    inputs = list(dict.fromkeys(x for node in members for x in node.inputs if x not in inner))
    memories = {x: i for i, x in enumerate([*inputs, last, *inner])}
    kernels: list[Kernel] = [node.attrs["kernel"] for node in members]
    tiles = {node: tile for node in members if (tile := tile_of(layer_of(node)))}
    narrowing = {kernel.care.precise for kernel in kernels if kernel.layer.program[-1].op == "narrow"}
    if len(tiles) < len(members) or len(narrowing) > 1 or not all(layer_of(x).output.is_dense for x in inner):
        return None
    stages = []
    for (node, tile), kernel in zip(tiles.items(), kernels, strict=True):
        moves = list(zip((*node.inputs, node), (*tile.inputs, tile.result), strict=True))
        if any(x in inner and move != tiles[x].result for x, move in moves):
            return None
        slots = (Slot(memories[x], 0, *((0, 0) if x in inner else move)) for x, move in moves)
        stages.append(Stage(Kernel(kernel.name, tile.layer, kernel.machine), tuple(slots)))
    scratch = tuple(TensorType(tiles[x].layer.output.shape, x.dtype) for x in inner)
    whole = Layer.without_program([x.tensor for x in inputs], last.tensor)
    if border := layer_of(last).border:
        fill = Operand(inputs.index(last.inputs[border.fill.source]), border.fill.view)
        whole = replace(whole, border=replace(border, fill=fill))
    care, loop = Care.for_all(x.care for x in kernels), replace(loop, stages=tuple(stages), scratch=scratch)
    names = {"info": last.info, "earlier": next(filter(None, (x.info for x in inner)), None)}
    attrs = {"kernel": Kernel(name, whole, kernels[-1].machine, care, loop)}
    return Node("kernel", tuple(inputs), last.type, attrs | {k: v for k, v in names.items() if v})


def turns_as_tiles(
    k: Builder, tile: Callable[[Expr], None], chain: Kernel, inputs: Sequence[Memory], output: Memory
) -> TaskTiles:
    assert chain.loop
    finisher = Finisher(chain.layer, chain.machine.isa(k), inputs, output)
    return TaskTiles(tile, chain.loop.samples * chain.loop.turns, chain.macs, finisher)


def _members(last: Node, graph: Graph) -> list[Node]:
    """A 1x1 conv on an image of fixed height, after the kernels that nothing else needs."""
    if not is_kernel(last, *_CONVS):
        return []
    layer = layer_of(last)
    assert layer.core
    has_sets = is_kernel(last, "cpu.conv_int8") and layer.arguments[1].view.shape[0] > 1
    if layer.core.window != Window.of((1, 1)) or has_sets or is_open(layer.shape[1:2]):
        return []

    def has_its_pixels(node: Node) -> bool:
        is_depthwise = is_kernel(node, _DEPTHWISE) and not layer_of(node).border
        return (is_pass(node) or is_depthwise) and layer_of(node).shape[:-1] == layer.shape[:-1]

    members = [last]
    behind = post_order([last], stop=lambda x: x is not last and not (is_pass(x) and has_its_pixels(x)))
    for node in reversed(behind[:-1]):
        is_private = all(x in members and not is_kernel(x, _DEPTHWISE) for x in graph.users[node])
        if has_its_pixels(node) and is_private and node not in graph.outputs:
            members.insert(0, node)
    return members


def _chained(members: list[Node]) -> Node | None:
    rows = _band_rows(members) if len(members) > 1 else 0
    if not rows:
        return None
    samples, height, *_ = layer_of(members[-1]).shape
    name = (
        "cpu.depthwise_then_conv"
        if any(is_kernel(x, _DEPTHWISE) for x in members)
        else "cpu.passes_then_conv"
    )
    return joined(name, members, partial(_band_of, rows=rows), Loop(height // rows, (), samples=samples))


def _band_rows(members: list[Node]) -> int:
    """The height of a band, or 0 if they are not to be chained. The depthwise kernel takes rows in pairs."""
    last = layer_of(members[-1])
    largest = max(typical(size_in_bytes(x.tensor)) for x in members[:-1])
    weights = typical(size_in_bytes(last.inputs[last.arguments[1].source]))
    if largest < (LARGE_BYTES if len(members) == 2 else LARGE_FOR_PASSES) or weights > MOST_WEIGHT_BYTES:
        return 0
    samples, height = typical(last.shape[:2])
    heights = [n for n in range(2, height + 1, 2) if height % n == 0 and samples * height >= FEWEST_BANDS * n]
    return min(heights, key=lambda n: abs(n * largest / (samples * height) - BAND_BYTES), default=0)


def _move(view: View, rows: int) -> Move:
    return rows * view.strides[1], view.strides[0]


def _band_of(layer: Layer, rows: int) -> Tile | None:
    def top(view: View, count: int) -> View:
        return view.slice([0] * 4, (1, count, *view.shape[2:]))

    band = replace(layer, border=None).with_views(lambda view: top(view, rows))
    assert band
    reads = [(x.source, _move(x.view, rows)) for x in layer.operands]
    if layer.core:
        (data, *weights), window = layer.arguments, layer.core.window
        needed = (rows - 1) * window.strides[0] + window.span[0]
        core = replace(layer.core, arguments=(Operand(data.source, top(data.view, needed)), *weights))
        band = replace(band, core=core)
        reads.append((data.source, _move(data.view, rows * window.strides[0])))
    return Tile.of(band, reads, _move(layer.output, rows))
