"""Each op of a plain graph as TVM's own ops, which have nearly the same names in Relay and Relax."""

from collections.abc import Callable, Sequence
from typing import Any

import tvm

from relayq.errors import RelayqError
from relayq.graph import Graph, Node, Window, compose
from relayq.graph import build as b
from relayq.graph.ops import value_of
from relayq.graph.sizes import is_open, sizes_in
from relayq.passes.plain import in_plain_ops

_RELAY = hasattr(tvm, "relay")
_ir = tvm.relay if _RELAY else tvm.relax
_op = _ir.op

_ARITHMETIC = {"add": "add", "sub": "subtract", "mul": "multiply", "div": "divide"}
_SAME_OPERANDS = {
    **_ARITHMETIC,
    **{f"i{op}": name for op, name in _ARITHMETIC.items()},
    **{op: op for op in ("sqrt", "exp", "log", "sin", "cos", "sigmoid", "tanh", "erf", "round")},
    "max": "maximum",
    "min": "minimum",
}
_SCATTER_KINDS = {"replace": "update", "sum": "add", "product": "mul", "max": "max", "min": "min"}

_cast = _op.cast if _RELAY else _op.astype
_transpose = _op.transpose if _RELAY else _op.permute_dims


def for_stock_ops(graph: Graph) -> Graph:
    """The graph in plain ops, with each conv's weights already in the order that `stock_call` wants."""

    def rule(_: Node, node: Node) -> Node:
        if node.op == "counted":
            raise RelayqError("A size in this model depends on its data. Build it for a CPU or CUDA.")
        if node.op == "broadcast" and node.is_open:
            return _spread_by_inputs(node, graph.inputs)
        if node.op != "conv" or _is_product(node):
            return node
        x, weights = node.inputs[:2]
        filters = compose.channels_first(weights)
        return Node(
            "conv", (x, b.const(value_of(filters)) if weights.is_const else filters), node.type, node.attrs
        )

    return in_plain_ops(graph).rewrite(rule)


def _open_sizes_error() -> RelayqError:
    return RelayqError(
        "Only relayq's own kernels can take this model's open sizes. Fix them, or build for a CPU or CUDA."
    )


def _reshape(x: Any, old: Sequence[int], new: Sequence[int]) -> Any:
    """Relay takes 0 for an extent that stays, and -1 for one other."""
    kept = [0 if is_open(n) and tuple(old[axis : axis + 1]) == (n,) else n for axis, n in enumerate(new)]
    if sum(map(is_open, kept)) > 1:
        raise _open_sizes_error()
    shape = [-1 if is_open(n) else n for n in kept]
    return _op.reshape(x, shape if _RELAY or not is_open(new) else _in_relax_variables(x, shape))


def _in_relax_variables(x: Any, shape: Sequence[int]) -> Any:
    """Relax works those out only for an operand that is bound already."""
    builder = _ir.BlockBuilder()
    with builder.testing_scope([]):
        return builder.normalize(_op.reshape(builder.normalize(x), shape)).ty.shape


def _spread_by_inputs(node: Node, inputs: Sequence[Node]) -> Node:
    """A broadcast to open extents.

    A line of an input that has such an extent selects the value, either way.
    """
    (x,) = node.inputs
    for axis, extent in enumerate(node.shape):
        if is_open(extent) and x.shape[axis] != extent:
            carrier = next((each for each in inputs if each.type and extent in each.shape), None)
            if carrier is None:
                raise _open_sizes_error()
            along = carrier.shape.index(extent)
            line = b.strided_slice(carrier, [slice(None if i == along else 1) for i in range(carrier.rank)])
            x = b.select(compose.along(b.cast(line, "float32"), axis, node.rank), x, x)
    return b.broadcast(x, node.shape)


def _broadcast(node: Node, x: Any) -> Any:
    if not node.is_open:
        return _op.broadcast_to(x, node.shape)
    grown = [1 if n == m else m for n, m in zip(node.inputs[0].shape, node.shape, strict=True)]
    return _op.multiply(x, _op.ones(grown, node.dtype))


def stock_call(node: Node, operands: Sequence[Any]) -> Any:
    if (
        any(sizes_in({name: value for name, value in node.attrs.items() if name != "info"}))
        or node.op == "arange"
    ):
        raise _open_sizes_error()
    if node.op in _SAME_OPERANDS:
        return getattr(_op, _SAME_OPERANDS[node.op])(*operands)
    return _RULES[node.op](node, *operands)


def _is_product(conv: Node) -> bool:
    """Whether it is a dense layer or a matmul, and not what a backend should see as a convolution."""
    x, weights = conv.inputs[:2]
    is_pointwise = conv.attrs["window"] == Window.of([1] * (x.rank - 2)) and conv.attrs["groups"] == 1
    is_named_conv = bool(conv.info and conv.info.op.startswith("conv"))
    return is_pointwise and (weights.rank > x.rank or x.rank == 2 or not is_named_conv)


