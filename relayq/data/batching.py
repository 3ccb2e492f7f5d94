"""Regrouping a stream of samples into the one batch size that a compiled model takes."""

import itertools
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from relayq.data.calls import calls, declared_shapes
from relayq.data.images import Images
from relayq.data.inputs import Arrays, Batch, InputTypes, as_array, convert, name_values
from relayq.data.sources import open_dataset
from relayq.errors import RelayqError
from relayq.graph.sizes import is_open
from relayq.system import release

MAX_BATCHES = 10_000
# The pages of a mapped file are given back whenever this many bytes of them have been read.
RESIDENT_BYTES = 2**24
_EMPTY = "The dataset is empty. A generator can be read only once: if it was used before, make a new one."

Shape = tuple[int, ...]


def batches(
    dataset: Any, inputs: InputTypes, most: float = MAX_BATCHES, separable: bool = True
) -> Iterator[Batch]:
    """Stream `dataset` once, holding one batch at a time. Raises for no batch, or more than `most`.

    A dataset is a path (see `open_dataset`), an array or a dict of arrays with samples on the first
    axis, or any iterable of arrays, dicts or tuples, each one sample or a batch of any size.
    For a model with open sizes, see `calls`.
    """
    if isinstance(dataset, str | os.PathLike):
        dataset = open_dataset(dataset, inputs)
    if any(map(is_open, declared_shapes(inputs).values())):
        yield from _open_batches(dataset, inputs, most, separable)
        return
    size, sample_shapes = split_batch_axis(inputs)
    if isinstance(dataset, Sequence | Images):
        _check_length(len(dataset), most * size)
    samples = _samples(items_of(dataset), inputs, sample_shapes, most * size)
    group = list(itertools.islice(samples, size))
    if not group:
        raise RelayqError(_EMPTY)
    while group:
        filled = list(itertools.islice(itertools.cycle(group), size))
        arrays = {name: np.stack([s[name] for s in filled]).reshape(inputs[name].shape) for name in inputs}
        yield Batch(arrays, len(group), size)
        group = list(itertools.islice(samples, size))


def _open_batches(dataset: Any, inputs: InputTypes, most: float, separable: bool) -> Iterator[Batch]:
    if isinstance(dataset, Sequence | Images):
        _check_length(len(dataset), most)
    count = 0
    for count, batch in enumerate(calls(items_of(dataset), inputs, separable, _is_stacked(dataset)), 1):
        _check_length(count, most)
        yield batch
    if not count:
        raise RelayqError(_EMPTY)


def _is_stacked(dataset: Any) -> bool:
    return isinstance(dataset, Mapping) or hasattr(dataset, "shape")


def split_batch_axis(inputs: InputTypes) -> tuple[int, dict[str, Shape]]:
    """The batch size and each input's sample shape. Inputs with no common first axis make one sample."""
    shapes = {name: tuple(input_type.shape) for name, input_type in inputs.items()}
    first_axes = {shape[:1] for shape in shapes.values()}
    if len(first_axes) == 1 and first_axes != {()}:
        return first_axes.pop()[0], {name: shape[1:] for name, shape in shapes.items()}
    return 1, {name: shape[1:] if shape[:1] == (1,) else shape for name, shape in shapes.items()}


def items_of(dataset: Any) -> Iterator[Any]:
    if _is_stacked(dataset):
        return iter([dataset])
    try:
        return iter(dataset)
    except TypeError:
        fix = "Call it first." if callable(dataset) else "Give arrays, an iterable of them, or a path."
        raise RelayqError(f"The dataset is a {type(dataset).__name__}, which has no items. {fix}") from None


def _check_length(samples: int, most: float) -> None:
    if samples > most:
        raise RelayqError(
            f"The dataset has more than {most:,} samples, the limit for this model. "
            "Pass a part of it (--calib-samples): a few hundred samples are enough."
        )


def _samples(
    items: Iterable[Any], inputs: InputTypes, shapes: dict[str, Shape], most: float
) -> Iterator[Arrays]:
    seen = 0
    for number, item in enumerate(items):
        where = f"Batch {number} of the dataset"
        stacks = {
            name: _stack_of_samples(value, shapes[name], inputs[name].shape, f"{where}, input {name!r},")
            for name, value in name_values(item, list(inputs), where).items()
        }
        counts = {name: len(stack) for name, stack in stacks.items()}
        count = max(counts.values(), default=0)
        if len(set(counts.values())) > 1:
            raise RelayqError(f"{where} has a different number of samples for each input: {counts}.")
        seen += count
        _check_length(seen, most)
        for row, arrays in enumerate(zip(*map(_rows, stacks.values()), strict=True)):
            sample = f"{where} (sample {row})" if count > 1 else where
            yield {
                name: convert(array, inputs[name].dtype, f"{sample}, input {name!r},")
                for name, array in zip(stacks, arrays, strict=True)
            }


def _rows(stack: np.ndarray) -> Iterator[np.ndarray]:
    """Copies, since a loader may refill the same buffer before our batch is full."""
    rows_at_once = max(RESIDENT_BYTES // max(stack[:1].nbytes, 1), 1)
    for count, row in enumerate(stack, 1):
        yield np.array(row)
        if count % rows_at_once == 0:
            release(stack)


def _stack_of_samples(value: Any, sample: Shape, model: Shape, where: str) -> np.ndarray:
    """View one sample, a batch, or a stack of whole batches as (samples, *sample)."""
    array = as_array(value, where)
    if sample in (array.shape, array.shape[1:]) or array.shape[1:] == tuple(model):
        return array.reshape(-1, *sample)
    reordered = sorted(array.shape[-len(sample) :]) == sorted(sample)
    fix = "Transpose it." if reordered else "Resize the data, or give the model this shape."
    raise RelayqError(
        f"{where} has shape {array.shape}, but the model takes samples of shape {sample}. {fix}"
    )
