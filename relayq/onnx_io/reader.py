"""From an ONNX model to a graph.

Each node is tried in this order: evaluated by ONNX if its inputs are constant, converted by its rule,
expanded if ONNX defines it as a function of other ops, and else handed to the host's own frontend, whose
version is checked against ONNX's.
"""

from __future__ import annotations

import contextlib
from collections import ChainMap
from collections.abc import Callable, Collection, Container, Mapping, MutableMapping, Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import onnx
from onnx import helper, numpy_helper

import relayq.onnx_io.rules  # noqa: F401  (fills RULES)
from relayq.errors import RelayqError
from relayq.graph import Graph, Node, sizes
from relayq.graph import build as b
from relayq.graph.conditions import needed_by, read_with_conditions
from relayq.graph.node import is_plain
from relayq.graph.ops import value_of
from relayq.graph.rules import Declined, Rule
from relayq.graph.usual_sizes import with_fitting_sizes
from relayq.graph.verify import Form, gives
from relayq.onnx_io import shape_arithmetic
from relayq.onnx_io.batch import check_new_batch
from relayq.onnx_io.call import RULES, WIDENED, OnnxCall, element_type, narrowed
from relayq.onnx_io.files import Source, first_line, load_model, load_tensor
from relayq.onnx_io.host_check import Mismatch, check_import
from relayq.onnx_io.inputs import Shapes, changed_batches, check_left_open, placeholders
from relayq.onnx_io.protos import (
    attributes_of,
    bodies,
    dimensions,
    domain_of,
    element_types,
    live_nodes,
    reads,
    rename,
    schema_of,
    static_type,
)


class Frontend(Protocol):
    """What imports a node that has no rule here. A host is one."""

    def lift_onnx(self, model: onnx.ModelProto) -> Graph:
        """A model of one node, keeping the names of its inputs."""

    def compile_opaque(self, node: Node) -> Callable[..., Any]: ...


Scope = MutableMapping[str, Node]

RANDOM_OPS = ("Random", "Bernoulli", "Multinomial")
KEEPING_SHAPE = (
    *("Cast", "Pow", "Mod", "BitShift", "BitwiseAnd", "BitwiseOr", "BitwiseXor", "BitwiseNot"),
    *("Tan", "Asin", "Acos", "Atan", "Sinh", "Cosh", "Asinh", "Acosh", "Atanh", "Sin", "Cos", "CumSum"),
)
CHANGED_MEANING = (
    "Softmax",
    "LogSoftmax",
    "Hardmax",
    "Resize",
    "Upsample",
    "LRN",
    "LpPool",
    "PRelu",
    "GroupNormalization",
)


def read(source: Source, shapes: Shapes | None = None, frontend: Frontend | None = None) -> Graph:
    """The graph of a model, with the names of its results in `attrs["output_names"]`."""
    detached: dict[str, np.ndarray] = {}
    return read_loaded(*load_model(source, detached), shapes, frontend, detached=detached)


@gives(Form.LIFTED)
def read_loaded(
    model: onnx.ModelProto,
    folder: Path | None,
    shapes: Shapes | None,
    frontend: Frontend | None,
    leave: Collection[str] = (),
    detached: dict[str, np.ndarray] | None = None,
) -> Graph:
    """The ops in `leave` go to `frontend` although they have rules."""

    def read_with(inputs: Sequence[Node]) -> Graph:
        return _read_graph(model, inputs, _GraphReader(model, folder, frontend, leave, dict(detached or {})))

    graph = with_fitting_sizes(read_with_conditions(lambda: read_with(placeholders(model.graph, shapes))))
    check_left_open(model.graph, shapes, graph.inputs)
    if changed := changed_batches(model.graph, graph.inputs):
        check_new_batch(graph, changed, read_with, frontend.compile_opaque if frontend else None)
    return graph


def _read_graph(model: onnx.ModelProto, inputs: Sequence[Node], reader: _GraphReader) -> Graph:
    outputs = reader.run(model.graph, {node.name: node for node in inputs})
    names = tuple(value.name for value in model.graph.output)
    for name, value, node in zip(names, model.graph.output, outputs, strict=True):
        if node.type is None or value.type.HasField("sequence_type"):
            raise RelayqError(f"Output {name!r} is a sequence. Export the model with tensors as its outputs.")
        if not is_plain(node.dtype):
            raise RelayqError(
                f"Output {name!r} is {node.dtype}, which a module cannot return. Export the model without it."
            )
    return Graph(tuple(inputs), tuple(map(reader.stored, outputs)), {"output_names": names})


