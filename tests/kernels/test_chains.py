"""Two layers in one kernel give the bits that they give apart."""

import math

import numpy as np
import pytest
from graphs import assert_close, conv, graph_of, random_inputs, requantized
from onnx_models import Net, relative_error, run_onnxruntime

import relayq
from relayq.graph import build as b
from relayq.graph import compose as c
from relayq.graph.ops import evaluate
from relayq.kernels.cpu import attention_chains, chains
from relayq.kernels.jit import compile_graph
from relayq.library import Library


@pytest.mark.parametrize(
    ("samples", "size", "stride", "residual", "bordered"),
    [
        (1, 3, 1, True, False),
        (2, 3, 2, False, True),
        pytest.param(3, 5, 1, True, True, marks=pytest.mark.slow),
    ],
)
def test_a_depthwise_conv_and_its_projection(samples, size, stride, residual, bordered, monkeypatch):
    rng, same = np.random.default_rng(samples), [(size // 2, size // 2)] * 2
    x = b.placeholder("x", (samples, 16 * stride, 19, 40), "uint8")
    wide = requantized(
        rng, conv(rng, x, 40, (size, size), 40, padding=same, strides=[stride] * 2), c.hard_swish
    )
    sums = conv(rng, wide, 24, (1, 1))
    y = requantized(rng, sums, residual=b.placeholder("skip", sums.shape, "uint8") if residual else None)
    graph = graph_of(conv(rng, y, 8, (3, 3), padding=[(1, 1)] * 2) if bordered else y)
    inputs = random_inputs(rng, graph)
    (apart,) = compile_graph(graph)(*inputs)
    monkeypatch.setattr(chains, "LARGE_BYTES", 0)
    monkeypatch.setattr(chains, "LARGE_FOR_PASSES", 0)  # Without VNNI, a pass between them widens the data.
    library = Library(graph, "cpu")
    assert "cpu.depthwise_then_conv" in [kernel["name"] for kernel in library.manifest.kernels.values()]
    np.testing.assert_array_equal(library(*inputs), apart)
    if not bordered:
        assert_close(apart, evaluate(graph, *inputs)[0])


@pytest.mark.slow
def test_pixels_are_measured_and_rounded_in_the_bands_of_their_conv(monkeypatch):
    net = Net()
    x = net.input(2, 48, 20, 21)
    model = net.model(
        net.Conv(
            net.Relu(net.Conv(x, net.weights(96, 48, 1, 1, depth=48))), net.weights(24, 96, 1, 1, depth=96)
        )
    )
    feeds = {x: np.random.default_rng(0).standard_normal((2, 48, 20, 21), "float32")}
    qmod = relayq.quantize(relayq.from_onnx(model))
    chained = relayq.build(qmod)
    assert "cpu.passes_then_conv" in [kernel["name"] for kernel in chained.manifest.kernels.values()]
    monkeypatch.setattr(chains, "MOST_WEIGHT_BYTES", 0)
    np.testing.assert_array_equal(chained(**feeds), relayq.build(qmod)(**feeds))
    assert relative_error(chained(**feeds), run_onnxruntime(model, feeds)[0]) < 0.02


@pytest.mark.slow
@pytest.mark.parametrize(
    ("batch", "tokens", "quantized"), [(1, 131, True), (2, 40, False), ("batch", "tokens", True)]
)
def test_attention_runs_in_bands(batch, tokens, quantized, monkeypatch):
    net = Net()
    x, mask = net.input(batch, tokens, 64), net.input(batch, 1, 1, tokens)
    queries, keys, values = (net.Reshape(net.dense(x, 64, 64), [0, 0, 4, 16]) for _ in range(3))
    scores = net.MatMul(net.Transpose(queries, perm=[0, 2, 1, 3]), net.Transpose(keys, perm=[0, 2, 3, 1]))
    weights = net.Softmax(net.Add(net.Mul(scores, 0.25), mask))
    mixed = net.Transpose(net.MatMul(weights, net.Transpose(values, perm=[0, 2, 1, 3])), perm=[0, 2, 1, 3])
    model, rng = net.model(net.dense(net.Reshape(mixed, [0, 0, 64]), 64, 8)), np.random.default_rng(0)
    mod = relayq.quantize(relayq.from_onnx(model)) if quantized else relayq.from_onnx(model)
    chained = relayq.build(mod)
    assert "cpu.attention_in_bands" in [kernel["name"] for kernel in chained.manifest.kernels.values()]
    monkeypatch.setattr(attention_chains, "FEWEST_TILES", math.inf)
    apart = relayq.build(mod)
    for n, length in [(1, 1), (3, 50)] if batch == "batch" else [(batch, tokens)]:
        feeds = {
            x: rng.standard_normal((n, length, 64), "float32"),
            mask: rng.standard_normal((n, 1, 1, length), "float32"),
        }
        np.testing.assert_array_equal(chained(**feeds), apart(**feeds))
        assert relative_error(chained(**feeds), run_onnxruntime(model, feeds)[0]) < (
            0.04 if quantized else 1e-5
        )
