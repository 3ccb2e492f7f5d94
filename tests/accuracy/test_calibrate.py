"""The calibrate pass on small networks, against float."""

import tracemalloc

import numpy as np
import pytest
from small_networks import (
    CHANNELS,
    SHAPE,
    chain,
    conv,
    error,
    filters,
    images,
    plain,
    precisions,
    quantized,
    quantizers,
    run,
    weight_codes,
)

from relayq.data import MAX_BATCHES
from relayq.errors import RelayqError
from relayq.graph import build as b
from relayq.graph import compose
from relayq.graph.node import Graph, LayerInfo, Window
from relayq.graph.ops import evaluate
from relayq.numerics import Calibrator, Range, fake_quantize, relative_error
from relayq.passes.realize import realize

DATA = images(32)


def scales(graph):
    return [node.inputs[1].value for node in quantizers(graph)]


@pytest.mark.parametrize("samples", [0, 1, 2, 5, 32])
@pytest.mark.parametrize("dtype", ["uint8", "int8"])
def test_any_number_of_samples_gives_a_close_integer_model(samples, dtype):
    graph = chain(filters(0), filters(1, groups=CHANNELS), filters(2, size=1), filters(3, groups=4))
    simulation, findings = quantized(graph, DATA[:samples] if samples else None, dtype_input=dtype)
    assert (findings.mode, findings.samples) == ("static" if samples else "dynamic", samples)
    assert {node.dtype for node in quantizers(simulation)} == {dtype}
    real = realize(simulation)
    assert precisions(real) == ["int8"] * 4
    assert error(graph, real) < 0.04


def test_the_simulation_matches_the_realized_layer_to_one_step():
    simulation, _ = quantized(plain(2), DATA)
    codes = simulation.with_outputs(quantizers(simulation)[1:])
    difference = run(codes, DATA[:4]).astype(int) - run(realize(codes), DATA[:4])
    assert np.abs(difference).max() <= 1
    assert np.mean(difference != 0) < 0.01


def test_fake_quantize_is_what_the_simulation_does_to_an_input():
    simulation, _ = quantized(plain(1), DATA, calibrate_mode="minmax")
    (rounded,) = simulation.users[quantizers(simulation)[0]]
    expected = fake_quantize(DATA[:1], DATA.min(), DATA.max(), signed=False)
    np.testing.assert_allclose(run(simulation.with_outputs([rounded]), DATA[:1]), expected, atol=1e-6)


def test_dynamic_ranges_follow_the_size_of_each_sample():
    graph = plain()
    simulation, _ = quantized(graph)
    for size in (1e-3, 1e3, 0):
        assert error(graph, simulation, DATA[:2] * size) < 0.03


def test_channel_scales_rescue_uneven_channels():
    gains = np.geomspace(1, 300, CHANNELS, dtype=np.float32)
    graph = chain(filters(0) * gains[:, None, None, None], filters(1) / gains)
    assert error(graph, quantized(graph, DATA, guard=False)[0]) < 0.02
    assert error(graph, quantized(graph, DATA, guard=False, per_channel_input=False)[0]) > 0.1


@pytest.mark.parametrize("step", ["error_feedback", "bias_correction"])
def test_each_refinement_of_the_weights_helps_on_unseen_data(step):
    graph, off = plain(), {"error_feedback": False, "bias_correction": False, "nbit_weight": 4}
    with_step, without = (error(graph, quantized(graph, DATA, **off | {step: on})[0]) for on in (True, False))
    assert with_step < 0.9 * without


@pytest.mark.slow
def test_learned_clipping_improves_on_the_calibrated_range():
    graph, options = plain(), {"calibrate_mode": "max", "nbit_input": 4}
    learned, fixed = (
        error(graph, quantized(graph, DATA, learn_clipping=on, **options)[0]) for on in (True, False)
    )
    assert learned < 0.8 * fixed