def _product(node: Node, x: Any, weights: Any) -> Any:
    data, filters = node.inputs[:2]
    sets, depth = filters.shape[: -data.rank], data.shape[-1]
    rows = _reshape(x, data.shape, (*sets, data.size // depth // (sets[0] if sets else 1), depth))
    matrix = _reshape(weights, filters.shape, (*sets, node.shape[-1], depth))
    if _RELAY:
        product = (_op.nn.batch_matmul if sets else _op.nn.dense)(rows, matrix, out_dtype=node.dtype)
    else:
        product = _op.matmul(rows, _transpose(matrix, (0, 2, 1) if sets else (1, 0)), node.dtype)
    return _reshape(product, sets, node.shape)


def _conv(node: Node, x: Any, weights: Any, *fill: Any) -> Any:
    """Channel-first and at least 2-D, which every target has schedules for."""
    if _is_product(node):
        return _product(node, x, weights)
    window, rank = node.attrs["window"], max(node.rank, 4)
    added = rank - node.rank

    def with_added_axes(value: Any, shape: Sequence[int], place: int) -> Any:
        return _reshape(value, shape, (*shape[:place], *[1] * added, *shape[place:])) if added else value

    data, filters = node.inputs
    options = {
        "strides": (1,) * added + window.strides,
        "dilation": (1,) * added + window.dilation,
        "padding": [sides[end] for end in (0, 1) for sides in ((0, 0),) * added + window.padding],
        "groups": node.attrs["groups"],
        "out_dtype": node.dtype,
    }
    if _RELAY:
        options |= {"channels": node.shape[-1], "kernel_size": (1,) * added + window.size}
    x = _transpose(with_added_axes(x, data.shape, 1), (0, rank - 1, *range(1, rank - 1)))
    y = getattr(_op.nn, f"conv{rank - 2}d")(x, with_added_axes(weights, filters.shape, 2), **options)
    y = _transpose(y, (0, *range(2, rank), 1))
    return _reshape(y, node.shape[:1], node.shape) if added else y


def _slice(node: Node, x: Any) -> Any:
    cuts = []
    for axis, extent in enumerate(node.inputs[0].shape):
        start, step, count = node.attrs["starts"][axis], node.attrs["steps"][axis], node.shape[axis]
        if (start, step, count) != (0, 1, extent):
            stop = start + count * step
            cuts.append((axis, start, stop if stop >= 0 else -extent - 1, step))
    if any(map(is_open, cuts)):
        raise _open_sizes_error()
    if not cuts:
        return x
    axes, starts, stops, steps = map(list, zip(*cuts, strict=True))
    return _op.strided_slice(x, begin=starts, end=stops, strides=steps, axes=axes)


def _pad(node: Node, x: Any, fill: Any) -> Any:
    padding = node.attrs["padding"]
    if _RELAY:
        return _op.nn.pad(x, padding, fill)
    return _op.nn.pad(x, [n for sides in padding for n in sides], pad_value=node.inputs[1].value.item())


def _compare(node: Node, x: Any, y: Any) -> Any:
    return _op.subtract(_cast(_op.greater(x, y), "float32"), _cast(_op.less(x, y), "float32"))


def _scatter(node: Node, x: Any, indices: Any, updates: Any) -> Any:
    spread = _op.broadcast_to(indices, node.inputs[2].shape)
    return _op.scatter_elements(x, spread, updates, 1, _SCATTER_KINDS[node.attrs["kind"]])


def _routine(node: Node, x: Any, *others: Any) -> Any:
    match node.attrs["kind"]:
        case "running_sum":
            return _op.cumsum(x, 1)
        case "running_product":
            return _op.cumprod(x, 1)
        case "largest":
            return _op.topk(x, node.shape[1], 1, "indices", dtype="int32")
    raise RelayqError(
        "Only relayq's own kernels draw random numbers and run loops. Build this model for a CPU or CUDA."
    )


_RULES: dict[str, Callable[..., Any]] = {
    "routine": _routine,
    "select": lambda _, condition, x, y: _op.where(_op.greater(condition, _ir.const(0, "float32")), x, y),
    "icompare": _compare,
    "abs": lambda _, x: _op.maximum(x, _op.negative(x)),  # TVM's C backend has no absolute value.
    "cast": lambda node, x: _cast(x, node.dtype),
    "reshape": lambda node, x: _reshape(x, node.inputs[0].shape, node.shape),
    "transpose": lambda node, x: _transpose(x, node.attrs["axes"]),
    "slice": _slice,
    "broadcast": _broadcast,
    "pad": _pad,
    "concat": lambda node, *pieces: (_op.concatenate if _RELAY else _op.concat)(pieces, node.attrs["axis"]),
    "gather": lambda node, x, indices: _op.take(x, indices, node.attrs["axis"], mode="clip"),
    "scatter": _scatter,
    "reduce": lambda node, x: getattr(_op, node.attrs["kind"])(x, node.attrs["axes"], keepdims=True),
    "conv": _conv,
}
