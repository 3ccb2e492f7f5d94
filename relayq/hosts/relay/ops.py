"""relayq's ops in Relay: their types, and how stock `relay.build` turns them into kernels.

The Legalize pass plans each region whole. At opt_level 0 it does not run, and each op plans itself.
"""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import tvm
from tvm import relay, te, topi
from tvm.relay.op import op as registry

from relayq.errors import RelayqError
from relayq.graph import Graph, Node, TensorType
from relayq.graph import build as b
from relayq.graph.conditions import CONDITIONS
from relayq.graph.sizes import is_open
from relayq.graph.view import View
from relayq.hosts import encoding, lowering
from relayq.hosts import target as targets
from relayq.hosts.lifting import constant_array
from relayq.hosts.relay import expressions, templates
from relayq.hosts.relay.expressions import PREFIX, identity
from relayq.hosts.relay.lift import graph_type
from relayq.hosts.relay.lower import StockMaker, constant
from relayq.hosts.relay.program import program_call
from relayq.hosts.relay.registry import register_op, registering, relay_type, stamped
from relayq.hosts.stock_ops import for_stock_ops
from relayq.kernels import Kernel
from relayq.kernels.extern import empty_tensor
from relayq.kernels.gates import ungated
from relayq.runtime.manifest import Manifest


def register() -> None:
    for op in encoding.PRIMITIVES:
        register_op(op, 1, _result_type, functools.partial(_compute_alone, op))
    register_op(
        "plan", 1, lambda types, attrs: types[0], lambda attrs, inputs, _: list(map(topi.identity, inputs))
    )
    register_op(
        "result",
        1,
        lambda types, attrs: _field_type(types, _index(attrs)),
        lambda attrs, inputs, _: [topi.identity(inputs[_index(attrs)])],
    )
    register_op("counted", 1, _result_type, lambda attrs, inputs, _: empty_tensor(inputs))
    registry.register_shape_func(
        PREFIX + "counted", True, lambda attrs, inputs, _: [topi.identity(inputs[0])]
    )
    registry.register_legalize(PREFIX + "plan", _plan_region)
    registry.register_legalize(PREFIX + "result", _pick_result)


def _result_type(types: Any, attrs: Any) -> Any:
    """A stock build infers types some 70 times, so only planning checks the operands."""
    signature = attrs.get("signature")
    if signature is None:
        return _field_type(types, 0)
    return relay_type(encoding.parse_signature(str(signature))[1])


def _field_type(types: Any, index: int) -> Any:
    """None has Relay ask again once it knows more."""
    field = types[0].fields[index] if isinstance(types[0], relay.TupleType) else None
    return None if isinstance(field, relay.IncompleteType) else field


def _index(attrs: Any) -> int:
    return int(str(attrs["index"]))


def _plan_region(attrs: Any, arguments: Any, types: Any) -> Any:
    target = tvm.target.Target.current(allow_none=True)
    attributes = expressions.attributes(attrs)
    if target is None or not isinstance(arguments[0], relay.Tuple) or "planned" in attributes:
        return None
    encoding.check_version(attributes["version"])
    results, sizing = lowering.Sizing.split(list(arguments[0].fields), attributes)
    region, values = _read_region(list(filter(_is_primitive, results)), sizing)
    if targets.has_kernels(target):
        outputs = iter(
            _kernel_calls(*lowering.plan_region(region, int(attributes["region"]), target), values)
        )
    else:
        operands = [values[node] for node in region.inputs]
        outputs = iter(lowering.write_regions(for_stock_ops(region), operands, StockMaker()))
    results = [next(outputs) if _is_primitive(result) else result for result in results]
    return expressions.own_call("plan", results, **attributes, planned="")


def _kernel_calls(planned: Graph, manifest: Manifest, values: dict[Node, Any]) -> list[Any]:
    stamp, serial = {"manifest": manifest.text()}, {"serial": ""} if _is_for_aot() else {}
    for node in planned.nodes:
        if node.op == "kernel":
            templates.report_task(ungated(node))
    is_program = lowering.is_program(planned)
    if is_program:
        values |= program_call(planned, manifest, values)
    for node in planned.outputs if is_program else planned.nodes:
        if node.is_const and node not in values:  # One that several regions share stays one.
            values[node] = constant(node)
        elif node.op == "kernel" and not is_program:
            operands = [values[source] for source in node.inputs]
            with registering:
                op = _kernel_op(node.attrs["kernel"])
            values[node] = expressions.call(op, operands, **stamp, **serial)
            stamp = {}
    return [values[node] for node in planned.outputs]


def _is_for_aot() -> bool:
    """The AOT executor has no parallel loops.

    A running pass's diagnostics hold the module, which names it.
    """
    diagnostics = tvm.transform.PassContext.current().diag_ctx
    executor = diagnostics.module.attrs.get("executor") if diagnostics else None
    return executor is not None and executor.name == "aot"


