"""The elementwise ops in TIR, on scalars or vectors. One set of formulas serves every target."""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce

import numpy as np

from relayq.kernels.builder import (
    Builder,
    constant,
    convert,
    element_of,
    is_fixed,
    lanes_of,
    reinterpret,
    shuffle,
)
from relayq.kernels.tir import Expr, T

Combine = Callable[[Expr, Expr], Expr]
REDUCERS: dict[str, Combine] = {"sum": T.Add, "max": T.Max, "min": T.Min}

LOG2_E = 1 / math.log(2)
# Adding this to a float of magnitude below 2^22 leaves the nearest integer in the low bits of the sum.
ROUNDER = 1.5 * 2**23

# Polynomials, lowest degree first: for results that are stored as floats, and for those rounded to 8 bits.
# 2^f on [0, 1], to a relative error of 1e-7 and of 1e-4.
EXP2 = {
    False: (1.0, 0.693151312, 0.240164443, 0.0557999373, 0.00901699651, 0.00186714602),
    True: (1.0, 0.695117162, 0.227643329, 0.0770685685),
}
# p with erf(x) = 1 - 2^(x p(x)) for x >= 0, to an absolute error of 8e-8 and of 2e-4.
ERF = {
    False: (
        -1.62791373,
        -0.918328647,
        -0.148963661,
        0.0294525038,
        -0.0023022312,
        -0.000461574646,
        0.000100221152,
    ),
    True: (-1.62217858, -0.953715133, -0.0909777062),
}
# From here on, erf is 1 in float32.
ERF_LIMIT = 4.0
# Below this, tanh and erf are x times their Taylor series in x^2: the forms with exponentials would cancel.
SMALL = 0.3
SERIES = {
    "tanh": (1.0, -1 / 3, 2 / 15, -17 / 315, 62 / 2835),
    "erf": tuple(2 / math.sqrt(math.pi) * (-1) ** n / (math.factorial(n) * (2 * n + 1)) for n in range(5)),
}
# log(m) = 2 atanh(s) for s = (m - 1) / (m + 1), as s times a series in s^2.
LOG_SERIES = (2.0, 2 / 3, 2 / 5, 2 / 7, 2 / 9)
# sin(x) over x, as a series in x^2, and pi as the sum of three floats.
SINE_SERIES = tuple((-1) ** n / math.factorial(2 * n + 1) for n in range(7))
PI_PARTS = (3.1415927410125732, -8.742277657347586e-08, -3.4302490200117637e-15)
SQRT_HALF_BITS = int(np.float32(math.sqrt(0.5)).view("int32"))


