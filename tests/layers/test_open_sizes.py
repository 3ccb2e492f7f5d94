"""ONNX models that leave sizes open: one module against ONNX Runtime at many sizes."""

import re
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto
from onnx_models import Net, relative_error, run_onnxruntime

import relayq
from relayq.cli import main
from relayq.errors import RelayqError


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype("float32")


def extent(net, x, axis):
    return net.Gather(net.Shape(x), np.array(axis))


def vector(net, *values):
    return net.Concat(*(net.Unsqueeze(x, [0]) if isinstance(x, str) else [x] for x in values), axis=0)


def pyramid():
    """Its sides must be even, or the add does not fit."""
    net = Net()
    fine = net.Relu(net.conv(net.input("batch", 3, "height", "width"), 3, 16, 3, 3, pads=[1] * 4))
    coarse = net.Relu(net.conv(fine, 16, 16, 3, 3, pads=[1] * 4, strides=[2, 2]))
    gated = net.Mul(coarse, net.Sigmoid(net.conv(net.GlobalAveragePool(coarse), 16, 16, 1, 1)))
    doubled = net.Resize(gated, "", [1.0, 1.0, 2.0, 2.0], mode="nearest")
    return net.model(net.conv(net.Add(doubled, fine), 16, 4, 1, 1))


def encoder():
    """With a mask, positions, and the arithmetic on shapes that exporters write."""
    net = Net()
    ids = net.input("batch", "tokens", dtype="int64", name="ids")
    mask = net.input("batch", "tokens", dtype="int64", name="attention_mask")
    batch, tokens = extent(net, ids, 0), extent(net, ids, 1)
    table = net.weights(50, 32, depth=1)
    table[0] *= 40  # The padding's token would ruin the ranges.
    positions = net.Slice(net.weights(64, 32, depth=4), [0], vector(net, tokens), [0])
    x = net.Add(net.Gather(table, ids), positions)
    queries, keys, values = (
        net.Transpose(net.Reshape(net.dense(x, 32, 32), vector(net, batch, tokens, 2, 16)), perm=order)
        for order in ([0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3])
    )
    hidden = net.Mul(net.Sub(1.0, net.Cast(net.Unsqueeze(mask, [1, 2]), to=TensorProto.FLOAT)), -3e38)
    weights = net.Softmax(net.Add(net.Mul(net.MatMul(queries, keys), 0.25), hidden))
    mixed = net.Reshape(
        net.Transpose(net.MatMul(weights, values), perm=[0, 2, 1, 3]), vector(net, batch, -1, 32)
    )
    return net.model(net.dense(net.Add(mixed, x), 32, 8))


def sentences(*lengths, seed=0):
    ids = np.random.default_rng(seed).integers(1, 50, (len(lengths), max(lengths)))
    mask = (np.arange(max(lengths)) < np.array(lengths)[:, None]).astype("int64")
    return {"ids": ids * mask, "attention_mask": mask}


def with_past():
    net = Net()
    x, past = net.input(1, "new", 8), net.input(1, "past", 8)
    keys = net.Concat(past, net.dense(x, 8, 8), axis=1)
    seen, total = extent(net, past, 1), extent(net, keys, 1)
    later = net.Greater(
        net.Range(np.array(0), total, np.array(1)), net.Unsqueeze(net.Range(seen, total, np.array(1)), [1])
    )
    scores = net.Where(later, -np.inf, net.MatMul(x, net.Transpose(keys, perm=[0, 2, 1])))
    return net.model(net.MatMul(net.Softmax(scores), keys), keys)


