"""Relay to graph."""

import contextlib
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import tvm
from tvm import relay

from relayq.errors import RelayqError
from relayq.graph import Graph, Node, TensorType
from relayq.graph import build as b
from relayq.graph.node import is_plain
from relayq.hosts import bodies, encoding, lifting
from relayq.hosts.lifting import Call, HostCall, Type, Value
from relayq.hosts.relay import expressions, opaque
from relayq.hosts.relay.expressions import identity
from relayq.hosts.rules import RULES
from relayq.passes.partition import STAGES
from relayq.runtime import installed

_SCOPES = (relay.If, relay.Function, relay.Match)
# If no rule takes one of these, it hides an 8-bit dot product, which `opaque.safe_arguments` must see.
_QNN_PRODUCTS = ("qnn.conv2d", "qnn.dense", "qnn.batch_matmul")
_EFFECTS = (relay.RefCreate, relay.RefRead, relay.RefWrite)


class _HasEffects(RelayqError):
    pass


def lift(mod: Any, params: Any = None) -> Graph:
    mod = _as_module(mod)
    params = lifting.check_params(params, [variable.name_hint for variable in mod["main"].params])
    mod = _typed(mod, params)
    order = _walk(mod)
    if any(_has_scope(expression) for expression, _ in order):
        mod = _typed(_with_simple_scopes(mod), {})
        order = _walk(mod)
    graph = lifting.lifted(lambda: _read(mod, order, params))
    if any(node.attrs.get("op") in _QNN_PRODUCTS for node in graph.nodes):
        return lift(_without_qnn(mod), params)
    return graph


def _read(mod: Any, order: Sequence[tuple[Any, list[int]]], params: Mapping[str, Any]) -> Graph:
    lifter, stored = _RelayLifter(mod, order), encoding.stored_input_types(mod)
    inputs = []
    for variable in mod["main"].params:
        name = variable.name_hint
        declared = lifting.input_type(name, graph_type(variable.checked_type), stored.get(name))
        value = lifting.parameter(name, declared, params, variable)
        lifter.values[identity(variable)] = value
        inputs += [] if value.is_const else [value]
    return lifting.finish(inputs, lifter.run(), mod, opaque.compile_opaque)


def _as_module(mod: Any) -> Any:
    if isinstance(mod, relay.Expr):
        return tvm.IRModule.from_expr(mod)
    if not isinstance(mod, tvm.IRModule):
        raise RelayqError(f"Expected a tvm.IRModule, not {type(mod).__name__}. relayq.from_onnx makes one.")
    names = {function.name_hint for function in mod.get_global_vars()}
    if "main" not in names:
        raise RelayqError('The module has no function named "main". Set mod["main"] to the network.')
    if not isinstance(mod["main"], relay.Function):
        raise RelayqError(
            "On this TVM relayq takes Relay modules. For Relax, use an environment made with "
            f"`{installed.INSTALL['relax']}`."
        )
    return relay.transform.Inline()(_typed(mod, {})) if names.issuperset(STAGES) else mod


def _typed(mod: Any, params: Mapping[str, Any]) -> Any:
    """A copy of the module with every type inferred. A weight that declares no type takes its value's."""
    main, copy = mod["main"], tvm.IRModule(mod.functions, mod.type_definitions, mod.attrs)
    declared = {}
    for variable in main.params:
        if variable.type_annotation is None and variable.name_hint in params:
            value = lifting.to_numpy(params[variable.name_hint])
            declared[variable] = relay.var(variable.name_hint, shape=value.shape, dtype=value.dtype.name)
    if declared:
        copy["main"] = relay.Function(
            [declared.get(v, v) for v in main.params], relay.bind(main.body, declared)
        )
    try:
        return relay.transform.InferType()(copy)
    except tvm.TVMError as error:
        raise RelayqError(
            "The module does not type-check. relay.transform.InferType() says where."
        ) from error


def _walk(mod: Any) -> list[tuple[Any, list[int]]]:
    return list(expressions.post_order([mod["main"].body], _operands))


