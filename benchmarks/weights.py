"""Weight compression beside NNCF with OpenVINO and ONNX Runtime's MatMulNBits, at equal bits and group size.

python benchmarks/weights.py perplexity MODELS/gpt2.onnx   --work FOLDER [--text FILE]
python benchmarks/weights.py embedding  MODELS/minilm.onnx --work FOLDER [--text FILE]
python benchmarks/weights.py products   768x3072 4096x11008 --work FOLDER

export_models.py writes the models. The default text is Python's own reference manual. Engines that end in
"-data" calibrate on samples that are not evaluated.
"""

import argparse
import json
import sys
import timeit
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from statistics import median
from typing import Any

import measure
import numpy as np
import onnx
from engines import ENGINES
from export_models import LANGUAGE_MODELS
from scipy import special
from tables import print_table, time_cell
from tasks import Feeds, embedding_error, passages, with_fixed_shapes
from threadpoolctl import threadpool_limits
from weight_engines import COLD_BYTES, WEIGHT_ENGINES, WeightJob, size_of

WINDOW = 256
# A model of products has at least this many weights, so that the cost of calling it is small beside theirs.
CHAIN_WEIGHTS = 32 << 20

Rows = dict[str, dict[str, str]]


def prepared(
    args: argparse.Namespace, model: Path, feeds: Feeds, engines: list[str]
) -> tuple[dict[str, Path], Rows]:
    """Each engine's artifact beside the model, and what making it took."""
    job = WeightJob(model, feeds, False, args.bits, args.group_size, args.int8_ends)
    folder = model.parent / f"int{args.bits}-{args.group_size}{'-int8-ends' * args.int8_ends}"
    folder.mkdir(exist_ok=True)
    artifacts, rows = {}, {}
    for engine in engines:
        artifact = artifacts[engine] = folder / (engine + ENGINES[engine].suffix)
        if engine in args.redo or not artifact.with_suffix(".json").exists():
            print(f"{model.parent.name}: {engine}", file=sys.stderr)
            details = measure.in_process(measure.prepare, engine, artifact, False, job)
            artifact.with_suffix(".json").write_text(json.dumps(details))
            artifact.with_suffix(".loss").unlink(missing_ok=True)
        details = json.loads(artifact.with_suffix(".json").read_text())
        rows[engine] = {
            "MB": f"{size_of(artifact) / 1e6:.2f}",
            "Prepare s": f"{details['prepare_s']:.0f}",
            "Peak memory MB": f"{details['peak_mb']:.0f}" if "peak_mb" in details else "",
        }
    return artifacts, rows


def fixed_model(args: argparse.Namespace, feeds: Feeds) -> Path:
    source = Path(args.models[0])
    path = args.work / f"{source.stem}-{args.text.stem if args.text else 'manual'}" / "model.onnx"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        onnx.save(with_fixed_shapes(source, feeds[0]), path)
    return path


def mean_loss(engine: str, artifact: Path, threads: int, feeds: Feeds) -> float:
    run, losses = ENGINES[engine].load(artifact, threads), []
    for feed in feeds:
        logits, ids = run(feed["input_ids"])[0][0, :-1], feed["input_ids"][0, 1:]
        losses.append(special.logsumexp(logits, axis=-1) - logits[np.arange(len(ids)), ids])
    return float(np.mean(losses, dtype="float64"))


