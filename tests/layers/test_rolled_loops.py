"""Loops whose turns are known only at run time, against ONNX Runtime."""

import numpy as np
import pytest
from gpus import runnable
from onnx_models import Net, relative_error, run_onnxruntime

import relayq

pytestmark = pytest.mark.slow

WIDTH = 32


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, "float32")


def loop_body(prefix="body"):
    body = Net(prefix=prefix)
    return body, body.input(dtype="int64"), body.input(dtype="bool"), body.input(2, WIDTH)


def counted():
    """The caller gives the turns. Two states swap, and the body reads from outside and stacks a result."""
    net, (body, turn, going_on, state) = Net(), loop_body()
    x, turns, other = net.input(2, WIDTH), net.input(dtype="int64"), body.input(2, WIDTH)
    outside = net.dense(x, WIDTH, WIDTH)
    mixed = body.Tanh(body.Add(body.dense(state, WIDTH, WIDTH), outside))
    row = body.Add(mixed, body.Cast(turn, to=1))
    graph = body.graph(body.Identity(going_on), body.Add(mixed, other), body.Identity(state), row)
    last, _, rows = net.Loop(turns, "", x, np.zeros((2, WIDTH)), body=graph, outputs=3)
    calls = [{x: normal(2, WIDTH, seed=n), turns: np.array(n % 7 + 1)} for n in range(8)]
    return net.model(net.dense(last, WIDTH, 8), rows), calls


def until_large():
    """It has no limit."""
    net, (body, _, _, state) = Net(), loop_body()
    grown = body.Add(body.Add(state, body.Sigmoid(body.dense(state, WIDTH, WIDTH))), 20.0)
    graph = body.graph(body.Less(body.ReduceMean(grown, keepdims=0), 90.0), grown)
    x = net.input(2, WIDTH)
    starts = net.Less(net.ReduceMean(x, keepdims=0), 90.0)
    return net.model(net.Loop("", starts, x, body=graph)), [
        {x: normal(2, WIDTH) + n} for n in (0, 40, 100, 60)
    ]


def scanning():
    """Backwards, along an open second axis."""
    net, body = Net(), Net(prefix="body")
    state, element = body.input(2, WIDTH), body.input(2, WIDTH)
    after = body.Tanh(body.Add(body.dense(state, WIDTH, WIDTH), element))
    x, settings = (
        net.input(2, "steps", WIDTH),
        ("input_axes", "input_directions", "output_axes", "output_directions"),
    )
    attributes = {f"scan_{name}": [1] for name in settings}
    graph = body.graph(after, body.Neg(after))
    results = net.Scan(np.zeros((2, WIDTH)), x, body=graph, num_scan_inputs=1, outputs=2, **attributes)
    return net.model(*results), [{x: normal(2, n, WIDTH, seed=n)} for n in (1, 5, 30, 9)]


def assert_agrees(module, model, calls, tolerance):
    for feeds in calls:
        found = module(**feeds)
        for x, expected in zip(
            found if isinstance(found, tuple) else [found], run_onnxruntime(model, feeds), strict=True
        ):
            assert relative_error(x, expected) < tolerance


@pytest.mark.parametrize("make", [counted, until_large, scanning])
def test_in_float_and_quantized(make):
    model, calls = make()
    assert_agrees(relayq.build(relayq.from_onnx(model)), model, calls, 1e-5)
    for dataset in (None, calls):
        qmod = relayq.quantize(relayq.from_onnx(model), dataset=dataset)
        assert [row.precision for row in relayq.layers(qmod) if row.nested] == ["int8"]
        assert_agrees(relayq.build(qmod), model, calls, 0.04)


@pytest.mark.cuda
@pytest.mark.parametrize("make", [counted, until_large])
def test_on_cuda(make):
    model, calls = make()
    assert_agrees(
        relayq.build(relayq.quantize(relayq.from_onnx(model)), runnable(80)), model, calls[:3], 0.04
    )


def test_random_numbers_in_the_body_are_refused():
    net, (body, _, going_on, state) = Net(), loop_body()
    graph = body.graph(body.Identity(going_on), body.Add(state, body.RandomNormalLike(state)))
    model = net.model(net.Loop(net.input(dtype="int64"), "", net.input(2, WIDTH), body=graph))
    with pytest.raises(relayq.RelayqError, match="random numbers"):
        relayq.from_onnx(model)