@pytest.mark.slow
@pytest.mark.parametrize("method", ["max", "minmax", "percentile", "kl_divergence", "mse"])
@pytest.mark.parametrize("per_channel", [False, True])
def test_named_calibrators_for_inputs_and_weights(method, per_channel):
    graph = plain(2)
    options = {"per_channel_input": per_channel, "per_channel_weight": per_channel}
    simulation, _ = quantized(graph, DATA, calibrate_mode=method, weight_scale=method, **options)
    assert [scale.size for scale in scales(simulation)] == [CHANNELS if per_channel else 1] * 2
    assert error(graph, simulation) < 0.08


def test_global_scale_needs_no_data():
    simulation, findings = quantized(plain(), global_scale=12.75, range_factor=2)
    assert findings.mode == "static"
    np.testing.assert_allclose(scales(simulation), 0.2)


def test_a_users_calibrator_sets_the_range():
    class Fixed(Calibrator):
        def choose(self, extremes):
            return Range(np.full_like(extremes.low, -5), np.full_like(extremes.high, 20.5))

    simulation, _ = quantized(plain(), DATA, calibrate_mode=Fixed)
    np.testing.assert_allclose(scales(simulation), 0.1)


def test_options_for_one_layer_by_index_or_name():
    options = {
        -1: {"nbit_weight": 4, "nbit_input": 6},
        "c0": {"weight_only": True},
        1: {"calibrate_mode": "dynamic"},
    }
    graph = plain()
    simulation, _ = quantized(graph, DATA, layer_options=options)
    assert precisions(realize(simulation)) == ["float32", "int8", "int8"]
    assert [np.abs(codes).max() for codes in weight_codes(simulation)] == [127, 127, 7]
    assert [(node.attrs["high"], node.inputs[1].is_const) for node in quantizers(simulation)] == [
        (255, False),
        (63, True),
    ]
    assert error(graph, simulation) < 0.1


@pytest.mark.parametrize(
    ("dataset", "options", "message"),
    [
        (None, {"calibrate_mode": "kl_divergence"}, "needs a dataset"),
        (None, {"max_error": 0.1}, "Pass a dataset"),
        ([], {}, "empty"),
        (DATA * 0, {}, "only zeros"),
        (DATA, {"layer_options": {3: {"nbit_input": 4}}}, "0 to 2"),
        (DATA, {"layer_options": {"d*": {"nbit_input": 4}}}, "matches none"),
        (DATA, {"metric": lambda model: "good"}, "one finite number"),
        (DATA, {"metric": lambda model: model(DATA)}, "but it takes"),
    ],
)
def test_misuse_is_a_clear_error(dataset, options, message):
    with pytest.raises(RelayqError, match=message):
        quantized(plain(), dataset, **options)


@pytest.mark.slow
def test_batching_and_order_do_not_change_the_ranges():
    data = images(42)
    expected = scales(quantized(plain(), data)[0])
    for dataset in (np.split(data, 21), np.split(data, 7), data[::-1], np.split(data, [4, 8, 11])):
        for found, scale in zip(scales(quantized(plain(), dataset)[0]), expected, strict=True):
            np.testing.assert_array_equal(found, scale)


def test_repeating_a_sample_changes_nothing():
    once, repeated = (quantized(plain(1), np.repeat(DATA[:1], count, axis=0)) for count in (1, 40))
    assert repeated[1].held_back == 0
    np.testing.assert_array_equal(scales(once[0]), scales(repeated[0]))


@pytest.mark.slow
def test_a_model_with_a_batch_of_its_own():
    graph = chain(filters(0), filters(1), shape=(4, *SHAPE[1:]))
    simulation, findings = quantized(graph, DATA[:11])
    assert findings.samples == 11
    assert error(graph, simulation) < 0.03


