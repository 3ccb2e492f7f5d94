"""The part of lifting that is the same for both hosts: a stock call goes to its rule, or stays opaque."""

from __future__ import annotations

import itertools
import re
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from relayq.errors import RelayqError
from relayq.graph import Graph, LayerInfo, Node, TensorType, compose
from relayq.graph import build as b
from relayq.graph.conditions import needed_by, open_size, read_with_conditions
from relayq.graph.ops import evaluate
from relayq.graph.rules import Declined, Rule
from relayq.graph.sizes import Symbol, is_open
from relayq.graph.usual_sizes import LENGTH, new_symbol, with_fitting_sizes
from relayq.graph.verify import Form, gives
from relayq.hosts import encoding

Value = Any
"""A node, or a tuple of values. Among a call's arguments, also a number."""

Type = TensorType | tuple["Type", ...] | None
"""None is anything but a tensor of a known rank that may have elements.

Relay does not say what an open extent is, so there it is `UNKNOWN`.
"""
UNKNOWN: Any = None

Constants = tuple[Node | None, ...]
"""For each input of a node, that input if it is constant."""

FLOAT_TYPES = ("float32", "float16")
MOVABLE_TYPES = (*FLOAT_TYPES, "int8", "uint8", "int32", "int64")

_LAYER_OPS = re.compile(r"conv\dd(_transpose)?|dense|(batch_)?matmul")


@dataclass(frozen=True)
class Call:
    """A stock call as a rule sees it: `args` are nodes, and `call["axis"]` is an attribute as plain Python.

    `op` is TVM's name for the op, without Relax's "relax." prefix.
    """

    op: str
    args: tuple[Value, ...]
    type: Type
    name: str
    attrs: Any
    to_python: Callable[[Any], Any]
    precision: str = "float32"

    def __getitem__(self, name: str) -> Any:
        return self.to_python(getattr(self.attrs, name))

    def get(self, name: str, default: Any = None) -> Any:
        """An attribute that only some ops, or only one host's, have."""
        return self[name] if hasattr(self.attrs, name) else default

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the result. If the host does not know all of it, this declines the call."""
        if UNKNOWN in self.extents:
            raise Declined
        return self.extents

    @property
    def extents(self) -> tuple[int, ...]:
        """The shape of the result as far as the host knows it, with None for the rest."""
        assert isinstance(self.type, TensorType)
        return self.type.shape

    def info(self) -> LayerInfo | None:
        """The layer table's row for this call, if it is a weighted layer."""
        op = self.op.removeprefix("nn.")
        if not _LAYER_OPS.fullmatch(op):
            return None
        x, weights = self.args
        if not op.startswith("conv") and compose.is_weights(x) and not compose.is_weights(weights):
            weights = x
        if op.endswith("matmul"):
            op = "dense" if compose.is_weights(weights) and weights.rank <= 2 else "matmul"
        while weights.op in ("transpose", "cast") and op == "dense":
            weights = weights.inputs[0]
        shape = weights.shape if weights.type else ()
        return LayerInfo(op, self.name or layer_name(weights), shape, precision=self.precision)


@dataclass(frozen=True, eq=False)
class HostCall:
    """What an opaque node holds: a host expression in which `variables` stand for the node's inputs.

    `module` has the functions that it calls. `plain` means one op on tensors, with no control flow.
    """

    expression: Any
    variables: tuple[Any, ...]
    module: Any
    plain: bool
    compiled: dict[Constants, Callable[..., Any]] = field(default_factory=dict)


@dataclass(frozen=True)
class Origin:
    """The module that a graph was lifted from, and how its main function nests the results."""

    module: Any
    results: Any
    size_variables: Mapping[str, Any] = field(default_factory=dict)
    """Relax's variable for each symbol, by name."""


def opaque_compiler(
    compile_call: Callable[[HostCall, Constants], Callable[..., Any]],
) -> Callable[[Node], Callable[..., Any]]:
    """A host's `compile_opaque`, from a function whose result takes only the inputs that are not constant.

    The others are compiled in, since some ops take nothing else.
    """

    def compile_opaque(node: Node) -> Callable[..., Any]:
        call: HostCall = node.attrs["call"]
        constants = tuple(source if source.is_const else None for source in node.inputs)
        if constants not in call.compiled:
            call.compiled[constants] = _one_at_a_time(compile_call(call, constants))
        run = call.compiled[constants]
        return lambda *values: run(*(x for x, known in zip(values, constants, strict=True) if not known))

    return compile_opaque


