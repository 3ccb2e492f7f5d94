"""relayq's ops in Relax: their types, and how stock `tvm.compile` turns them into kernels.

Only the marker at the end of a region is legalized. It emits the kernels, which leaves the region's own
calls dead; not every pipeline removes dead code, so at the very end they lower to nothing.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import tvm
from tvm import relax, te

from relayq.errors import RelayqError
from relayq.graph import Graph, Node, TensorType
from relayq.graph import build as b
from relayq.graph.conditions import CONDITIONS
from relayq.graph.sizes import bind
from relayq.hosts import encoding, lowering
from relayq.hosts import target as targets
from relayq.hosts.relax import database, expressions, leftovers
from relayq.hosts.relax.expressions import PREFIX, fixed_type, relax_type
from relayq.hosts.relax.lower import StockMaker
from relayq.hosts.relax.program import program_call
from relayq.hosts.relax.symbols import SizeReader, SizeWriter
from relayq.hosts.stock_ops import for_stock_ops
from relayq.kernels import Kernel, tir
from relayq.kernels.extern import empty_tensor
from relayq.kernels.knobs import emit_with
from relayq.runtime.manifest import SECTION, Manifest, as_stored


def register() -> None:
    for op in encoding.PRIMITIVES:
        _register(op, FInferType=_result_type, FLowerBuiltin=lambda builder, call: relax.op.null_value())
    for op in encoding.FLOAT_MARKERS:
        _register(op, FLegalize=lambda builder, call: call if _is_primitive(call) else call.args[0])
    _register(
        "counted",
        FInferType=_result_type,
        FLegalize=_count,
        RequiresArgumentShapes=False,
        FDataDependent=True,
    )
    _register("plan", FInferType=_marker_type, FLegalize=_plan_region, FLowerBuiltin=_refuse_unplanned)
    _register("plan", RequiresArgumentShapes=False, FDataDependent=True)  # Or open regions are passed over.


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


def _count(builder: Any, call: Any) -> Any:
    extents, operand = [tir.T.Var("count", "int64"), 0], te.placeholder((2,), "int64")
    shape = relax.call_pure_packed(
        "vm.builtin.tensor_to_shape", call.args[0], ty_args=relax.ShapeType(ndim=2)
    )
    builder.match_cast(builder.emit(shape), relax.ShapeType(extents))
    function = te.create_prim_func([operand, *empty_tensor([operand])]).without_attr("global_symbol")
    callee = builder.add_func(leftovers.finished(function), "relayq_counted")
    return relax.call_tir(callee, list(call.args), relax.TensorType(extents, "int32"))


def _refuse_unplanned(builder: Any, call: Any) -> Any:
    raise RelayqError("relayq chooses its kernels by the target. Pass one: tvm.compile(mod, target).")


def _plan_region(builder: Any, marker: Any) -> Any:
    target = tvm.target.Target.current(allow_none=True)
    if target is None:
        return marker
    attributes = expressions.attributes(marker)
    encoding.check_version(attributes["version"])
    results, sizing = lowering.Sizing.split(list(marker.args), attributes)
    region, values = _read_region(builder, results, sizing)
    if not targets.has_kernels(target):
        operands = [values[node] for node in region.inputs]
        maker = StockMaker(builder, SizeWriter(_variables(sizing)))
        return relax.Tuple(
            [*lowering.write_regions(for_stock_ops(region), operands, maker), *sizing.expressions]
        )
    planned, manifest = lowering.plan_region(region, int(attributes["region"]), target)
    functions: dict[Kernel, Any] = {}
    is_program = lowering.is_program(planned)
    if is_program:
        values |= program_call(builder, planned, values, SizeWriter(_variables(sizing)), target)
    for node in planned.outputs if is_program else planned.nodes:
        if node.is_const:
            values[node] = expressions.constant(node)
        elif node.op == "kernel" and not is_program:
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
    return relax.Tuple([*(values[node] for node in planned.outputs), *sizing.expressions])


def _variables(sizing: lowering.Sizing) -> dict[str, Any]:
    given = bind((each.shape for each in sizing.types), (list(x.ty.shape.values) for x in sizing.expressions))
    return {symbol.name: variable for symbol, variable in given.items()}


def kernel_function(kernel: Kernel, target: Any) -> Any:
    inputs = kernel.placeholders()
    result = emit_with(kernel, partial(database.tuned_knobs, target=target), partial(kernel.emit, inputs))
    return leftovers.finished(te.create_prim_func([*inputs, result]).without_attr("global_symbol"))


def _finish_module(builder: Any, manifest: Manifest, target: Any) -> None:
    """By a function's last marker, its stock ops are TIR. On a GPU the stock pipeline schedules those."""
    mod = builder.get()
    if target.kind.name == "llvm":
        for name, function in leftovers.scheduled_functions(mod).items():
            builder.update_func(name, function)
    if "main" in mod:
        reader = SizeReader()
        for variable in mod["main"].params:
            reader.define(variable.ty, is_input=True)
        types = {str(variable.name): reader.type(variable.ty) for variable in mod["main"].params}
        manifest.inputs = [lowering.port(name, declared) for name, declared in types.items()]


def _record(builder: Any, manifest: Manifest) -> None:
    """Have the compiled library hold the manifest, by way of a public function that does nothing."""
    name = builder.get_unique_name("relayq_manifest_")
    body = tir.in_section(tir.T.Return(tir.T.const(0, "int32")), SECTION, as_stored(manifest.text()))
    function = tir.T.PrimFunc([], body).with_attr({"global_symbol": name, "tirx.is_host_func": True})
    builder.add_func(leftovers.finished(function), name)


def _read_region(
    builder: Any, results: Sequence[Any], sizing: lowering.Sizing
) -> tuple[Graph, dict[Node, Any]]:
    """relayq's calls upstream of a marker, and the expression for each input that they read."""
    inputs = {
        Node("input", (), x, {}, f"input{i}"): each
        for i, (x, each) in enumerate(zip(sizing.types, sizing.expressions, strict=True))
    }
    nodes = {expression: node for node, expression in inputs.items()}
    declared_types: dict[Any, TensorType] = {}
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
        if _is_primitive(value):
            declared_types |= zip(
                operands,
                encoding.parse_signature(expressions.attributes(value)["signature"])[0],
                strict=False,
            )
        elif operands and expression in declared_types:
            declared_types[value] = declared_types[expression]
        if unread := [operand for operand in operands if operand not in nodes]:
            stack.extend(reversed(unread))
        elif isinstance(value, relax.Var):
            nodes[expression] = nodes[value]
        elif _is_primitive(value):
            sources = [nodes[operand] for operand in operands]
            nodes[expression] = encoding.read_node(
                expressions.own_op(value), sources, expressions.attributes(value)
            )
        elif expressions.is_tensor_constant(value):
            nodes[expression] = b.const(value.value.numpy())
        else:
            declared = fixed_type(expression.ty) or declared_types.get(expression)
            tensor = declared if isinstance(declared, TensorType) else None
            nodes[expression] = Node("input", (), tensor, {}, f"input{len(inputs)}")
            inputs[nodes[expression]] = expression
    return Graph(
        tuple(inputs), tuple(nodes[result] for result in results), {CONDITIONS: sizing.conditions}
    ), inputs


def _is_primitive(expression: Any) -> bool:
    is_ours = expressions.own_op(expression) in encoding.PRIMITIVES
    return is_ours and "signature" in expressions.attributes(expression)
