"""Random numbers. Each call of a module draws new ones, and each load of it goes through the same series."""

import math
import zlib
from collections.abc import Sequence

from onnx import helper

from relayq.graph import Node, routines
from relayq.graph import build as b
from relayq.graph.rules import Declined
from relayq.onnx_io.call import INTEGERS, WIDENED, OnnxCall, rule


def _uniform(call: OnnxCall, shape: Sequence[int]) -> Node:
    """A node with no seed has one from its name."""
    seed = zlib.crc32(str(call.attrs.get("seed", call.name)).encode()) >> 1
    return routines.uniform(routines.ticket(call.context.any_input(), seed), shape)


def _as_wanted(call: OnnxCall, x: Node) -> Node:
    given = call.attrs.get("dtype")
    dtype = helper.tensor_dtype_to_np_dtype(given).name if given else call.source(0).dtype
    if dtype not in ("float32", *WIDENED, *INTEGERS):
        raise Declined
    return b.cast(x, dtype)


def _shape(call: OnnxCall) -> Sequence[int]:
    return call.source(0).shape if call.op.endswith("Like") else call.attrs["shape"]


@rule("RandomUniform", "RandomUniformLike", result=None)
def uniform(call: OnnxCall) -> Node:
    low, high = call.attrs["low"], call.attrs["high"]
    return _as_wanted(call, b.add(b.mul(_uniform(call, _shape(call)), high - low), low))


@rule("RandomNormal", "RandomNormalLike", result=None)
def normal(call: OnnxCall) -> Node:
    """Box and Muller's method."""
    shape = _shape(call)
    pairs = _uniform(call, (2, *shape))
    first, second = (b.reshape(b.window_of(pairs, 0, i, 1), shape) for i in (0, 1))
    radius = b.elementwise("sqrt", b.mul(b.elementwise("log", first), -2.0))
    standard = b.mul(radius, b.elementwise("cos", b.mul(second, 2 * math.pi)))
    return _as_wanted(call, b.add(b.mul(standard, call.attrs["scale"]), call.attrs["mean"]))


@rule("Bernoulli", result=None)
def bernoulli(call: OnnxCall) -> Node:
    chance = call.real(0)
    return _as_wanted(call, b.elementwise("select", b.sub(chance, _uniform(call, chance.shape)), 1.0, 0.0))


@rule("Multinomial", result=None)
def multinomial(call: OnnxCall) -> Node:
    """A draw is the number of running totals that lie below a random share of the last."""
    logits = call.real(0)
    samples, classes = logits.shape
    weights = b.elementwise("exp", b.sub(logits, b.reduce("max", logits, [1])))
    totals = b.reshape(routines.running("sum", weights, 1), (samples, 1, classes))
    shares = b.mul(
        _uniform(call, (samples, call.attrs["sample_size"], 1)), b.window_of(totals, 2, classes - 1, 1)
    )
    below = b.reduce("sum", b.elementwise("select", b.sub(shares, totals), 1.0, 0.0), [2])
    return _as_wanted(call, b.reshape(below, below.shape[:2]))
