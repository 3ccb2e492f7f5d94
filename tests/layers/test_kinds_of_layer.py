"""Every kind of layer, from ONNX to int8 kernels on each target, against ONNX Runtime in float."""

import numpy as np
import onnx
import pytest
from networks import (
    NETWORKS,
    TARGETS,
    compiled,
    model_of,
    outputs_of,
    recurrent,
    segmenter,
    speech,
    transformer,
)
from onnx_models import Net, operator_cases, random_feeds, relative_error, run_onnxruntime

import relayq
from relayq import hosts
from relayq.graph.node import post_order
from relayq.graph.ops import evaluate


def assert_close(library, feeds, expected, tolerance):
    for actual, wanted in zip(outputs_of(library, feeds), expected, strict=True):
        assert relative_error(actual, wanted) < tolerance


@pytest.mark.slow
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("network", NETWORKS)
def test_network_runs_in_int8(network, target):
    model = model_of(network)
    feeds, *dataset = random_feeds(model, 17)
    layers, library = compiled(model, dataset if target == "cpu" else None, target)
    assert {row.precision for row in layers} == {"int8"}
    assert_close(library, feeds, run_onnxruntime(model, feeds), 0.04)


@pytest.mark.slow
@pytest.mark.parametrize("op", ["Conv", "ConvTranspose", "Gemm", "MatMul", "GRU", "LSTM"])
def test_onnx_operator_cases_match_within_quantization_error(op, subtests):
    for name, (model, feeds, expected) in operator_cases(op).items():
        if not all(x.size for x in feeds.values()):
            continue
        with subtests.test(name):
            layers, library = compiled(model, None, "cpu")
            assert {row.precision for row in layers} == {"int8"}
            assert_close(library, feeds, expected, 0.05)


def test_the_transformer_has_a_row_for_its_table_and_for_each_product():
    ops = [row.op for row in relayq.layers(relayq.from_onnx(model_of(transformer)))]
    assert sorted(ops) == [*["dense"] * 6, "embedding", "matmul", "matmul"]


def test_attention_spread_over_many_keys_survives_one_sharp_row():
    """On a grid that holds the sharp row's probability of 1, those of 1/512 would round to nothing."""
    net = Net()
    model = net.model(net.MatMul(net.Softmax(net.input(2, 4, 512)), net.input(2, 512, 8)))
    (feeds,) = random_feeds(model)
    feeds["x0"][0, 0, 0], feeds["x1"] = 30, feeds["x1"] + 2
    with relayq.qconfig(guard=False):
        mod = relayq.quantize(relayq.from_onnx(model), dataset=[feeds])
    assert [row.precision for row in relayq.layers(mod)] == ["int8"]
    (actual,) = evaluate(hosts.current().lift(mod), *feeds.values())
    assert relative_error(actual, run_onnxruntime(model, feeds)[0]) < 0.01


@pytest.mark.slow
def test_a_recurrent_module_does_not_grow_with_its_steps(tmp_path):
    sizes = []
    for steps in (20, 500):
        model = model_of(recurrent, steps=steps, samples=1, width=16)
        (feeds,) = random_feeds(model)
        _, library = compiled(model, None, "cpu")
        assert_close(library, feeds, run_onnxruntime(model, feeds), 0.03)
        library.export_library(tmp_path / "model.so")
        sizes.append((tmp_path / "model.so").stat().st_size)
    assert sizes[1] < 1.2 * sizes[0]


@pytest.mark.slow
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("skipped", [[], ["gru0"]], ids=["int8", "float"])
def test_a_scan_kernel_follows_its_reference(skipped, target):
    """With lengths, a state far outside [-1, 1], and rows that no vector width divides."""
    net = Net()
    weights = net.weights(1, 21, 5, depth=5), net.weights(1, 21, 7, depth=7), net.weights(1, 42)
    x, lengths, state = net.input(4, 1, 5), net.input(1, dtype="int32"), net.input(1, 1, 7)
    model = net.model(*net.GRU(x, *weights, lengths, state, outputs=2, hidden_size=7, direction="reverse"))
    feeds = random_feeds(model)[0] | {lengths: np.int32([3])}
    feeds[state] *= 5
    with relayq.qconfig(skip_layers=skipped):
        mod = relayq.quantize(relayq.from_onnx(model))
    library = relayq.build(mod, target)
    assert {row.precision for row in relayq.layers(mod)} == {"float32" if skipped else "int8"}
    assert_close(library, feeds, evaluate(hosts.current().lift(mod), *feeds.values()), 1e-4)
    assert_close(library, feeds, run_onnxruntime(model, feeds), 1e-5 if skipped else 0.03)