def test_a_dead_filter_and_a_channel_that_fires_only_later():
    weights = filters(0)
    weights[3] = 0
    graph, quiet = chain(weights, filters(1)), DATA.copy()
    quiet[..., 5] = 0
    simulation, _ = quantized(graph, quiet)
    assert all(np.isfinite(scale).all() and (scale > 0).all() for scale in scales(simulation))
    assert error(graph, simulation) < 0.03


def test_a_layer_with_an_infinite_input_stays_float():
    x = b.placeholder("x", SHAPE)
    overflowing = b.elementwise("exp", b.mul(x, 100.0))
    graph = Graph((x,), (conv(x, filters(0)), conv(overflowing, filters(1))))
    simulation, _ = quantized(graph, DATA)
    assert precisions(simulation) == ["int8", "float32"]
    assert error(graph, simulation) < 0.02


@pytest.mark.slow
@pytest.mark.parametrize("static", [True, False])
def test_attention_with_an_embedding_and_a_mask_of_minus_infinity(static):
    rng = np.random.default_rng(0)
    tokens, mask = b.placeholder("tokens", (1, 12), "int32"), b.placeholder("mask", (1, 12))
    table = b.const(rng.standard_normal((50, 32)), "float32")
    x = b.gather(table, tokens).with_attrs(info=LayerInfo("embedding"))

    def heads():
        y = compose.dense(x, b.const(rng.standard_normal((32, 32)) / 8, "float32"), LayerInfo("dense"))
        return b.transpose(b.reshape(y, (12, 2, 16)), (1, 0, 2))

    scores = compose.matmul(heads(), b.transpose(heads(), (0, 2, 1)), LayerInfo("matmul"))
    attention = compose.softmax(b.add(b.mul(scores, 0.25), mask))
    graph = Graph((tokens, mask), (compose.matmul(attention, heads(), LayerInfo("matmul")),))
    data = [
        {
            "tokens": rng.integers(50, size=(1, 12), dtype="int32"),
            "mask": np.float32([[0] * 9 + [-np.inf] * 3]),
        }
        for _ in range(17)
    ]
    real = realize(quantized(graph, data[1:] if static else None)[0])
    assert precisions(real) == ["int8"] * 6
    assert relative_error(*(evaluate(each, *data[0].values())[0] for each in (graph, real))) < 0.04


@pytest.mark.slow
def test_each_filter_of_a_transposed_conv_has_its_own_scale():
    gains = np.geomspace(1e-3, 1, 4, dtype=np.float32)
    weights = b.const(np.random.default_rng(0).standard_normal((CHANNELS, 3, 3, 4)) * gains, "float32")
    x, window = b.placeholder("x", SHAPE), Window.of([3, 3], [2, 2])
    y = compose.conv_transpose(x, weights, window, info=LayerInfo("conv2d_transpose"))
    graph = Graph((x,), (y,))
    exact, rounded = (run(each, images(2, seed=5)) / gains for each in (graph, quantized(graph, DATA)[0]))
    assert relative_error(exact, rounded) < 0.02


@pytest.mark.slow
def test_memory_does_not_grow_with_the_dataset():
    def peak(count):
        tracemalloc.start()
        quantized(plain(1), (DATA[:1] * (1 + number / count) for number in range(count)))
        try:
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak(1)  # compiles the kernels
    few, some, many = peak(10), peak(100), peak(1000)
    assert many - some < 900 * DATA[0].nbytes / 10  # the slack is for garbage not yet collected
    assert many < few + 4 * 2**20


@pytest.mark.parametrize(
    ("dataset", "message"),
    [(DATA[:, 1:], "has shape"), (np.broadcast_to(DATA[0], (MAX_BATCHES + 1, *DATA.shape[1:])), "limit")],
)
def test_unusable_data_is_refused_before_anything_is_compiled(monkeypatch, dataset, message):
    monkeypatch.delattr("relayq.quantizer.calibrate.probe.compile_graph")
    with pytest.raises(RelayqError, match=message):
        quantized(plain(), dataset)
