"""The table of ops: what kind each is, which attributes it has, and what it computes. Every pass reads it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

import numpy as np

from relayq.graph import attention, packed, recurrent, routines
from relayq.graph import reference as ref
from relayq.graph.layer import Layer
from relayq.graph.node import Graph, LayerInfo, Node, Window
from relayq.graph.sizes import Size, bind
from relayq.graph.view import View


class Kind(Enum):
    LEAF = auto()
    ELEMENTWISE = auto()  # broadcasts its inputs as NumPy does; runs in the epilogue of a kernel
    VIEW = auto()  # only renames elements, so it costs nothing when a kernel reads through it
    CORE = auto()  # the heart of a kernel; the elementwise ops after it join that kernel
    ROW = auto()  # reduces axes; along the last axis it runs inside an elementwise kernel
    BARRIER = auto()  # nothing fuses with it


@dataclass(frozen=True)
class Op:
    """`reference(node, *arrays)` defines the op. It is None if only a host or a kernel can run it.

    `attrs` has the type of each attribute that a node must have, and `optional` of each that it may have.
    """

    kind: Kind
    reference: Callable[..., np.ndarray] | None = None
    attrs: Mapping[str, Any] = field(default_factory=dict)
    optional: Mapping[str, Any] = field(default_factory=dict)


def _elementwise(function: Callable[..., Any], **optional: Any) -> Op:
    return Op(Kind.ELEMENTWISE, lambda node, *arrays: function(*arrays), optional=optional)


def _identity(**optional: Any) -> Op:
    return Op(Kind.BARRIER, lambda node, x: x, optional=optional)


Extent = int | Size
Ints = tuple[Extent, ...]
_LAYER = {"info": LayerInfo}

OPS: dict[str, Op] = {
    "input": Op(Kind.LEAF, optional={"variable": object}),
    "const": Op(Kind.LEAF, lambda node: node.value, {"value": np.ndarray}),
    # float32 arithmetic
    "add": _elementwise(np.add),
    "sub": _elementwise(np.subtract),
    "mul": _elementwise(np.multiply),
    "div": _elementwise(np.divide),
    "fma": _elementwise(ref.fma),
    "max": _elementwise(np.maximum),
    "min": _elementwise(np.minimum),
    "abs": _elementwise(np.abs),
    "sqrt": _elementwise(np.sqrt),
    "exp": _elementwise(np.exp),
    "log": _elementwise(np.log),
    "sin": _elementwise(np.sin),
    "cos": _elementwise(np.cos),
    "sigmoid": _elementwise(ref.sigmoid),
    "tanh": _elementwise(np.tanh),
    "erf": _elementwise(ref.erf),
    # SiLU and GELU without their constant factors, which fold into the arithmetic around them
    "exp2_gate": _elementwise(lambda x: x / (1 + np.exp2(x))),
    "erf_gate": _elementwise(lambda x: x * (1 + ref.erf(x)) / 2),
    # To the nearest whole number, ties to even. If it is `tolerant`, the other neighbour would do as well.
    "round": _elementwise(np.rint, tolerant=bool),
    # The condition is float32. The other two have the result's type.
    "select": _elementwise(lambda condition, a, b: np.where(condition > 0, a, b)),
    # int32 and int64 arithmetic. Division truncates.
    "iadd": _elementwise(np.add),
    "isub": _elementwise(np.subtract),
    "imul": _elementwise(np.multiply),
    "idiv": _elementwise(ref.truncated_quotient),
    # As float32: -1, 0 or 1 if the first integer is below, at or above the second.
    "icompare": _elementwise(lambda x, y: np.greater(x, y) * 1.0 - np.less(x, y)),
    # changes of type
    "cast": Op(Kind.ELEMENTWISE, lambda node, x: x.astype(node.dtype)),
    "narrow": Op(Kind.ELEMENTWISE, lambda node, x: ref.narrow(x, node.dtype)),
    # If it is `imported`, it divides and rounds to the bit as ONNX says. Otherwise a tie may go either way.
    "quantize": Op(Kind.ELEMENTWISE, ref.quantize, {"low": int, "high": int}, {"imported": bool}),
    "dequantize": Op(Kind.ELEMENTWISE, ref.dequantize),
    "reshape": Op(Kind.VIEW, lambda node, x: x.reshape(node.shape)),
    "transpose": Op(Kind.VIEW, lambda node, x: x.transpose(node.attrs["axes"]), {"axes": Ints}),
    "slice": Op(Kind.VIEW, ref.strided_slice, {"starts": Ints, "steps": Ints}),
    "broadcast": Op(Kind.VIEW, lambda node, x: np.broadcast_to(x, node.shape)),
    "strided": Op(Kind.VIEW, lambda node, x: node.attrs["view"].read(x), {"view": View}),
    "conv": Op(Kind.CORE, ref.conv, {"window": Window, "groups": int}, {**_LAYER, "firing": Ints}),
    "pool": Op(Kind.CORE, ref.pool, {"window": Window, "kind": str}),
    "pad": Op(
        Kind.CORE,
        lambda node, x, fill: ref.pad(x, node.attrs["padding"], fill),
        {"padding": tuple[Ints, ...]},
    ),
    "concat": Op(Kind.CORE, lambda node, *pieces: np.concatenate(pieces, node.attrs["axis"]), {"axis": int}),
    "gather": Op(
        Kind.CORE, lambda node, x, indices: np.take(x, indices, node.attrs["axis"]), {"axis": int}, _LAYER
    ),
    "packed_matmul": Op(Kind.CORE, packed.matmul_reference, {"packing": packed.Packing}, _LAYER),
    "packed_gather": Op(Kind.CORE, packed.gather_reference, {"packing": packed.Packing}, _LAYER),
    "reduce": Op(Kind.ROW, ref.reduce, {"kind": str, "axes": Ints}),
    "arange": Op(
        Kind.BARRIER,
        lambda node: np.arange(node.size).reshape(node.shape) + node.attrs["start"],
        {"start": Extent},
    ),
    "scatter": Op(Kind.BARRIER, ref.scatter, {"kind": str}),
    "attention": Op(Kind.BARRIER, attention.reference, {"attention": attention.Attention}, _LAYER),
    "routine": Op(Kind.BARRIER, routines.reference, {"kind": str, "seed": int}),
    # a size that depends on the data, and the identity on its last input that keeps those in the graph
    "counted": Op(Kind.BARRIER),
    "after": Op(Kind.BARRIER),
    # every step of a recurrent layer
    "scan": Op(
        Kind.BARRIER,
        lambda node, *arrays: recurrent.run(node, arrays, evaluate),
        {"cell": recurrent.Cell},
        _LAYER,
    ),
    # identities that carry a decision from one pass to the next
    "mark": _identity(required=bool, weights=bool),
    "float_begin": _identity(),
    "float_end": _identity(),
    # a fused group, and the same once a target's planner has chosen its kernel, which may take in an
    # `earlier` layer
    "layer": Op(
        Kind.BARRIER,
        lambda node, *arrays: evaluate(node.attrs["layer"].graph(), *arrays)[0],
        {"layer": Layer},
        {**_LAYER, "generator": str},
    ),
    "kernel": Op(Kind.BARRIER, None, {"kernel": object}, {**_LAYER, "earlier": LayerInfo}),
    # What relayq does not compute: an `op` as a host's `call` or with `onnx` attributes, an ONNX `model` of
    # one node, or a `numpy` function
    "opaque": Op(
        Kind.BARRIER,
        optional={**_LAYER, "call": object, "op": str, "onnx": object, "model": object, "numpy": object},
    ),
    # one field of its result
    "item": Op(Kind.BARRIER, None, {"index": int}),
}


def kind(node: Node) -> Kind:
    return OPS[node.op].kind


def evaluate_node(node: Node, *arrays: np.ndarray) -> np.ndarray:
    function = OPS[node.op].reference
    assert function is not None, f"{node} has no reference"
    with np.errstate(all="ignore"):
        return np.asarray(function(node, *arrays), node.dtype)


def evaluate(graph: Graph, *inputs: np.ndarray) -> list[np.ndarray]:
    """Run a graph in NumPy: slowly, and as the standard that kernels and passes are held to."""
    if graph.is_open:
        graph = graph.at(bind((node.shape for node in graph.inputs), map(np.shape, inputs)))
    values = dict(zip(graph.inputs, inputs, strict=True))
    for node in graph.nodes:
        if node not in values:
            values[node] = evaluate_node(node, *(values[source] for source in node.inputs))
    return [values[node] for node in graph.outputs]


def value_of(node: Node) -> np.ndarray:
    """What a node that depends on no input computes."""
    return evaluate(Graph((), (node,)))[0]
