"""A dataset as the calls of a model with open sizes. Each item keeps its own shapes."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from relayq.data.inputs import Arrays, Batch, InputTypes, as_array, convert, name_values
from relayq.errors import RelayqError
from relayq.graph import sizes
from relayq.graph.node import Shape
from relayq.graph.sizes import Symbol


def declared_shapes(inputs: InputTypes) -> dict[str, Shape]:
    """A loaded module only says None of an open size. Its first ones are taken to be one batch."""
    return {
        name: tuple(
            sizes.of_atom(Symbol(f"{name}[{axis}]" if axis else "batch", 1, int(not axis)))
            if n is None
            else n
            for axis, n in enumerate(each.shape)
        )
        for name, each in inputs.items()
    }


def calls(items: Iterable[Any], inputs: InputTypes, separable: bool, is_stacked: bool) -> Iterator[Batch]:
    """If the samples of a batch are `separable`, each is a call, so that some can be held back.

    A dataset that `is_stacked` is one item, with samples on its first axis.
    """
    shapes = declared_shapes(inputs)
    firsts = {shape[:1] for shape in shapes.values()}
    batch = firsts.pop()[0] if len(firsts) == 1 and () not in firsts else None
    for number, item in enumerate(items):
        where = f"Batch {number} of the dataset"
        arrays = {
            name: as_array(value, f"{where}, input {name!r},")
            for name, value in name_values(item, list(inputs), where).items()
        }
        is_call = not is_stacked and all(arrays[name].ndim == len(shape) for name, shape in shapes.items())
        for call in _with_model_ranks(arrays, shapes):
            splits = batch is not None and (is_stacked or (separable and sizes.is_open(batch)))
            for part, count, size in _split(call, batch) if batch is not None and splits else [(call, 1, 1)]:
                found = _sizes_of(part, shapes, where)
                converted = {
                    name: np.array(convert(x, inputs[name].dtype, f"{where}, input {name!r},"))
                    for name, x in part.items()
                }
                if is_call:
                    found |= _sizes_of(call, shapes, where)
                elif isinstance(symbol := sizes.atom_of(batch or 0), Symbol):
                    del found[symbol]
                yield Batch(converted, count, size, found)


def _with_model_ranks(arrays: Arrays, shapes: Mapping[str, Shape]) -> list[Arrays]:
    """One sample gains its batch axis, and a stack of calls loses its first."""
    extra = {arrays[name].ndim - len(shape) for name, shape in shapes.items()}
    if extra == {-1}:
        return [{name: x[None] for name, x in arrays.items()}]
    if extra == {1} and len({len(x) for x in arrays.values()}) == 1:
        return [dict(zip(arrays, call, strict=True)) for call in zip(*arrays.values(), strict=True)]
    return [arrays]


def _split(call: Arrays, batch: int) -> Iterator[tuple[Arrays, int, int]]:
    """Into the smallest batches that the model takes, each with the number of its new samples and of all."""
    counts, size = {x.shape[:1] for x in call.values()}, max(sizes.bounds(batch)[0], 1)
    if len(counts) > 1 or () in counts:
        yield call, 1, 1  # for its shapes to be refused
        return
    (total,) = counts.pop()
    for first in range(0, total, size):
        count = min(size, total - first)
        yield {name: x[first + np.arange(size) % count] for name, x in call.items()}, count, size


def _sizes_of(call: Arrays, shapes: Mapping[str, Shape], where: str) -> dict[Symbol, int]:
    has_ranks = all(call[name].ndim == len(shape) for name, shape in shapes.items())
    found = sizes.bind(shapes.values(), (x.shape for x in call.values())) if has_ranks else {}
    for name, shape in shapes.items():
        if call[name].shape != sizes.at(shape, found) and (has_ranks or call[name].ndim != len(shape)):
            others = f", where {', '.join(f'{symbol} = {n}' for symbol, n in found.items())}" if found else ""
            raise RelayqError(
                f"{where}, input {name!r}, has shape {call[name].shape}, but the model takes "
                f"{list(shape)}{others}."
            )
    return found