def test_ops_of_the_host_pass_bools_and_several_results():
    net = Net()
    x, wanted = net.input(2, 6), net.input(2, 6, dtype="bool")
    values, indices = net.TopK(net.Where(wanted, x, -9.0), [2], outputs=2)
    model = net.model(net.Greater(values, 0.5), indices)
    (feeds,) = random_feeds(model)
    results = relayq.build(relayq.from_onnx(model))(**feeds)
    for actual, expected in zip(results, run_onnxruntime(model, feeds), strict=True):
        np.testing.assert_array_equal(actual, expected, strict=True)


@pytest.mark.parametrize(("op", "message"), [("Det", "not supported"), ("Unheard", "not supported")])
def test_ops_that_cannot_be_compiled_are_named(op, message):
    net = Net()
    with pytest.raises(relayq.RelayqError, match=f"'{op.lower()}0'.*{message}"):
        relayq.from_onnx(net.model(getattr(net, op)(net.input(2, 3))))


def with_weights_behind_casts(model):
    for tensor in list(model.graph.initializer):
        if tensor.data_type == onnx.TensorProto.FLOAT and len(tensor.dims) > 1:
            name, half = tensor.name, onnx.numpy_helper.to_array(tensor).astype("float16")
            tensor.CopyFrom(onnx.numpy_helper.from_array(half, f"{name}_half"))
            model.graph.node.insert(0, onnx.helper.make_node("Cast", [tensor.name], [name], to=1))
    return model


@pytest.mark.slow
def test_the_three_forms_of_float16_quantize_alike():
    def network(net):
        x = net.Relu(net.conv(net.input(1, 4, 6, 6), 4, 8, 3, 3))
        return [net.dense(net.Flatten(net.MaxPool(x, kernel_shape=[2, 2])), 72, 5)]

    half = model_of(network, "float16")
    (feeds,) = random_feeds(half)
    results = []
    for model in (half, model_of(network), with_weights_behind_casts(model_of(network))):
        dtype = "float16" if model is half else "float32"
        layers, library = compiled(model, None, "cpu")
        assert [row.precision for row in layers] == ["int8", "int8"]
        results.append(library(feeds["x0"].astype(dtype)))
        assert results[-1].dtype == dtype
    np.testing.assert_array_equal(results[1], results[2])
    np.testing.assert_array_equal(results[0], results[1].astype("float16"))


@pytest.mark.slow
@pytest.mark.parametrize("target", TARGETS)
def test_a_float16_model_keeps_its_types(target):
    model = model_of(speech, "float16")
    (feeds,) = random_feeds(model)
    layers, library = compiled(model, None, target, skip_conv_layers=[1])
    assert {row.precision for row in layers} == {"int8", "float16"}
    assert_close(library, feeds, run_onnxruntime(model, feeds), 0.04)


@pytest.mark.slow
def test_no_large_float_tensor_is_stored_between_convs():
    model = model_of(lambda net: segmenter(net, side=288)[1:])
    with relayq.qconfig(guard=False):
        graph = hosts.current().lift(relayq.quantize(relayq.from_onnx(model), dataset=random_feeds(model, 4)))
    last_conv = [node for node in graph.nodes if node.info][-1]
    before = [node for node in post_order(last_conv.inputs) if node.op == "layer"]
    assert {node.dtype for node in before if node.size > 16} == {"uint8"}


def test_a_scalar_between_two_layers():
    net = Net()
    x = net.conv(net.input(1, 3, 6, 6), 3, 8, 3, 3)
    level = net.Add(net.ReduceMean(net.Abs(x), keepdims=0), net.Abs(net.input()))
    model = net.model(net.conv(net.Div(x, level), 8, 4, 1, 1))
    (feeds,) = random_feeds(model)
    layers, library = compiled(model, None, "cpu")
    assert {row.precision for row in layers} == {"int8"}
    assert_close(library, feeds, run_onnxruntime(model, feeds), 0.03)


@pytest.mark.parametrize(
    ("enabled", "expected"),
    [(None, ["int8", "int8"]), (["nn.dense"], ["float32", "int8"]), ([], ["float32", "float32"])],
)
def test_only_enabled_ops_are_quantized(enabled, expected):
    net = Net()
    model = net.model(net.dense(net.conv(net.input(1, 3, 6, 6), 3, 8, 3, 3), 4, 5))
    with relayq.qconfig(debug_enabled_ops=enabled):
        mod = relayq.quantize(relayq.from_onnx(model))
    assert [row.precision for row in relayq.layers(mod)] == expected


def test_an_op_left_to_tvm_in_a_float16_model():
    net = Net(dtype="float16")
    model = net.model(net.LRN(net.conv(net.input(1, 3, 6, 6), 3, 8, 3, 3), size=3, alpha=2.0))
    (feeds,) = random_feeds(model)
    assert_close(compiled(model, None, "cpu")[1], feeds, run_onnxruntime(model, feeds), 0.03)
