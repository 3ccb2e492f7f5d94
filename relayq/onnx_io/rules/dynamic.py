"""Models that ONNX Runtime quantized dynamically: activations are rounded as they come."""

from dataclasses import replace

from relayq.graph import Node, compose
from relayq.graph import build as b
from relayq.graph.ops import value_of
from relayq.onnx_io.call import OnnxCall, rule
from relayq.onnx_io.rules.attention import attention
from relayq.onnx_io.rules.contrib import embed_layer_norm
from relayq.onnx_io.rules.layers import matmul
from relayq.onnx_io.rules.quantized import grid_parameter, on_dequantized
from relayq.onnx_io.rules.recurrent import recurrent


@rule("DynamicQuantizeLinear", result=None)
def dynamic_quantize(call: OnnxCall) -> list[Node]:
    codes = _dynamic_codes(call.real(0))
    return [codes, codes.inputs[1], b.cast(codes.inputs[2], "uint8")]


def _dynamic_codes(x: Node) -> Node:
    """On one range for the whole tensor, which takes in zero."""

    def extreme(kind: str) -> Node:
        by_row = b.reduce(kind, b.with_rank(x, max(x.rank, 1)), [-1])
        return b.elementwise(kind, b.reshape(b.reduce(kind, b.reshape(by_row, (-1,)), [0]), ()), 0.0)

    low, high = extreme("min"), extreme("max")
    span = b.sub(high, low)
    scale = b.elementwise("select", span, b.div(span, 255.0), 1.0)
    zero = b.elementwise("round", compose.clip(b.div(b.mul(low, -1.0), scale), 0.0, 255.0))
    return b.quantize(x, scale, zero).with_attrs(imported=True)


def _weights(call: OnnxCall, codes: int, scale: int, zero: int) -> Node:
    """With a scale for each column."""
    matrix, along = call.tensor(codes), replace(call, attrs={"axis": -1})
    return b.dequantize(matrix, grid_parameter(along, scale, matrix), grid_parameter(along, zero, matrix))


def _dynamically_rounded(x: Node) -> Node:
    codes = _dynamic_codes(x)
    return b.dequantize(codes, *codes.inputs[1:])


@rule("com.microsoft.DynamicQuantizeMatMul")
def dynamic_matmul(call: OnnxCall) -> Node:
    y = on_dequantized(matmul, call, _dynamically_rounded(call.real(0)), _weights(call, 1, 2, 3))
    return b.add(y, call.real(4)) if call.has(4) else y


@rule("com.microsoft.MatMulIntegerToFloat", result=2)
def scaled_matmul(call: OnnxCall) -> Node:
    y = on_dequantized(matmul, call, _weights(call, 0, 2, 4), _weights(call, 1, 3, 5))
    return b.add(y, call.real(6)) if call.has(6) else y


@rule("com.microsoft.QAttention", result=2)
def quantized_attention(call: OnnxCall) -> list[Node]:
    operands = _weights(call, 0, 3, 6), _weights(call, 1, 4, 7), call.source(2)
    mask, past = (call.source(i) if call.has(i) else None for i in (5, 8))
    return attention(replace(call, sources=[*operands, mask, past]))


@rule("com.microsoft.DynamicQuantizeLSTM")
def dynamic_lstm(call: OnnxCall) -> list[Node]:
    """Its weights are `[directions, depth, gates]`, with a scale for each direction or each gate."""

    def weights(codes: int, scale: int) -> Node:
        matrices = call.source(codes)
        grid = (
            b.reshape(b.cast(call.tensor(i), "float32"), (matrices.shape[0], 1, -1))
            for i in (scale, scale + 1)
        )
        return b.transpose(b.dequantize(matrices, *grid), (0, 2, 1))

    recurrence = b.const(value_of(weights(2, 10)))
    sources = _dynamically_rounded(call.real(0)), weights(1, 8), recurrence, *call.sources[3:8]
    return recurrent(replace(call, op="LSTM", sources=sources, attrs={"direction": "forward", **call.attrs}))


@rule("com.microsoft.QEmbedLayerNormalization", result=None)
def quantized_embeddings(call: OnnxCall) -> list[Node]:
    """Three tables, a gain and a bias, each in codes. Their scales and zero points follow the mask."""
    parts = [_weights(call, i, i + 6, i + 11) if call.has(i) else None for i in range(2, 7)]
    return embed_layer_norm(replace(call, sources=[*call.sources[:2], *parts, call.sources[7]]))
