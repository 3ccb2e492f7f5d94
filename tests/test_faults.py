"""Inputs that break other quantizers, written with stock TVM and run as compiled modules.

The faults of calibration are in tests/accuracy, those of CUDA in tests/cuda, those of QDQ models in
tests/layers, and those of tuning logs in tests/hosts/test_autotvm.py.
"""

import subprocess
import sys

import numpy as np
import pytest
import stock
from stock import const, nn, op, relative_error

import relayq
from relayq import hosts
from relayq.graph.node import post_order
from relayq.hosts.rules import RULES

SHAPE = (1, 8, 6, 6)


@pytest.fixture
def draw():
    return stock.Weights(6)


@pytest.fixture
def x():
    return stock.var("x", SHAPE)


@pytest.fixture(params=["static", pytest.param("dynamic", marks=pytest.mark.slow)])
def check(request):
    """Quantizes, builds and runs a module. Returns it with its results, if those are near stock TVM's."""

    def run(mod, *arrays, tolerance=0.05, **options):
        graph = hosts.current().lift(mod)
        arrays = arrays or [stock.Weights(i).normal(*node.shape) for i, node in enumerate(graph.inputs)]
        dataset = [{node.name: array for node, array in zip(graph.inputs, arrays, strict=True)}]
        with relayq.qconfig(guard=False, **options):
            quantized = relayq.quantize(mod, dataset=dataset if request.param == "static" else None)
        results = stock.run(quantized, *arrays)
        for actual, expected in zip(results, stock.run(mod, *arrays, opt_level=0), strict=True):
            assert relative_error(actual, expected) < tolerance
        return quantized, results

    return run


def precisions(mod):
    return [row.precision for row in relayq.layers(mod)]


def test_a_dense_output_beside_a_skipped_conv(check, draw, x):
    dense = draw.dense(op.reshape(x, (1, 288)), 288, 10)
    quantized, _ = check(stock.module([x], [dense, draw.conv(x, 8, 8)]), skip_conv_layers=[0])
    assert [(row.op, row.precision) for row in relayq.layers(quantized)] == [
        ("conv2d", "float32"),
        ("dense", "int8"),
    ]


def test_a_float_layer_in_the_middle_and_a_conv_after_a_global_pool(check, draw, x):
    y = draw.conv(nn.relu(draw.conv(nn.relu(draw.conv(x, 8, 8)), 8, 8)), 8, 8)
    quantized, _ = check(
        stock.module([x], draw.conv(stock.global_pool(y), 8, 8, size=1)), skip_conv_layers=[1]
    )
    assert precisions(quantized) == ["int8", "float32", "int8", "int8"]


@pytest.mark.slow
def test_two_branches_near_full_scale_do_not_wrap(check, x):
    left, right = (nn.conv2d(x, const(np.eye(8).reshape(8, 8, 1, 1) * gain)) for gain in (1, 0.99))
    pooled = stock.global_pool(nn.relu(op.add(left, right)))
    values = np.linspace(7.5, 7.99, 288, dtype="float32").reshape(SHAPE)
    _, (result,) = check(
        stock.module([x], nn.conv2d(pooled, const(np.ones((1, 8, 1, 1))))), values, tolerance=0.01
    )
    assert result.min() > 0


@pytest.mark.slow
def test_large_weights_and_exact_ratios_of_scales(check, x):
    identity = np.eye(8).reshape(8, 8, 1, 1)
    outputs = [nn.conv2d(nn.conv2d(x, const(identity * gain)), const(identity)) for gain in (256, 0.5, 1, 2)]
    check(stock.module([x], outputs), tolerance=0.02)


@pytest.mark.slow
def test_a_gate_on_either_side_of_a_product(check, draw, x):
    gate = stock.var("gate", SHAPE)
    products = [op.multiply(*[draw.conv(x, 8, 8), op.sigmoid(gate)][::order]) for order in (1, -1)]
    quantized, _ = check(stock.module([x, gate], products))
    assert precisions(quantized) == ["int8"] * 2


@pytest.mark.slow
def test_two_consumers_and_a_concat_of_both_precisions(check, draw, x):
    shared = draw.conv(x, 8, 8)
    joined = stock.concat([draw.conv(shared, 8, 4), draw.conv(shared, 8, 4), op.tanh(x)], 1)
    quantized, _ = check(stock.module([x], draw.conv(joined, 16, 8)), skip_conv_layers=[2])
    assert precisions(quantized) == ["int8", "int8", "float32", "int8"]


def test_a_model_of_dense_layers_alone(check, draw):
    x = stock.var("x", (2, 16))
    quantized, _ = check(stock.module([x], draw.dense(nn.relu(draw.dense(x, 16, 32)), 32, 8)))
    assert precisions(quantized) == ["int8", "int8"]


def test_a_model_with_nothing_to_quantize_is_returned_with_a_message(check, x, caplog):
    check(stock.module([x], nn.softmax(x)), tolerance=1e-5)
    assert "Nothing was quantized" in caplog.text


