"""What calibration does to make a model faster: its results stay right, and a ranges file repeats them."""

import json

import numpy as np
import pytest
from small_networks import CHANNELS, conv, error, filters, images, precisions, quantized, run

from relayq.graph import Graph, LayerInfo, Window, compose
from relayq.graph import build as b
from relayq.numerics import relative_error
from relayq.passes import pool_order
from relayq.passes.layer_table import layer_table
from relayq.passes.realize import realize
from relayq.quantizer.calibrate import guard, pipeline

DATA = images(32)


def pointwise(x, count, seed):
    weights = np.random.default_rng(seed).normal(0, x.shape[-1] ** -0.5, (count, 1, 1, x.shape[-1]))
    info = LayerInfo("conv2d", f"p{seed}", weights.shape)
    return b.conv(x, b.const(weights, "float32"), Window.of((1, 1)), info=info)


def half_silent():
    """Every other channel of the second layer's data never fires."""
    x = b.placeholder("x", (1, 8, 8, CHANNELS))
    return Graph((x,), (pointwise(compose.relu(b.add(pointwise(x, 64, 0), np.tile([1, -99], 32))), 64, 1),))


@pytest.mark.parametrize("dataset", [DATA, None])
def test_zeros_are_counted_with_data_and_without(dataset):
    graph = half_silent()
    simulation, _ = quantized(graph, dataset)
    realized = realize(simulation)
    assert layer_table(realized)[1].density == pytest.approx(0.5, abs=0.05)
    assert error(simulation, realized) < 1e-3


def test_a_ranges_file_keeps_the_counts(tmp_path):
    quantized(half_silent(), DATA, save_ranges=tmp_path / "ranges.json")
    loaded, _ = quantized(half_silent(), load_ranges=tmp_path / "ranges.json")
    assert layer_table(realize(loaded))[1].density == pytest.approx(0.5, abs=0.05)


@pytest.mark.parametrize("version", [1, 2])
def test_a_ranges_file_says_whether_pools_have_moved(version, tmp_path, monkeypatch):
    x, path = b.placeholder("x", (1, 8, 8, CHANNELS)), tmp_path / "ranges.json"
    blurred = compose.average_pool(conv(x, filters(0)), Window.of((3, 3), padding=[(1, 1)] * 2))
    graph = Graph((x,), (pointwise(blurred, 4, 0),))
    with monkeypatch.context() as patch:
        patch.setattr(pipeline, "reorder_pools", pool_order.reorder_pools if version == 2 else lambda x: x)
        saved, _ = quantized(graph, DATA, save_ranges=path)
    loaded, _ = quantized(graph, load_ranges=path)
    assert json.loads(path.read_text())["version"] == version
    assert [x.shape[-1] for x in loaded.nodes if x.op == "pool"] == [4 if version == 2 else CHANNELS]
    assert relative_error(run(saved, DATA[:4]), run(loaded, DATA[:4])) < 1e-6
    assert error(graph, loaded) < 0.03


@pytest.mark.slow
def test_the_guard_takes_a_cheap_layer_that_causes_most_of_a_tolerated_error():
    x = y = b.placeholder("x", (1, 8, 8, CHANNELS))
    for seed in range(4):
        y = conv(y, filters(seed), f"c{seed}")
    twice = b.concat([compose.mean(y, [1, 2])] * 2, 3)
    weights = np.random.default_rng(0).normal(size=(8, 1, 1, CHANNELS))
    cancelling = np.concatenate([24 * weights[::-1] + weights, -24 * weights[::-1]], -1)
    head = b.conv(twice, b.const(cancelling, "float32"), Window.of((1, 1)), info=LayerInfo("conv2d", "head"))
    graph = Graph((x,), (head,))
    _, unguarded = quantized(graph, DATA, guard=False, error_feedback=False)
    simulation, findings = quantized(graph, DATA, error_feedback=False)
    assert guard.FLOOR < unguarded.error < guard.TOLERATED
    assert precisions(simulation) == ["int8"] * 4 + ["float32"]
    assert findings.error < 0.8 * unguarded.error
