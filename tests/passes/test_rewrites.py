"""Simplifying, fusing and realizing never change what a graph computes."""

import numpy as np
import pytest
from graphs import assert_close, conv, graph_of, random_array, random_inputs

from relayq.graph import Window, codec
from relayq.graph import build as b
from relayq.graph import compose as c
from relayq.graph.ops import evaluate
from relayq.passes.fuse import fuse
from relayq.passes.realize import realize
from relayq.passes.simplify import simplify

pytestmark = pytest.mark.hostless


def parameter(rng, x, low, high):
    """A constant that varies along no axis, or along one."""
    axis = rng.integers(-1, x.rank)
    return rng.uniform(low, high, [n if i == axis else 1 for i, n in enumerate(x.shape)])


def rounded(rng, x):
    scale, zero = 2.0 ** np.rint(parameter(rng, x, -6, -4)), np.rint(parameter(rng, x, 100, 127))
    return b.dequantize(b.quantize(x, scale, zero), scale, zero)


def window_for(rng, x):
    size = [int(rng.integers(1, min(n, 3) + 1)) for n in x.shape[1:-1]]
    return {
        "size": size,
        "strides": rng.integers(1, 3, len(size)).tolist(),
        "padding": [(k // 2, k // 3) for k in size],
    }


def reshaped(rng, x):
    shape = [*x.shape, 1]
    axis = int(rng.integers(x.rank))
    merged = shape[axis] * shape[axis + 1]
    factor = int(rng.choice([n for n in range(1, merged + 1) if merged % n == 0]))
    shape[axis : axis + 2] = [factor, merged // factor]
    return b.reshape(x, [*[n for n in shape if n > 1][:4], -1] if rng.random() < 0.5 else [*shape[:4], -1])


def sliced(rng, x):
    axis = int(rng.integers(x.rank))
    return b.slice_axis(x, axis, int(rng.integers(x.shape[axis])), None, int(rng.choice([1, 1, 2, -1])))


def combined(rng, x, earlier):
    partners = [y for y in earlier if y.shape == x.shape]
    return b.elementwise(
        str(rng.choice(["add", "sub", "mul", "max"])), x, partners[rng.integers(len(partners))]
    )


def joined(rng, x, earlier):
    partners = [y for y in earlier if y.shape == x.shape]
    return b.concat([partners[rng.integers(len(partners))], x], int(rng.integers(x.rank)))


def convolved(rng, x):
    data = c.channels_last(x)
    return c.channels_first(b.mul(conv(rng, data, int(rng.integers(1, 5)), **window_for(rng, data)), 0.3))


def pooled(rng, x):
    data = c.channels_last(x)
    return c.channels_first(
        (c.max_pool, c.average_pool)[rng.integers(2)](data, Window.of(**window_for(rng, data)))
    )


UNARY = [
    *(rounded, reshaped, sliced, convolved, pooled),
    lambda rng, x: b.transpose(x, rng.permutation(x.rank)),
    lambda rng, x: b.pad(
        x, rng.integers(0, 2, (x.rank, 2)) * rng.integers(0, 2, (x.rank, 1)), rng.choice([0, 0, 1])
    ),
    lambda rng, x: b.elementwise(
        str(rng.choice(["add", "sub", "mul", "max", "min"])), x, parameter(rng, x, -2, 2)
    ),
    lambda rng, x: b.div(x, parameter(rng, x, 0.5, 2)),
    lambda rng, x: (c.relu, c.silu, c.hard_swish)[rng.integers(3)](x),
    lambda rng, x: c.softmax(x, int(rng.integers(x.rank))),
    lambda rng, x: b.sub(x, c.mean(x, rng.integers(0, x.rank, 2).tolist())),
    lambda rng, x: b.reduce("max", x, [int(rng.integers(x.rank))]),
    lambda rng, x: b.gather(x, b.const(rng.integers(-1, 1, 3)), int(rng.integers(x.rank))),
]


def random_graph(rng):
    nodes = [b.placeholder("x", rng.integers(1, 6, 4))]
    for _ in range(rng.integers(3, 14)):
        x = nodes[-1] if rng.random() < 0.8 else nodes[rng.integers(len(nodes))]
        if rng.random() < 0.25:
            y = (combined, combined, joined)[rng.integers(3)](rng, x, nodes)
        else:
            y = UNARY[0 if rng.random() < 0.15 else rng.integers(len(UNARY))](rng, x)
        nodes += [y] * (y.rank > 1 and y.size < 20_000)
    return graph_of(nodes[-1], nodes[rng.integers(len(nodes))])


def off_the_boundaries(graph, inputs):
    """Whether no value is about to be rounded from so near halfway that either way would be right."""
    for node in graph.nodes:
        if node.op == "quantize":
            x, scale, _ = evaluate(graph.with_outputs(node.inputs), *inputs)
            steps = x.astype("float64") / scale
            if (np.abs(steps % 1 - 0.5)[np.abs(steps) < 256] < 1e-4).any():
                return False
    return True


@pytest.mark.parametrize("batch", range(10))
def test_random_graphs_keep_their_values(batch):
    compared = 0
    for seed in range(30 * batch, 30 * batch + 30):
        rng = np.random.default_rng(seed)
        graph = random_graph(rng)
        inputs, simple = random_inputs(rng, graph), simplify(graph)
        if off_the_boundaries(graph, inputs):
            compared += 1
            for rewritten in (simple, fuse(simple)):
                for found, expected in zip(
                    evaluate(rewritten, *inputs), evaluate(graph, *inputs), strict=True
                ):
                    assert_close(found, expected, 1e-5)
    assert compared >= 20


def layers_of(graph):
    return [node.attrs["layer"] for node in graph.nodes if node.op == "layer"]


def simulated_conv(rng, x, filters, size, groups=1, weight_zero=0, dtype="int8", **window):
    codes = random_array(rng, (filters, *size, x.shape[-1] // groups), dtype)
    scale = rng.uniform(0.001, 0.002, (filters, *[1] * (x.rank - 1)))
    return b.conv(x, b.dequantize(b.const(codes), scale, weight_zero), Window.of(size, **window), groups)


@pytest.mark.parametrize(
    ("scale_shape", "zero_shape", "groups", "weights"),
    [
        ((), (), 1, {}),
        ((), (6,), 2, {}),
        ((6,), (6,), 6, {}),
        ((2, 1, 1, 1), (2, 1, 1, 6), 1, {}),
        ((), (), 1, {"weight_zero": 120, "dtype": "uint8"}),
        ((), (6,), 3, {"weight_zero": -5}),
    ],
)
@pytest.mark.parametrize("constant", [True, False])
def test_scales_and_zero_points_factor_out_of_integer_convs(
    scale_shape, zero_shape, groups, weights, constant
):
    rng = np.random.default_rng(0)
    given = [rng.uniform(0.01, 0.03, scale_shape), np.rint(rng.uniform(50, 200, zero_shape))]
    given = [np.asarray(value, "float32") for value in given]
    parameters = given if constant else [b.placeholder(f"p{i}", x.shape) for i, x in enumerate(given)]
    x = b.dequantize(b.placeholder("x", (2, 5, 5, 6), "uint8"), *parameters)
    graph = graph_of(simulated_conv(rng, x, 6, (3, 3), groups, padding=[(1, 2), (2, 0)], **weights))
    inputs = [random_array(rng, x.shape, "uint8"), *([] if constant else given)]
    real = realize(graph)
    assert_close(evaluate(real, *inputs)[0], evaluate(graph, *inputs)[0])
    convs = [layer for layer in layers_of(real) if layer.core and layer.core.op == "conv"]
    assert {layer.dtype(layer.arguments[0]) for layer in convs} == {"uint8"}
    assert max(node.size for node in real.nodes if node.is_const) < graph.outputs[0].size


def test_a_residual_layer_is_one_kernel_with_two_multiply_adds():
    rng = np.random.default_rng(0)
    x = b.dequantize(b.placeholder("x", (1, 4, 4, 8), "uint8"), 0.02, 128)
    y = b.add(b.add(simulated_conv(rng, x, 8, (1, 1)), rng.normal(size=8)), x)
    graph = graph_of(b.quantize(c.relu(y), rng.uniform(0.01, 0.02, 8), 0))
    real, inputs = realize(graph), random_inputs(rng, graph)
    (layer,) = layers_of(real)
    assert sorted(step.op for step in layer.program if step.op not in ("load", "cast")) == [
        "core",
        "fma",
        "fma",
        "narrow",
    ]
    assert_close(evaluate(real, *inputs)[0], evaluate(graph, *inputs)[0])
    assert codec.loads(codec.dumps(layer)) == layer


def test_a_huge_mask_does_not_swallow_the_scores():
    scores, mask = b.placeholder("scores", (2, 8)), b.placeholder("mask", (2, 8), "int32")
    graph = graph_of(b.add(scores, b.mul(b.sub(1.0, b.cast(mask, "float32")), np.finfo("float32").min)))
    inputs = [random_array(np.random.default_rng(0), (2, 8)), np.ones((2, 8), "int32")]
    np.testing.assert_array_equal(evaluate(fuse(simplify(graph)), *inputs)[0], inputs[0])


def test_transposes_between_convs_cancel_and_batch_norms_fold():
    rng = np.random.default_rng(0)
    x = b.placeholder("x", (1, 4, 6, 6))
    for _ in range(3):
        y = c.channels_first(conv(rng, c.channels_last(x), 4, (3, 3), padding=[(1, 1)] * 2))
        statistics = [b.const(rng.uniform(0.5, 1, 4), "float32") for _ in range(4)]
        x = c.relu(b.add(c.batch_norm(y, *statistics, 1e-5, 1), x))
    ops = [node.op for node in simplify(graph_of(x)).nodes]
    assert (ops.count("transpose"), ops.count("mul")) == (2, 0)


@pytest.mark.parametrize(("scale", "divisor"), [(0.02, -0.7), (-0.02, 1.0)])
def test_a_max_pool_of_negated_codes_takes_the_largest_value(scale, divisor):
    x = b.dequantize(b.placeholder("x", (1, 4, 4, 2), "uint8"), [scale], 100)
    graph = graph_of(c.max_pool(b.div(x, divisor), Window.of((2, 2))))
    inputs = random_inputs(np.random.default_rng(0), graph)
    assert_close(evaluate(simplify(graph), *inputs)[0], evaluate(graph, *inputs)[0])
