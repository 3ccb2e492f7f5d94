"""Ops that read or write at places that a tensor gives. An index out of range is an error, never a crash."""

import math

from relayq.graph import Node, compose, integers, ordering, rearrange
from relayq.graph import build as b
from relayq.graph.rules import Declined
from relayq.onnx_io.call import OnnxCall, rule

SCATTER_KINDS = {"none": "replace", "add": "sum", "mul": "product", "max": "max", "min": "min"}


def _table(call: OnnxCall) -> Node:
    """Its rows may be empty, as a detector's are for the masks that it does not have."""
    return call.tensor(0) if call.source(0).size else call.source(0)


@rule("Gather")
def gather(call: OnnxCall) -> Node:
    x, indices = _table(call), call.tensor(1)
    axis = call.attrs["axis"] % x.rank
    if indices.is_const:
        n, wanted = x.shape[axis], indices.value
        assert int(wanted.min()) >= -n and int(wanted.max()) < n, f"an index is out of the range of {n}"
        return rearrange.take(x, wanted, axis)
    y = b.gather(x, indices, axis)
    is_table = compose.is_weights(x) and x.dtype == "float32" and (x.rank, axis) == (2, 0)
    return y.with_attrs(info=call.info("embedding", x)) if is_table else y


@rule("GatherElements")
def gather_elements(call: OnnxCall) -> Node:
    return ordering.taken_along(call.tensor(0), call.tensor(1), call.attrs["axis"])


@rule("OneHot", result=2)
def one_hot(call: OnnxCall) -> Node:
    indices, (depth,), values = b.cast(call.tensor(0), "int64"), call.ints(1), call.tensor(2)
    axis, zero = call.attrs["axis"] % (indices.rank + 1), b.const(0, "int64")
    if call.opset >= 11:
        indices = b.select(integers.compare(zero, indices), b.integer("iadd", indices, depth), indices)
    spaced = b.reshape(indices, (*indices.shape[:axis], 1, *indices.shape[axis:]))
    side = integers.compare(spaced, compose.along(b.arange(0, (depth,), "int64"), axis, spaced.rank))
    off, on = (b.reshape(b.slice_axis(values, 0, i, i + 1), ()) for i in (0, 1))
    return b.select(b.elementwise("abs", side), off, on)


@rule("GatherND")
def gather_slices(call: OnnxCall) -> Node:
    x, coordinates, batch_rank = _table(call), call.tensor(1), call.attrs.get("batch_dims", 0)
    end = batch_rank + coordinates.shape[-1]
    batch, extents = x.shape[:batch_rank], x.shape[batch_rank:end]
    rows = integers.flat_index(coordinates, extents)
    if (samples := math.prod(batch)) > 1:
        within = b.reshape(rows, (samples, -1))
        rows = b.reshape(integers.element_places((samples, math.prod(extents)), within, 1), rows.shape)
    return b.gather(b.reshape(x, (math.prod(x.shape[:end]), *x.shape[end:])), rows)


def _scatter(call: OnnxCall, x: Node, indices: Node, updates: Node) -> Node:
    kind = SCATTER_KINDS.get(call.attrs.get("reduction", "none"))
    if kind is None or (kind != "replace" and call.source(0).dtype == "bool"):
        raise Declined
    return b.reshape(b.scatter(x, indices, updates, kind), call.source(0).shape)


@rule("ScatterElements", "Scatter")
def scatter_elements(call: OnnxCall) -> Node:
    x, indices, updates = map(call.tensor, range(3))
    axis = call.attrs["axis"] % x.rank
    before, after = x.shape[:axis], x.shape[axis + 1 :]
    if (indices.shape[:axis], indices.shape[axis + 1 :]) != (before, after):
        indices, before, after = integers.element_places(x.shape, indices, axis), (), ()
    shape = math.prod(before), -1, math.prod(after)
    return _scatter(call, *(b.reshape(each, shape) for each in (x, indices, updates)))


@rule("ScatterND")
def scatter_slices(call: OnnxCall) -> Node:
    x, coordinates, updates = map(call.tensor, range(3))
    depth = coordinates.shape[-1]
    rows, shape = integers.flat_index(coordinates, x.shape[:depth]), (1, -1, math.prod(x.shape[depth:]))
    return _scatter(call, b.reshape(x, shape), b.reshape(rows, (1, -1, 1)), b.reshape(updates, shape))
