"""Whole networks on CUDA: several architectures, ranges that are measured at run time, and float16."""

import numpy as np
import pytest
from gpus import counted, only_emulated, runnable
from onnx_models import Net, random_feeds, relative_error, run_onnxruntime

import relayq
from relayq.errors import RelayqError

pytestmark = [pytest.mark.cuda, pytest.mark.slow]


def blocks(batch=2, dtype="float32"):
    """Seven layers, with ranges by sample, by pixel and by channel, and some with a zero point."""
    net = Net(dtype=dtype)
    x = net.Relu(net.conv(net.input(batch, 3, 12, 12), 3, 32, 3, 3, pads=[1] * 4))
    y = net.Relu(net.conv(net.conv(x, 32, 16, 1, 1), 16, 32, 3, 3, pads=[1] * 4, strides=[2, 2]))
    y = net.conv(net.conv(y, 32, 32, 3, 3, pads=[1] * 4, group=32), 32, 32, 1, 1)
    joined = net.Relu(net.Add(y, net.conv(x, 32, 32, 1, 1, strides=[2, 2])))
    return net.model(net.conv(joined, 32, 16, 1, 1))


@only_emulated
def test_each_architecture_runs_its_own_kernels(monkeypatch, tmp_path):
    model = blocks()
    (feeds,), qmod = (
        random_feeds(model),
        relayq.quantize(relayq.from_onnx(model), dataset=random_feeds(model, 2)),
    )
    relayq.build(qmod, "cuda:sm_90,sm_75").export_library(tmp_path / "model.so")
    expected, kernels = relayq.build(qmod, "cpu")(**feeds), {}
    for arch in (75, 86, 90):
        monkeypatch.setenv("EMULATE_ARCH", f"sm_{arch}")
        module = relayq.load(tmp_path / "model.so")
        launches = counted(lambda module=module: np.testing.assert_array_equal(module(**feeds), expected))
        kernels[arch] = {launch["kernel"] for launch in launches}
    assert kernels[75] == kernels[86] != kernels[90]


@pytest.mark.parametrize(
    ("target", "options", "message"),
    [
        ("cuda:sm_61,sm_80", {}, "other layouts"),
        ("cuda:sm_80,", {}, "not a CUDA"),
        ("cpu", {"tensor_cores": False}, "Only"),
    ],
)
def test_targets_that_make_no_sense_are_refused(target, options, message):
    with pytest.raises(RelayqError, match=message):
        relayq.build(relayq.from_onnx(blocks()), target, **options)


@pytest.mark.parametrize(("batch", "tensor_cores"), [(2, False), ("batch", True)])
def test_ranges_are_measured_in_epilogues(batch, tensor_cores):
    qmod = relayq.quantize(relayq.from_onnx(blocks(batch), {"batch": "1..4"} if batch == "batch" else None))
    module, on_cpu = (
        relayq.build(qmod, runnable(80), tensor_cores=tensor_cores).model,
        relayq.build(qmod, "cpu"),
    )
    for size in (100, 1):  # The second call must not see the first one's extremes.
        x = random_feeds(blocks())[0]["x0"] * np.float32([size, size / 10]).reshape(2, 1, 1, 1)
        np.testing.assert_array_equal(module(x), on_cpu(x))
    assert relative_error(module(x), run_onnxruntime(blocks(), {"x0": x})[0]) < 0.03
    assert len(counted(lambda: module(x))) <= 2 * 7 + 5
    x[1, 1, 1, 1] = np.nan
    with pytest.raises(RelayqError, match="NaN"):
        module(x)


def test_a_float16_model_runs_on_tensor_cores():
    model = blocks(dtype="float16")
    (feeds,), module = random_feeds(model), relayq.build(relayq.from_onnx(model), runnable(80)).model
    expected = run_onnxruntime(blocks(), {"x0": feeds["x0"].astype("float32")})[0]
    assert relative_error(module(**feeds).astype("float32"), expected) < 2e-3
    assert "cuda.conv2d_half_mma" in {row.kernel for row in module.time_kernels(1)}
