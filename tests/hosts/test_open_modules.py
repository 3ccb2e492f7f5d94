"""Modules with `relay.Any()` or Relax's symbolic sizes, built and run by stock TVM."""

import numpy as np
import pytest
import stock
import tvm
from stock import nn, op, relative_error

import relayq

pytestmark = pytest.mark.slow


def open_size(name):
    return tvm.relay.Any() if stock.RELAY else tvm.tirx.Var(name, "int64")


def network(shape, between=nn.relu):
    draw, x = stock.Weights(), stock.var("x", shape)
    y = nn.relu(draw.conv(x, 3, 16))
    y = between(nn.max_pool2d(op.add(draw.conv(y, 16, 16), y), (2, 2), strides=(2, 2)))
    y = op.mean(draw.conv(y, 16, 8, 1), axis=[2, 3])
    return stock.module([x], draw.dense(y, 8, 10))


def images(*shape):
    return stock.Weights(sum(shape)).normal(*shape)


CALLS = [images(1 + i % 3, 3, 6 + i, 20 - i) for i in range(9)]


@pytest.mark.parametrize("between", [nn.relu, op.sin], ids=["whole", "around an op left to TVM"])
@pytest.mark.parametrize("dataset", [CALLS, None], ids=["calibrated", "no dataset"])
def test_every_layer_is_quantized_and_stock_tvm_runs_it(between, dataset):
    mod = relayq.quantize(
        network([open_size("n"), 3, open_size("h"), open_size("w")], between), dataset=dataset
    )
    assert [row.precision for row in relayq.layers(mod)] == ["int8"] * 4
    library = relayq.build(tvm.ir.load_json(tvm.ir.save_json(mod)))
    for x in (images(1, 3, 7, 14), images(5, 3, 17, 11)):
        (expected,) = stock.run(network(x.shape, between), x, opt_level=1)
        assert relative_error(library(x), expected) < 0.04
    assert relative_error(stock.run_on_vm(mod, x)[0], expected) < 0.04


def test_an_open_batch_gives_the_bits_of_a_fixed_one():
    data = images(24, 3, 8, 8)
    with relayq.qconfig(guard=False):
        opened, fixed = (relayq.quantize(network([n, 3, 8, 8]), dataset=data) for n in (open_size("n"), 1))
    one_by_one = np.concatenate(list(map(relayq.build(fixed), data[:7, None])))
    np.testing.assert_allclose(relayq.build(opened)(data[:7]), one_by_one, atol=1e-5)


def test_stock_ops_take_an_open_batch():
    mod = relayq.quantize(network([open_size("n"), 3, 8, 8]), dataset=images(16, 3, 8, 8))
    x = images(3, 3, 8, 8)
    assert relative_error(stock.run_on_vm(relayq.to_stock_ops(mod), x)[0], relayq.build(mod)(x)) < 0.01
