"""Streams of mixed sizes: one relayq module beside OpenVINO and ONNX Runtime with dynamic shapes.

    python benchmarks/open_sizes.py MODELS --work FOLDER --images FOLDER_OR_LIST [--models NAME...] [--fixed]

export_models.py writes the models. The first calls calibrate and later ones evaluate; errors are against the
float model. With --fixed, the module is also timed beside modules that are each fixed to one size.
"""

import argparse
import itertools
import json
import math
import pickle
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import measure
import numpy as np
import streams
from engines import ENGINES, Job
from streams import Feed
from tables import print_table, time_cell

Outputs = Sequence[np.ndarray]
Error = Callable[[Outputs, Outputs, Sequence[Feed]], float]
TIMED_CALLS = 16


def cosine_distance(exact: Outputs, found: Outputs, feeds: Sequence[Feed]) -> float:
    masks = [feed["attention_mask"][..., None] for feed in feeds]
    a, b = (
        np.concatenate([(x * mask).sum(1) for x, mask in zip(xs, masks, strict=True)])
        for xs in (exact, found)
    )
    return 100 * float(1 - np.mean((a * b).sum(1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1)))


def changed_lines(exact: Outputs, found: Outputs, feeds: Sequence[Feed]) -> float:
    def read(scores: np.ndarray) -> list[int]:
        return [letter for letter, _ in itertools.groupby(scores[0].argmax(-1).tolist()) if letter]

    return 100 * float(np.mean([read(a) != read(b) for a, b in zip(exact, found, strict=True)]))


def changed_text_pixels(exact: Outputs, found: Outputs, feeds: Sequence[Feed]) -> float:
    a, b = (np.concatenate([x.ravel() > 0.3 for x in xs]) for xs in (exact, found))
    return 100 * float(np.sum(a != b) / np.sum(a))


def changed_answers(exact: Outputs, found: Outputs, feeds: Sequence[Feed]) -> float:
    a, b = (np.concatenate([x.argmax(-1).ravel() for x in xs]) for xs in (exact, found))
    return 100 * float(np.mean(a != b))


@dataclass(frozen=True)
class Case:
    calls: Callable[[np.random.Generator, Path | None], Iterator[Feed]]
    measure: str
    error: Error
    calibrate: int
    evaluate: int
    shapes: dict[str, Any]
    peers: tuple[str, ...] = ("openvino", "onnxruntime")


_FOR_TRANSFORMERS = ("openvino-transformer", "onnxruntime-dynamic")
CASES = {
    "minilm": Case(streams.sentences, "1 - cosine", cosine_distance, 40, 60, {}, _FOR_TRANSFORMERS),
    "ocr_recognizer": Case(
        streams.text_lines, "lines changed", changed_lines, 128, 400, {"x": (1, 3, 48, "16..2048")}
    ),
    "ocr_detector": Case(streams.pages, "text pixels changed", changed_text_pixels, 32, 24, {}),
    "wav2vec2_open": Case(streams.speech, "frames changed", changed_answers, 32, 32, {}, _FOR_TRANSFORMERS),
    "resnet50": Case(streams.photos, "answers changed", changed_answers, 14, 80, {"batch": "1..32"}),
}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("folder", type=Path)
    add("--work", type=Path, required=True, help="the folder for the engines' models")
    add("--images", type=Path, help="photos, for resnet50")
    add("--models", nargs="+", choices=list(CASES), default=list(CASES))
    add("--redo", nargs="*", default=["relayq"], help="engines not taken from the folder")
    add("--threads", type=int, nargs="+", default=[1, 2], help="default: 1 2")
    add("--rounds", type=int, default=5, help="turns that each engine is timed for")
    add("--fixed", action="store_true", help="compare with modules of fixed sizes")
    return parser.parse_args()


def cached(path: Path, make: Callable[[], Any], redo: bool = False) -> Any:
    if redo or not path.exists():
        path.write_bytes(pickle.dumps(make()))
    return pickle.loads(path.read_bytes())


