"""What a program checks of its inputs' sizes before any kernel runs."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from functools import reduce

from relayq.graph import sizes
from relayq.graph.build import INT8_TYPES
from relayq.graph.conditions import Condition
from relayq.graph.node import Shape, TensorType
from relayq.kernels import tir
from relayq.kernels.builder import Builder, convert
from relayq.kernels.kernel import Kernel
from relayq.kernels.size_values import Values, in_int64
from relayq.kernels.tir import Expr, T
from relayq.passes.annotate import MAX_DEPTH
from relayq.runtime.inputs import BAD_SIZE


def symbol_values(declared: Sequence[TensorType], shapes: Sequence[Sequence[Expr]]) -> Values:
    return {
        symbol: convert(n, "int64") for symbol, n in sizes.bind((x.shape for x in declared), shapes).items()
    }


def _is_addressable(shape: Shape, values: Values) -> Expr:
    """The product saturates, so that it cannot overflow."""
    extents, too_many = [in_int64(n, values) for n in shape], T.const(sizes.LARGEST + 1, "int64")
    elements = reduce(
        lambda total, n: T.min(total * T.min(n, too_many), too_many), extents, T.const(1, "int64")
    )
    return T.all(elements < too_many, *(n >= 0 for n in extents))


def kernel_conditions(kernels: Iterable[Kernel]) -> Iterator[Condition]:
    for layer in (kernel.layer for kernel in kernels):
        if layer.core and layer.core.op == "conv" and layer.dtype(layer.arguments[0]) in INT8_TYPES:
            depth = layer.core.window.taps * layer.arguments[0].view.shape[-1]
            if sizes.is_open(depth) and not sizes.always_at_most(depth, MAX_DEPTH):
                yield Condition(MAX_DEPTH, depth, False, "an 8-bit matmul")


def check_sizes(
    k: Builder,
    values: Values,
    inputs: Iterable[tuple[Shape, Sequence[Expr]]],
    conditions: Iterable[Condition],
    shapes: Iterable[Shape],
) -> None:
    """`inputs` has the declared and the given shape of each, and `shapes` are those that kernels go over."""

    def require(holds: Expr, reason: str) -> None:
        with k.when(T.EQ(tir.hidden(convert(holds, "int32")), 0)):
            k.emit(tir.raised(f"{BAD_SIZE}: {reason}"))

    for declared, given in inputs:
        for size, extent in zip(declared, given, strict=True):
            if sizes.is_open(size):
                require(
                    T.EQ(convert(extent, "int64"), in_int64(size, values)), f"the inputs disagree on {size}"
                )
    for symbol, value in ((x, value) for x, value in values.items() if isinstance(x, sizes.Symbol)):
        highest = "2^30" if symbol.high == sizes.LARGEST else symbol.high
        require(
            T.all(value >= symbol.low, value <= symbol.high),
            f"{symbol} must be from {symbol.low} to {highest}",
        )
    for condition in conditions:
        left, right = (in_int64(side, values) for side in (condition.left, condition.right))
        require(T.EQ(left, right) if condition.equal else left >= right, str(condition))
    for shape in dict.fromkeys(filter(sizes.is_open, shapes)):
        require(
            _is_addressable(shape, values), f"a tensor of shape {list(shape)} would have over 2^30 elements"
        )
