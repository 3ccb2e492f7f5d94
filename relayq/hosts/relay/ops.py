"""relayq's ops in Relay: their types, and how stock `relay.build` turns them into kernels.

The Legalize pass plans each region whole. At opt_level 0 it does not run, and each op plans itself.
"""

import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tvm
from tvm import relay, te, topi
from tvm.relay.op import op as registry

from relayq.graph import Graph, Node, TensorType
from relayq.graph import build as b
from relayq.graph.node import Shape
from relayq.graph.view import View
from relayq.hosts import encoding, lowering
from relayq.hosts import target as targets
from relayq.hosts.lifting import constant_array
from relayq.hosts.relay import expressions, templates
from relayq.hosts.relay.expressions import PREFIX, identity
from relayq.hosts.relay.lift import static_type
from relayq.hosts.relay.lower import StockMaker, constant
from relayq.hosts.stock_ops import for_stock_ops
from relayq.kernels import Kernel, tir
from relayq.runtime.manifest import SECTION, Manifest, as_stored

Compute = Callable[[Any, Sequence[Any], Any], list[Any]]

_registering = threading.Lock()


def register() -> None:
    for op in encoding.PRIMITIVES:
        _register(op, 1, _result_type, functools.partial(_compute_alone, op))
    _register(
        "plan", 1, lambda types, attrs: types[0], lambda attrs, inputs, _: list(map(topi.identity, inputs))
    )
    _register(
        "result",
        1,
        lambda types, attrs: _field_type(types, _index(attrs)),
        lambda attrs, inputs, _: [topi.identity(inputs[_index(attrs)])],
    )
    registry.register_legalize(PREFIX + "plan", _plan_region)
    registry.register_legalize(PREFIX + "result", _pick_result)


def _register(op: str, arity: int, relation: Callable[[Any, Any], Any], compute: Compute) -> None:
    def strategy(attrs: Any, inputs: Any, result: Any, target: Any) -> Any:
        choices = registry.OpStrategy()
        choices.add_implementation(
            lambda *call: compute(call[0], list(call[1]), target), _schedule, PREFIX + op
        )
        return choices

    name = PREFIX + op
    registry.register(name, "An op of relayq, the quantization plugin.")
    entry = registry.get(name)
    entry.set_num_inputs(arity)
    entry.set_attrs_type_key("DictAttrs")
    entry.add_type_rel(name, relation)
    registry.register_pattern(name, registry.OpPattern.OPAQUE)
    # No stock pass folds or merges a stateful op: 8-bit weights must not turn back into floats.
    registry.register_stateful(name, True)
    dispatcher = tvm.target.get_native_generic_func(name)
    dispatcher.set_default(strategy)
    registry.register_strategy(name, dispatcher)


def _relay_type(tensor: TensorType) -> Any:
    """A new object each time: type inference is quadratic in the number of calls that share one."""
    return relay.TensorType(_relay_shape(tensor.shape), tensor.dtype)


@functools.lru_cache(maxsize=4096)
def _relay_shape(shape: Shape) -> Any:
    return relay.TensorType(shape).shape


def _result_type(types: Any, attrs: Any) -> Any:
    """A stock build infers types some 70 times, so only planning checks the operands."""
    signature = attrs.get("signature")
    if signature is None:
        return _field_type(types, 0)
    return _relay_type(encoding.parse_signature(str(signature))[1])


def _field_type(types: Any, index: int) -> Any:
    """None has Relay ask again once it knows more."""
    field = types[0].fields[index] if isinstance(types[0], relay.TupleType) else None
    return None if isinstance(field, relay.IncompleteType) else field


def _index(attrs: Any) -> int:
    return int(str(attrs["index"]))


def _schedule(attrs: Any, outputs: Any, target: Any) -> Any:
    """Kernels are complete as they are. Only the copies and constants around them have loops to schedule."""
    schedule = te.create_schedule([output.op for output in outputs])
    backend = topi.cuda if target.kind.name == "cuda" else topi.x86
    with target:
        for stage in list(schedule.stages):
            if isinstance(stage.op, te.ComputeOp):
                backend.injective.schedule_injective_from_existing(schedule, stage.op.output(0))
    return schedule


def _plan_region(attrs: Any, arguments: Any, types: Any) -> Any:
    target = tvm.target.Target.current(allow_none=True)
    attributes = expressions.attributes(attrs)
    if target is None or not isinstance(arguments[0], relay.Tuple) or "planned" in attributes:
        return None
    encoding.check_version(attributes["version"])
    results = list(arguments[0].fields)
    region, values = _read_region(list(filter(_is_primitive, results)))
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
        if node.is_const and node not in values:  # One that several regions share stays one.
            values[node] = constant(node)
        elif node.op == "kernel":
            templates.report_task(node)
            operands = [values[source] for source in node.inputs]
            with _registering:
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
    return expressions.call("result", [relay.Tuple([result])], index="0")


def _read_region(results: Sequence[Any]) -> tuple[Graph, dict[Node, Any]]:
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
                actual = static_type(known) if known is not None else declared
                node = Node(
                    "input", (), actual if isinstance(actual, TensorType) else None, {}, f"input{len(inputs)}"
                )
                inputs[node] = expression
            nodes[identity(expression)] = node
        return nodes[identity(expression)]

    for expression, _ in expressions.post_order(results, operands):
        if _is_primitive(expression):
            attributes = expressions.attributes(expression.attrs)
            declared = encoding.parse_signature(attributes["signature"])[0]
            sources = list(map(read, operands(expression), declared))
            nodes[identity(expression)] = encoding.read_node(
                expressions.own_op(expression), sources, attributes
            )
    return Graph(tuple(inputs), tuple(nodes[identity(result)] for result in results)), inputs | constants


def _is_primitive(expression: Any) -> bool:
    is_ours = expressions.own_op(expression) in encoding.PRIMITIVES
    return is_ours and isinstance(expression.args[0], relay.Tuple) and "signature" in expression.attrs


@functools.cache
def _kernel_op(kernel: Kernel) -> str:
    """Each distinct kernel is an op, so that TVM compiles it once and its profiler shows its name."""

    def compute(attrs: Any, inputs: Sequence[Any], target: Any) -> list[Any]:
        result = templates.emit_tuned(kernel, inputs, target, threaded="serial" not in attrs)
        manifest = attrs.get("manifest")
        return [result if manifest is None else _stamped(result, str(manifest))]

    op = lowering.kernel_symbol(kernel).removeprefix("relayq_")
    _register(op, len(kernel.inputs), lambda *_: _relay_type(kernel.layer.result), compute)
    return op


def _stamped(result: Any, manifest: str) -> Any:
    """Have the compiled library hold a manifest. Relay lets nothing but a kernel put anything there."""
    op = result.op
    body = tir.in_section(op.body, SECTION, as_stored(manifest))
    buffers = op.input_placeholders, op.output_placeholders
    return te._ffi_api.ExternOp(op.name, op.tag, op.attrs, op.inputs, *buffers, body).output(0)


def _compute_alone(op: str, attrs: Any, inputs: Sequence[Any], target: Any) -> list[Any]:
    """Plan one op with its weights as plain inputs, and chain its kernels as stages."""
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
    return [_stamped(tensors[result], lowering.manifest_for(target).text())]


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
