"""The kernels of `graph/routines.py`, for any target. One thread takes each row, or each run of elements."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from relayq.graph.layer import Core, Layer, Operand
from relayq.graph.node import Node, Shape
from relayq.graph.routines import HASH_ROUNDS, RANDOM_BITS
from relayq.graph.sizes import ceil_div, typical
from relayq.graph.view import View
from relayq.kernels.builder import Builder, Memory, constant, convert, index, minimum, unravel
from relayq.kernels.kernel import Knobs, Tiles
from relayq.kernels.lone_core import LoneCore, lone_layer
from relayq.kernels.tir import Expr, T

Work = tuple[Callable[[Expr], None], int]
"""What writes one tile, and how many there are."""


def routine_layer(node: Node) -> Node:
    arguments = tuple(Operand(i, View.dense(x.shape or (1,))) for i, x in enumerate(node.inputs))
    core = Core("routine", arguments, kind=node.attrs["kind"], start=node.attrs["seed"])
    return lone_layer(node, core, node.shape or (1,))


class Routines(LoneCore):
    """`next_ticket(k, seed)` counts the draws from a seed."""

    op = "routine"

    def __init__(
        self,
        name: str,
        run: int,
        target_tiles: Callable[..., Tiles],
        next_ticket: Callable[[Builder, int], Expr],
    ) -> None:
        super().__init__(name, run, target_tiles)
        self.next_ticket = next_ticket

    def tiles(
        self, k: Builder, layer: Layer, machine: Any, knobs: Knobs, inputs: Sequence[Memory], output: Memory
    ) -> Iterator[Tiles]:
        assert layer.core
        sources = [inputs[each.source] for each in layer.arguments]
        shapes = [each.view.shape for each in layer.arguments]
        writer = _Writer(self, k, sources, shapes, output, layer.shape, layer.core.start)
        tile, count = getattr(writer, layer.core.kind)()
        elements = typical(max(math.prod(typical(shape)) for shape in (layer.shape, *shapes)))
        yield self.target_tiles(tile, count, elements / 16 if layer.core.kind == "branch" else elements)


class _Variable:
    def __init__(self, k: Builder, first: Expr, dtype: str = "int32") -> None:
        self._k, self._memory = k, k.allocate(1, dtype, "variable")
        self.set(first)

    @property
    def value(self) -> Expr:
        return self._memory.load(0)

    def set(self, value: Expr) -> None:
        self._k.store(self._memory, 0, index(value))


@dataclass(frozen=True)
class _Writer:
    """A method for each kind of routine."""

    generator: Routines
    k: Builder
    inputs: Sequence[Memory]
    shapes: Sequence[Shape]
    output: Memory
    shape: Shape
    seed: int

    def running_sum(self) -> Work:
        return self._running(T.Add, 0)

    def running_product(self) -> Work:
        return self._running(T.Mul, 1)

    def _running(self, combine: Callable[[Expr, Expr], Expr], neutral: int) -> Work:
        k, (x,), (outer, length, inner) = self.k, self.inputs, self.shape

        def tile(task: Expr) -> None:
            (i, column), total = (
                unravel(task, (outer, inner)),
                _Variable(k, constant(neutral, x.dtype), x.dtype),
            )
            for step in k.serial(length):
                at = (i * length + step) * inner + column
                total.set(combine(total.value, x.load(at)))
                k.store(self.output, at, total.value)

        return tile, outer * inner

    def places(self) -> Work:
        k, (flags,), ((length,),) = self.k, self.inputs, self.shapes

        def tile(_: Expr) -> None:
            count = _Variable(k, 0)
            for i in k.serial(length):
                k.store(self.output, i, index(0))
                with k.when(flags.load(i) > constant(0)):
                    k.store(self.output, count.value, index(i))
                    count.set(count.value + 1)
            k.store(self.output, length, count.value)

        return tile, 1

    def largest(self) -> Work:
        """The result is a heap of the best so far with the worst on top, which is then sorted in place."""
        k, (x,), ((rows, length),), count = self.k, self.inputs, self.shapes, self.shape[1]

        def tile(row: Expr) -> None:
            def held(slot: Expr) -> Expr:
                return self.output.load(row * count + slot)

            def hold(slot: Expr, place: Expr) -> None:
                k.store(self.output, row * count + slot, index(place))

            def beats(first: Expr, second: Expr) -> Expr:
                return _beats(x, row * length, index(first), index(second))

            def sink(place: Expr, top: Expr, size: Expr) -> None:
                """Put a place into the heap below `top`, whose own is overwritten."""
                moving, slot, child = (_Variable(k, n) for n in (place, top, 2 * top + 1))
                with k.repeat_while(child.value < index(size)):
                    with (
                        k.when(child.value + 1 < index(size)),
                        k.when(beats(held(child.value), held(child.value + 1))),
                    ):
                        child.set(child.value + 1)
                    with k.when(beats(moving.value, held(child.value))):
                        hold(slot.value, held(child.value))
                        slot.set(child.value)
                        child.set(2 * child.value + 1)
                    with k.otherwise():
                        child.set(size)
                hold(slot.value, moving.value)

            for i in k.serial(count):
                sink(count - 1 - i, count - 1 - i, count)
            for i in k.serial(length - count):
                with k.when(index(count) > 0), k.when(beats(count + i, held(0))):
                    sink(count + i, 0, count)
            for i in k.serial(count):
                last, worst = _Variable(k, held(count - 1 - i)), _Variable(k, held(0))
                sink(last.value, 0, count - 1 - i)
                hold(count - 1 - i, worst.value)

        return tile, rows

    def suppress(self) -> Work:
        """A row of the result holds the boxes that are kept, and after them those still in the running."""
        k, (boxes, scores, limits), (samples, classes, length) = self.k, self.inputs, self.shape

        def tile(row: Expr) -> None:
            sample, start = unravel(row, (samples, classes))[0], row * length
            kept, end, best = _Variable(k, 0), _Variable(k, 0), _Variable(k, 0)

            def held(slot: Expr) -> Expr:
                return self.output.load(start + slot)

            def corners(box: Expr) -> list[Expr]:
                return [k.let(boxes.load((sample * length + box) * 4 + i)) for i in range(4)]

            def append(box: Expr) -> None:
                k.store(self.output, start + end.value, index(box))
                end.set(end.value + 1)

            for box in k.serial(length):
                with k.when(scores.load(start + box) > limits.load(1)):
                    append(box)
            with k.repeat_while(
                T.And(kept.value < end.value, convert(kept.value, "float32") < limits.load(2))
            ):
                first, left = _Variable(k, kept.value), _Variable(k, end.value - kept.value)
                best.set(first.value)
                for i in k.serial(left.value):
                    with k.when(_beats(scores, start, held(first.value + i), held(best.value))):
                        best.set(first.value + i)
                winner = _Variable(k, held(best.value))
                k.store(self.output, start + best.value, held(first.value))
                end.set(first.value)
                append(winner.value)
                kept.set(end.value)
                own = corners(winner.value)
                for i in k.serial(left.value - 1):
                    other = _Variable(k, held(kept.value + i))
                    with k.when(T.Not(_overlap(k, own, corners(other.value)) > limits.load(0))):
                        append(other.value)
            for i in k.serial(length - kept.value):
                k.store(self.output, start + kept.value + i, index(-1))

        return tile, samples * classes

    def ticket(self) -> Work:
        return lambda _: self.k.store(self.output, 0, self.generator.next_ticket(self.k, self.seed)), 1

    def uniform(self) -> Work:
        k, (drawn,) = self.k, self.inputs

        def word(value: int) -> Expr:
            return T.const(value, "uint32")

        def hashed(x: Expr) -> Expr:
            for shift, factor in HASH_ROUNDS:
                x = k.let(x)
                x = (x ^ (x >> word(shift))) * word(factor)
            return k.let(x)

        def element(at: Expr) -> Expr:
            key = hashed(hashed(convert(drawn.load(0), "uint32")) + word(self.seed))
            bits = hashed(hashed(convert(index(at), "uint32") + key) ^ key) >> word(32 - RANDOM_BITS)
            return (convert(convert(bits, "int32"), "float32") + constant(0.5)) * constant(2.0**-RANDOM_BITS)

        return self._by_elements(element)

    def branch(self) -> Work:
        condition, positive, otherwise = self.inputs
        is_positive = condition.load(0) > constant(0)
        return self._by_elements(lambda at: T.Select(is_positive, positive.load(at), otherwise.load(at)))

    def store(self) -> Work:
        """Relax would take a bare copy of one element for a reshape, and share the memory."""
        return self._by_elements(
            lambda at: _Variable(self.k, self.inputs[0].load(at), self.output.dtype).value
        )

    carry = final = store

    def _by_elements(self, element: Callable[[Expr], Expr]) -> Work:
        k, run, count = self.k, self.generator.run, math.prod(self.shape)

        def tile(task: Expr) -> None:
            for i in k.serial(minimum(run, count - task * run)):
                k.store(self.output, task * run + i, element(task * run + i))

        return tile, ceil_div(count, run)


def _beats(values: Memory, start: Expr, place: Expr, other_place: Expr) -> Expr:
    value, other_value = values.load(start + place), values.load(start + other_place)
    return T.Or(value > other_value, T.And(T.EQ(value, other_value), place < other_place))


def _overlap(k: Builder, first: Sequence[Expr], second: Sequence[Expr]) -> Expr:
    """The area that two boxes share, over that of both. NaN if neither has any."""
    height, width = (
        T.max(T.min(first[i + 2], second[i + 2]) - T.max(first[i], second[i]), constant(0)) for i in (0, 1)
    )
    own, other = (k.let((box[2] - box[0]) * (box[3] - box[1])) for box in (first, second))
    shared = k.let(height * width)
    return shared / (own + other - shared)
