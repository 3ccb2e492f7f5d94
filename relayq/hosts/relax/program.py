"""A region with open sizes as one call.

Each kernel is a function of its own, which the program calls: the time of some passes of this TVM grows with
the square of a function's length.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from tvm import relax, te

from relayq.graph import Graph, Node, TensorType
from relayq.graph import build as b
from relayq.hosts import lowering
from relayq.hosts.relax import database, expressions, leftovers
from relayq.hosts.relax.symbols import SizeWriter
from relayq.kernels import Kernel
from relayq.kernels.builder import Builder, Memory
from relayq.kernels.extern import extern, open_placeholders
from relayq.kernels.knobs import LookUp
from relayq.kernels.program import Program, in_place, memory_at
from relayq.kernels.size_values import Values
from relayq.kernels.tir import Stmt, T


def program_call(
    builder: Any, planned: Graph, values: Mapping[Node, Any], sizes: SizeWriter, target: Any
) -> dict[Node, Any]:
    """The expression for each output that a kernel gives."""
    program, constants, results = Program.of(planned)
    operands = [*(values[node] for node in planned.inputs), expressions.constant(b.const(constants))]
    inputs, look_up = open_placeholders(program.inputs), partial(database.tuned_knobs, target=target)
    name, written = (
        lowering.kernel_symbol(program),
        {each.name_hint for each in builder.get().get_global_vars()},
    )

    def call_tir(tensors: Sequence[Any], name: str, types: Sequence[Any]) -> Any:
        function = leftovers.finished(te.create_prim_func(tensors).without_attr("global_symbol"))
        return builder.emit(relax.call_tir(builder.add_func(function, name), operands, list(types)))

    def check(k: Builder, memories: Sequence[Memory]) -> None:
        program.check(k, [list(x.shape) for x in inputs])

    # The program takes the check's empty result, which puts the check before the allocation of its results.
    checked = extern("check", inputs, [((0,), "int32")], False, check)
    operands.append(call_tir([*inputs, *checked], f"{name}_check", [relax.TensorType((0,), "int32")]))
    inputs = open_placeholders([*program.inputs, TensorType((0,), "int32")])
    tensors = program.emit(inputs, look_up, partial(_call_function, builder, written))
    call = call_tir([*inputs, *tensors], name, list(map(sizes.type, program.results)))
    if len(results) == 1:
        return {results[0]: call}
    return {node: builder.emit(relax.TupleGetItem(call, i)) for i, node in enumerate(results)}


def _call_function(
    builder: Any,
    written: set[str],
    kernel: Kernel,
    operands: Sequence[Memory],
    values: Values,
    look_up: LookUp,
    refused: Memory | None,
) -> Stmt:
    memories = [*operands, refused] if refused and kernel.raises else operands
    name = f"{lowering.kernel_symbol(kernel)}_step"
    if name not in written:
        written.add(name)
        function = _function(kernel, [x.dtype for x in memories], look_up).with_attr("global_symbol", name)
        builder.add_func(leftovers.finished(function), name)
    pointers = [memory.buffer.data for memory in memories]
    return T.Evaluate(T.call_cpacked(name, *pointers, *(values[x] for x in kernel.symbols)))


def _function(kernel: Kernel, dtypes: Sequence[str], look_up: LookUp) -> Any:
    pointers = [T.Var("pointer", "handle") for _ in dtypes]
    values = {symbol: T.Var("symbol", "int64") for symbol in kernel.symbols}
    k = Builder()
    operands = list(map(partial(memory_at, k), pointers, dtypes))
    refused = operands.pop() if kernel.raises else None
    k.emit(in_place(kernel, operands, values, look_up, refused))
    return T.PrimFunc([*pointers, *values.values()], k.finish()).with_attr("tirx.noalias", True)
