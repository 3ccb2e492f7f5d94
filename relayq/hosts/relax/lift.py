"""Relax to graph."""

from collections.abc import Mapping, Sequence
from typing import Any

import tvm
from tvm import relax

from relayq.errors import RelayqError
from relayq.graph import Graph, Node, TensorType
from relayq.graph import build as b
from relayq.graph.conditions import require_equal
from relayq.graph.sizes import is_open, symbols_in
from relayq.hosts import bodies, encoding, lifting
from relayq.hosts.lifting import Call, HostCall, Value
from relayq.hosts.relax import expressions, opaque, pytorch, tir_calls
from relayq.hosts.relax.symbols import SizeReader
from relayq.hosts.rules import RULES
from relayq.passes.partition import STAGES


def lift(mod: Any, params: Any = None) -> Graph:
    if pytorch.is_program(mod):
        return pytorch.lift_program(mod, lift)
    mod = _as_module(mod)
    params = _by_name(mod["main"], params)
    return lifting.lifted(lambda: _read(mod, params))


def _read(mod: Any, params: Mapping[str, Any]) -> Graph:
    main, lifter, inputs = mod["main"], _RelaxLifter(mod), []
    for variable in main.params:
        if str(variable.name) not in params:
            lifter.sizes.define(variable.ty, is_input=True)
    for variable in main.params:
        value = lifting.parameter(str(variable.name), lifter.sizes.type(variable.ty), params, variable)
        lifter.values[variable] = value
        inputs += [] if value.is_const else [value]
        if value.is_open:
            lifter.shapes_defined_by[value] = variable.ty
    for block in main.body.blocks:
        for binding in block.bindings:
            lifter.bind(binding)
    return lifting.finish(
        inputs, lifter.value_of(main.body.body), mod, opaque.compile_opaque, lifter.sizes.variables
    )


def _as_module(mod: Any) -> Any:
    if isinstance(mod, relax.Function):
        mod = relax.transform.Normalize()(tvm.IRModule({"main": mod}))
    if not isinstance(mod, tvm.IRModule):
        raise RelayqError(f"Expected a tvm.IRModule, not {type(mod).__name__}. relayq.from_onnx makes one.")
    networks = [name for name, function in mod.functions_items() if isinstance(function, relax.Function)]
    if "main" not in mod and len(networks) == 1:  # Such as the `forward` of an `nn.Module`.
        mod = mod.clone()
        mod["main"] = mod[networks[0]]
        del mod[networks[0]]
    if "main" not in mod or not isinstance(mod["main"], relax.Function):
        raise RelayqError('The module has no Relax function named "main". Set mod["main"] to the network.')
    if not mod["main"].is_pure and relax.analysis.contains_impure_call(mod["main"].body):
        raise RelayqError("The main function has side effects, which relayq cannot reorder. Remove them.")
    if all(stage in mod for stage in STAGES):
        mod = mod.clone()
        mod["main"] = mod["main"].inline_functions({stage: mod[stage] for stage in STAGES})
        for stage in STAGES:
            del mod[stage]
    return mod


def _by_name(main: Any, params: Any) -> Mapping[str, Any]:
    """Frontends also give weights as a list for the last parameters: detached, or on the function itself."""
    names = [str(variable.name) for variable in main.params]
    if params is None:
        params = main.attrs.get("params")
    if isinstance(params, Mapping) and isinstance(params.get("main"), Sequence):
        params = params["main"]
    if isinstance(params, Sequence):
        if len(params) > len(names):
            raise RelayqError(f"params has {len(params)} arrays, but the module has {len(names)} parameters.")
        params = dict(zip(names[len(names) - len(params) :], params, strict=True))
    return lifting.check_params(params, names)


