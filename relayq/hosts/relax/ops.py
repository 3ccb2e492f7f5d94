"""relayq's ops in Relax: their types, and how stock `tvm.compile` turns them into kernels.

Only the marker at the end of a region is legalized. It emits the kernels, which leaves the region's own
calls dead; not every pipeline removes dead code, so at the very end they lower to nothing.
"""

from collections.abc import Sequence
from typing import Any

import tvm
from tvm import relax, te

from relayq.errors import RelayqError
from relayq.graph import Graph, Node, TensorType
from relayq.graph import build as b
from relayq.hosts import encoding, lowering
from relayq.hosts import target as targets
from relayq.hosts.relax import database, expressions, leftovers
from relayq.hosts.relax.expressions import PREFIX, relax_type, static_type
from relayq.hosts.relax.lower import StockMaker
from relayq.hosts.stock_ops import for_stock_ops
from relayq.kernels import Kernel, tir
from relayq.kernels.knobs import emit_with
from relayq.runtime.manifest import SECTION, Manifest, as_stored


def register() -> None:
    for op in encoding.PRIMITIVES:
        _register(op, FInferType=_result_type, FLowerBuiltin=lambda builder, call: relax.op.null_value())
    for op in encoding.FLOAT_MARKERS:
        _register(op, FLegalize=lambda builder, call: call if _is_primitive(call) else call.args[0])
    _register("plan", FInferType=_marker_type, FLegalize=_plan_region, FLowerBuiltin=_refuse_unplanned)


def _register(op: str, **attributes: Any) -> None:
    if "FInferType" in attributes:
        attributes["FPurity"] = True
    for name, value in attributes.items():
        tvm.ir.register_op_attr(PREFIX + op, name, value)


def _result_type(call: Any, builder: Any) -> Any:
    signature = call.attrs and call.attrs.get("signature")
    return relax_type(encoding.parse_signature(str(signature))[1]) if signature else call.args[0].ty


def _marker_type(call: Any, builder: Any) -> Any:
    return relax.TupleType([result.ty for result in call.args])


def _refuse_unplanned(builder: Any, call: Any) -> Any:
    raise RelayqError("relayq chooses its kernels by the target. Pass one: tvm.compile(mod, target).")


def _plan_region(builder: Any, marker: Any) -> Any:
    target = tvm.target.Target.current(allow_none=True)
    if target is None:
        return marker
    attributes = expressions.attributes(marker)
    encoding.check_version(attributes["version"])
    region, values = _read_region(builder, list(marker.args))
    if not targets.has_kernels(target):
        operands = [values[node] for node in region.inputs]
        return relax.Tuple(lowering.write_regions(for_stock_ops(region), operands, StockMaker(builder)))
    planned, manifest = lowering.plan_region(region, int(attributes["region"]), target)
    functions: dict[Kernel, Any] = {}
    for node in planned.nodes:
        if node.is_const:
            values[node] = expressions.constant(node)
        elif node.op == "kernel":
            kernel = node.attrs["kernel"]
            if kernel not in functions:
                functions[kernel] = builder.add_func(
                    kernel_function(kernel, target), lowering.kernel_symbol(kernel)
                )
            operands = [values[source] for source in node.inputs]
            values[node] = builder.emit(relax.call_tir(functions[kernel], operands, relax_type(node.tensor)))
    if "last" in attributes:
        _finish_module(builder, manifest, target)
    _record(builder, manifest)
    return relax.Tuple([values[node] for node in planned.outputs])


def kernel_function(kernel: Kernel, target: Any) -> Any:
    inputs = kernel.placeholders()
    result = emit_with(kernel, inputs, lambda each: database.tuned_knobs(each, target))
    return leftovers.finished(te.create_prim_func([*inputs, result]).without_attr("global_symbol"))


def _finish_module(builder: Any, manifest: Manifest, target: Any) -> None:
    """By a function's last marker, its stock ops are TIR. On a GPU the stock pipeline schedules those."""
    mod = builder.get()
    if target.kind.name == "llvm":
        for name, function in leftovers.scheduled_functions(mod).items():
            builder.update_func(name, function)
    if "main" in mod:
        types = {str(variable.name): static_type(variable.ty) for variable in mod["main"].params}
        manifest.inputs = [lowering.port(name, declared) for name, declared in types.items()]


def _record(builder: Any, manifest: Manifest) -> None:
    """Have the compiled library hold the manifest, by way of a public function that does nothing."""
    name = builder.get_unique_name("relayq_manifest_")
    body = tir.in_section(tir.T.Return(tir.T.const(0, "int32")), SECTION, as_stored(manifest.text()))
    function = tir.T.PrimFunc([], body).with_attr({"global_symbol": name, "tirx.is_host_func": True})
    builder.add_func(leftovers.finished(function), name)


def _read_region(builder: Any, results: Sequence[Any]) -> tuple[Graph, dict[Node, Any]]:
    """relayq's calls upstream of a marker, and the expression for each input that they read."""
    nodes: dict[Any, Node] = {}
    inputs: dict[Node, Any] = {}
    stack = list(reversed(results))
    while stack:
        expression = stack[-1]
        if expression in nodes:
            stack.pop()
            continue
        value = builder.lookup_binding(expression) if isinstance(expression, relax.Var) else expression
        operands = (
            [value] if isinstance(value, relax.Var) else list(value.args) if _is_primitive(value) else []
        )
        if unread := [operand for operand in operands if operand not in nodes]:
            stack.extend(reversed(unread))
        elif isinstance(value, relax.Var):
            nodes[expression] = nodes[value]
        elif operands:
            sources = [nodes[operand] for operand in operands]
            nodes[expression] = encoding.read_node(
                expressions.own_op(value), sources, expressions.attributes(value)
            )
        elif expressions.is_tensor_constant(value):
            nodes[expression] = b.const(value.value.numpy())
        else:
            declared = static_type(expression.ty)
            tensor = declared if isinstance(declared, TensorType) else None
            nodes[expression] = Node("input", (), tensor, {}, f"input{len(inputs)}")
            inputs[nodes[expression]] = expression
    return Graph(tuple(inputs), tuple(nodes[result] for result in results)), inputs


def _is_primitive(expression: Any) -> bool:
    is_ours = expressions.own_op(expression) in encoding.PRIMITIVES
    return is_ours and "signature" in expressions.attributes(expression)
