"""An `ExportedProgram` on Relax. These run only where PyTorch is installed."""

import numpy as np
import pytest
import stock

import relayq

torch = pytest.importorskip("torch", reason="PyTorch cannot be imported", exc_type=ImportError)
pytestmark = [pytest.mark.slow, pytest.mark.skipif(stock.RELAY, reason="only Relax takes these")]


def test_layers_keep_their_names_and_sizes_stay_open():
    torch.manual_seed(0)
    nn, sizes = torch.nn, {0: torch.export.Dim("batch", max=16), 3: torch.export.Dim("width", min=4, max=64)}
    block = nn.Sequential(nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.Conv2d(16, 16, 1))
    model = nn.Sequential(block, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 4)).eval()
    program = torch.export.export(model, (torch.randn(2, 3, 8, 8),), dynamic_shapes=[sizes])
    with relayq.qconfig(skip_layers=["0.3"]):
        mod = relayq.quantize(program, dataset=[torch.randn(2, 3, 8, 5 + i) for i in range(12)])
    assert [(x.name, x.precision) for x in relayq.layers(mod)] == [
        ("0.0", "int8"),
        ("0.3", "float32"),
        ("3", "int8"),
    ]
    x = torch.randn(5, 3, 8, 11)
    np.testing.assert_allclose(relayq.build(mod)(x.numpy()), model(x).detach(), atol=0.01)