class _RelaxLifter:
    def __init__(self, mod: Any) -> None:
        self.module = mod
        self.values: dict[Any, Value] = {}
        self.sizes = SizeReader(symbols_in(encoding.stored_input_types(mod)), mod["main"].attrs)
        self.shapes_defined_by: dict[Node, Any] = {}
        self.callers = ["main"]

    def bind(self, binding: Any) -> None:
        variable, expression = binding.var, binding.value
        if isinstance(expression, relax.Var) and getattr(self.values.get(expression), "op", "") == "counted":
            value = self.values[expression]
            self.sizes.identify(variable.ty, value.shape)
        elif isinstance(binding, relax.MatchCast) and not self.is_trivial_cast(binding):
            self.sizes.define(variable.ty, is_input=False)
            value = self.opaque(binding, variable)
            first = next(lifting.flatten(value))
            self.shapes_defined_by[first] = opaque.declared_type(first)
        elif (inlined := self.inlined(expression)) is not None:
            value = inlined
        elif isinstance(expression, relax.Call):
            value = self.call(expression, variable)
        elif isinstance(expression, relax.Var | relax.Tuple) or expressions.is_tensor_constant(expression):
            value = self.value_of(expression)
        elif isinstance(expression, relax.TupleGetItem) and isinstance(
            fields := self.value_of(expression.tuple_value), tuple
        ):
            value = fields[expression.index]
        else:
            value = self.opaque(expression, variable)
        self.values[variable] = value

    def inlined(self, expression: Any) -> Value | None:
        is_call = isinstance(expression, relax.Call) and isinstance(expression.op, tvm.ir.GlobalVar)
        if not (is_call or isinstance(expression, relax.If)):
            return None
        read = (
            expression.args
            if is_call
            else [x for x in relax.analysis.free_vars(expression) if x in self.values]
        )
        operands = tuple(map(self.value_of, read))
        if not bodies.are_fixed(operands):
            return None
        if is_call:
            return self.inlined_call(expression.op.name_hint, operands)
        condition, flag = self.value_of(expression.cond), relax.Var("flag", expression.cond.ty)
        if not condition.type:
            return None
        cast = HostCall(relax.op.astype(flag, "float32"), (flag,), self.module, True)
        arms = self.body(expression.true_branch), self.body(expression.false_branch)
        as_float = TensorType(condition.shape, "float32")
        return bodies.inlined_branch(arms, operands, lambda: lifting.opaque(cast, [condition], as_float))

    def inlined_call(self, name: str, operands: tuple[Value, ...]) -> Value | None:
        function = self.module[name]
        is_plain = (
            isinstance(function, relax.Function)
            and function.is_pure
            and set(function.attrs.keys()) <= {"global_symbol"}
        )
        if (
            name in self.callers
            or not is_plain
            or not all(expressions.fixed_type(x.ty) for x in function.params)
        ):
            return None
        self.values.update(zip(function.params, operands, strict=True))
        self.callers.append(name)
        result = self.body(function.body)
        self.callers.pop()
        return bodies.inlined_call(result, operands)

    def body(self, sequence: Any) -> Value:
        """What it binds is forgotten afterwards, since it may yet be left to TVM."""
        values, shapes = dict(self.values), dict(self.shapes_defined_by)
        for block in sequence.blocks:
            for binding in block.bindings:
                self.bind(binding)
        result = self.value_of(sequence.body)
        self.values, self.shapes_defined_by = values, shapes
        return result

    def is_trivial_cast(self, binding: Any) -> bool:
        """relayq writes one after each of its own open results."""
        declared, known = self.sizes.type(binding.var.ty), self.values.get(binding.value)
        actual = known.type if isinstance(known, Node) else self.sizes.type(binding.value.ty)
        if (
            isinstance(declared, TensorType)
            and isinstance(known, Node)
            and known.is_open
            and known.op != "opaque"
        ):
            return len(declared.shape) == known.rank and all(map(require_equal, declared.shape, known.shape))
        return None not in lifting.flatten(declared) and declared == actual

    def value_of(self, expression: Any) -> Value:
        if isinstance(expression, relax.Tuple):
            return tuple(map(self.value_of, expression.fields))
        if expression not in self.values:
            if expressions.is_tensor_constant(expression) and self.sizes.type(expression.ty):
                self.values[expression] = b.const(lifting.constant_array(expression.value))
            else:
                self.values[expression] = self.opaque(expression, relax.Var("literal", expression.ty))
        return self.values[expression]

    def argument(self, expression: Any) -> Value:
        """What a rule sees. Literal numbers and shapes are plain Python, and None if they cannot be read."""
        if isinstance(expression, relax.Tuple):
            return tuple(map(self.argument, expression.fields))
        if isinstance(expression, relax.ShapeExpr):
            return tuple(map(self.argument, expression.values))
        if expression in self.values or expressions.is_tensor_constant(expression):
            return self.value_of(expression)
        return expression.value if isinstance(expression, tvm.tirx.FloatImm) else self.sizes.size(expression)

    def call(self, expression: Any, variable: Any) -> Value:
        stock = tir_calls.as_stock_call(expression, self.module)
        name = expressions.op_name(stock)
        if not name:
            return self.opaque(expression, variable)
        operands = tuple(map(self.argument, stock.args))
        if op := expressions.own_op(expression):
            return encoding.read_value(op, operands, expressions.attributes(expression))
        is_generated = str(variable.name).rstrip("0123456789") in ("lv", "gv", name.rpartition(".")[2])
        label = "" if is_generated else str(variable.name)
        call = Call(
            name.removeprefix("relax."), operands, self.sizes.type(variable.ty), label, stock.attrs, _python
        )
        value = lifting.apply_rule(RULES.get(call.op), call)
        return self.opaque(expression, variable, call) if value is None else value

    def opaque(self, expression: Any, variable: Any, call: Call | None = None) -> Value:
        """The expression with a fresh variable in place of each node that it reads."""
        body = expression.value if isinstance(expression, relax.MatchCast) else expression
        variables: dict[Node, Any] = {}

        def stand_in(value: Value, declared: Any) -> Any:
            if isinstance(value, Node):
                return variables.setdefault(value, relax.Var(f"operand{len(variables)}", declared))
            return relax.Tuple(list(map(stand_in, value, declared.fields)))

        read = [each for each in relax.analysis.free_vars(body) if each in self.values]
        body = opaque.substitute(body, {each: stand_in(self.values[each], each.ty) for each in read})
        result = self.sizes.type(variable.ty)
        types = [*lifting.flatten(result), *(node.type for node in variables)]
        if not all(each and not is_open(each.shape) for each in types):
            for node, declared in self.shapes_defined_by.items():  # It may use a size that no operand has.
                stand_in(node, declared)
        if isinstance(expression, relax.MatchCast):
            body = relax.MatchCast(relax.Var("cast", variable.ty), body, variable.ty)
        host_call = HostCall(body, tuple(variables.values()), self.module, plain=call is not None)
        return lifting.opaque(host_call, list(variables), result, call)


def _python(value: Any) -> Any:
    if isinstance(value, tvm.tirx.IntImm | tvm.tirx.FloatImm):
        return value.value
    if isinstance(value, str):
        return str(value)
    return tuple(map(_python, value)) if isinstance(value, Sequence) else value
