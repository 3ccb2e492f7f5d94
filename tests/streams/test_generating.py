"""Compressing a decoder under its guard, and `relayq generate`."""

import json

import numpy as np
import pytest
from decoders import WORDS, decoder, exact_logits, save_with_tokenizer, tokens
from scipy.special import log_softmax, softmax

import relayq
from relayq.cli import main
from relayq.data.text import read_text
from relayq.errors import RelayqError
from relayq.runtime.sampling import Sampler


def words(ids):
    return " ".join(WORDS[n] for n in ids)


@pytest.fixture(scope="module")
def model():
    return decoder(layers=1)


@pytest.fixture(scope="module")
def path(model, tmp_path_factory):
    return save_with_tokenizer(model, tmp_path_factory.mktemp("decoder"))


@pytest.fixture(scope="module")
def module(path):
    relayq.build(relayq.from_onnx(path)).export_library(path.with_suffix(".so"))
    return path.with_suffix(".so")


def divergence(model, module):
    ids = tokens(4, 100, seed=7)
    expected, found = (
        log_softmax(x, -1) for x in (exact_logits(model, ids), module.stream()(ids, all_positions=True))
    )
    return (np.exp(expected) * (expected - found)).sum(-1).mean()


def greedy(model, ids, count):
    for _ in range(count):
        ids = [*ids, int(exact_logits(model, np.array([ids]))[0, -1].argmax())]
    return ids[-count:]


@pytest.mark.slow
def test_the_guard_holds_a_budget_with_no_data(model, path):
    qmod = relayq.compress_weights(path, max_divergence=0.02)
    raised = [row for row in relayq.layers(qmod) if row.reason.startswith("guard")]
    assert {row.precision for row in raised} == {"int8"}
    assert "int4" in {row.precision for row in relayq.layers(qmod)}
    assert relayq.findings(qmod).divergence <= 0.02
    assert divergence(model, relayq.build(qmod).model) < 0.03


@pytest.mark.slow
def test_text_calibrates_and_the_reported_divergence_is_the_modules(model, path, tmp_path):
    (tmp_path / "text.txt").write_text(words(tokens(2000)), "utf-8-sig")
    qmod = relayq.compress_weights(path, group_size=32, dataset=tmp_path / "text.txt")
    assert relayq.findings(qmod).held_back
    assert divergence(model, relayq.build(qmod).model) == pytest.approx(
        relayq.findings(qmod).divergence, rel=0.25
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("prompt", "options", "ids"),
    [("w5 w6", ["--raw"], [5, 6]), ("w5 w6", [], [2, 5, 6, 9]), ("w5 {{1}}", [], [2, 5, 0, 9])],
)
def test_generate_prints_the_likeliest_tokens(model, module, capsys, prompt, options, ids):
    main(["generate", str(module), prompt, "--max-tokens", "5", *options])
    assert capsys.readouterr().out.strip() == words(n for n in greedy(model, ids, 5) if n > 2)


@pytest.mark.slow
def test_a_seed_repeats_a_sampled_text(module):
    texts = [
        "".join(relayq.generate(relayq.load(module), "w5", 20, temperature=1, seed=n)) for n in (0, 0, 1)
    ]
    assert texts[0] == texts[1] != texts[2]


@pytest.mark.hostless
@pytest.mark.parametrize(("options", "kept"), [({}, 4), ({"top_k": 3}, 3), ({"top_p": 0.7}, 2)])
def test_sampling_follows_the_probabilities(options, kept):
    logits, sampler = np.float32([4, 3, 2, 1]), Sampler(2.0, seed=0, **options)
    shares = np.bincount([sampler(logits) for _ in range(2000)]) / 2000
    np.testing.assert_allclose(shares, softmax(logits[:kept] / 2), atol=0.04)


@pytest.mark.hostless
def test_text_is_read_as_editors_save_it(tmp_path):
    path = tmp_path / "text.txt"
    path.write_bytes("\ufeffa\r\né\r\n".encode())
    assert read_text(path) == "a\né"
    path.write_text("a", "utf-16")
    with pytest.raises(RelayqError, match="not UTF-8"):
        read_text(path)


@pytest.mark.slow
def test_bench_times_a_decoder_as_a_stream(module, capsys):
    assert main(["bench", str(module), "--time", "0.1s", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["prompt_tokens"] == 256