def halved():
    """To `ceil(h / 2)`, worked out in floats, and padded as TensorFlow does."""
    net = Net()
    x = net.conv(net.input(1, 4, "h", "w"), 4, 8, 3, 3, strides=[2, 2], auto_pad="SAME_UPPER")
    sides = net.Cast(net.Slice(net.Shape(x), [2], [4]), to=TensorProto.FLOAT)
    smaller = net.Cast(net.Ceil(net.Div(sides, 2.0)), to=TensorProto.INT64)
    resized = net.Resize(x, "", "", net.Concat([1, 8], smaller, axis=0), mode="linear")
    pooled = net.AveragePool(x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4, ceil_mode=1)
    return net.model(resized, pooled, net.ConvTranspose(x, net.weights(8, 2, 3, 3), strides=[2, 2]))


def recurrent():
    net = Net()
    weights = net.weights(2, 32, 6, depth=6), net.weights(2, 32, 8, depth=8)
    return net.model(
        *net.LSTM(
            net.input("steps", "batch", 6), *weights, hidden_size=8, direction="bidirectional", outputs=2
        )
    )


def masks():
    net = Net()
    x, flags = net.input("rows", "columns"), net.input("rows", "columns", dtype="bool")
    ones = net.ConstantOfShape(net.Shape(x), value=onnx.numpy_helper.from_array(np.ones(1, "float32")))
    count = net.Cast(net.ReduceProd(net.Shape(x)), to=TensorProto.FLOAT)
    y = net.Add(net.Where(flags, net.Trilu(ones), x), count)
    return net.model(
        net.Pad(y, [0, 1, 2, 0], mode="edge"), net.ArgMax(x, axis=1), net.Less(x, 0.0), net.Shape(y)
    )


FLOAT_CASES = {
    "pyramid": (pyramid, [{"x0": normal(n, 3, h, w)} for n, h, w in ((1, 2, 2), (3, 6, 38), (2, 20, 14))]),
    "encoder": (encoder, [sentences(1), sentences(5, 3), sentences(64, 17, 33)]),
    "past": (
        with_past,
        [{"x0": normal(1, n, 8), "x1": normal(1, m, 8, seed=1)} for n, m in ((5, 0), (1, 1), (3, 40))],
    ),
    "halved": (halved, [{"x0": normal(1, 4, h, w)} for h, w in ((3, 3), (9, 22), (16, 7))]),
    "recurrent": (recurrent, [{"x0": normal(t, n, 6)} for t, n in ((1, 1), (9, 3), (4, 17))]),
    "masks": (
        masks,
        [{"x0": normal(m, n), "x1": normal(m, n, seed=1) > 0} for m, n in ((1, 1), (5, 19), (18, 3))],
    ),
}


def results_of(library, feed):
    results = library(**feed)
    return results if isinstance(results, tuple) else (results,)


@pytest.mark.parametrize(
    "name", [name if name == "past" else pytest.param(name, marks=pytest.mark.slow) for name in FLOAT_CASES]
)
def test_a_float_module_agrees_with_onnx_runtime_at_every_size(name):
    make, feeds = FLOAT_CASES[name]
    library = relayq.build(relayq.from_onnx(make()))
    for feed in feeds:
        for found, expected in zip(results_of(library, feed), run_onnxruntime(make(), feed), strict=True):
            assert relative_error(found, expected) < 1e-5


@pytest.fixture(scope="module")
def images():
    return [normal(1 + i % 2, 3, 8 + 2 * i, 30 - 2 * i) for i in range(10)]


@pytest.fixture(scope="module")
def bounded(images):
    mod = relayq.from_onnx(pyramid(), {"batch": "1..4", "width": range(2, 65)})
    return relayq.build(relayq.quantize(mod, dataset=images))


