"""Rules that swap arithmetic with data movement, so that what moves is 8-bit and the rest joins its producer.

Quantize and other arithmetic rise above the movement, and dequantize sinks below it. Each rule returns the
replacement, or None if it does not apply.
"""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from relayq.graph import build as b
from relayq.graph.node import Node, Shape, TensorType
from relayq.graph.sizes import is_open
from relayq.graph.view import reshape_groups

IsPrivate = Callable[[Node], bool]

MOVEMENT = ("reshape", "transpose", "slice", "broadcast", "pad", "pool", "concat", "gather")

# A scale that a reshape would repeat more often than this is no longer small beside its tensor.
MAX_REPEAT = 64


def _like(movement: Node, x: Node, *others: Node) -> Node:
    """The same movement on data of another dtype."""
    return replace(movement, inputs=(x, *others), type=TensorType(movement.shape, x.dtype))


def _reshape_parameter(parameter: Node, old: Shape, new: Shape) -> Node | None:
    """What broadcasts against shape `new` as `parameter` does against `old`."""
    parameter = b.with_rank(parameter, len(old))
    spread, shape = list(parameter.shape), [1] * len(new)
    for before, after in reshape_groups(old, new):
        if any(parameter.shape[axis] > 1 for axis in before):
            for axis in before:
                spread[axis] = old[axis]
            for axis in after:
                shape[axis] = new[axis]
    if math.prod(shape) > MAX_REPEAT * parameter.size or (parameter.is_const and is_open(shape)):
        return None
    return b.reshape(b.broadcast(parameter, spread), shape)


def _constant_along(parameter: Node, rank: int, axes: list[int]) -> bool:
    shape = b.with_rank(parameter, rank).shape
    return all(shape[axis] == 1 for axis in axes)


def _mixed_axes(movement: Node) -> list[int]:
    """The axes along which a slice, pad or pool does not keep each element in its place."""
    if movement.op == "pool":
        return list(range(1, movement.rank - 1))
    steps = movement.attrs.get("steps", (1,) * movement.rank)
    extents = zip(movement.inputs[0].shape, movement.shape, steps, strict=True)
    return [axis for axis, (old, new, step) in enumerate(extents) if old != new or step != 1]


def _pull(parameter: Node, movement: Node) -> Node | None:
    """A parameter of the result of `movement`, as one of its input."""
    if parameter.size == 1:
        return b.reshape(parameter, ())
    if movement.op == "reshape":
        return _reshape_parameter(parameter, movement.shape, movement.inputs[0].shape)
    if movement.op == "transpose":
        return b.transpose(b.with_rank(parameter, movement.rank), np.argsort(movement.attrs["axes"]).tolist())
    axes = _mixed_axes(movement)
    return parameter if _constant_along(parameter, movement.rank, axes) else None


def _push(parameter: Node, movement: Node) -> Node | None:
    """A parameter of the input of `movement`, as one of its result."""
    source = movement.inputs[0]
    if parameter.size == 1:
        return b.reshape(parameter, ())
    parameter = b.with_rank(parameter, source.rank)
    if movement.op == "reshape":
        return _reshape_parameter(parameter, source.shape, movement.shape)
    if movement.op == "transpose":
        return b.transpose(parameter, movement.attrs["axes"])
    if movement.op == "broadcast":
        return parameter
    if movement.op == "slice":
        ranges = zip(movement.attrs["starts"], movement.shape, movement.attrs["steps"], strict=True)
        for axis, kept in enumerate(ranges):
            if parameter.shape[axis] > 1 and kept != (0, parameter.shape[axis], 1):
                parameter = b.window_of(parameter, axis, *kept)
        return parameter
    if movement.op == "gather":
        axis, indices = movement.attrs["axis"], movement.inputs[1]
        if parameter.shape[axis] > 1:
            return b.gather(parameter, indices, axis)
        head, tail = parameter.shape[:axis], parameter.shape[axis + 1 :]
        return b.reshape(parameter, head + (1,) * indices.rank + tail)
    return parameter if _constant_along(parameter, source.rank, _mixed_axes(movement)) else None


def is_zero(node: Node) -> bool:
    return node.is_const and not node.value.any()


def _all(parameters: list[Node | None]) -> list[Node] | None:
    kept = [parameter for parameter in parameters if parameter is not None]
    return kept if len(kept) == len(parameters) else None


