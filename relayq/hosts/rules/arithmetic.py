"""Elementwise ops, reductions, norms and changes of type."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from relayq.graph import Node, TensorType, compose, integers
from relayq.graph import build as b
from relayq.graph.rules import Declined
from relayq.hosts.lifting import MOVABLE_TYPES, Call
from relayq.hosts.rules.table import rule


def rule_of_operands(functions: dict[str, Callable[..., Node]]) -> None:
    """Rules for ops that have no attributes."""
    rule(*functions)(lambda call: functions[call.op](*call.args))


rule_of_operands(
    {
        **{op: partial(b.elementwise, op) for op in ("abs", "sqrt", "exp", "log", "sigmoid", "tanh", "erf")},
        "negative": lambda x: b.mul(x, -1.0),
        "rsqrt": lambda x: b.div(1.0, b.elementwise("sqrt", x)),
        "nn.relu": compose.relu,
    }
)


BINARY = {
    "add": "add",
    "subtract": "sub",
    "multiply": "mul",
    "divide": "div",
    "maximum": "max",
    "minimum": "min",
}
OF_INTEGERS = {"mod": "mod", "floor_mod": "floor_mod", "floor_divide": "floor_div"}


@rule(*BINARY, dtypes=MOVABLE_TYPES)
@rule(*OF_INTEGERS, dtypes=integers.TYPES)
def binary(call: Call) -> Node:
    dtype = next(x.dtype for x in call.args if isinstance(x, Node))
    apply = b.elementwise if dtype == "float32" else integers.binary
    return apply((BINARY | OF_INTEGERS)[call.op], *(b.as_node(x, dtype) for x in call.args))


@rule("isnan", "where", dtypes=(*MOVABLE_TYPES, "bool"))
def of_constants(call: Call) -> Node:
    """Frontends check a clip's limits with these. Other ops of constants are folded by compiling them."""
    if not all(isinstance(x, Node) and x.is_const for x in call.args):
        raise Declined
    return b.const(getattr(np, call.op)(*(x.value for x in call.args)))


@rule("power")
def power(call: Call) -> Node:
    x, exponent = map(b.as_node, call.args)
    while exponent.op in ("cast", "reshape", "broadcast"):
        exponent = exponent.inputs[0]
    result = compose.power(x, exponent.value.item()) if exponent.is_const and exponent.size == 1 else None
    if result is None:
        raise Declined
    return result


@rule("nn.leaky_relu", "nn.leakyrelu")
def leaky_relu(call: Call) -> Node:
    return compose.leaky_relu(call.args[0], call["alpha"])


@rule("nn.prelu")
def prelu(call: Call) -> Node:
    x, slopes = call.args
    return compose.leaky_relu(x, compose.along(slopes, call["axis"], x.rank))


@rule("nn.softmax")
def softmax(call: Call) -> Node:
    return compose.softmax(call.args[0], call["axis"])


@rule("nn.dropout")
def dropout(call: Call) -> tuple[Node, Node]:
    """At inference nothing is dropped, and the mask is all ones."""
    x = call.args[0]
    return x, b.broadcast(b.const(1.0, "float32"), x.shape)


@rule("cast", "cast_like", "astype", dtypes=MOVABLE_TYPES)
def cast(call: Call) -> Node:
    return call.args[0]  # The result of every rule is converted to the type of its call.


def reduced_axes(call: Call) -> list[int]:
    rank, axes = call.args[0].rank, call["axis"]
    if axes is None:
        return list(range(rank))
    named = {axis % rank for axis in axes}
    return [axis for axis in range(rank) if (axis in named) != bool(call.get("exclude"))]


@rule("sum", "max", "min", "mean")
def reduce(call: Call) -> Node:
    x, axes = call.args[0], reduced_axes(call)
    return _kept_or_dropped(
        call, compose.mean(x, axes) if call.op == "mean" else b.reduce(call.op, x, axes), axes
    )


def _kept_or_dropped(call: Call, y: Node, axes: Sequence[int]) -> Node:
    kept = [n for axis, n in enumerate(y.shape) if call["keepdims"] or axis not in axes]
    return b.reshape(y, kept or call.shape)


@rule("variance")
def variance(call: Call) -> Node:
    """Relay passes the mean as a second operand."""
    x, axes = call.args[0], reduced_axes(call)
    deviation = b.sub(x, call.args[1] if len(call.args) > 1 else compose.mean(x, axes))
    squares = b.reduce("sum", b.mul(deviation, deviation), axes)
    return _kept_or_dropped(call, b.div(squares, x.size // squares.size - bool(call.get("unbiased"))), axes)


def _scale_and_shift(call: Call) -> tuple[Node, Node]:
    """A norm's gamma and beta, each of which it may have switched off."""
    gamma, beta = call.args[1:3]
    return (
        gamma if call["scale"] else b.const(np.ones(gamma.shape), "float32"),
        beta if call["center"] else b.const(np.zeros(beta.shape), "float32"),
    )


def affine(call: Call, y: Node, axes: Sequence[int]) -> Node:
    """Scale and shift normalized values, by parameters that run along `axes`."""
    shape = [n if axis in {each % y.rank for each in axes} else 1 for axis, n in enumerate(y.shape)]
    gamma, beta = _scale_and_shift(call)
    return b.add(b.mul(y, b.reshape(gamma, shape)), b.reshape(beta, shape))


@rule("nn.batch_norm")
def batch_norm(call: Call) -> tuple[Node, ...]:
    if call.get("training"):
        raise Declined
    x, _, _, average, spread = call.args
    y = compose.batch_norm(x, *_scale_and_shift(call), average, spread, call["epsilon"], call["axis"])
    return y, average, spread


@rule("nn.layer_norm")
def layer_norm(call: Call) -> Node:
    axes = call.get("axes") or [call["axis"]]
    return affine(call, compose.normalize(call.args[0], axes, call["epsilon"]), axes)


@rule("nn.group_norm", "nn.instance_norm")
def group_norm(call: Call) -> Node:
    x = call.args[0]
    channel = call.get("channel_axis", call.get("axis")) % x.rank
    spatial = [axis for axis in range(1, x.rank) if axis != channel]
    if sorted(axis % x.rank for axis in call.get("axes", spatial)) != spatial:
        raise Declined
    if call.op == "nn.instance_norm":
        return affine(call, compose.normalize(x, spatial, call["epsilon"]), [channel])
    first = compose.move_axis(x, channel, 1)
    y = compose.normalize(b.reshape(first, (x.shape[0], call["num_groups"], -1)), [-1], call["epsilon"])
    return affine(call, compose.move_axis(b.reshape(y, first.shape), 1, channel), [channel])


@rule("quantize", "dequantize", "qnn.quantize", "qnn.dequantize", dtypes=MOVABLE_TYPES)
def convert_codes(call: Call) -> Node:
    """A module that was quantized elsewhere keeps its scales."""
    x, *parameters = call.args
    scale, zero = (
        compose.along(each, call["axis"], x.rank) if each.size > 1 else b.reshape(each, ())
        for each in (b.cast(parameter, "float32") for parameter in parameters)
    )
    assert isinstance(call.type, TensorType)
    if call.op.endswith("dequantize"):
        if x.dtype not in b.INT8_TYPES:
            raise Declined
        return b.dequantize(x, scale, zero)
    if call.type.dtype not in b.INT8_TYPES:
        raise Declined
    return b.quantize(x, scale, zero, call.type.dtype).with_attrs(imported=True)
