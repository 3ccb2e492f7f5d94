"""The fused ops of ONNX Runtime's own domain, which its transformer optimizer writes."""

import math
from dataclasses import replace

import numpy as np

from relayq.graph import LayerInfo, Node, compose, integers
from relayq.graph import build as b
from relayq.graph.rules import Declined
from relayq.onnx_io.call import OnnxCall, rule
from relayq.onnx_io.rules.layers import layer_product

DOMAIN = "com.microsoft."


def _plus(x: Node, *others: Node | None) -> Node:
    for other in filter(None, others):
        x = b.add(x, other)
    return x


def _named(call: OnnxCall, part: str, op: str, weights: Node) -> LayerInfo:
    return replace(call.info(op, weights), name=f"{call.name}/{part}")


@rule(f"{DOMAIN}Gelu", f"{DOMAIN}BiasGelu", f"{DOMAIN}FastGelu")
def gelu(call: OnnxCall) -> Node:
    return compose.gelu(_plus(call.real(0), call.optional(1)), approximate=call.op == "FastGelu")


@rule(f"{DOMAIN}QuickGelu")
def quick_gelu(call: OnnxCall) -> Node:
    x = call.real(0)
    return b.mul(x, b.elementwise("sigmoid", b.mul(x, call.attrs.get("alpha", 1.702))))


@rule(f"{DOMAIN}SkipLayerNormalization", f"{DOMAIN}SkipSimplifiedLayerNormalization")
def skip_layer_norm(call: OnnxCall) -> list[Node]:
    """Its second and third results are statistics for training. The fourth is the sum before the norm."""
    if any(call.wanted[1:3]):
        raise Declined
    epsilon = call.attrs.get("epsilon", 1e-12)
    if "Simplified" in call.op:
        total = _plus(call.real(0), call.optional(3), call.real(1))
        y = b.mul(compose.rms_normalize(total, [-1], epsilon), call.real(2))
    else:
        total = _plus(call.real(0), call.optional(4), call.real(1))
        y = _plus(b.mul(compose.normalize(total, [-1], epsilon), call.real(2)), call.optional(3))
    return [y, y, y, total]


@rule(f"{DOMAIN}EmbedLayerNormalization", result=None)
def embed_layer_norm(call: OnnxCall) -> list[Node]:
    """The normalized embeddings, each sample's length by its mask, and the embeddings before the norm."""
    ids, segments, words, places, kinds, gamma, beta, mask, positions = range(9)
    samples, tokens = call.source(ids).shape

    def looked_up(table: int, indices: Node, part: str) -> Node:
        rows = b.gather(call.real(table), indices)
        return rows.with_attrs(info=_named(call, part, "embedding", call.source(table)))

    if call.has(positions):
        placed = looked_up(places, call.tensor(positions), "positions")
    else:
        placed = b.slice_axis(call.real(places), 0, 0, tokens)
    total = b.add(looked_up(words, call.tensor(ids), "words"), placed)
    if call.has(segments):
        total = b.add(total, looked_up(kinds, call.tensor(segments), "segments"))
    normalized = compose.normalize(total, [-1], call.attrs.get("epsilon", 1e-12))
    y = b.add(b.mul(normalized, call.real(gamma)), call.real(beta))
    lengths = b.const(np.zeros(samples, "int32"))
    if call.has(mask):
        lengths = b.cast(
            b.reshape(b.reduce("sum", b.cast(call.tensor(mask), "float32"), [1]), (-1,)), "int32"
        )
    dtype = call.source(words).dtype
    return [b.cast(y, dtype), lengths, b.cast(total, dtype)]


@rule(f"{DOMAIN}Attention")
def attention(call: OnnxCall) -> Node:
    x, weights, bias, mask, past, score_bias = range(6)
    call.only_first_output()
    if call.has(past) or call.attrs.get("do_rotary"):
        raise Declined
    projected = _plus(
        compose.matmul(call.real(x), call.real(weights), call.info("dense", call.source(weights))),
        call.optional(bias),
    )
    widths = call.attrs.get("qkv_hidden_sizes") or [projected.shape[-1] // 3] * 3
    ends = np.cumsum(widths).tolist()
    operands = [
        b.slice_axis(projected, -1, end - width, end) for end, width in zip(ends, widths, strict=True)
    ]
    return _attend(call, operands, mask, score_bias)


@rule(f"{DOMAIN}MultiHeadAttention")
def multi_head_attention(call: OnnxCall) -> Node:
    bias, mask, score_bias, past = range(3, 7)
    call.only_first_output()
    if call.has(past) or not all(call.has(i) and call.source(i).rank == 3 for i in range(3)):
        raise Declined
    operands, start = [], 0
    for x in map(call.real, range(3)):
        own_bias = b.slice_axis(call.real(bias), 0, start, start + x.shape[-1]) if call.has(bias) else None
        operands.append(_plus(x, own_bias))
        start += x.shape[-1]
    return _attend(call, operands, mask, score_bias)


def _attend(call: OnnxCall, operands: list[Node], mask: int, score_bias: int) -> Node:
    """Queries, keys and values are `[samples, tokens, heads * depth]`. The numbers are of inputs."""
    heads = call.attrs["num_heads"]
    queries, keys, values = (
        compose.move_axis(b.reshape(x, (*x.shape[:2], heads, -1)), 1, 2) for x in operands
    )
    keys = compose.move_axis(keys, -1, -2)
    scale = call.attrs.get("scale") or 1 / math.sqrt(queries.shape[-1])
    scores = b.mul(compose.matmul(queries, keys, _named(call, "scores", "matmul", keys)), scale)
    scores = _plus(scores, call.optional(score_bias))
    if call.has(mask):
        hidden = call.attrs.get("mask_filter_value", -10000.0)
        scores = b.add(scores, b.elementwise("select", _visible(call.tensor(mask), scores), 0.0, hidden))
    if call.attrs.get("unidirectional"):
        scores = b.add(
            scores, np.where(np.tri(scores.shape[-2], scores.shape[-1]), 0, np.finfo("float32").min)
        )
    mixed = compose.matmul(compose.softmax(scores), values, _named(call, "values", "matmul", values))
    return b.reshape(compose.move_axis(mixed, 1, 2), (*operands[0].shape[:2], -1))


def _visible(mask: Node, scores: Node) -> Node:
    """Positive for the keys that may be seen. The mask has each sample's length, or a 1 for each such key."""
    samples, _, _, keys = scores.shape
    if mask.shape == (samples,):
        return integers.compare(b.reshape(mask, (samples, 1, 1, 1)), b.const(np.arange(keys), mask.dtype))
    if mask.rank not in (2, 3):
        raise Declined
    return b.cast(b.reshape(mask, (mask.shape[0], 1, -1, mask.shape[-1])), "float32")


@rule(f"{DOMAIN}FusedMatMul")
def fused_matmul(call: OnnxCall) -> Node:
    if call.attrs.get("transBatchA") or call.attrs.get("transBatchB"):
        raise Declined
    x, y = (
        compose.move_axis(call.real(i), -1, -2)
        if call.attrs.get(flag) and call.source(i).rank > 1
        else call.real(i)
        for i, flag in enumerate(("transA", "transB"))
    )
    return b.mul(layer_product(call, x, y), call.attrs.get("alpha", 1.0))
