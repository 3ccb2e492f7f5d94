"""Follow a model's arithmetic on its own shapes, so that a Reshape or a Slice knows its open sizes.

Values are NumPy arrays of objects: ints, open sizes, and the ratios that come of a detour through floats.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np

from relayq.graph import Node
from relayq.graph import build as b
from relayq.graph.conditions import require_at_least
from relayq.graph.rules import Declined
from relayq.graph.sizes import bounds, ceil_div, exact_quotient, is_open, least, most

# For each op that only moves values, which of its inputs hold them.
MOVED_INPUTS = {
    **dict.fromkeys(("Gather", "Slice", "Squeeze", "Unsqueeze", "Reshape", "Transpose"), slice(1)),
    **dict.fromkeys(("Identity", "Expand", "Tile", "Split", "Flatten"), slice(1)),
    "Concat": slice(None),
    "Where": slice(1, None),
}
# float32 multiplies any size of an image or a text by such a fraction exactly.
_SIMPLEST = 256


@dataclass(frozen=True)
class Ratio:
    """The denominator is fixed, and positive."""

    numerator: int
    denominator: int = 1

    @staticmethod
    def of(value: Any) -> Ratio:
        if isinstance(value, Ratio):
            return value
        if not isinstance(value, float):
            return Ratio(value)
        if not math.isfinite(value) or Fraction(value).denominator > _SIMPLEST:
            raise Declined
        return Ratio(*value.as_integer_ratio())

    @property
    def simplest(self) -> Ratio | int:
        whole = exact_quotient(self.numerator, self.denominator)
        return self if whole is None else whole


def _sum(x: Ratio, y: Ratio, sign: int) -> Ratio:
    return Ratio(
        x.numerator * y.denominator + sign * y.numerator * x.denominator, x.denominator * y.denominator
    )


def _quotient(x: Ratio, y: Ratio) -> Ratio:
    if is_open(y.numerator) or y.numerator <= 0:
        raise Declined
    return Ratio(x.numerator * y.denominator, x.denominator * y.numerator)


def _truncated(dividend: int, divisor: int) -> int:
    """The signs are taken to be those that large sizes give, and that is checked at each call."""
    sign = -1 if (dividend < 0) != (divisor < 0) else 1
    require_at_least(abs(divisor), 1)
    require_at_least(abs(dividend), 0)
    return sign * (abs(dividend) // abs(divisor))


def _decided(compare: Callable[[int, int], bool], x: int, y: int) -> bool:
    low, high = bounds(x - y)
    answers = {compare(gap, 0) for gap in (low, min(max(0, low), high), high)}
    if len(answers) > 1:
        raise Declined
    return answers.pop()


_ON_RATIOS: dict[str, Callable[..., Ratio]] = {
    "Add": functools.partial(_sum, sign=1),
    "Sub": functools.partial(_sum, sign=-1),
    "Mul": lambda x, y: Ratio(x.numerator * y.numerator, x.denominator * y.denominator),
    "Neg": lambda x: Ratio(-x.numerator, x.denominator),
    "Div": _quotient,
    "Floor": lambda x: Ratio(x.numerator // x.denominator),
    "Ceil": lambda x: Ratio(ceil_div(x.numerator, x.denominator)),
}
_COMPARISONS = {
    "Equal": operator.eq,
    "Less": operator.lt,
    "Greater": operator.gt,
    "LessOrEqual": operator.le,
    "GreaterOrEqual": operator.ge,
}
_ON_INTEGERS: dict[str, Callable[..., Any]] = {
    "Div": _truncated,
    "Mod": lambda x, y: x % y,
    "Abs": lambda x: most(x, -x),
    "Min": lambda *values: functools.reduce(least, values),
    "Max": lambda *values: functools.reduce(most, values),
    **{op: functools.partial(_decided, compare) for op, compare in _COMPARISONS.items()},
}


def computed(
    op: str, operands: Sequence[np.ndarray], dtype: str, attrs: Mapping[str, Any]
) -> tuple[np.ndarray, str]:
    """An op's result and its type, for operands of `dtype`. Raises Declined if it cannot be known now."""
    is_integer = "int" in dtype
    if op == "Cast" and attrs["to"] in ("int32", "int64"):
        return _each(
            lambda x: _truncated(x.numerator, x.denominator) if isinstance(x, Ratio) else x, operands
        ), attrs["to"]
    if op == "Cast" and attrs["to"] in ("float32", "float64"):
        return operands[0], attrs["to"]
    if op == "ReduceProd" and is_integer and operands[0].ndim == 1 and not attrs.get("noop_with_empty_axes"):
        return as_objects([math.prod(operands[0].tolist())]).reshape([1] * attrs["keepdims"]), dtype
    if op in _ON_INTEGERS and is_integer and not attrs.get("fmod"):
        return _each(_ON_INTEGERS[op], operands), "bool" if op in _COMPARISONS else dtype
    if op in _ON_RATIOS:
        return _each(lambda *values: _ON_RATIOS[op](*map(Ratio.of, values)).simplest, operands), dtype
    raise Declined


def _each(function: Callable[..., Any], operands: Sequence[np.ndarray]) -> np.ndarray:
    arrays = np.broadcast_arrays(*operands)
    results = [function(*values) for values in zip(*(x.ravel().tolist() for x in arrays), strict=True)]
    return as_objects(results).reshape(arrays[0].shape)


def as_objects(values: Sequence[Any]) -> np.ndarray:
    return np.fromiter(values, object, len(values))


def as_tensor(values: np.ndarray, dtype: str) -> Node:
    """What gives these values at run time. It goes away if only rules read it."""

    def element(value: Any) -> Node:
        if isinstance(value, Ratio):
            return b.cast(b.div(value.numerator, value.denominator), dtype)
        return b.as_node(value, dtype)

    elements = values.ravel().tolist()
    if not any(is_open(x) or isinstance(x, Ratio) for x in elements):
        return b.const(values, dtype)
    return b.reshape(b.concat([b.reshape(element(x), (1,)) for x in elements], 0), values.shape)


def moved(
    operands: Sequence[np.ndarray], move: Callable[[list[np.ndarray]], list[np.ndarray]]
) -> list[np.ndarray]:
    """`move` is given a number for each element of the operands, and says where those end up."""
    pool = as_objects([value for operand in operands for value in operand.ravel().tolist()])
    starts = np.cumsum([0, *(operand.size for operand in operands)])
    numbers = [start + np.arange(x.size).reshape(x.shape) for start, x in zip(starts, operands, strict=False)]
    return [pool[places.ravel()].reshape(places.shape) for places in move(numbers)]
