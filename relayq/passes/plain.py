"""A graph in the few ops that every compiler has, for targets without relayq's kernels.

Afterwards a conv has no padding but zeros and multiplies like types, a `pad` has one constant fill, indices
are in range, and `round` may break ties either way. Weights stay in 8 bits, and sums in int32.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import reduce

import numpy as np

from relayq.graph import attention, compose, integers, recurrent
from relayq.graph import build as b
from relayq.graph.node import Graph, Node, TensorType, Window
from relayq.graph.ops import Kind, kind, value_of
from relayq.graph.routines import is_routine
from relayq.graph.verify import Form, gives
from relayq.graph.view import View


@gives(Form.PLAIN)
def in_plain_ops(graph: Graph) -> Graph:
    """Plain ops cannot raise. Where a kernel would refuse a value, the float results are NaN."""
    expander = _Expander()
    plain = graph.rewrite(lambda _, node: expander.expand(node))
    faults = [*expander.faults, *(compose.is_nan(b.cast(x, "float32")) for x in _rounded_inputs(graph))]
    if not faults:
        return plain
    any_fault = reduce(b.maximum, (b.reshape(b.reduce("max", x, range(x.rank)), ()) for x in faults))
    zero_or_nan = b.elementwise("sqrt", b.mul(any_fault, -1.0))

    def poisoned(y: Node) -> Node:
        is_float = y.type and y.dtype in ("float16", "float32")
        return b.cast(b.add(b.cast(y, "float32"), zero_or_nan), y.dtype) if is_float else y

    return plain.with_outputs(map(poisoned, plain.outputs))


def _rounded_inputs(graph: Graph) -> list[Node]:
    """The float inputs that reach 8 bits with no `select` on the way, which might replace their NaNs."""
    reaching: set[Node] = set()
    for node in reversed(graph.nodes):
        ops = {step.op for step in node.attrs["layer"].program} if node.op == "layer" else {node.op}
        if (node in reaching or ops & {"narrow", "quantize"}) and not ops & {"select", "opaque"}:
            reaching.update(node.inputs)
    return [x for x in graph.inputs if x in reaching and x.dtype.startswith("float")]


class _Expander:
    """`faults` are float tensors that are positive where a value is bad."""

    def __init__(self) -> None:
        self.faults: list[Node] = []

    def expand(self, node: Node) -> Node:
        if node.op in ("mark", "float_begin", "float_end"):
            return node.inputs[0]
        if node.op == "layer":
            return self.inline(node.attrs["layer"].graph(), node.inputs, node)[0]
        if node.op == "scan":
            return self.unrolled(node)
        if node.op == "attention":
            operands = [b.placeholder("", x.shape, x.dtype) for x in node.inputs]
            spelled_out = Graph(tuple(operands), (attention.in_primitives(node.with_inputs(operands)),))
            return self.inline(spelled_out, node.inputs, node)[0]
        if is_routine(node, "branch"):
            return b.select(b.reshape(node.inputs[0], ()), *node.inputs[1:])
        if kind(node) is Kind.ELEMENTWISE:
            return b.broadcast(self.elementwise(_unbroadcast(node)), node.shape)
        if node.op in ("gather", "scatter"):
            x, indices, *updates = node.inputs
            return node.with_inputs([x, self.in_range(indices, x.shape[node.attrs.get("axis", 1)]), *updates])
        if node.op in ("packed_matmul", "packed_gather"):
            return self.unpacked(node)
        return _RULES[node.op](node) if node.op in _RULES else node

    def inline(self, graph: Graph, operands: Sequence[Node], whole: Node) -> tuple[Node, ...]:
        given = dict(zip(graph.inputs, operands, strict=True))

        def rule(old: Node, node: Node) -> Node:
            named = node.with_attrs(info=whole.info) if node.op == "conv" and whole.info else node
            return given.get(old) or self.expand(named)

        return graph.rewrite(rule).outputs

    def unrolled(self, scan: Node) -> Node:
        operands = recurrent.Operands(*scan.inputs)
        stand_ins = recurrent.Operands(*(b.placeholder("", x.shape, x.dtype) for x in operands))
        body = recurrent.step(scan.attrs["cell"], stand_ins)
        body = Graph((*body.inputs, *stand_ins), body.outputs)

        def row(x: Node, number: int) -> Node:
            return b.reshape(b.slice_axis(x, 0, number, number + 1), x.shape[1:])

        history = [row(operands.initial, i) for i in range(len(body.outputs))]
        for turn in range(scan.shape[0] - 1):
            states = history[-len(body.outputs) :]
            rows = row(operands.gates, turn), row(operands.active, turn)
            history += self.inline(body, [*rows, *states, *operands], scan)
        return b.reshape(b.concat(history, 0), scan.shape)

    def elementwise(self, node: Node) -> Node:
        if node.op == "idiv":
            x, y = node.inputs
            is_nonzero = b.elementwise("abs", b.integer("icompare", y, 0))
            self.faults.append(b.sub(1.0, is_nonzero))
            return node.with_inputs([x, b.select(is_nonzero, y, b.const(1, y.dtype))])
        return _ELEMENTWISE[node.op](node, *node.inputs) if node.op in _ELEMENTWISE else node

    def in_range(self, indices: Node, extent: int) -> Node:
        given = b.cast(indices, "int64")
        zero, last = b.const(0, "int64"), b.const(extent - 1, "int64")
        counted = b.select(integers.compare(zero, given), b.integer("iadd", given, extent), given)
        clamped = integers.binary("min", integers.binary("max", counted, zero), last)
        if indices.is_const and np.array_equal(value_of(counted), value_of(clamped)):
            return b.const(value_of(clamped), "int32")
        self.faults.append(b.elementwise("abs", integers.compare(counted, clamped)))
        return b.cast(clamped, "int32")

    def unpacked(self, node: Node) -> Node:
        x, *constants = node.inputs
        weights = node.attrs["packing"].unpack(*map(value_of, constants))
        if node.op == "packed_gather":
            return self.expand(b.gather(b.const(weights[0]), x))
        rows = b.slice_axis(b.reshape(x, (len(weights), -1, x.shape[-1])), -1, 0, weights.shape[-1])
        filters = b.const(weights[0, :, None] if len(weights) == 1 else weights[:, :, None])
        return b.reshape(b.conv(rows, filters, Window.of([1])), node.shape)


def _unbroadcast(node: Node) -> Node:
    inputs = tuple(x.inputs[0] if x.op == "broadcast" else x for x in node.inputs)
    shape = b.common_shape(*(x.shape for x in inputs))
    return replace(node, inputs=inputs, type=TensorType(shape, node.dtype))


def _to_even(x: Node) -> Node:
    nearest = b.elementwise("round", x)
    is_no_tie = b.sub(0.5, b.elementwise("abs", b.sub(x, nearest)))
    return b.select(is_no_tie, nearest, b.mul(b.elementwise("round", b.mul(x, 0.5)), 2.0))


def _saturated(x: Node, low: int, high: int, dtype: str) -> Node:
    return b.cast(b.cast(b.elementwise("round", compose.clip(x, low, high)), "int32"), dtype)


def _quantize(node: Node, x: Node, scale: Node, zero: Node) -> Node:
    steps = _to_even(b.div(x, scale)) if node.attrs.get("imported") else b.div(x, scale)
    return _saturated(b.add(steps, zero), node.attrs["low"], node.attrs["high"], node.dtype)


_ELEMENTWISE: dict[str, Callable[..., Node]] = {
    "fma": lambda _, x, y, z: b.add(b.mul(x, y), z),
    "exp2_gate": lambda _, x: b.mul(x, b.elementwise("sigmoid", b.mul(x, -np.log(2)))),
    "erf_gate": lambda _, x: b.mul(b.mul(x, 0.5), b.add(b.elementwise("erf", x), 1.0)),
    "round": lambda _, x: _to_even(x),
    "narrow": lambda node, x: _saturated(x, np.iinfo(node.dtype).min, np.iinfo(node.dtype).max, node.dtype),
    "quantize": _quantize,
    "dequantize": lambda _, codes, scale, zero: b.mul(b.sub(b.cast(codes, "float32"), zero), scale),
}


def _strided(node: Node) -> Node:
    """Cut the flat buffer into rows of the longest stride, those into rows of the next, and so on."""
    (x,), view = node.inputs, node.attrs["view"]
    shape = tuple(n if stride else 1 for n, stride in zip(view.shape, view.strides, strict=True))
    if x.is_const:
        return b.broadcast(b.const(View(shape, view.strides, view.offset).read(x.value)), node.shape)
    first = view.at([n - 1 if stride < 0 else 0 for n, stride in zip(shape, view.strides, strict=True)])
    by_stride = sorted(range(len(shape)), key=lambda axis: -abs(view.strides[axis]))
    x = b.slice_axis(b.reshape(x, (-1,)), 0, first, None)
    for axis in (axis for axis in by_stride if shape[axis] > 1):
        stride = abs(view.strides[axis])
        x = b.slice_axis(x, -1, 0, shape[axis] * stride)
        x = b.pad(x, [*[(0, 0)] * (x.rank - 1), (0, shape[axis] * stride - x.shape[-1])])
        x = b.reshape(x, (*x.shape[:-1], shape[axis], stride))
    x = b.reshape(b.slice_axis(x, -1, 0, 1), [shape[axis] for axis in by_stride])
    x = b.transpose(x, np.argsort(by_stride).tolist())
    directions = [slice(None, None, -1 if stride < 0 else 1) for stride in view.strides]
    return b.broadcast(b.strided_slice(x, directions), node.shape)


def _uniform(fill: Node) -> Node | None:
    """A fill as one constant, if it is one."""
    source = fill.inputs[0] if fill.op in ("broadcast", "reshape") else fill
    is_uniform = source.is_const and (source.value == source.value.flat[0]).all()
    return b.const(source.value.flat[0]) if is_uniform else None


def _padded(x: Node, padding: Sequence[Sequence[int]], fill: Node) -> Node:
    if (uniform := _uniform(fill)) and np.isfinite(uniform.value):
        return b.pad(x, padding, uniform)
    fill = b.with_rank(uniform or fill, x.rank)
    for axis, sides in enumerate(padding):
        head, tail = x.shape[:axis], x.shape[axis + 1 :]
        before, after = ([b.broadcast(fill, (*head, n, *tail))] if n else [] for n in sides)
        x = b.concat([*before, x, *after], axis)
    return x


def _signed(codes: Node) -> Node:
    shifted = b.cast(b.integer("isub", b.cast(codes, "int32"), 128), "int8")
    return b.const(value_of(shifted)) if codes.is_const else shifted


def _conv(node: Node) -> Node:
    """Stock schedules multiply two signed bytes. `sum(q w)` is `sum((q - 128) w) + 128 sum(w)`."""
    (x, weights, fill), window = node.inputs, node.attrs["window"]
    fill, is_unsigned = _uniform(fill) or fill, x.dtype == "uint8"
    if is_unsigned:
        x, fill = _signed(x), _signed(fill)
    if not (fill.is_const and not fill.value.any()):
        x, window = _padded(x, [(0, 0), *window.padding, (0, 0)], fill), window.without_padding()
    sums = b.conv(x, weights, window, node.attrs["groups"], info=node.info)
    if not is_unsigned:
        return sums
    totals = b.reduce("sum", b.cast(weights, "float32"), range(1 - x.rank, 0))
    by_channel = b.reshape(b.cast(totals, "int32"), (-1, *[1] * (x.rank - 2), node.shape[-1]))
    correction = b.integer("imul", by_channel, 128)
    return b.integer("iadd", sums, b.const(value_of(correction)) if weights.is_const else correction)


def _pool(node: Node) -> Node:
    """One axis after another: as a reduction if the window covers it, and else tap by tap."""
    (x, fill), window, how = node.inputs, node.attrs["window"], node.attrs["kind"]
    x = _padded(x, [(0, 0), *window.padding, (0, 0)], fill)
    x = b.cast(x, node.dtype)
    op = {"sum": "add" if "float" in x.dtype else "iadd"}.get(how, how)
    for axis, (size, stride, gap) in enumerate(
        zip(window.size, window.strides, window.dilation, strict=True), 1
    ):
        if size == x.shape[axis]:
            x = b.reduce(how, x, [axis])
            continue
        extent = (node.shape[axis] - 1) * stride + 1
        taps = (b.slice_axis(x, axis, i * gap, i * gap + extent, stride) for i in range(size))
        x = reduce(lambda total, tap: Node(op, (total, tap), tap.type), taps)
    return x


_RULES: dict[str, Callable[[Node], Node]] = {
    "strided": _strided,
    "conv": _conv,
    "pool": _pool,
    "pad": lambda node: _padded(node.inputs[0], node.attrs["padding"], node.inputs[1]),
    "reshape": lambda node: b.const(value_of(node)) if node.inputs[0].is_const else node,
}
