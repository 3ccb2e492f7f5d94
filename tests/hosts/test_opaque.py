"""What relayq has no rule for stays in the module, between quantized layers, and keeps working."""

import numpy as np
import pytest
import stock
import tvm
from stock import RELAY, const, ir, nn, op, relative_error

import relayq

WEIGHTS = stock.Weights(1)
SHAPE = (1, 8, 6, 6)
IMAGE = WEIGHTS.normal(*SHAPE)


def conv(x):
    return WEIGHTS.conv(x, 8, 8, size=1)


def check(mod, *arrays, precisions=("int8", "int8")):
    """Calibration runs the opaque nodes alone, and each build runs them in place."""
    names = [f"x{i}" for i in range(len(arrays))]
    expected = stock.run_on_vm(mod, *arrays)
    with relayq.qconfig(guard=False):
        quantized = relayq.quantize(mod, dataset=[dict(zip(names, arrays, strict=True))])
    assert tuple(row.precision for row in relayq.layers(quantized)) == precisions
    reloaded = tvm.ir.load_json(tvm.ir.save_json(quantized))
    own = relayq.build(reloaded)(*arrays)
    for results in (stock.run_on_vm(reloaded, *arrays), own if isinstance(own, tuple) else [own]):
        for actual, wanted in zip(results, expected, strict=True):
            assert relative_error(actual, wanted) < 0.05


def test_unknown_ops_and_a_skip_connection_around_them():
    x = stock.var("x0", SHAPE)
    y = conv(x)
    check(stock.module([x], op.add(conv(op.cos(op.sin(y))), y)), IMAGE)


@pytest.mark.slow
def test_tuples_integers_and_booleans():
    x, count = stock.var("x0", SHAPE), stock.var("x1", (1,), "int32")
    y = conv(x)
    largest = op.topk(y, 3)[0]
    shifted = op.add(y, stock.cast(op.multiply(count, count), "float32"))
    gated = op.where(op.greater(x, const(0.0)), shifted, y)
    check(stock.module([x, count], [largest, conv(gated), count, x]), IMAGE, np.array([2], "int32"))


def test_weights_that_an_unknown_op_makes_from_constants_are_quantized():
    x = stock.var("x0", SHAPE)
    mod = stock.module([x], nn.conv2d(x, op.sin(WEIGHTS.filters(8, 8, 1, 1))))
    assert [row.precision for row in relayq.layers(relayq.annotate()(mod))] == ["int8"]


def branching_module():
    x, flag = stock.var("x0", SHAPE), stock.var("x1", (), "bool")
    if RELAY:
        y = conv(x)
        return stock.module([x, flag], conv(op.add(ir.If(flag, op.tanh(y), op.abs(y)), y)))
    builder = ir.BlockBuilder()
    with builder.function("main", [x, flag]):
        y = builder.emit(conv(x))
        builder.emit_func_output(conv(op.add(builder.emit(ir.If(flag, op.tanh(y), op.abs(y))), y)))
    return builder.get()


@pytest.mark.slow
def test_a_branch():
    check(branching_module(), IMAGE, np.array(False))


@pytest.mark.slow
def test_a_call_of_another_function():
    x, inner = stock.var("x0", SHAPE), stock.var("inner", SHAPE)
    helper = stock.module([inner], op.tanh(inner))["main"]
    if RELAY:
        mod = tvm.IRModule({"helper": helper})
        shared = ir.var("shared")
        body = ir.Let(shared, conv(x), conv(op.add(mod.get_global_var("helper")(shared), shared)))
        mod["main"] = ir.Function([x], body)
    else:
        builder = ir.BlockBuilder()
        name = builder.add_func(helper.without_attr("global_symbol"), "helper")
        with builder.function("main", [x]):
            builder.emit_func_output(conv(name(conv(x))))
        mod = builder.get()
    check(mod, IMAGE)


