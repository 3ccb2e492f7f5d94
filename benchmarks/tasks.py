"""Text, speech and detection: relayq beside OpenVINO with NNCF and ONNX Runtime, for error and latency.

python benchmarks/tasks.py text      MODELS/minilm.onnx   --work FOLDER [--data PASSAGES.txt]
python benchmarks/tasks.py speech    MODELS/wav2vec2.onnx --work FOLDER --data FOLDER_OF_16_KHZ_WAVS
python benchmarks/tasks.py detection MODELS/detr.onnx     --work FOLDER --data FOLDER_OF_IMAGES
python benchmarks/tasks.py lines     MODELS/ocr_recognizer.onnx  --work FOLDER
python benchmarks/tasks.py pages     MODELS/ocr_detector.onnx    --work FOLDER
python benchmarks/tasks.py spectra   MODELS/whisper_encoder.onnx --work FOLDER

export_models.py writes the models. The first samples calibrate and the last ones evaluate; errors are
against the float model. The default text is Python's own reference manual.
"""

import argparse
import hashlib
import itertools
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics

import measure
import numpy as np
import onnx
import open_sizes
import streams
from engines import ENGINES, Job
from scipy import special
from scipy.io import wavfile
from tables import print_table, time_cell

from relayq.data import ImageReader, Preprocessing

Feeds = list[dict[str, np.ndarray]]
Outputs = Sequence[np.ndarray]

TOKENS = 128
TOKENIZER = "Xenova/all-MiniLM-L6-v2"
SAMPLE_RATE, CLIP_SAMPLES = 16_000, 32_000
IMAGE_SHAPE = (1, 3, 320, 320)
PEERS = ["openvino-transformer", "onnxruntime-dynamic"]


