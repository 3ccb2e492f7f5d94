"""Where a concat or a gather finds each element, for any target."""

from collections.abc import Sequence
from dataclasses import replace

from relayq.graph.layer import Layer, Operand, Step
from relayq.graph.sizes import is_open
from relayq.kernels.builder import Builder, Memory, constant, convert, index
from relayq.kernels.tir import Expr, T


def concat_pieces(layer: Layer) -> list[Layer]:
    """A concat as one layer without a core for each piece. Its views must not be blocked."""
    assert layer.core
    load = len(layer.operands)
    program = tuple(
        Step("load", (load,), step.dtype) if step.op == "core" else step for step in layer.program
    )
    pieces, starts = [], [0] * len(layer.shape)
    for piece in layer.arguments:
        shape = piece.view.shape
        operands = [Operand(operand.source, operand.view.slice(starts, shape)) for operand in layer.operands]
        output = layer.output.slice(starts, shape)
        pieces.append(
            replace(
                layer, core=None, shape=shape, program=program, operands=(*operands, piece), output=output
            )
        )
        starts[layer.core.axis] += shape[layer.core.axis]
    return pieces


def gathered(k: Builder, layer: Layer, inputs: Sequence[Memory], at: Sequence[Expr]) -> list[Expr]:
    """The index into a gather's table for an index into its result."""
    assert layer.core
    (table, indices), axis = layer.arguments, layer.core.axis
    stop, extent = axis + len(indices.view.shape), table.view.shape[axis]
    row = table_row(k, inputs[indices.source].load(indices.view.at(at[axis:stop])), extent)
    return [*at[:axis], row, *at[stop:]][: len(table.view.shape)]


def table_row(k: Builder, given: Expr, extent: int) -> Expr:
    """A negative index counts from the end. Any other out of range is refused, and clamped meanwhile."""
    row, zero = k.let(convert(given, "int64"), "row"), constant(0, "int64")
    count = convert(index(extent), "int64") if is_open(extent) else constant(extent, "int64")
    row = k.let(T.Select(row < zero, row + count, row), "row")
    if k.care.refuses:
        k.refuse(T.Or(row < zero, row >= count))
    return k.let(convert(T.min(T.max(row, zero), count - 1), "int32"), "row")