@pytest.mark.slow
def test_layers_in_a_branch_and_in_another_function_are_quantized():
    x, inner, flag = stock.var("x0", SHAPE), stock.var("inner", SHAPE), stock.var("x1", (), "bool")
    helper = stock.module([inner], nn.relu(conv(inner)))["main"]
    if RELAY:
        mod = tvm.IRModule({"helper": helper})
        y = conv(x)
        mod["main"] = ir.Function([x, flag], conv(ir.If(flag, conv(y), mod.get_global_var("helper")(y)) + y))
    else:
        builder = ir.BlockBuilder()
        name = builder.add_func(helper.without_attr("global_symbol"), "helper")
        with builder.function("main", [x, flag]):
            y = builder.emit(conv(x))
            builder.emit_func_output(conv(builder.emit(ir.If(flag, conv(y), name(y)))))
        mod = builder.get()
    quantized = relayq.quantize(
        mod, dataset=[(WEIGHTS.normal(*SHAPE), np.array(i % 2 == 0)) for i in range(32)]
    )
    assert [(row.nested, row.precision) for row in relayq.layers(quantized)] == [
        (x, "int8") for x in (0, 0, 1, 1)
    ]
    library = relayq.build(quantized)
    for taken in map(np.array, (True, False)):
        assert stock.relative_error(library(IMAGE, taken), stock.run_on_vm(mod, IMAGE, taken)[0]) < 0.06


@pytest.mark.slow
def test_a_shape_that_depends_on_the_data():
    x = stock.var("x0", SHAPE)
    found = op.argwhere(op.greater(x, const(0.0))) if RELAY else op.nonzero(op.greater(x, const(0.0)))
    check(stock.module([x], [conv(conv(x)), found]), IMAGE)


@pytest.mark.slow
def test_an_integer_conv_keeps_its_index_and_builds_for_this_cpu():
    x, codes = stock.var("x0", SHAPE), stock.var("x1", (1, 16, 6, 6), "uint8")
    filters = WEIGHTS.random.integers(-9, 9, (16, 16, 1, 1))
    sums = nn.conv2d(codes, const(filters, "int8"), out_dtype="int32")
    with relayq.qconfig(skip_conv_layers=[2]):
        quantized = relayq.quantize(stock.module([x, codes], [sums, conv(conv(x))]))
    table = [(row.index, row.precision) for row in relayq.layers(quantized)]
    assert table == [(0, "uint8"), (1, "int8"), (2, "float32")]
    values = WEIGHTS.random.integers(0, 255, (1, 16, 6, 6), "uint8")
    expected = np.einsum("nchw,oc->nohw", values, filters[:, :, 0, 0])
    np.testing.assert_array_equal(relayq.build(quantized)(IMAGE, values)[0], expected)


@pytest.mark.relax
@pytest.mark.slow
def test_leftover_ops_are_fused_vectorized_and_threaded():
    from relayq.hosts.relax import leftovers

    x = stock.var("x0", (1, 8, 64, 64))
    mod = relayq.quantize(stock.module([x], op.cos(op.sin(conv(x)))))
    target = tvm.target.Target("llvm")
    (fused,) = (
        f for _, f in leftovers.prepare(mod, target).functions_items() if isinstance(f, tvm.tirx.PrimFunc)
    )
    with target:
        stock_pipeline = ir.transform.LegalizeOps()(mod)
    for function in (fused, stock_pipeline["tir_sin"], stock_pipeline["tir_cos"]):
        assert "T.parallel" in function.script()
        assert "T.vectorized" in function.script()


@pytest.mark.relay
@pytest.mark.slow
def test_a_qnn_conv_builds_for_this_cpu():
    codes, zero = stock.var("x0", (1, 16, 6, 6), "uint8"), const(0, "int32")
    filters = const(WEIGHTS.random.integers(-9, 9, (16, 16, 1, 1)), "int8")
    sums = ir.qnn.conv2d(codes, filters, const(128, "int32"), zero, const(1.0), const(1.0), (1, 1), 16)
    mod, values = stock.module([codes], sums), WEIGHTS.random.integers(0, 255, (1, 16, 6, 6), "uint8")
    np.testing.assert_array_equal(relayq.build(mod)(values), stock.run(mod, values)[0])


@pytest.mark.cuda
@pytest.mark.slow
def test_leftover_ops_run_on_a_gpu():
    x = stock.var("x0", SHAPE)
    y = conv(op.cos(op.sin(conv(x))))
    quantized = relayq.quantize(stock.module([x], [nn.log_softmax(op.reshape(x, (8, 36))), y]))
    for actual, expected in zip(
        relayq.build(quantized, "cuda")(IMAGE), stock.run(quantized, IMAGE), strict=True
    ):
        assert relative_error(actual, expected) < 0.02
