"""The model's inputs, with a size or a symbol for each dimension."""

import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx

from relayq.errors import RelayqError
from relayq.graph import Node
from relayq.graph import build as b
from relayq.graph.conditions import open_size
from relayq.graph.node import is_plain
from relayq.graph.sizes import is_open
from relayq.graph.usual_sizes import new_symbol
from relayq.onnx_io.protos import bodies
from relayq.shapes import Bounds, Constant, extent

Shapes = Mapping[str, Any]
Extent = int | Bounds
Dims = list[int | str]

_BATCH = re.compile(r"batch|^(n|b|bs)$", re.IGNORECASE)
_LENGTH = re.compile(r"seq|len|time|step|frame|token|^t$", re.IGNORECASE)


def placeholders(graph: onnx.GraphProto, shapes: Shapes | None) -> list[Node]:
    """`shapes` holds whole shapes by input, or sizes by symbol. A symbol has one size in all inputs.

    What it does not fix stays open, except that a batch is 1 if nothing else is open.
    """
    if not isinstance(shapes, Mapping | None):
        raise RelayqError(
            f"shapes must map input names to shapes, as in {{'input': (1, 3)}}, not {shapes!r}."
        )
    inputs, wanted = _inputs(graph), _wanted(graph, shapes)
    inputs = {name: value for name, value in inputs.items() if name in wanted}
    may_be_empty = _only_joined(graph, wanted) | _declared_empty(inputs)
    symbols: dict[str, int] = {}
    nodes = []
    for name, value in inputs.items():
        dtype = onnx.helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type).name
        if not is_plain(dtype):
            raise RelayqError(f"Input {name!r} is {dtype}, which a module cannot take. Export it as float32.")
        for axis, (dim, size) in enumerate(wanted[name]):
            if isinstance(size, Bounds) and dim not in symbols:
                low = int(dim not in may_be_empty) if size.low is None else size.low
                symbols[dim] = open_size(new_symbol(dim, axis, len(wanted[name]), dtype, low, size.high))
        shape = [symbols[dim] if isinstance(size, Bounds) else size for dim, size in wanted[name]]
        nodes.append(b.placeholder(name, shape, dtype))
    return nodes


def constants(graph: onnx.GraphProto, shapes: Shapes | None) -> list[Node]:
    """The inputs for which `shapes` has a `Constant`."""
    inputs, nodes = _inputs(graph), []
    for name, given in (shapes or {}).items():
        if not isinstance(given, Constant):
            continue
        if name not in inputs:
            raise RelayqError(
                f"A constant is given for {name!r}, but the model's inputs are "
                f"{', '.join(map(repr, inputs))}."
            )
        dims, value = _declared_dims(inputs[name]), np.asarray(given.value)
        dtype = onnx.helper.tensor_dtype_to_np_dtype(inputs[name].type.tensor_type.elem_type)
        if (
            dims is not None
            and all(isinstance(n, int) for n in dims)
            and math.prod(map(int, dims)) == value.size
        ):
            value = value.reshape(list(map(int, dims)))
        has_shape = dims is None or (
            len(dims) == value.ndim
            and all(isinstance(n, str) or n == m for n, m in zip(dims, value.shape, strict=True))
        )
        has_type = value.dtype.kind in "biuf" and (
            dtype.kind == "f" or np.array_equal(value.astype(dtype), value)
        )
        if not (has_shape and has_type):
            raise RelayqError(
                f"Input {name!r} is {dtype}{_show(dims or [])}, so it cannot be {given.value!r}."
            )
        nodes.append(b.const(value, dtype.name, name))
    return nodes


def _wanted(graph: onnx.GraphProto, shapes: Shapes | None) -> dict[str, list[tuple[str, Extent]]]:
    """For each axis of each input, a name and what it is to be."""
    bound = {node.name for node in constants(graph, shapes)}
    declared = {name: _declared_dims(value) for name, value in _inputs(graph).items() if name not in bound}
    given = {name: _checked_shape(name, shape) for name, shape in (shapes or {}).items() if name not in bound}
    by_symbol = _symbol_sizes(declared, given)
    wanted: dict[str, list[tuple[str, Extent]]] = {}
    batches, unsaid = set[str](), set[str]()
    for name, dims in declared.items():
        if dims is None and name not in given:
            raise RelayqError(
                f"Input {name!r} has no shape in the model. Give it one: --shape {name}=1,3,..."
            )
        wanted[name] = []
        for axis, dim in enumerate(["?"] * len(given[name]) if dims is None else dims):
            label = dim if isinstance(dim, str) and dim != "?" else f"{name}[{axis}]"
            size = given[name][axis] if name in given else dim if isinstance(dim, int) else by_symbol.get(dim)
            if size is None:
                (batches if axis == _batch_axis(dims or []) else unsaid).add(label)
            wanted[name].append((label, size or Bounds()))
    if any(
        isinstance(size, Bounds) and dim not in batches - unsaid
        for axes in wanted.values()
        for dim, size in axes
    ):
        return wanted
    return {
        name: [(dim, 1 if dim in batches else size) for dim, size in axes] for name, axes in wanted.items()
    }


