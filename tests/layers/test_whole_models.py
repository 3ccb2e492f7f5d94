"""Branches, loops, sizes that depend on the data, and random numbers, against ONNX Runtime."""

import numpy as np
import onnx
import pytest
import tvm
from onnx_models import Net, relative_error, run_onnxruntime
from whole_models import MODELS, assert_same_results, branching, detecting, looping, noisy, normal, speaking

import relayq
from relayq.cli import main
from relayq.errors import RelayqError

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("make", MODELS)
def test_in_float_it_gives_onnxruntimes_results(make):
    model, calls = make()
    library = relayq.build(relayq.from_onnx(model))
    for feeds in calls[:8]:
        assert_same_results(library(**feeds), run_onnxruntime(model, feeds))


def errors(library, model, calls):
    return [relative_error(library(**feeds), *run_onnxruntime(model, feeds)) for feeds in calls]


def test_an_arm_is_calibrated_on_the_samples_that_take_it():
    model, calls = branching()
    with relayq.qconfig(guard=False):
        mod = relayq.quantize(relayq.from_onnx(model), dataset=calls)
    assert [row.precision for row in relayq.layers(mod)] == ["int8"] * 4
    first_arm = next(
        x for x in relayq.findings(mod).layers if relayq.layers(mod)[x.order].name == "first_conv1"
    )
    assert first_arm.input.high < 1
    assert max(errors(relayq.build(mod), model, calls[:6])) < 0.15


def test_an_arm_that_no_sample_takes_measures_its_ranges():
    model, calls = branching()
    with relayq.qconfig(skip_layers=["conv0"]):
        mod = relayq.quantize(relayq.from_onnx(model), dataset=calls[::3])
    assert [row.precision for row in relayq.layers(mod)] == ["float32", "int8", "int8", "int8"]
    assert max(errors(relayq.build(mod), model, calls[:6])) < 0.06


@pytest.mark.parametrize("target", ["cpu", "cpu:x86-64,haswell"])
def test_an_arm_that_is_not_taken_raises_no_error(target, tmp_path):
    net, first, second = (Net(prefix=x) for x in ("", "first_", "second_"))
    row = net.input(dtype="int64")
    arms = first.graph(first.Gather(np.eye(3), row)), second.graph(second.Identity(np.ones(3)))
    model = net.model(net.If(net.Less(row, 4), then_branch=arms[0], else_branch=arms[1]))
    relayq.build(relayq.from_onnx(model), target).export_library(tmp_path / "model.so")
    loaded = relayq.load(tmp_path / "model.so")
    assert [loaded(np.array(n)).tolist() for n in (1, 9)] == [[0, 1, 0], [1, 1, 1]]
    with pytest.raises(RelayqError):
        loaded(np.array(3))


def test_a_bound_input_drops_the_other_arm(tmp_path):
    model, calls = branching()
    assert len(relayq.layers(relayq.from_onnx(model, constants={"mode": 0}))) == 2
    onnx.save(model, tmp_path / "model.onnx")
    main(["compile", str(tmp_path / "model.onnx"), "-o", str(tmp_path / "model.so"), "--constant", "mode=1"])
    found = relayq.load(tmp_path / "model.so")(calls[1]["x"])
    assert relative_error(found, *run_onnxruntime(model, calls[1])) < 0.06
    for constants in ({"mode": 0.5}, {"mode": [1, 2]}, {"rate": 1}):
        with pytest.raises(RelayqError, match="cannot be|inputs are"):
            relayq.from_onnx(model, constants=constants)


def test_nested_convs_do_not_move_the_indices_of_others():
    net, first, second = (Net(prefix=x) for x in ("", "first_", "second_"))
    x = net.conv(net.input(1, 4, 3, 3), 4, 4, 1, 1)
    arms = first.graph(first.conv(x, 4, 4, 1, 1)), second.graph(second.Neg(x))
    y = net.If(net.input(dtype="bool"), then_branch=arms[0], else_branch=arms[1])
    with relayq.qconfig(skip_conv_layers=[-1]):
        table = relayq.layers(relayq.quantize(relayq.from_onnx(net.model(net.conv(y, 4, 4, 1, 1)))))
    assert [(x.name, x.precision) for x in table] == [
        ("conv0", "int8"),
        ("conv2", "float32"),
        ("first_conv0", "int8"),
    ]