def hoist(node: Node, private: IsPrivate) -> Node | None:
    """`f(move(x), constants)` is `move(f(x, constants))`."""
    variables = [x for x in node.inputs if not x.is_const]
    movement = variables[0]
    if node.op == "dequantize" or not movement.inputs or any(x.shape != node.shape for x in variables):
        return None
    source = movement.inputs[0]
    if movement.op == "reshape":
        if any(x.op != "reshape" or x.inputs[0].shape != source.shape for x in variables):
            return None
    elif len(variables) > 1 or not private(movement):
        return None
    elif node.op == "quantize" and movement.op == "concat":
        return _quantize_pieces(node, movement)
    elif not _may_rise(node, movement, private):
        return None
    inputs = _all([_pull(x, movement) if x.is_const else x.inputs[0] for x in node.inputs])
    if inputs is None:
        return None
    moved = replace(node, inputs=tuple(inputs), type=TensorType(source.shape, node.dtype))
    if movement.op not in ("pad", "pool"):
        return _like(movement, moved)
    fill = movement.inputs[1]
    shape = b.common_shape(fill.shape, *(x.shape for x in inputs[1:]))
    fill = replace(moved, inputs=(fill, *inputs[1:]), type=TensorType(shape, node.dtype))
    return _like(movement, moved, fill)


def _may_rise(node: Node, movement: Node, private: IsPrivate) -> bool:
    source = movement.inputs[0]
    if movement.op == "slice":  # What the slice drops is then computed too.
        return private(source) and 2 * movement.size > source.size
    return movement.op == "transpose" or (node.op == "quantize" and _selects(movement))


def _selects(node: Node) -> bool:
    """Whether each result is one of the inputs, picked by place or by order. Increasing functions commute."""
    return node.op == "pad" or (node.op == "pool" and node.attrs["kind"] != "sum")


def _quantize_pieces(node: Node, joined: Node) -> Node:
    axis, start, pieces = joined.attrs["axis"], 0, []
    for piece in joined.inputs:
        stop = start + piece.shape[axis]
        parameters = [b.with_rank(x, node.rank) for x in node.inputs[1:]]
        parameters = [
            b.window_of(x, axis, start, piece.shape[axis]) if x.shape[axis] > 1 else x for x in parameters
        ]
        pieces.append(replace(node, inputs=(piece, *parameters), type=TensorType(piece.shape, node.dtype)))
        start = stop
    return b.concat(pieces, axis)


def sink(movement: Node) -> Node | None:
    """`move(dequantize(codes))` is `dequantize(move(codes))`."""
    source = movement.inputs[0]
    if source.op != "dequantize" or source.inputs[0].dtype not in b.INT8_TYPES:
        return None
    if movement.op == "concat":
        return _dequantize_joined(movement)
    codes = source.inputs[0]
    parameters = _all([_push(parameter, movement) for parameter in source.inputs[1:]])
    if parameters is None:
        return None
    scale, zero = parameters
    if movement.op not in ("pad", "pool"):
        return b.dequantize(_like(movement, codes, *movement.inputs[1:]), scale, zero)
    fill, kind = movement.inputs[1], movement.attrs.get("kind")
    if is_zero(fill):
        fill = b.narrow(zero, codes.dtype)
    elif fill.is_const and np.isinf(fill.value).all() and kind in ("max", "min"):
        fill = b.const(b.neutral(kind, codes.dtype), codes.dtype)
    else:
        return None
    if kind == "sum":
        window = movement.attrs["window"]
        return b.dequantize(b.pool(kind, codes, window, fill), scale, b.mul(zero, window.taps))
    if kind and source.inputs[1].is_const and (source.inputs[1].value <= 0).any():
        return None  # The largest code is then not the largest value.
    return b.dequantize(_like(movement, codes, fill), scale, zero)


def _dequantize_joined(joined: Node) -> Node | None:
    pieces, axis = joined.inputs, joined.attrs["axis"]
    if any(
        piece.op != "dequantize" or piece.inputs[0].dtype != pieces[0].inputs[0].dtype for piece in pieces
    ):
        return None

    def join(position: int) -> Node:
        parts = [b.with_rank(piece.inputs[position], joined.rank) for piece in pieces]
        if all(same_value(part, parts[0]) and part.shape[axis] == 1 for part in parts):
            return parts[0]
        common = [max(extents) for extents in zip(*(part.shape for part in parts), strict=True)]
        shapes = [[*common[:axis], piece.shape[axis], *common[axis + 1 :]] for piece in pieces]
        return b.concat(list(map(b.broadcast, parts, shapes)), axis)

    return b.dequantize(b.concat([piece.inputs[0] for piece in pieces], axis), join(1), join(2))


def same_value(x: Node, y: Node) -> bool:
    """Whether two nodes, broadcast together, are known to be equal."""
    return x is y or (x.is_const and y.is_const and bool((x.value == y.value).all()))
