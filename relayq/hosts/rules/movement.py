"""Ops that only move data. Where the result's shape says what the attributes do, the rules read that."""

import itertools
from collections.abc import Sequence
from functools import partial

import numpy as np

from relayq.graph import LayerInfo, Node, compose, rearrange
from relayq.graph import build as b
from relayq.graph.open_resize import repeated
from relayq.graph.resize import COORDINATES, pick, resize
from relayq.graph.rules import Declined
from relayq.graph.sizes import Size, bounds, is_open
from relayq.hosts.lifting import FLOAT_TYPES, MOVABLE_TYPES, UNKNOWN, Call, flatten, layer_name
from relayq.hosts.rules.table import rule, spatial_axes, spatially

moves = partial(rule, dtypes=MOVABLE_TYPES)


@moves("reshape", "reshape_like", "contrib_reverse_reshape", "squeeze", "expand_dims", "flatten")
@moves("nn.batch_flatten", "copy", "annotation.stop_fusion")
def reshape(call: Call) -> Node:
    x = call.args[0]
    if call.op == "reshape_like" and not any(
        call.get(end) for end in ("lhs_begin", "lhs_end", "rhs_begin", "rhs_end")
    ):
        return b.reshape(x, call.args[1].shape)
    return b.reshape(x, _reshaped(call, x))


def _reshaped(call: Call, x: Node) -> Sequence[int]:
    """The shape of a reshape's result, with what the host does not know of it filled in."""
    unknown = [axis for axis, n in enumerate(call.extents) if n is UNKNOWN]
    if call.op == "reshape" and unknown and min(wanted := call["newshape"]) >= -1:
        return [n or x.shape[axis] for axis, n in enumerate(wanted)]
    if call.op == "nn.batch_flatten":
        return x.shape[0], -1
    opened = iter([-1] if len(unknown) == 1 else filter(is_open, x.shape))
    keeps_axes = "reshape" not in call.op and len(unknown) == sum(map(is_open, x.shape))
    return (
        [next(opened) if n is UNKNOWN else n for n in call.extents]
        if keeps_axes or len(unknown) == 1
        else call.shape
    )


def _result_shape(call: Call) -> Sequence[int]:
    """An op whose name ends in "like" takes it from an operand."""
    return call.args[call.op == "broadcast_to_like"].shape if call.op.endswith("_like") else call.shape


@moves("transpose", "permute_dims")
def transpose(call: Call) -> Node:
    x = call.args[0]
    return b.transpose(x, call["axes"] or range(x.rank)[::-1])


@moves("broadcast_to", "broadcast_to_like")
def broadcast(call: Call) -> Node:
    return b.broadcast(call.args[0], _result_shape(call))


@moves("zeros", "zeros_like", "ones", "ones_like")
def filled(call: Call) -> Node:
    return compose.filled(_result_shape(call), np.float32(call.op.startswith("ones")))


@moves("full", "full_like")
def full(call: Call) -> Node:
    fill = call.args[-1]
    if not (isinstance(fill, Node)):
        raise Declined
    return b.broadcast(b.reshape(fill, ()), _result_shape(call))


@moves("concatenate", "concat")
def concat(call: Call) -> Node:
    return b.concat(call.args[0], call["axis"] or 0)


@moves("stack")
def stack(call: Call) -> Node:
    axis = (call["axis"] or 0) % len(call.extents)
    return b.concat([b.reshape(x, (*x.shape[:axis], 1, *x.shape[axis:])) for x in call.args[0]], axis)


@moves("split")
def split(call: Call) -> tuple[Node, ...]:
    x, axis = call.args[0], call["axis"]
    lengths = [piece.shape[axis] for piece in flatten(call.type)]
    if UNKNOWN in lengths:
        raise Declined
    edges = itertools.pairwise([0, *itertools.accumulate(lengths)])
    return tuple(b.slice_axis(x, axis, start, stop) for start, stop in edges)


def sliced(
    call: Call, axes: Sequence[int], starts: Sequence[int], steps: Sequence[int], ends: Sequence[int] = ()
) -> Node:
    """A strided slice. Its ends follow from the shape of the result, where the host knows that."""
    x = call.args[0]
    if not all(isinstance(number, int | Size) for number in (*axes, *starts, *steps)):
        raise Declined
    for axis, start, step, end in itertools.zip_longest(axes, starts, steps, ends):
        x = b.slice_axis(x, axis, start, end if call.extents[axis] is UNKNOWN else None, step or 1)
    return b.strided_slice(x, [slice(n) for n in (call.extents if ends else call.shape)])


@moves("reverse", "flip")
def flip(call: Call) -> Node:
    return b.slice_axis(call.args[0], call["axis"], None, None, -1)


@moves("tile")
def tile(call: Call) -> Node:
    x = b.with_rank(call.args[0], len(call.shape))
    return rearrange.tile(x, [m // n for m, n in zip(call.shape, x.shape, strict=True)])


def _along_axis(call: Call) -> tuple[Node, int]:
    """The data and the axis, where no axis means that the data is flattened."""
    x, axis = call.args[0], call["axis"]
    return (b.reshape(x, (-1,)), 0) if axis is None else (x, axis % x.rank)


@moves("repeat")
def repeat(call: Call) -> Node:
    x, axis = _along_axis(call)
    if is_open(x.shape[axis]):
        return repeated(x, [call["repeats"] if i == axis else 1 for i in range(x.rank)])
    return pick(x, axis, np.arange(x.shape[axis]).repeat(call["repeats"]))


@moves("take")
def take(call: Call) -> Node:
    (x, axis), indices, mode = _along_axis(call), b.as_node(call.args[1], "int64"), call["mode"]
    if call.get("batch_dims") or indices.dtype in FLOAT_TYPES:
        raise Declined
    n = x.shape[axis]
    if indices.is_const and mode != "nan" and not is_open(n):
        return rearrange.take(x, indices.value.clip(0, n - 1) if mode == "clip" else indices.value % n, axis)
    if mode not in ("clip", "fast") or bounds(n)[0] > 2**24:
        raise Declined
    if mode == "clip":  # To the primitive, a negative index counts from the end. float32 holds these exactly.
        indices = b.cast(compose.clip(b.cast(indices, "float32"), 0, n - 1), "int32")
    y = b.gather(x, indices, axis)
    if compose.is_weights(x) and x.dtype == "float32" and (x.rank, axis) == (2, 0):
        return y.with_attrs(info=LayerInfo("embedding", call.name or layer_name(x), x.shape))
    return y


def resized(call: Call, coordinates: str, rounding: str) -> Node:
    layout = call["layout"]
    method = call["method"].removeprefix("bi").removeprefix("tri").removesuffix("_neighbor")
    if coordinates not in COORDINATES or (method != "nearest" and call.args[0].dtype != "float32"):
        raise Declined

    cubic = call.get("cubic_alpha", -0.5), call.get("cubic_exclude", False)

    def resample(x: Node) -> Node:
        sizes = {i: call.extents[layout.index(axis)] for i, axis in enumerate(spatial_axes(layout), 1)}
        for i, axis in enumerate(spatial_axes(layout), 1):
            if sizes[i] is UNKNOWN:
                factor = call.get(f"scale_{axis.lower()}")
                if not factor or factor % 1:
                    raise Declined
                sizes[i] = x.shape[i] * int(factor)
        return resize(x, sizes, method, coordinates, rounding, None, *cubic)

    return spatially(call, resample, layout)


def rounding_of(call: Call, coordinates: str) -> str:
    return call.get("rounding_method") or ("round" if coordinates == "align_corners" else "floor")