def passages(path: Path | None, count: int) -> Feeds:
    """Paragraphs of 40 words or more, cut or padded to TOKENS."""
    from tokenizers import Padding, Tokenizer, Truncation

    text = path.read_text(encoding="utf-8") if path else "\n\n".join(topics.values())
    long = [each for each in dict.fromkeys(text.split("\n\n")) if len(each.split()) >= 40]
    tokenizer = Tokenizer.from_pretrained(TOKENIZER)
    tokenizer.truncation, tokenizer.padding = Truncation(TOKENS), Padding(length=TOKENS)
    fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
    return [
        {name: np.array([getattr(encoded, field)], "int64") for name, field in fields.items()}
        for encoded in tokenizer.compile().encode_batch(long[:: max(len(long) // count, 1)][:count])
    ]


def clips(folder: Path, count: int) -> Feeds:
    """The recordings end to end, cut into clips of zero mean and unit variance."""
    recordings = [wavfile.read(path) for path in sorted(folder.rglob("*.wav"))]
    sound = np.concatenate(
        [samples for rate, samples in recordings if rate == SAMPLE_RATE and samples.ndim == 1]
    )
    cut = sound[: len(sound) // CLIP_SAMPLES * CLIP_SAMPLES].reshape(-1, 1, CLIP_SAMPLES).astype("float32")
    return [{"input": (clip - clip.mean()) / (clip.std() + 1e-7)} for clip in cut[:count]]


def images(folder: Path, count: int) -> Feeds:
    reader = ImageReader(np.empty(IMAGE_SHAPE, "float32"), Preprocessing(resize=IMAGE_SHAPE[-1]))
    return [{"input": np.ascontiguousarray([reader.read(path)])} for path in sorted(folder.iterdir())[:count]]


def embedding_error(exact: Outputs, found: Outputs, feeds: Feeds) -> dict[str, str]:
    mask = np.concatenate([feed["attention_mask"] for feed in feeds])[..., None]
    a, b = ((outputs[0] * mask).sum(1) for outputs in (exact, found))
    cosines = (a * b).sum(1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1)
    return {"1 - cosine": f"{1 - cosines.mean():.5f}"}


def transcription_error(exact: Outputs, found: Outputs, feeds: Feeds) -> dict[str, str]:
    return {
        "Logit error %": f"{100 * np.linalg.norm(found[0] - exact[0]) / np.linalg.norm(exact[0]):.1f}",
        "Frames changed %": f"{100 * np.mean(found[0].argmax(-1) != exact[0].argmax(-1)):.1f}",
    }


def detection_error(exact: Outputs, found: Outputs, feeds: Feeds) -> dict[str, str]:
    """Over the objects that float finds with a probability above a half. The last class is "no object"."""
    objects = special.softmax(exact[0], -1)[..., :-1].max(-1) > 0.5
    return {
        "Classes changed %": f"{100 * np.mean((found[0].argmax(-1) != exact[0].argmax(-1))[objects]):.1f}",
        "Box error, % of side": f"{100 * abs(found[1] - exact[1])[objects].mean():.2f}",
    }


def drawn(stream: Callable[..., Iterator[dict[str, np.ndarray]]], *size: int) -> Callable[..., Feeds]:
    return lambda data, count: list(itertools.islice(stream(np.random.default_rng(0), data, *size), count))


def by_call(name: str, error: open_sizes.Error) -> Callable[[Outputs, Outputs, Feeds], dict[str, str]]:
    return lambda exact, found, feeds: {
        name: f"{error(list(exact[0][:, None]), list(found[0][:, None]), feeds):.1f}"
    }


def relative_error(exact: Outputs, found: Outputs, feeds: Feeds) -> dict[str, str]:
    return {"Error %": f"{100 * np.linalg.norm(found[0] - exact[0]) / np.linalg.norm(exact[0]):.1f}"}


@dataclass(frozen=True)
class Task:
    samples: Callable[..., Feeds]
    error: Callable[[Outputs, Outputs, Feeds], dict[str, str]]
    calibrate: int
    evaluate: int


TASKS = {
    "text": Task(passages, embedding_error, 128, 100),
    "speech": Task(clips, transcription_error, 10, 7),
    "detection": Task(images, detection_error, 32, 50),
    "lines": Task(
        drawn(streams.text_lines, 320), by_call("Lines changed %", open_sizes.changed_lines), 128, 400
    ),
    "pages": Task(
        drawn(streams.pages, 640), by_call("Text pixels changed %", open_sizes.changed_text_pixels), 32, 24
    ),
    "spectra": Task(drawn(streams.spectra), relative_error, 16, 8),
}


def with_fixed_shapes(source: Path, feed: dict[str, np.ndarray]) -> onnx.ModelProto:
    model = onnx.load(source)
    for value in model.graph.input:
        for dim, extent in zip(value.type.tensor_type.shape.dim, feed[value.name].shape, strict=True):
            dim.dim_value = extent
    del model.graph.value_info[:]
    return model


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("task", choices=list(TASKS))
    add("model", type=Path)
    add("--data", type=Path)
    add("--work", type=Path, required=True, help="the folder for the engines' models")
    add("--engines", nargs="+", choices=list(ENGINES), default=["relayq", "relayq-dynamic", *PEERS])
    add("--redo", nargs="*", default=["relayq", "relayq-dynamic"], help="engines not taken from the folder")
    add("--threads", type=int, nargs="+", default=[1, 2], help="default: 1 2")
    add("--rounds", type=int, default=15, help="turns that each engine is timed for; 0 for none")
    args = parser.parse_args()
    if args.task in ("speech", "detection") and args.data is None:
        parser.error(f"{args.task} needs --data")
    return args


def main() -> None:
    args = parse_arguments()
    task = TASKS[args.task]
    feeds = task.samples(args.data, task.calibrate + task.evaluate)
    if len(feeds) < task.calibrate + task.evaluate:
        sys.exit(f"The data gives {len(feeds)} samples, and {task.calibrate + task.evaluate} are needed.")
    calibration, evaluation = feeds[: task.calibrate], feeds[task.calibrate :]
    model = with_fixed_shapes(args.model, feeds[0])
    content = [model.SerializeToString(), *(x.tobytes() for feed in feeds for x in feed.values())]
    folder = args.work / f"{args.model.stem}-{hashlib.sha256(b''.join(content)).hexdigest()[:8]}"
    folder.mkdir(parents=True, exist_ok=True)
    job = Job(folder / "model.onnx", calibration, avx2=False)
    job.model.write_bytes(content[0])

    artifacts = {engine: folder / (engine + ENGINES[engine].suffix) for engine in ["float", *args.engines]}
    rows, answers = {}, {}
    for engine, artifact in artifacts.items():
        print(f"{args.model.stem}: {engine}", file=sys.stderr)
        done = artifact.with_suffix(".done")
        if engine in args.redo or not done.exists():
            measure.in_process(measure.prepare, engine, artifact, False, job)
            done.touch()
        answers[engine] = measure.in_process(measure.outputs, engine, artifact, False, evaluation)
        size = sum(path.stat().st_size for path in {artifact, artifact.with_suffix(".bin")} if path.exists())
        rows[engine] = task.error(answers["float"], answers[engine], evaluation) | {"MB": f"{size / 1e6:.1f}"}
    for threads in args.threads if args.rounds else []:
        calls = [list(feed.values()) for feed in evaluation[: measure.TIMED_INPUTS]]
        times = measure.latencies(artifacts, threads, False, calls, args.rounds)
        for engine, row in rows.items():
            row[f"ms, {threads} thread(s)"] = time_cell(times[engine])
    print_table(["Engine", *rows["float"]], [[engine, *row.values()] for engine, row in rows.items()])


if __name__ == "__main__":
    main()
