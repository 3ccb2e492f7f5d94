"""`evaluate`: run a module on a dataset, beside a reference if there is one."""

import os
from collections.abc import Callable
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np

import relayq
from relayq.bars import Bar
from relayq.data import Batch, Images, Preprocessing, open_dataset
from relayq.data.labels import labelled_batches
from relayq.data.sources import holds_images
from relayq.errors import RelayqError
from relayq.evaluation.scores import Evaluation, Scores
from relayq.quantizer.padding import Padding
from relayq.runtime.model import load


def evaluate(
    model: Any, data: Any, reference: Any = None, preprocessing: Preprocessing | None = None
) -> Evaluation:
    """Accuracy from the labels in `data`, the errors against a `reference`, and speed.

    `model` is the path of a module, a loaded one, what `build` returns, or any function with `inputs`.
    `reference` is one of those, or the path of an ONNX file, which is then built in float. Images are
    prepared as they were for calibration, unless `preprocessing` says otherwise.
    """
    model = _opened(model)
    inputs = {port.name: port for port in model.inputs}
    if isinstance(data, str | os.PathLike):
        settings = preprocessing or (remembered_settings(model) if holds_images(Path(data)) else None)
        data = open_dataset(data, inputs, settings, labelled=True)
    if isinstance(reference, str | os.PathLike) and Path(reference).suffix != ".so":
        reference = relayq.build(relayq.from_onnx(reference, {x.name: x.shape for x in model.inputs}))
    reference = None if reference is None else _opened(reference)

    ports = getattr(model, "outputs", ())
    open_outputs = [i for i, port in enumerate(ports) if None in (port.shape or ())]
    if isinstance(data, Images):
        scores, total = (
            Scores(lambda number: str(data.paths[number]), data.class_names, open_outputs),
            len(data),
        )
    else:
        scores, total = Scores("sample {}".format, (), open_outputs), None
    seconds = []
    with Bar(desc="Evaluating", total=total, unit=" samples", leave=False, disable=None, delay=0.5) as bar:
        for batch, labels in labelled_batches(data, inputs):
            start = perf_counter()
            found = _by_sample(model, batch)
            seconds.append(perf_counter() - start)
            scores.add(found, _by_sample(reference, batch) if reference else [], labels)
            bar.update(batch.count)
    names = [port.name for port in ports]
    return scores.result(names or [f"output{i}" for i in range(len(found))], seconds)


def remembered_settings(model: Any) -> Preprocessing | None:
    """How the images that calibrated a loaded module were prepared."""
    stored = getattr(model, "preprocessing", None)
    return Preprocessing(**stored) if stored else None


def _opened(model: Any) -> Any:
    opened = load(model) if isinstance(model, str | os.PathLike) else getattr(model, "model", model)
    if not callable(opened):
        raise RelayqError(f"A {type(model).__name__} cannot be evaluated. Build it first, with relayq.build.")
    return opened


def _by_sample(model: Callable[..., Any], batch: Batch) -> list[np.ndarray]:
    """The outputs, each with a row for each new sample of the batch."""
    results = model(*batch.arrays.values())
    outputs = list(map(np.asarray, results if isinstance(results, tuple | list) else [results]))
    if padding := Padding.of_call(batch.arrays):  # What a model gives there means nothing.
        outputs = [padding.replaced_in_output(x) for x in outputs]
    if batch.size == 1:
        return [x if x.shape[:1] == (1,) else x[None] for x in outputs]
    if any(x.shape[:1] != (batch.size,) for x in outputs):
        raise RelayqError("An output does not start with the batch. Compile the model for a batch of 1.")
    return [x[: batch.count] for x in outputs]
