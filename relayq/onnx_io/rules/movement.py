"""Ops that only move data, of any type that kernels can hold."""

import itertools
import math
from fractions import Fraction

import numpy as np
from onnx import numpy_helper

from relayq.graph import Node, compose, integers, rearrange
from relayq.graph import build as b
from relayq.graph.conditions import require_at_least
from relayq.graph.resize import COORDINATES, resize
from relayq.graph.rules import Declined
from relayq.graph.sizes import LARGEST, ceil_div, is_open, most
from relayq.onnx_io.call import OnnxCall, narrowed, rule
from relayq.onnx_io.shape_arithmetic import as_objects


@rule("Identity", "Dropout", result=None)
def identity(call: OnnxCall) -> Node:
    call.only_first_output()
    if any(call.ints(2)):  # Dropout's training mode
        raise Declined
    return call.source(0)


@rule("Shape", result=None, always=True)
def shape_of(call: OnnxCall) -> Node:
    extents = call.source(0).shape[call.attrs.get("start") : call.attrs.get("end")]
    return call.context.sizes_as_tensor(as_objects(extents), "int64")


@rule("Size", result=None)
def size_of(call: OnnxCall) -> Node:
    return call.context.sizes_as_tensor(as_objects([call.source(0).size]).reshape(()), "int64")


@rule("ConstantOfShape", result=None)
def constant_of_shape(call: OnnxCall) -> Node:
    given = call.attrs.get("value")
    value = b.const(0, "float32") if given is None else b.const(numpy_helper.to_array(given).reshape(()))
    return narrowed(b.broadcast(call.context.widen(value), call.extents(0)), value.dtype)


@rule("Range")
def steps(call: OnnxCall) -> Node:
    dtype = call.source(0).dtype
    if dtype not in ("float32", "int32", "int64"):
        raise Declined
    try:
        start, count, delta = _whole_steps(call)
    except Declined:
        return _steps_by_data(call)
    if delta == 1:
        return b.arange(start, (count,), dtype)
    distances = b.integer("imul", b.arange(0, (count,), "int64"), delta)
    return b.cast(b.integer("iadd", distances, start), dtype)


def _whole_steps(call: OnnxCall) -> tuple[int, int, int]:
    """The start, the count and the step of a range between open sizes."""
    values = [call.context.known(call.source(i)).item() for i in range(3)]
    if any(isinstance(x, float) and x % 1 for x in values) or is_open(values[2]):
        raise Declined
    (start,), (limit,), (delta,) = map(call.ints, range(3))
    return start, most(ceil_div(limit - start, delta), 0), delta


def _steps_by_data(call: OnnxCall) -> Node:
    start, limit, delta = (b.reshape(call.tensor(i), ()) for i in range(3))
    if start.dtype == "float32":
        apply, count = b.elementwise, compose.ceiling(b.div(b.sub(limit, start), delta))
    else:
        apply = integers.binary  # type: ignore[assignment]
        count = apply("sub", b.const(0, start.dtype), apply("floor_div", apply("sub", start, limit), delta))
    numbers = b.arange(0, (call.context.count(apply("max", count, b.const(0, start.dtype))),), start.dtype)
    return apply("add", apply("mul", numbers, delta), start)


@rule("Trilu")
def triangle(call: OnnxCall) -> Node:
    x, (diagonal,) = call.tensor(0), call.ints(1) or [0]
    rows, columns = x.shape[-2:]
    edge = b.reshape(b.arange(diagonal, (rows,), "int64"), (rows, 1))
    side = integers.compare(b.arange(0, (columns,), "int64"), edge)
    return b.select(b.mul(side, -1.0 if call.attrs["upper"] else 1.0), b.const(0, x.dtype), x)


@rule("Reshape")
def reshape(call: OnnxCall) -> Node:
    x = call.tensor(0)
    return b.reshape(x, [n or x.shape[axis] for axis, n in enumerate(call.extents(1, "shape"))])


@rule("Flatten")
def flatten(call: OnnxCall) -> Node:
    x = call.tensor(0)
    return b.reshape(x, (math.prod(x.shape[: call.attrs["axis"]]), -1))


@rule("Squeeze")
def squeeze(call: OnnxCall) -> Node:
    x = call.tensor(0)
    axes = [axis % x.rank for axis in call.ints(1, "axes")]
    for extent in filter(is_open, () if axes else x.shape):  # At 1 it would go, and change the rank.
        require_at_least(extent, 2)
    dropped = axes or [axis for axis, n in enumerate(x.shape) if n == 1]
    return b.reshape(x, [n for axis, n in enumerate(x.shape) if axis not in dropped])


