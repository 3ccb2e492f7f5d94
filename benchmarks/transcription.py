"""Whisper on clips of speech: relayq's encoder and stream beside ONNX Runtime's dynamic int8.

    python benchmarks/transcription.py EXPORTED --work FOLDER

EXPORTED is whisper-tiny from optimum. The speech is espeak-ng's, and words are compared with float's.
"""

import argparse
import difflib
import itertools
import json
import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import streams
from onnxruntime import quantization
from tables import print_table

import relayq

CALIBRATE, EVALUATE, MOST_TOKENS = 16, 24, 100
PARTS = ("encoder_model", "decoder_model_merged")
Next = Callable[[list[int]], np.ndarray]
Engine = Callable[[np.ndarray], Next]
"""Encodes a clip, and returns what gives the logits after some further tokens."""


def on_onnxruntime(files: list[Path], threads: int) -> Engine:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    encoder, decoder = (onnxruntime.InferenceSession(file, options) for file in files)
    pasts = [port for port in decoder.get_inputs() if port.name.startswith("past")]

    def start(features: np.ndarray) -> Next:
        feeds = {port.name: np.zeros((1, port.shape[1], 0, port.shape[3]), "float32") for port in pasts}
        feeds["encoder_hidden_states"] = encoder.run(None, {"input_features": features})[0]
        feeds["use_cache_branch"] = np.array([False])

        def after(tokens: list[int]) -> np.ndarray:
            logits, *presents = decoder.run(None, feeds | {"input_ids": np.array([tokens])})
            feeds.update((port.name, x) for port, x in zip(pasts, presents, strict=True) if x.size)
            feeds["use_cache_branch"] = np.array([True])
            return logits

        return after

    return start


def on_relayq(files: list[Path], threads: int) -> Engine:
    encoder, stream = relayq.load(files[0], threads), relayq.load(files[1], threads).stream()

    def start(features: np.ndarray) -> Next:
        stream.reset()
        once = [encoder(features)]
        return lambda tokens: stream(np.array([tokens]), *(once if not stream.length else ()))

    return start


def transcribed(engine: Engine, features: np.ndarray, settings: dict[str, Any]) -> Iterator[int]:
    english = settings["lang_to_id"]["<|en|>"], settings["task_to_id"]["transcribe"]
    tokens = [settings["decoder_start_token_id"], *english, settings["no_timestamps_token_id"]]
    after, end = engine(features), settings["eos_token_id"]
    while (token := int(after(tokens)[0, -1, : end + 1].argmax())) != end:
        yield token
        tokens = [token]


def prepare(folder: Path, work: Path, clips: list[np.ndarray]) -> dict[str, tuple[Any, list[Path]]]:
    exact = [folder / f"{part}.onnx" for part in PARTS]
    dynamic, modules = ([work / f"{part}{suffix}" for part in PARTS] for suffix in (".onnx", ".so"))
    for source, file in zip(exact, dynamic, strict=True):
        if not file.exists():
            quantization.quantize_dynamic(source, file, ["MatMul"], extra_options={"EnableSubgraph": True})
    if not modules[0].exists():
        encoder = relayq.from_onnx(exact[0], {"input_features": clips[0].shape})
        relayq.build(relayq.quantize(encoder, dataset=clips)).export_library(modules[0])
    if not modules[1].exists():
        relayq.build(relayq.compress_weights(exact[1], "int8")).export_library(modules[1])
    return {
        "Float": (on_onnxruntime, exact),
        "ONNX Runtime": (on_onnxruntime, dynamic),
        "relayq": (on_relayq, modules),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--work", type=Path, required=True)
    args = parser.parse_args()
    args.work.mkdir(parents=True, exist_ok=True)
    speech = itertools.islice(streams.spectra(np.random.default_rng(0), None), CALIBRATE + EVALUATE)
    clips = [feed["input"] for feed in speech]
    settings = json.loads((args.folder / "generation_config.json").read_text())
    makers = prepare(args.folder, args.work, clips[:CALIBRATE])
    tokenizer = relayq.load(makers["relayq"][1][1]).text.tokenizer
    words: dict[str, list[str]] = {}
    cells: dict[str, list[str]] = {name: [] for name in makers}
    for threads in (1, 2):
        engines = {name: make(files, threads) for name, (make, files) in makers.items()}
        words, times = {name: [] for name in engines}, {name: list[float]() for name in engines}
        for clip, (name, engine) in itertools.product(clips[CALIBRATE:], engines.items()):
            time.sleep(0.05)  # The last engine's threads go to sleep.
            start = time.perf_counter()
            tokens = list(itertools.islice(transcribed(engine, clip, settings), MOST_TOKENS))
            times[name].append(time.perf_counter() - start)
            words[name] += tokenizer.decode(tokens).split()
        for name in engines:
            cells[name].append(f"{1e3 * statistics.median(times[name]):.0f}")
    rows = []
    for name, found in words.items():
        changes = difflib.SequenceMatcher(None, words["Float"], found, autojunk=False).get_opcodes()
        changed = sum(max(j - i, n - m) for kind, i, j, m, n in changes if kind != "equal")
        rows.append([name, f"{changed} of {len(words['Float'])}", " / ".join(cells[name])])
    print_table(["Engine", "Words changed", "ms a clip"], rows)


if __name__ == "__main__":
    main()