@pytest.mark.slow
def test_a_quantized_module_is_close_at_sizes_that_calibration_never_saw(bounded):
    assert bounded.model.inputs[0].shape == (None, 3, None, None)
    assert bounded.model.outputs[0].shape == (None, 4, None, None)
    for x in (normal(1, 3, 2, 2), normal(4, 3, 50, 64)):
        assert relative_error(bounded(x), run_onnxruntime(pyramid(), {"x0": x})[0]) < 0.04


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "message"),
    [
        ((5, 3, 8, 8), "batch must be from 1 to 4"),
        ((1, 3, 8, 66), "width must be from 2 to 64"),
        ((1, 3, 0, 8), "height must be from 1"),
        ((1, 3, 7, 8), r"node 'add\d+' \(Add\) needs .*height.* is \(1, 3, 7, 8\)"),
    ],
)
def test_a_bad_size_is_refused_and_the_module_stays_usable(bounded, shape, message):
    good = normal(1, 3, 4, 4)
    before = bounded(good)
    with pytest.raises(RelayqError, match=message):
        bounded(np.zeros(shape, "float32"))
    np.testing.assert_array_equal(bounded(good), before)


@pytest.mark.slow
def test_too_many_elements_are_refused():
    net = Net()
    library = relayq.build(
        relayq.from_onnx(net.model(net.Mul(net.input("rows", 1), net.input(1, "columns"))))
    )
    assert library(normal(3, 1), normal(1, 2)).shape == (3, 2)
    with pytest.raises(RelayqError, match=r"over 2\^30 elements"):
        library(np.zeros((2**20, 1), "float32"), np.zeros((1, 2**20), "float32"))


@pytest.mark.slow
def test_memory_does_not_grow_with_the_number_of_sizes(bounded):
    def resident():
        return int(Path("/proc/self/statm").read_text().split()[1]) * 4096

    bounded(np.zeros((4, 3, 800, 64), "float32"))
    before = resident()
    for height in range(200, 800, 2):  # Their results add up to 600 MB.
        bounded(np.zeros((4, 3, height, 64), "float32"))
    assert resident() - before < 40e6


def error_on_real_tokens(run, feed):
    real = feed["attention_mask"] > 0
    return relative_error(run(feed)[real], run_onnxruntime(encoder(), feed)[0][real])


TEXTS = [sentences(4 + 3 * i, 3 + i, 9, seed=i) for i in range(12)]


@pytest.mark.slow
def test_padding_has_no_part_in_the_ranges(tmp_path):
    with relayq.qconfig(guard=False, save_ranges=tmp_path / "ranges.json"):
        mod = relayq.quantize(relayq.from_onnx(encoder()), dataset=TEXTS)
    assert {row.precision for row in relayq.layers(mod) if row.op != "embedding"} == {"int8"}
    assert relayq.findings(mod).error < 0.03
    library, feed = relayq.build(mod), sentences(41, 7, 1, seed=99)
    assert error_on_real_tokens(lambda feed: library(**feed), feed) < 0.03
    with pytest.raises(
        RelayqError, match="'ids' has tokens = 41, but input 'attention_mask' has tokens = 40"
    ):
        library(feed["ids"], feed["attention_mask"][:, :40])
    with pytest.raises(RelayqError, match=r"min\(64, tokens\)"):
        library(**sentences(65))

    with relayq.qconfig(load_ranges=tmp_path / "ranges.json"):
        fixed = relayq.build(relayq.quantize(relayq.from_onnx(encoder(), {"batch": 3, "tokens": 41})))
    assert relative_error(fixed(**feed), library(**feed)) < 0.005


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "tolerance"),
    [
        (relayq.quantize, 0.04),
        (lambda mod: relayq.compress_weights(mod, "int8"), 0.02),
        (lambda mod: relayq.compress_weights(mod, "int4", 16, TEXTS), 0.2),
    ],
    ids=["no dataset", "int8 weights", "int4 weights"],
)
def test_the_other_ways_to_quantize(make, tolerance):
    mod = make(relayq.from_onnx(encoder()))
    assert all(row.precision.startswith("int") for row in relayq.layers(mod) if row.op == "dense")
    library = relayq.build(mod)
    for feed in (sentences(1), sentences(23, 23), sentences(64)):
        assert error_on_real_tokens(lambda feed: library(**feed), feed) < tolerance


