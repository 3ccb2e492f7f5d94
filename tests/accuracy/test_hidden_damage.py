"""Networks whose damage one figure for the whole output would hide. ONNX Runtime gives the right answers."""

import logging

import numpy as np
import onnx
import pytest
from onnx_models import Net, random_feeds, relative_error, run_onnxruntime

import relayq
from relayq.kernels import jit
from relayq.kernels.arithmetic import Arithmetic

MEANS = np.tile([2020, 1013, 48.85, 0.5], 4)
SPREADS = np.tile([2, 8, 0.05, 0.3], 4)
CLASSES = 10


def features(count, seed):
    return (np.random.default_rng(seed).standard_normal((count, 1, 16)) * SPREADS + MEANS).astype("float32")


def on_raw_features(head):
    """A scaler is folded into the first layer. `head` makes the outputs of the logits and of the input."""
    net = Net()
    x, weights = net.input(1, 16), net.weights(16, 64, depth=16) / SPREADS[:, None]
    hidden = net.Relu(net.Add(net.MatMul(x, weights), -MEANS @ weights))
    return net.model(*head(net, net.dense(hidden, 64, CLASSES), x))


def boxes(net, x):
    return net.MatMul(x, np.abs(net.weights(16, 4)) / 10)


HEADS = {
    "softmax": lambda net, logits, x: [net.Softmax(logits)],
    "beside boxes": lambda net, logits, x: [net.Concat(net.Sigmoid(logits), boxes(net, x), axis=1)],
    "with an offset": lambda net, logits, x: [net.Add(logits, 1013.0)],
    "an offset for each": lambda net, logits, x: [net.Add(logits, np.arange(CLASSES) * 1000.0)],
    "argmax": lambda net, logits, x: [net.ArgMax(logits, axis=1), boxes(net, x)],
    "argmax alone": lambda net, logits, x: [net.ArgMax(logits, axis=1)],
}


def answers(name, outputs):
    first = np.concatenate([each[0] if isinstance(each, tuple | list) else each for each in outputs])
    offsets = np.arange(CLASSES) * 1000.0 if name == "an offset for each" else 0
    return first.ravel() if first.dtype.kind == "i" else (first[:, :CLASSES] - offsets).argmax(1)


@pytest.mark.parametrize("name", HEADS)
def test_the_guard_mends_it_under_any_head(name):
    model, unseen = on_raw_features(HEADS[name]), features(300, seed=1)
    qmod = relayq.quantize(relayq.from_onnx(model), dataset=features(128, seed=0))
    library = relayq.build(qmod)
    expected = answers(name, [run_onnxruntime(model, {"x0": x}) for x in unseen])
    assert np.mean(answers(name, list(map(library, unseen))) != expected) < 0.03
    assert relayq.layers(qmod)[0].precision == "float32"
    assert "int8" in [row.precision for row in relayq.layers(qmod)]
    assert f"{relayq.findings(qmod).changed} of their" in relayq.findings(qmod).summary


def test_raw_features_survive_without_a_dataset():
    model, unseen = on_raw_features(lambda net, logits, x: [logits]), features(50, seed=1)
    qmod = relayq.quantize(relayq.from_onnx(model))
    expected = np.concatenate([run_onnxruntime(model, {"x0": x})[0] for x in unseen])
    assert relative_error(np.concatenate(list(map(relayq.build(qmod), unseen))), expected) < 0.03
    assert [row.precision for row in relayq.layers(qmod)] == ["float32", "int8"]


def test_small_scores_and_large_boxes_from_one_layer_are_judged_apart():
    net = Net()
    x = net.input(1, 16)
    small, large = net.weights(16, CLASSES) / SPREADS[:, None], np.zeros((16, 4))
    large[1] = 100
    weights = np.concatenate([small, large], axis=1)
    model = net.model(net.Add(net.MatMul(x, weights), -MEANS @ weights))
    with relayq.qconfig(guard=False):
        qmod = relayq.quantize(relayq.from_onnx(model), dataset=features(128, seed=0))
    library, unseen = relayq.build(qmod), features(64, seed=1)
    found = np.concatenate(list(map(library, unseen)))
    expected = np.concatenate([run_onnxruntime(model, {"x0": x})[0] for x in unseen])
    assert relayq.findings(qmod).error == pytest.approx(
        relative_error(found[:, :CLASSES], expected[:, :CLASSES]), rel=0.3
    )