@rule("Unsqueeze")
def unsqueeze(call: OnnxCall) -> Node:
    x = call.tensor(0)
    axes, extents = tuple(call.ints(1, "axes")), iter(x.shape)
    added = np.expand_dims(np.empty((0,) * x.rank), axes).shape
    return b.reshape(x, [n or next(extents) for n in added])


@rule("Transpose")
def transpose(call: OnnxCall) -> Node:
    x = call.tensor(0)
    return b.transpose(x, call.attrs.get("perm", range(x.rank)[::-1]))


@rule("Expand")
def expand(call: OnnxCall) -> Node:
    return b.broadcast(call.tensor(0), call.extents(1))


@rule("Tile")
def tile(call: OnnxCall) -> Node:
    return rearrange.tile(call.tensor(0), call.extents(1))


@rule("Concat")
def concat(call: OnnxCall) -> Node:
    pieces = [call.tensor(i) for i in range(len(call.sources)) if call.source(i).size]
    axis = call.attrs.get("axis", 1) % pieces[0].rank
    others = {piece.shape[:axis] + piece.shape[axis + 1 :] for piece in pieces}
    assert len(others) == 1 or any(map(is_open, others)), "the pieces differ on another axis"
    return b.concat(pieces, axis)


@rule("Split")
def split(call: OnnxCall) -> list[Node]:
    x, axis = call.tensor(0), call.attrs.get("axis", 0)
    parts = len(call.wanted)
    lengths = call.ints(1, "split") or [ceil_div(x.shape[axis], parts)] * parts
    edges = itertools.pairwise([0, *itertools.accumulate(lengths)])
    return [b.slice_axis(x, axis, start, stop) for start, stop in edges]


@rule("Slice")
def strided_slice(call: OnnxCall) -> Node:
    try:
        x, starts, ends = call.tensor(0), call.ints(1, "starts"), call.ints(2, "ends")
    except Declined:
        return _slice_by_data(call)
    axes, steps = call.ints(3, "axes") or range(len(starts)), call.ints(4) or [1] * len(starts)
    slices = [slice(None)] * x.rank
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        if is_open(x.shape[axis]):  # Exporters write the largest integers for "all the way".
            is_whole = not is_open(end) and end * step >= LARGEST * abs(step)
            slices[axis] = slice(start, None if is_whole else end, step)
        else:
            slices[axis] = slice(most(start, -x.shape[axis]), end, step)
    return b.strided_slice(x, slices)


def _slice_by_data(call: OnnxCall) -> Node:
    x, pairs = call.tensor(0), [b.cast(call.tensor(i), "int64") for i in (1, 2)]
    if set(call.ints(4)) - {1}:
        raise Declined
    zero = b.const(0, "int64")

    def clamped(ends: Node, i: int, extent: int) -> Node:
        end = b.window_of(ends, 0, i, 1)
        counted = b.select(integers.compare(zero, end), b.integer("iadd", end, extent), end)
        return integers.binary("min", integers.binary("max", counted, zero), b.as_node(extent, "int64"))

    for i, axis in enumerate(call.ints(3) or range(pairs[0].size)):
        start, end = (clamped(each, i, x.shape[axis]) for each in pairs)
        count = call.context.count(integers.binary("max", b.integer("isub", end, start), zero), x.shape[axis])
        x = b.gather(x, b.integer("iadd", b.arange(0, (count,), "int64"), start), axis)
    return x


@rule("Pad")
def pad(call: OnnxCall) -> Node:
    x, amounts = call.tensor(0), call.ints(1, "pads")
    axes = call.ints(3) or range(x.rank)
    sides = np.zeros((x.rank, 2), object)
    sides[list(axes)] = as_objects(amounts).reshape(2, -1).T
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
    spatial = x.rank > 2 and all(
        scales.get(axis, 1) == 1 and sizes.get(axis) in (None, x.shape[axis]) for axis in (0, 1)
    )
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
    if x.is_open or is_open(call.ints(3)):
        return _open_resize_factors(call, {axis: x.shape[axis] for axis in axes}, modern)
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


def _open_resize_factors(
    call: OnnxCall, old: dict[int, int], modern: bool
) -> tuple[dict[int, float], dict[int, int]]:
    """There are no scales if the node gives the extents."""
    if sizes := call.ints(3):
        if call.attrs.get("keep_aspect_ratio_policy", "stretch") != "stretch":
            raise Declined
        return {}, dict(zip(old, sizes, strict=True))
    scales = dict(
        zip(old, np.asarray(call.constant(2 if modern else 1, "scales"), "float32").tolist(), strict=True)
    )
    # As the fraction that it stands for: in float32, 0.7 times 10 is 7.
    ratios = {axis: Fraction(scale).limit_denominator(1000) for axis, scale in scales.items()}
    return scales, {axis: n * ratios[axis].numerator // ratios[axis].denominator for axis, n in old.items()}