class _GraphReader:
    def __init__(
        self,
        model: onnx.ModelProto,
        folder: Path | None,
        frontend: Frontend | None,
        leave: Collection[str],
        detached: dict[str, np.ndarray],
    ) -> None:
        self.folder, self.frontend, self.leave = folder, frontend, leave
        self.opsets = {domain_of(entry.domain): entry.version for entry in model.opset_import}
        self.ir_version = max(model.ir_version, 4)  # before 4, initializers had to be inputs too
        self.detached = detached
        self.imported: dict[bytes, Graph] = {}
        self.widened: dict[Node, Node] = {}
        self.of_sizes: dict[Node, np.ndarray] = {}

    def run(self, graph: onnx.GraphProto, outer: Scope, name: str = "") -> list[Node]:
        """`name` is that of the node whose function `graph` is, and names the layers in it."""
        scope = ChainMap({}, outer)
        for tensor in graph.initializer:
            is_detached = tensor.name in self.detached
            value = self.detached.pop(tensor.name) if is_detached else load_tensor(tensor, self.folder)
            scope[tensor.name] = b.const(value, name=tensor.name)
        protos, needed = live_nodes(graph)
        for proto in protos:
            own = proto.name or next(filter(None, proto.output))
            label = f"{name}/{own}" if name else own
            try:
                with needed_by(f"node {label!r} ({proto.op_type})"):
                    results = self.convert(proto, scope, label, needed)
            except RelayqError:
                raise
            except Exception as error:  # ONNX's evaluator and the hosts' frontends raise all kinds
                raise _unreadable(proto, scope, label, error) from error
            scope.update(zip(proto.output, results, strict=False))
        return [_lookup(scope, value.name) for value in graph.output]

    def convert(
        self, proto: onnx.NodeProto, scope: Scope, name: str, needed: Container[str]
    ) -> Sequence[Node]:
        """The node's results in order. Those after the last one that is `needed` may be left out."""
        used = {each: _lookup(scope, each) for each in reads(proto)}
        domain = domain_of(proto.domain)
        schema = schema_of(proto.op_type, domain, self.opsets.get(domain, 1))
        rule = RULES.get(f"{domain}.{proto.op_type}" if domain else proto.op_type)
        if proto.op_type == "Constant" and proto.attribute[0].name == "value":
            return [b.const(load_tensor(proto.attribute[0].t, self.folder))]
        if proto.op_type == "If" and (condition := used[proto.input[0]]).is_const:
            branch = "then_branch" if condition.value.item() else "else_branch"
            return self.run(helper.get_node_attr_value(proto, branch), scope)
        if proto.op_type in self.leave:
            return self.through_host(proto, used, name)
        if schema and any(x in self.of_sizes for x in used.values()):
            with contextlib.suppress(Declined):
                return self.on_sizes(proto, used, attributes_of(proto, schema))
        constant = all(node.is_const for node in used.values()) and not proto.op_type.startswith(RANDOM_OPS)
        # The evaluator computes some ops as their latest opset defines them, whichever the model has.
        by_own_opset = proto.op_type in CHANGED_MEANING
        if schema and constant and not (rule and (rule.always or by_own_opset)):
            return self.fold(proto, used)
        if rule:
            sources = [used.get(each) for each in proto.input]
            attrs = attributes_of(proto, schema)
            wanted = [each in needed for each in proto.output]
            call = OnnxCall(proto.op_type, name, self.opsets.get("", 1), attrs, sources, wanted, self)
            if (results := _by_rule(rule, call)) is not None:
                return [b.const(value_of(x)) for x in results] if constant and by_own_opset else results
        if schema and constant:
            return self.fold(proto, used)
        if schema and (schema.has_function or schema.has_context_dependent_function):
            model, inputs = self.model_of(proto, used)
            op = [(schema.domain, schema.name)]
            body = onnx.inliner.inline_selected_functions(model, op, inline_schema_functions=True).graph
            if all(each.op_type != proto.op_type for each in body.node):
                return _in_place(proto, self.run(body, inputs, name))
        return self.through_host(proto, {each: self.stored(x) for each, x in used.items()}, name)

    def known(self, x: Node) -> np.ndarray:
        """The values of a constant, or of a tensor of sizes."""
        if not (x.is_const or x in self.of_sizes):
            raise Declined
        return x.value if x.is_const else self.of_sizes[x]

    def sizes_as_tensor(self, values: np.ndarray, dtype: str) -> Node:
        node = shape_arithmetic.as_tensor(values, dtype)
        if not node.is_const:
            self.of_sizes[node] = values
        return node

    def on_sizes(
        self, proto: onnx.NodeProto, used: Mapping[str, Node], attrs: Mapping[str, Any]
    ) -> list[Node]:
        """The results of an op whose inputs are all `known`."""
        names = list(filter(None, proto.input))
        if proto.op_type not in shape_arithmetic.MOVED_INPUTS:
            operands = [self.known(used[each]) for each in names]
            to = {"to": helper.tensor_dtype_to_np_dtype(attrs["to"]).name} if "to" in attrs else {}
            return [
                self.sizes_as_tensor(
                    *shape_arithmetic.computed(proto.op_type, operands, used[names[0]].dtype, {**attrs, **to})
                )
            ]
        data = list(dict.fromkeys(names[shape_arithmetic.MOVED_INPUTS[proto.op_type]]))
        if not all(x.is_const for name, x in used.items() if name not in data):
            raise Declined

        def move(numbers: list[np.ndarray]) -> list[np.ndarray]:
            stand_ins = dict(zip(data, map(b.const, numbers), strict=True))
            return [node.value for node in self.fold(proto, {**used, **stand_ins})]

        results = shape_arithmetic.moved([self.known(used[each]) for each in data], move)
        return [self.sizes_as_tensor(values, used[data[0]].dtype) for values in results]

    def fold(self, proto: onnx.NodeProto, used: Mapping[str, Node]) -> list[Node]:
        from onnx.reference import ReferenceEvaluator  # slow to import, and plain CNNs have no use for it

        inputs, outputs = (
            [helper.make_empty_tensor_value_info(each) for each in names if each]
            for names in (used, proto.output)
        )
        graph = helper.make_graph([proto], "fold", inputs, outputs)
        with np.errstate(all="ignore"):
            values = ReferenceEvaluator(graph, self.opsets).run(None, {n: x.value for n, x in used.items()})
        return _in_place(proto, [b.const(value) for value in values])

    def model_of(self, proto: onnx.NodeProto, used: Mapping[str, Node]) -> tuple[onnx.ModelProto, Scope]:
        """A model of this one node, and its inputs. Names are plain, so that like nodes give equal models."""
        names = {each: f"x{i}" for i, each in enumerate(used)}
        names.update((each, f"y{i}") for i, each in enumerate(proto.output) if each)
        node = onnx.NodeProto()
        node.CopyFrom(proto)
        node.name = node.doc_string = ""
        rename(node, names)
        inputs = {names[each]: x for each, x in used.items() if not x.is_const}
        types = {
            names[each]: helper.make_tensor_value_info(
                names[each], element_type(x.dtype), dimensions(x.shape)
            )
            for each, x in used.items()
        }
        graph = helper.make_graph(
            [node],
            "node",
            [types.pop(each) for each in inputs],
            [helper.make_empty_tensor_value_info(each) for each in node.output if each],
            [numpy_helper.from_array(x.value, names[each]) for each, x in used.items() if x.is_const],
            value_info=list(types.values()),
        )
        opsets = [helper.make_opsetid(domain, version) for domain, version in self.opsets.items()]
        model = helper.make_model(graph, opset_imports=opsets, ir_version=self.ir_version)
        return onnx.shape_inference.infer_shapes(model), inputs

    def through_host(self, proto: onnx.NodeProto, used: Mapping[str, Node], name: str) -> list[Node]:
        if self.frontend is None:
            raise RelayqError(f"Node {name!r} is a {proto.op_type} that only TVM's own frontend can import.")
        if any(x.is_open for x in used.values()):
            return self.open_through_host(proto, used, name)
        model, inputs = self.model_of(proto, used)
        declared = [static_type(value) for value in model.graph.output]
        # The frontends mix float32 constants into float16 arithmetic. A subgraph states its own types.
        if any(each and each.dtype == "float16" for each in declared) and not bodies(proto):
            wide = {each: self.widen(x) if x.dtype == "float16" else x for each, x in used.items()}
            model, inputs = self.model_of(proto, wide)
        key = model.SerializeToString()
        if key not in self.imported:
            self.imported[key] = self.import_checked(model, name)
        graph = self.imported[key].rewrite(lambda old, new: inputs[old.name] if old.op == "input" else new)
        assert len(declared) == len(graph.outputs), "TVM's frontend gives another number of results"
        results = []
        for node, wanted in zip(graph.outputs, declared, strict=True):
            assert wanted is None or wanted.size == node.size, (
                f"TVM's frontend gives a result of shape {node.shape}"
            )
            results.append(b.cast(b.reshape(node, wanted.shape), wanted.dtype) if wanted else node)
        return _in_place(proto, results)

    def open_through_host(self, proto: onnx.NodeProto, used: Mapping[str, Node], name: str) -> list[Node]:
        """Only an op that keeps its operands' shape can go: the host would not say what another gives."""
        assert self.frontend
        if proto.op_type not in KEEPING_SHAPE or self.leave:
            raise RelayqError(
                f"Node {name!r} ({proto.op_type}) cannot take open sizes in this form. Fix the sizes of the "
                "inputs with --shape (`shapes` in Python)."
            )
        shape = b.common_shape(*(x.shape for x in used.values()))
        small = {
            each: x
            if x.is_const
            else b.placeholder("", [3 if sizes.is_open(n) else n for n in x.shape], x.dtype)
            for each, x in used.items()
        }
        (checked,) = self.through_host(proto, small, name)
        model, inputs = self.model_of(proto, {each: b.conformed(x, shape) for each, x in used.items()})
        graph = self.frontend.lift_onnx(model)
        declared = [*(x.shape for x in graph.inputs), graph.outputs[0].shape]
        graph = graph.at(sizes.bind(declared, [*(inputs[x.name].shape for x in graph.inputs), shape]))
        (result,) = graph.rewrite(lambda old, new: inputs[old.name] if old.op == "input" else new).outputs
        return [b.cast(result, checked.dtype)]

    def import_checked(self, model: onnx.ModelProto, name: str) -> Graph:
        assert self.frontend
        op = model.graph.node[0].op_type

        def refusal(reason: object) -> RelayqError:
            return RelayqError(
                f"Node {name!r} ({op}) is not supported: {reason}. Export the model without it."
            )

        if op.startswith(RANDOM_OPS) or op == "Dropout":
            raise refusal(
                "it draws random numbers, and a compiled module would draw the same ones at each call"
            )
        if odd := [dtype for dtype in element_types(model.graph) if not is_plain(dtype)]:
            raise refusal(f"relayq has no arithmetic on {odd[0]}")
        try:
            graph = self.frontend.lift_onnx(model)
            if any(node.type is None for node in graph.outputs):
                raise RelayqError(
                    f"The shape that node {name!r} ({op}) returns depends on the data, and relayq "
                    "compiles fixed shapes. Cut the model before it with onnx.utils.extract_model."
                )
            if not any("model" in node.attrs for node in graph.nodes):  # unless it is still the ONNX node
                check_import(model, graph, self.frontend.lift_onnx, self.frontend.compile_opaque)
        except RelayqError:
            raise
        except Mismatch as mismatch:
            raise refusal(mismatch) from None
        except Exception as error:  # The frontends and their compilers raise all kinds.
            raise refusal("relayq has no rule for it, and TVM cannot compile it") from error
        return graph

    def apply(self, op: str, *inputs: Node, **attrs: Any) -> Node:
        """The result of a further ONNX op, for rules that are written in terms of others."""
        scope = {f"x{i}": node for i, node in enumerate(inputs)}
        return self.convert(helper.make_node(op, list(scope), ["y"], **attrs), scope, op, {"y"})[0]

    def widen(self, x: Node) -> Node:
        if x.dtype not in WIDENED:
            return x
        if x not in self.widened:
            if x.op == "cast" and x.inputs[0].dtype == "float32":
                self.widened[x] = x.inputs[0]
            elif x.is_const:
                self.widened[x] = b.const(x.value, "float32", x.name)
            else:
                self.widened[x] = self.host_cast(x, "float32") if x.dtype == "bool" else b.cast(x, "float32")
        return self.widened[x]

    def stored(self, x: Node) -> Node:
        """`x` as a host can read it: a bool that rules kept as 0 or 1 is made a real one."""
        return self.host_cast(x.inputs[0], "bool") if x.op == "cast" and x.dtype == "bool" else x

    def host_cast(self, x: Node, dtype: str) -> Node:
        cast = helper.make_node("Cast", ["x"], ["y"], to=element_type(dtype))
        return self.through_host(cast, {"x": x}, "cast")[0]


