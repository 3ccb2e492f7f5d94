"""Each op of a plain graph as TVM's own ops, which have nearly the same names in Relay and Relax."""

from collections.abc import Callable, Sequence
from typing import Any

import tvm

from relayq.graph import Graph, Node, Window, compose
from relayq.graph import build as b
from relayq.graph.ops import value_of
from relayq.passes.plain import in_plain_ops

_RELAY = hasattr(tvm, "relay")
_ir = tvm.relay if _RELAY else tvm.relax
_op = _ir.op

_ARITHMETIC = {"add": "add", "sub": "subtract", "mul": "multiply", "div": "divide"}
_SAME_OPERANDS = {
    **_ARITHMETIC,
    **{f"i{op}": name for op, name in _ARITHMETIC.items()},
    **{op: op for op in ("sqrt", "exp", "log", "sigmoid", "tanh", "erf", "round")},
    "max": "maximum",
    "min": "minimum",
}
_SCATTER_KINDS = {"replace": "update", "sum": "add", "product": "mul", "max": "max", "min": "min"}

_cast = _op.cast if _RELAY else _op.astype
_transpose = _op.transpose if _RELAY else _op.permute_dims


def for_stock_ops(graph: Graph) -> Graph:
    """The graph in plain ops, with each conv's weights already in the order that `stock_call` wants."""

    def rule(_: Node, node: Node) -> Node:
        if node.op != "conv" or _is_product(node):
            return node
        x, weights = node.inputs[:2]
        filters = compose.channels_first(weights)
        return Node(
            "conv", (x, b.const(value_of(filters)) if weights.is_const else filters), node.type, node.attrs
        )

    return in_plain_ops(graph).rewrite(rule)


def stock_call(node: Node, operands: Sequence[Any]) -> Any:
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
    rows = _op.reshape(x, (*sets, data.size // depth // (sets[0] if sets else 1), depth))
    matrix = _op.reshape(weights, (*sets, node.shape[-1], depth))
    if _RELAY:
        product = (_op.nn.batch_matmul if sets else _op.nn.dense)(rows, matrix, out_dtype=node.dtype)
    else:
        product = _op.matmul(rows, _transpose(matrix, (0, 2, 1) if sets else (1, 0)), node.dtype)
    return _op.reshape(product, node.shape)


def _conv(node: Node, x: Any, weights: Any, *fill: Any) -> Any:
    """Channel-first and at least 2-D, which every target has schedules for."""
    if _is_product(node):
        return _product(node, x, weights)
    window, rank = node.attrs["window"], max(node.rank, 4)
    added = rank - node.rank

    def with_added_axes(value: Any, shape: Sequence[int], place: int) -> Any:
        return _op.reshape(value, (*shape[:place], *[1] * added, *shape[place:])) if added else value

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
    return _op.reshape(y, node.shape) if added else y


def _slice(node: Node, x: Any) -> Any:
    starts, steps, axes = list(node.attrs["starts"]), list(node.attrs["steps"]), list(range(node.rank))
    stops = [start + n * step for start, n, step in zip(starts, node.shape, steps, strict=True)]
    stops = [
        stop if stop >= 0 else -extent - 1 for stop, extent in zip(stops, node.inputs[0].shape, strict=True)
    ]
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


_RULES: dict[str, Callable[..., Any]] = {
    "select": lambda _, condition, x, y: _op.where(_op.greater(condition, _ir.const(0, "float32")), x, y),
    "icompare": _compare,
    "abs": lambda _, x: _op.maximum(x, _op.negative(x)),  # TVM's C backend has no absolute value.
    "cast": lambda node, x: _cast(x, node.dtype),
    "reshape": lambda node, x: _op.reshape(x, node.shape),
    "transpose": lambda node, x: _transpose(x, node.attrs["axes"]),
    "slice": _slice,
    "broadcast": lambda node, x: _op.broadcast_to(x, node.shape),
    "pad": _pad,
    "concat": lambda node, *pieces: (_op.concatenate if _RELAY else _op.concat)(pieces, node.attrs["axis"]),
    "gather": lambda node, x, indices: _op.take(x, indices, node.attrs["axis"], mode="clip"),
    "scatter": _scatter,
    "reduce": lambda node, x: getattr(_op, node.attrs["kind"])(x, node.attrs["axes"], keepdims=True),
    "conv": _conv,
}
