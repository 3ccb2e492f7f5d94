"""The fused ops of ONNX Runtime's own domain, against ONNX Runtime."""

import numpy as np
import onnx
import pytest
from onnx_models import Net, random_feeds, relative_error, run_onnxruntime

import relayq

WIDTH = 32


def vector(net, length=WIDTH):
    return net.weights(length, depth=1)


def attention(net, x, mask, **attrs):
    return net.Attention(
        x, net.weights(WIDTH, 3 * WIDTH, depth=WIDTH), vector(net, 3 * WIDTH), mask, num_heads=4, **attrs
    )


def embeddings(net, x, mask):
    tables = [net.weights(rows, WIDTH, depth=1) for rows in (9, 12, 2)]
    ids = net.input(2, 6, dtype="int32")
    y, lengths = net.EmbedLayerNormalization(ids, mask, *tables, vector(net), vector(net), mask, outputs=2)
    return attention(net, y, lengths)


CASES = {
    "attention": attention,
    "causal attention": lambda net, x, mask: attention(net, x, "", unidirectional=1, scale=0.3),
    "heads": lambda net, x, mask: net.MultiHeadAttention(x, x, x, vector(net, 3 * WIDTH), mask, num_heads=2),
    "embeddings": embeddings,
    "skip and norm": lambda net, x, mask: net.SkipLayerNormalization(x, x, *(vector(net) for _ in range(3))),
    "skip and rms": lambda net, x, mask: net.SkipSimplifiedLayerNormalization(
        x, x, vector(net), epsilon=1e-5
    ),
    "gelus": lambda net, x, mask: net.QuickGelu(
        net.FastGelu(net.BiasGelu(net.Gelu(x), vector(net)), vector(net))
    ),
    "product": lambda net, x, mask: net.FusedMatMul(x, x, transB=1, alpha=0.5),
}


def model_and_feeds(name):
    net = Net()
    return as_model(net, CASES[name](net, net.input(2, 6, WIDTH), net.input(2, 6, dtype="int32")))


def as_model(net, output):
    for node in net.nodes:
        node.domain = "com.microsoft"
    opsets = [onnx.helper.make_opsetid("", 17), onnx.helper.make_opsetid("com.microsoft", 1)]
    results = [onnx.helper.make_tensor_value_info(output, onnx.TensorProto.FLOAT, None)]
    graph = onnx.helper.make_graph(net.nodes, "net", net.inputs, results, net.initializers)
    model = onnx.helper.make_model(graph, opset_imports=opsets, ir_version=8)
    return model, {**random_feeds(model)[0], "x1": np.int32(np.arange(6) < [[6], [3]])}


@pytest.mark.parametrize("name", CASES)
def test_in_float(name):
    model, feeds = model_and_feeds(name)
    found = relayq.build(relayq.from_onnx(model))(**feeds)
    np.testing.assert_allclose(found, run_onnxruntime(model, feeds)[0], atol=2e-5)


@pytest.mark.slow
def test_the_layers_inside_are_quantized():
    model, feeds = model_and_feeds("embeddings")
    qmod = relayq.quantize(relayq.from_onnx(model))
    assert [row.precision for row in relayq.layers(qmod)] == ["int8"] * 5
    assert relative_error(relayq.build(qmod)(**feeds), run_onnxruntime(model, feeds)[0]) < 0.05


def test_quantized_embeddings():
    net, rng = Net(), np.random.default_rng(0)
    ids, mask = (net.input(2, 6, dtype="int32") for _ in range(2))
    codes = [
        rng.integers(0, 256, shape, "uint8") for shape in ((9, WIDTH), (12, WIDTH), (2, WIDTH), WIDTH, WIDTH)
    ]
    scales, zeros = rng.uniform(0.005, 0.02, 5).astype("float32"), rng.integers(100, 150, 5, "uint8")
    output, _ = net.QEmbedLayerNormalization(
        ids, mask, *codes, mask, *map(np.array, scales), *map(np.array, zeros), epsilon=1e-5, outputs=2
    )
    model, feeds = as_model(net, output)
    found = relayq.build(relayq.from_onnx(model))(**feeds)
    np.testing.assert_allclose(found, run_onnxruntime(model, feeds)[0], atol=2e-5)
