"""Relay's QNN modules, as its TFLite and PyTorch frontends write them, against TVM's own results."""

import numpy as np
import pytest
import stock
import tvm

import relayq

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not stock.RELAY, reason="only Relay has QNN")]


def network(dtype, weight_zero, through_int32):
    relay, qnn, rng = tvm.relay, tvm.relay.qnn.op, np.random.default_rng(0)
    middle = 128 if dtype == "uint8" else 0
    grid = relay.const(0.05), relay.const(middle - 20)

    def layer(op, x, shape, filters, depth, **options):
        weights = relay.const(
            rng.integers(-100, 100, shape) + weight_zero, "uint8" if weight_zero else "int8"
        )
        scales = np.float32(rng.uniform(0.01, 0.02, () if weight_zero else filters) / depth**0.5)
        sums = op(x, weights, grid[1], relay.const(weight_zero), grid[0], relay.const(scales), **options)
        sums = relay.nn.bias_add(sums, relay.const(rng.integers(-999, 999, filters), "int32"), -1)
        scales, out = relay.const(np.float32(scales * 0.05)), "int32" if through_int32 else dtype
        codes = qnn.requantize(sums, scales, relay.const(0), *grid, axis=-1, out_dtype=out)
        return relay.cast(relay.clip(codes, middle - 60, middle + 100), dtype)

    x = relay.var("x", shape=(1, 8, 8, 16), dtype="float32")
    window = {"kernel_size": (3, 3), "channels": 16, "padding": (1, 1), "data_layout": "NHWC"}
    y = layer(
        qnn.conv2d,
        qnn.quantize(x, *grid, out_dtype=dtype),
        (3, 3, 16, 16),
        16,
        144,
        kernel_layout="HWIO",
        **window,
    )
    z = layer(qnn.conv2d, y, (3, 3, 16, 1), 16, 9, kernel_layout="HWOI", groups=16, **window)
    y = qnn.concatenate([qnn.add(y, z, *grid * 3), y], [grid[0]] * 2, [grid[1]] * 2, *grid, 3)
    y = relay.cast(relay.nn.avg_pool2d(relay.cast(y, "int32"), (4, 4), (4, 4), layout="NHWC"), dtype)
    y = layer(qnn.dense, relay.reshape(y, (1, -1)), (40, 128), 40, 128, units=40)
    return tvm.IRModule.from_expr(qnn.dequantize(y, *grid))


@pytest.mark.parametrize("form", [("int8", 0, False), ("uint8", 120, False), ("uint8", 0, True)])
def test_it_keeps_its_scales_and_runs_on_relayqs_kernels(form):
    mod, x = network(*form), stock.Weights().normal(1, 8, 8, 16)
    quantized = relayq.quantize(mod)
    assert [(row.precision, row.reason) for row in relayq.layers(quantized)] == [("int8", "")] * 3
    with tvm.transform.PassContext(disabled_pass=["qnn.Legalize"]):
        (expected,) = stock.run(
            tvm.relay.qnn.transform.CanonicalizeOps()(tvm.relay.transform.InferType()(mod)), x, opt_level=0
        )
    steps = np.abs(relayq.build(quantized)(x) - expected) / 0.05
    assert expected.std() > 0.2 and steps.max() < 1.01 and steps.mean() < 0.2
