"""The algebra of sizes that are open: chosen at run time.

A `Size` stands wherever a shape, a stride or an offset has an int. It is a polynomial in a few atoms, kept in
one form, so `==` means "the same for every input". Arithmetic gives a plain int whenever it can. A `Size`
never turns into a number by itself: `int`, `range` and floats raise.

`<` and `>` answer as if every symbol were very large. That is right for choosing how to run something, and
for `n > 1`, which asks whether an axis may have more than one element. Where the value matters, use `least`
and `most`, or `bounds`.
"""

from __future__ import annotations

import itertools
import math
import numbers
import operator
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from typing import TYPE_CHECKING, Any

from relayq.graph.codec import storable
from relayq.shapes import LARGEST

# To the type checker a `Size` is an int, so that shapes need no second type.
if TYPE_CHECKING:
    _Integer = int
else:
    _Integer = object


@storable
@dataclass(frozen=True)
class Symbol:
    """A size that the caller chooses, from `low` to `high`. Kernels are planned for the `typical` one.

    They are tuned on it and on some `others`. Those are its values in calls that all symbols share.
    """

    name: str
    typical: int
    low: int = 1
    high: int = LARGEST
    others: tuple[int, ...] = ()
    from_data: bool = False
    """The model works it out from its inputs' values: see `counts`."""

    def __str__(self) -> str:
        return self.name


@storable
@dataclass(frozen=True)
class Quotient:
    """Rounded down."""

    dividend: int
    divisor: int

    def __str__(self) -> str:
        return f"({_grouped(self.dividend)} // {_grouped(self.divisor)})"


@storable
@dataclass(frozen=True)
class Least:
    first: int
    second: int

    def __str__(self) -> str:
        return f"min({self.first}, {self.second})"


Atom = Symbol | Quotient | Least
Product = tuple[Atom, ...]
Terms = Mapping[Product, int]


@storable
@dataclass(frozen=True, eq=False, repr=False)
class Size(_Integer):
    """The sum of its `terms`, each a product of atoms and its coefficient."""

    terms: tuple[tuple[Product, int], ...]
    __array_ufunc__ = None  # so that NumPy's integers leave the arithmetic to it

    @cached_property
    def _hash(self) -> int:
        return hash(self.terms)

    @cached_property
    def _when_large(self) -> int:
        """Far from 0 even for a bounded size such as `min(n, 3)`, which must not pass for a small int."""
        value = evaluate(self, lambda symbol: 2**40 + zlib.crc32(symbol.name.encode()) % 2**10 * 2**26)
        return value + (2**20 if value > 0 or (value == 0 and bounds(self)[1] > 0) else -(2**20))

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Size) and self.terms == other.terms

    def __repr__(self) -> str:
        def term(product: Product, coefficient: int) -> str:
            factors = [str(abs(coefficient))] * (abs(coefficient) != 1 or not product)
            return f"{'-' if coefficient < 0 else '+'} {' * '.join([*factors, *map(str, product)])}"

        return " ".join(term(*each) for each in self.terms).removeprefix("+ ")

    def __add__(self, other: Any) -> Any:
        if not _is_whole(other):
            return NotImplemented
        total = defaultdict(int, self.terms)
        for product, coefficient in _terms(other).items():
            total[product] += coefficient
        return _sum(total, self, other)

    def __mul__(self, other: Any) -> Any:
        if not _is_whole(other):
            return NotImplemented
        total: dict[Product, int] = defaultdict(int)
        for left, a in self.terms:
            for right, b in _terms(other).items():
                total[tuple(sorted(left + right, key=str))] += a * b
        return _sum(total, self, other)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Any:
        return self * -1

    def __abs__(self) -> Any:
        return -self if self < 0 else self

    def __sub__(self, other: Any) -> Any:
        return self + other * -1

    def __rsub__(self, other: Any) -> Any:
        return -self + other

    def __floordiv__(self, other: Any) -> Any:
        return _like(_floor_divide(self, other), self, other) if _is_whole(other) else NotImplemented

    def __rfloordiv__(self, other: Any) -> Any:
        return _like(_floor_divide(other, self), self) if _is_whole(other) else NotImplemented

    def __mod__(self, other: Any) -> Any:
        return self - self // other * other

    def __rmod__(self, other: Any) -> Any:
        return other - other // self * self

    def __divmod__(self, other: Any) -> Any:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> Any:
        return other // self, other % self

    def _compared(self, compare: Callable[[Any, Any], bool], other: Any) -> Any:
        if isinstance(other, Size):
            return compare(self._when_large, other._when_large)
        return compare(self._when_large, other) if isinstance(other, numbers.Real) else NotImplemented

    def __lt__(self, other: Any) -> bool:
        return self._compared(operator.lt, other)

    def __le__(self, other: Any) -> bool:
        return self._compared(operator.le, other)

    def __gt__(self, other: Any) -> bool:
        return self._compared(operator.gt, other)

    def __ge__(self, other: Any) -> bool:
        return self._compared(operator.ge, other)


