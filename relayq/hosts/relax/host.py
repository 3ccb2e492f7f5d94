"""The `Host` for Relax."""

import contextlib
import warnings
from typing import Any

import tvm
import tvm_ffi
from tvm import relax

from relayq.errors import RelayqError
from relayq.graph import Graph, TensorType
from relayq.hosts import cpu_check
from relayq.hosts import target as targets
from relayq.hosts.relax import cuda, expressions, leftovers, ops, rules
from relayq.hosts.relax.lift import lift
from relayq.hosts.relax.lower import inline, lower, lower_stages
from relayq.hosts.relax.opaque import compile_opaque

__all__ = ["compile_opaque", "inline", "lift", "lower", "lower_stages", "rules"]

_MOST_COMPILED_CALLS = 250  # They form one function, and LLVM's time grows faster than its length.

for _error in (RelayqError, KeyboardInterrupt):  # Or, raised inside a pass, it comes out as a RuntimeError.
    tvm_ffi.register_error(_error)
cuda.register()
ops.register()
cpu_check.register(tvm_ffi.get_global_func, tvm_ffi.register_global_func)


def float_marker(op: str, expression: Any) -> Any:
    return expressions.own_call(op, [expression])


def type_of(expression: Any) -> TensorType | None:
    if not isinstance(expression, relax.Expr):
        return None
    builder = relax.BlockBuilder()
    with builder.testing_scope([]):
        declared = expressions.fixed_type(builder.normalize(expression).ty)
    return declared if isinstance(declared, TensorType) else None


def lift_onnx(model: Any) -> Graph:
    from tvm.relax.frontend.onnx import from_onnx

    with (
        warnings.catch_warnings(action="ignore"),
        contextlib.redirect_stdout(None),
    ):  # It prints its failures.
        return lift(from_onnx(model))


def onnx_ops() -> list[str]:
    from tvm.relax.frontend.onnx import onnx_frontend

    return list(onnx_frontend._get_convert_map())


def build(graph: Graph, target: Any) -> Any:
    if not targets.has_kernels(target):
        config = {"tirx.disable_vectorize": target.kind.name == "c"}
        with target, tvm.transform.PassContext(opt_level=3, config=config):
            mod = leftovers.prepare(lower(graph, stock=True), target, threaded=False)
            return relax.build(mod, target, relax_pipeline="default_build")
    mod = lower(graph)
    on_cpu = target.kind.name == "llvm"
    if on_cpu and any(node.op == "opaque" for node in graph.nodes):
        mod = leftovers.prepare(mod, target)
    with target, tvm.transform.PassContext(opt_level=3):
        mod = relax.transform.LegalizeOps()(mod)
        mod = relax.transform.DeadCodeElimination()(relax.transform.CanonicalizeBindings()(mod))
        # A compiled VM costs less for each kernel, but only bytecode can be recorded as a CUDA graph.
        compiled = on_cpu and sum(not node.is_const for node in graph.nodes) <= _MOST_COMPILED_CALLS
        return relax.build(mod, target, exec_mode="compiled" if compiled else "bytecode")
