"""The `Host` for Relay."""

import os
import sys
import warnings
from typing import Any

import tvm
from tvm import relay

from relayq.graph import Graph, TensorType
from relayq.hosts import cpu_check
from relayq.hosts import target as targets
from relayq.hosts.relay import cuda, expressions, opaque, ops, qnn, repairs, rules
from relayq.hosts.relay.lift import graph_type, lift
from relayq.hosts.relay.lower import inline, lower, lower_stages
from relayq.hosts.relay.opaque import compile_opaque

__all__ = ["compile_opaque", "inline", "lift", "lower", "lower_stages", "qnn", "rules"]

# These passes leave relayq's ops as they are, yet infer all the types again, some of them dozens of times.
_FOR_STOCK_OPS = (
    *("qnn.Legalize", "SimplifyInference", "EliminateCommonSubexpr", "FoldConstant", "FoldScaleAxis"),
    *("SimplifyExpr", "SimplifyExprPostAlterOp", "CanonicalizeCast", "CanonicalizeOps", "FlattenAtrousConv"),
    *("CombineParallelConv2d", "CombineParallelDense", "CombineParallelBatchMatmul"),
)

# Otherwise `relay.build` downloads tuning logs, none of which are for these kernels.
os.environ.setdefault("TOPHUB_LOCATION", "NONE")
cuda.register()
ops.register()
repairs.register()
cpu_check.register(tvm.get_global_func, tvm.register_func)


def float_marker(op: str, expression: Any) -> Any:
    return expressions.own_call(op, [expression])


def type_of(expression: Any) -> TensorType | None:
    if not isinstance(expression, relay.Expr):
        return None
    declared = graph_type(relay.transform.InferType()(tvm.IRModule.from_expr(expression))["main"].ret_type)
    return declared if isinstance(declared, TensorType) and None not in declared.shape else None


def lift_onnx(model: Any) -> Graph:
    with warnings.catch_warnings(action="ignore"), opaque.stock_kernels(opt_level=2):
        return lift(*relay.frontend.from_onnx(model))


def onnx_ops() -> list[str]:
    return list(relay.frontend.onnx._get_convert_map(sys.maxsize))


def build(graph: Graph, target: Any) -> Any:
    """The graph executor is the cheaper to call, but only the VM has control flow and dynamic shapes.

    It also checks the inputs itself and makes every other tensor, so its kernels need no checks, which are
    slow to compile.
    """
    is_stock, is_static = not targets.has_kernels(target), _is_static(graph)
    mod = lower(graph, is_stock)
    skip = () if is_stock or any(node.op == "opaque" for node in graph.nodes) else _FOR_STOCK_OPS
    with opaque.stock_kernels(3, skip, check_arguments=not is_static, vectors=target.kind.name != "c"):
        return relay.build(mod, target) if is_static else relay.vm.compile(mod, target).mod


def _is_static(graph: Graph) -> bool:
    def is_tuple(node: Any) -> bool:
        return bool(graph.users[node]) and all(user.op == "item" for user in graph.users[node])

    calls = [node.attrs["call"] for node in graph.nodes if node.op == "opaque"]
    typed = all(node.type or is_tuple(node) for node in (*graph.inputs, *graph.nodes))
    return typed and not graph.is_open and all(call.plain for call in calls)
