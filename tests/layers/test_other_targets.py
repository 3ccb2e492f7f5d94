"""Targets without relayq's kernels get TVM's own integer ops, with the same numbers."""

import numpy as np
import pytest
import stock
import tvm
from chains import random_chain
from graphs import assert_close, graph_of, random_conv, random_inputs
from networks import model_of, outputs_of, recurrent, segmenter, speech, transformer, video
from onnx_models import Net, random_feeds, relative_error, run_onnxruntime

import relayq
from relayq import hosts
from relayq.graph import build as b
from relayq.graph.ops import evaluate
from relayq.passes.fuse import fuse
from relayq.passes.plain import in_plain_ops
from relayq.passes.simplify import simplify


def quantized(model, calibrated=True):
    with relayq.qconfig(guard=False):
        return relayq.quantize(
            relayq.from_onnx(model), dataset=random_feeds(model, 16) if calibrated else None
        )


@pytest.mark.parametrize("seed", range(30))
def test_plain_ops_compute_what_the_layers_do(seed):
    rng = np.random.default_rng(seed)
    graph = fuse(simplify(random_conv(rng) if seed % 2 else random_chain(rng)))
    inputs = random_inputs(rng, graph)
    for found, expected in zip(evaluate(in_plain_ops(graph), *inputs), evaluate(graph, *inputs), strict=True):
        assert_close(found, expected, 1e-4)


@pytest.mark.parametrize("calibrated", [True, pytest.param(False, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "network",
    [speech, *(pytest.param(x, marks=pytest.mark.slow) for x in (video, segmenter, transformer, recurrent))],
)
def test_the_c_target_runs_with_relayqs_accuracy(network, calibrated):
    model = model_of(network)
    mod, feeds = quantized(model, calibrated), random_feeds(model, 16)[3]
    in_c, on_kernels = (outputs_of(relayq.build(mod, target), feeds) for target in ("c", "cpu"))
    for found, usual, exact in zip(in_c, on_kernels, run_onnxruntime(model, feeds), strict=True):
        assert relative_error(found, exact) < min(1.3 * relative_error(usual, exact), 0.06)


@pytest.mark.slow
def test_compressed_weights_and_scatters_run_as_stock_ops():
    net = Net()
    rows = net.Gather(net.weights(40, 64), net.input(2, 3, dtype="int64"))
    model = net.model(
        net.ScatterElements(
            net.dense(rows, 64, 8), np.ones((2, 3, 1), "int64"), np.ones((2, 3, 1), "f"), axis=2
        )
    )
    mod, ids = relayq.compress_weights(relayq.from_onnx(model), "int8"), np.array([[0, 39, -1], [5, 6, 7]])
    assert relative_error(relayq.build(mod, "c")(ids), run_onnxruntime(model, {"x0": ids})[0]) < 0.02


def test_a_bad_value_gives_nan():
    x, ids = b.placeholder("x", (4, 3)), b.placeholder("ids", (2,), "int64")
    graph = in_plain_ops(graph_of(b.gather(b.dequantize(b.quantize(x, 0.5, 9), 0.5, 9), ids)))
    ones = np.ones((4, 3), "float32")
    run = relayq.build(hosts.current().lower(graph, stock=True), "c")
    assert (run(ones, np.array([-4, 3])) == 1).all()
    assert np.isnan(run(ones, np.array([0, 4]))).all()
    assert np.isnan(run(np.where(np.eye(4, 3), np.nan, ones), np.array([3, 3]))).all()


@pytest.mark.slow
@pytest.mark.parametrize("target", ["opencl", "metal"])
def test_gpus_of_other_makers_build(target, tmp_path):
    assert relayq.build(quantized(model_of(speech), calibrated=False), target).compiled
    mod = quantized(model_of(segmenter))
    library = relayq.build(mod, target)
    compiled = library.compiled.get_lib() if stock.RELAY else library.compiled.mod
    assert "char" in "".join(device_sources(compiled, target))
    library.export_library(tmp_path / "model.so")
    with pytest.raises(relayq.RelayqError, match=f"is for {target}"):
        relayq.load(tmp_path / "model.so")
    with tvm.target.Target(target):
        assert stock.build(mod, target)


def device_sources(module, kind):
    if (module.type_key if stock.RELAY else module.kind) == kind:
        yield module.get_source() if stock.RELAY else module.inspect_source()
    for each in module.imported_modules if stock.RELAY else module.imports:
        yield from device_sources(each, kind)


def test_a_backend_can_match_the_integer_convs():
    model = model_of(speech)
    mod, feeds = relayq.to_stock_ops(quantized(model)), random_feeds(model, 16)[3]
    calls = []
    stock.ir.analysis.post_order_visit(mod["main"].body, calls.append)
    calls = [call for call in calls if isinstance(call, stock.ir.Call)]
    convs = [call for call in calls if call.op.name.endswith("nn.conv2d")]
    assert len(convs) == 3 and not any("relayq" in call.op.name for call in calls)
    assert {str((x.checked_type if stock.RELAY else x.ty).dtype) for call in convs for x in call.args} == {
        "int8"
    }
    assert relative_error(stock.run(mod, *feeds.values())[0], run_onnxruntime(model, feeds)[0]) < 0.05
