"""Rules for Relay's QNN ops, and for the integer ops that TVM's frontends put between them.

Sums are exact. Codes are rescaled in float32, so a value on a rounding boundary may fall a step from TVM's.
"""

from dataclasses import replace

from relayq.graph import Node, TensorType, compose, integer_layers
from relayq.graph import build as b
from relayq.graph.rules import Declined
from relayq.hosts.lifting import MOVABLE_TYPES, Call
from relayq.hosts.rules import rule
from relayq.hosts.rules.layers import conv_by


def _parameter(x: Node, dtype: str, axis: int = -1, rank: int = 1) -> Node:
    x = b.cast(x, dtype)
    return compose.along(x, axis, rank) if x.size > 1 else b.reshape(x, ())


def _as_stock(call: Call) -> Call:
    """The layer without its grids."""
    if any(x.dtype not in b.INT8_TYPES for x in call.args[:2]) or call.args[2].size > 1:
        raise Declined
    return replace(call, op=call.op.replace("qnn.", "nn."), args=call.args[:2], precision="int8")


@rule("qnn.conv2d", dtypes=MOVABLE_TYPES)
def conv(call: Call) -> Node:
    zero, weight_zero = (_parameter(x, "int32") for x in call.args[2:4])
    return conv_by(
        _as_stock(call), lambda x, weights, *rest: integer_layers.conv(x, zero, weights, weight_zero, *rest)
    )


@rule("qnn.dense", "qnn.batch_matmul", dtypes=MOVABLE_TYPES)
def matmul(call: Call) -> Node:
    (x, weights), (zero, weight_zero) = call.args[:2], (_parameter(x, "int32") for x in call.args[2:4])
    return integer_layers.matmul(
        x, zero, compose.move_axis(weights, -1, -2), weight_zero, _as_stock(call).info()
    )


def _real(x: Node, scale: Node, zero: Node, axis: int = -1) -> Node:
    scale, zero = (_parameter(each, "float32", axis, x.rank) for each in (scale, zero))
    if x.dtype in b.INT8_TYPES:
        return b.dequantize(x, scale, zero)
    return b.mul(b.sub(b.cast(x, "float32"), zero), scale)


def _codes(call: Call, y: Node, scale: Node, zero: Node) -> Node:
    assert isinstance(call.type, TensorType)
    scale, zero = (_parameter(each, "float32") for each in (scale, zero))
    if call.type.dtype in b.INT8_TYPES:
        return b.quantize(y, scale, zero, call.type.dtype)
    return b.add(b.elementwise("round", b.div(y, scale)), zero)


@rule("qnn.requantize", dtypes=MOVABLE_TYPES)
def requantize(call: Call) -> Node:
    return _codes(call, _real(*call.args[:3], call["axis"]), *call.args[3:])  # type: ignore[call-arg]


@rule("qnn.add", "qnn.subtract", "qnn.mul", dtypes=MOVABLE_TYPES)
def binary(call: Call) -> Node:
    x, y, x_scale, x_zero, y_scale, y_zero, scale, zero = call.args
    operands = _real(x, x_scale, x_zero, call["lhs_axis"]), _real(y, y_scale, y_zero, call["rhs_axis"])
    return _codes(call, b.elementwise(call.op.removeprefix("qnn.")[:3], *operands), scale, zero)


@rule("qnn.concatenate", dtypes=MOVABLE_TYPES)
def concat(call: Call) -> Node:
    pieces, scales, zeros, scale, zero = call.args
    return _codes(call, b.concat(list(map(_real, pieces, scales, zeros)), call["axis"]), scale, zero)


_CURVES = {
    **{
        op: lambda x, op=op: b.elementwise(op, x)
        for op in ("sigmoid", "tanh", "exp", "sqrt", "log", "erf", "abs")
    },
    "hardswish": compose.hard_swish,
}


@rule(*(f"qnn.{op}" for op in _CURVES), dtypes=MOVABLE_TYPES)
def curve(call: Call) -> Node:
    x, scale, zero, *grid = call.args
    return _codes(call, _CURVES[call.op.removeprefix("qnn.")](_real(x, scale, zero)), *grid)
