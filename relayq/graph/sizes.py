"""Open sizes wherever they lie: in shapes, views, layers and kernels. Their algebra is offered here too."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from relayq.graph.size_algebra import (
    Atom,
    Least,
    Quotient,
    Size,
    Symbol,
    always_at_most,
    atom_of,
    bounds,
    ceil_div,
    common_factor,
    coordinates,
    evaluate,
    exact_quotient,
    is_open,
    least,
    most,
    of_atom,
    symbols_of,
    whole,
)
from relayq.shapes import LARGEST

__all__ = [
    "LARGEST",
    "Atom",
    "Least",
    "Quotient",
    "Size",
    "Symbol",
    "always_at_most",
    "at",
    "atom_of",
    "atoms_in",
    "bind",
    "bounds",
    "ceil_div",
    "changed",
    "common_factor",
    "coordinates",
    "evaluate",
    "exact_quotient",
    "is_open",
    "least",
    "most",
    "of_atom",
    "sizes_in",
    "symbols_in",
    "typical",
    "usual_calls",
    "whole",
]


def typical[T](value: T) -> T:
    """With every size in it at its typical value, for counting costs. No extent is then below 1."""

    def of(size: Size) -> int:
        value = evaluate(size, lambda symbol: symbol.typical)
        return max(value, 1) if size > 0 else value

    return changed(value, of)


def usual_calls(value: Any) -> list[dict[Symbol, int]]:
    """A value for each of its symbols: first the typical ones, and then each set of the others."""
    symbols = symbols_in(value)
    count = 1 + max((len(symbol.others) for symbol in symbols), default=0)
    return [
        {x: (x.typical, *x.others)[i if i <= len(x.others) else 0] for x in symbols} for i in range(count)
    ]


def at[T](value: T, values: Mapping[Symbol, int]) -> T:
    """With these symbols replaced in every size in it."""
    return changed(value, lambda size: evaluate(size, lambda symbol: values.get(symbol, of_atom(symbol))))


def changed(value: Any, change: Callable[[Size], int]) -> Any:
    """A copy with each size changed, through tuples, dicts and stored classes.

    One with none is returned itself.
    """
    if isinstance(value, Size):
        return change(value)
    parts = _parts(value)
    new = {key: changed(part, change) for key, part in parts.items()}
    if all(new[key] is part for key, part in parts.items()):
        return value
    if isinstance(value, dict):
        return new
    return type(value)(new.values()) if isinstance(value, tuple | list) else dataclasses.replace(value, **new)


def _parts(value: Any) -> dict[Any, Any]:
    if isinstance(value, tuple | list):
        return dict(enumerate(value))
    if getattr(value, "is_storable", False):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return value if isinstance(value, dict) else {}


def sizes_in(value: Any) -> Iterator[Size]:
    if isinstance(value, Size):
        yield value
    else:
        for part in _parts(value).values():
            yield from sizes_in(part)


def atoms_in(value: Any) -> list[Atom]:
    """Those that its sizes are sums of products of, in one order."""
    return sorted(
        {atom for size in sizes_in(value) for product, _ in size.terms for atom in product}, key=str
    )


def symbols_in(value: Any) -> set[Symbol]:
    return symbols_of(sizes_in(value))


def bind[T](declared: Iterable[Sequence[int]], actual: Iterable[Sequence[T]]) -> dict[Symbol, T]:
    """The value of each symbol that is an extent of one of the `declared` shapes: the first that it has."""
    values: dict[Symbol, T] = {}
    for shape, extents in zip(declared, actual, strict=True):
        for size, extent in zip(shape, extents, strict=True):
            if isinstance(symbol := atom_of(size), Symbol):
                values.setdefault(symbol, extent)
    return values
