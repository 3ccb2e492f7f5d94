"""QDQ models: those of ONNX Runtime's quantizer in, and relayq's out."""

from collections import Counter
from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime
import pytest
from networks import NETWORKS, TARGETS, compiled, model_of, outputs_of, segmenter, speech, transformer
from onnx_models import Net, random_feeds, relative_error, run_onnxruntime
from onnxruntime import quantization

import relayq

INT8, UINT8 = quantization.QuantType.QInt8, quantization.QuantType.QUInt8
AS_OPERATORS = {"quant_format": quantization.QuantFormat.QOperator, "activation_type": UINT8}


def classifier(net):
    x = net.Relu(net.conv(net.input("batch", 3, 12, 12), 3, 8, 3, 3, pads=[1] * 4))
    x = net.MaxPool(net.Relu(net.Add(x, net.conv(x, 8, 8, 3, 3, pads=[1] * 4, group=8))), kernel_shape=[2, 2])
    x = net.Flatten(net.GlobalAveragePool(net.conv(x, 8, 16, 3, 3, strides=[2, 2])))
    return [net.Gemm(x, net.weights(40, 16), net.weights(40), transB=1)]


def squeeze_excite(net):
    x = net.GlobalAveragePool(net.Abs(net.input("batch", 16, 2, 2)))
    uneven = np.geomspace(0.01, 1, 8, dtype="float32").reshape(-1, 1, 1, 1)
    x = net.Relu(net.Conv(x, abs(net.weights(8, 16, 1, 1)) * uneven))
    return [net.Conv(x, net.weights(16, 8, 1, 1) / uneven.reshape(1, -1, 1, 1))]


def rank_four_matmul(net):
    return [net.MatMul(net.input(2, 3, 5, 12), net.weights(12, 7) * np.float32(np.arange(1, 8)))]


def gated(net):
    x = net.LeakyRelu(net.conv(net.input(1, 3, 9, 9), 3, 8, 3, 3), alpha=0.2)
    x = net.Concat(net.Mul(x, net.Sigmoid(x)), x, axis=1)
    x = net.AveragePool(x, kernel_shape=[3, 3], strides=[2, 2])
    return [net.Softmax(net.conv(x, 16, 4, 1, 1), axis=1)]


def quantized_by_onnxruntime(model, dataset, path, **options):
    feeds = iter(dataset)
    quantization.quantize_static(model, path, SimpleNamespace(get_next=lambda: next(feeds, None)), **options)
    return onnx.load(path)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    ("network", "options"),
    [
        (rank_four_matmul, {"per_channel": True}),
        (classifier, {"per_channel": True, "activation_type": UINT8}),
        pytest.param(classifier, {"activation_type": UINT8, "weight_type": UINT8}, marks=pytest.mark.slow),
        # Without VNNI, ONNX Runtime's own sums saturate unless the weights have 7 bits.
        (classifier, {**AS_OPERATORS, "per_channel": True, "reduce_range": True}),
        pytest.param(gated, AS_OPERATORS, marks=pytest.mark.slow),
        pytest.param(rank_four_matmul, {**AS_OPERATORS, "activation_type": INT8}, marks=pytest.mark.slow),
        pytest.param(speech, {"activation_type": INT8}, marks=pytest.mark.slow),
    ],
)
def test_onnxruntimes_models_give_its_answers(network, options, target, tmp_path):
    feeds, *dataset = random_feeds(model_of(network), 9)
    model = quantized_by_onnxruntime(model_of(network), dataset, tmp_path / "qdq.onnx", **options)
    layers, library = compiled(model, None, target)
    assert {row.precision for row in layers} == {"int8"}
    (expected,), actual = run_onnxruntime(model, feeds), library(**feeds)
    step = np.diff(np.unique(expected)).min()
    assert abs(actual - expected).max() <= 1.01 * step
    assert np.mean(abs(actual - expected) > step / 100) < 0.03


def test_a_conv_of_integer_inputs_is_exact():
    net = Net()
    weights = net.rng.integers(-127, 128, (4, 3, 3, 3)).astype("int8")
    model = net.model(
        net.ConvInteger(net.input(1, 3, 5, 5, dtype="uint8"), weights, np.uint8(2), pads=[1] * 4)
    )
    (feeds,) = random_feeds(model)
    layers, library = compiled(model, None, "cpu")
    assert [row.precision for row in layers] == ["int8"]
    np.testing.assert_array_equal(library(**feeds), run_onnxruntime(model, feeds)[0])


