"""ONNX models whose course or sizes depend on their data, each with calls that take it different ways."""

import numpy as np
from onnx import TensorProto
from onnx_models import Net


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype("float32")


def branching():
    """The second arm holds a further branch. Each sees inputs of another size than the first does."""
    net, first, second, inner, plain = (Net(prefix=x) for x in ("", "first_", "second_", "inner_", "plain_"))
    x, mode = net.input(1, 8, 6, 6, name="x"), net.input(dtype="int64", name="mode")
    shared = net.Relu(net.conv(x, 8, 16, 3, 3, pads=[1] * 4))
    small = first.conv(first.Mul(shared, 2.0), 16, 8, 1, 1)
    hidden = second.Relu(second.conv(second.Mul(shared, 0.5), 16, 8, 1, 1))
    arms = inner.graph(inner.conv(inner.Sqrt(hidden), 8, 8, 1, 1)), plain.graph(plain.Neg(hidden))
    nested = second.If(second.Equal(mode, 1), then_branch=arms[0], else_branch=arms[1])
    model = net.model(
        net.If(net.Equal(mode, 0), then_branch=first.graph(small), else_branch=second.graph(nested))
    )
    modes = [(0, 0.01), (1, 10), (2, 10)] * 16
    return model, [
        {"x": normal(1, 8, 6, 6, seed=i) * gain, "mode": np.array(n)} for i, (n, gain) in enumerate(modes)
    ]


def arms_of_two_sizes():
    net, first, second = (Net(prefix=x) for x in ("", "first_", "second_"))
    x = net.input(3, 8, name="x")
    arms = first.graph(first.dense(x, 8, 5)), second.graph(second.Concat(x, x, axis=0))
    y = net.If(net.Greater(net.ReduceSum(x, keepdims=0), 0.0), then_branch=arms[0], else_branch=arms[1])
    return net.model(net.Tanh(y)), [{"x": normal(3, 8, seed=i)} for i in range(6)]


def looping():
    """It stops once its state has shrunk enough, or after six turns."""
    net, body = Net(), Net(prefix="body_")
    _, _, state = body.input(dtype="int64"), body.input(dtype="bool"), body.input(2, 8)
    shrunk = body.Mul(body.dense(state, 8, 8), 0.4)
    again = body.Greater(body.ReduceMax(shrunk, keepdims=0), 0.5)
    graph = body.graph(again, shrunk, body.Neg(shrunk))
    results = net.Loop(np.array(6), np.array(True), net.input(2, 8, name="x"), body=graph, outputs=2)
    return net.model(*results), [{"x": normal(2, 8, seed=i) * 4.0**i} for i in range(7)]


def scanning():
    net, body = Net(), Net(prefix="body_")
    state = body.Tanh(body.Add(body.dense(body.input(2, 8), 8, 8), body.input(2, 8)))
    options = {
        "num_scan_inputs": 1,
        "scan_input_axes": [1],
        "scan_input_directions": [1],
        "scan_output_axes": [2],
    }
    graph = body.graph(state, body.Identity(state))
    results = net.Scan(np.zeros((2, 8)), net.input(2, 4, 8, name="x"), body=graph, outputs=2, **options)
    return net.model(*results), [{"x": normal(2, 4, 8, seed=i)} for i in range(3)]


def detecting():
    """A threshold, suppression, and a second stage on the boxes that are left. Some calls have none."""
    net = Net()
    features = net.Relu(net.conv(net.input(1, 3, 12, 12, name="x"), 3, 16, 3, 3, pads=[1] * 4))
    rows = net.Transpose(net.Reshape(net.conv(features, 16, 5, 1, 1), [5, -1]))
    scores = net.Gather(rows, np.array(4), axis=1)
    likely = net.Compress(rows, net.Greater(scores, 0.5), axis=0)
    corners, sides, score = net.Split(likely, [2, 2, 1], axis=1, outputs=3)
    starts = net.Mul(net.Sigmoid(corners), 6.0)
    boxes = net.Concat(starts, net.Add(starts, net.Mul(net.Sigmoid(sides), 6.0)), axis=1)
    by_class = net.Unsqueeze(net.Transpose(score), [0])
    kept = net.NonMaxSuppression(net.Unsqueeze(boxes, [0]), by_class, [10], [0.3])
    sample, chosen = (net.Gather(kept, np.array(i), axis=1) for i in (0, 2))
    found = net.Gather(boxes, chosen)
    crops = net.RoiAlign(features, found, sample, output_height=2, output_width=2, sampling_ratio=2)
    model = net.model(found, net.dense(net.Flatten(crops), 64, 4))
    return model, [{"x": normal(1, 3, 12, 12, seed=i) * (i % 4 != 1)} for i in range(24)]


def speaking():
    """As in speech synthesis, each token is repeated for as long as the model says."""
    net = Net()
    tokens = net.Tanh(net.dense(net.input("tokens", 16, name="x"), 16, 32))
    durations = net.Ceil(net.Exp(net.dense(tokens, 32, 1)))
    ends = net.CumSum(net.Squeeze(durations, [1]), np.array(0))
    length = net.ReduceMax(net.Cast(ends, to=TensorProto.INT64), keepdims=0)
    frames = net.Unsqueeze(net.Cast(net.Range(np.array(0), length, np.array(1)), to=TensorProto.FLOAT), [1])
    owners = net.ReduceSum(net.Cast(net.LessOrEqual(ends, frames), to=TensorProto.INT64), [1], keepdims=0)
    model = net.model(net.dense(net.Relu(net.dense(net.Gather(tokens, owners), 32, 32)), 32, 4))
    return model, [{"x": normal(1 + 2 * i, 16)} for i in range(24)]


def selecting():
    net = Net()
    x, k = net.input(3, "width", name="x"), net.input(1, dtype="int64", name="k")
    whole = net.Round(x)
    results = [
        net.NonZero(net.Relu(x)),
        *net.TopK(whole, k, outputs=2),
        *net.TopK(net.Cast(whole, to=TensorProto.INT64), [2], axis=0, largest=0, outputs=2),
        *net.Unique(whole, sorted=0, outputs=4),
        *net.Unique(net.Sign(x), axis=1, outputs=4),
        net.Slice(x, net.Neg(k), [99], [1]),
        net.Expand(net.ReduceMin(x), net.Concat([2], k, axis=0)),
        net.CumSum(x, np.array(1), exclusive=1, reverse=1),
    ]
    calls = [{"x": normal(3, n), "k": np.array([k])} for n, k in ((1, 1), (9, 4), (40, 40), (33, 7))]
    return net.model(*results), [*calls, {"x": -np.ones((3, 2), "float32"), "k": np.array([2])}]


def noisy(seed=1.0):
    net = Net()
    y = net.dense(net.input(50, 8, name="x"), 8, 64)
    gauss = net.RandomNormalLike(y, mean=3.0, scale=2.0, seed=seed)
    return net.model(
        gauss, net.RandomUniform(shape=[4000], low=-1.0, high=0.0), net.dense(net.Add(y, gauss), 64, 4)
    )


MODELS = (branching, arms_of_two_sizes, looping, scanning, detecting, speaking, selecting)


def assert_same_results(found, expected):
    found = found if isinstance(found, tuple) else [found]
    for actual, wanted in zip(found, expected, strict=True):
        assert (actual.shape, actual.dtype) == (wanted.shape, wanted.dtype)
        np.testing.assert_allclose(actual, wanted, rtol=1e-4, atol=1e-5 * np.abs(wanted).max(initial=1))