def plain_network():
    net = Net()
    return net.model(net.dense(net.Relu(net.dense(net.input(1, 64), 64, 256)), 256, 64))


def test_the_reported_error_is_that_of_unseen_samples_with_their_clipping():
    model, rng = plain_network(), np.random.default_rng(0)
    heavy_tailed = rng.laplace(size=(320, 1, 64)).astype("float32")
    reported, actual = [], []
    for start in range(0, 256, 64):
        with relayq.qconfig(guard=False):
            qmod = relayq.quantize(relayq.from_onnx(model), dataset=heavy_tailed[start : start + 64])
        library, unseen = relayq.build(qmod), heavy_tailed[-64:]
        expected = np.concatenate([run_onnxruntime(model, {"x0": x})[0] for x in unseen])
        reported.append(relayq.findings(qmod).error)
        actual.append(relative_error(np.concatenate(list(map(library, unseen))), expected))
    assert 0.5 < np.mean(reported) / np.mean(actual) < 2


def test_one_sample_gives_no_figure(caplog):
    model = plain_network()
    with caplog.at_level(logging.WARNING):
        found = relayq.findings(relayq.quantize(relayq.from_onnx(model), dataset=random_feeds(model)))
    assert (found.error, found.answers) == (None, 0)
    assert "unchecked" in caplog.text and "Output error" not in caplog.text


def test_the_guard_sees_a_fault_that_only_the_integer_kernels_have(monkeypatch):
    model, apply = plain_network(), Arithmetic.apply

    def doubling_sums(self, op, args, dtype, coarse):
        result = apply(self, op, args, dtype, coarse)
        return result + result if op == "cast" else result

    monkeypatch.setattr(Arithmetic, "apply", doubling_sums)
    monkeypatch.setattr(jit, "_compiled", {})
    qmod = relayq.quantize(relayq.from_onnx(model), dataset=random_feeds(model, 16))
    assert [row.precision for row in relayq.layers(qmod)] == ["float32"] * 2


def test_ranges_of_other_weights_are_refused(tmp_path):
    model = plain_network()
    with relayq.qconfig(save_ranges=tmp_path / "ranges.json"):
        relayq.quantize(relayq.from_onnx(model), dataset=random_feeds(model, 8))
    first = model.graph.initializer[0]
    first.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(first) * 3, first.name))
    with (
        relayq.qconfig(load_ranges=tmp_path / "ranges.json"),
        pytest.raises(ValueError, match="other weights"),
    ):
        relayq.quantize(relayq.from_onnx(model))


@pytest.mark.slow
def test_look_alikes_do_not_vouch_for_narrow_ranges(monkeypatch):
    """Frames of eight scenes calibrate, and other scenes of the same kind test."""
    net, rng = Net(), np.random.default_rng(0)
    x = net.Relu(net.dense(net.Relu(net.dense(net.input(1, 1024), 1024, 256)), 256, 256))
    model = net.model(net.dense(x, 256, 10))
    scenes, others = rng.standard_normal((2, 8, 1024), np.float32)
    frames = scenes.repeat(8, axis=0) + rng.standard_normal((64, 1024), np.float32) / 20

    def outcome(data):
        mod = relayq.quantize(relayq.from_onnx(model), dataset=data)
        return relayq.findings(mod), relayq.evaluate(relayq.build(mod), others, model_in_float).error

    model_in_float = relayq.build(relayq.from_onnx(model))
    (findings, error), (varied, _) = outcome(frames), outcome(rng.standard_normal((64, 1024), np.float32))
    assert (findings.groups, varied.groups) == (8, 0) and "no check on other data" in findings.summary
    monkeypatch.setattr("relayq.quantizer.calibrate.statistics.group_look_alikes", lambda tensors: None)
    assert error < min(0.1, outcome(frames)[1] / 2)
