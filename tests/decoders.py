"""Small decoders with seeded weights, spelled as optimum exports them, and ONNX Runtime as their judge."""

import json

import numpy as np
import onnx
from onnx import helper
from onnx_models import Net, run_onnxruntime

VOCABULARY, POSITIONS, DEPTH = 96, 300, 16
WORDS = ["<unk>", "<end>", "<user>", *(f"w{n}" for n in range(3, VOCABULARY))]


def _heads(net, x, heads):
    return net.Transpose(net.Reshape(x, [0, 0, heads, DEPTH]), perm=[0, 2, 1, 3])


def _rotated(net, x, angles):
    first, second = net.Split(x, axis=-1, outputs=2)
    turned = net.Concat(net.Neg(second), first, axis=-1)
    return net.Add(net.Mul(x, net.Cos(angles)), net.Mul(turned, net.Sin(angles)))


def _repeated(net, x, groups, heads):
    spread = net.Expand(net.Unsqueeze(x, [2]), [1, 1, heads // groups, 1, 1])
    return net.Reshape(spread, net.Concat(net.Shape(x, end=1), [heads], net.Shape(x, start=2), axis=0))


def _attended(net, queries, keys, values, heads, bias=None):
    scores = net.Mul(net.MatMul(queries, net.Transpose(keys, perm=[0, 1, 3, 2])), DEPTH**-0.5)
    mixed = net.MatMul(net.Softmax(net.Add(scores, bias) if bias else scores, axis=-1), values)
    joined = net.Reshape(net.Transpose(mixed, perm=[0, 2, 1, 3]), [0, 0, heads * DEPTH])
    return net.dense(joined, heads * DEPTH, heads * DEPTH)


def _bias(net, ids, mask, causal):
    total, new = (net.Gather(net.Shape(x), 1) for x in (mask, ids))
    is_seen = net.Cast(net.Unsqueeze(mask, [1, 2]), to=onnx.TensorProto.BOOL)
    if causal:
        queries = net.Unsqueeze(net.Range(net.Sub(total, new), total, 1), [1])
        is_seen = net.And(is_seen, net.LessOrEqual(net.Range(0, total, 1), queries))
    return net.Where(is_seen, 0.0, np.finfo("float32").min)


def _named(net, results):
    net.nodes += [helper.make_node("Identity", [value], [name]) for name, value in results.items()]
    return list(results)


def decoder(heads=4, groups=2, rotary=True, causal=True, layers=2):
    """Without `rotary` it has a table of positions."""
    net, width, results = Net(), heads * DEPTH, {}
    ids = net.input("batch", "new", dtype="int64", name="input_ids")
    mask = net.input("batch", "past + new", dtype="int64", name="attention_mask")
    positions = net.input("batch", "new", dtype="int64", name="position_ids")
    x, bias = net.Gather(net.weights(VOCABULARY, width, depth=1), ids), _bias(net, ids, mask, causal)
    if rotary:
        places = net.Unsqueeze(net.Cast(positions, to=onnx.TensorProto.FLOAT), [1, 3])
        angles = net.Mul(places, np.tile(0.5 ** np.arange(DEPTH // 2), 2))
    else:
        x = net.Add(x, net.Gather(net.weights(POSITIONS, width, depth=1), positions))
    for layer in range(layers):
        normal = net.LayerNormalization(x, np.ones(width))
        queries, *new = (_heads(net, net.dense(normal, width, n * DEPTH), n) for n in (heads, groups, groups))
        if rotary:
            queries, new[0] = _rotated(net, queries, angles), _rotated(net, new[0], angles)
        whole = []
        for part, added in zip(("key", "value"), new, strict=True):
            past = net.input("batch", groups, "past", DEPTH, name=f"past_key_values.{layer}.{part}")
            present = results[f"present.{layer}.{part}"] = net.Concat(past, added, axis=2)
            whole.append(_repeated(net, present, groups, heads) if groups < heads else present)
        x = net.Add(x, _attended(net, queries, *whole, heads, bias))
        x = net.Add(x, net.dense(net.Relu(net.dense(x, width, 2 * width)), 2 * width, width))
    logits = net.MatMul(net.LayerNormalization(x, np.ones(width)), net.weights(width, VOCABULARY, depth=8))
    return net.model(*_named(net, {"logits": logits, **results}))


def merged_decoder(heads=2):
    """One layer, which also attends to an encoder's result. An `If` picks the arm of a first call."""
    outer, width = Net(), heads * DEPTH
    ids = outer.input("batch", "new", dtype="int64", name="input_ids")
    encoded = outer.input("batch", "encoded", width, name="encoder_hidden_states")
    names = [f"0.{side}.{part}" for side in ("decoder", "encoder") for part in ("key", "value")]
    pasts = [
        outer.input(
            "batch", heads, "past" if "decoder" in name else "encoded", DEPTH, name=f"past_key_values.{name}"
        )
        for name in names
    ]

    def arm(has_past):
        net = Net(prefix=f"arm{has_past}")
        net.rng = np.random.default_rng(0)
        x = net.Gather(net.weights(VOCABULARY, width, depth=1), ids)
        queries, *own = (_heads(net, net.dense(x, width, width), heads) for _ in range(3))
        held = [_heads(net, net.dense(encoded, width, width), heads) for _ in range(2)]
        if has_past:
            own, held = [net.Concat(*pair, axis=2) for pair in zip(pasts[:2], own, strict=True)], pasts[2:]
        total, new = net.Gather(net.Shape(own[0]), 2), net.Gather(net.Shape(ids), 1)
        is_seen = net.LessOrEqual(
            net.Range(0, total, 1), net.Unsqueeze(net.Range(net.Sub(total, new), total, 1), [1])
        )
        x = net.Add(x, _attended(net, queries, *own, heads, net.Where(is_seen, 0.0, -np.inf)))
        x = net.Add(x, _attended(net, _heads(net, net.dense(x, width, width), heads), *held, heads))
        passed = [net.Identity(np.zeros((0, heads, 1, DEPTH))) for _ in held] if has_past else held
        return net.graph(net.dense(x, width, VOCABULARY), *own, *passed)

    switch = outer.input(1, dtype="bool", name="use_cache_branch")
    results = outer.If(switch, then_branch=arm(True), else_branch=arm(False), outputs=5)
    return outer.model(
        *_named(outer, dict(zip(["logits", *(f"present.{x}" for x in names)], results, strict=True)))
    )


def first_feeds(model, ids, **given):
    """The inputs of a call with an empty past."""
    mask = given.get("attention_mask", np.ones_like(ids))
    known = {"input_ids": ids, "attention_mask": mask, "position_ids": np.maximum(mask.cumsum(1) - 1, 0)}
    known |= {"use_cache_branch": np.array([False]), **given}

    def empty(value):
        return np.zeros((len(ids), value.type.tensor_type.shape.dim[1].dim_value, 0, DEPTH), "float32")

    return {x.name: known[x.name] if x.name in known else empty(x) for x in model.graph.input}


def exact_logits(model, ids, **given):
    return run_onnxruntime(model, first_feeds(model, ids, **given))[0]


def tokens(*shape, seed=0):
    return np.random.default_rng(seed).integers(3, VOCABULARY, shape)


def save_with_tokenizer(model, folder):
    """Returns the model's path. Each of `WORDS` is a token, and the first three are special."""
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    files = {
        "tokenizer.json": {
            "version": "1.0",
            "added_tokens": [
                {"id": n, "content": x, "special": True, **flags} for n, x in enumerate(WORDS[:3])
            ],
            "pre_tokenizer": {"type": "WhitespaceSplit"},
            "model": {
                "type": "WordLevel",
                "vocab": {x: n for n, x in enumerate(WORDS)},
                "unk_token": WORDS[0],
            },
        },
        "tokenizer_config.json": {"chat_template": "<user> {{ messages[0].content }} w9"},
        "config.json": {"eos_token_id": 1, "max_position_embeddings": POSITIONS},
    }
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    onnx.save(model, folder / "model.onnx")
    return folder / "model.onnx"
