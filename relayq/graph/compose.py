"""The operators that frameworks have, in primitives. Both hosts and the ONNX reader lift through these.

Spatial operators take channel-last data: wrap them in `channels_last` and `channels_first` as needed, and
the transposes between neighbours cancel. Operands keep their order, since it decides the layer indices.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from relayq.graph import build as b
from relayq.graph.build import Value
from relayq.graph.node import LayerInfo, Node, Window, post_order
from relayq.graph.sizes import ceil_div, is_open, least, most


def move_axis(x: Node, source: int, destination: int) -> Node:
    axes = list(range(x.rank))
    axes.insert(destination % x.rank, axes.pop(source))
    return b.transpose(x, axes)


def channels_last(x: Node) -> Node:
    """NCHW to NHWC, and OIHW to the OHWI of `build.conv`, at any rank."""
    return move_axis(x, 1, -1)


def channels_first(x: Node) -> Node:
    return move_axis(x, -1, 1)


def along(vector: Node, axis: int, rank: int) -> Node:
    """Shape a vector to broadcast along one axis."""
    return b.reshape(vector, (-1,) + (1,) * (rank - 1 - axis % rank))


def filled(shape: Sequence[int], value: np.generic) -> Node:
    return b.broadcast(b.const(value), shape) if is_open(shape) else b.const(np.full(shape, value))


def dense(x: Node, weights: Node, info: LayerInfo | None = None) -> Node:
    """`x @ weights.T` for `[filters, depth]` weights."""
    if x.rank == 1:
        return b.reshape(dense(b.reshape(x, (1, -1)), weights, info), (-1,))
    ones = (1,) * (x.rank - 2)
    return b.conv(x, b.reshape(weights, (weights.shape[0], *ones, -1)), Window.of(ones), info=info)


def matmul(x: Node, y: Node, info: LayerInfo | None = None) -> Node:
    """`np.matmul`. If only `x` is constant the operands swap roles, so that it is the weights."""
    if y.rank == 1:
        return b.reshape(matmul(x, b.reshape(y, (-1, 1)), info), x.shape[:-1])
    if x.rank == 1 and y.rank > 2:
        return b.reshape(matmul(b.reshape(x, (1, -1)), y, info), (*y.shape[:-2], y.shape[-1]))
    if is_weights(x) and not is_weights(y) and x.rank > 1:
        return move_axis(matmul(move_axis(y, -1, -2), move_axis(x, -1, -2), info), -1, -2)
    return ordered_matmul(x, y, info)


def ordered_matmul(x: Node, y: Node, info: LayerInfo | None = None) -> Node:
    """`x @ y`, where `y` has at least two axes and takes the place of the weights."""
    filters = move_axis(y, -1, -2)
    x = b.conformed(x, (*x.shape[:-1], y.shape[-2])) if is_open((x.shape[-1], y.shape[-2])) else x
    if math.prod(y.shape[:-2]) == 1:
        product = dense(x, b.reshape(filters, filters.shape[-2:]), info)
        return b.with_rank(product, y.rank) if x.rank > 1 else product
    batch = b.common_shape(x.shape[:-2], y.shape[:-2])
    (rows, depth), columns = x.shape[-2:], y.shape[-1]
    x = b.reshape(b.broadcast(x, (*batch, rows, depth)), (-1, rows, depth))
    filters = b.reshape(b.broadcast(filters, (*batch, columns, depth)), (-1, columns, 1, depth))
    return b.reshape(b.conv(x, filters, Window.of([1]), info=info), (*batch, rows, columns))


def is_weights(x: Node) -> bool:
    """Whether `x` is a constant, perhaps rearranged, converted or stored in 8 bits."""
    while x.op in ("reshape", "transpose", "slice", "broadcast", "cast", "quantize", "dequantize"):
        x = x.inputs[0]
    return x.is_const


def is_constant(x: Node) -> bool:
    """Whether `x` depends on no input, and on nothing that only a host can compute."""
    return all(node.op not in ("input", "opaque", "arange") and not node.is_open for node in post_order([x]))


def conv_transpose(
    x: Node,
    weights: Node,
    window: Window,
    groups: int = 1,
    output_padding: Sequence[int] | None = None,
    info: LayerInfo | None = None,
) -> Node:
    """Weights are `[channels, *window, filters / groups]`; `window.padding` is cropped from the result.

    With stride s, output `s*i + p` sees only the taps `s*j + p`. So each phase p is an ordinary conv with a
    short kernel: one conv computes all phases as channels, and a reshape interleaves them.
    """
    rank, strides, filters = len(window.size), window.strides, weights.shape[-1]
    weights = _by_phase(weights, window, groups)
    short = weights.shape[1:-1]

    padding, crop = [], [slice(None)]
    for axis, extra in enumerate(output_padding or [0] * rank):
        (before, after), n, stride = window.padding[axis], x.shape[axis + 1], strides[axis]
        stop = (n - 1) * stride + window.span[axis] - after + extra
        padding.append((short[axis] - 1, most(ceil_div(stop, stride) - n, 0)))
        crop.append(slice(before, stop))
    y = b.conv(x, weights, Window.of(short, padding=padding), groups, info=info)

    samples, *spatial, _ = y.shape
    y = b.reshape(y, (samples, *spatial, groups, *strides, filters))
    interleaved = [axis for i in range(rank) for axis in (1 + i, 2 + rank + i)]
    y = b.transpose(y, (0, *interleaved, 1 + rank, 2 + 2 * rank))
    y = b.reshape(y, (samples, *(n * s for n, s in zip(spatial, strides, strict=True)), -1))
    return b.strided_slice(y, crop)


def _by_phase(weights: Node, window: Window, groups: int) -> Node:
    """A transposed conv's weights as an ordinary conv's, whose filters go by (group, *phase, filter)."""
    rank, strides = len(window.size), window.strides
    depth, filters = weights.shape[0] // groups, weights.shape[-1]
    short = [math.ceil(span / stride) for span, stride in zip(window.span, strides, strict=True)]
    for axis in range(rank):
        weights = _spread(weights, axis + 1, window.dilation[axis], short[axis] * strides[axis])
    taps = [n for pair in zip(short, strides, strict=True) for n in pair]
    weights = b.reshape(weights, (groups, depth, *taps, filters))
    steps, phases = range(2, 2 + 2 * rank, 2), range(3, 3 + 2 * rank, 2)
    weights = b.transpose(weights, (0, *phases, 2 + 2 * rank, *steps, 1))
    weights = b.reshape(weights, (-1, *short, depth))
    return b.strided_slice(weights, [slice(None), *[slice(None, None, -1)] * rank])


def _spread(x: Node, axis: int, gap: int, length: int) -> Node:
    """Place the elements of an axis `gap` apart among zeros, up to `length`."""

    def grow(x: Node, axis: int, extra: int) -> Node:
        return b.pad(x, [(0, extra if i == axis else 0) for i in range(x.rank)])

    head, tail = x.shape[:axis], x.shape[axis + 1 :]
    x = b.reshape(grow(b.reshape(x, (*head, -1, 1, *tail)), axis + 1, gap - 1), (*head, -1, *tail))
    return b.slice_axis(grow(x, axis, max(length - x.shape[axis], 0)), axis, 0, length)


def ceil_mode(window: Window, spatial: Sequence[int]) -> Window:
    """Pad further, so that a last partial window counts if it starts before the data ends."""
    padding = []
    axes = zip(spatial, window.padding, window.span, window.strides, strict=True)
    for n, (before, after), span, stride in axes:
        last = least(ceil_div(n + before + after - span, stride), (n + before - 1) // stride)
        padding.append((before, most(after, last * stride + span - n - before)))
    return replace(window, padding=tuple(padding))


def max_pool(x: Node, window: Window, ceil: bool = False) -> Node:
    return b.pool("max", x, ceil_mode(window, x.shape[1:-1]) if ceil else window)


def average_pool(x: Node, window: Window, ceil: bool = False, count_padding: bool = False) -> Node:
    """Padding that only `ceil` adds is never counted."""
    full = ceil_mode(window, x.shape[1:-1]) if ceil else window
    if is_open(x.shape[1:-1]):
        return b.div(b.pool("sum", x, full), _counted_taps(x.shape[1:-1], window, full, count_padding))
    count = np.ones(())
    for axis, outputs in enumerate(full.output(x.shape[1:-1])):
        (before, after), n = window.padding[axis], x.shape[axis + 1]
        starts = np.arange(outputs)[:, None] * window.strides[axis] - before
        seen = starts + np.arange(window.size[axis]) * window.dilation[axis]
        counted = (seen < n + after) if count_padding else (seen >= 0) & (seen < n)
        taps = np.maximum(counted.sum(1), 1)
        count = np.multiply.outer(count, taps[:1] if (taps == taps[0]).all() else taps)
    return b.div(b.pool("sum", x, full), count[..., None])


def _counted_taps(spatial: Sequence[int], window: Window, full: Window, count_padding: bool) -> Value:
    """On a map of open size: the same pool over ones."""
    if not full.padded or (count_padding and full == window):
        return window.taps
    ones = b.broadcast(b.const(1, "float32"), (1, *spatial, 1))
    if count_padding:
        extra = [
            (0, more - after) for (_, more), (_, after) in zip(full.padding, window.padding, strict=True)
        ]
        ones = b.broadcast(
            b.const(1, "float32"), (1, *(n + sum(x) for n, x in zip(spatial, window.padding, strict=True)), 1)
        )
        full = replace(full, padding=tuple(extra))
    return b.maximum(b.pool("sum", ones, full), 1.0)


def adaptive_pool(kind: str, x: Node, output: Sequence[int]) -> Node:
    """The "mean" or "max" over bins `floor(i*n/m)` to `ceil((i+1)*n/m)` of each spatial axis."""
    spatial = x.shape[1:-1]
    if all(n % m == 0 for n, m in zip(spatial, output, strict=True)):
        size = [n // m for n, m in zip(spatial, output, strict=True)]
        return (max_pool if kind == "max" else average_pool)(x, Window.of(size, size))
    for axis, (n, m) in enumerate(zip(spatial, output, strict=True), 1):
        bins = [b.slice_axis(x, axis, i * n // m, ceil_div((i + 1) * n, m)) for i in range(m)]
        x = b.concat([b.reduce(kind, s, [axis]) if kind == "max" else mean(s, [axis]) for s in bins], axis)
    return x


def mean(x: Node, axes: Sequence[int]) -> Node:
    """The axes stay, with extent 1."""
    total = b.reduce("sum", x, axes)
    return b.div(total, math.prod(x.shape[axis] for axis in {each % x.rank for each in axes}))


def softmax(x: Node, axis: int = -1) -> Node:
    weights = b.elementwise("exp", b.sub(x, b.reduce("max", x, [axis])))
    return b.mul(weights, b.div(1.0, b.reduce("sum", weights, [axis])))


def normalize(x: Node, axes: Sequence[int], epsilon: float) -> Node:
    """Zero mean and unit variance over `axes`: layer, instance and group norm, before scaling."""
    return rms_normalize(b.sub(x, mean(x, axes)), axes, epsilon)


def rms_normalize(x: Node, axes: Sequence[int], epsilon: float) -> Node:
    return b.mul(x, b.div(1.0, b.elementwise("sqrt", b.add(mean(b.mul(x, x), axes), epsilon))))


def batch_norm(
    x: Node, gamma: Node, beta: Node, average: Node, variance: Node, epsilon: float, axis: int
) -> Node:
    scale = b.div(gamma, b.elementwise("sqrt", b.add(variance, epsilon)))
    shift = b.sub(beta, b.mul(average, scale))
    return b.add(b.mul(x, along(scale, axis, x.rank)), along(shift, axis, x.rank))


def is_nan(x: Node) -> Node:
    """As 1 or 0."""
    return b.elementwise("select", b.add(b.elementwise("abs", x), 1.0), 0.0, 1.0)


def floor(x: Node) -> Node:
    nearest = b.elementwise("round", x)
    return b.elementwise("select", b.sub(nearest, x), b.sub(nearest, 1.0), nearest)


def ceiling(x: Node) -> Node:
    return b.mul(floor(b.mul(x, -1.0)), -1.0)


def relu(x: Node) -> Node:
    return b.maximum(x, 0.0)


def clip(x: Node, low: Value, high: Value) -> Node:
    return b.minimum(b.maximum(x, low), high)


def leaky_relu(x: Node, slope: Value) -> Node:
    return b.elementwise("select", x, x, b.mul(x, slope))


def elu(x: Node, alpha: float = 1.0) -> Node:
    return b.elementwise("select", x, x, b.mul(b.sub(b.elementwise("exp", x), 1.0), alpha))


def log1p(x: Node) -> Node:
    rounded = b.add(x, 1.0)
    kept = b.sub(rounded, 1.0)  # What is left of `x` once 1 is added. The logarithm is scaled to make up.
    logarithm = b.elementwise("log", rounded)
    scaled = b.elementwise("select", b.elementwise("abs", kept), b.mul(logarithm, b.div(x, kept)), x)
    return b.elementwise("select", b.sub(x, 1.0), logarithm, scaled)


def expm1(x: Node) -> Node:
    """Near zero it is `2 t / (1 - t)` for `t = tanh(x / 2)`, in which nothing cancels."""
    t = b.elementwise("tanh", b.mul(x, 0.5))
    near_zero, elsewhere = b.div(b.add(t, t), b.sub(1.0, t)), b.sub(b.elementwise("exp", x), 1.0)
    return b.elementwise("select", b.sub(0.5, b.elementwise("abs", x)), near_zero, elsewhere)


def softplus(x: Node) -> Node:
    """`log(1 + exp(x))`, in a form that neither overflows nor loses a small result."""
    return b.add(relu(x), log1p(b.elementwise("exp", b.mul(b.elementwise("abs", x), -1.0))))


def log_softmax(x: Node, axis: int = -1) -> Node:
    below = b.sub(x, b.reduce("max", x, [axis]))
    return b.sub(below, b.elementwise("log", b.reduce("sum", b.elementwise("exp", below), [axis])))


def hard_sigmoid(x: Node, alpha: float = 1 / 6, beta: float = 0.5) -> Node:
    return clip(b.add(b.mul(x, alpha), beta), 0.0, 1.0)


def hard_swish(x: Node) -> Node:
    return b.mul(x, hard_sigmoid(x))


def silu(x: Node) -> Node:
    return b.mul(x, b.elementwise("sigmoid", x))


def gelu(x: Node, approximate: bool = False) -> Node:
    if approximate:
        inner = b.mul(x, b.mul(b.add(b.mul(b.mul(x, x), 0.044715), 1.0), math.sqrt(2 / math.pi)))
        step = b.elementwise("tanh", inner)
    else:
        step = b.elementwise("erf", b.mul(x, math.sqrt(0.5)))
    return b.mul(x, b.add(b.mul(step, 0.5), 0.5))


def power(x: Node, exponent: float) -> Node | None:
    """`x ** exponent` for a half or a small whole number; None for other exponents."""
    if exponent < 0:
        positive = power(x, -exponent)
        return positive and b.div(1.0, positive)
    if exponent == 0.5:
        return b.elementwise("sqrt", x)
    if exponent not in (1, 2, 3, 4):
        return None
    result = x
    for _ in range(int(exponent) - 1):
        result = b.mul(result, x)
    return result


def any_power(x: Node, exponent: Node) -> Node:
    """`x ** exponent` as C defines it, to a relative error of about 1e-7 times the result's logarithm."""

    def is_fraction(y: Node) -> Node:
        return b.elementwise("abs", b.sub(y, b.elementwise("round", y)))

    logarithm = b.elementwise("log", b.elementwise("abs", x))
    size = b.elementwise("exp", b.mul(logarithm, exponent))
    signed = b.elementwise("select", is_fraction(b.mul(exponent, 0.5)), b.mul(size, -1.0), size)
    of_negative = b.elementwise("select", is_fraction(exponent), math.nan, signed)
    result = b.elementwise("select", b.mul(x, -1.0), of_negative, size)
    is_nonzero = b.elementwise(
        "select", b.add(b.elementwise("abs", exponent), 1.0), b.elementwise("abs", exponent), 1.0
    )
    return b.elementwise("select", is_nonzero, result, 1.0)
