"""`If`, `Loop` and `Scan`. Their bodies are read into the one graph, so their layers are like any others.

Both arms of a branch are read, and `routines.branch` picks a result. A loop with a fixed limit is
unrolled, and any other is read once.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import partial

from relayq.graph import Node, compose, loops, routines
from relayq.graph import build as b
from relayq.graph.loops import varying
from relayq.graph.rules import Declined
from relayq.graph.sizes import LARGEST, is_open, most
from relayq.onnx_io.call import OnnxCall, narrowed

MOST_TURNS = 1024
# A constant limit beyond this stands for none, and leaves no way to size a stack.
MOST_STACKED = 1 << 16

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
    stacks = [_stacked(call, values) for values in zip(*scanned, strict=True)]
    if stacks and not all(flag.is_const for flag in flags):
        count = call.context.count(b.reduce("sum", b.concat(flags, 0), [0]), len(flags))
        stacks = [narrowed(b.window_of(call.context.widen(x), 0, 0, count), x.dtype) for x in stacks]
    return [*states, *stacks]


def _zeros_like(call: OnnxCall, x: Node) -> Node:
    return narrowed(b.broadcast(b.const(0, call.context.widen(x).dtype), x.shape), x.dtype)


def read_rolled_loop(call: OnnxCall, read: ReadBody) -> list[Node]:
    limit = b.reshape(call.source(0), ()) if call.has(0) else b.const(LARGEST, "int64")
    going_on = call.real(1) if call.has(1) else b.const(1, "float32")

    def turn(number: Node, states: Sequence[Node]) -> list[Node]:
        again, *results = read("body", [number, b.const(True), *states], call.name)
        return [call.context.widen(again) if call.has(1) else going_on, *results]

    def most_rows() -> int:
        if not limit.is_const:
            is_positive = b.integer("icompare", limit, b.const(0, "int64"))
            return call.context.count(b.select(is_positive, limit, b.const(0, "int64")))
        if limit.value > MOST_STACKED:
            raise Declined
        return int(limit.value)

    states = [call.source(i) for i in range(2, len(call.sources))]
    return _rolled(call, limit, going_on, states, turn, most_rows)


def _rolled(
    call: OnnxCall,
    limit: Node,
    going_on: Node,
    states: Sequence[Node],
    turn: Callable[[Node, Sequence[Node]], list[Node]],
    most_rows: Callable[[], int],
    is_whole: bool = False,
) -> list[Node]:
    """`turn` takes its number and the states. It gives whether to go on, the next states, and rows to stack.

    The stacks are cut to the turns that were taken, unless the loop `is_whole`: it never stops early.
    """
    widen, result_dtypes = call.context.widen, list[str]()

    def with_control(is_wanted: Node, number: Node, values: Sequence[Node]) -> list[Node]:
        if not all(x.type for x in values):
            raise Declined
        goes_on = b.select(
            b.integer("icompare", limit, number), b.reshape(is_wanted, ()), b.const(0, "float32")
        )
        return [goes_on, number, *map(widen, values)]

    def body(carried: Sequence[Node]) -> tuple[Sequence[Node], Sequence[Node]]:
        _, number, *values = carried
        counts = len(call.context.counts)
        as_declared = [narrowed(x, state.dtype) for x, state in zip(values, states, strict=True)]
        again, *results = turn(number, as_declared)
        if varying(carried, list(call.context.counts.values())[counts:]):
            raise Declined
        following = with_control(again, b.integer("iadd", number, 1), results)
        result_dtypes.extend(x.dtype for x in results)
        return following[: len(carried)], following[len(carried) :]

    firsts = with_control(going_on, b.const(0, "int64"), states)
    _, number, *lasts = loops.loop(firsts, body, most_rows, call.context.any_input())
    # As a count, the number of turns also keeps a module out of a CUDA graph, which cannot hold a loop.
    stacks = lasts[len(states) :]
    turns = call.context.count(number, stacks[0].shape[0] if stacks else LARGEST)
    lasts[len(states) :] = stacks if is_whole else [b.window_of(x, 0, 0, turns) for x in stacks]
    return [narrowed(x, dtype) for x, dtype in zip(lasts, result_dtypes, strict=True)]


class _Scan:
    """Its `sequences` have the turns on their first axis, in the order in which they are taken."""

    def __init__(self, call: OnnxCall) -> None:
        if call.opset < 9:  # which had a batch axis, and lengths
            raise Declined
        self.call, count = call, len(call.sources) - call.attrs["num_scan_inputs"]
        self.states, self.sequences = [call.source(i) for i in range(count)], []
        for i, position in enumerate(range(count, len(call.sources))):
            x = compose.move_axis(call.tensor(position), self._setting("scan_input_axes", i), 0)
            self.sequences.append(self._in_order(x, "scan_input_directions", i))
        self.turns = self.sequences[0].shape[0]

    def elements(self, pick: Callable[[Node], Node]) -> list[Node]:
        dtypes = (x.dtype for x in self.call.sources[len(self.states) :] if x)
        return [
            narrowed(b.reshape(pick(x), x.shape[1:]), dtype)
            for x, dtype in zip(self.sequences, dtypes, strict=True)
        ]

    def results(self, states: Sequence[Node], stacks: Iterable[Node]) -> list[Node]:
        results = list(states)
        for i, stack in enumerate(stacks):
            ordered = self._in_order(self.call.context.widen(stack), "scan_output_directions", i)
            results.append(
                narrowed(compose.move_axis(ordered, 0, self._setting("scan_output_axes", i)), stack.dtype)
            )
        return results

    def _setting(self, name: str, i: int) -> int:
        return self.call.attrs[name][i] if name in self.call.attrs else 0

    def _in_order(self, x: Node, directions: str, i: int) -> Node:
        return b.slice_axis(x, 0, None, None, -1) if self._setting(directions, i) else x


def read_scan(call: OnnxCall, read: ReadBody) -> list[Node]:
    scan = _Scan(call)
    if is_open(scan.turns) or scan.turns > MOST_TURNS:
        raise Declined
    states, scanned = scan.states, []
    for turn in range(scan.turns):
        elements = scan.elements(partial(b.window_of, axis=0, start=turn, count=1))
        results = read("body", [*states, *elements], f"{call.name}/{turn}")
        states = results[: len(states)]
        scanned.append(results[len(states) :])
    return scan.results(states, (_stacked(call, values) for values in zip(*scanned, strict=True)))


def read_rolled_scan(call: OnnxCall, read: ReadBody) -> list[Node]:
    scan, always = _Scan(call), b.const(1, "float32")

    def turn(number: Node, states: Sequence[Node]) -> list[Node]:
        return [always, *read("body", [*states, *scan.elements(lambda x: b.gather(x, number))], call.name)]

    results = _rolled(
        call, b.as_node(scan.turns, "int64"), always, scan.states, turn, lambda: scan.turns, is_whole=True
    )
    return scan.results(results[: len(scan.states)], results[len(scan.states) :])


def _stacked(call: OnnxCall, values: Sequence[Node]) -> Node:
    rows = [b.reshape(call.context.widen(x), (1, *x.shape)) for x in values]
    return narrowed(b.concat(rows, 0), values[0].dtype)


# Those of an op are tried in turn.
READERS: dict[str, Sequence[Callable[[OnnxCall, ReadBody], list[Node]]]] = {
    "If": (read_if,),
    "Loop": (read_loop, read_rolled_loop),
    "Scan": (read_scan, read_rolled_scan),
}
