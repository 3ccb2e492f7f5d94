"""What a model needs of its open sizes. It is found while the model is read, and checked at each call."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace

from relayq.graph import sizes
from relayq.graph.codec import storable
from relayq.graph.node import Graph
from relayq.graph.sizes import Symbol

CONDITIONS = "conditions"
"""The attribute of a graph that holds them."""


@storable
@dataclass(frozen=True)
class Condition:
    """`left` equals `right`, or is at least that. `who` needs it."""

    left: int
    right: int
    equal: bool
    who: str

    @property
    def always_holds(self) -> bool:
        return self.left == self.right or (not self.equal and sizes.bounds(self.left - self.right)[0] >= 0)

    def __str__(self) -> str:
        return f"{self.who} needs {self.left} to be {'' if self.equal else 'at least '}{self.right}"


def misfit(conditions: Iterable[Condition], values: Mapping[Symbol, int]) -> str:
    """Why these values will not do, or "". Conditions on other symbols too are passed over."""
    given = ", ".join(f"{symbol} = {value}" for symbol, value in values.items())
    for symbol, value in values.items():
        if not symbol.low <= value <= symbol.high:
            return f"{symbol} is {value}, outside its bounds of {symbol.low} to {symbol.high}"
    for condition in conditions:
        gap = sizes.at(condition.left - condition.right, values)
        if not sizes.is_open(gap) and (gap != 0 if condition.equal else gap < 0):
            return f"{condition}, but {given}"
    return ""


@dataclass
class _Reading:
    """`solved` has what each symbol has turned out to equal. `made` are the others, the latest last."""

    solved: dict[Symbol, int]
    made: list[Symbol] = field(default_factory=list)
    conditions: dict[tuple[int, bool], Condition] = field(default_factory=dict)
    found: dict[Symbol, int] = field(default_factory=dict)
    who: str = "the model"


_reading: ContextVar[_Reading | None] = ContextVar("relayq_reading", default=None)


def read_with_conditions(read: Callable[[], Graph]) -> Graph:
    """Call `read`, which gets its symbols from `open_size`. If some turn out equal, it is called again."""
    solved: dict[Symbol, int] = {}
    while True:
        token = _reading.set(reading := _Reading(solved))
        try:
            graph = read()
        except Exception:  # The cause may be the very sizes that are now known to be equal.
            if not reading.found:
                raise
        finally:
            _reading.reset(token)
        if not reading.found:
            break
        solved = sizes.at(solved, reading.found) | reading.found
    needed = (*graph.attrs.get(CONDITIONS, ()), *reading.conditions.values())
    return (
        replace(graph, attrs={**graph.attrs, CONDITIONS: tuple(dict.fromkeys(needed))}) if needed else graph
    )


def open_size(symbol: Symbol) -> int:
    reading = _reading.get()
    if reading and symbol in reading.solved:
        size = reading.solved[symbol]
        require_at_least(size, symbol.low)
        if symbol.high < sizes.LARGEST:
            require_at_least(symbol.high, size)
        return size
    if reading and symbol not in reading.made:
        reading.made.append(symbol)
    return sizes.of_atom(symbol)


@contextmanager
def needed_by(who: str) -> Iterator[None]:
    reading = _reading.get() or _Reading({})
    outer, reading.who = reading.who, who
    try:
        yield
    finally:
        reading.who = outer


def require_equal(left: int, right: int) -> bool:
    """False if they never can be, or if no model is being read, so that nothing would check it."""
    low, high = sizes.bounds(left - right)
    reading = _reading.get()
    if left == right or not (reading and low <= 0 <= high):
        return left == right
    _solve(reading, sizes.at(left, reading.found), sizes.at(right, reading.found))
    reading.conditions.setdefault((left - right, True), Condition(left, right, True, reading.who))
    return True


def require_at_least(left: int, right: int) -> None:
    """Passes only rebuild what was read, so outside a reading there is nothing new to note."""
    if reading := _reading.get():
        condition = Condition(left, right, False, reading.who)
        if not condition.always_holds:
            reading.conditions.setdefault((left - right, False), condition)


def _solve(reading: _Reading, left: int, right: int) -> None:
    """If one side is a symbol of this reading, and the other does not depend on it, the other replaces it."""
    if any(symbol.from_data for symbol in sizes.symbols_in((left, right))):
        return
    for symbol in reversed(reading.made):
        for own, other in ((left, right), (right, left)):
            if sizes.atom_of(own) == symbol and symbol not in sizes.symbols_in(other):
                reading.found = sizes.at(reading.found, {symbol: other}) | {symbol: other}
                return
