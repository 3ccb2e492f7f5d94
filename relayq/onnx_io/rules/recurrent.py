"""LSTM, GRU and RNN: one dense layer for the inputs of all steps, and a `scan` for each direction."""

from dataclasses import replace

import numpy as np

from relayq.graph import Node, compose
from relayq.graph import build as b
from relayq.graph.recurrent import ACTIVATIONS, Cell, Operands, scan
from relayq.graph.rules import Declined
from relayq.graph.sizes import is_open
from relayq.onnx_io.call import OnnxCall, rule

X, W, R, BIAS, LENGTHS, INITIAL_H, INITIAL_C, PEEPHOLES = range(8)

DEFAULT_ACTIVATIONS = {"LSTM": ["Sigmoid", "Tanh", "Tanh"], "GRU": ["Sigmoid", "Tanh"], "RNN": ["Tanh"]}
DEFAULT_PARAMETERS = {"leakyrelu": (0.01,), "hardsigmoid": (0.2, 0.5)}


@rule(*DEFAULT_ACTIVATIONS)
def recurrent(call: OnnxCall) -> list[Node]:
    batch_first = call.attrs.get("layout", 0)

    def time_major(position: int) -> Node:
        return b.transpose(call.real(position), (1, 0, 2)) if batch_first else call.real(position)

    def optional(position: int, *shape: int) -> Node:
        if not call.has(position):
            return compose.filled(shape, np.float32(0))
        return time_major(position) if position in (INITIAL_H, INITIAL_C) else call.real(position)

    x, kind = time_major(X), call.op.lower()
    (steps, samples, depth), (directions, rows, width) = x.shape, call.source(R).shape
    bias, extra = _biases(call, optional(BIAS, directions, 2 * rows), width)
    if call.has(PEEPHOLES):
        extra = b.reshape(call.real(PEEPHOLES), (directions, 3, width))
    projection = b.reshape(call.real(W), (-1, depth))
    info = call.info(f"{kind}_input", call.source(W))
    gates = compose.dense(b.reshape(x, (1, -1, depth)), projection, info)
    gates = b.reshape(b.add(gates, b.reshape(bias, (-1,))), (steps, samples, -1))
    positions = (INITIAL_H, INITIAL_C) if kind == "lstm" else (INITIAL_H,)
    shape = directions, samples, width
    initial = [b.conformed(optional(position, *shape), shape) for position in positions]
    active = _active_steps(call, steps, samples)

    sequences, finals = [], []
    for direction, cell in enumerate(_cells(call, directions)):
        order = -1 if direction or call.attrs["direction"] == "reverse" else 1
        own_rows = slice(direction * rows, (direction + 1) * rows)
        operands = Operands(
            gates=b.strided_slice(gates, [slice(None, None, order), slice(None), own_rows]),
            active=b.slice_axis(active, 0, None, None, order),
            initial=b.concat([_row(state, direction) for state in initial], 0),
            weights=b.reshape(_row(call.real(R), direction), (rows, width)),
            scales=b.const(np.ones(rows, "float32")),
            extra=b.reshape(_row(extra, direction), (-1, width)),
        )
        history = scan(cell, operands, replace(call.info(kind, call.source(R)), shape=(rows, width)))
        outputs = b.strided_slice(history, [slice(1, None), slice(1)])
        sequences.append(b.slice_axis(outputs, 0, None, None, order))
        finals.append(b.reshape(_row(history, steps), (len(initial), 1, samples, width)))

    y, final = b.concat(sequences, 1), b.concat(finals, 1)
    if call.has(LENGTHS):
        y = b.mul(y, b.reshape(active, (steps, 1, samples, 1)))
    states = [b.reshape(_row(final, i), final.shape[1:]) for i in range(len(initial))]
    if batch_first:
        return [b.transpose(y, (2, 0, 1, 3)), *(b.transpose(state, (1, 0, 2)) for state in states)]
    return [y, *states]


def _row(x: Node, index: int) -> Node:
    return b.window_of(x, 0, index, 1) if is_open(index) else b.slice_axis(x, 0, index, index + 1)


def _biases(call: OnnxCall, both: Node, width: int) -> tuple[Node, Node]:
    """What can be added before the steps, and the last gate's recurrent bias, which in a GRU cannot."""
    rows = both.shape[1] // 2
    given, recurrent = b.slice_axis(both, 1, 0, rows), b.slice_axis(both, 1, rows, None)
    last = b.slice_axis(recurrent, 1, -width, None)
    if call.op == "GRU":
        recurrent = b.pad(b.slice_axis(recurrent, 1, 0, -width), [(0, 0), (0, width)])
    return b.add(given, recurrent), last


def _active_steps(call: OnnxCall, steps: int, samples: int) -> Node:
    """1 at the steps within each sample's length, and 0 after them."""
    if not call.has(LENGTHS):
        return compose.filled((steps, samples, 1), np.float32(1))
    lengths = b.reshape(b.cast(call.tensor(LENGTHS), "float32"), (samples, 1))
    return compose.clip(b.sub(lengths, b.reshape(b.arange(0, (steps,), "float32"), (steps, 1, 1))), 0.0, 1.0)


def _cells(call: OnnxCall, directions: int) -> list[Cell]:
    """Activations that take parameters consume them from two lists, in order."""
    attrs, defaults = call.attrs, DEFAULT_ACTIVATIONS[call.op]
    given = [iter(attrs.get(name, ())) for name in ("activation_alpha", "activation_beta")]
    activations = []
    for name in map(str.lower, attrs.get("activations", defaults * directions)):
        if name not in ACTIVATIONS:
            raise Declined
        activations.append((name, *map(next, given, DEFAULT_PARAMETERS.get(name, ()))))
    cell = Cell(
        kind=call.op.lower(),
        activations=(),
        clip=attrs.get("clip"),
        peepholes=call.has(PEEPHOLES),
        coupled_gates=bool(attrs.get("input_forget")),
        linear_before_reset=bool(attrs.get("linear_before_reset")),
        masked=call.has(LENGTHS),
    )
    count = len(defaults)
    return [replace(cell, activations=tuple(activations[i * count :][:count])) for i in range(directions)]
