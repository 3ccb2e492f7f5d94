"""The guard's middle precision: 8-bit weights under float activations."""

import numpy as np
import pytest
from onnx_models import Net, relative_error, run_onnxruntime

import relayq

pytestmark = pytest.mark.slow


def rows(seed):
    """Most are quiet, and a few so loud that no one range serves both."""
    rng = np.random.default_rng(seed)
    return (rng.standard_normal((16, 128)) * np.where(np.arange(16) % 8, 1, 300)[:, None]).astype("float32")


def test_a_layer_that_only_its_input_harms_keeps_8_bit_weights(tmp_path):
    net = Net()
    first = net.MatMul(net.input(16, 128), net.weights(128, 128))
    model = net.model(net.dense(net.LayerNormalization(first, np.ones(128)), 128, 128))
    mod, dataset = relayq.from_onnx(model), [rows(seed) for seed in range(8)]
    with relayq.qconfig(save_ranges=tmp_path / "ranges.json"):
        qmod = relayq.quantize(mod, dataset=dataset)
    library, findings = relayq.build(qmod), relayq.findings(qmod)
    assert (findings.weight_only, findings.skip_layers) == (("matmul0",), ())
    assert "cpu.packed_gemm" in [kernel["name"] for kernel in library.manifest.kernels.values()]
    assert relative_error(library(rows(9)), run_onnxruntime(model, {"x0": rows(9)})[0]) < 0.03
    with relayq.qconfig(load_ranges=tmp_path / "ranges.json"):
        np.testing.assert_array_equal(relayq.build(relayq.quantize(mod))(rows(9)), library(rows(9)))
