"""Models quantized elsewhere. Their scales become the same pairs that calibration writes."""

from dataclasses import replace

import numpy as np
from onnx import TensorProto, helper

from relayq.graph import LayerInfo, Node, compose, integer_layers
from relayq.graph import build as b
from relayq.graph.resize import pick
from relayq.graph.rules import Declined
from relayq.onnx_io.call import INTEGERS, Convert, OnnxCall, narrowed, rule
from relayq.onnx_io.rules.compressed import blocks_of_matrix
from relayq.onnx_io.rules.layers import conv, gemm, matmul, sliding_window

SUB_BYTE = ("int4", "uint4", "int2", "uint2")


def grid_parameter(call: OnnxCall, position: int, x: Node) -> Node:
    """The scale or zero point in float32, shaped to broadcast against `x`."""
    if not call.has(position):
        return b.const(0.0, "float32")
    source = call.source(position)
    value = b.const(source.value, "float32") if source.is_const else b.cast(call.tensor(position), "float32")
    if value.size == 1:
        return b.reshape(value, ())
    if value.rank > 1 and not call.attrs.get("block_size"):
        return value
    axis = call.attrs.get("axis", 1) % x.rank
    if block := call.attrs.get("block_size"):
        return pick(value, axis, np.arange(x.shape[axis]) // block)
    return compose.along(value, axis, x.rank)


@rule("QuantizeLinear", "com.microsoft.QuantizeLinear", result=None)
def quantize(call: OnnxCall) -> Node:
    declared = helper.tensor_dtype_to_np_dtype(call.attrs.get("output_dtype") or TensorProto.UINT8).name
    x, dtype = call.real(0), call.source(2).dtype if call.has(2) else declared
    scale, zero = grid_parameter(call, 1, x), grid_parameter(call, 2, x)
    if dtype in b.INT8_TYPES:
        return b.quantize(x, scale, zero, dtype).with_attrs(imported=True)
    if dtype not in INTEGERS:
        raise Declined
    limits = np.iinfo(dtype)
    return b.cast(
        compose.clip(b.add(b.elementwise("round", b.div(x, scale)), zero), limits.min, limits.max), dtype
    )


@rule("DequantizeLinear", "com.microsoft.DequantizeLinear", result=None, always=True)
def dequantize(call: OnnxCall) -> Node:
    codes = call.source(0)
    if codes.is_const and codes.dtype in SUB_BYTE:
        codes = b.const(codes.value, "int8", codes.name)
    if codes.dtype not in INTEGERS:
        raise Declined
    scale, zero = grid_parameter(call, 1, codes), grid_parameter(call, 2, codes)
    if codes.dtype in b.INT8_TYPES:
        y = b.dequantize(codes, scale, zero)
    else:  # a bias, or 16-bit activations
        y = b.mul(b.sub(b.cast(codes, "float32"), zero), scale)
    if blocks := blocks_of_matrix(call):
        call.context.blocked[y, call.attrs["axis"] % 2] = blocks
    declared = call.attrs.get("output_dtype")
    return narrowed(y, helper.tensor_dtype_to_np_dtype(declared).name if declared else call.source(1).dtype)


def _dequantized(call: OnnxCall, position: int, axis: int = 0) -> Node:
    """8-bit codes with their scale and zero point after them."""
    codes, along = call.tensor(position), replace(call, attrs={"axis": axis})
    if codes.dtype not in b.INT8_TYPES:
        raise Declined
    return b.dequantize(
        codes, grid_parameter(along, position + 1, codes), grid_parameter(along, position + 2, codes)
    )


def _quantized(call: OnnxCall, y: Node, scale_at: int, like: Node) -> Node:
    """With no zero point after the scale, the codes have the type of those that `like` dequantizes."""
    dtype = call.source(scale_at + 1).dtype if call.has(scale_at + 1) else like.inputs[0].dtype
    codes = b.quantize(y, grid_parameter(call, scale_at, y), grid_parameter(call, scale_at + 1, y), dtype)
    return codes.with_attrs(imported=True)


def _bias(call: OnnxCall, position: int, x: Node, weights: Node) -> Node | None:
    """It is in int32, on the scale of the sums."""
    if not call.has(position):
        return None
    scale = b.mul(x.inputs[1], b.reshape(weights.inputs[1], (-1,)))
    return b.mul(b.cast(call.tensor(position), "float32"), scale)


def on_dequantized(convert: Convert, call: OnnxCall, *sources: Node | None) -> Node:
    """The float layer on dequantized operands, which `realize` makes an integer one again."""
    y = convert(replace(call, sources=sources))
    assert isinstance(y, Node)
    return y


def _integer_zero(call: OnnxCall, position: int, axis: int, rank: int) -> Node:
    """A zero point in int32. A vector of them runs along `axis`."""
    zero = b.cast(call.tensor(position), "int32") if call.has(position) else b.const(0, "int32")
    if zero.size == 1:
        return b.reshape(zero, ())
    return compose.along(zero, axis, rank) if zero.rank == 1 else zero


@rule("MatMulInteger", result=None)
def integer_matmul(call: OnnxCall) -> Node:
    x, weights = call.tensor(0), call.tensor(1)
    if min(x.rank, weights.rank) < 2:
        raise Declined
    zero, weight_zero = _integer_zero(call, 2, -2, 2), _integer_zero(call, 3, -1, 1)
    op = "dense" if call.source(1).is_const and weights.rank == 2 else "matmul"
    return integer_layers.matmul(x, zero, weights, weight_zero, _integer_info(call, op))


@rule("ConvInteger", result=None)
def integer_conv(call: OnnxCall) -> Node:
    x, weights = (compose.channels_last(call.tensor(i)) for i in (0, 1))
    zero, weight_zero = (_integer_zero(call, i, -1, 1) for i in (2, 3))
    window, info = (
        sliding_window(call, weights.shape[1:-1], call.source(0)),
        _integer_info(call, f"conv{x.rank - 2}d"),
    )
    return compose.channels_first(
        integer_layers.conv(x, zero, weights, weight_zero, window, call.attrs["group"], info)
    )


def _integer_info(call: OnnxCall, op: str) -> LayerInfo:
    return replace(call.info(op, call.source(1)), precision="int8")


@rule("QLinearConv", "QLinearMatMul", result=None)
def linearon_dequantized(call: OnnxCall) -> Node:
    convert, filter_axis = (conv, 0) if call.op == "QLinearConv" else (matmul, -1)
    x, weights = _dequantized(call, 0, -2), _dequantized(call, 3, filter_axis)
    return _quantized(call, on_dequantized(convert, call, x, weights, _bias(call, 8, x, weights)), 6, x)


@rule("com.microsoft.QGemm", result=None)
def linear_gemm(call: OnnxCall) -> Node:
    """`alpha` scales the bias too. With no scale for it, the result is float."""
    attrs = {"alpha": 1.0, "transA": 0, "transB": 0, **call.attrs}
    x, weights = _dequantized(call, 0), _dequantized(call, 3, 0 if attrs["transB"] else 1)
    call = replace(call, attrs={**attrs, "beta": attrs["alpha"]})
    y = on_dequantized(gemm, call, x, weights, _bias(call, 6, x, weights))
    return _quantized(call, y, 7, x) if call.has(7) else y


# ONNX Runtime's own 8-bit forms of float ops, and how many operands each has before the result's scale.
LINEAR_OPS = {
    "Add": 2,
    "Mul": 2,
    "AveragePool": 1,
    "GlobalAveragePool": 1,
    "LeakyRelu": 1,
    "Sigmoid": 1,
    "Softmax": 1,
}


@rule(*(f"com.microsoft.QLinear{op}" for op in LINEAR_OPS), result=None)
def linear_op(call: OnnxCall) -> Node:
    op = call.op.removeprefix("QLinear")
    if call.attrs.get("channels_last"):
        raise Declined
    operands = [_dequantized(call, 3 * i) for i in range(LINEAR_OPS[op])]
    attrs = {name: value for name, value in call.attrs.items() if name not in ("channels_last", "opset")}
    return _quantized(call, call.context.apply(op, *operands, **attrs), 3 * len(operands), operands[0])


@rule("com.microsoft.QLinearConcat", result=None)
def linear_concat(call: OnnxCall) -> Node:
    pieces = [_dequantized(call, position) for position in range(2, len(call.sources), 3)]
    return _quantized(call, b.concat(pieces, call.attrs["axis"]), 0, pieces[0])
