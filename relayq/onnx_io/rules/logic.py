"""Masks and changes of type. A bool is 0 or 1 in float32 here, so that masking fuses like any arithmetic."""

from collections.abc import Callable

import numpy as np
from onnx import helper

from relayq.graph import Node, compose, integers
from relayq.graph import build as b
from relayq.graph.build import Value
from relayq.graph.rules import Declined
from relayq.onnx_io.call import INTEGERS, WIDENED, OnnxCall, element_type, narrowed, rule


def _select(condition: Node, positive: Value = 1.0, otherwise: Value = 0.0) -> Node:
    return b.elementwise("select", condition, positive, otherwise)


def _differ(x: Node, y: Value) -> Node:
    return _select(b.elementwise("abs", b.sub(x, y)))


def is_nonzero(x: Node) -> Node:
    return b.maximum(_differ(x, 0.0), compose.is_nan(x))


CONNECTIVES: dict[str, Callable[..., Node]] = {
    "Not": lambda x: b.sub(1.0, x),
    "And": b.minimum,
    "Or": b.maximum,
    "Xor": _differ,
    "IsNaN": compose.is_nan,
}
COMPARISONS: dict[str, Callable[[Node, Node], Node]] = {
    "Greater": lambda x, y: _select(b.sub(x, y)),
    "Less": lambda x, y: _select(b.sub(y, x)),
    "Equal": lambda x, y: b.sub(
        1.0, b.maximum(_differ(x, y), b.maximum(compose.is_nan(x), compose.is_nan(y)))
    ),
}


@rule(*CONNECTIVES, result="bool")
def connective(call: OnnxCall) -> Node:
    return CONNECTIVES[call.op](*map(call.real, range(len(call.sources))))


@rule(*COMPARISONS, result="bool")
def comparison(call: OnnxCall) -> Node:
    x, y = call.tensor(0), call.tensor(1)
    if x.dtype in INTEGERS:
        x, y = integers.compare(x, y), b.const(0, "float32")
    return COMPARISONS[call.op](x, y)


@rule("IsInf", result="bool")
def is_infinite(call: OnnxCall) -> Node:
    x, largest = call.real(0), np.finfo("float32").max
    above = _select(b.sub(x, largest), call.attrs["detect_positive"])
    return _select(b.sub(-largest, x), call.attrs["detect_negative"], above)


@rule("Where", result=1)
def where(call: OnnxCall) -> Node:
    return b.select(call.real(0), call.tensor(1), call.tensor(2))


@rule("Cast", "CastLike", result=None)
def cast(call: OnnxCall) -> Node:
    like = call.op == "CastLike"
    dtype = call.source(1).dtype if like else helper.tensor_dtype_to_np_dtype(call.attrs["to"]).name
    if call.source(0).dtype == dtype:
        return call.source(0)
    if call.source(0).is_const:  # only the other operand's type is read
        return call.context.apply("Cast", call.source(0), to=element_type(dtype))
    if dtype not in ("float32", *WIDENED, *INTEGERS):
        raise Declined
    x = call.tensor(0)
    if dtype == "bool":
        return narrowed(is_nonzero(b.cast(x, "float32")), dtype)
    return b.cast(b.cast(x, "float32") if dtype == "float16" else x, dtype)
