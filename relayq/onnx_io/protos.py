"""What the reader and the writer need to know of ONNX's nodes, their subgraphs included, and its types."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import onnx
from onnx import helper

from relayq.graph import Node, TensorType
from relayq.graph.sizes import is_open


def live_nodes(graph: onnx.GraphProto) -> tuple[list[onnx.NodeProto], set[str]]:
    """The nodes that the graph's outputs depend on, and the names of the tensors that they do."""
    needed, live = {value.name for value in graph.output}, []
    for proto in reversed(graph.node):
        if needed.intersection(proto.output):
            needed.update(reads(proto))
            live.append(proto)
    return live[::-1], needed


def bodies(proto: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [attribute.g for attribute in proto.attribute if attribute.HasField("g")]


def reads(proto: onnx.NodeProto) -> Iterator[str]:
    """The node's inputs, and what its subgraphs take from outside."""
    yield from filter(None, proto.input)
    for body in bodies(proto):
        local = {each.name for each in (*body.input, *body.initializer)}
        local.update(each for inner in body.node for each in inner.output)
        yield from (each for inner in body.node for each in reads(inner) if each not in local)


def rename(proto: onnx.NodeProto, names: Mapping[str, str]) -> None:
    proto.input[:] = [names.get(each, each) for each in proto.input]
    proto.output[:] = [names.get(each, each) for each in proto.output]
    for body in bodies(proto):
        for value in (*body.input, *body.initializer, *body.output):
            value.name = names.get(value.name, value.name)
        for inner in body.node:
            rename(inner, names)


def domain_of(name: str) -> str:
    return "" if name == "ai.onnx" else name


@functools.cache
def schema_of(op: str, domain: str, opset: int) -> Any:
    """None for an op that ONNX does not define."""
    return onnx.defs.get_schema(op, opset, domain) if onnx.defs.has(op, opset, domain) else None


def attributes_of(proto: onnx.NodeProto, schema: Any) -> dict[str, Any]:
    def text(value: Any) -> Any:
        if isinstance(value, list):
            return [text(item) for item in value]
        return value.decode() if isinstance(value, bytes) else value

    defaults = [each.default_value for each in schema.attributes.values()] if schema else []
    given = [each for each in (*defaults, *proto.attribute) if each.type]
    return {each.name: text(helper.get_attribute_value(each)) for each in given}


def static_type(value: onnx.ValueInfoProto) -> TensorType | None:
    tensor = value.type.tensor_type
    if not tensor.HasField("shape") or not all(dim.HasField("dim_value") for dim in tensor.shape.dim):
        return None
    dtype = helper.tensor_dtype_to_np_dtype(tensor.elem_type).name
    return TensorType(tuple(dim.dim_value for dim in tensor.shape.dim), dtype)


def element_types(graph: onnx.GraphProto) -> list[str]:
    """Those of the graph's inputs, initializers and outputs, where they are known."""
    codes = [value.type.tensor_type.elem_type for value in (*graph.input, *graph.output)]
    codes += [tensor.data_type for tensor in graph.initializer]
    return [helper.tensor_dtype_to_np_dtype(code).name for code in codes if code]


def dimensions(shape: Sequence[int]) -> list[int | str]:
    """As ONNX declares them: an open one by its formula."""
    return [str(n) if is_open(n) else n for n in shape]


def in_place(proto: onnx.NodeProto, results: Sequence[Node]) -> list[Node]:
    """One result for each of the node's outputs, from one for each that has a name."""
    by_name = dict(zip(filter(None, proto.output), results, strict=False))
    return [by_name.get(each, results[0]) for each in proto.output]
