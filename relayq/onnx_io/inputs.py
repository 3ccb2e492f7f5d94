"""The model's inputs, with every symbolic dimension given a size."""

import numbers
import re
from collections.abc import Iterable, Mapping, Sequence

import onnx

from relayq.errors import RelayqError
from relayq.graph import Node, Shape
from relayq.graph import build as b
from relayq.graph.node import is_plain

Shapes = Mapping[str, Sequence[int] | int]
Dims = list[int | str]

_BATCH = re.compile(r"batch|^(n|b|bs)$", re.IGNORECASE)
_LENGTH = re.compile(r"seq|len|time|step|frame|token|^t$", re.IGNORECASE)


def placeholders(graph: onnx.GraphProto, shapes: Shapes | None) -> list[Node]:
    """`shapes` holds whole shapes by input, or sizes by symbol. A symbol has one size in all inputs."""
    if not isinstance(shapes, Mapping | None):
        raise RelayqError(
            f"shapes must map input names to shapes, as in {{'input': (1, 3)}}, not {shapes!r}."
        )
    inputs = _inputs(graph)
    declared = {name: _declared_dims(value) for name, value in inputs.items()}
    given = {name: _checked_shape(name, shape) for name, shape in (shapes or {}).items()}
    sizes = _symbol_sizes(declared, given)
    nodes = []
    for name, value in inputs.items():
        shape = given[name] if name in given else _resolve(name, declared[name], sizes)
        dtype = onnx.helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type)
        if not is_plain(dtype.name):
            raise RelayqError(
                f"Input {name!r} is {dtype.name}, which a module cannot take. Export it as float32."
            )
        nodes.append(b.placeholder(name, shape, dtype.name))
    return nodes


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


def _checked_shape(name: str, shape: Sequence[int] | int) -> Shape:
    extents = list(shape) if isinstance(shape, Iterable) else [shape]
    if not all(isinstance(n, numbers.Integral) and n > 0 for n in extents):
        raise RelayqError(f"The shape of {name!r} must be positive integers, not {shape!r}.")
    return tuple(map(int, extents))


def _symbol_sizes(declared: Mapping[str, Dims | None], given: Mapping[str, Shape]) -> dict[str, int]:
    symbols = {dim for dims in declared.values() for dim in dims or () if isinstance(dim, str)} - {"?"}
    sizes: dict[str, int] = {}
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


def _resolve(name: str, dims: Dims | None, sizes: Mapping[str, int]) -> Shape:
    if dims is None:
        raise RelayqError(f"Input {name!r} has no shape in the model. Give it one: --shape {name}=1,3,...")
    batch = _batch_axis(dims)
    known = [
        sizes.get(dim, 1 if i == batch else dim) if isinstance(dim, str) else dim
        for i, dim in enumerate(dims)
    ]
    if unknown := [dim for dim in known if isinstance(dim, str)]:
        example = ",".join("N" if isinstance(dim, str) else str(dim) for dim in known)
        raise RelayqError(
            f"Input {name!r} is {_show(dims)}, and {', '.join(unknown)} needs a size. "
            f"Give it with --shape {name}={example} (`shapes` in Python)."
        )
    return tuple(map(int, known))


def _batch_axis(dims: Dims) -> int | None:
    """The axis that is called the batch; failing that the first, unless it is called a length."""
    named = [axis for axis, dim in enumerate(dims) if _BATCH.search(str(dim))]
    if named:
        return named[0]
    return None if dims and _LENGTH.search(str(dims[0])) else 0


def _show(dims: Sequence[int | str]) -> str:
    return f"[{', '.join(map(str, dims))}]"
