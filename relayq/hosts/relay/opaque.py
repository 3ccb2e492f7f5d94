"""The Relay expressions that opaque nodes hold: writing them back, and running them alone."""

import contextlib
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tvm
from tvm import autotvm, relay

from relayq.graph.build import INT8_TYPES
from relayq.hosts.lifting import Constants, HostCall, opaque_compiler

_DOT_PRODUCTS = ("nn.conv2d", "nn.dense", "nn.batch_matmul")


def safe_arguments(call: Any, arguments: Sequence[Any]) -> list[Any]:
    """Widen the operands of an 8-bit dot product: TVM's x86 rules fail on one that declares no size."""
    if not isinstance(call.op, tvm.ir.Op) or call.op.name not in _DOT_PRODUCTS:
        return list(arguments)
    widens = call.checked_type.dtype == "int32" and all(x.checked_type.dtype in INT8_TYPES for x in call.args)
    return [relay.cast(x, "int16") if widens else x for x in arguments]


def substitute(expression: Any, values: Mapping[Any, Any]) -> Any:
    """Replace free variables. Given a function, `relay.bind` would rewrite its parameters too."""
    return relay.bind(relay.Tuple([expression]), values).fields[0] if values else expression


def write(call: HostCall, operands: Sequence[Any]) -> Any:
    return substitute(call.expression, dict(zip(call.variables, operands, strict=True)))


def module_of(functions: Mapping[str, Any], sources: Iterable[Any]) -> Any:
    """A module of these functions, and of the other functions and the types that the `sources` define."""
    definitions, types = {}, None
    for source in sources:
        definitions.update(source.functions.items())
        types = source.type_definitions or types
    mod = tvm.IRModule({name: f for name, f in definitions.items() if name.name_hint not in functions}, types)
    for name, function in functions.items():
        mod[name] = function
    return mod


@tvm.tir.transform.prim_func_pass(opt_level=0)
def _without_threads(function: Any, mod: Any, context: Any) -> Any:
    def serial(loop: Any) -> Any:
        is_parallel = loop.kind == tvm.tir.ForKind.PARALLEL
        return (
            tvm.tir.For(loop.loop_var, loop.min, loop.extent, tvm.tir.ForKind.SERIAL, loop.body)
            if is_parallel
            else None
        )

    return function.with_body(tvm.tir.stmt_functor.ir_transform(function.body, None, serial, ["tir.For"]))


@contextlib.contextmanager
def stock_kernels(
    opt_level: int,
    skip: Sequence[str] = (),
    check_arguments: bool = True,
    threaded: bool = True,
    vectors: bool = True,
) -> Iterator[None]:
    """A scope in which TVM compiles the ops left to it, and does not warn that it has not tuned them.

    Hoisting common subexpressions takes long, and LLVM does it again.
    Changing the layout of one stray conv gains nothing, and fails if the conv does not declare its size.
    """
    scope, advice = autotvm.GLOBAL_SCOPE, logging.getLogger("strategy")
    before = scope.silent, advice.disabled
    scope.silent = advice.disabled = True
    try:
        config: dict[str, Any] = {"tir.disable_cse_tir": True, "tir.disable_assert": not check_arguments}
        config["tir.disable_vectorize"] = not vectors
        if not threaded:
            config["tir.add_lower_pass"] = [(3, _without_threads)]
        with tvm.transform.PassContext(opt_level, disabled_pass=["AlterOpLayout", *skip], config=config):
            yield
    finally:
        scope.silent, advice.disabled = before


@opaque_compiler
def compile_opaque(call: HostCall, constants: Constants) -> Callable[..., Any]:
    operands = [
        relay.const(known.value, known.dtype) if known else variable
        for known, variable in zip(constants, call.variables, strict=True)
    ]
    variables = [operand for operand in operands if isinstance(operand, relay.Var)]
    mod = module_of({"main": relay.Function(variables, write(call, operands))}, [call.module])
    with stock_kernels(opt_level=1, threaded=False):
        machine = tvm.runtime.vm.VirtualMachine(relay.vm.compile(mod, "llvm"), tvm.cpu())
    return lambda *values: _to_numpy(machine.run(*map(_from_numpy, values)))


def _from_numpy(value: Any) -> Any:
    return tuple(map(_from_numpy, value)) if isinstance(value, tuple) else tvm.nd.array(np.asarray(value))


def _to_numpy(value: Any) -> Any:
    return value.numpy() if isinstance(value, tvm.nd.NDArray) else tuple(map(_to_numpy, value))