def _is_whole(value: object) -> bool:
    return isinstance(value, Size | numbers.Integral)


def _grouped(size: int) -> str:
    return f"({size})" if " " in str(size) and not atom_of(size) else str(size)


def _terms(size: int) -> Terms:
    return dict(size.terms) if isinstance(size, Size) else {(): int(size)} if size else {}


def _order(product: Product) -> tuple[int, list[str]]:
    """Higher degrees first."""
    return -len(product), list(map(str, product))


def _sum(terms: Terms, *operands: int) -> int:
    kept = sorted(((x, n) for x, n in terms.items() if n), key=lambda term: _order(term[0]))
    if not any(product for product, _ in kept):
        return kept[0][1] if kept else 0
    return _like(Size(tuple(kept)), *operands)


def _like(size: int, *operands: int) -> int:
    """A result is of its operands' subclass, if they have one."""
    kind = next((type(x) for x in operands if isinstance(x, Size) and type(x) is not Size), Size)
    return kind(size.terms) if isinstance(size, Size) and type(size) is not kind else size


def of_atom(atom: Atom) -> int:
    return Size((((atom,), 1),))


def atom_of(size: int) -> Atom | None:
    """The atom that a size is, if it is just one."""
    is_one_term = isinstance(size, Size) and len(size.terms) == 1 and size.terms[0][1] == 1
    return (
        size.terms[0][0][0] if isinstance(size, Size) and is_one_term and len(size.terms[0][0]) == 1 else None
    )


