"""Turn a simulation into the real thing: integer convs, with the arithmetic around them fused."""

from dataclasses import replace

import numpy as np

from relayq.errors import RelayqError
from relayq.graph import build as b
from relayq.graph.node import Graph, Node
from relayq.graph.verify import Form, gives
from relayq.passes.channel_order import sort_channels
from relayq.passes.commute import is_zero
from relayq.passes.fuse import fuse
from relayq.passes.packed_codes import with_packed_codes
from relayq.passes.simplify import simplify
from relayq.passes.unread import drop_unread


@gives(Form.FUSED)
def realize(graph: Graph) -> Graph:
    if any(node.op == "mark" for node in graph.nodes):
        raise RelayqError("realize() needs ranges: run calibrate() between annotate() and realize().")
    graph = simplify(_with_loose_ties(drop_unread(sort_channels(graph))))
    return fuse(simplify(graph.rewrite(lambda _, node: _realize_layer(node))))


def _with_loose_ties(graph: Graph) -> Graph:
    """Imported codes that are only added or rescaled often land halfway between steps. Sums seldom do."""
    after_sums: set[Node] = set()

    def rule(old: Node, node: Node) -> Node:
        if old.op == "conv" or (old.op != "quantize" and after_sums.intersection(old.inputs)):
            after_sums.add(old)
        is_loose = node.attrs.get("imported") and old.inputs[0] in after_sums
        return node.with_attrs(imported=False) if is_loose else node

    return graph.rewrite(rule)


def _realize_layer(node: Node) -> Node:
    info = node.info
    if node.op == "conv" and (packed := with_packed_codes(node)):
        return packed
    if node.op not in ("conv", "gather") or node.dtype != "float32" or (info and info.precision != "int8"):
        return node
    integer = _integer_conv(node) if node.op == "conv" else None
    if integer or info is None:
        return integer or node
    return node.with_attrs(
        info=replace(info, precision="float32", reason="its scales do not factor out of its sums")
    )


def _integer_conv(node: Node) -> Node | None:
    """`sum((q - z) s * (w - v) t)` is `s t (sum(q w) - sum(z w) - v sum(q - z))`, and padding is `z`."""
    (x, weights, fill), window, groups = node.inputs, node.attrs["window"], node.attrs["groups"]
    if not all(each.op == "dequantize" and each.inputs[0].dtype in b.INT8_TYPES for each in (x, weights)):
        return None
    codes, scale, zero = x.inputs
    filters, filter_scale, filter_zero = weights.inputs
    if filters.dtype == "uint8":
        filters = b.narrow(b.sub(b.cast(filters, "float32"), 128), "int8")
        filter_zero = _offset(filter_zero, -128)
    data_scale = _by_output(scale, node)
    weight_scale, weight_zero = _by_filter(filter_scale, node), _by_filter(filter_zero, node)
    if not (data_scale and weight_scale and weight_zero and is_zero(fill)):
        return None
    padding = b.narrow(zero, codes.dtype) if window.padded else b.const(0, codes.dtype)

    def centred(filters: Node, **attrs: object) -> Node | None:
        sums = b.cast(b.conv(codes, filters, window, groups, padding).with_attrs(**attrs), "float32")
        if is_zero(zero):
            return sums
        correction = _zero_correction(zero, filters, node)
        return correction and b.add(sums, correction)

    sums = centred(filters, **node.attrs)
    if sums and not is_zero(weight_zero):
        count = 1 if groups == 1 else node.shape[-1]
        totals = centred(b.const(np.ones((count, *filters.shape[1 - x.rank :]), "int8")))
        sums = totals and b.sub(sums, b.mul(totals, weight_zero))
    return sums and b.mul(b.mul(sums, data_scale), weight_scale)


def _offset(parameter: Node, amount: float) -> Node:
    return b.const(parameter.value + np.float32(amount)) if parameter.is_const else b.add(parameter, amount)


def _squeezed(parameter: Node, rank: int) -> Node:
    """With extent 1 on each axis along which a constant does not change."""
    if not parameter.is_const:
        return b.with_rank(parameter, rank)
    value = parameter.value.reshape((1,) * (rank - parameter.rank) + parameter.shape)
    for axis in range(rank):
        first = value.take([0], axis)
        value = first if (value == first).all() else value
    return b.const(value)


def _by_output(parameter: Node, conv: Node) -> Node | None:
    """A parameter of the data as one of the result, if it is the same for all terms of each sum."""
    window, groups = conv.attrs["window"], conv.attrs["groups"]
    parameter = _squeezed(parameter, conv.rank)
    if max(parameter.shape[1:-1], default=1) > 1 and (window.taps > 1 or window.padded):
        return None
    for axis, stride in enumerate(window.strides, 1):
        if stride > 1 and parameter.shape[axis] > 1:
            parameter = b.slice_axis(parameter, axis, None, None, stride)
    *pixels, channels = parameter.shape
    if channels == 1:
        return parameter
    if parameter.is_const:
        parameter = _squeezed(b.const(parameter.value.reshape(*pixels, groups, -1)), conv.rank + 1)
    else:
        parameter = b.reshape(parameter, (*pixels, groups, -1))
    if parameter.shape[-1] > 1:
        return None
    return b.reshape(b.broadcast(parameter, (*pixels, groups, conv.shape[-1] // groups)), (*pixels, -1))


def _by_filter(parameter: Node, conv: Node) -> Node | None:
    """A parameter of the weights as one of the result, if each filter has one value of it."""
    squeezed = _squeezed(parameter, conv.rank + 1)
    samples, filters, *within = squeezed.shape
    if max(within) > 1:
        return None
    shape = (samples, *[1] * (conv.rank - 2), filters)
    return b.const(squeezed.value.reshape(shape)) if squeezed.is_const else b.reshape(squeezed, shape)


def _zero_correction(zero: Node, filters: Node, conv: Node) -> Node | None:
    """What takes the share of the data's zero point out of each sum."""
    groups, depth = conv.attrs["groups"], filters.shape[-1]
    count = filters.shape[-conv.rank]
    shape = (-1, *[1] * (conv.rank - 2), count)
    # A cast of constants is folded. Dequantizing joins the kernel that sums, where a cast would be stored.
    values = b.mul(b.cast(filters, "float32"), -1.0) if filters.is_const else b.dequantize(filters, -1.0)
    factor = _by_output(zero, conv)
    if factor:
        rows = b.reshape(values, (*filters.shape[: 1 - conv.rank], -1))
        if not zero.is_const:  # At the result's size, the product is part of its layer and not another.
            factor = b.broadcast(factor, conv.shape)
        return b.mul(b.reshape(b.reduce("sum", rows, [-1]), shape), factor)
    zero = _squeezed(zero, conv.rank)
    if max(zero.shape[1:-1], default=1) > 1:
        return None
    grouped = b.reshape(values, (-1, groups, count // groups, conv.attrs["window"].taps, depth))
    products = b.mul(grouped, b.reshape(zero, (-1, groups, 1, 1, depth)))
    return b.reshape(b.reduce("sum", products, [-2, -1]), shape)
