"""Elementwise arithmetic, reductions and normalizations."""

import math
from collections.abc import Callable
from functools import partial, reduce

import numpy as np

from relayq.graph import Node, Window, compose, integers, ordering
from relayq.graph import build as b
from relayq.graph.conditions import require_at_least
from relayq.graph.rules import Declined
from relayq.graph.sizes import bounds
from relayq.onnx_io.call import INTEGERS, OnnxCall, rule

BINARY = {"Add": "add", "Sub": "sub", "Mul": "mul", "Div": "div", "Sum": "add", "Max": "max", "Min": "min"}
REDUCTIONS = {
    "ReduceSum": "sum",
    "ReduceMax": "max",
    "ReduceMin": "min",
    "ReduceMean": "mean",
    "ReduceProd": "product",
}


def _mish(x: Node) -> Node:
    """`tanh(log(1 + e))` is `n / (n + 2)` for `n = e (e + 2)`, and is 1 in float32 beyond x = 20."""
    e = b.elementwise("exp", b.minimum(x, 20.0))
    n = b.mul(e, b.add(e, 2.0))
    return b.mul(x, b.div(n, b.add(n, 2.0)))


# Each takes the operand and the node's attributes.
UNARY: dict[str, Callable[..., Node]] = {
    **{
        op: partial(b.elementwise, op.lower())
        for op in ("Abs", "Sqrt", "Exp", "Sigmoid", "Tanh", "Erf", "Round", "Log", "Sin", "Cos")
    },
    "Neg": lambda x: b.mul(x, -1.0),
    "Reciprocal": lambda x: b.div(1.0, x),
    "Floor": compose.floor,
    "Ceil": compose.ceiling,
    "Mish": _mish,
    "Log1p": compose.log1p,
    "Expm1": compose.expm1,
    "Softplus": compose.softplus,
    "Sign": lambda x: b.elementwise("select", x, 1.0, b.elementwise("select", b.mul(x, -1.0), -1.0, x)),
    "Relu": compose.relu,
    "LeakyRelu": lambda x, alpha: compose.leaky_relu(x, alpha),
    "Elu": compose.elu,
    "Selu": lambda x, alpha, gamma: b.mul(compose.elu(x, alpha), gamma),
    "HardSigmoid": compose.hard_sigmoid,
    "HardSwish": compose.hard_swish,
    "Gelu": lambda x, approximate: compose.gelu(x, approximate == "tanh"),
}


@rule(*UNARY)
def unary(call: OnnxCall) -> Node:
    if call.op in ("Neg", "Abs") and call.source(0).dtype in INTEGERS:
        x = call.tensor(0)
        negated = integers.binary("sub", b.const(0, x.dtype), x)
        return negated if call.op == "Neg" else b.select(integers.compare(x, b.const(0, x.dtype)), x, negated)
    return UNARY[call.op](call.real(0), **call.attrs)


@rule(*BINARY)
def binary(call: OnnxCall) -> Node:
    operands = [call.tensor(i) for i in range(len(call.sources))]
    if "axis" in call.attrs:  # before opset 7, the second operand started at this axis
        x, y = operands
        operands[1] = b.reshape(y, y.shape + (1,) * (x.rank - y.rank - call.attrs["axis"] % x.rank))
    apply = integers.binary if operands[0].dtype in INTEGERS else b.elementwise
    return reduce(partial(apply, BINARY[call.op]), operands)


@rule("Mod")
def remainder(call: OnnxCall) -> Node:
    dtype = call.source(0).dtype
    if dtype in INTEGERS:
        return integers.binary("mod" if call.attrs["fmod"] else "floor_mod", call.tensor(0), call.tensor(1))
    if call.attrs["fmod"] or "float" not in dtype:
        raise Declined
    apply, x, y = call.context.apply, call.source(0), call.source(1)
    truncated = apply("Mod", x, y, fmod=1)
    signs_differ = apply("Less", apply("Mul", truncated, apply("Sign", y)), b.const(0, dtype))
    return apply("Where", signs_differ, apply("Add", truncated, y), truncated)


@rule("Mean")
def average(call: OnnxCall) -> Node:
    return b.div(reduce(b.add, map(call.real, range(len(call.sources)))), len(call.sources))


@rule("Pow")
def power(call: OnnxCall) -> Node:
    x, exponent = call.real(0), call.source(1)
    if (
        exponent.is_const
        and exponent.size == 1
        and (result := compose.power(x, float(exponent.value.item())))
    ):
        return b.with_rank(result, max(exponent.rank, x.rank))
    return compose.any_power(x, b.cast(call.tensor(1), "float32"))


@rule("Clip")
def clip(call: OnnxCall) -> Node:
    x = call.tensor(0)
    apply = integers.binary if x.dtype in INTEGERS else b.elementwise
    for position, name, op in ((1, "min", "max"), (2, "max", "min")):
        if call.has(position):
            x = apply(op, x, call.tensor(position))
        elif abs(call.attrs.get(name, math.inf)) < np.finfo("float32").max:
            x = apply(op, x, b.const(call.attrs[name], x.dtype))
    return x


@rule("PRelu")
def prelu(call: OnnxCall) -> Node:
    x, slope = call.real(0), call.real(1)
    return compose.leaky_relu(x, compose.along(slope, 1, x.rank) if call.opset < 7 and x.rank > 1 else slope)


