"""Chain a depthwise conv and the 1x1 conv after it into one kernel, which goes by bands of rows.

On a large map the tensor between them would leave the cache before it is read. A band of it does not, and a
thread reads only what it has just written.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

from relayq.graph.layer import Layer, Operand
from relayq.graph.node import Graph, Node, TensorType, Window
from relayq.graph.sizes import is_open, typical
from relayq.graph.view import View
from relayq.kernels.builder import Builder, Memory
from relayq.kernels.cpu.driver import TaskTiles
from relayq.kernels.cpu.finisher import Finisher
from relayq.kernels.kernel import Kernel
from relayq.kernels.loop import Loop, Slot, Stage
from relayq.kernels.tir import Expr

# A smaller tensor stays in the second-level cache as it is.
LARGE_BYTES = 512 << 10
BAND_BYTES = 32 << 10
FEWEST_BANDS = 8


def chain_kernels(graph: Graph) -> Graph:
    def rule(old: Node, node: Node) -> Node:
        if _is_kernel(old, "cpu.conv_int8"):
            data = old.attrs["kernel"].layer.arguments[0].source
            if _is_kernel(old.inputs[data], "cpu.depthwise_int8") and graph.uses[old.inputs[data]] == 1:
                return _chained(node.inputs[data], node) or node
        return node

    return graph.rewrite(rule)


def turns_as_tiles(
    k: Builder, tile: Callable[[Expr], None], chain: Kernel, inputs: Sequence[Memory], output: Memory
) -> TaskTiles:
    assert chain.loop
    finisher = Finisher(chain.layer, chain.machine.isa(k), inputs, output)
    return TaskTiles(tile, chain.loop.samples * chain.loop.turns, chain.macs, finisher)


def _is_kernel(node: Node, name: str) -> bool:
    return node.op == "kernel" and node.attrs["kernel"].name == name


def _chained(producer: Node, consumer: Node) -> Node | None:
    first, second = producer.attrs["kernel"], consumer.attrs["kernel"]
    rows = _band_rows(first, second)
    if not rows:
        return None
    inputs = list(dict.fromkeys(x for x in (*producer.inputs, *consumer.inputs) if x is not producer))
    result, between = len(inputs), len(inputs) + 1
    band = TensorType((1, rows, *producer.shape[2:]), producer.dtype)

    def stage(node: Node) -> Stage | None:
        kernel = node.attrs["kernel"]
        layer, moves = _band_of(kernel.layer, rows)
        if layer is None:
            return None
        slots = [
            Slot(between) if x is producer else Slot(inputs.index(x), 0, *moves.get(source, (0, 0)))
            for source, x in enumerate(node.inputs)
        ]
        slots.append(
            Slot(between) if node is producer else Slot(result, 0, *_move(kernel.layer.output, rows))
        )
        return Stage(Kernel(kernel.name, layer, kernel.machine), tuple(slots))

    stages = stage(producer), stage(consumer)
    if not (stages[0] and stages[1]):
        return None
    samples, height = producer.shape[:2]
    loop = Loop(height // rows, (stages[0], stages[1]), scratch=(band,), samples=samples)
    whole = Layer.without_program([x.tensor for x in inputs], consumer.tensor)
    if border := second.layer.border:
        fill = Operand(inputs.index(consumer.inputs[border.fill.source]), border.fill.view)
        whole = replace(whole, border=replace(border, fill=fill))
    kernel = Kernel("cpu.depthwise_then_conv", whole, second.machine, second.care, loop)
    names = {"info": consumer.info, "earlier": producer.info}
    return Node(
        "kernel", tuple(inputs), consumer.type, {"kernel": kernel} | {k: v for k, v in names.items() if v}
    )


def _band_rows(first: Kernel, second: Kernel) -> int:
    """The height of a band, or 0 if the two are not to be chained.

    The depthwise kernel takes rows in pairs.
    """
    between, core = first.layer.result, second.layer.core
    assert core
    is_pointwise = core.window == Window.of((1, 1)) and core.arguments[1].view.shape[0] == 1
    is_whole = first.layer.output.is_dense and core.arguments[0].view == first.layer.output
    if not (is_pointwise and is_whole and first.care == second.care) or is_open(between.shape[1:2]):
        return 0
    samples, height, width, channels = typical(between.shape)
    if typical(between.size) < LARGE_BYTES:
        return 0
    heights = [n for n in range(2, height + 1, 2) if height % n == 0 and samples * height >= FEWEST_BANDS * n]
    return min(heights, key=lambda n: abs(n * width * channels - BAND_BYTES), default=0)


def _move(view: View, rows: int) -> tuple[int, int]:
    """How far a view moves with each band, and with each sample."""
    return rows * view.strides[1], view.strides[0]


def _band_of(layer: Layer, rows: int) -> tuple[Layer | None, dict[int, tuple[int, int]]]:
    """The layer on its first band, and how each input moves. None if two views of one input move apart."""
    assert layer.core
    (data, *weights), window = layer.arguments, layer.core.window

    def top(view: View, count: int) -> View:
        return view.slice([0] * 4, (1, count, *view.shape[2:]))

    needed = (rows - 1) * window.strides[0] + window.span[0]
    core = replace(layer.core, arguments=(Operand(data.source, top(data.view, needed)), *weights))
    band = replace(layer, border=None).with_views(lambda view: top(view, rows))
    assert band
    moves = {(x.source, _move(x.view, rows)) for x in layer.operands}
    moves.add((data.source, _move(data.view, rows * window.strides[0])))
    return replace(band, core=core) if len(moves) == len(dict(moves)) else None, dict(moves)
