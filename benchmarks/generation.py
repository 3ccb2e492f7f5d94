"""Tokens a second and divergence from float of a language model, beside llama.cpp and OpenVINO.

    python benchmarks/generation.py MODEL.onnx a.so b.so --text held_out.txt \\
        --llama-bin llama.cpp/build/bin --gguf q4_0.gguf --float-gguf f32.gguf --openvino exported/

docs/benchmarks.md says how each of those files is made.
"""

import argparse
import json
import re
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Protocol

import numpy as np
from scipy.special import log_softmax

import relayq

PROMPT, CONTEXTS, STEPS = 512, (16, 1024), 32
COLUMNS = (f"prompt of {PROMPT}", *(f"after {n}" for n in CONTEXTS))


class Engine(Protocol):
    def reset(self) -> None: ...

    def __call__(self, tokens: np.ndarray, /, *, all_positions: bool = False) -> np.ndarray: ...


class OpenVino:
    """Its stateful model. Like its own pipelines, it takes the last position before the output layer."""

    def __init__(self, folder: Path, threads: int, all_positions: bool = False) -> None:
        import openvino
        from openvino import opset13

        core = openvino.Core()
        model = core.read_model(folder / "openvino_model.xml")
        if not all_positions:
            output_layer = model.get_results()[0].input_value(0).get_node()
            last = opset13.slice(output_layer.input_value(0), *(np.array([n]) for n in (-1, 2**31, 1, 1)))
            output_layer.input(0).replace_source_output(last.output(0))
            model.validate_nodes_and_infer_types()
        self.request = core.compile_model(
            model, "CPU", {"INFERENCE_NUM_THREADS": threads}
        ).create_infer_request()
        self.length = 0

    def reset(self) -> None:
        self.request.reset_state()
        self.length = 0

    def __call__(self, tokens: np.ndarray, /, *, all_positions: bool = False) -> np.ndarray:
        positions = np.arange(self.length, self.length + tokens.shape[1])[None]
        self.length += tokens.shape[1]
        mask, beams = np.ones((1, self.length), "int64"), np.zeros(1, "int32")
        feeds = {"input_ids": tokens, "attention_mask": mask, "position_ids": positions, "beam_idx": beams}
        return self.request.infer(feeds, share_inputs=True, share_outputs=True)[0]


def _rates(engine: Engine, tokens: np.ndarray) -> list[float]:
    def rate(past: int, calls: list[np.ndarray]) -> float:
        engine.reset()
        if past:
            engine(tokens[:, :past])
        start = time.perf_counter()
        for call in calls:
            engine(call)
        return sum(call.size for call in calls) / (time.perf_counter() - start)

    steps = [tokens[:, i : i + 1].copy() for i in range(STEPS)]
    return [rate(0, [tokens[:, :PROMPT]]), *(rate(past, steps) for past in CONTEXTS)]


def _llama_rates(args: argparse.Namespace, threads: int) -> list[float]:
    """With and without its flash attention, whichever is faster."""

    def rate(prompt: int, steps: int, past: int) -> float:
        options = f"-t {threads} -p {prompt} -n {steps} -d {past} -fa 0,1 -r 1 -o json".split()
        printed = subprocess.run(
            [args.llama_bin / "llama-bench", "-m", args.gguf, *options], capture_output=True, check=True
        )
        return max(each["avg_ts"] for each in json.loads(printed.stdout))

    return [rate(PROMPT, 0, 0), *(rate(0, STEPS, past) for past in CONTEXTS)]


def _llama_divergence(args: argparse.Namespace, chunks: int) -> float:
    with tempfile.TemporaryDirectory() as folder:
        common = [
            args.llama_bin / "llama-perplexity",
            "-f",
            args.text,
            "-c",
            str(PROMPT),
            "--chunks",
            str(chunks),
        ]
        common += ["--kl-divergence-base", Path(folder, "logits")]
        subprocess.run([*common, "-m", args.float_gguf], capture_output=True, check=True)
        run = subprocess.run(
            [*common, "-m", args.gguf, "--kl-divergence"], capture_output=True, text=True, check=True
        )
    found = re.search(r"Mean\s+KLD:\s+([\d.]+)", run.stdout + run.stderr)
    assert found, run.stdout
    return float(found[1])


