"""From an ONNX model to a graph.

Each node is tried in this order: evaluated by ONNX if its inputs are constant, converted by its rule,
expanded if ONNX defines it as a function of other ops, and else handed to the host's own frontend, whose
version is checked against ONNX's.
"""

from __future__ import annotations

import contextlib
from collections import ChainMap
from collections.abc import Collection, Container, Iterator, Mapping, MutableMapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper

import relayq.onnx_io.rules  # noqa: F401  (fills RULES)
from relayq.errors import RelayqError
from relayq.graph import Graph, Node, routines, sizes
from relayq.graph import build as b
from relayq.graph.conditions import needed_by, read_with_conditions
from relayq.graph.counts import counted, with_counts
from relayq.graph.node import is_plain
from relayq.graph.ops import value_of
from relayq.graph.rules import Declined, Rule
from relayq.graph.usual_sizes import with_fitting_sizes
from relayq.graph.verify import Form, gives
from relayq.onnx_io import control_flow, shape_arithmetic
from relayq.onnx_io.batch import check_new_batch
from relayq.onnx_io.call import RULES, OnnxCall, narrowed
from relayq.onnx_io.files import Source, first_line, load_model, load_tensor
from relayq.onnx_io.host_import import RANDOM_OPS, Frontend, HostImporter
from relayq.onnx_io.inputs import Shapes, changed_batches, check_left_open, constants, placeholders
from relayq.onnx_io.protos import (
    attributes_of,
    domain_of,
    in_place,
    live_nodes,
    reads,
    schema_of,
)
from relayq.onnx_io.refusals import Unsupported, with_other_unknown_ops

Scope = MutableMapping[str, Node]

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
        reader = _GraphReader(model, inputs, folder, frontend, leave, dict(detached or {}))
        return _read_graph(model, inputs, constants(model.graph, shapes), reader)

    graph = with_fitting_sizes(read_with_conditions(lambda: read_with(placeholders(model.graph, shapes))))
    check_left_open(model.graph, shapes, graph.inputs)
    if changed := changed_batches(model.graph, graph.inputs):
        check_new_batch(graph, changed, read_with, frontend.compile_opaque if frontend else None)
    return graph


def _read_graph(
    model: onnx.ModelProto, inputs: Sequence[Node], bound: Sequence[Node], reader: _GraphReader
) -> Graph:
    try:
        outputs = reader.run(model.graph, {node.name: node for node in (*inputs, *bound)})
    except Unsupported as first:
        raise with_other_unknown_ops(
            first, model, reader.host.frontend.onnx_ops() if reader.host.frontend else ()
        ) from first.__cause__
    names = tuple(value.name for value in model.graph.output)
    for name, value, node in zip(names, model.graph.output, outputs, strict=True):
        if node.type is None or value.type.HasField("sequence_type"):
            raise RelayqError(f"Output {name!r} is a sequence. Export the model with tensors as its outputs.")
        if not is_plain(node.dtype):
            raise RelayqError(
                f"Output {name!r} is {node.dtype}, which a module cannot return. Export the model without it."
            )
    graph = Graph(tuple(inputs), tuple(map(reader.host.stored, outputs)), {"output_names": names})
    return with_counts(graph, list(reader.counts.values()))


