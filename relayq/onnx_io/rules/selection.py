"""Ops that rank elements or pick some of them, so that a result's size may depend on the data."""

import math

from relayq.graph import Node, compose, integers, ordering, rearrange, routines
from relayq.graph import build as b
from relayq.graph.conditions import require_at_least
from relayq.graph.rules import Declined
from relayq.graph.sizes import is_open, least
from relayq.onnx_io.call import OnnxCall, narrowed, rule
from relayq.onnx_io.rules.logic import is_nonzero


def _coordinates(flat: Node, shape: tuple[int, ...]) -> list[Node]:
    """In int64, along each axis, for row-major places."""
    flat, found = b.cast(flat, "int64"), []
    for extent in shape[:0:-1]:
        divisor = b.as_node(extent, "int64")
        found.append(integers.binary("mod", flat, divisor))
        flat = b.integer("idiv", flat, divisor)
    return [flat, *reversed(found)]


def _stacked(vectors: list[Node], axis: int) -> Node:
    return b.concat([b.reshape(x, (x.size, 1) if axis else (1, x.size)) for x in vectors], axis)


@rule("TopK", result=None)
def top(call: OnnxCall) -> list[Node]:
    axis = call.attrs["axis"]
    rows = compose.move_axis(call.tensor(0), axis, -1)
    (count,) = call.extents(1, "k")
    assert is_open((count, *rows.shape)) or 0 < count <= rows.shape[-1], "k is not within the axis"
    require_at_least(rows.shape[-1], count)
    places = ordering.ranked(rows, count, descending=call.attrs.get("largest", True))
    values = narrowed(ordering.taken_along(rows, places), call.source(0).dtype)
    return [compose.move_axis(x, -1, axis) for x in (values, b.cast(places, "int64"))]


@rule("NonZero", result="int64")
def nonzero(call: OnnxCall) -> Node:
    x = call.tensor(0)
    flags = x if call.source(0).dtype == "bool" else is_nonzero(b.cast(x, "float32"))
    return _stacked(_coordinates(call.context.positive_places(flags), x.shape), 0)


@rule("Compress")
def compress(call: OnnxCall) -> Node:
    x = call.tensor(0)
    x = x if "axis" in call.attrs else b.reshape(x, (x.size,))
    return b.gather(x, call.context.positive_places(call.real(1)), call.attrs.get("axis", 0))


@rule("NonMaxSuppression", result="int64")
def suppress(call: OnnxCall) -> Node:
    boxes, scores = call.real(0), call.real(1)
    first, second = (b.slice_axis(boxes, 2, start, start + 2) for start in (0, 2))
    if call.attrs["center_point_box"]:
        corners = [b.add(first, b.mul(second, half)) for half in (-0.5, 0.5)]
    else:
        corners = [b.minimum(first, second), b.maximum(first, second)]
    samples, _, count = scores.shape
    limits = [
        b.reshape(b.cast(call.tensor(position), "float32"), (1,))
        if call.has(position)
        else b.const([absent], "float32")
        for position, absent in ((3, 0), (4, -math.inf), (2, 0))
    ]
    kept = routines.suppress(
        b.conformed(b.concat(corners, 2), (samples, count, 4)), scores, b.concat(limits, 0)
    )
    if call.has(2) and call.source(2).is_const and not is_open(count):
        kept = b.window_of(kept, 2, 0, least(max(call.ints(2)[0], 1), count))
    places = call.context.positive_places(b.add(b.cast(kept, "float32"), 1.0))
    sample, label, _ = _coordinates(places, kept.shape)
    return _stacked([sample, label, b.cast(b.gather(b.reshape(kept, (kept.size,)), places), "int64")], 1)


@rule("Unique", result=None)
def unique(call: OnnxCall) -> list[Node]:
    """The slices along the axis are sorted, so that equal ones form runs."""
    x, axis = call.tensor(0), call.attrs.get("axis", 0)
    x = x if "axis" in call.attrs else b.reshape(x, (x.size,))
    count = x.shape[axis]
    rows = b.reshape(compose.move_axis(x, axis, 0), (count, -1))
    order = _in_dictionary_order(rows)
    is_first = _starts_a_run(b.gather(rows, order))
    starts = call.context.positive_places(is_first)
    firsts, runs = b.gather(order, starts), starts.size
    ends = b.window_of(b.concat([starts, b.reshape(b.as_node(count, "int32"), (1,))], 0), 0, 1, runs)
    lengths = b.integer("isub", ends, starts)
    run_of = _put_at(order, b.integer("isub", routines.running("sum", b.cast(is_first, "int32"), 0), 1))
    if not call.attrs["sorted"]:
        by_appearance = ordering.ranked(firsts, runs, descending=False)
        firsts, lengths = b.gather(firsts, by_appearance), b.gather(lengths, by_appearance)
        run_of = b.gather(_put_at(by_appearance, b.arange(0, (runs,), "int32")), run_of)
    values = narrowed(b.gather(x, firsts, axis), call.source(0).dtype)
    return [values, *(b.cast(each, "int64") for each in (firsts, run_of, lengths))]


def _in_dictionary_order(rows: Node) -> Node:
    """Each sort keeps the order of equals, so the first column, which is sorted last, counts most."""
    count, width = rows.shape
    if is_open(width) or width > 64:
        raise Declined
    order = b.arange(0, (count,), "int32")
    for column in reversed(range(width)):
        keys = b.gather(b.reshape(b.window_of(rows, 1, column, 1), (count,)), order)
        order = b.gather(order, ordering.ranked(keys, count, descending=False))
    return order


def _starts_a_run(rows: Node) -> Node:
    count = rows.shape[0]
    earlier = b.window_of(rearrange.pad(rows, [(1, 0), (0, 0)]), 0, 0, count)
    gap = b.sub(rows, earlier) if rows.dtype == "float32" else integers.compare(rows, earlier)
    differs = b.reshape(
        b.reduce("max", b.elementwise("select", b.elementwise("abs", gap), 1.0, 0.0), [1]), (count,)
    )
    return b.elementwise("select", b.arange(0, (count,), "float32"), differs, 1.0)


def _put_at(permutation: Node, values: Node) -> Node:
    places, column = (b.reshape(x, (1, x.size, 1)) for x in (permutation, values))
    return b.reshape(b.scatter(column, places, column), values.shape)
