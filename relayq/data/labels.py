"""A dataset's batches together with their labels."""

import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from relayq.data.batching import batches, items_of, split_batch_axis
from relayq.data.inputs import Batch, InputTypes, as_array, name_values
from relayq.data.sources import LABELS
from relayq.errors import RelayqError
from relayq.runtime.executor import Port


def labelled_batches(dataset: Any, inputs: InputTypes) -> Iterator[tuple[Batch, np.ndarray | None]]:
    """Any number of them. Labels are under the key `labels`, or follow the inputs in a tuple."""
    items = items_of(dataset)
    first = list(itertools.islice(items, 1))
    items = itertools.chain(first, items)
    if not (first and _has_labels(first[0], inputs)):
        yield from zip(batches(items, inputs, math.inf), itertools.repeat(None))
        return
    with_labels = {**inputs, LABELS: Port(LABELS, (split_batch_axis(inputs)[0],), "int64")}
    named = (name_values(item, list(with_labels), "The dataset") for item in items)
    flat = (_with_flat_labels(item, inputs) for item in named)
    for batch in batches(next(flat) if isinstance(dataset, Mapping) else flat, with_labels, math.inf):
        yield batch, batch.arrays.pop(LABELS)[: batch.count]


def _has_labels(item: Any, inputs: InputTypes) -> bool:
    if LABELS in inputs:
        return False
    return (
        LABELS in item
        if isinstance(item, Mapping)
        else isinstance(item, tuple | list) and len(item) == len(inputs) + 1
    )


def _with_flat_labels(item: dict[str, Any], inputs: InputTypes) -> dict[str, Any]:
    labels = as_array(item[LABELS], "The labels")
    if math.prod(labels.shape[1:]) > 1:
        raise RelayqError(f"The labels have shape {labels.shape}. Give one class number for each sample.")
    is_one_sample = all(np.ndim(item[name]) < len(each.shape) for name, each in inputs.items())
    return {**item, LABELS: labels.reshape(() if is_one_sample and labels.size == 1 else -1)}
