"""The guard, its findings, and the ranges file that records its choice."""

import json
from collections import Counter

import numpy as np
import pytest
from small_networks import (
    CHANNELS,
    chain,
    error,
    filters,
    images,
    plain,
    precisions,
    quantized,
    quantizers,
    run,
)

from relayq.errors import RelayqError
from relayq.graph import codec
from relayq.kernels import plan
from relayq.numerics import relative_error
from relayq.quantizer.calibrate import segments
from relayq.quantizer.calibrate.judging import part_error
from relayq.quantizer.calibrate.search import apportion, cheapest

DATA = images(32)


def with_a_fragile_layer():
    """Layer 2 has huge weights that cancel, beside which 8 bits cannot hold those that matter."""
    weights = [filters(seed) for seed in range(5)]
    half = CHANNELS // 2
    weights[1][half:] = weights[1][:half]
    weights[2] += 1000 * np.concatenate([filters(9)[..., :half], -filters(9)[..., :half]], axis=-1)
    return chain(*weights)


def test_a_sound_model_is_left_alone(caplog):
    simulation, findings = quantized(plain(), DATA)
    assert precisions(simulation) == ["int8"] * 3
    assert (findings.held_back, findings.skip_conv_layers, caplog.text) == (8, (), "")
    assert findings.error == pytest.approx(error(plain(), simulation), rel=0.5)


def test_the_fragile_layer_is_found_and_the_skip_list_repeats_the_choice(caplog):
    graph = with_a_fragile_layer()
    assert error(graph, quantized(graph, DATA, guard=False)[0]) > 0.2
    assert "max_error" in caplog.text

    simulation, findings = quantized(graph, DATA)

    assert precisions(simulation) == ["int8", "int8", "float32", "int8", "int8"]
    assert error(graph, simulation) < 0.06
    assert min(findings.layers, key=lambda layer: layer.sqnr_db).order == 2
    assert "qconfig(skip_conv_layers=[2], guard=False)" in caplog.text
    repeated, _ = quantized(graph, DATA, skip_conv_layers=findings.skip_conv_layers, guard=False)
    assert error(simulation, repeated) < 0.02


def test_the_trials_plan_each_layer_once_in_float_and_once_rounded(monkeypatch):
    planned = Counter()

    def counting(piece, *where):
        planned.update(node.info.name for node in piece.nodes if node.op == "conv")
        return plan(piece, *where)

    monkeypatch.setattr(segments, "plan", counting)
    _, findings = quantized(with_a_fragile_layer(), DATA)
    assert findings.skip_conv_layers == (2,)
    assert planned == {f"c{index}": 2 for index in range(5)}


@pytest.mark.slow
@pytest.mark.parametrize("budget", [0.1, 0.02, 1e-7])
def test_max_error_is_met(budget):
    graph = plain(4)
    simulation, findings = quantized(graph, DATA, nbit_input=5, max_error=budget)
    assert findings.error <= budget
    assert error(graph, simulation) <= 1.5 * budget


@pytest.mark.slow
def test_the_users_metric_decides():
    graph = with_a_fragile_layer()
    expected = run(graph, DATA[:2])

    def accuracy(model):
        return 1 - relative_error(expected, np.concatenate([model(DATA[:1]), model(x=DATA[1:2])]))

    assert quantized(graph, DATA, metric=accuracy, max_drop=0.1)[1].skip_conv_layers == (2,)
    assert quantized(graph, DATA, metric=accuracy, max_drop=5)[1].skip_conv_layers == ()


@pytest.mark.hostless
def test_the_search_needs_few_trials_on_two_hundred_layers():
    noise, trials = dict.fromkeys(range(200), 1e-4) | {17: 1.0, 150: 0.5}, []

    def measure(layers):
        trials.append(layers)
        return sum(noise[layer] for layer in layers)

    shares = apportion(dict.fromkeys(noise, 1.0), measure, measure(noise), negligible=0.02)
    ranked = sorted(shares, key=shares.get, reverse=True)
    chosen = cheapest(
        ranked, dict.fromkeys(noise, 1), lambda raised: measure(set(noise) - set(raised)) < 0.05
    )
    assert chosen == [17, 150]
    assert len(trials) < 40


@pytest.mark.hostless
def test_an_error_is_relative_to_the_spread_and_integers_count_by_share():
    exact = np.float32([1012, 1014, 1012, 1014, -np.inf])
    assert part_error(exact, exact + np.float32(0.125)) == pytest.approx(0.125)
    assert part_error(np.array([1, 2]), np.array([1, 3])) == 0.5


def test_findings_describe_each_layer():
    _, findings = quantized(plain(), DATA)
    first, _, last = findings.layers
    assert first.sqnr_db == pytest.approx(first.accumulated_sqnr_db, abs=0.01)
    assert 30 < last.accumulated_sqnr_db < last.sqnr_db < 60
    assert (first.input.low, first.input.high) == (DATA.min(), DATA.max())
    centres = np.linspace(first.input.low, first.input.high, 2 * len(first.input.counts) + 1)[1::2]
    assert np.average(centres, weights=first.input.counts) == pytest.approx(DATA.mean(), abs=0.1)
    assert codec.loads(codec.dumps(findings)) == findings


def test_saved_ranges_rebuild_the_same_model_without_the_data(tmp_path):
    graph, path = with_a_fragile_layer(), tmp_path / "ranges.json"
    original, _ = quantized(graph, DATA, save_ranges=path)
    rebuilt, findings = quantized(graph, load_ranges=path)
    assert findings.skip_conv_layers == (2,)
    np.testing.assert_array_equal(run(rebuilt, DATA[:2]), run(original, DATA[:2]))


def test_a_range_can_be_edited_by_hand(tmp_path):
    path = tmp_path / "ranges.json"
    quantized(plain(), DATA, save_ranges=path)
    content = json.loads(path.read_text())
    content["layers"]["1 c1"]["inputs"] = [{"low": 0, "high": 12.75}]
    path.write_text(json.dumps(content))
    simulation, _ = quantized(plain(), load_ranges=path)
    assert quantizers(simulation)[1].inputs[1].value == pytest.approx(0.05)
    assert error(plain(), simulation) < 0.04


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[:200], "not valid JSON.*line 5"),
        (lambda text: "[]", "not a ranges file"),
        (lambda text: text.replace('"version": 1', '"version": 2'), "version 2"),
        (lambda text: text.replace('"version": 1', '"version": "1"'), 'version "1", not 1'),
        (lambda text: text.replace('"stored"', '"kept"'), "no section 'stored'"),
        (lambda text: text.replace('"high": 8.0', '"high": null'), "'0 c0' .* high is not a finite number"),
        (lambda text: text.replace('"high": 8.0', '"high": -9'), "'0 c0' .* low is above"),
        (lambda text: text.replace('"bias": null', '"bias": NaN'), "'0 c0' .* bias is not a finite number"),
        (lambda text: text.replace("1 c1", "1 other"), "no entry '1 c1'"),
    ],
)
def test_a_file_that_does_not_fit_is_refused(tmp_path, damage, message):
    path = tmp_path / "ranges.json"
    quantized(plain(), global_scale=8, save_ranges=path)
    path.write_text(damage(path.read_text()))
    with pytest.raises(RelayqError, match=message):
        quantized(plain(), load_ranges=path)