def test_a_layer_with_only_its_weights_quantized_keeps_float_activations():
    net = Net()
    codes = net.rng.integers(-127, 128, (32, 16)).astype("int8")
    model = net.model(net.MatMul(net.input(2, 32), net.DequantizeLinear(codes, 0.01)))
    (feeds,) = random_feeds(model)
    (layer,), library = compiled(model, None, "cpu")
    assert "only its weights" in layer.reason
    assert relative_error(library(**feeds), run_onnxruntime(model, feeds)[0]) < 1e-3


def exported(model, dataset, tmp_path, **options):
    with relayq.qconfig(guard=False, **options):
        relayq.export_qdq(model, tmp_path / "qdq.onnx", dataset)
    result = onnx.load(tmp_path / "qdq.onnx")
    onnx.checker.check_model(result, full_check=True)
    return result


@pytest.mark.slow
@pytest.mark.parametrize("network", NETWORKS)
def test_export_keeps_the_accuracy(network, tmp_path):
    model = model_of(network)
    feeds, *dataset = random_feeds(model, 17)
    result = exported(model, dataset, tmp_path)
    assert [each.name for each in result.graph.output] == [each.name for each in model.graph.output]
    assert any(node.op_type == "QuantizeLinear" for node in result.graph.node)
    for actual, wanted in zip(
        run_onnxruntime(result, feeds, True), run_onnxruntime(model, feeds), strict=True
    ):
        assert relative_error(actual, wanted) < 0.04
    as_written, optimized = (run_onnxruntime(result, feeds, optimize)[0] for optimize in (False, True))
    assert relative_error(optimized, as_written) < 0.01


@pytest.mark.parametrize("channels", [3, 8])
@pytest.mark.parametrize("options", [{}, {"weight_scale": "power2"}, {"per_channel_weight": False}])
def test_no_two_exported_products_overflow_16_bits(channels, options, tmp_path):
    net = Net()
    model = net.model(net.conv(net.input(1, channels, 8, 8), channels, 16, 3, 3))
    feeds, *dataset = random_feeds(model, 9)
    result = exported(model, dataset, tmp_path, **options)
    arrays = map(onnx.numpy_helper.to_array, result.graph.initializer)
    (codes,) = (each for each in arrays if each.dtype == "int8" and each.ndim == 4)
    along_channels = codes.transpose(0, 2, 3, 1).reshape(16, -1).astype(int)
    sums = along_channels[:, :-1] + along_channels[:, 1:]
    assert 2**14 < 255 * abs(sums if channels % 2 else sums[:, ::2]).max() < 2**15
    assert relative_error(run_onnxruntime(result, feeds, True)[0], run_onnxruntime(model, feeds)[0]) < 0.03


def test_export_with_a_ranges_file_computes_what_the_module_does_for_any_batch(tmp_path):
    model = model_of(classifier)
    dataset = random_feeds(model, 8)
    result = exported(model, dataset, tmp_path, skip_conv_layers=[1], save_ranges=tmp_path / "ranges.json")
    _, library = compiled(model, dataset, "cpu", skip_conv_layers=[1])
    (actual,) = run_onnxruntime(result, {"x0": np.concatenate([feeds["x0"] for feeds in dataset[:3]])})
    assert relative_error(actual, np.concatenate([library(**feeds) for feeds in dataset[:3]])) < 1e-3
    made_by = {node.output[0]: node.op_type for node in result.graph.node}
    convs = {node.name: node.input[1] in made_by for node in result.graph.node if node.op_type == "Conv"}
    assert convs == {"conv0": True, "conv2": False, "conv6": True}
    assert "Transpose" not in made_by.values()


@pytest.mark.slow
def test_a_batch_left_symbolic_gives_each_sample_its_own_answer(tmp_path):
    model = model_of(segmenter)
    dataset = random_feeds(model, 3)
    result = exported(model, dataset, tmp_path)
    together = {name: np.concatenate([feeds[name] for feeds in dataset]) for name in dataset[0]}
    apart = np.concatenate([run_onnxruntime(result, feeds)[0] for feeds in dataset])
    assert relative_error(run_onnxruntime(result, together)[0], apart) < 1e-3


def test_export_writes_back_an_op_of_another_domain(tmp_path):
    net = Net()
    model = net.model(net.dense(net.Gelu(net.dense(net.input(2, 8), 8, 8)), 8, 8))
    model.graph.node[2].domain = "com.microsoft"
    model.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    dataset = random_feeds(model, 4)
    (actual,) = run_onnxruntime(exported(model, dataset, tmp_path), dataset[0])
    assert relative_error(actual, run_onnxruntime(model, dataset[0])[0]) < 0.03