def _by_rule(rule: Rule, call: OnnxCall) -> list[Node] | None:
    if (converted := rule.apply(call)) is None:
        return None
    results = [converted] if isinstance(converted, Node) else list(converted)
    if rule.result is not None:
        dtype = rule.result if isinstance(rule.result, str) else call.source(rule.result).dtype
        results = [narrowed(node, dtype) for node in results]
    return [
        b.const(np.empty(sizes.typical(x.shape), x.dtype)) if x.type and not x.size else x for x in results
    ]


def _unreadable(proto: onnx.NodeProto, scope: Scope, name: str, cause: Exception) -> RelayqError:
    shapes = [list(scope[each].shape) for each in proto.input if each in scope and scope[each].type]
    return RelayqError(
        f"Node {name!r} ({proto.op_type}) cannot be read on inputs of shapes {shapes}: "
        f"{first_line(cause)}. Check the input shapes, or export the model without it."
    )


def _in_place(proto: onnx.NodeProto, results: Sequence[Node]) -> list[Node]:
    """One result for each of the node's outputs, from one for each that has a name."""
    by_name = dict(zip(filter(None, proto.output), results, strict=False))
    return [by_name.get(each, results[0]) for each in proto.output]


def _lookup(scope: Scope, name: str) -> Node:
    if name not in scope:
        raise RelayqError(f"The model reads {name!r} before any node makes it. Export it again.")
    return scope[name]
