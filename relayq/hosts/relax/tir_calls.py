"""Recognizes the stock ops that Relax's ONNX frontend emits already lowered: those for Clip and Pad."""

from collections.abc import Callable, Sequence
from typing import Any

import tvm
import tvm_ffi
from tvm import relax, te, topi

from relayq.hosts.relax import expressions

Guess = tuple[Any, Any]
"""A stock call, and the TE tensor that the frontend would have lowered it to."""


def as_stock_call(call: Any, mod: Any) -> Any:
    """The stock call that a `call_tir` is the lowering of, or else the call as it is.

    The function's one store suggests an op. Lowering that op to the very same function is the proof.
    """
    if expressions.op_name(call) != "relax.call_tir" or not isinstance(call.args[1], relax.Tuple):
        return call
    function, operands = mod[call.args[0]], list(call.args[1].fields)
    store = _only_store(function)
    guess = None if store is None else _GUESSES.get(str(store.buffer.name))
    if guess is None or not all(expressions.fixed_type(operand.ty) for operand in operands):
        return call
    tensors = [te.placeholder(operand.ty.shape.values, str(operand.ty.dtype)) for operand in operands]
    try:
        stock, result = guess(store, operands, tensors)
    except (AttributeError, ValueError, IndexError):  # The store has the name of the op and another form.
        return call
    again = te.create_prim_func([*tensors, result], index_dtype_override="int64")
    named = [each.with_attr("global_symbol", "compared") for each in (again, function)]
    return stock if tvm_ffi.structural_equal(*named) else call


def _only_store(function: Any) -> Any:
    statement = function.body
    while statement is not None and not isinstance(statement, tvm.tirx.BufferStore):
        statement = statement.block if hasattr(statement, "block") else getattr(statement, "body", None)
    return statement


def _bound(op: str) -> Callable[[Any, Sequence[Any], Sequence[Any]], Guess]:
    def guess(store: Any, operands: Sequence[Any], tensors: Sequence[Any]) -> Guess:
        if len(operands) == 1:
            limit = store.value.b
            operands, tensors = [*operands, relax.const(limit.value, str(limit.ty))], [*tensors, limit]
        (x, y), (left, right) = operands, tensors
        return getattr(relax.op, op)(x, y), getattr(topi, op)(left, right)

    return guess


def _padding(store: Any, operands: Sequence[Any], tensors: Sequence[Any]) -> Guess:
    """The store is `if_then_else(inside, data[index - before], fill)`."""
    (x,), (tensor,), (_, load, fill) = operands, tensors, store.value.args
    before = [index.b.value if hasattr(index, "b") else 0 for index in load.indices]
    after = [
        m.value - n.value - first
        for m, n, first in zip(store.buffer.shape, tensor.shape, before, strict=True)
    ]
    sides = [n for pair in zip(before, after, strict=True) for n in pair]
    return relax.op.nn.pad(x, sides, pad_value=float(fill.value)), topi.nn.pad(tensor, before, after, fill)


_GUESSES = {"T_maximum": _bound("maximum"), "T_minimum": _bound("minimum"), "PadInput": _padding}
