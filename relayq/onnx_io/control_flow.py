"""`If`, `Loop` and `Scan`. Their bodies are read into the one graph, so their layers are like any others.

Both arms of a branch are read, and `routines.branch` picks a result. A loop is unrolled.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from relayq.graph import Node, compose, routines
from relayq.graph import build as b
from relayq.graph.rules import Declined
from relayq.graph.sizes import is_open, most
from relayq.onnx_io.call import OnnxCall, narrowed

MOST_TURNS = 1024

ReadBody = Callable[[str, Sequence[Node], str], list[Node]]
"""From the name of the attribute that holds a body, its inputs and a prefix for its names, to its results."""


class Refused(Exception):
    """It says why, as the end of a sentence."""


def read_if(call: OnnxCall, read: ReadBody) -> list[Node]:
    if call.source(0).is_const:
        return read("then_branch" if call.source(0).value.item() else "else_branch", (), "")
    condition = b.reshape(call.real(0), (1,))
    arms = (read(arm, (), "") for arm in ("then_branch", "else_branch"))
    return [_either(call, condition, *pair) for pair in zip(*arms, strict=True)]


def _either(call: OnnxCall, condition: Node, *pair: Node) -> Node:
    """Where the two differ in an extent, both are padded to the greater, and the result is cut back."""
    if not all(x.type for x in pair):
        raise Refused("its branches give sequences. Export the model with tensors")
    if pair[0].rank != pair[1].rank:
        raise Refused(
            "its branches give results of different ranks. Bind the input that decides with --constant"
        )
    extents = list(zip(*(x.shape for x in pair), strict=True))
    arms = (call.context.widen(x) for x in pair)
    padded = (
        b.pad(x, [(0, most(*both) - n) for both, n in zip(extents, x.shape, strict=True)]) for x in arms
    )
    result = routines.branch(condition, *padded)
    for axis, (first, second) in enumerate(extents):
        if first != second:
            chosen = b.select(condition, b.as_node(first, "int64"), b.as_node(second, "int64"))
            result = b.window_of(result, axis, 0, call.context.count(chosen, most(first, second)))
    return narrowed(result, pair[0].dtype)


def read_loop(call: OnnxCall, read: ReadBody) -> list[Node]:
    """Once its condition depends on the data, each further turn is an arm of a branch."""
    limit = call.ints(0)
    if is_open(limit):
        raise Declined
    going_on, states = (
        call.source(1) if call.has(1) else b.const(True),
        [call.source(i) for i in range(2, len(call.sources))],
    )
    scanned: list[list[Node]] = []
    flags: list[Node] = []
    while not (limit and len(scanned) >= limit[0]) and not (going_on.is_const and not going_on.value.item()):
        turn = len(scanned)
        if turn == MOST_TURNS or not (going_on.is_const or (limit and limit[0] <= MOST_TURNS)):
            raise Declined
        again, *results = read(
            "body", [b.const(turn, "int64"), b.const(True), *states], f"{call.name}/{turn}"
        )
        again = again if call.has(1) else going_on
        flags.append(
            b.reshape(call.context.widen(going_on), (1,))
            if not going_on.is_const
            else b.const([1], "float32")
        )
        if not going_on.is_const:
            stopped = [
                _zeros_like(call, again),
                *states,
                *(_zeros_like(call, x) for x in results[len(states) :]),
            ]
            again, *results = (
                _either(call, flags[-1], *pair) for pair in zip([again, *results], stopped, strict=True)
            )
        going_on, states = again, results[: len(states)]
        scanned.append(results[len(states) :])
    if not scanned and len(call.wanted) > len(states):
        raise Declined
    stacks = [_stacked(call, values, 0) for values in zip(*scanned, strict=True)]
    if stacks and not all(flag.is_const for flag in flags):
        count = call.context.count(b.reduce("sum", b.concat(flags, 0), [0]), len(flags))
        stacks = [narrowed(b.window_of(call.context.widen(x), 0, 0, count), x.dtype) for x in stacks]
    return [*states, *stacks]


def _zeros_like(call: OnnxCall, x: Node) -> Node:
    return narrowed(b.broadcast(b.const(0, call.context.widen(x).dtype), x.shape), x.dtype)


def read_scan(call: OnnxCall, read: ReadBody) -> list[Node]:
    if call.opset < 9:  # which had a batch axis, and lengths
        raise Declined
    count = len(call.sources) - call.attrs["num_scan_inputs"]
    states = [call.source(i) for i in range(count)]

    def setting(name: str, i: int) -> int:
        return call.attrs[name][i] if name in call.attrs else 0

    sequences = [
        compose.move_axis(call.tensor(position), setting("scan_input_axes", i), 0)
        for i, position in enumerate(range(count, len(call.sources)))
    ]
    turns, scanned = sequences[0].shape[0], []
    if is_open(turns) or turns > MOST_TURNS:
        raise Declined

    def element(i: int, turn: int) -> Node:
        x, place = sequences[i], turns - 1 - turn if setting("scan_input_directions", i) else turn
        return narrowed(b.reshape(b.window_of(x, 0, place, 1), x.shape[1:]), call.source(count + i).dtype)

    for turn in range(turns):
        results = read(
            "body", [*states, *(element(i, turn) for i in range(len(sequences)))], f"{call.name}/{turn}"
        )
        states = results[:count]
        scanned.append(results[count:])
    stacks = (
        _stacked(
            call,
            values[::-1] if setting("scan_output_directions", i) else values,
            setting("scan_output_axes", i),
        )
        for i, values in enumerate(zip(*scanned, strict=True))
    )
    return [*states, *stacks]


def _stacked(call: OnnxCall, values: Sequence[Node], axis: int) -> Node:
    rows = [b.reshape(call.context.widen(x), (1, *x.shape)) for x in values]
    return narrowed(compose.move_axis(b.concat(rows, 0), 0, axis), values[0].dtype)


READERS: dict[str, Callable[[OnnxCall, ReadBody], list[Node]]] = {
    "If": read_if,
    "Loop": read_loop,
    "Scan": read_scan,
}