def _without_qnn(mod: Any) -> Any:
    """Once a stock build has run for x86, lowering a requantize asks for the current target."""
    with tvm.target.Target("llvm"):
        return relay.qnn.transform.CanonicalizeOps()(mod)


def _has_scope(expression: Any) -> bool:
    if isinstance(expression, relay.Call):
        return not isinstance(expression.op, tvm.ir.Op | relay.GlobalVar)
    return isinstance(expression.value if isinstance(expression, relay.Let) else expression, _SCOPES)


def _with_simple_scopes(mod: Any) -> Any:
    """Inline local functions, so that their layers are seen, where no branch can make them recursive.

    Otherwise name the values that a branch shares with the code around it, or both would compute them.
    """
    parts: list[Any] = []
    for function in relay.transform.RemoveUnusedFunctions()(mod).functions.values():
        relay.analysis.post_order_visit(function.body, parts.append)
    branches = any(isinstance(part, (relay.If, relay.Match, *_EFFECTS)) for part in parts)
    if branches or any(isinstance(part, relay.Function) and part.attrs for part in parts):
        return relay.transform.ToBasicBlockNormalForm()(mod)
    inlined = relay.transform.InferType()(relay.transform.PartialEvaluate()(mod))
    return relay.transform.DeadCodeElimination(ignore_impurity=True)(inlined)


def _operands(expression: Any) -> Sequence[Any]:
    """A construct with a scope of its own is not entered: its free variables are its operands."""
    if isinstance(expression, relay.Call):
        callee = expression.op
        captured = [] if isinstance(callee, tvm.ir.Op) else relay.analysis.free_vars(callee)
        return [*expression.args, *captured]
    if isinstance(expression, relay.Tuple):
        return expression.fields
    if isinstance(expression, relay.TupleGetItem):
        return [expression.tuple_value]
    if isinstance(expression, relay.Let):
        if isinstance(expression.value, relay.Function):  # It may call itself.
            return relay.analysis.free_vars(expression)
        return [expression.value, expression.body]
    if isinstance(expression, _EFFECTS):
        raise _HasEffects("The main function changes references, which relayq cannot reorder. Remove them.")
    return relay.analysis.free_vars(expression) if isinstance(expression, _SCOPES) else []