def _float_logarithms(model: Path, chunks: np.ndarray) -> list[np.ndarray]:
    import onnxruntime

    session, found = onnxruntime.InferenceSession(model), []
    for chunk in chunks[:, None]:
        feeds = {
            "input_ids": chunk,
            "attention_mask": np.ones_like(chunk),
            "position_ids": np.arange(PROMPT)[None],
        }
        for port in session.get_inputs():
            if port.name not in feeds:
                feeds[port.name] = np.zeros((1, port.shape[1], 0, port.shape[3]), "float32")
        found.append(_scored(session.run(["logits"], feeds)[0]))
    return found


def _scored(logits: np.ndarray) -> np.ndarray:
    """The second half of a chunk, as llama.cpp scores it."""
    return log_softmax(logits[0, PROMPT // 2 : -1], -1)


def _divergence(engine: Engine, chunks: np.ndarray, exact: list[np.ndarray]) -> float:
    means = []
    for chunk, expected in zip(chunks[:, None], exact, strict=True):
        engine.reset()
        means.append(
            np.sum(np.exp(expected) * (expected - _scored(engine(chunk, all_positions=True))), -1).mean()
        )
    return float(np.mean(means))


def _print_quality(args: argparse.Namespace, tokens: np.ndarray) -> None:
    chunks = tokens[0, : tokens.size // PROMPT * PROMPT].reshape(-1, PROMPT)
    exact = _float_logarithms(args.model, chunks)
    rows = [(x.name, x, _divergence(relayq.load(x).stream(), chunks, exact)) for x in args.modules]
    if args.gguf and args.float_gguf:
        rows.append(("llama.cpp", args.gguf, _llama_divergence(args, len(chunks))))
    if args.openvino:
        divergence = _divergence(OpenVino(args.openvino, 2, all_positions=True), chunks, exact)
        rows.append(("OpenVINO", args.openvino / "openvino_model.bin", divergence))
    print("| | MB | Divergence |\n|---|---|---|")
    for name, file, divergence in rows:
        print(f"| {name} | {file.stat().st_size / 1e6:.1f} | {divergence:.3f} |")


def _print_speed(args: argparse.Namespace, tokens: np.ndarray, threads: int) -> None:
    engines: dict[str, Engine] = {x.name: relayq.load(x, threads).stream() for x in args.modules}
    engines |= {"OpenVINO": OpenVino(args.openvino, threads)} if args.openvino else {}
    timers: dict[str, Callable[[], list[float]]] = {
        name: partial(_rates, x, tokens) for name, x in engines.items()
    }
    for warm_up in timers.values():
        warm_up()
    timers |= {"llama.cpp": partial(_llama_rates, args, threads)} if args.gguf else {}
    rounds = [{name: timer() for name, timer in timers.items()} for _ in range(args.rounds)]
    rates = {
        name: list(map(statistics.median, zip(*(x[name] for x in rounds), strict=True))) for name in timers
    }
    best = np.max([rates[name] for name in ("OpenVINO", "llama.cpp") if name in rates] or [[np.nan]], 0)
    print(f"\n| Tokens a second, {threads} thread(s) | {' | '.join(COLUMNS)} |\n|---|---|---|---|")
    for name, own in rates.items():
        cells = (f"{rate:,.0f} ({rate / peer:.2f}x)" for rate, peer in zip(own, best, strict=True))
        print(f"| {name} | {' | '.join(cells)} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("modules", type=Path, nargs="+")
    parser.add_argument("--text", type=Path, required=True)
    for name in ("--llama-bin", "--gguf", "--float-gguf", "--openvino"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--threads", type=int, nargs="*", default=[1, 2])
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    tokens = np.array([relayq.load(args.modules[0]).text.tokens(args.text.read_text(encoding="utf-8"))])
    _print_quality(args, tokens)
    for threads in args.threads:
        _print_speed(args, tokens, threads)


if __name__ == "__main__":
    main()
