"""Interval arithmetic on a layer's program: what each of its values can be, whatever the model is given.

NaNs and infinities are traced from where they arise: inputs, constants, divisions, roots and exponentials.
Sums and products of finite floats are taken not to overflow.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from relayq.graph.layer import Layer, Operand, Step
from relayq.graph.sizes import bounds

# Models write such a constant for infinity, and two of them add up to it.
_STANDS_FOR_INFINITY = 1e30
# A float16 scale times an 8-bit code.
_LARGEST_PACKED_WEIGHT = 65504.0 * 255


@dataclass(frozen=True)
class Interval:
    """Every number lies from `low` to `high`. The flags say whether a value may be NaN, or infinite."""

    low: float = -math.inf
    high: float = math.inf
    nan: bool = False
    infinite: bool = False

    @staticmethod
    def of_type(dtype: str) -> Interval:
        if not dtype.startswith(("int", "uint")):
            return ANY
        return Interval(float(np.iinfo(dtype).min), float(np.iinfo(dtype).max))

    @staticmethod
    def of_values(values: np.ndarray) -> Interval:
        low, high = float(values.min()), float(values.max())
        if math.isnan(low):
            return ANY
        return Interval(low, high, infinite=max(-low, high) >= _STANDS_FOR_INFINITY)

    @property
    def size(self) -> float:
        return max(-self.low, self.high)

    def holds(self, value: float) -> bool:
        return self.low <= value <= self.high

    def within(self, low: float, high: float) -> bool:
        return low <= self.low and self.high <= high


ANY = Interval(nan=True, infinite=True)


def _spanning(values: Sequence[float], *operands: Interval, nan: bool = False) -> Interval:
    """From the least value to the greatest, with the flags of the operands.

    A NaN among them bounds nothing.
    """
    low, high = (-math.inf, math.inf) if any(map(math.isnan, values)) else (min(values), max(values))
    return Interval(low, high, nan or any(x.nan for x in operands), any(x.infinite for x in operands))


def union(intervals: Iterable[Interval]) -> Interval:
    intervals = list(intervals)
    return _spanning([end for each in intervals for end in (each.low, each.high)], *intervals)


def _corners(operation: Callable[[float, float], float], x: Interval, y: Interval) -> list[float]:
    return [operation(a, b) for a in (x.low, x.high) for b in (y.low, y.high)]


def _add(x: Interval, y: Interval) -> Interval:
    return _spanning([x.low + y.low, x.high + y.high], x, y, nan=x.infinite and y.infinite)


def _mul(x: Interval, y: Interval) -> Interval:
    zero_times_infinity = (x.holds(0) and y.infinite) or (y.holds(0) and x.infinite)
    return _spanning(_corners(lambda a, b: a * b if a and b else 0, x, y), x, y, nan=zero_times_infinity)


def _div(x: Interval, y: Interval) -> Interval:
    if y.holds(0):
        return ANY
    return _spanning(_corners(operator.truediv, x, y), x, nan=y.nan or (x.infinite and y.infinite))


def _exp(x: Interval) -> Interval:
    overflows = x.high > 87
    return Interval(0, math.inf if overflows else 2 * math.exp(x.high), x.nan, overflows)


def _gate(x: Interval) -> Interval:
    """`x` times something from 0 to 1."""
    return _mul(x, Interval(0, 1))


_RULES: dict[str, Callable[..., Interval]] = {
    "add": _add,
    "sub": lambda x, y: _add(x, replace(y, low=-y.high, high=-y.low)),
    "mul": _mul,
    "div": _div,
    "fma": lambda x, y, z: _add(_mul(x, y), z),
    "max": lambda x, y: _spanning([max(x.low, y.low), max(x.high, y.high)], x, y),
    "min": lambda x, y: _spanning([min(x.low, y.low), min(x.high, y.high)], x, y),
    "abs": lambda x: _spanning([0, x.size], x),
    "sqrt": lambda x: _spanning([math.sqrt(max(end, 0)) for end in (x.low, x.high)], x, nan=x.low < 0),
    "exp": _exp,
    "sigmoid": lambda x: Interval(0, 1, x.nan),
    "tanh": lambda x: Interval(-1, 1, x.nan),
    **dict.fromkeys(("sin", "cos"), lambda x: Interval(-1.001, 1.001, x.nan or x.infinite)),
    "erf": lambda x: Interval(-1, 1, x.nan),
    "exp2_gate": _gate,
    "erf_gate": _gate,
    "round": lambda x: _spanning([x.low - 0.5, x.high + 0.5], x),
    "select": lambda condition, x, y: union([x, y]),
    "icompare": lambda x, y: Interval(-1, 1),
    "row_max": lambda x: x,
    "row_min": lambda x: x,
}


def of_program(layer: Layer, read: Callable[[Operand], Interval]) -> list[Interval]:
    """An interval for each step. An op with no rule here may give anything that its type can hold."""
    found: list[Interval] = []
    for step in layer.program:
        if step.op == "load":
            found.append(read(layer.operands[step.args[0]]))
        elif step.op == "core":
            found.append(_of_core(layer, step.dtype, read))
        else:
            found.append(_of_step(layer, step, [found[i] for i in step.args]))
    return found


def _of_step(layer: Layer, step: Step, args: Sequence[Interval]) -> Interval:
    whole = Interval.of_type(step.dtype)
    if step.op == "cast":
        fits = step.dtype == "float32" or (not args[0].nan and args[0].within(whole.low, whole.high))
        return args[0] if fits and step.dtype != "float16" else whole
    if step.op == "row_sum":
        return _sum_of(layer.shape[-1], args[0])
    if step.op == "mul" and step.args[0] == step.args[1]:
        return _spanning([0, args[0].size * args[0].size], args[0])
    return _RULES[step.op](*args) if step.op in _RULES else whole


def _sum_of(count: int, term: Interval) -> Interval:
    count = bounds(count)[1]
    return _spanning([0, count * term.low, count * term.high], term, nan=term.infinite)


def _of_core(layer: Layer, dtype: str, read: Callable[[Operand], Interval]) -> Interval:
    core = layer.core
    assert core
    if core.op == "packed_gather":
        return Interval(-_LARGEST_PACKED_WEIGHT, _LARGEST_PACKED_WEIGHT)
    if core.op == "arange":
        return Interval(bounds(core.start)[0], bounds(core.start + layer.shape[0] - 1)[1])
    data = read(core.arguments[0])
    match core.op:
        case "conv":
            depth = core.window.taps * core.arguments[0].view.shape[-1] // core.groups
            weights = Interval(-128, 128) if dtype == "int32" else read(core.arguments[1])
            data = union([data, read(core.arguments[-1])]) if core.window.padded else data
            return _sum_of(depth, _mul(data, weights))
        case "packed_matmul":
            weights = Interval(-_LARGEST_PACKED_WEIGHT, _LARGEST_PACKED_WEIGHT)
            return _sum_of(core.arguments[0].view.shape[-1], _mul(data, weights))
        case "pool":
            data = union(map(read, core.arguments)) if core.window.padded else data
            return _sum_of(core.window.taps, data) if core.kind == "sum" else data
        case "concat":
            return union(map(read, core.arguments))
        case "gather":
            return data
    return Interval.of_type(dtype)
