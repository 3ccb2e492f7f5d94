"""Streams give what ONNX Runtime gives for the whole text at once."""

import functools
import itertools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from decoders import DEPTH, POSITIONS, decoder, exact_logits, first_feeds, merged_decoder, tokens
from onnx_models import Net, relative_error, run_onnxruntime

import relayq
from relayq.errors import RelayqError

pytestmark = pytest.mark.slow
TOLERANCE = 2e-5


@functools.cache
def compiled(**options):
    model = decoder(**options)
    return model, relayq.build(relayq.from_onnx(model)).model


def assert_follows(stream, ids, expected, cuts, **given):
    """Feed `ids` in the parts between `cuts`."""
    for start, end in itertools.pairwise(cuts):
        assert relative_error(stream(ids[:, start:end], **given), expected[:, end - 1 : end]) < TOLERANCE
        assert stream.length == end


@pytest.mark.parametrize("options", [{}, {"heads": 3, "groups": 3, "rotary": False, "layers": 1}])
def test_any_parts_of_a_text_give_the_same_logits(options):
    (model, module), ids = compiled(**options), tokens(2, 290)
    expected = exact_logits(model, ids)
    assert "cpu.attention" in {each.kernel for each in module.time_kernels(1)}
    assert_follows(module.stream(), ids, expected, [0, 1, 2, 63, 64, 65, 72, 289, 290])
    assert relative_error(module.stream()(ids, all_positions=True), expected) < TOLERANCE


def test_a_stream_is_copied_cut_and_reset():
    (model, module), ids, other = compiled(), tokens(1, 80), tokens(1, 80, seed=1)
    other[:, :60] = ids[:, :60]
    expected, stream = exact_logits(model, ids), module.stream()
    stream(ids[:, :70])
    twin = stream.copy()
    twin.cut(60)
    assert_follows(twin, other, exact_logits(model, other), [60, 61, 80])
    assert_follows(stream, ids, expected, [70, 80])
    with pytest.raises(RelayqError, match="holds 80 tokens"):
        stream.cut(81)
    stream.reset()
    assert_follows(stream, ids, expected, [0, 5])


def test_a_call_that_fails_leaves_the_stream_as_it_was():
    (model, module), ids = compiled(), tokens(1, 260)
    stream, bad = module.stream(capacity=260), ids[:, 4:].copy()
    bad[0, -1] = 10_000  # in the second chunk
    stream(ids[:, :4])
    with pytest.raises(relayq.StreamFull, match="4 of at most 260"):
        stream(ids)
    for wrong, message in ((bad, "input_ids"), (ids[:, :0], "empty"), (tokens(2, 1), "1 sample")):
        with pytest.raises(RelayqError, match=message):
            stream(wrong)
    assert_follows(stream, ids, exact_logits(model, ids), [4, 260])


def test_a_table_of_positions_is_the_capacity():
    assert compiled(heads=3, groups=3, rotary=False, layers=1)[1].stream().capacity == POSITIONS


def test_padding_is_remembered():
    (model, module), ids = compiled(), tokens(2, 12)
    mask = (np.arange(12) >= [[0], [5]]).astype("int64")
    stream = module.stream()
    stream(ids[:, :9], attention_mask=mask[:, :9])
    assert_follows(stream, ids, exact_logits(model, ids, attention_mask=mask), [9, 10, 12])


def test_streams_in_threads_keep_their_own_state():
    model, module = compiled()

    def follow(seed):
        ids = tokens(1, 30, seed=seed)
        assert_follows(module.stream(), ids, exact_logits(model, ids), range(31))

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(follow, range(3)))


def test_the_models_own_inputs_and_outputs_still_work():
    (model, module), rng = compiled(), np.random.default_rng(0)
    feeds = first_feeds(model, tokens(2, 3)) | {"attention_mask": np.ones((2, 73), "int64")}
    feeds |= {name: rng.standard_normal((2, 2, 70, DEPTH), "float32") for name in feeds if "past" in name}
    for found, expected in zip(module(**feeds), run_onnxruntime(model, feeds), strict=True):
        assert relative_error(found, expected) < TOLERANCE


def test_a_prompt_that_sees_ahead_is_not_cut_into_chunks():
    (model, module), ids = compiled(causal=False, layers=1), tokens(1, 250)
    assert relative_error(module.stream()(ids, all_positions=True), exact_logits(model, ids)) < TOLERANCE


def test_an_encoders_result_is_given_once():
    model, ids = merged_decoder(), tokens(1, 9)
    encoded = np.random.default_rng(0).standard_normal((1, 70, 2 * DEPTH), "float32")
    expected = exact_logits(model, ids, encoder_hidden_states=encoded)
    stream = relayq.build(relayq.from_onnx(model)).model.stream()
    assert_follows(stream, ids, expected, [0, 3, 4], encoder_hidden_states=encoded)
    assert_follows(stream, ids, expected, [4, 5, 9])
    with pytest.raises(RelayqError, match="was given another"):
        stream(ids[:, :1], encoded + 1)


def test_int8_weights_stay_close():
    model, ids = decoder(layers=1), tokens(1, 9)
    stream = relayq.build(relayq.compress_weights(relayq.from_onnx(model), "int8")).model.stream()
    stream(ids[:, :8])
    assert 1e-4 < relative_error(stream(ids[:, 8:]), exact_logits(model, ids)[:, -1:]) < 0.03


def test_quantize_takes_only_what_a_stream_takes():
    model, ids = decoder(layers=1), tokens(1, 20, seed=99)
    qmod = relayq.quantize(
        relayq.from_onnx(model), dataset=[{"input_ids": tokens(1, 32, seed=n)} for n in range(8)]
    )
    stream = relayq.build(qmod).model.stream()
    stream(ids[:, :19])
    assert "int8" in {row.precision for row in relayq.layers(qmod)}
    assert relative_error(stream(ids[:, 19:]), exact_logits(model, ids)[:, -1:]) < 0.06


def recurrent():
    net = Net()
    x, state = net.input(1, 24, name="x"), net.input(1, 32, name="state")
    after = net.Tanh(net.Add(net.dense(x, 24, 32), net.dense(state, 32, 32)))
    return net.model(net.dense(after, 32, 8), after), after


@pytest.mark.parametrize("quantized", [False, True])
def test_recurrent_state(quantized):
    (model, after), frames = recurrent(), np.random.default_rng(0).standard_normal((64, 1, 24), "float32")
    mod = relayq.from_onnx(model, state={"state": after})
    stream = relayq.build(relayq.quantize(mod, dataset=list(frames)) if quantized else mod).model.stream()
    state = np.zeros((1, 32), "float32")
    for frame in frames[:6]:
        twin, (expected, state) = stream.copy(), run_onnxruntime(model, {"x": frame, "state": state})
        assert relative_error(stream(frame), expected) < (0.05 if quantized else TOLERANCE)
    assert relative_error(twin(frame), expected) < (0.05 if quantized else TOLERANCE)
    with pytest.raises(RelayqError, match="cannot be cut"):
        stream.cut(1)


def test_a_wrong_state_is_refused():
    model, after = recurrent()
    for state, message in (
        ({"h": after}, "no input"),
        ({"state": "h"}, "no output"),
        ({"x": after}, "cannot be"),
    ):
        with pytest.raises(RelayqError, match=message):
            relayq.from_onnx(model, state=state)
    with pytest.raises(RelayqError, match="no state"):
        relayq.build(relayq.from_onnx(model)).model.stream()
