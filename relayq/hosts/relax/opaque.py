"""The Relax expressions that opaque nodes hold: writing them back, and running them alone."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import tvm
from tvm import relax

from relayq.graph import Node
from relayq.hosts.lifting import Constants, HostCall, opaque_compiler
from relayq.hosts.relax import expressions, leftovers


@relax.expr_functor.mutator
class _Substitution(relax.PyExprMutator):
    def __init__(self, values: Mapping[Any, Any]) -> None:
        super().__init__()
        self.values = values

    def visit_var_(self, variable: Any) -> Any:
        return self.values.get(variable, variable)

    visit_dataflow_var_ = visit_global_var_ = visit_var_


def substitute(expression: Any, values: Mapping[Any, Any]) -> Any:
    """Replace variables, local or global."""
    if isinstance(expression, relax.Call):
        operands = [substitute(each, values) for each in (expression.op, *expression.args)]
        return relax.Call(operands[0], operands[1:], expression.attrs, expression.ty_args)
    if isinstance(expression, relax.Tuple):
        return relax.Tuple([substitute(field, values) for field in expression.fields])
    if isinstance(expression, relax.TupleGetItem):
        return relax.TupleGetItem(substitute(expression.tuple_value, values), expression.index)
    if isinstance(expression, relax.If | relax.Function):
        return _Substitution(values).visit_expr(expression)
    return values.get(expression, expression)


def declared_type(node: Node) -> Any:
    """The Relax type of a node that a `match_cast` gave."""
    if node.op == "item":
        return declared_type(node.inputs[0]).fields[node.attrs["index"]]
    return node.attrs["call"].expression.var.ty


def write(builder: Any, call: HostCall, operands: Sequence[Any], name: str = "") -> Any:
    values = dict(zip(call.variables, operands, strict=True))
    if isinstance(call.expression, relax.MatchCast):
        return builder.match_cast(substitute(call.expression.value, values), call.expression.var.ty)
    # The modules that an ONNX model's nodes were converted in each name their TIR functions alike.
    for callee in relax.analysis.all_global_vars(call.expression):
        if isinstance(call.module[callee], tvm.tirx.PrimFunc) and not is_public(call.module[callee]):
            values[callee] = builder.add_func(call.module[callee], callee.name_hint)
    return builder.emit(substitute(call.expression, values), name)


def is_public(function: Any) -> bool:
    return "global_symbol" in function.attrs


def builder_with_functions(sources: Sequence[Any]) -> Any:
    """A builder for a module that has the `sources`' functions but main, and the TIR that those call."""
    kept = {}
    for source in sources:
        for name, function in source.functions_items():
            if isinstance(function, relax.Function) and name.name_hint != "main":
                kept.update(
                    {each: source[each] for each in (name, *relax.analysis.all_global_vars(function))}
                )
            elif name.name_hint != "main" and is_public(function):
                kept[name] = function
    infos = {"global_infos": sources[-1].global_infos, "attrs": sources[-1].attrs} if sources else {}
    return relax.BlockBuilder(tvm.IRModule(kept, **infos))


@opaque_compiler
def compile_opaque(call: HostCall, constants: Constants) -> Callable[..., Any]:
    operands = [
        expressions.constant(known) if known else variable
        for known, variable in zip(constants, call.variables, strict=True)
    ]
    variables = [operand for operand in operands if isinstance(operand, relax.Var)]
    builder, target = builder_with_functions([call.module]), tvm.target.Target("llvm")
    with expressions.function_scope(builder, "main", variables):
        builder.emit_func_output(write(builder, call, operands))
    machine = relax.VirtualMachine(
        tvm.compile(leftovers.prepare(builder.get(), target, threaded=False), target), tvm.cpu()
    )
    return lambda *values: _to_numpy(machine["main"](*map(_from_numpy, values)))


def _from_numpy(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return tvm.runtime.tensor(np.asarray(value))
    return tuple(map(_from_numpy, value)) if type(value) is tuple else value


def _to_numpy(value: Any) -> Any:
    if isinstance(value, tvm.runtime.Tensor):
        return value.numpy()
    return tuple(map(_to_numpy, value)) if isinstance(value, tvm.ir.Array) else value