def _one_at_a_time(function: Callable[..., Any]) -> Callable[..., Any]:
    """A host's executor has one set of buffers."""
    lock = threading.Lock()

    def locked(*arguments: Any) -> Any:
        with lock:
            return function(*arguments)

    return locked


def flatten(value: Value) -> Iterator[Any]:
    if isinstance(value, tuple):
        for item in value:
            yield from flatten(item)
    else:
        yield value


def map_value(function: Callable[[Any], Any], value: Value) -> Value:
    return tuple(map_value(function, item) for item in value) if isinstance(value, tuple) else function(value)


def layer_name(weights: Node) -> str:
    """The name of the parameter that some weights come from: "conv0" for "conv0_weight"."""
    while weights.inputs:
        weights = weights.inputs[0]
    return re.sub(r"[._/](weights?|kernel|w|W)$", "", weights.name) if weights.is_const else ""


def apply_rule(rule: Rule | None, call: Call) -> Value | None:
    """The call in primitives, or None if it must stay opaque."""
    operands = [node for node in flatten(call.args) if isinstance(node, Node)]
    types = [node.type for node in operands] + list(flatten(call.type))
    if rule is None or any(each is None or each.dtype not in rule.dtypes for each in types):
        return None
    if None in flatten(call.args):  # A symbolic number.
        return None
    if operands and operands[0].dtype == "float16":
        call = replace(call, precision="float16")
    # Where shapes do not fit, or are not TVM's, the rule has met a corner of the op that it does not cover.
    try:
        with needed_by(call.name or call.op):
            result = rule.apply(replace(call, args=map_value(_widen, call.args)))
    except b.Misfit:
        return None
    if result is None:
        return None
    nodes, declared = list(flatten(result)), list(flatten(call.type))
    if len(nodes) != len(declared) or not all(map(_agrees, nodes, declared)):
        return None
    dtypes = (each.dtype for each in flatten(call.type))
    return map_value(lambda node: b.cast(node, next(dtypes)), result)


def _agrees(node: Node, declared: TensorType) -> bool:
    """Two forms of an open extent may look different and yet be equal, so only fixed ones are compared."""
    pairs = zip(node.shape, declared.shape, strict=False)
    return node.rank == len(declared.shape) and all(n == m or m is UNKNOWN or is_open(m) for n, m in pairs)


def named_sizes(declared: Type, names: Iterator[str]) -> Type:
    """The type of an opaque result, with a new symbol for each unknown extent. Any of them may be 0."""

    def named(each: TensorType | None) -> TensorType | None:
        if each is None:
            return None
        extents = (open_size(Symbol(next(names), LENGTH, low=0)) if n is UNKNOWN else n for n in each.shape)
        return replace(each, shape=tuple(extents))

    return map_value(named, declared)


def lifted(read: Callable[[], Graph]) -> Graph:
    return with_fitting_sizes(read_with_conditions(read))


def _widen(operand: Any) -> Any:
    half = isinstance(operand, Node) and operand.dtype == "float16"
    return b.cast(operand, "float32") if half else operand


def opaque(host_call: HostCall, inputs: Sequence[Node], result: Type, call: Call | None = None) -> Value:
    """An opaque node, taken apart into `item` nodes if its result is a tuple."""
    attrs: dict[str, Any] = {"call": host_call}
    if call:
        attrs["op"] = call.op
        if info := call.info():
            attrs["info"] = _declined(info, call)
    return unpack(Node("opaque", tuple(inputs), _tensor(result), attrs, call.name if call else ""), result)


def _declined(info: LayerInfo, call: Call) -> LayerInfo:
    data = call.args[0]
    if data.type is None or call.args[1].type is None:
        return replace(info, reason="its shape is not known")
    reason = "this form of the op is left to TVM" if data.dtype in FLOAT_TYPES else f"it runs in {data.dtype}"
    return replace(info, precision=data.dtype, reason=reason)


def unpack(node: Node, result: Type) -> Value:
    if not isinstance(result, tuple):
        return node
    return tuple(
        unpack(Node("item", (node,), _tensor(each), {"index": i}), each) for i, each in enumerate(result)
    )


def _tensor(result: Type) -> TensorType | None:
    return result if isinstance(result, TensorType) else None


def _has_open_view(node: Node) -> bool:
    return node.op != "opaque" and (node.is_open or is_open(node.attrs.get("starts")))


