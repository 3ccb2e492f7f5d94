"""Interval arithmetic on a layer's program: what each of its values can be, whatever the model is given."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from relayq.graph.layer import Layer, Operand, Step

_LARGEST = float(np.finfo("float32").max)
# A float16 scale times an 8-bit code.
_LARGEST_PACKED_WEIGHT = 65504.0 * 255


@dataclass(frozen=True)
class Interval:
    """Every value lies from `low` to `high`, or, if `nan` is set, may be NaN."""

    low: float = -math.inf
    high: float = math.inf
    nan: bool = False

    @staticmethod
    def of_type(dtype: str) -> Interval:
        if not dtype.startswith(("int", "uint")):
            return Interval(nan=True)
        return Interval(float(np.iinfo(dtype).min), float(np.iinfo(dtype).max))

    @staticmethod
    def of_values(values: np.ndarray) -> Interval:
        low, high = float(values.min()), float(values.max())
        return Interval(nan=True) if math.isnan(low) else Interval(low, high)

    @property
    def size(self) -> float:
        return max(-self.low, self.high)

    def holds(self, value: float) -> bool:
        return self.low <= value <= self.high

    def within(self, low: float, high: float) -> bool:
        return low <= self.low and self.high <= high


def union(intervals: Iterable[Interval]) -> Interval:
    lows, highs, nans = zip(*((each.low, each.high, each.nan) for each in intervals), strict=True)
    return Interval(min(lows), max(highs), any(nans))


def _around(candidates: Sequence[float], *operands: Interval) -> Interval:
    """The span of the results at the corners. One that is NaN, as `inf - inf` is, proves nothing."""
    if any(map(math.isnan, candidates)):
        return Interval(nan=True)
    low, high = min(candidates), max(candidates)
    nan = any(operand.nan for operand in operands)
    return Interval(low if low >= -_LARGEST else -math.inf, high if high <= _LARGEST else math.inf, nan)


def _add(x: Interval, y: Interval) -> Interval:
    return _around([a + b for a in (x.low, x.high) for b in (y.low, y.high)], x, y)


def _mul(x: Interval, y: Interval) -> Interval:
    if (x.holds(0) and y.size == math.inf) or (y.holds(0) and x.size == math.inf):
        return Interval(nan=True)
    return _around([a * b for a in (x.low, x.high) for b in (y.low, y.high)], x, y)


def _div(x: Interval, y: Interval) -> Interval:
    if y.holds(0):
        return Interval(nan=True)
    return _around([a / b for a in (x.low, x.high) for b in (y.low, y.high)], x, y)


def _exp(x: Interval) -> Interval:
    return Interval(0, 2 * math.exp(x.high) if x.high < 87 else math.inf, x.nan)


def _gate(x: Interval) -> Interval:
    """`x` times something from 0 to 1."""
    return _mul(x, Interval(0, 1))


_RULES: dict[str, Callable[..., Interval]] = {
    "add": _add,
    "sub": lambda x, y: _add(x, Interval(-y.high, -y.low, y.nan)),
    "mul": _mul,
    "div": _div,
    "fma": lambda x, y, z: _add(_mul(x, y), z),
    "max": lambda x, y: Interval(max(x.low, y.low), max(x.high, y.high), x.nan or y.nan),
    "min": lambda x, y: Interval(min(x.low, y.low), min(x.high, y.high), x.nan or y.nan),
    "abs": lambda x: Interval(0, x.size, x.nan),
    "sqrt": lambda x: Interval(math.sqrt(max(x.low, 0)), math.sqrt(max(x.high, 0)), x.nan or x.low < 0),
    "exp": _exp,
    "sigmoid": lambda x: Interval(0, 1, x.nan),
    "tanh": lambda x: Interval(-1, 1, x.nan),
    "erf": lambda x: Interval(-1, 1, x.nan),
    "exp2_gate": _gate,
    "erf_gate": _gate,
    "round": lambda x: replace(x, low=float(np.rint(x.low)), high=float(np.rint(x.high))),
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
        return _around([0, args[0].size * args[0].size], args[0])
    return _RULES[step.op](*args) if step.op in _RULES else whole


def _sum_of(count: int, term: Interval) -> Interval:
    total = _around([0, count * term.low, count * term.high], term)
    return Interval(nan=True) if total.holds(-math.inf) and total.holds(math.inf) else total


def _of_core(layer: Layer, dtype: str, read: Callable[[Operand], Interval]) -> Interval:
    core = layer.core
    assert core
    if core.op == "packed_gather":
        return Interval(-_LARGEST_PACKED_WEIGHT, _LARGEST_PACKED_WEIGHT)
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
