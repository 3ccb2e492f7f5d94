"""ONNX Runtime's fused attention, with and without a past. Heads are `[samples, heads, tokens, depth]`."""

import itertools
import math

import numpy as np

from relayq.graph import Node, compose, integers
from relayq.graph import build as b
from relayq.graph.rules import Declined
from relayq.graph.sizes import most
from relayq.onnx_io.call import OnnxCall, rule
from relayq.onnx_io.rules.contrib import DOMAIN, part_info, plus

HIDDEN = np.finfo("float32").min


def _in_heads(x: Node, heads: int) -> Node:
    return (
        x
        if x.rank == 4
        else compose.move_axis(b.reshape(x, (*x.shape[:2], heads, x.shape[2] // heads)), 1, 2)
    )


def _joined(heads: Node) -> Node:
    samples, count, tokens, depth = heads.shape
    return b.reshape(compose.move_axis(heads, 1, 2), (samples, tokens, count * depth))


def _cut(x: Node, widths: list[int]) -> list[Node]:
    return [b.slice_axis(x, -1, *ends) for ends in itertools.pairwise([0, *itertools.accumulate(widths)])]


def _scores(call: OnnxCall, queries: Node, keys: Node) -> Node:
    keys, scale = compose.move_axis(keys, -1, -2), call.attrs.get("scale") or 1 / math.sqrt(queries.shape[-1])
    return b.mul(compose.matmul(queries, keys, part_info(call, "scores", "matmul", keys)), scale)


def _mixed(call: OnnxCall, scores: Node, values: Node) -> Node:
    return compose.matmul(compose.softmax(scores), values, part_info(call, "values", "matmul", values))


@rule(f"{DOMAIN}Attention")
def attention(call: OnnxCall) -> list[Node]:
    x, weights, bias, mask, past, score_bias = range(6)
    if call.attrs.get("do_rotary") or call.attrs.get("past_present_share_buffer"):
        raise Declined
    product = compose.matmul(call.real(x), call.real(weights), call.info("dense", call.source(weights)))
    parts = _cut(
        plus(product, call.optional(bias)), call.attrs.get("qkv_hidden_sizes") or [product.shape[-1] // 3] * 3
    )
    queries, *pair = (_in_heads(part, call.attrs["num_heads"]) for part in parts)
    if call.has(past):
        earlier = (
            b.reshape(b.window_of(call.real(past), 0, i, 1), call.source(past).shape[1:]) for i in (0, 1)
        )
        pair = [b.concat(both, 2) for both in zip(earlier, pair, strict=True)]
    present = [b.concat([b.with_rank(each, 5) for each in pair], 0)] if any(call.wanted[1:]) else []
    return [_attend(call, [queries, *pair], mask, score_bias), *present]


@rule(f"{DOMAIN}MultiHeadAttention")
def multi_head_attention(call: OnnxCall) -> list[Node]:
    bias, mask, score_bias, past_keys, past_values, past_length = range(3, 9)
    if call.has(past_length) or any(call.wanted[3:]) or not all(map(call.has, range(3))):
        raise Declined
    operands = list(map(call.real, range(3)))
    if call.has(bias):  # Keys and values that come in heads have had theirs.
        widths = [x.shape[-1] * (x.shape[1] if x.rank == 4 else 1) for x in operands]
        operands = [
            b.add(x, own) if x.rank == 3 else x
            for x, own in zip(operands, _cut(call.real(bias), widths), strict=True)
        ]
    queries, *pair = (_in_heads(x, call.attrs["num_heads"]) for x in operands)
    if call.has(past_keys):
        pair = [b.concat([call.real(i), x], 2) for i, x in zip((past_keys, past_values), pair, strict=True)]
    return [_attend(call, [queries, *pair], mask, score_bias, call.has(past_keys)), *pair]


def _attend(call: OnnxCall, operands: list[Node], mask: int, score_bias: int, has_past: bool = True) -> Node:
    """The operands are the queries, keys and values. The numbers are of inputs."""
    queries, keys, values = operands
    scores = plus(_scores(call, queries, keys), call.optional(score_bias))
    if call.has(mask):
        hidden = call.attrs.get("mask_filter_value", -10000.0)
        scores = b.add(scores, b.elementwise("select", _visible(call.tensor(mask), scores), 0.0, hidden))
    if call.attrs.get("unidirectional"):
        rows, columns = scores.shape[-2:]
        own_places = compose.along(b.arange(columns - rows if has_past else 0, (rows,), "float32"), 0, 2)
        is_later = b.sub(b.arange(0, (columns,), "float32"), own_places)
        scores = b.add(scores, b.elementwise("select", is_later, HIDDEN, 0.0))
    return _joined(_mixed(call, scores, values))


def _visible(mask: Node, scores: Node) -> Node:
    """Positive for the keys that may be seen. The mask has each sample's length, or a 1 for each such key."""
    samples, _, _, keys = scores.shape
    if mask.shape == (samples,):
        return integers.compare(b.reshape(mask, (samples, 1, 1, 1)), b.arange(0, (keys,), mask.dtype))
    if mask.rank not in (2, 3):
        raise Declined
    return b.cast(b.reshape(mask, (mask.shape[0], 1, -1, mask.shape[-1])), "float32")


def _rotated(x: Node, positions: Node, cosines: Node, sines: Node, interleaved: bool) -> Node:
    """`positions` are `[samples or 1, tokens]`. The tables cover half of the channels that turn."""
    half = cosines.shape[1]
    cos, sin = (
        b.reshape(b.gather(table, positions), (positions.shape[0], 1, -1, half)) for table in (cosines, sines)
    )
    cuts = [(0, 2 * half, 2), (1, 2 * half, 2)] if interleaved else [(0, half), (half, 2 * half)]
    first, second = (b.slice_axis(x, -1, *cut) for cut in cuts)
    turned = [b.sub(b.mul(first, cos), b.mul(second, sin)), b.add(b.mul(first, sin), b.mul(second, cos))]
    if interleaved:
        turned = [
            b.reshape(b.concat([b.reshape(y, (*y.shape, 1)) for y in turned], -1), (*x.shape[:-1], 2 * half))
        ]
    return b.concat([*turned, b.slice_axis(x, -1, 2 * half, None)], -1)


@rule(f"{DOMAIN}RotaryEmbedding")
def rotary(call: OnnxCall) -> Node:
    x, positions, cosines = call.real(0), call.tensor(1), call.real(2)
    if call.attrs.get("is_packed_batching") or call.attrs.get("scale", 1) != 1:
        raise Declined
    heads = _in_heads(x, call.attrs.get("num_heads") or max(x.shape[-1] // (2 * cosines.shape[1]), 1))
    if positions.rank == 1:  # the first token's
        positions = b.with_rank(
            b.integer("iadd", b.arange(0, heads.shape[2:3], positions.dtype), positions), 2
        )
    y = _rotated(heads, positions, cosines, call.real(3), call.attrs.get("interleaved", False))
    return y if x.rank == 4 else _joined(y)


@rule(f"{DOMAIN}GroupQueryAttention")
def grouped_attention(call: OnnxCall) -> list[Node]:
    """The heads of a group are stacked as rows, so that keys and values are never repeated."""
    past_keys, past_values, last_places, total, cosines, sines = range(3, 9)
    known = {
        "num_heads",
        "kv_num_heads",
        "scale",
        "softcap",
        "do_rotary",
        "rotary_interleaved",
        "local_window_size",
    }
    has_others = any(
        value > 0 for name, value in call.attrs.items() if name not in known and isinstance(value, int)
    )
    if has_others or any(map(call.has, range(sines + 1, len(call.sources)))):
        raise Declined
    counts = [call.attrs["num_heads"], *[call.attrs["kv_num_heads"]] * 2]
    depth = call.source(0).shape[-1] // (counts[0] if call.has(1) else sum(counts))
    parts = list(map(call.real, range(3))) if call.has(1) else _cut(call.real(0), [n * depth for n in counts])
    queries, keys, values = map(_in_heads, parts, counts)
    (samples, heads, tokens, _), (length,) = queries.shape, call.extents(total)

    # A first prompt starts at place 0, and is padded at its end. Later tokens end at each sample's last
    # place.
    last = b.reshape(b.cast(call.tensor(last_places), "float32"), (samples, 1))
    start = b.elementwise("select", b.as_node(length - tokens), b.sub(last, tokens - 1), 0.0)
    places = b.add(b.broadcast(start, (samples, 1)), b.arange(0, (tokens,), "float32"))
    if call.attrs.get("do_rotary"):
        tables, interleaved = (
            (call.real(cosines), call.real(sines)),
            call.attrs.get("rotary_interleaved", False),
        )
        queries, keys = (_rotated(x, b.cast(places, "int32"), *tables, interleaved) for x in (queries, keys))
    keys, values = (
        _cached(call.optional(i), x, places, length) for i, x in ((past_keys, keys), (past_values, values))
    )

    stacked = (samples, counts[1], heads // counts[1] * tokens, -1)
    scores = b.reshape(_scores(call, b.reshape(queries, stacked), keys), (samples, heads, tokens, -1))
    if cap := call.attrs.get("softcap"):
        scores = b.mul(b.elementwise("tanh", b.div(scores, cap)), cap)
    age = b.sub(b.reshape(places, (samples, 1, tokens, 1)), b.arange(0, keys.shape[2:3], "float32"))
    window = call.attrs.get("local_window_size", -1)
    is_seen = b.minimum(b.add(age, 1.0), b.sub(window, age)) if window > 0 else b.add(age, 1.0)
    scores = b.reshape(b.add(scores, b.elementwise("select", is_seen, 0.0, HIDDEN)), stacked)
    return [_joined(b.reshape(_mixed(call, scores, values), (samples, heads, tokens, depth))), keys, values]


def _cached(past: Node | None, new: Node, places: Node, length: int) -> Node:
    """The past, made as long as `length` if it is shorter, with the new tokens at their places."""
    samples, heads, tokens, depth = new.shape
    if past is None:
        return b.pad(new, [(0, 0), (0, 0), (0, most(length - tokens, 0)), (0, 0)])
    room = b.pad(past, [(0, 0), (0, 0), (0, most(length - past.shape[2], 0)), (0, 0)])
    by_head = b.broadcast(b.reshape(b.cast(places, "int32"), (samples, 1, tokens)), (samples, heads, tokens))
    rows = (
        b.reshape(x, (samples * heads, *shape))
        for x, shape in ((room, room.shape[2:]), (by_head, (tokens, 1)), (new, (tokens, depth)))
    )
    table, indices, updates = rows
    return b.reshape(b.scatter(table, indices, updates), room.shape)