def _pick_result(attrs: Any, arguments: Any, types: Any) -> Any:
    """Drop the marker. If the result is no call it stays, as the copy that makes it one."""
    marker = arguments[0]
    if expressions.own_op(marker) != "plan" or "planned" not in expressions.attributes(marker.attrs):
        return None
    result = marker.args[0].fields[_index(attrs)]
    if isinstance(result, relay.Call):
        return result
    if "sizing" in marker.attrs:  # TVM's own copy has a shape function.
        return relay.copy(result)
    return expressions.call("result", [relay.Tuple([result])], index="0")


def _read_region(results: Sequence[Any], sizing: lowering.Sizing) -> tuple[Graph, dict[Node, Any]]:
    """relayq's calls upstream of a marker, and the expression for each input and constant that they read.

    Types come from the calls' signatures, since Relay has none for what it has just rewritten.
    """

    def operands(expression: Any) -> Sequence[Any]:
        return expression.args[0].fields if _is_primitive(expression) else ()

    nodes: dict[int, Node] = {}
    inputs: dict[Node, Any] = {}
    constants: dict[Node, Any] = {}

    def read(expression: Any, declared: TensorType) -> Node:
        if identity(expression) not in nodes:
            if isinstance(expression, relay.Constant):
                node = b.const(constant_array(expression.data))
                constants[node] = expression
            else:
                known = expression._checked_type_
                actual = graph_type(known) if known is not None and not is_open(declared.shape) else declared
                node = Node(
                    "input", (), actual if isinstance(actual, TensorType) else None, {}, f"input{len(inputs)}"
                )
                inputs[node] = expression
            nodes[identity(expression)] = node
        return nodes[identity(expression)]

    for expression, declared_type in zip(sizing.expressions, sizing.types, strict=True):
        read(expression, declared_type)
    for expression, _ in expressions.post_order(results, operands):
        if _is_primitive(expression):
            attributes = expressions.attributes(expression.attrs)
            declared = encoding.parse_signature(attributes["signature"])[0]
            sources = list(map(read, operands(expression), declared))
            nodes[identity(expression)] = encoding.read_node(
                expressions.own_op(expression), sources, attributes
            )
    outputs = tuple(nodes[identity(result)] for result in results)
    return Graph(tuple(inputs), outputs, {CONDITIONS: sizing.conditions}), inputs | constants


def _is_primitive(expression: Any) -> bool:
    is_ours = expressions.own_op(expression) in encoding.PRIMITIVES
    return is_ours and isinstance(expression.args[0], relay.Tuple) and "signature" in expression.attrs


@functools.cache
def _kernel_op(kernel: Kernel) -> str:
    """Each distinct kernel is an op, so that TVM compiles it once and its profiler shows its name."""

    def compute(attrs: Any, inputs: Sequence[Any], target: Any) -> list[Any]:
        result = templates.emit_tuned(kernel, inputs, target, threaded="serial" not in attrs)
        manifest = attrs.get("manifest")
        return [result] if manifest is None else stamped(result, str(manifest))

    op = lowering.kernel_symbol(kernel).removeprefix("relayq_")
    register_op(op, len(kernel.inputs), lambda *_: relay_type(kernel.layer.result), compute)
    return op


def _compute_alone(op: str, attrs: Any, inputs: Sequence[Any], target: Any) -> list[Any]:
    """Plan one op with its weights as plain inputs, and chain its kernels as stages."""
    if "$" in str(attrs.get("signature")):
        raise RelayqError("A module with open sizes is planned whole. Build it at opt_level 1 or more.")
    sources = [b.placeholder(f"input{i}", list(x.shape), x.dtype) for i, x in enumerate(inputs)]
    node = encoding.read_node(op, sources, expressions.attributes(attrs))
    planned, _ = lowering.plan_region(Graph(tuple(sources), (node,)), 0, target)
    tensors = dict(zip(sources, inputs, strict=True))
    for step in planned.nodes:
        if step.is_const:
            tensors[step] = _constant_stage(step)
        elif step.op == "kernel":
            operands = [tensors[source] for source in step.inputs]
            tensors[step] = templates.emit_tuned(step.attrs["kernel"], operands, target)
    result = planned.outputs[0]
    if result.op != "kernel":
        return [topi.identity(tensors[result])]
    return stamped(tensors[result], lowering.manifest_for(target).text())


def _constant_stage(node: Node) -> Any:
    """A constant that planning made up, such as a fill, as a search over its runs of equal values."""
    values = node.value.ravel()
    starts = [0, *(np.flatnonzero(values[1:] != values[:-1]) + 1).tolist()]

    def search(index: Any, runs: Sequence[int]) -> Any:
        if len(runs) == 1:
            return tvm.tir.const(values[runs[0]].item(), node.dtype)
        middle = len(runs) // 2
        return tvm.tir.Select(
            index < runs[middle], search(index, runs[:middle]), search(index, runs[middle:])
        )

    return te.compute(node.shape, lambda *index: search(View.dense(node.shape).at(index), starts), "constant")