@pytest.mark.slow
@pytest.mark.parametrize("name", ["pyramid", "encoder", "past", "halved"])
def test_export_keeps_the_sizes_open(name, images, tmp_path):
    make, feeds = FLOAT_CASES[name]
    relayq.export_qdq(make(), tmp_path / "qdq.onnx", {"pyramid": images, "encoder": TEXTS}.get(name, feeds))
    exported = onnx.load(tmp_path / "qdq.onnx")
    assert any(node.op_type == "QuantizeLinear" for node in exported.graph.node)
    for feed in feeds:
        real = feed["attention_mask"] > 0 if name == "encoder" else ...
        for found, expected in zip(
            run_onnxruntime(exported, feed), run_onnxruntime(make(), feed), strict=True
        ):
            assert relative_error(found[real], expected[real]) < 0.08


@pytest.mark.slow
def test_the_commands(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(encoder(), "m.onnx")
    (tmp_path / "calls").mkdir()
    for number, feed in enumerate(TEXTS):
        np.savez(f"calls/{number}.npz", **feed)
    commands = [
        "compile m.onnx -o m.so --calib calls --shape tokens=1..64 --report r.html --report r.json --tune 8s",
        "bench m.so --time 0.1s --shape tokens=7",
        "bench m.so --time 0.1s --layers",
        "eval m.so --data calls --reference m.onnx",
    ]
    printed = []
    for command in commands:
        assert not main(command.split())
        printed.append(capsys.readouterr().out)
    assert "attention_mask: 3x7" in printed[1]
    assert "cpu.conv_int8" in printed[2]
    assert re.search(r"Samples +36\n.* error [0-4]\.\d+%", printed[3])
    assert (tmp_path / "tune.log").stat().st_size


def test_a_batch_is_one_if_nothing_else_is_open():
    def shape(shapes):
        return relayq.onnx_io.reader.read(pyramid(), shapes).inputs[0].shape

    relayq.from_onnx(pyramid())
    assert shape({"height": 8, "width": 8}) == (1, 3, 8, 8)
    assert str(shape({"height": 8, "width": 8, "batch": "1..64"})) == "(batch, 3, 8, 8)"
    assert str(shape({"x0": (1, 3, 48, "16..2048")})) == "(1, 3, 48, width)"
    assert str(shape({"height": 8})) == "(batch, 3, 8, width)"


def test_a_sample_that_does_not_fit_is_named():
    with pytest.raises(RelayqError, match=r"does not fit the model: node 'add.*height = 7"):
        relayq.quantize(relayq.from_onnx(pyramid()), dataset=[normal(1, 3, 7, 8)])
    with pytest.raises(
        RelayqError, match=r"Batch 0 .* has shape \(1, 4, 8, 8\), but the model takes \[batch, 3,"
    ):
        relayq.quantize(relayq.from_onnx(pyramid()), dataset=[normal(1, 4, 8, 8)])


@pytest.mark.slow
def test_scalars_go_in_and_out_beside_open_sizes():
    net = Net()
    scaled = net.Mul(net.input(2, "width"), net.input())
    library = relayq.build(relayq.from_onnx(net.model(scaled, net.ReduceSum(scaled, keepdims=0))))
    assert [x.tolist() for x in library(np.ones((2, 1), "float32"), np.array(3, "float32"))] == [
        [[3], [3]],
        6,
    ]


@pytest.mark.slow
def test_an_op_of_tvms_takes_a_size_that_is_worked_out():
    net = Net()
    x = net.input(1, "length")
    model = net.model(net.Atan(net.Concat(x, x, np.ones((1, 1)), axis=1)))
    feeds = {x: np.float32([[-3, 0.5, 2]])}
    assert (
        relative_error(relayq.build(relayq.from_onnx(model))(**feeds), run_onnxruntime(model, feeds)[0])
        < 1e-6
    )