def _only_joined(graph: onnx.GraphProto, wanted: Mapping[str, Sequence[tuple[str, Extent]]]) -> set[str]:
    """The dimensions along which inputs are only joined to others, as a past is."""
    joined, others, nodes = set[str](), set[str](), list(_with_inner_nodes(graph))
    for name, axes in wanted.items():
        readers = [node for node in nodes if name in node.input and node.op_type != "Shape"]
        along = {_joining_axis(node, len(axes)) for node in readers}
        for axis, (dim, _) in enumerate(axes):
            (joined if along == {axis} else others).add(dim)
    return joined - others


def _with_inner_nodes(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    for node in graph.node:
        yield node
        for body in bodies(node):
            yield from _with_inner_nodes(body)


def _joining_axis(node: onnx.NodeProto, rank: int) -> int | None:
    if node.op_type == "Concat":
        return int(onnx.helper.get_node_attr_value(node, "axis") % rank)
    is_fused_attention = node.op_type.endswith("Attention") and rank > 3
    return rank - 2 if is_fused_attention else None


def _declared_empty(inputs: Mapping[str, onnx.ValueInfoProto]) -> set[str]:
    """Some exporters write 0 for "any size", so such a dimension is open too."""
    return {
        f"{name}[{axis}]"
        for name, value in inputs.items()
        for axis, dim in enumerate(value.type.tensor_type.shape.dim)
        if dim.HasField("dim_value") and not dim.dim_value
    }


def check_left_open(graph: onnx.GraphProto, shapes: Shapes | None, inputs: Sequence[Node]) -> None:
    """Refuse bounds for a size of which the model turned out to take only one value."""
    wanted = _wanted(graph, shapes)
    for node in inputs:
        for (dim, size), found in zip(wanted[node.name], node.shape, strict=True):
            if isinstance(size, Bounds) and size != Bounds() and not is_open(found):
                raise RelayqError(
                    f"The model's own ops need {dim} to be {found}, so it cannot stay open. Fix it."
                )


def changed_batches(graph: onnx.GraphProto, inputs: Sequence[Node]) -> dict[str, int]:
    """The first extent that the model fixes, for each input that was given another."""
    declared = {name: _declared_dims(value) for name, value in _inputs(graph).items()}
    firsts = {node: dims[0] for node in inputs if (dims := declared[node.name])}
    return {node.name: n for node, n in firsts.items() if isinstance(n, int) and n != node.shape[0]}


def batch_symbol(graph: onnx.GraphProto) -> str | None:
    """The name of the first axis, if in every input that is a symbolic batch."""
    declared = [_declared_dims(value) for value in _inputs(graph).values()]
    firsts = [dims[0] for dims in declared if dims and _batch_axis(dims) == 0 and isinstance(dims[0], str)]
    return firsts[0].replace("?", "batch") if firsts and len(firsts) == len(declared) else None


def _inputs(graph: onnx.GraphProto) -> dict[str, onnx.ValueInfoProto]:
    """Older models list their weights among the inputs."""
    weights = {tensor.name for tensor in graph.initializer}
    return {value.name: value for value in graph.input if value.name not in weights}


def _declared_dims(value: onnx.ValueInfoProto) -> Dims | None:
    """A size or a symbol for each axis, where "?" has no name. None if not even the rank is known."""
    tensor = value.type.tensor_type
    if tensor.elem_type in (onnx.TensorProto.UNDEFINED, onnx.TensorProto.STRING):
        raise RelayqError(f"Input {value.name!r} is not a tensor of numbers. Export the model with tensors.")
    if not tensor.HasField("shape"):
        return None
    return [dim.dim_value if dim.dim_value > 0 else dim.dim_param or "?" for dim in tensor.shape.dim]


def _checked_shape(name: str, shape: Any) -> list[Extent]:
    is_one = isinstance(shape, str | range | Bounds) or not isinstance(shape, Iterable)
    extents = list(map(extent, [shape] if is_one else shape))
    if None in extents:
        raise RelayqError(
            f"The shape of {name!r} must be positive integers or bounds such as '1..64', not {shape!r}."
        )
    return list(filter(None, extents))


def _symbol_sizes(
    declared: Mapping[str, Dims | None], given: Mapping[str, Sequence[Extent]]
) -> dict[str, Extent]:
    symbols = {dim for dims in declared.values() for dim in dims or () if isinstance(dim, str)} - {"?"}
    sizes: dict[str, Extent] = {}
    for name, shape in given.items():
        if name not in declared and name not in symbols:
            known = ", ".join(map(repr, declared))
            raise RelayqError(f"A shape is given for {name!r}, but the model's inputs are {known}.")
        dims = declared.get(name, [name])
        if dims is None:
            continue
        # A fixed batch may change: older exporters wrote 1 there whatever the model could take.
        fixed = [(dim, n) for dim, n in zip(dims[1:], shape[1:], strict=False) if isinstance(dim, int)]
        if len(dims) != len(shape) or any(dim != n for dim, n in fixed):
            raise RelayqError(f"{name!r} is {_show(dims)} in the model, so it cannot be {_show(shape)}.")
        for dim, n in zip(dims, shape, strict=True):
            if isinstance(dim, str) and dim != "?":
                sizes.setdefault(dim, n)
    return sizes


def _batch_axis(dims: Dims) -> int | None:
    """The axis that is called the batch; failing that the first, unless it is called a length."""
    named = [axis for axis, dim in enumerate(dims) if _BATCH.search(str(dim))]
    if named:
        return named[0]
    return None if dims and _LENGTH.search(str(dims[0])) else 0


def _show(dims: Sequence[Extent | str]) -> str:
    return f"[{', '.join(map(str, dims))}]"
