"""Ops that only move data, of any type that kernels can hold."""

import itertools
import math

import numpy as np

from relayq.graph import Node, compose, rearrange
from relayq.graph import build as b
from relayq.graph.resize import COORDINATES, resize
from relayq.graph.rules import Declined
from relayq.onnx_io.call import OnnxCall, rule


@rule("Identity", "Dropout", result=None)
def identity(call: OnnxCall) -> Node:
    call.only_first_output()
    if any(call.ints(2)):  # Dropout's training mode
        raise Declined
    return call.source(0)


@rule("Shape", result=None, always=True)
def shape_of(call: OnnxCall) -> Node:
    return b.const(call.source(0).shape[call.attrs.get("start") : call.attrs.get("end")], "int64")


@rule("Size", result=None)
def size_of(call: OnnxCall) -> Node:
    return b.const(call.source(0).size, "int64")


@rule("Reshape")
def reshape(call: OnnxCall) -> Node:
    x = call.tensor(0)
    return b.reshape(x, [n or x.shape[axis] for axis, n in enumerate(call.ints(1, "shape"))])


@rule("Flatten")
def flatten(call: OnnxCall) -> Node:
    x = call.tensor(0)
    return b.reshape(x, (math.prod(x.shape[: call.attrs["axis"]]), -1))


@rule("Squeeze")
def squeeze(call: OnnxCall) -> Node:
    x = call.tensor(0)
    axes = tuple(call.ints(1, "axes"))
    return b.reshape(x, np.squeeze(np.broadcast_to(0, x.shape), axes or None).shape)


@rule("Unsqueeze")
def unsqueeze(call: OnnxCall) -> Node:
    x = call.tensor(0)
    return b.reshape(x, np.expand_dims(np.broadcast_to(0, x.shape), call.ints(1, "axes")).shape)


@rule("Transpose")
def transpose(call: OnnxCall) -> Node:
    x = call.tensor(0)
    return b.transpose(x, call.attrs.get("perm", range(x.rank)[::-1]))


@rule("Expand")
def expand(call: OnnxCall) -> Node:
    return b.broadcast(call.tensor(0), call.ints(1))


@rule("Tile")
def tile(call: OnnxCall) -> Node:
    return rearrange.tile(call.tensor(0), call.ints(1))


@rule("Concat")
def concat(call: OnnxCall) -> Node:
    pieces = [call.tensor(i) for i in range(len(call.sources)) if call.source(i).size]
    axis = call.attrs.get("axis", 1) % pieces[0].rank
    others = {piece.shape[:axis] + piece.shape[axis + 1 :] for piece in pieces}
    assert len(others) == 1, "the pieces differ on another axis"
    return b.concat(pieces, axis)


@rule("Split")
def split(call: OnnxCall) -> list[Node]:
    x, axis = call.tensor(0), call.attrs.get("axis", 0)
    parts = len(call.wanted)
    lengths = call.ints(1, "split") or [math.ceil(x.shape[axis] / parts)] * parts
    edges = itertools.pairwise([0, *itertools.accumulate(lengths)])
    return [b.slice_axis(x, axis, start, stop) for start, stop in edges]


@rule("Slice")
def strided_slice(call: OnnxCall) -> Node:
    x, starts, ends = call.tensor(0), call.ints(1, "starts"), call.ints(2, "ends")
    axes, steps = call.ints(3, "axes") or range(len(starts)), call.ints(4) or [1] * len(starts)
    slices = [slice(None)] * x.rank
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        slices[axis] = slice(max(start, -x.shape[axis]), end, step)
    return b.strided_slice(x, slices)


@rule("Pad")
def pad(call: OnnxCall) -> Node:
    x, amounts = call.tensor(0), call.ints(1, "pads")
    axes = call.ints(3) or range(x.rank)
    sides = np.zeros((x.rank, 2), "int64")
    sides[list(axes)] = np.reshape(amounts, (2, -1)).T
    fill = b.reshape(call.tensor(2), ()) if call.has(2) else call.attrs.get("value", 0)
    return rearrange.pad(x, sides, call.attrs["mode"], fill)


@rule("DepthToSpace", "SpaceToDepth")
def move_blocks(call: OnnxCall) -> Node:
    move = rearrange.depth_to_space if call.op == "DepthToSpace" else rearrange.space_to_depth
    x = compose.channels_last(call.tensor(0))
    return compose.channels_first(move(x, call.attrs["blocksize"], call.attrs.get("mode", "DCR")))


@rule("Resize", "Upsample")
def resample(call: OnnxCall) -> Node:
    attrs, modern = call.attrs, call.op == "Resize" and call.opset >= 11
    method = attrs["mode"].removeprefix("bi")
    coordinates = attrs.get("coordinate_transformation_mode", "asymmetric")
    if coordinates not in COORDINATES:
        raise Declined
    x = call.tensor(0) if method == "nearest" else call.real(0)
    scales, sizes = _resize_factors(call, x, modern)
    spatial = x.rank > 2 and all(scales.get(axis, 1) == 1 for axis in (0, 1))
    if spatial:
        x = compose.channels_last(x)
        sizes = {axis - 1: n for axis, n in sizes.items() if axis > 1}
        scales = {axis - 1: scale for axis, scale in scales.items() if axis > 1}
    if modern:
        options = attrs["cubic_coeff_a"], attrs["exclude_outside"], attrs.get("antialias", False)
        x = resize(x, sizes, method, coordinates, attrs["nearest_mode"], scales, *options)
    else:  # Nearest takes the ceiling along an axis that shrinks, and the floor along one that grows.
        for rounding, shrinks in (("ceil", True), ("floor", False)):
            some = {axis: n for axis, n in sizes.items() if (scales[axis] < 1) == shrinks}
            x = resize(x, some, method, coordinates, rounding, scales)
    return compose.channels_first(x) if spatial else x


def _resize_factors(call: OnnxCall, x: Node, modern: bool) -> tuple[dict[int, float], dict[int, int]]:
    """The scale and the new extent of each axis, of which the node gives one or the other."""
    axes = [axis % x.rank for axis in call.attrs.get("axes", range(x.rank))]
    old = np.array([x.shape[axis] for axis in axes], "float32")
    if sizes := call.ints(3):
        scales, new = np.divide(sizes, old, dtype="float64"), np.array(sizes)
        if (policy := call.attrs.get("keep_aspect_ratio_policy", "stretch")) != "stretch":
            scales[:] = scales.min() if policy == "not_larger" else scales.max()
            new = np.floor(scales * old + 0.5)
    else:
        scales = np.asarray(call.constant(2 if modern else 1, "scales"), "float32")
        new = np.floor(scales * old)
    return dict(zip(axes, scales.tolist(), strict=True)), dict(zip(axes, map(int, new), strict=True))
