"""Relax's symbolic sizes as the graph's, and back."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from tvm import relax

from relayq.graph import TensorType, sizes
from relayq.graph.conditions import open_size
from relayq.graph.node import is_plain
from relayq.graph.sizes import LARGEST, Symbol
from relayq.graph.usual_sizes import LENGTH, new_symbol
from relayq.hosts.lifting import Type
from relayq.kernels.size_values import in_int64
from relayq.kernels.tir import T

_OPERATIONS: dict[str, Callable[[int, int], int]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "FloorDiv": operator.floordiv,
    "FloorMod": operator.mod,
    "Min": sizes.least,
    "Max": sizes.most,
}


class SizeReader:
    """It knows the variables that it has been told to `define`.

    `variables` has them by their symbols' names.
    """

    def __init__(self, stored: Iterable[Symbol] = (), attributes: Mapping[str, Any] = {}) -> None:
        """`attributes` are a function's, which may bound its variables."""
        self._stored = {symbol.name: symbol for symbol in stored}
        self._lows, self._highs = (attributes.get(f"tir_var_{end}_bound", {}) for end in ("lower", "upper"))
        self._sizes: dict[Any, int] = {}
        self.variables: dict[str, Any] = {}

    def define(self, declared: Any, is_input: bool) -> None:
        """Give a symbol to each new variable that is a whole extent of a tensor of this type."""
        extents = _extents(declared) or []
        for axis, variable in enumerate(extents):
            if isinstance(variable, T.Var) and variable not in self._sizes:
                given = name = str(variable.name)
                while name in self.variables:
                    name += "_"
                low, high = int(self._lows.get(given, 1)), min(int(self._highs.get(given, LARGEST)), LARGEST)
                new = new_symbol(name, axis, len(extents), str(declared.dtype), low, high)
                symbol = self._stored.get(name, new if is_input else Symbol(name, LENGTH, low=0))
                self._sizes[variable], self.variables[name] = open_size(symbol), variable

    def identify(self, declared: Any, shape: Sequence[int]) -> None:
        """The variables among the extents of this type are the symbols that `shape` has there."""
        for variable, size in zip(_extents(declared) or [], shape, strict=False):
            if isinstance(variable, T.Var):
                self._sizes[variable], self.variables[str(size)] = size, variable

    def size(self, expression: Any) -> int | None:
        """None if it is not arithmetic on known variables."""
        if isinstance(expression, T.IntImm):
            return expression.value
        if (operation := _OPERATIONS.get(type(expression).__name__)) is None:
            return self._sizes.get(expression)
        first, second = self.size(expression.a), self.size(expression.b)
        return None if first is None or second is None else operation(first, second)

    def type(self, declared: Any) -> Type:
        if isinstance(declared, relax.TupleType):
            return tuple(map(self.type, declared.fields))
        extents = _extents(declared)
        if extents is None or not is_plain(str(declared.dtype)) or declared.vdevice is not None:
            return None
        shape = tuple(filter(None, map(self.size, extents)))
        return TensorType(shape, str(declared.dtype)) if len(shape) == len(extents) else None


def _extents(declared: Any) -> list[Any] | None:
    has_shape = isinstance(declared, relax.TensorType) and isinstance(declared.shape, relax.ShapeExpr)
    return list(declared.shape.values) if has_shape else None


class SizeWriter:
    """Makes a variable for each symbol that is not among the `variables` that it is given by name."""

    def __init__(self, variables: Mapping[str, Any] = {}) -> None:
        self._variables = dict(variables)

    def extent(self, size: int) -> Any:
        for symbol in sizes.symbols_in(size):
            self._variables.setdefault(symbol.name, T.Var(symbol.name, "int64"))
        values = {symbol: self._variables[symbol.name] for symbol in sizes.symbols_in(size)}
        return in_int64(size, values) if values else size

    def type(self, tensor: TensorType) -> Any:
        return relax.TensorType(list(map(self.extent, tensor.shape)), tensor.dtype)
