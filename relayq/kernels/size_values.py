"""Open sizes in TIR.

A generator works with them as with ints, and each that reaches TIR becomes a variable.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextvars import ContextVar
from typing import Any

from relayq.graph import sizes
from relayq.graph.sizes import Size
from relayq.kernels import tir
from relayq.kernels.tir import Expr, Stmt, T

Values = Mapping[Any, Expr]
"""An int64 for each symbol, and perhaps for some other atoms."""

_variables: ContextVar[dict[int, Expr]] = ContextVar("relayq_size_variables")


def _also_with_tir(method: str) -> Callable[[Size, Any], Any]:
    def operate(size: Size, other: Any) -> Any:
        result = getattr(Size, method)(size, other)
        return getattr(variable_for(size), method)(other) if result is NotImplemented else result

    return operate


class _SizeInTir(Size, tir.Convertible):
    __add__ = __radd__ = _also_with_tir("__add__")
    __mul__ = __rmul__ = _also_with_tir("__mul__")
    __floordiv__, __rfloordiv__ = map(_also_with_tir, ("__floordiv__", "__rfloordiv__"))

    def asobject(self) -> Expr:
        return variable_for(self)


def variable_for(size: Size) -> Expr:
    """An int32. Sizes that differ by a constant share a variable, so that addresses share a register."""
    variables, constant = _variables.get(), dict(size.terms).get((), 0)
    sign = 1 if size > 0 else -1
    varying = (size - constant) * sign
    if varying not in variables:
        is_counted = sizes.always_at_most(0, varying)
        variables[varying] = tir.counter("size") if is_counted else T.Var("size", "int32")
    return variables[varying] * sign + constant


def in_int64(size: int, values: Values) -> Expr:
    def smaller(a: Any, b: Any) -> Expr:
        return T.min(_wide(a), _wide(b))

    return _wide(sizes.evaluate(size, values.__getitem__, smaller, values))


def _wide(value: Any) -> Expr:
    return T.const(value, "int64") if isinstance(value, int) else value


def with_size_values[Holder](holder: Holder, values: Values, write: Callable[[Holder], Stmt]) -> Stmt:
    """The code that `write` gives for `holder`, after code that works out the sizes that it uses."""
    variables: dict[int, Expr] = {}
    token = _variables.set(variables)
    try:
        body = write(sizes.changed(holder, lambda size: _SizeInTir(size.terms)) if values else holder)
    finally:
        _variables.reset(token)
    for size, variable in variables.items():
        body = tir.bound(variable, tir.hidden(T.Cast("int32", in_int64(size, values))), body)
    return body
