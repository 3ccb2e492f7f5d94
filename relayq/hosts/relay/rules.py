"""Rules for the stock ops that only Relay has, or spells in its own way."""

import numpy as np

from relayq.graph import Node, compose, integers, rearrange
from relayq.graph import build as b
from relayq.graph.rules import Declined
from relayq.graph.sizes import is_open
from relayq.hosts.lifting import FLOAT_TYPES, Call
from relayq.hosts.rules import movement, rule
from relayq.hosts.rules.movement import moves
from relayq.hosts.rules.table import channels_last, relayout, spatially


@rule("nn.dense", "nn.matmul", "nn.batch_matmul")
def matmul(call: Call) -> Node:
    x, y = call.args
    if call.get("transpose_a"):
        x = compose.move_axis(x, -1, -2)
    if call.get("transpose_b", True):
        y = compose.move_axis(y, -1, -2)
    return compose.matmul(x, y, call.info())


@rule("nn.bias_add", dtypes=(*FLOAT_TYPES, "int32"))
def bias_add(call: Call) -> Node:
    x, bias = call.args
    apply = b.elementwise if x.dtype == "float32" else integers.binary
    return apply("add", x, compose.along(bias, call["axis"], x.rank))


@rule("clip", dtypes=(*FLOAT_TYPES, *b.INT8_TYPES, "int32"))
def clip(call: Call) -> Node:
    """On codes, it joins the step that rounds them."""
    x, low, high = call.args[0], call["a_min"], call["a_max"]
    if x.dtype == "float32":
        return compose.clip(x, low, high)
    limits = (
        (x.attrs["low"], x.attrs["high"])
        if x.op == "quantize"
        else (np.iinfo(x.dtype).min, np.iinfo(x.dtype).max)
    )
    low, high = (int(np.clip(end, *limits)) for end in (low, high))
    if x.op == "quantize":
        return x.with_attrs(low=low, high=high)
    if (
        x.op == "cast" and x.inputs[0].dtype == "float32"
    ):  # As in PyTorch's modules, which requantize to int32.
        return compose.clip(x.inputs[0], low, high)
    return integers.binary("max", integers.binary("min", x, b.const(high, x.dtype)), b.const(low, x.dtype))


@rule("hardswish")
def hard_swish(call: Call) -> Node:
    return compose.hard_swish(call.args[0])


@rule("nn.l2_normalize")
def l2_normalize(call: Call) -> Node:
    x = call.args[0]
    squares = b.reduce("sum", b.mul(x, x), call["axis"] or range(x.rank))
    return b.div(x, b.elementwise("sqrt", b.maximum(squares, call["eps"])))


@moves("strided_slice")
def strided_slice(call: Call) -> Node:
    steps = (call["strides"] or ()) if call["slice_mode"] == "end" else ()
    ends = call["end"] if call["slice_mode"] == "end" else ()
    return movement.sliced(call, call["axes"] or range(call.args[0].rank), call["begin"], steps, ends)


@moves("slice_like")
def slice_like(call: Call) -> Node:
    return movement.sliced(call, (), (), ())


@moves("nn.pad")
def pad(call: Call) -> Node:
    x, fill = call.args
    return rearrange.pad(x, call["pad_width"], call["pad_mode"], b.cast(b.reshape(fill, ()), x.dtype))


@moves("nn.mirror_pad")
def mirror_pad(call: Call) -> Node:
    return rearrange.pad(call.args[0], call["pad_width"], call["mode"].lower())


@moves("layout_transform")
def layout_transform(call: Call) -> Node:
    source, destination = call["src_layout"], call["dst_layout"]
    if not (channels_last(source + destination)):
        raise Declined
    return relayout(call.args[0], source, destination)


@moves("image.resize1d", "image.resize2d", "image.resize3d", "nn.upsampling", "nn.upsampling3d")
def resize(call: Call) -> Node:
    coordinates = call.get("coordinate_transformation_mode", "asymmetric")
    coordinates = "align_corners" if call.get("align_corners") else coordinates
    rounding = movement.rounding_of(call, coordinates)
    if call.op == "image.resize2d" and coordinates == "asymmetric" and rounding != "floor":
        # Along an axis that grows by a whole factor, TVM repeats each pixel however it was asked to round.
        whole = {
            m % n == 0 for n, m in zip(call.args[0].shape, call.extents, strict=True) if m not in (n, None)
        }
        if any(is_open(n) and m is not None for n, m in zip(call.args[0].shape, call.extents, strict=True)):
            raise Declined
        if len(whole) > 1:
            raise Declined
        rounding = "floor" if True in whole else rounding
    return movement.resized(call, coordinates, "round_prefer_ceil" if rounding == "round" else rounding)


@moves("nn.depth_to_space")
def depth_to_space(call: Call) -> Node:
    return spatially(
        call, lambda x: rearrange.depth_to_space(x, call["block_size"], call["mode"]), call["layout"]
    )


@moves("nn.space_to_depth")
def space_to_depth(call: Call) -> Node:
    return spatially(call, lambda x: rearrange.space_to_depth(x, call["block_size"]), call["layout"])
