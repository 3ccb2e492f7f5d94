"""Convolutions, matrix products and pools."""

import math
import re
from collections.abc import Sequence
from dataclasses import replace

from relayq.graph import Node, Window, compose
from relayq.graph import build as b
from relayq.graph.rules import Declined
from relayq.graph.sizes import most
from relayq.onnx_io.call import OnnxCall, rule


def _window(call: OnnxCall, size: Sequence[int]) -> Window:
    pads = call.attrs.get("pads") if call.attrs["auto_pad"] in ("NOTSET", "") else None
    padding = pads and list(zip(pads[: len(size)], pads[len(size) :], strict=True))
    return Window.of(size, call.attrs.get("strides"), call.attrs.get("dilations"), padding)


def _shared_out(call: OnnxCall, window: Window, totals: Sequence[int]) -> Window:
    """Split each axis' total padding between its ends. SAME_UPPER puts the odd one last, all else first."""
    halves = [(total // 2, total - total // 2) for total in totals]
    upper = call.attrs["auto_pad"] == "SAME_UPPER"
    return replace(window, padding=tuple((low, high) if upper else (high, low) for low, high in halves))


def sliding_window(call: OnnxCall, size: Sequence[int], x: Node) -> Window:
    window = _window(call, size)
    if call.attrs["auto_pad"].startswith("SAME"):
        axes = zip(x.shape[2:], window.strides, window.span, strict=True)
        window = _shared_out(call, window, [most((n - 1) // s * s + span - n, 0) for n, s, span in axes])
    return window


def _biased(call: OnnxCall, y: Node) -> Node:
    assert min(y.shape) > 0, "the input is smaller than the window"
    return compose.channels_first(b.add(y, call.real(2)) if call.has(2) else y)


@rule("Conv")
def conv(call: OnnxCall) -> Node:
    x, weights = call.real(0), call.real(1)
    window = sliding_window(call, weights.shape[2:], x)
    info = call.info(f"conv{x.rank - 2}d", weights)
    x, weights = compose.channels_last(x), compose.channels_last(weights)
    return _biased(call, b.conv(x, weights, window, call.attrs["group"], info=info))


@rule("ConvTranspose")
def conv_transpose(call: OnnxCall) -> Node:
    x, weights = call.real(0), call.real(1)
    rank = x.rank - 2
    window, extra = _window(call, weights.shape[2:]), call.attrs.get("output_padding", [0] * rank)
    axes = list(zip(x.shape[2:], window.strides, window.span, extra, strict=True))
    if "output_shape" in call.attrs or call.attrs["auto_pad"].startswith("SAME"):
        wanted = call.attrs.get("output_shape", [n * stride for n, stride, _, _ in axes])[-rank:]
        full = [(n - 1) * stride + span + more for n, stride, span, more in axes]
        window = _shared_out(call, window, [most(n - m, 0) for n, m in zip(full, wanted, strict=True)])
        extra = [more + most(m - n, 0) for more, n, m in zip(extra, full, wanted, strict=True)]
    info = call.info(f"conv{rank}d_transpose", weights)
    x, weights = compose.channels_last(x), compose.channels_last(weights)
    return _biased(call, compose.conv_transpose(x, weights, window, call.attrs["group"], extra, info))


def layer_product(call: OnnxCall, x: Node, y: Node) -> Node:
    """A product with one matrix of weights is a dense layer; any other is a matmul."""
    stored, depth_axis = (y.inputs[0], 1) if y.op == "transpose" else (y, 0)
    if (blocks := call.context.blocked.get((stored, depth_axis))) and x.op != "dequantize":
        return blocks.product(call, x)
    position = 0 if compose.is_weights(x) and not compose.is_weights(y) else 1
    weights = (x, y)[position]
    is_dense = compose.is_weights(weights) and weights.rank <= 2
    return compose.matmul(x, y, call.info("dense" if is_dense else "matmul", call.source(position)))


@rule("MatMul")
def matmul(call: OnnxCall) -> Node:
    return layer_product(call, call.real(0), call.real(1))


@rule("Gemm")
def gemm(call: OnnxCall) -> Node:
    def scaled(x: Node, factor: str) -> Node:
        return x if call.attrs[factor] == 1 else b.mul(x, call.attrs[factor])

    def operand(position: int, flag: str) -> Node:
        return compose.move_axis(call.real(position), -1, -2) if call.attrs[flag] else call.real(position)

    product = scaled(layer_product(call, operand(0, "transA"), operand(1, "transB")), "alpha")
    return b.add(product, scaled(call.real(2), "beta")) if call.has(2) and call.attrs["beta"] else product


@rule("Einsum")
def einsum(call: OnnxCall) -> Node:
    """Two operands, with an explicit result and each summed index in both: a matmul between transposes."""
    match = re.fullmatch(r"(\w+),(\w+)->(\w+)", call.attrs["equation"].replace(" ", ""))
    if not match or any(len(set(term)) < len(term) for term in match.groups()):
        raise Declined
    left, right, result = match.groups()
    x, y = call.real(0), call.real(1)
    indices = {*zip(left, x.shape, strict=True), *zip(right, y.shape, strict=True)}
    extents = dict(indices)
    if len(extents) < len(indices) or not set(left) ^ set(right) <= set(result):
        raise Declined
    batch = [index for index in result if index in left and index in right]
    summed = [index for index in left if index not in result]
    rows, columns = ([index for index in result if index not in other] for other in (right, left))

    def matrices(operand: Node, term: str, first: list[str], second: list[str]) -> Node:
        moved = b.transpose(operand, [term.index(index) for index in (*batch, *first, *second)])
        height = math.prod(extents[index] for index in first)
        return b.reshape(moved, [*(extents[index] for index in batch), height, -1])

    order = [*batch, *rows, *columns]
    product = layer_product(call, matrices(x, left, rows, summed), matrices(y, right, summed, columns))
    product = b.reshape(product, [extents[index] for index in order])
    return b.transpose(product, [order.index(index) for index in result])


@rule("MaxPool", "AveragePool")
def pool(call: OnnxCall) -> Node:
    call.only_first_output()
    x = call.tensor(0) if call.source(0).dtype in b.INT8_TYPES else call.real(0)
    window, ceil = sliding_window(call, call.attrs["kernel_shape"], x), bool(call.attrs.get("ceil_mode"))
    x = compose.channels_last(x)
    fitted = compose.ceil_mode(window, x.shape[1:-1]) if ceil else window
    assert min(fitted.output(x.shape[1:-1])) > 0, "the input is smaller than the window"
    if call.op == "MaxPool":
        y = compose.max_pool(x, window, ceil)
    else:
        y = compose.average_pool(x, window, ceil, bool(call.attrs.get("count_include_pad")))
    return compose.channels_first(y)


@rule("LpPool")
def lp_pool(call: OnnxCall) -> Node:
    x, p = compose.channels_last(call.real(0)), call.attrs["p"]
    window = sliding_window(call, call.attrs["kernel_shape"], call.source(0))
    window = compose.ceil_mode(window, x.shape[1:-1]) if call.attrs.get("ceil_mode") else window

    def raised(y: Node, exponent: float) -> Node:
        return compose.power(y, exponent) or b.elementwise("exp", b.mul(b.elementwise("log", y), exponent))

    return compose.channels_first(raised(b.pool("sum", raised(b.elementwise("abs", x), p), window), 1 / p))


@rule("GlobalAveragePool", "GlobalMaxPool")
def global_pool(call: OnnxCall) -> Node:
    x = compose.channels_last(call.real(0))
    axes = range(1, x.rank - 1)
    y = b.reduce("max", x, axes) if call.op == "GlobalMaxPool" else compose.mean(x, axes)
    return compose.channels_first(y)