@pytest.mark.slow
def test_grouped_convs(check, draw):
    inputs = {2 * depth: stock.var(f"x{depth}", (1, 2 * depth, 6, 6)) for depth in (1, 4, 6, 10)}
    outputs = [draw.conv(x, channels, channels, groups=2) for channels, x in inputs.items()]
    quantized, _ = check(stock.module(list(inputs.values()), outputs))
    assert precisions(quantized) == ["int8"] * 4


def test_data_movement_between_convs_stays_in_8_bits(draw, x):
    y = stock.transpose(draw.conv(x, 8, 8), [0, 2, 3, 1])
    y = stock.transpose(stock.pad(y, [(0, 0), (1, 2), (2, 1), (0, 0)]), [0, 3, 2, 1])
    with relayq.qconfig(guard=False):
        quantized = relayq.quantize(stock.module([x], draw.conv(y, 8, 8)), dataset=draw.normal(*SHAPE))
    *_, last_conv = (node for node in hosts.current().lift(quantized).nodes if node.info)
    assert {node.dtype for node in post_order(last_conv.inputs) if node.inputs} == {"uint8"}


@pytest.mark.slow
def test_zero_survives_an_activation_exactly(check, draw, x):
    activated = [nn.relu(draw.conv(x, 8, 8)), op.clip(draw.conv(x, 8, 8), 0.0, 6.0)]
    stored = [nn.conv2d(y, const(np.eye(8).reshape(8, 8, 1, 1))) for y in activated]
    _, results = check(stock.module([x], activated + stored), bias_correction=False)
    assert [result.min() for result in results] == [0] * 4


def test_a_failed_assertion_in_a_users_rule_is_raised(x, monkeypatch):
    def rule(call):
        assert call.args[0].rank == 2, "the user's own check"

    monkeypatch.setitem(RULES, "tanh", None)
    relayq.register_rule("tanh", rule)
    with pytest.raises(AssertionError, match="the user's own check"):
        relayq.layers(stock.module([x], op.tanh(x)))


def test_a_cpu_model_may_have_an_input_named_cuda(tmp_path):
    named = stock.var("cuda", (3,))
    mod, values = stock.module([named], op.negative(named)), np.float32([1, 2, 3])
    stock.build(mod).export_library(str(tmp_path / "stock.so"))
    for model in (relayq.build(mod).model, relayq.load(tmp_path / "stock.so")):
        assert model.device == "cpu"
        np.testing.assert_array_equal(model(values), -values)


@pytest.mark.parametrize("dtype", ["int8", "int32", "int64"])
def test_integer_division_by_a_negative_constant(dtype):
    whole, values = stock.var("whole", (32,), dtype), np.arange(-16, 16).astype(dtype)
    results = [each(whole, const(-3, dtype)) for each in (op.floor_mod, op.floor_divide, op.mod)]
    expected = values % -3, values // -3, np.fmod(values, -3)
    np.testing.assert_array_equal(relayq.build(stock.module([whole], results))(values), expected)


@pytest.mark.relay
@pytest.mark.slow
def test_inputs_that_share_a_name():
    from tvm.relay import testing

    mod, params = testing.lstm.get_workload(2, 8)
    dataset = [
        {"data": stock.Weights(i).normal(1, 8), "data_1": stock.Weights(-i % 99).normal(1, 8)}
        for i in range(8)
    ]
    library = relayq.build(relayq.quantize(mod, params, dataset))
    assert relative_error(library(**dataset[1]), relayq.build(mod, params=params)(**dataset[1])) < 0.1


@pytest.mark.relay
@pytest.mark.slow
def test_a_qnn_module_after_a_stock_build_of_it():
    """In a process of its own, since TVM settles how it lowers a requantize at the first one."""
    script = """
import numpy as np, relayq, tvm
from tvm import relay
from tvm.relay import const as c, qnn
x = relay.var("x", shape=(1, 8), dtype="uint8")
sums = qnn.op.dense(x, c(np.ones((16, 8), "int8")), c(1), c(0), c(0.5), c(0.5), 16)
mod = tvm.IRModule.from_expr(qnn.op.requantize(sums, c(0.25), c(0), c(0.5), c(5), out_dtype="uint8"))
with tvm.transform.PassContext(opt_level=3, config={"tir.disable_cse_tir": True}):
    relay.build(mod, "llvm -mcpu=haswell")
assert (relayq.build(relayq.quantize(mod))(np.full((1, 8), 3, "uint8")) == 13).all()
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.slow
def test_a_users_cuda_compiler_stays():
    script = """
import tvm
register = getattr(tvm, "register_global_func", None) or tvm.register_func
register("tvm_callback_cuda_compile", lambda *arguments: "mine", override=True)
import relayq
assert tvm.get_global_func("tvm_callback_cuda_compile")("") == "mine"
"""
    subprocess.run([sys.executable, "-c", script], check=True)
