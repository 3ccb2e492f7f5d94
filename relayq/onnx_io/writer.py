"""Write a graph of ONNX ops as a model. Ops that the reader has no rule for go back as they came."""

import itertools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import onnx
from onnx import helper, numpy_helper, version_converter

from relayq.graph import Graph, Node
from relayq.graph import build as b
from relayq.kernels.jit import compile_graph
from relayq.onnx_io.call import element_type
from relayq.onnx_io.host_import import Frontend
from relayq.onnx_io.operands import with_fusable_operands
from relayq.onnx_io.protos import dimensions, rename, static_type
from relayq.onnx_io.reader import read
from relayq.onnx_io.translate import OPSET, to_onnx_ops


class KeepAsOnnx:
    """A `Frontend` that imports nothing: the node stays opaque, and holds its model.

    The `host` runs it, and gives the types that ONNX cannot infer.
    """

    def __init__(self, host: Frontend) -> None:
        self.host = host

    def lift_onnx(self, model: onnx.ModelProto) -> Graph:
        return _kept(self.host, model)

    def onnx_ops(self) -> Collection[str]:
        return self.host.onnx_ops()

    def compile_opaque(self, node: Node) -> Callable[..., Any]:
        run = compile_graph(read(node.attrs["model"], frontend=self.host), self.host.compile_opaque)
        return lambda *arrays: tuple(run(*arrays))


def _kept(host: Frontend, model: onnx.ModelProto) -> Graph:
    inputs = []
    for value in model.graph.input:
        declared = static_type(value)
        assert declared
        inputs.append(b.placeholder(value.name, declared.shape, declared.dtype))
    call = Node("opaque", tuple(inputs), None, {"model": model})
    types = [static_type(each) for each in model.graph.output]
    if not all(types):
        types = [node.type for node in host.lift_onnx(model).outputs]
    results = (Node("item", (call,), each, {"index": i}) for i, each in enumerate(types))
    return Graph(tuple(inputs), tuple(results))


def write(graph: Graph, original: onnx.ModelProto, batch: str | None) -> onnx.ModelProto:
    """A graph `in_runtime_patterns` as a model with the inputs, outputs and metadata of `original`.

    `batch` is a symbol for the first axis of them all.
    """
    graph = with_fusable_operands(to_onnx_ops(graph))
    opsets = {entry.domain: entry.version for entry in original.opset_import if entry.domain != "ai.onnx"}
    opsets[""] = max(opsets.get("", 0), OPSET)
    output_names = [value.name for value in original.graph.output]
    writer = _ProtoWriter(graph.inputs, output_names, opsets[""])
    for node in graph.nodes:
        writer.add(node)
    for node, name in zip(graph.outputs, output_names, strict=True):
        if name not in (each.name for each in graph.inputs):
            writer.nodes.append(helper.make_node("Identity", [writer.names[node]], [name]))

    def declared(name: str, node: Node) -> onnx.ValueInfoProto:
        shape: Sequence[int | str] = [batch, *node.shape[1:]] if batch else dimensions(node.shape)
        return helper.make_tensor_value_info(name, element_type(node.dtype), shape)

    inputs = [declared(node.name, node) for node in graph.inputs]
    outputs = list(map(declared, output_names, graph.outputs))
    body = helper.make_graph(
        writer.nodes, original.graph.name or "model", inputs, outputs, writer.initializers
    )
    imports = [helper.make_opsetid(*entry) for entry in opsets.items()]
    version = helper.find_min_ir_version_for(imports, ignore_unknown=True)
    model = helper.make_model(body, opset_imports=imports, ir_version=version, producer_name="relayq")
    model.metadata_props.extend(original.metadata_props)
    return model


class _ProtoWriter:
    def __init__(self, inputs: Sequence[Node], reserved: Sequence[str], opset: int) -> None:
        self.opset = opset
        self.names = {node: node.name for node in inputs}
        self.taken = {*self.names.values(), *reserved}
        self.numbers = itertools.count()
        self.fields: dict[Node, list[str]] = {}
        self.nodes: list[onnx.NodeProto] = []
        self.initializers: list[onnx.TensorProto] = []

    def unique(self, stem: str) -> str:
        name = stem
        while name in self.taken:
            name = f"{stem}_{next(self.numbers)}"
        self.taken.add(name)
        return name

    def add(self, node: Node) -> None:
        if node.op == "item":
            self.names[node] = self.fields[node.inputs[0]][node.attrs["index"]]
        elif node.op == "opaque":
            self.fields[node] = self.inline(node.attrs["model"], node.inputs)
        elif node.is_const:
            self.names[node] = self.unique(node.name or "constant")
            self.initializers.append(numpy_helper.from_array(node.value, self.names[node]))
        elif node.op != "input":
            name = self.unique(node.name or node.op)
            self.names[node] = self.unique(f"{name}_output")
            sources = [self.names[source] for source in node.inputs]
            self.nodes.append(helper.make_node(node.op, sources, [self.names[node]], name, **node.attrs))

    def inline(self, model: onnx.ModelProto, inputs: Sequence[Node]) -> list[str]:
        graph = version_converter.convert_version(model, self.opset).graph
        own = [
            *(each.name for each in graph.initializer),
            *(name for each in graph.node for name in each.output),
        ]
        names: Mapping[str, str] = {
            **{name: self.unique(name) for name in own if name},
            **{value.name: self.names[node] for value, node in zip(graph.input, inputs, strict=True)},
        }
        for tensor in graph.initializer:
            tensor.name = names[tensor.name]
        for proto in graph.node:
            rename(proto, names)
        self.initializers += graph.initializer
        self.nodes += graph.node
        return [names[value.name] for value in graph.output]