def _fold_opaque(graph: Graph, compile_opaque: Callable[[Node], Callable[..., Any]]) -> Graph:
    """Run the opaque ops that read only constants, so that weights made by them count as weights."""
    constant: set[Node] = set()
    results: dict[Node, Any] = {}

    def fold(_: Node, node: Node) -> Node:
        if node.op == "item" and node.inputs[0] in results:
            results[node] = results[node.inputs[0]][node.attrs["index"]]
        elif (
            node.op in ("input", "item", "arange")
            or _has_open_view(node)
            or not constant.issuperset(node.inputs)
        ):
            return node
        elif node.op != "opaque":
            constant.add(node)
        elif node.attrs["call"].plain:
            values = evaluate(Graph((), node.inputs))
            results[node] = compile_opaque(node.with_inputs(map(b.const, values)))(*values)
        if node in results and node.type:
            node = b.const(results[node], name=node.inputs[0].name if node.inputs else "")
            constant.add(node)
        return node

    return graph.rewrite(fold) if any(node.op == "opaque" for node in graph.nodes) else graph


@gives(Form.LIFTED)
def finish(
    inputs: Sequence[Node],
    results: Value,
    mod: Any,
    compile_opaque: Callable[[Node], Callable[..., Any]],
    size_variables: Mapping[str, Any] = {},
) -> Graph:
    """The graph of a main function whose body has been lifted."""
    origin = Origin(mod, map_value(lambda _: None, results), size_variables)
    graph = Graph(tuple(inputs), tuple(flatten(results)), {encoding.ORIGIN: origin})
    return _fold_opaque(encoding.read_graph_attributes(mod, _with_distinct_inputs(graph)), compile_opaque)


def _with_distinct_inputs(graph: Graph) -> Graph:
    """Inputs are fed by name, so a second "data" becomes "data_1"."""
    names, seen = {node.name for node in graph.inputs}, set()
    renamed: dict[Node, Node] = {}
    for node in graph.inputs:
        if node.name in seen:
            name = next(name for i in itertools.count(1) if (name := f"{node.name}_{i}") not in names)
            renamed[node] = replace(node, name=name)
            names.add(name)
        seen.add(node.name)
    if not renamed:
        return graph
    graph = graph.rewrite(lambda old, node: renamed.get(old, node))
    return replace(graph, inputs=tuple(renamed.get(node, node) for node in graph.inputs))


def parameter(name: str, declared: Type, params: Mapping[str, Any], variable: Any) -> Value:
    """A parameter of the main function: a constant if `params` has it, or else an input of the graph."""
    if name not in params:
        return Node("input", (), _tensor(declared), {} if _tensor(declared) else {"variable": variable}, name)
    value = to_numpy(params[name])
    if isinstance(declared, TensorType) and not _is_of_type(value, declared):
        raise RelayqError(
            f"params[{name!r}] is {value.dtype}{list(value.shape)}, but the module takes "
            f"{declared.dtype}{list(declared.shape)}. Pass the params that came with this module."
        )
    return b.const(value, name=name)


def _is_of_type(value: np.ndarray, declared: TensorType) -> bool:
    return value.dtype == declared.dtype and _agrees(b.const(value), declared)


def input_type(name: str, declared: Type, stored: TensorType | None) -> Type:
    """With a symbol for each unknown extent: the `stored` one if relayq wrote the module."""
    if not isinstance(declared, TensorType) or UNKNOWN not in declared.shape:
        return declared
    if stored and _agrees(b.placeholder(name, stored.shape), declared):
        return replace(declared, shape=stored.shape)
    rank = len(declared.shape)
    extents = (
        open_size(new_symbol(f"{name}[{axis}]", axis, rank, declared.dtype)) if n is UNKNOWN else n
        for axis, n in enumerate(declared.shape)
    )
    return replace(declared, shape=tuple(extents))


def to_numpy(value: Any) -> np.ndarray:
    return value.numpy() if hasattr(value, "numpy") else np.asarray(value)


def constant_array(tensor: Any) -> np.ndarray:
    """The data of a module's constant. Weights are large, so they are shared and not copied."""
    if str(tensor.dtype) not in ("float32", "float16", "int32") or tensor.__dlpack_device__()[0] != 1:
        return tensor.numpy()
    shared = np.from_dlpack(tensor)
    shared.flags.writeable = False
    return shared


def check_params(params: Any, names: Sequence[str]) -> Mapping[str, Any]:
    params = {} if params is None else params
    if not hasattr(params, "items"):
        raise RelayqError(f"params must be a dict of arrays by name, not {type(params).__name__}.")
    params = {str(name): value for name, value in params.items()}
    for name, count in Counter(names).items():
        if count > 1 and name in params:
            raise RelayqError(f"Several parameters are named {name!r}, so it cannot be bound. Rename them.")
    return params
