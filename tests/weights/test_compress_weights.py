"""`compress_weights` from end to end, against ONNX Runtime on the float model."""

import logging
import re
import runpy
import subprocess
import sys
from itertools import pairwise
from pathlib import Path

import numpy as np
import onnx
import pytest
import stock
from onnx_models import Net, random_feeds, relative_error, run_onnxruntime

import relayq
from relayq import RelayqError, hosts
from relayq.graph.ops import evaluate
from relayq.onnx_io.reader import read

ERRORS = {"int8": 0.015, "int4": 0.2}
PLAIN = {"awq": False, "error_feedback": False}


def compressed(model, *args, **options):
    return relayq.compress_weights(relayq.from_onnx(model), *args, **options)


def graph_of(mod):
    return hosts.current().lift(mod)


def error_of(mod, model, feeds=None):
    """In NumPy, which takes no compiling."""
    feeds = feeds or random_feeds(model)[0]
    return relative_error(evaluate(graph_of(mod), *feeds.values())[0], run_onnxruntime(model, feeds)[0])


def precisions(mod):
    return [layer.precision for layer in relayq.layers(mod)]


def perceptron(*widths, rows=3, dtype="float32"):
    net = Net(dtype=dtype)
    x = net.input(rows, widths[0])
    for depth, filters in pairwise(widths):
        x = net.dense(net.Relu(x) if net.nodes else x, depth, filters)
    return net.model(x)


def language_model(words=200, width=72, tokens=5, between=lambda net, x: x):
    """The last layer is tied to the embedding, and is stored a second time, transposed."""
    net = Net()
    table = net.weights(words, width, depth=1)
    x = between(net, net.Gather(table, net.input(1, tokens, dtype="int64", name="input_ids")))
    x = net.Add(x, net.dense(net.Relu(net.dense(x, width, 96)), 96, width))
    return net.model(net.MatMul(x, np.ascontiguousarray(table.T)))


@pytest.mark.parametrize(
    ("dtype", "target", "tokens"),
    [
        ("int4", "cpu", 5),
        pytest.param("int8", "cpu", 1, marks=pytest.mark.slow),
        pytest.param("int4", "cuda", 1, marks=[pytest.mark.slow, pytest.mark.cuda]),
        pytest.param("int8", "cuda:sm_80", 9, marks=[pytest.mark.slow, pytest.mark.cuda]),
    ],
)
def test_a_built_language_model_computes_its_compressed_graph(dtype, target, tokens):
    model = language_model(tokens=tokens)
    mod, (feeds,) = compressed(model, dtype, 32, **PLAIN), random_feeds(model)
    assert precisions(mod) == [dtype] * 4
    found = relayq.build(mod, target)(**feeds)
    assert relative_error(found, evaluate(graph_of(mod), *feeds.values())[0]) < 2e-4
    assert relative_error(found, run_onnxruntime(model, feeds)[0]) < ERRORS[dtype]


@pytest.mark.slow
def test_tied_weights_are_in_the_file_once_and_compressed(tmp_path):
    """Also with an op of the host's between the two readers."""
    model = language_model(32768, 128, between=lambda net, x: net.Sin(x))
    relayq.build(compressed(model, **PLAIN)).export_library(tmp_path / "model.so")
    table = 32768 * (128 / 2 + 2.5)
    assert table < (tmp_path / "model.so").stat().st_size < 1.2 * table


@pytest.mark.slow
@pytest.mark.parametrize("opt_level", [0, 3])
def test_stock_tvm_builds_it(opt_level):
    model = language_model()
    mod, (feeds,) = compressed(model, **PLAIN), random_feeds(model)
    (found,) = stock.run(mod, *feeds.values(), opt_level=opt_level)
    assert relative_error(found, evaluate(graph_of(mod), *feeds.values())[0]) < 2e-4