def exact_quotient(dividend: int, divisor: int) -> int | None:
    """None unless it leaves no remainder for any input. This is long division of polynomials."""
    (leading, factor), quotient = next(iter(_terms(divisor).items())), 0
    while dividend:
        product, coefficient = next(iter(_terms(dividend).items()))
        rest = list(product)
        for atom in leading:
            if atom not in rest:
                return None
            rest.remove(atom)
        if coefficient % factor:
            return None
        term = _sum({tuple(rest): coefficient // factor})
        quotient, dividend = quotient + term, dividend - term * divisor
    return quotient


def _floor_divide(dividend: int, divisor: int) -> int:
    if (exact := exact_quotient(dividend, divisor)) is not None:
        return exact
    if isinstance(divisor, Size):
        is_fraction = bounds(divisor - dividend)[0] > 0 and bounds(dividend)[0] >= 0
        return 0 if is_fraction else of_atom(Quotient(dividend, divisor))
    terms, divisor = _terms(dividend), int(divisor)
    if divisor < 0:
        return -dividend // -divisor
    if next(iter(terms.values())) < 0:
        return -((divisor - 1 - dividend) // divisor)
    whole, rest = (
        _sum({x: part(n, divisor) for x, n in terms.items()}) for part in (int.__floordiv__, int.__mod__)
    )
    if not isinstance(rest, Size):
        return whole
    for (*atoms,), coefficient in rest.terms:  # `(x // a + y) // b` is `(x + a y) // (a b)`.
        inner = atoms[0] if len(atoms) == 1 and coefficient == 1 else None
        if isinstance(inner, Quotient) and not is_open(inner.divisor):
            others = rest - of_atom(inner)
            return whole + (inner.dividend + others * inner.divisor) // (inner.divisor * divisor)
    common = math.gcd(divisor, *(n for product, n in rest.terms if product))
    reduced = _sum({x: n // common for x, n in rest.terms})
    low, high = (n // (divisor // common) for n in bounds(reduced))
    return whole + (low if low == high else of_atom(Quotient(reduced, divisor // common)))


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def least(first: int, second: int) -> int:
    low, high = bounds(first - second)
    if high <= 0 or low >= 0:
        return first if high <= 0 else second
    if corners := _corners((first, second), (Least(first, second),)):
        return _like(_through(*corners, lambda n: min(_value(x, n) for x in (first, second))), first, second)
    return _like(of_atom(Least(*sorted((first, second), key=str))), first, second)


def _value(size: int, n: int) -> int:
    """Where its only symbol is `n`."""
    return evaluate(size, lambda _: n, min)


def _corners(parts: Sequence[int], others: Sequence[Least] = ()) -> tuple[Symbol, list[int]] | None:
    """For sizes that are made of straight pieces in one symbol: it, and where pieces may end."""
    products = {product for size in parts for product in _terms(size) if product}
    if any(len(product) > 1 or isinstance(product[0], Quotient) for product in products):
        return None
    symbols = symbols_of(parts)
    if len(symbols) != 1:
        return None
    (symbol,) = symbols
    found = {symbol.low, symbol.high}
    for atom in (*others, *(x for (x,) in products if isinstance(x, Least))):
        if not (inner := _corners((atom.first, atom.second))):
            return None
        gaps = {n: _value(atom.first, n) - _value(atom.second, n) for n in inner[1]}
        found.update(gaps)
        for start, end in itertools.pairwise(gaps):
            if gaps[start] * gaps[end] < 0:
                crossing = start + Fraction(gaps[start] * (end - start), gaps[start] - gaps[end])
                found.update((math.floor(crossing), math.ceil(crossing)))
    return symbol, sorted(found)


def _through(symbol: Symbol, corners: Sequence[int], value_at: Callable[[int], int]) -> int:
    """The one form of such a size: a line, and a multiple of `min(symbol, corner)` for each bend."""
    slopes = [
        (value_at(end) - value_at(start)) // (end - start) for start, end in itertools.pairwise(corners)
    ]
    size = slopes[-1] * of_atom(symbol)
    for corner, (before, after) in zip(corners[1:], itertools.pairwise(slopes), strict=False):
        size += (before - after) * of_atom(Least(corner, of_atom(symbol)))
    return size + value_at(corners[0]) - _value(size, corners[0])


def most(first: int, second: int) -> int:
    return first + second - least(first, second)


def always_at_most(size: int, limit: int) -> bool:
    return bounds(limit - size)[0] >= 0


def common_factor(*values: int) -> int:
    """The greatest number that divides them all, whatever the input."""
    return math.gcd(*(coefficient for size in values for coefficient in _terms(size).values()))


def coordinates(flat: int, shape: Sequence[int]) -> list[int]:
    """The row-major place of an element."""
    found = []
    for axis in range(len(shape)):
        coordinate, flat = divmod(flat, math.prod(shape[axis + 1 :]))
        found.append(coordinate)
    return found


def bounds(size: int) -> tuple[int, int]:
    """No input takes it below the first, or above the second."""
    if not isinstance(size, Size):
        return size, size
    if any(isinstance(atom, Least) for product, _ in size.terms for atom in product) and (
        corners := _corners([size])
    ):
        values = [_value(size, n) for n in corners[1]]
        return min(values), max(values)
    low = high = 0
    for product, coefficient in size.terms:
        ends = [coefficient]
        for atom in product:
            ends = [end * limit for end in (min(ends), max(ends)) for limit in _atom_bounds(atom)]
        low, high = low + min(ends), high + max(ends)
    return max(low, _linear_floor(size)), min(high, -_linear_floor(-size))


def _atom_bounds(atom: Atom) -> tuple[int, int]:
    if isinstance(atom, Symbol):
        return atom.low, atom.high
    if isinstance(atom, Least):
        (a, b), (c, d) = bounds(atom.first), bounds(atom.second)
        return min(a, c), min(b, d)
    ends = [n // max(d, 1) for n in bounds(atom.dividend) for d in bounds(atom.divisor)]
    return min(ends), max(ends)


def _linear_floor(size: int) -> Any:
    """A lower bound that sees what cancels, as in `n - n // 2`.

    It is -inf unless the size is nearly linear.
    """
    slopes: dict[Any, Fraction] = defaultdict(Fraction)
    pending = [(product, Fraction(n)) for product, n in _terms(size).items()]
    while pending:
        product, factor = pending.pop()
        atom = product[0] if len(product) == 1 else None
        if isinstance(atom, Quotient) and not is_open(atom.divisor):
            dividend = atom.dividend - (atom.divisor - 1) * (factor > 0)
            pending += [(x, factor * n / atom.divisor) for x, n in _terms(dividend).items()]
        elif product and not isinstance(atom, Symbol):
            return -math.inf
        else:
            slopes[atom] += factor
    constant = slopes.pop(None, 0)
    return math.ceil(constant + sum(n * (x.low if n > 0 else x.high) for x, n in slopes.items()))


def evaluate(
    size: int, value_of: Callable[[Symbol], Any], smaller: Callable = least, known: Mapping[Any, Any] = {}
) -> Any:
    """With a value for each symbol, which may be an int, another size, or an expression of a compiler.

    The values of some atoms may be `known` already.
    """

    def of(atom: Atom) -> Any:
        if atom in known:
            return known[atom]
        if isinstance(atom, Symbol):
            return value_of(atom)
        a, b = (evaluate(x, value_of, smaller, known) for x in _operands(atom))
        if isinstance(atom, Least):
            return smaller(a, b)
        return a // (-smaller(-b, -1) if is_open(atom.divisor) else b)  # Never by zero.

    if not isinstance(size, Size):
        return size
    return sum(math.prod(map(of, product), start=coefficient) for product, coefficient in size.terms)


def _operands(atom: Quotient | Least) -> tuple[int, int]:
    return (atom.first, atom.second) if isinstance(atom, Least) else (atom.dividend, atom.divisor)


def is_open(value: Any) -> bool:
    """Whether it is a `Size`, or a shape with one."""
    return (
        any(isinstance(n, Size) for n in value)
        if isinstance(value, tuple | list)
        else isinstance(value, Size)
    )


def whole(extent: Any) -> int:
    """As a plain int, if it is not open."""
    return extent if isinstance(extent, Size) else int(extent)


def symbols_of(values: Iterable[int]) -> set[Symbol]:
    atoms = {atom for size in values for product in _terms(size) for atom in product}
    return set().union(*({x} if isinstance(x, Symbol) else symbols_of(_operands(x)) for x in atoms))
