"""relayq beside OpenVINO with NNCF, ONNX Runtime and stock relay.quantize: accuracy and latency.

python benchmarks/compare.py MODEL.onnx... --images LIST.txt --work FOLDER

The list has one `path, label` a line, with paths relative to it. Its first images calibrate and its
last ones evaluate. The peers' models and answers are kept in the work folder, so a second run only
redoes relayq and the timings.
"""

import argparse
import hashlib
import json
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import measure
import numpy as np
import onnx
from engines import DEFAULT_IMAGE_ENGINES, ENGINES, IMAGE_ENGINES, Job
from tables import print_tables

from relayq.data import ImageReader, Preprocessing
from relayq.data.image_files import ImageFiles, in_list
from relayq.files import atomic_write
from relayq.runtime.executor import Port

TIMM_CROP = 0.95


@dataclass(frozen=True)
class Images:
    """Preprocessed samples in a .npy file, named after what went into it."""

    path: Path
    labels: list[int]


def digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:8]


def preprocess(files: ImageFiles, part: slice, role: str, args: argparse.Namespace) -> Images:
    paths = [path.resolve() for path in files.paths[part]]
    output = args.work / f"{role}-{args.size}px-{digest(str(paths).encode())}.npy"
    if not output.exists():
        sample = np.empty((1, 3, args.size, args.size), np.float32)
        reader = ImageReader(sample, Preprocessing(resize=round(args.size / TIMM_CROP)))
        with atomic_write(output) as draft:
            np.save(draft, np.ascontiguousarray([reader.read(path) for path in paths]))
    return Images(output, list(files.labels[part]))


def fix_shapes(source: Path, output: Path, shape: tuple[int, ...]) -> str:
    """Write the model with a fixed input shape, so that every engine gets the same one; return its name."""
    model = onnx.load(source)
    for dim, extent in zip(model.graph.input[0].type.tensor_type.shape.dim, shape, strict=True):
        dim.dim_value = extent
    model.graph.output[0].type.tensor_type.shape.dim[0].dim_value = shape[0]
    del model.graph.value_info[:]
    if not output.exists():
        with atomic_write(output) as draft:
            onnx.save(model, draft)
    return model.graph.input[0].name


def evaluate(engine: str, artifact: Path, job: Job, evaluation: Images | None, reuse: bool) -> dict[str, Any]:
    """Prepare the engine's model and score it. With `reuse`, an earlier run's will do."""
    record_path = artifact.with_suffix(".json")
    record = json.loads(record_path.read_text()) if reuse and record_path.exists() else {}
    try:
        if not record:
            record = measure.in_process(measure.prepare, engine, artifact, job.avx2, job)
        if evaluation and evaluation.path.stem not in record:
            ((name, batch),) = job.feeds[0].items()
            port, exact = Port(name, batch.shape, "float32"), artifact.with_name(evaluation.path.name)
            record[evaluation.path.stem] = measure.in_process(
                measure.score, engine, artifact, job.avx2, port, evaluation.path, evaluation.labels, exact
            )
    except Exception as error:
        return {"failed": f"{type(error).__name__}: {error}".strip().splitlines()[-1][:200]}
    with atomic_write(record_path) as draft:
        draft.write_text(json.dumps(record))
    return record | (record[evaluation.path.stem] if evaluation else {})


def compare(
    model: Path, calibration: Images, evaluation: Images | None, args: argparse.Namespace
) -> dict[str, dict[str, Any]]:
    """One row of results for each engine."""
    samples = np.load(calibration.path)
    batches = samples[: len(samples) // args.batch * args.batch].reshape(-1, args.batch, *samples.shape[1:])
    key = digest(model.read_bytes() + calibration.path.name.encode())
    folder = args.work / f"{model.stem}-b{args.batch}-{args.size}px-{key}"
    folder.mkdir(exist_ok=True)
    fixed = folder / "model.onnx"
    name = fix_shapes(model, fixed, batches.shape[1:])
    job = Job(fixed, [{name: batch} for batch in batches], args.avx2)

    rows, artifacts = {}, {}
    for engine in dict.fromkeys(["float", *args.engines]):
        print(f"{model.stem}: {engine}", file=sys.stderr)
        held = args.avx2 and ENGINES[engine].can_hold_to_avx2
        artifact = folder / f"{engine}{'-avx2' if held else ''}{ENGINES[engine].suffix}"
        rows[engine] = evaluate(engine, artifact, job, evaluation, reuse=engine not in args.redo)
        if "failed" not in rows[engine] and held == args.avx2:
            artifacts[engine] = artifact

    for threads in args.threads if args.rounds else []:
        print(f"{model.stem}: timing on {threads} thread(s)", file=sys.stderr)
        calls = [[batch] for batch in batches[-measure.TIMED_INPUTS :]]
        for engine, times in measure.latencies(artifacts, threads, args.avx2, calls, args.rounds).items():
            rows[engine].setdefault("ms", {})[threads] = times
    for situation in measure.SITUATIONS if args.busy else []:
        print(f"{model.stem}: {situation}", file=sys.stderr)
        for engine, rate in measure.call_rates(artifacts, situation, batches[:1], args.busy).items():
            rows[engine].setdefault("rates", {})[situation] = rate
    return rows


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("models", nargs="+", type=Path, help="ImageNet classifiers, as export_models.py writes them")
    add("--images", type=Path, required=True, help="the image list")
    add("--work", type=Path, required=True, help="the folder for cached models and answers")
    add("--engines", nargs="+", choices=IMAGE_ENGINES, default=DEFAULT_IMAGE_ENGINES)
    add("--redo", nargs="*", default=["relayq", "relayq-dynamic"], help="engines not taken from the cache")
    add("--calibrate", type=int, default=128, help="images to calibrate on (default: 128)")
    add("--evaluate", type=int, default=1000, help="images to evaluate on; 0 for none (default: 1000)")
    add("--batch", type=int, default=1)
    add("--size", type=int, default=224, help="image side in pixels (default: 224)")
    add("--threads", type=int, nargs="+", default=[1, 2], help="default: 1 2")
    add("--rounds", type=int, default=15, help="turns that each engine is timed for; 0 for none")
    add("--avx2", action="store_true", help="hold to AVX2; ONNX Runtime cannot be, so it is not timed")
    add("--busy", type=float, metavar="SECONDS", help="also count calls a second on a busy machine")
    add("--json", type=Path, help="also write every figure here")
    return parser.parse_args()


def main() -> None:
    args = parse_arguments()
    files = in_list(args.images)
    if args.calibrate + args.evaluate > len(files.labels):
        sys.exit(
            f"{args.images} lists only {len(files.labels)} labelled images. Lower --calibrate or --evaluate."
        )
    args.work.mkdir(parents=True, exist_ok=True)
    calibration = preprocess(files, slice(args.calibrate), "calibration", args)
    evaluation = preprocess(files, slice(-args.evaluate, None), "evaluation", args) if args.evaluate else None
    results = {}
    for model in args.models:
        results[model.stem] = compare(model, calibration, evaluation, args)
        if args.json:
            with atomic_write(args.json) as draft:
                draft.write_text(json.dumps(results, indent=1))
    print_tables(results, args.threads, args.evaluate)


if __name__ == "__main__":
    main()