def perplexity(args: argparse.Namespace) -> Rows:
    """16 windows from all over the first half of the text calibrate, and 24 from the second evaluate."""
    from tokenizers import Tokenizer

    text = args.text.read_text(encoding="utf-8") if args.text else "\n\n".join(topics.values())
    text = "\n\n".join(" ".join(each.split()) for each in dict.fromkeys(text.split("\n\n")))
    ids = Tokenizer.from_pretrained(LANGUAGE_MODELS[Path(args.models[0]).stem]).compile().encode(text).ids
    halves = np.array(ids[: len(ids) // (2 * WINDOW) * 2 * WINDOW]).reshape(2, -1, 1, WINDOW)
    calibration, evaluation = (
        [{"input_ids": window} for window in half[:: max(len(half) // count, 1)][:count]]
        for half, count in zip(halves, (16, 24), strict=True)
    )
    artifacts, rows = prepared(args, fixed_model(args, evaluation), calibration, ["float", *args.engines])
    values = {}
    for engine, artifact in artifacts.items():
        if not (saved := artifact.with_suffix(".loss")).exists():
            saved.write_text(str(measure.in_process(mean_loss, engine, artifact, False, evaluation)))
        values[engine] = np.exp(float(saved.read_text()))
        rise = 100 * (values[engine] / values["float"] - 1)
        rows[engine] = {"Perplexity": f"{values[engine]:.2f}", "Rise %": f"{rise:.1f}"} | rows[engine]
    return rows


def embedding(args: argparse.Namespace) -> Rows:
    feeds = passages(args.text, 128 + 100)
    calibration, evaluation = feeds[:128], feeds[128:]
    artifacts, rows = prepared(args, fixed_model(args, feeds), calibration, ["float", *args.engines])
    answers = {}
    for engine, artifact in artifacts.items():
        answers[engine] = measure.in_process(measure.outputs, engine, artifact, False, evaluation)
        rows[engine] = embedding_error(answers["float"], answers[engine], evaluation) | rows[engine]
    for threads in args.threads if args.rounds else []:
        times = measure.latencies(artifacts, threads, False, [list(feeds[0].values())], args.rounds)
        for engine, row in rows.items():
            row[f"ms, {threads} thread(s)"] = time_cell(times[engine])
    return rows


def write_chain(path: Path, depth: int, filters: int, layers: int) -> None:
    """One token through `layers` products, from `depth` values to `filters` and back by turns."""
    rng, nodes, weights = np.random.default_rng(0), [], []
    for i in range(layers):
        shape = (filters, depth) if i % 2 else (depth, filters)
        values = (rng.random(shape, "float32") - 0.5) * (12 / shape[0]) ** 0.5
        weights.append(onnx.numpy_helper.from_array(values, f"w{i}"))
        nodes.append(onnx.helper.make_node("MatMul", [f"x{i}", f"w{i}"], [f"x{i + 1}"], f"product{i}"))
    first, last = (
        [
            onnx.helper.make_tensor_value_info(
                f"x{i}", onnx.TensorProto.FLOAT, (1, filters if i % 2 else depth)
            )
        ]
        for i in (0, layers)
    )
    graph = onnx.helper.make_graph(nodes, "chain", first, last, weights)
    path.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(
        onnx.helper.make_model_gen_version(graph, opset_imports=[onnx.helper.make_opsetid("", 17)]), path
    )


def read_bandwidth(threads: int) -> float:
    """Bytes a second, when the threads read their parts of an array that no cache holds, piece by piece.

    One scan is a single stream, and the other several: which is faster depends on the CPU.
    """
    parts = np.ones((threads, 2 * COLD_BYTES // threads >> 23, 128, 1 << 14), "float32")

    def rate(scan: Callable[[np.ndarray], Any], pieces: np.ndarray) -> float:
        times = [timeit.timeit(partial(scan, piece), number=1) for piece in [*pieces] * 3]
        return pieces[0].nbytes / median(times)

    with ThreadPoolExecutor(threads) as pool, threadpool_limits(1):
        scans = np.max, lambda rows: np.dot(rows, rows[0])
        return max(sum(pool.map(partial(rate, scan), parts)) for scan in scans)


def products(args: argparse.Namespace) -> Rows:
    """Microseconds a product. The share of the bandwidth counts the same bytes for all: relayq's."""
    rows: Rows = {}
    for shape in args.models:
        depth, filters = map(int, shape.split("x"))
        layers, model = -(-CHAIN_WEIGHTS // (depth * filters)), args.work / shape / "model.onnx"
        if not model.exists():
            write_chain(model, depth, filters, layers)
        artifacts, _ = prepared(
            args, model, [], [name for name in args.engines if not name.endswith("-data")]
        )
        group = args.group_size if args.group_size > 0 else depth
        size = depth * filters * (args.bits / 8 + (2 + args.bits / 8) / group)
        token = [np.random.default_rng(0).standard_normal((1, depth), "float32")]
        for threads in args.threads if args.rounds else []:
            both = artifacts | {f"{name}, cold": path for name, path in artifacts.items()}
            times, bandwidth = (
                measure.latencies(both, threads, False, [token], args.rounds),
                read_bandwidth(threads),
            )
            for name in artifacts:
                warm, cold = (1e3 * median(times[key]) / layers for key in (name, f"{name}, cold"))
                rows[f"{shape}, {threads} thread(s), {name}"] = {
                    "Repeated us": f"{warm:.1f}",
                    "Cold us": f"{cold:.1f}",
                    "Cold GB/s": f"{size / cold / 1e3:.1f}",
                    "Of bandwidth": f"{1e8 * size / cold / bandwidth:.0f}% of {bandwidth / 1e9:.1f}",
                }
    return rows


def main() -> None:
    commands: dict[str, Any] = {each.__name__: each for each in (perplexity, embedding, products)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("command", choices=list(commands))
    add("models", nargs="+", metavar="MODEL", help="an ONNX file, or for `products` shapes as DEPTHxFILTERS")
    add("--work", type=Path, required=True, help="the folder for the engines' models")
    add("--text", type=Path)
    add("--bits", type=int, choices=(4, 8), default=4)
    add("--group-size", type=int, default=128, help="default: 128; -1 for a channel, as NNCF's int8 has")
    add("--int8-ends", action="store_true", help="embeddings and tied layers in int8, as is NNCF's default")
    add("--engines", nargs="+", choices=list(WEIGHT_ENGINES), default=list(WEIGHT_ENGINES))
    add(
        "--redo", nargs="*", default=["relayq-weights", "relayq-weights-data"], help="engines to prepare anew"
    )
    add("--threads", type=int, nargs="+", default=[1, 2], help="default: 1 2")
    add("--rounds", type=int, default=9, help="turns that each engine is timed for; 0 for none")
    args = parser.parse_args()
    if rows := commands[args.command](args):
        print_table(
            ["Engine", *next(iter(rows.values()))], [[name, *row.values()] for name, row in rows.items()]
        )


if __name__ == "__main__":
    main()