class _RelayLifter:
    def __init__(
        self, mod: Any, order: Sequence[tuple[Any, list[int]]], callers: tuple[str, ...] = ("main",)
    ) -> None:
        self.module, self.callers = mod, callers
        self.order = order
        self.size_names = (f"size{i}" for i in itertools.count())
        self.values: dict[int, Value] = {}
        self.bound = {
            identity(expression.var): identity(expression.value)
            for expression, _ in order
            if isinstance(expression, relay.Let)
        }

    def run(self) -> Value:
        for expression, sources in self.order:
            key = identity(expression)
            if key in self.bound:
                self.values[key] = self.values[self.bound[key]]
            elif key not in self.values:
                self.values[key] = self.lift(expression, tuple(self.values[source] for source in sources))
        return self.values[identity(self.order[-1][0])]

    def lift(self, expression: Any, operands: tuple[Value, ...]) -> Value:
        if isinstance(expression, relay.Tuple):
            return operands
        if isinstance(expression, relay.TupleGetItem) and isinstance(operands[0], tuple):
            return operands[0][expression.index]
        if isinstance(expression, relay.Let) and not isinstance(expression.value, relay.Function):
            return operands[1]
        if op := expressions.own_op(expression):
            return encoding.read_value(
                op, operands if op == "counted" else operands[0], expressions.attributes(expression.attrs)
            )
        result = graph_type(expression.checked_type)
        if isinstance(expression, relay.Constant) and result:
            return b.const(lifting.constant_array(expression.data))
        with contextlib.suppress(_HasEffects):
            if (inlined := self.inlined(expression, operands)) is not None:
                return inlined
        call = None
        if isinstance(expression, relay.Call) and isinstance(expression.op, tvm.ir.Op):
            call = Call(
                str(expression.op.name), operands, result, _name(expression), expression.attrs, _python
            )
            if (value := lifting.apply_rule(RULES.get(call.op), call)) is not None:
                return value
        host_call, result = self.host_call(expression, operands), lifting.named_sizes(result, self.size_names)
        return lifting.opaque(host_call, list(lifting.flatten(operands)), result, call)

    def inlined(self, expression: Any, operands: tuple[Value, ...]) -> Value | None:
        is_call = isinstance(expression, relay.Call) and isinstance(expression.op, relay.GlobalVar)
        if not (is_call or isinstance(expression, relay.If)) or not bodies.are_fixed(operands):
            return None
        if is_call:
            function, name = self.module[expression.op], expression.op.name_hint
            if (
                name in self.callers
                or not isinstance(function, relay.Function)
                or function.attrs
                or function.type_params
            ):
                return None
            return bodies.inlined_call(self.body(function.body, function.params, operands, name), operands)
        parts = relay.Tuple([expression.cond, expression.true_branch, expression.false_branch])
        condition, *arms = self.body(parts, _operands(expression), operands)
        flag = relay.var("flag", shape=(), dtype="bool")
        cast = HostCall(relay.cast(flag, "float32"), (flag,), self.module, True)
        return bodies.inlined_branch(
            (arms[0], arms[1]), operands, lambda: lifting.opaque(cast, [condition], TensorType((), "float32"))
        )

    def body(self, expression: Any, variables: Sequence[Any], values: Sequence[Value], *name: str) -> Value:
        order = list(expressions.post_order([expression], _operands))
        lifter = _RelayLifter(self.module, order, (*self.callers, *name))
        lifter.size_names, lifter.values = (
            self.size_names,
            dict(zip(map(identity, variables), values, strict=True)),
        )
        return lifter.run()

    def host_call(self, expression: Any, operands: tuple[Value, ...]) -> HostCall:
        """The expression with a fresh variable in place of each node that it reads."""
        variables: list[Any] = []

        def stand_in(value: Value, declared: Any) -> Any:
            if isinstance(value, Node):
                variables.append(relay.Var(f"operand{len(variables)}", declared))
                return variables[-1]
            return relay.Tuple(list(map(stand_in, value, declared.fields)))

        sources = list(_operands(expression))
        stand_ins = [
            stand_in(value, source.checked_type) for value, source in zip(operands, sources, strict=True)
        ]
        if isinstance(expression, relay.TupleGetItem):
            return HostCall(
                relay.TupleGetItem(stand_ins[0], expression.index), tuple(variables), self.module, False
            )
        count = 0
        if isinstance(expression, relay.Call):
            count = len(expression.args)
            arguments = opaque.safe_arguments(expression, stand_ins[:count])
            expression = relay.Call(expression.op, arguments, expression.attrs, None, expression.span)
        plain = isinstance(expression, relay.Call) and isinstance(expression.op, tvm.ir.Op)
        captured = dict(zip(sources[count:], stand_ins[count:], strict=True))
        return HostCall(opaque.substitute(expression, captured), tuple(variables), self.module, plain)


def graph_type(declared: Any) -> Type:
    if isinstance(declared, relay.TupleType):
        return tuple(map(graph_type, declared.fields))
    if not isinstance(declared, relay.TensorType) or not is_plain(declared.dtype):
        return None
    shape = tuple(n.value if isinstance(n, tvm.tir.IntImm) else lifting.UNKNOWN for n in declared.shape)
    return None if 0 in shape else TensorType(shape, str(declared.dtype))


def _name(expression: Any) -> str:
    """Frontends put the name of the framework's node in the span. The parser puts a file and a line there."""
    span = expression.span
    return str(span.source_name.name) if span is not None and span.source_name and not span.line else ""


def _python(value: Any) -> Any:
    if isinstance(value, tvm.ir.Array):
        return tuple(map(_python, value))
    if isinstance(value, tvm.tir.IntImm | tvm.tir.FloatImm):
        return value.value
    return str(value) if isinstance(value, str) else value
