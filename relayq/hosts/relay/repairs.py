"""What TVM 0.19 needs to work beside current Python, NumPy, ONNX and LLVM, also in a stock script."""

import math
import sys
from typing import Any

import numpy as np
import tvm
from tvm import relay, tir
from tvm.relay.op._tensor import elemwise_shape_func

from relayq.hosts.relay import literals, onnx_mapping
from relayq.kernels.tir import LLVM_VERSION, allocated, buffer

_BUILDER = "target.build.llvm"
_VNNI = "llvm.x86.avx512.vpdpbusd.512"
# Without one, an op cannot take an open size.
_LACKING_SHAPE_FUNCTIONS = (
    "sin",
    "cos",
    "tan",
    "asin",
    "acos",
    "atan",
    "sinh",
    "cosh",
    "asinh",
    "acosh",
    "atanh",
    "cumsum",
    "bitwise_not",
)


def register() -> None:
    literals.register()
    sys.modules.setdefault("onnx.mapping", onnx_mapping)
    vars(np).setdefault("math", math)  # Stock `relay.quantize` uses this alias, which NumPy 2 dropped.
    for name in _LACKING_SHAPE_FUNCTIONS:
        if not relay.op.get(name).get_attr("FShapeFunc"):
            relay.op.op.register_shape_func(name, False, elemwise_shape_func)
    if LLVM_VERSION >= 22:
        build = tvm.get_global_func(_BUILDER)
        tvm.register_func(_BUILDER, lambda mod, target: build(_for_llvm_22(mod), target), override=True)


def _for_llvm_22(mod: Any) -> Any:
    """relayq's own kernels need no repair."""
    functions = {
        name: function if "relayq" in name.name_hint else function.with_body(_repaired(function.body))
        for name, function in mod.functions_items()
    }
    return tvm.IRModule(functions, attrs=mod.attrs)


def _repaired(body: Any) -> Any:
    vnni = tvm.target.codegen.llvm_lookup_intrinsic_id(_VNNI)

    def repair(node: Any) -> Any:
        if isinstance(node, tir.LetStmt):
            return _without_binding(node) if _is_rejected(node.var) else None
        if isinstance(node, tir.Let):
            return (
                tir.stmt_functor.substitute(node.body, {node.var: node.value})
                if _is_rejected(node.var)
                else None
            )
        is_intrinsic = getattr(node.op, "name", "") == "tir.call_llvm_pure_intrin"
        return _on_bytes(node) if is_intrinsic and node.args[0].value == vnni else None

    return tir.stmt_functor.ir_transform(body, None, repair, ["tir.LetStmt", "tir.Let", "tir.Call"])


def _is_rejected(variable: Any) -> bool:
    """LLVM rejects the debug record that TVM gives a bound float or vector."""
    dtype = tvm.DataType(variable.dtype)
    return "float" in variable.dtype or dtype.lanes > 1


def _without_binding(binding: Any) -> Any:
    dtype = binding.var.dtype
    register = buffer([1], dtype, binding.var.name, "local")
    body = tir.stmt_functor.substitute(binding.body, {binding.var: tir.BufferLoad(register, [0])})
    return allocated(register, 1, dtype, tir.SeqStmt([tir.BufferStore(register, binding.value, [0]), body]))


def _on_bytes(call: Any) -> Any:
    """The instruction now takes its factors as bytes. Given words, LLVM ends the process."""
    *others, data, weights = call.args
    factors = (x if x.dtype.endswith("8x64") else tir.reinterpret("int8x64", x) for x in (data, weights))
    return tir.Call(call.dtype, call.op, [*others, *factors])