class _GraphReader:
    def __init__(
        self,
        model: onnx.ModelProto,
        inputs: Sequence[Node],
        folder: Path | None,
        frontend: Frontend | None,
        leave: Collection[str],
        detached: dict[str, np.ndarray],
    ) -> None:
        self.folder, self.leave = folder, leave
        self.opsets = {domain_of(entry.domain): entry.version for entry in model.opset_import}
        self.host = HostImporter(frontend, self.opsets, model.ir_version, takes_open_sizes=not leave)
        self.detached = detached
        self.of_sizes: dict[Node, np.ndarray] = {}
        self.inputs, self.is_nested = inputs, False
        self.blocked: dict[tuple[Node, int], Any] = {}
        self.counts: dict[Node, Node] = {}
        self.found_places: dict[Node, Node] = {}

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
            except control_flow.Refused as reason:
                raise Unsupported(label, proto.op_type, str(reason)) from None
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
        constant = all(node.is_const for node in used.values()) and not proto.op_type.startswith(RANDOM_OPS)
        is_decided = proto.op_type == "If" and used[proto.input[0]].is_const
        sources, wanted = [used.get(each) for each in proto.input], [each in needed for each in proto.output]
        call = OnnxCall(
            proto.op_type, name, self.opsets.get("", 1), attributes_of(proto, schema), sources, wanted, self
        )
        if schema and any(x in self.of_sizes for x in used.values()):
            with contextlib.suppress(Declined):
                return self.on_sizes(proto, used, call.attrs)
        if proto.op_type in self.leave and not (constant or is_decided):
            return self.host.read(proto, {each: self.host.stored(x) for each, x in used.items()}, name)
        if proto.op_type in control_flow.READERS and (is_decided or not constant):
            for read_flow in control_flow.READERS[proto.op_type]:
                with contextlib.suppress(Declined), self.attempt():
                    return read_flow(call, partial(self.body, call.attrs, scope, not is_decided))
        # The evaluator computes some ops as their latest opset defines them, whichever the model has.
        by_own_opset = proto.op_type in CHANGED_MEANING
        if schema and constant and not (rule and (rule.always or by_own_opset)):
            return self.fold(proto, used)
        if rule and (results := _by_rule(rule, call)) is not None:
            return [b.const(value_of(x)) for x in results] if constant and by_own_opset else results
        if schema and constant:
            return self.fold(proto, used)
        if schema and (schema.has_function or schema.has_context_dependent_function):
            model, inputs = self.host.model_of(proto, used)
            op = [(schema.domain, schema.name)]
            body = onnx.inliner.inline_selected_functions(model, op, inline_schema_functions=True).graph
            if all(each.op_type != proto.op_type for each in body.node):
                return in_place(proto, self.run(body, inputs, name))
        return self.host.read(proto, {each: self.host.stored(x) for each, x in used.items()}, name)

    def body(
        self,
        attrs: Mapping[str, Any],
        outer: Scope,
        nests: bool,
        attribute: str,
        inputs: Sequence[Node],
        name: str,
    ) -> list[Node]:
        graph, was_nested = attrs[attribute], self.is_nested
        given = {value.name: x for value, x in zip(graph.input, inputs, strict=True)}
        self.is_nested |= nests
        try:
            return self.run(graph, ChainMap(given, outer), name)
        finally:
            self.is_nested = was_nested

    def any_input(self) -> Node:
        if not self.inputs:
            raise Declined
        return self.inputs[0]

    def count(self, value: Node, at_most: int = sizes.LARGEST) -> int:
        """The size that a tensor of one number gives at run time."""
        if value not in self.counts:
            self.counts[value] = counted(value, f"count {len(self.counts) + 1}", at_most)
        return self.counts[value].shape[0]

    @contextlib.contextmanager
    def attempt(self) -> Iterator[None]:
        """A rule that declines within it leaves no counts behind."""
        before = dict(self.counts), dict(self.found_places)
        try:
            yield
        except Declined:
            self.counts, self.found_places = before
            raise

    def positive_places(self, flags: Node) -> Node:
        """As int32, in row-major order."""
        if flags not in self.found_places:
            found = routines.places(flags)
            count = self.count(b.window_of(found, 0, flags.size, 1), flags.size)
            self.found_places[flags] = b.window_of(found, 0, 0, count)
        return self.found_places[flags]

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
        return in_place(proto, [b.const(value) for value in values])

    def apply(self, op: str, *inputs: Node, **attrs: Any) -> Node:
        """The result of a further ONNX op, for rules that are written in terms of others."""
        scope = {f"x{i}": node for i, node in enumerate(inputs)}
        return self.convert(helper.make_node(op, list(scope), ["y"], **attrs), scope, op, {"y"})[0]

    def widen(self, x: Node) -> Node:
        return self.host.widen(x)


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


def _lookup(scope: Scope, name: str) -> Node:
    if name not in scope:
        raise RelayqError(f"The model reads {name!r} before any node makes it. Export it again.")
    return scope[name]
