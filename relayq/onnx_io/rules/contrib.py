"""The fused ops of ONNX Runtime's own domain, which its transformer optimizer writes."""

from dataclasses import replace

import numpy as np

from relayq.graph import LayerInfo, Node, compose
from relayq.graph import build as b
from relayq.graph.rules import Declined
from relayq.onnx_io.call import OnnxCall, rule
from relayq.onnx_io.rules.layers import conv, gemm, layer_product

DOMAIN = "com.microsoft."


def plus(x: Node, *others: Node | None) -> Node:
    for other in filter(None, others):
        x = b.add(x, other)
    return x


def part_info(call: OnnxCall, part: str, op: str, weights: Node) -> LayerInfo:
    return replace(call.info(op, weights), name=f"{call.name}/{part}")


@rule(f"{DOMAIN}Gelu", f"{DOMAIN}BiasGelu", f"{DOMAIN}FastGelu")
def gelu(call: OnnxCall) -> Node:
    return compose.gelu(plus(call.real(0), call.optional(1)), approximate=call.op == "FastGelu")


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
        total = plus(call.real(0), call.optional(3), call.real(1))
        y = b.mul(compose.rms_normalize(total, [-1], epsilon), call.real(2))
    else:
        total = plus(call.real(0), call.optional(4), call.real(1))
        y = plus(b.mul(compose.normalize(total, [-1], epsilon), call.real(2)), call.optional(3))
    return [y, y, y, total]


@rule("SimplifiedLayerNormalization")
def simplified_layer_norm(call: OnnxCall) -> Node:
    """ONNX Runtime puts it in ONNX's domain, which does not define it."""
    call.only_first_output()
    x = call.real(0)
    axes = range(call.attrs.get("axis", -1) % x.rank, x.rank)
    return b.mul(compose.rms_normalize(x, axes, call.attrs.get("epsilon", 1e-5)), call.real(1))


@rule(f"{DOMAIN}FusedConv", f"{DOMAIN}FusedGemm")
def fused_layer(call: OnnxCall) -> Node:
    attrs = {name: value for name, value in call.attrs.items() if not name.startswith("activation")}
    defaults = {"auto_pad": "NOTSET", "group": 1, "alpha": 1.0, "beta": 1.0, "transA": 0, "transB": 0}
    layer = replace(call, attrs=defaults | attrs)
    y = plus(conv(layer) if call.op == "FusedConv" else gemm(layer), call.optional(3))
    activation, parameters = call.attrs["activation"], call.attrs.get("activation_params", [])
    if activation == "Clip":
        return compose.clip(y, *parameters)
    named = {
        name: call.attrs[key] for name in ("alpha", "beta") if (key := f"activation_{name}") in call.attrs
    }
    return call.context.apply(
        activation, y, **dict(zip(("alpha", "beta"), parameters, strict=False)), **named
    )


@rule(f"{DOMAIN}EmbedLayerNormalization", result=None)
def embed_layer_norm(call: OnnxCall) -> list[Node]:
    """The normalized embeddings, each sample's length by its mask, and the embeddings before the norm."""
    ids, segments, words, places, kinds, gamma, beta, mask, positions = range(9)
    samples, tokens = call.source(ids).shape

    def looked_up(table: int, indices: Node, part: str) -> Node:
        rows = b.gather(call.real(table), indices)
        return rows.with_attrs(info=part_info(call, part, "embedding", call.source(table)))

    if call.has(positions):
        placed = looked_up(places, call.tensor(positions), "positions")
    else:
        placed = b.slice_axis(call.real(places), 0, 0, tokens)
    total = b.add(looked_up(words, call.tensor(ids), "words"), placed)
    if call.has(segments):
        total = b.add(total, looked_up(kinds, call.tensor(segments), "segments"))
    normalized = compose.normalize(total, [-1], call.attrs.get("epsilon", 1e-12))
    y = b.add(b.mul(normalized, call.real(gamma)), call.real(beta))
    lengths = compose.filled((samples,), np.int32(0))
    if call.has(mask):
        lengths = b.cast(
            b.reshape(b.reduce("sum", b.cast(call.tensor(mask), "float32"), [1]), (-1,)), "int32"
        )
    dtype = call.source(words).dtype
    return [b.cast(y, dtype), lengths, b.cast(total, dtype)]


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