class Arithmetic:
    """A target overrides `fma`, and whichever of `split`, `scale` and `narrow` it has instructions for."""

    def __init__(self, k: Builder) -> None:
        self.k = k

    def fma(self, a: Expr, b: Expr, c: Expr) -> Expr:
        """Through float64, which rounds as the instruction does."""
        return convert(convert(a, "float64") * convert(b, "float64") + convert(c, "float64"), "float32")

    def unfused(self, product: Expr) -> Expr:
        """The same product, which no compiler may contract with an add."""
        return product

    def at_most(self, x: Expr, limit: float) -> Expr:
        """A NaN stays, and on x86 this is still one instruction."""
        x = self.k.let(x)
        return self.k.let(T.Select(_like(limit, x) < x, _like(limit, x), x))

    def at_least(self, x: Expr, limit: float) -> Expr:
        x = self.k.let(x)
        return self.k.let(T.Select(_like(limit, x) > x, _like(limit, x), x))

    def combiner(self, kind: str) -> Combine:
        """The "sum", "max" or "min" of two values."""
        return (
            partial(self._keeping_nan, REDUCERS[kind])
            if kind != "sum" and self.k.care.keeps_nan
            else REDUCERS[kind]
        )

    def _keeping_nan(self, extreme: Combine, x: Expr, y: Expr) -> Expr:
        if "float" not in element_of(x):
            return extreme(x, y)
        x, y = self.k.let(x), self.k.let(y)
        return T.Select(T.Or(T.isnan(x), T.isnan(y)), x + y, extreme(x, y))

    def refuse_nan(self, values: Sequence[tuple[Expr, int]]) -> None:
        """Each value comes with the number of its lanes that are real."""
        if self.k.care.refuses:
            real = (
                shuffle([x], [min(lane, width - 1) for lane in range(lanes_of(x))]) if is_fixed(width) else x
                for x, width in values
            )
            self.k.refuse(reduce(T.Or, map(T.isnan, real)))

    def split(self, x: Expr) -> tuple[Expr, Expr]:
        """The fraction of x, and what `scale` needs to multiply by 2^floor(x)."""
        x = self.at_most(self.at_least(x, -127.0), 128.0)
        whole = self.k.let(T.floor(x))
        return x - whole, whole

    def scale(self, x: Expr, exponent: Expr) -> Expr:
        bits = (convert(exponent, "int32") + 127) << constant(23, "int32", lanes_of(x))
        return x * reinterpret(bits, "float32")

    def narrow(self, x: Expr, dtype: str) -> Expr:
        limits = np.iinfo(dtype)
        clipped = T.min(T.max(x, _like(limits.min, x)), _like(limits.max, x))
        return convert(reinterpret(clipped + _like(ROUNDER, x), "int32"), dtype)

    def polynomial(self, x: Expr, coefficients: Sequence[float]) -> Expr:
        x = self.k.let(x)
        total = _like(coefficients[-1], x)
        for coefficient in reversed(coefficients[:-1]):
            total = self.fma(total, x, _like(coefficient, x))
        return total

    def exp2(self, x: Expr, coarse: bool) -> Expr:
        fraction, exponent = self.split(self.k.let(x))
        return self.scale(self.polynomial(fraction, EXP2[coarse]), exponent)

    def or_series(self, op: str, x: Expr, elsewhere: Expr, coarse: bool) -> Expr:
        near_zero = x * self.polynomial(x * x, SERIES[op][: 3 if coarse else None])
        return T.Select(T.abs(x) < _like(SMALL, x), near_zero, elsewhere)

    def log(self, x: Expr) -> Expr:
        """x is m 2^n, with m from sqrt(1/2) to sqrt(2). A subnormal x is first made normal."""
        k, one, mantissa_bits = self.k, _like(1.0, x), constant(23, "int32", lanes_of(x))
        is_subnormal = x < _like(float(np.finfo("float32").tiny), x)
        bits = k.let(reinterpret(T.Select(is_subnormal, T.abs(x) * _like(2.0**24, x), x), "int32"))
        n = k.let((bits - SQRT_HALF_BITS) >> mantissa_bits)
        m = k.let(reinterpret(bits - (n << mantissa_bits), "float32"))
        s = k.let((m - one) / (m + one))
        exponent = convert(n, "float32") - T.Select(is_subnormal, _like(24.0, x), _like(0.0, x))
        result = self.fma(exponent, _like(math.log(2), x), s * self.polynomial(s * s, LOG_SERIES))
        root = k.let(T.sqrt(x))  # It is NaN, 0 or infinite just where the logarithm is not finite.
        is_finite = T.And(root > _like(0.0, x), root < _like(2.0**100, x))
        return T.Select(is_finite, result, root - one / T.abs(root))

    def sine(self, x: Expr, phase: float) -> Expr:
        """`sin(x + phase pi)`. Whole turns go first, so that the rest is exact enough for x up to 1e9."""

        def without(x: Expr, half_turns: Expr) -> Expr:
            for part in PI_PARTS:
                x = self.k.let(self.fma(half_turns, _like(-part, x), x))
            return x

        def nearest(value: Expr) -> Expr:
            return self.k.let(T.nearbyint(value))

        x, two = self.k.let(x), _like(2.0, x)
        x = without(x, self.k.let(nearest(x * _like(0.5 / math.pi, x)) * two))
        half_turns = nearest(self.fma(x, _like(1 / math.pi, x), _like(phase, x)))
        x = without(x, self.k.let(half_turns - _like(phase, x)))
        is_odd = T.abs(half_turns - nearest(half_turns * _like(0.5, x)) * two) > _like(0.5, x)
        x = self.at_most(self.at_least(T.Select(is_odd, x * _like(-1.0, x), x), -2.0), 2.0)
        return x * self.polynomial(x * x, SINE_SERIES)

    def quotient(self, x: Expr, y: Expr) -> Expr:
        """x86 traps on a divisor of 0, and on the least integer over -1."""
        zero, one = (constant(n, element_of(y), lanes_of(y)) for n in (0, 1))
        if self.k.care.refuses:
            self.k.refuse(T.EQ(y, zero))
        is_trivial = T.And(y <= one, y >= zero - one)
        return T.Select(is_trivial, x * y, T.Div(x, self.k.let(T.Select(is_trivial, one, y))))

    def apply(self, op: str, args: Sequence[Expr], dtype: str, coarse: bool) -> Expr:
        """One op of the table. `coarse` allows shorter polynomials, for a result rounded to 8 bits."""
        x, one = args[0], _like(1.0, args[0])
        match op:
            case "add" | "sub" | "mul" | "div":
                return getattr(T, op.capitalize())(*args)
            case "max" | "min":
                return self.combiner(op)(*args)
            case "iadd" | "isub" | "imul":
                return getattr(T, op[1:].capitalize())(*args)
            case "idiv":
                return self.quotient(*map(self.k.let, args))
            case "icompare":
                x, y = map(self.k.let, args)
                return T.Select(x > y, one, T.Select(x < y, _like(-1.0, x), _like(0.0, x)))
            case "log":
                return self.log(x)
            case "sin" | "cos":
                return self.sine(x, 0.5 * (op == "cos"))
            case "fma":
                return self.fma(*args)
            case "abs" | "sqrt":
                return getattr(T, op)(x)
            case "round":
                return T.nearbyint(x)
            case "select":
                return T.Select(x > _like(0.0, x), args[1], args[2])
            case "cast":
                return convert(convert(x, "int32") if element_of(x).endswith("int8") else x, dtype)
            case "narrow":
                return self.narrow(x, dtype)
            case "exp":
                return self.exp2(x * _like(LOG2_E, x), coarse)
            case "sigmoid":
                return one / (self.k.let(self.exp2(x * _like(-LOG2_E, x), coarse)) + one)
            case "tanh":
                half = self.apply("sigmoid", [x + x], dtype, coarse)
                return self.or_series(op, x, self.fma(half, _like(2.0, x), _like(-1.0, x)), coarse)
            case "exp2_gate":
                return x / (self.k.let(self.exp2(x, coarse)) + one)
            case "erf_gate":  # max(x, 0) - |x| (1 - erf |x|) / 2
                size = self.at_most(T.abs(x), ERF_LIMIT)
                tail = self.exp2(self.fma(size, self.polynomial(size, ERF[coarse]), _like(-1.0, x)), coarse)
                return self.fma(size * _like(-1.0, x), tail, T.max(_like(0.0, x), x))
            case "erf":
                size = self.at_most(T.abs(x), ERF_LIMIT)
                value = self.k.let(
                    one - self.k.let(self.exp2(size * self.polynomial(size, ERF[coarse]), coarse))
                )
                sign = reinterpret(x, "int32") & constant(-(2**31), "int32", lanes_of(x))
                return self.or_series(
                    op, x, reinterpret(reinterpret(value, "int32") ^ sign, "float32"), coarse
                )
        raise AssertionError(f"no TIR for {op}")


def _like(value: float, model: Expr) -> Expr:
    return constant(float(value), "float32", lanes_of(model))