@pytest.mark.slow
@pytest.mark.parametrize("target", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_a_position_embedding_is_stored_in_int8(target):
    net = Net()
    words = net.Gather(net.weights(50, 128, depth=1), net.input(2, 128, dtype="int64"))
    model = net.model(net.Add(words, net.Gather(net.weights(200, 128, depth=1), np.arange(128))))
    library, (feeds,) = relayq.build(compressed(model, "int8"), target), random_feeds(model)
    (kernel,) = (each for each in library.manifest.kernels.values() if "gather" in each["name"])
    assert (
        max(np.prod(shape) for shape, dtype, fixed in kernel["arguments"] if fixed and dtype == "float32")
        < 999
    )
    assert relative_error(library(**feeds), run_onnxruntime(model, feeds)[0]) < ERRORS["int8"]


def test_a_mask_is_stored_in_bytes():
    net = Net()
    scores = net.MatMul(net.input(128, 64), net.weights(64, 128))
    model = net.model(net.Softmax(net.Add(scores, np.triu(np.full((128, 128), -1e9, "float32"), 1))))
    library, (feeds,) = relayq.build(compressed(model, "int8")), random_feeds(model)
    arguments = [each for kernel in library.manifest.kernels.values() for each in kernel["arguments"]]
    assert max(np.prod(shape) for shape, dtype, fixed in arguments if fixed and dtype == "float32") < 999
    found = library(**feeds)
    assert not np.triu(found, 1).any()
    assert relative_error(found, run_onnxruntime(model, feeds)[0]) < ERRORS["int8"]


CONVS = {
    "padded": ((2, 8, 9, 7), 24, (3, 3), {"pads": [1, 0, 2, 1], "strides": [2, 1], "dilations": [1, 2]}),
    "stem": ((1, 3, 12, 12), 16, (5, 5), {"strides": [2, 2]}),
    "pointwise": ((1, 40, 5, 5), 20, (1, 1), {"strides": [2, 2]}),
    "grouped": ((2, 24, 10), 48, (3,), {"group": 3, "pads": [1, 1]}),
    "volume": ((1, 4, 4, 5, 4), 16, (2, 3, 2), {}),
}


def convolutions(name):
    shape, filters, size, attrs = CONVS[name]
    net = Net()
    x = net.Relu(net.conv(net.input(*shape), shape[1], filters, *size, **attrs))
    return net.model(net.conv(x, filters, 16, *[3] * len(size), pads=[1] * 2 * len(size)))


@pytest.mark.parametrize("name", CONVS)
def test_convs(name):
    model = convolutions(name)
    mod = compressed(model, "int8", symmetric=True)
    assert precisions(mod) == ["int8", "int8"] and error_of(mod, model) < ERRORS["int8"]


@pytest.mark.slow
@pytest.mark.parametrize("target", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("name", ["padded", "grouped"])
def test_built_convs(name, target):
    model = convolutions(name)
    mod = compressed(model, dataset=random_feeds(model, 4) if target == "cpu" else None)
    (feeds,) = random_feeds(model, seed=5)
    found = relayq.build(mod, target)(**feeds)
    assert relative_error(found, evaluate(graph_of(mod), *feeds.values())[0]) < 2e-4
    assert relative_error(found, run_onnxruntime(model, feeds)[0]) < ERRORS["int4"]


def test_a_matmul_with_constant_weights_for_each_sample_or_on_the_left():
    net = Net()
    x = net.MatMul(net.input(3, 20, 40), net.weights(3, 40, 24, depth=40))
    model = net.model(net.MatMul(net.weights(32, 20), x))
    mod = compressed(model, "int8")
    assert precisions(mod) == ["int8", "int8"] and error_of(mod, model) < ERRORS["int8"]


@pytest.mark.parametrize("size", [1e-12, 1e12])
def test_weights_beyond_the_range_of_float16(size):
    net = Net()
    model = net.model(net.MatMul(net.input(2, 64), net.weights(64, 32) * np.float32(size)))
    assert error_of(compressed(model, "int8"), model) < ERRORS["int8"]


def test_float16_sources_give_the_same_graph():
    def steps(model):
        nodes = [node for node in graph_of(compressed(model)).nodes if node.op not in ("input", "cast")]
        return [(node.op, node.type, node.value.tobytes() if node.is_const else 0) for node in nodes]

    net = Net()
    x = net.input(3, 40)
    for depth, filters in (40, 48), (48, 16):
        x = net.Relu(x) if net.nodes else x
        stored = net.weights(depth, filters, depth=depth), net.weights(filters, depth=25)
        weights, bias = (net.Cast(each.astype("float16"), to=onnx.TensorProto.FLOAT) for each in stored)
        x = net.Add(net.MatMul(x, weights), bias)
    assert (
        steps(perceptron(40, 48, 16)) == steps(perceptron(40, 48, 16, dtype="float16")) == steps(net.model(x))
    )


@pytest.mark.slow
def test_awq_and_error_feedback_each_lower_the_error_on_unseen_data():
    rng, model = np.random.default_rng(0), perceptron(128, 64, rows=64)
    mixing = rng.standard_normal((24, 128)) * np.where(np.arange(128) % 16, 1, 12)
    *data, unseen = (rng.standard_normal((9, 64, 24)) @ mixing + rng.standard_normal((9, 64, 128))).astype(
        "float32"
    )

    def error(**options):
        return error_of(compressed(model, **options), model, {"x0": unseen})

    plain = error(dataset=iter(data), **PLAIN)
    assert plain < error()
    assert error(dataset=iter(data), error_feedback=False) < 0.9 * plain
    assert error(dataset=iter(data), awq=False) < 0.9 * plain
    assert error(dataset=iter(data)) < 0.75 * plain


@pytest.mark.slow
def test_data_passes_through_a_tied_table_and_an_op_of_the_host():
    model = language_model(between=lambda net, x: net.Sin(x))
    mod, (feeds,) = compressed(model, dataset=random_feeds(model, 6), ratio=0.9), random_feeds(model, seed=3)
    assert relayq.findings(mod).samples == 6
    assert relative_error(relayq.build(mod)(**feeds), run_onnxruntime(model, feeds)[0]) < ERRORS["int4"]


@pytest.mark.slow
def test_without_data_a_tied_output_layer_is_fitted_to_its_huge_channels():
    net = Net()
    table = net.weights(256, 64, depth=1)
    x = net.Gather(table, net.input(1, 128, dtype="int64"))
    x = net.Add(net.Mul(x, 0.01), np.where(np.arange(64) % 20, 0, 50).astype("float32"))
    model = net.model(net.MatMul(x, np.ascontiguousarray(table.T)))
    mod = compressed(model)
    assert error_of(mod, model) < 0.4 * error_of(compressed(model, **PLAIN), model)
    assert relayq.findings(mod).samples == 0


@pytest.mark.slow
def test_the_tutorial(tmp_path, capsys):
    model, tokens = tmp_path / "model.onnx", tmp_path / "tokens.npy"
    net = Net()
    x = net.Gather(net.weights(50, 64, depth=1), net.input(1, "tokens", dtype="int64", name="input_ids"))
    onnx.save(net.model(net.dense(x, 64, 50)), model)
    np.save(tokens, np.random.default_rng(0).integers(50, size=(8, 16)))
    tutorial = runpy.run_path(Path(__file__).parents[2] / "tutorials" / "compress_language_model.py")
    tutorial["main"](str(model), str(tokens), str(tmp_path / "model.so"))
    exact, *others = map(float, re.findall(r"perplexity: (.*)", capsys.readouterr().out))
    assert others == pytest.approx([exact] * 4, rel=0.1) and exact not in others[1:]


def test_ratio_keeps_the_most_sensitive_layer_in_int8():
    net = Net()
    x = net.input(2, 64)
    for heavy_tails in (False, True, False):
        x = net.MatMul(x, net.weights(64, 64) ** (3 if heavy_tails else 1))
    mod = compressed(net.model(x), ratio=0.7)
    assert precisions(mod) == ["int4", "int8", "int4"] and "ratio" in relayq.layers(mod)[1].reason


def test_embeddings_and_skip_lists():
    model = language_model()
    with relayq.qconfig(skip_layers=["matmul1"]):
        mod = compressed(model, embeddings="int8", **PLAIN)
    assert precisions(mod) == ["int8", "float32", "int4", "int8"]
    assert [round(layer.sqnr_db, -1) for layer in relayq.findings(mod).layers] == [50, 20, 50]


def test_what_cannot_be_compressed_says_why(caplog):
    net = Net()
    x = net.conv(net.input(1, 8, 6, 6), 8, 8, 3, 3, group=8)
    model = net.model(net.MatMul(x, np.full((4, 32), np.inf, "float32")))
    with caplog.at_level(logging.WARNING, "relayq"):
        reasons = [layer.reason for layer in relayq.layers(compressed(model))]
    assert "too few" in reasons[0] and "finite" in reasons[1] and "Nothing was compressed" in caplog.text


def test_a_weight_only_layer_of_an_int8_model_stays_compressed():
    model = perceptron(64, 48, 32)
    with relayq.qconfig(layer_options={"matmul0": {"weight_only": True}}, skip_layers=["matmul3"]):
        library = relayq.build(relayq.quantize(relayq.from_onnx(model)))
    assert "cpu.packed_gemm" in [kernel["name"] for kernel in library.manifest.kernels.values()]
    (feeds,) = random_feeds(model)
    assert relative_error(library(**feeds), run_onnxruntime(model, feeds)[0]) < ERRORS["int8"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dtype": "int3"}, "dtype must be one of"),
        ({"group_size": 100}, "multiple of 8"),
        ({"group_size": 0}, "multiple of 8"),
        ({"ratio": 1.5}, "from 0 to 1"),
        ({"dtype": "int8", "ratio": 0.5}, "with int4"),
        ({"dataset": []}, "dataset"),
        ({"shapes": {}}, "path of an ONNX file"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(RelayqError, match=message):
        compressed(perceptron(16, 16), **options)


@pytest.mark.hostless
def test_weights_are_read_in_place_and_a_cut_file_is_refused(tmp_path):
    model, path = perceptron(200, 100, 8), tmp_path / "model.onnx"
    onnx.save(model, path)
    (feeds,) = random_feeds(model)
    assert relative_error(evaluate(read(path), feeds["x0"])[0], run_onnxruntime(model, feeds)[0]) < 1e-6
    whole = path.read_bytes()
    for size in (0, 1, 50, len(whole) // 2, len(whole) - 1):
        path.write_bytes(whole[:size])
        with pytest.raises(RelayqError, match="truncated"):
            read(path)


PEAK_GROWTH = """
import re, sys, relayq, relayq.hosts, relayq.onnx_io, relayq.quantizer.compress.pipeline
def peak():
    return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024
relayq.hosts.current()
start = peak()
relayq.compress_weights(relayq.from_onnx(sys.argv[1]))
print(peak() - start)
"""


@pytest.mark.slow
def test_reading_and_compressing_take_under_one_and_a_half_times_the_model(tmp_path):
    onnx.save(perceptron(*[1024] * 33), path := tmp_path / "model.onnx")
    growth = subprocess.run([sys.executable, "-c", PEAK_GROWTH, path], capture_output=True, check=True).stdout
    assert int(growth) < 1.5 * path.stat().st_size