def beside_peers(
    name: str, job: Job, feeds: list[Feed], args: argparse.Namespace
) -> dict[str, dict[str, Any]]:
    """A row for each engine."""
    case, folder = CASES[name], args.work / f"{name}-open"
    artifacts = {
        engine: folder / (engine + ENGINES[engine].suffix) for engine in ("float", "relayq", *case.peers)
    }
    rows, answers = {}, {}
    for engine, artifact in artifacts.items():
        print(f"{name}: {engine}", file=sys.stderr)

        def run(engine: str = engine, artifact: Path = artifact) -> tuple[dict[str, float], list[np.ndarray]]:
            details = measure.in_process(measure.prepare, engine, artifact, False, job)
            return details, measure.in_process(measure.first_outputs, engine, artifact, False, feeds)

        details, answers[engine] = cached(artifact.with_suffix(".answers"), run, engine in args.redo)
        rows[engine] = {"error": case.error(answers["float"], answers[engine], feeds), **details}
    calls = [list(feed.values()) for feed in feeds[:TIMED_CALLS]]
    del artifacts["float"]
    for threads in args.threads:
        for engine, times in measure.latencies(artifacts, threads, False, calls, args.rounds, True).items():
            rows[engine][f"ms{threads}"] = times
    return {engine: rows[engine] for engine in artifacts}


def beside_fixed(
    name: str, job: Job, feeds: list[Feed], row: dict[str, Any], args: argparse.Namespace
) -> Iterator[list[str]]:
    """A small, a middling and a large call. Each fixed module has the open one's very codes and scales."""
    folder, ranked = (
        args.work / f"{name}-open",
        sorted(feeds, key=lambda feed: next(iter(feed.values())).size),
    )
    for feed in (ranked[0], ranked[len(ranked) // 2], ranked[-1]):
        shapes = {key: x.shape for key, x in feed.items()}
        artifacts = {"relayq": folder / "relayq.so", "relayq fixed": folder / "fixed.so"}
        fixed = replace(job, shapes=shapes, feeds=[])
        details = measure.in_process(measure.prepare, "relayq", artifacts["relayq fixed"], False, fixed)
        cells = [name, json.dumps(next(iter(shapes.values())))]
        for threads in args.threads:
            times = measure.latencies(artifacts, threads, False, [list(feed.values())], 2 * args.rounds)
            cells.append(
                f"{np.median(np.divide(times['relayq'], times['relayq fixed'])):.2f} "
                f"({np.median(times['relayq']):.2f} ms)"
            )
        open_bytes, fixed_bytes = (path.stat().st_size for path in artifacts.values())
        yield [*cells, f"{open_bytes / fixed_bytes:.2f}", f"{row['build_s'] / details['build_s']:.2f}"]


def main() -> None:
    args, table, against_fixed = parse_arguments(), [], list[list[str]]()
    speedups: dict[int, list[float]] = {threads: [] for threads in args.threads}
    for name in args.models:
        case, folder = CASES[name], args.work / f"{name}-open"
        folder.mkdir(parents=True, exist_ok=True)
        stream = itertools.islice(
            case.calls(np.random.default_rng(0), args.images), case.calibrate + case.evaluate
        )
        feeds = cached(folder / "calls", lambda stream=stream: list(stream))  # type: ignore[misc]
        job = Job(
            args.folder / f"{name}.onnx",
            feeds[: case.calibrate],
            False,
            shapes=case.shapes,
            ranges=folder / "ranges.json",
        )
        rows = beside_peers(name, job, feeds[case.calibrate :], args)
        for engine, row in rows.items():
            times = [time_cell(row[f"ms{threads}"]) for threads in args.threads]
            table.append(
                [name, engine, f"{row['error']:.2f} ({case.measure})", *times, f"{row['prepare_s']:.0f}"]
            )
        for threads, found in speedups.items():
            own, *peers = (np.array(row[f"ms{threads}"]) for row in rows.values())
            found.append(min(float(np.median(peer / own)) for peer in peers))
        if args.fixed:
            against_fixed += beside_fixed(name, job, feeds[case.calibrate :], rows["relayq"], args)
    by_threads = [f"{threads} thread(s)" for threads in args.threads]
    print_table(["Model", "Engine", "Error %", *(f"ms, {each}" for each in by_threads), "Compile s"], table)
    for threads, found in speedups.items():
        listed, mean = ", ".join(f"{x:.2f}" for x in found), math.prod(found) ** (1 / len(found))
        print(f"\nOver the faster peer on {threads} thread(s): {listed}. Geometric mean {mean:.2f}.")
    if against_fixed:
        print()
        print_table(
            ["Model", "Shape", *(f"Time over fixed, {each}" for each in by_threads), "Size", "Build time"],
            against_fixed,
        )


if __name__ == "__main__":
    main()