def test_export_fixes_a_batch_whose_samples_mix(tmp_path):
    net = Net()
    x = net.dense(net.input("batch", 8), 8, 8)
    model = net.model(net.Add(x, net.ReduceMax(x, axes=[0])))
    result = exported(model, random_feeds(model, 4), tmp_path)
    assert result.graph.input[0].type.tensor_type.shape.dim[0].dim_value == 1


@pytest.mark.slow
@pytest.mark.parametrize("network", [segmenter, transformer, squeeze_excite])
def test_openvino_and_relayq_read_the_export(network, tmp_path, monkeypatch):
    monkeypatch.setenv("OPENVINO_TELEMETRY_OPTOUT", "1")
    import openvino

    model = model_of(network)
    feeds, *dataset = random_feeds(model, 17)
    result = exported(model, dataset, tmp_path)
    runner = openvino.Core().compile_model(tmp_path / "qdq.onnx", "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    by_openvino = runner(feeds)[0]
    del runner  # Each sets the stack for signals. Kept by a failure, it would leave a freed one in place.
    layers, library = compiled(result, None, "cpu")
    assert "int8" in {row.precision for row in layers}
    expected = run_onnxruntime(result, feeds)[0]
    assert relative_error(by_openvino, expected) < 0.02
    assert relative_error(outputs_of(library, feeds)[0], expected) < 0.02


def uneven_residual_block(net):
    """Its channels differ in size by a factor of 100, which one scale a tensor could not hold."""
    sizes = np.geomspace(0.01, 1, 16).astype("float32").reshape(16, 1, 1, 1)

    def conv(x, channels, before=1, after=1):
        weights = net.weights(16, channels, 3, 3) * after / np.reshape(before, (1, -1, 1, 1))
        return net.Conv(x, weights.astype("float32"), net.weights(16, depth=1e6), pads=[1] * 4)

    stream = net.Relu(conv(net.input("batch", 3, 12, 12), 3, after=sizes))
    inner = net.Clip(conv(stream, 16, before=sizes, after=sizes), 0.0, 6.0)
    stream = net.Relu(net.Add(conv(inner, 16, before=sizes, after=sizes), stream))
    return net.dense(net.Flatten(net.GlobalAveragePool(net.Relu(conv(stream, 16, before=sizes)))), 16, 10)


def test_onnxruntime_runs_a_residual_block_wholly_in_8_bits(tmp_path):
    net = Net()
    model = net.model(uneven_residual_block(net))
    feeds, *dataset = random_feeds(model, 33)
    result = exported(model, dataset, tmp_path)
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(tmp_path / "fused.onnx"), 3
    onnxruntime.InferenceSession(result.SerializeToString(), options)
    ops = Counter(node.op_type for node in onnx.load(tmp_path / "fused.onnx").graph.node)
    assert [ops[op] for op in ("QLinearConv", "QLinearAdd", "QGemm", "Relu", "Clip")] == [4, 1, 1, 0, 0]
    assert relative_error(run_onnxruntime(result, feeds)[0], run_onnxruntime(model, feeds)[0]) < 0.03


def test_export_writes_onnxs_own_norms_and_activations(tmp_path):
    model = model_of(transformer)
    ops = {node.op_type for node in exported(model, random_feeds(model, 4), tmp_path).graph.node}
    assert ops >= {"LayerNormalization", "Softmax", "Gelu"}
    assert ops.isdisjoint({"Exp", "Sqrt"})


def test_export_refusals(tmp_path):
    model = model_of(rank_four_matmul)
    with pytest.raises(relayq.RelayqError, match="needs a dataset"):
        relayq.export_qdq(model, tmp_path / "out.onnx", None)
    again = quantized_by_onnxruntime(model, random_feeds(model), tmp_path / "qdq.onnx")
    with pytest.raises(relayq.RelayqError, match="quantized already"):
        relayq.export_qdq(again, tmp_path / "out.onnx", random_feeds(model))


def test_an_average_of_codes_is_a_nearest_code_even_at_a_tie():
    """A quarter of these are ties, which ONNX Runtime itself breaks differently once it optimizes."""
    net, grid = Net(), (np.float32(0.037), np.uint8(77))
    x = net.DequantizeLinear(net.input(1, 8, 8, 8, dtype="uint8"), *grid)
    model = net.model(net.QuantizeLinear(net.AveragePool(x, kernel_shape=[2, 2], strides=[2, 2]), *grid))
    codes = np.random.default_rng(0).integers(0, 256, (1, 8, 8, 8), "uint8")
    exact = codes.reshape(1, 8, 4, 2, 4, 2).mean((3, 5))
    assert np.abs(relayq.build(relayq.quantize(relayq.from_onnx(model)))(codes) - exact).max() == 0.5
