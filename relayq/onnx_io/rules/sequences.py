"""Sequences, which exporters use for Python's lists of tensors. They exist only while a model is read."""

import math
from collections.abc import Iterable

from relayq.graph import Node
from relayq.graph import build as b
from relayq.onnx_io.call import OnnxCall, rule


def _sequence(tensors: Iterable[Node]) -> Node:
    return Node("sequence", tuple(tensors), None)


@rule("SequenceConstruct", "SequenceEmpty", result=None, always=True)
def construct(call: OnnxCall) -> Node:
    return _sequence(map(call.source, range(len(call.sources))))


@rule("SequenceInsert", result=None)
def insert(call: OnnxCall) -> Node:
    tensors = list(call.source(0).inputs)
    (position,) = call.ints(2) or [len(tensors)]
    tensors.insert(position, call.source(1))
    return _sequence(tensors)


@rule("SequenceAt", result=None)
def pick(call: OnnxCall) -> Node:
    return call.source(0).inputs[call.ints(1)[0]]


@rule("SequenceLength", result=None)
def length(call: OnnxCall) -> Node:
    return b.const(len(call.source(0).inputs), "int64")


@rule("SplitToSequence", result=None, always=True)
def split(call: OnnxCall) -> Node:
    x, axis, given = call.source(0), call.attrs["axis"], call.constant(1)
    extent, lengths = x.shape[axis], call.ints(1) or [1]
    if given is None or not given.ndim:
        lengths *= math.ceil(extent / lengths[0])
    pieces, start = [], 0
    for size in lengths:
        indices = b.const(range(start, min(start + size, extent)), "int64")
        piece = call.context.apply("Gather", x, indices, axis=axis)
        if given is None and not call.attrs["keepdims"]:
            piece = call.context.apply("Gather", piece, b.const(0, "int64"), axis=axis)
        pieces.append(piece)
        start += size
    return _sequence(pieces)


@rule("ConcatFromSequence", result=None)
def join(call: OnnxCall) -> Node:
    tensors, axis = call.source(0).inputs, call.attrs["axis"]
    if call.attrs["new_axis"]:
        shape = list(tensors[0].shape)
        shape.insert(axis % (len(shape) + 1), 1)
        tensors = tuple(call.context.apply("Reshape", each, b.const(shape, "int64")) for each in tensors)
    return call.context.apply("Concat", *tensors, axis=axis)
