"""Rules for the stock ops that only Relax has, or spells in its own way."""

import math

import numpy as np

from relayq.graph import LayerInfo, Node, compose, rearrange
from relayq.graph import build as b
from relayq.graph.rules import Declined
from relayq.graph.sizes import most
from relayq.hosts.lifting import Call
from relayq.hosts.rules import movement, rule
from relayq.hosts.rules.arithmetic import rule_of_operands
from relayq.hosts.rules.movement import moves
from relayq.hosts.rules.table import spatially

_SELU_ALPHA, _SELU_SCALE = 1.6732632423543772, 1.0507009873554805
_PAD_MODES = {"constant": "constant", "reflect": "reflect", "replicate": "edge", "circular": "wrap"}

rule_of_operands(
    {
        "square": lambda x: b.mul(x, x),
        "ewise_fma": lambda x, y, z: b.add(b.mul(x, y), z),
        "nn.gelu": compose.gelu,
        "nn.gelu_tanh": lambda x: compose.gelu(x, approximate=True),
        "nn.silu": compose.silu,
        "nn.selu": lambda x: b.mul(compose.elu(x, _SELU_ALPHA), _SELU_SCALE),
    }
)


@rule("matmul")
def matmul(call: Call) -> Node:
    x, y = call.args
    return compose.matmul(x, y, call.info())


@rule("clip")
def clip(call: Call) -> Node:
    return compose.clip(*call.args)


@rule("nn.rms_norm")
def rms_norm(call: Call) -> Node:
    (x, gamma), axes = call.args, call["axes"]
    trailing = [axis % x.rank for axis in axes] == list(range(x.rank - len(axes), x.rank))
    if not (trailing):
        raise Declined
    return b.mul(compose.rms_normalize(x, axes, call["epsilon"]), gamma)


@rule("nn.attention", "nn.attention_bias")
def attention(call: Call) -> Node:
    """Queries, keys and values are `[batch, tokens, heads, depth]`."""
    queries, keys, values = (compose.move_axis(x, 1, 2) for x in call.args[:3])
    if call["window_size"] is not None or queries.shape[1] != keys.shape[1]:
        raise Declined

    def product(x: Node, y: Node) -> Node:
        return compose.matmul(x, y, LayerInfo("matmul", shape=y.shape, precision=call.precision))

    scale = 1 / math.sqrt(queries.shape[-1]) if call["scale"] is None else call["scale"]
    scores = b.mul(product(queries, compose.move_axis(keys, -1, -2)), scale)
    if len(call.args) > 3:
        scores = b.add(scores, call.args[3])
    if call["causal_mask"]:
        rows, columns = scores.shape[-2:]
        ahead = 0 if call["causal_mask"] == "TopLeft" else most(rows - columns, columns - rows)
        last_seen = b.reshape(b.arange(ahead, (rows,), "float32"), (rows, 1))
        scores = b.add(
            scores,
            b.elementwise("select", b.sub(b.arange(0, (columns,), "float32"), last_seen), -np.inf, 0.0),
        )
    return compose.move_axis(product(compose.softmax(scores), values), 1, 2)


@moves("strided_slice")
def strided_slice(call: Call) -> Node:
    _, axes, starts, _, *steps = call.args
    return movement.sliced(call, axes, starts, steps[0] if steps else ())


@moves("nn.pad")
def pad(call: Call) -> Node:
    sides = np.reshape(call["pad_width"], (-1, 2))
    return rearrange.pad(call.args[0], sides, _PAD_MODES[call["pad_mode"]], call["pad_value"])


@moves("image.resize2d", "image.resize3d")
def resize(call: Call) -> Node:
    coordinates = call["coordinate_transformation_mode"]
    return movement.resized(call, coordinates, movement.rounding_of(call, coordinates))


@moves("nn.pixel_shuffle")
def pixel_shuffle(call: Call) -> Node:
    if call.args[0].rank != 4:
        raise Declined
    return spatially(call, lambda x: rearrange.depth_to_space(x, call["upscale_factor"], "CRD"), "NCHW")