def test_each_turn_of_a_loop_is_quantized():
    model, calls = looping()
    mod = relayq.quantize(relayq.from_onnx(model))
    assert [row.precision for row in relayq.layers(mod)] == ["int8"] * 6
    for found, expected in zip(
        relayq.build(mod)(**calls[-1]), run_onnxruntime(model, calls[-1]), strict=True
    ):
        assert relative_error(found, expected) < 0.06


def test_layers_before_and_after_suppression_are_quantized(tmp_path):
    model, calls = detecting()
    with relayq.qconfig(save_ranges=tmp_path / "ranges.json"):
        mod = relayq.quantize(relayq.from_onnx(model), dataset=calls)
    assert [row.precision for row in relayq.layers(mod)] == ["int8"] * 3
    library = relayq.build(tvm.ir.load_json(tvm.ir.save_json(mod)))
    assert [x.shape for x in library(**calls[1])] == [(0, 4), (0, 4)]
    assert {x.layer for x in library.model.time_kernels(1)} >= {x.name for x in relayq.layers(mod)}
    best = [(library(**feeds)[1][0], run_onnxruntime(model, feeds)[1][0]) for feeds in calls[::4]]
    assert np.median([relative_error(*pair) for pair in best]) < 0.05
    with relayq.qconfig(load_ranges=tmp_path / "ranges.json"):
        again = relayq.build(relayq.quantize(relayq.from_onnx(model)))
    assert_same_results(again(**calls[0]), library(**calls[0]))


def test_a_changed_length_does_not_mislead_the_guard():
    model, calls = speaking()
    lengths = []

    def metric(candidate):
        lengths.append(len(candidate(**calls[-1])))
        return 0.0

    with relayq.qconfig(metric=metric):
        mod = relayq.quantize(relayq.from_onnx(model), dataset=calls)
    assert [row.precision for row in relayq.layers(mod)] == ["int8"] * 4
    assert relayq.findings(mod).error < 0.05
    expected = len(run_onnxruntime(model, calls[-1])[0])
    assert [*lengths, len(relayq.build(mod)(**calls[-1]))] == pytest.approx([expected] * 3, abs=3)


def test_a_negative_count_is_an_error():
    net = Net()
    library = relayq.build(relayq.from_onnx(net.model(net.ConstantOfShape(net.input(1, dtype="int64")))))
    assert library(np.array([3])).tolist() == [0, 0, 0]
    with pytest.raises(RelayqError, match="count 1 must be from 0"):
        library(np.array([-3]))


def test_random_numbers_follow_their_seed_and_change_at_each_call():
    x = normal(50, 8)
    mod = relayq.quantize(relayq.from_onnx(noisy()), dataset=[normal(50, 8, seed=i) for i in range(8)])
    assert relayq.findings(mod).error < 0.05
    library = relayq.build(mod)
    (gauss, flat, _), (later, *_) = library(x), library(x)
    assert [gauss.mean(), gauss.std(), flat.mean(), flat.var() * 12] == pytest.approx(
        [3, 2, -0.5, 1], rel=0.05
    )
    assert np.mean(np.abs(gauss - 3) > 4) == pytest.approx(0.046, abs=0.015)
    assert abs(np.corrcoef(gauss.ravel(), later.ravel())[0, 1]) < 0.06
    same, other = (relayq.build(relayq.from_onnx(noisy(seed)))(x)[0] for seed in (1.0, 2.0))
    np.testing.assert_allclose(same, gauss, atol=1e-4)
    assert abs(np.corrcoef(gauss.ravel(), other.ravel())[0, 1]) < 0.06


def test_all_unknown_ops_are_named_at_once():
    net = Net()
    y = net.Bar(net.Relu(net.Foo(net.input(2), domain="mine")), domain="mine")
    with pytest.raises(RelayqError, match=r"\(Foo\) is not supported.* either: Bar, Baz\.$"):
        relayq.from_onnx(net.model(net.Baz(y, domain="mine")))
