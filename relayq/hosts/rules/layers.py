"""Convolutions and pools."""

from collections.abc import Callable, Sequence

from relayq.graph import LayerInfo, Node, Window, compose
from relayq.graph import build as b
from relayq.graph.rules import Declined
from relayq.graph.sizes import is_open
from relayq.hosts.lifting import FLOAT_TYPES, Call
from relayq.hosts.rules.table import channels_last, relayout, rule, spatial_axes, spatially


def _at_every_rank(*patterns: str) -> list[str]:
    return [pattern.format(rank) for pattern in patterns for rank in (1, 2, 3)]


def _per_axis(values: Sequence[int], rank: int) -> tuple[int, ...]:
    """TVM lets one value stand for all axes, and one for each axis stand for both of its ends."""
    return (tuple(values) * rank)[:rank]


def averageable(x: Node, count: int) -> Node:
    """QNN modules average 8-bit codes as int32. In float32 that truncates alike, if they are not too many."""
    if x.dtype == "float32":
        return x
    codes = x
    while codes.op in ("transpose", "cast") and codes.dtype == "int32":
        codes = codes.inputs[0]
    if codes.dtype not in b.INT8_TYPES or is_open(count) or count > 2**14:
        raise Declined
    return b.cast(x, "float32")


def _window(call: Call, size: Sequence[int]) -> Window:
    rank = len(size)
    padding = _per_axis(call["padding"], 2 * rank)
    sides = list(zip(padding[:rank], padding[rank:], strict=True))
    return Window.of(size, _per_axis(call["strides"], rank), _per_axis(call["dilation"], rank), sides)


@rule(*_at_every_rank("nn.conv{}d", "nn.conv{}d_transpose"))
def conv(call: Call) -> Node:
    return conv_by(
        call, lambda x, weights, window, groups, info: b.conv(x, weights, window, groups, info=info)
    )


def conv_by(call: Call, multiply: Callable[[Node, Node, Window, int, LayerInfo | None], Node]) -> Node:
    """`multiply` is given channel-last operands, the window and the number of groups."""
    layout, groups, transposed = call["kernel_layout"], call["groups"], call.op.endswith("transpose")
    if channels_last(layout) is None or min(call["padding"]) < 0:
        raise Declined
    order = f"I{spatial_axes(layout)}O" if transposed else f"O{spatial_axes(layout)}I"
    weights = relayout(call.args[1], layout, order)
    window = _window(call, weights.shape[1:-1])

    def convolve(x: Node) -> Node:
        if transposed:
            extra = _per_axis(call["output_padding"], len(window.size))
            return compose.conv_transpose(x, weights, window, groups, extra, call.info())
        # Relay may give a depthwise conv's weights as [channels, multiplier].
        depth = x.shape[-1] // groups
        filters = weights if weights.shape[-1] == depth else compose.channels_first(weights)
        return multiply(x, b.reshape(filters, (-1, *window.size, depth)), window, groups, call.info())

    return spatially(call, convolve, call["data_layout"], call["out_layout"])


@rule(*_at_every_rank("nn.max_pool{}d"), dtypes=(*FLOAT_TYPES, *b.INT8_TYPES))
@rule(*_at_every_rank("nn.avg_pool{}d"), dtypes=(*FLOAT_TYPES, "int32"))
def pool(call: Call) -> Node:
    def slide(x: Node) -> Node:
        window = _window(call, _per_axis(call["pool_size"], x.rank - 2))
        if "max" in call.op:
            return compose.max_pool(x, window, call["ceil_mode"])
        return compose.average_pool(
            averageable(x, window.taps), window, call["ceil_mode"], call["count_include_pad"]
        )

    return spatially(call, slide, call["layout"], call["out_layout"])


@rule(*_at_every_rank("nn.adaptive_avg_pool{}d", "nn.adaptive_max_pool{}d"))
@rule("nn.global_avg_pool2d", "nn.global_max_pool2d")
def adaptive_pool(call: Call) -> Node:
    kind, layout = "max" if "max" in call.op else "mean", call["layout"]

    def summarize(x: Node) -> Node:
        sizes = [call.extents[(call["out_layout"] or layout).index(axis)] for axis in spatial_axes(layout)]
        if None in sizes or (max(sizes) > 1 and is_open(x.shape[1:-1])):
            raise Declined
        if max(sizes) > 1:
            return compose.adaptive_pool(kind, x, sizes)
        axes = range(1, x.rank - 1)
        return b.reduce(kind, x, axes) if kind == "max" else compose.mean(x, axes)

    return spatially(call, summarize, layout, call["out_layout"])