@rule(*REDUCTIONS)
def reduction(call: OnnxCall) -> Node:
    kind, axes = REDUCTIONS[call.op], call.ints(1, "axes")
    x = call.real(0) if kind == "mean" else call.tensor(0)
    if not axes and not call.attrs.get("noop_with_empty_axes"):
        axes = list(range(x.rank))
    y = compose.mean(x, axes) if kind == "mean" else ordering.reduced(kind, x, axes)
    if call.source(0).dtype == "bool":  # Over no elements, an extreme is infinite.
        y = compose.clip(y, 0.0, 1.0)
    dropped = () if call.attrs["keepdims"] else [axis % x.rank for axis in axes]
    return b.reshape(y, [n for axis, n in enumerate(y.shape) if axis not in dropped])


@rule("CumSum", "CumProd")
def running_total(call: OnnxCall) -> Node:
    kind, (axis,) = "sum" if call.op == "CumSum" else "product", call.ints(1)
    return ordering.running(kind, call.tensor(0), axis, call.attrs["exclusive"], call.attrs["reverse"])


@rule("ArgMax", "ArgMin", result=None)
def arg_extreme(call: OnnxCall) -> Node:
    x = b.cast(call.tensor(0), "float32") if call.source(0).dtype in b.INT8_TYPES else call.real(0)
    axis, last = call.attrs["axis"] % x.rank, bool(call.attrs.get("select_last_index"))
    if bounds(x.shape[axis])[0] > integers.EXACT_IN_FLOAT32:
        raise Declined
    require_at_least(integers.EXACT_IN_FLOAT32, x.shape[axis])
    places = integers.arg_extreme(call.op[3:].lower(), x, axis, last)
    return places if call.attrs["keepdims"] else b.reshape(places, x.shape[:axis] + x.shape[axis + 1 :])


@rule("LRN")
def local_response(call: OnnxCall) -> Node:
    x, size = compose.channels_last(call.real(0)), call.attrs["size"]
    squares = b.reshape(b.mul(x, x), (-1, x.shape[-1], 1))
    totals = b.reshape(
        b.pool("sum", squares, Window.of([size], padding=[((size - 1) // 2, size // 2)])), x.shape
    )
    level = b.add(b.mul(totals, call.attrs["alpha"] / size), call.attrs["bias"])
    gain = b.elementwise("exp", b.mul(b.elementwise("log", level), -call.attrs["beta"]))
    return compose.channels_first(b.mul(x, gain))


@rule("LpNormalization")
def lp_normalize(call: OnnxCall) -> Node:
    """A vector of zeros stays as it is."""
    x, axes = call.real(0), [call.attrs["axis"]]
    if call.attrs["p"] == 1:
        norm = b.reduce("sum", b.elementwise("abs", x), axes)
    else:
        norm = b.elementwise("sqrt", b.reduce("sum", b.mul(x, x), axes))
    return b.div(x, b.elementwise("select", norm, norm, 1.0))


def _hardmax(x: Node, axis: int) -> Node:
    places = compose.along(b.arange(0, (x.shape[axis],), "float32"), axis, x.rank)
    distance = b.elementwise("abs", b.sub(b.cast(integers.arg_extreme("max", x, axis), "float32"), places))
    return b.elementwise("select", distance, 0.0, 1.0)


ALONG_AN_AXIS = {"Softmax": compose.softmax, "LogSoftmax": compose.log_softmax, "Hardmax": _hardmax}


@rule(*ALONG_AN_AXIS)
def softmax(call: OnnxCall) -> Node:
    """Before opset 13, all the axes from `axis` on count as one."""
    x, function = call.real(0), ALONG_AN_AXIS[call.op]
    axis = call.attrs["axis"] % x.rank
    if call.opset >= 13:
        return function(x, axis)
    return b.reshape(function(b.reshape(x, (*x.shape[:axis], -1)), axis), x.shape)


@rule("BatchNormalization")
def batch_norm(call: OnnxCall) -> Node:
    # Before opset 14, a node in training mode is one that has the statistics as further outputs.
    if call.attrs.get("training_mode") or len(call.wanted) > 1 or not call.attrs.get("spatial", 1):
        raise Declined
    x, gamma, beta, mean, variance = map(call.real, range(5))
    return compose.batch_norm(x, gamma, beta, mean, variance, call.attrs["epsilon"], axis=1)


@rule("LayerNormalization", "RMSNormalization")
def layer_norm(call: OnnxCall) -> Node:
    call.only_first_output()
    x = call.real(0)
    normalize = compose.normalize if call.op == "LayerNormalization" else compose.rms_normalize
    y = b.mul(normalize(x, range(call.attrs["axis"] % x.rank, x.rank), call.attrs["epsilon"]), call.real(1))
    return b.add(y, call.real(2)) if call.has(2) else y


@rule("InstanceNormalization", "GroupNormalization")
def group_norm(call: OnnxCall) -> Node:
    x = call.real(0)
    samples, channels = x.shape[:2]
    groups = call.attrs.get("num_groups", channels)
    grouped = x if groups == channels else b.reshape(x, (samples, groups, -1))
    y = b.reshape(compose.normalize(grouped, range(2, grouped.rank), call.attrs["epsilon"]), x.shape)

    def by_channel(vector: Node) -> Node:
        """Opset 18 has one value a group."""
        repeated = b.broadcast(b.reshape(vector, (-1, 1)), (vector.size, channels // vector.size))
        return compose.along(repeated, 1, x.rank)

    return b.add(b.mul(y, by_channel(call.real(1))), by_channel(call.real(2)))
