"""Tensors in global memory, read and written by the widest instructions that their views allow."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np

from relayq.graph.layer import Layer, Operand
from relayq.graph.node import Shape, Window
from relayq.graph.sizes import is_open
from relayq.graph.view import View
from relayq.kernels.arithmetic import REDUCERS
from relayq.kernels.builder import Memory, constant, index
from relayq.kernels.cuda.device import CHUNK_BYTES, Device, Words, all_of, either
from relayq.kernels.epilogue import Epilogue
from relayq.kernels.tir import Expr

Index = Sequence[Expr]

_CHUNKED_TYPES = ("uint8", "int8", "int32", "float32")


@dataclass(frozen=True)
class GpuTensor:
    """Each access is to `count` neighbours along the last axis, from a multiple of `count` on.

    `origin` is added to every address. It is a sum of the view's strides, and so aligned as they are.
    """

    device: Device
    memory: Memory
    view: View
    origin: Expr = 0

    @property
    def dtype(self) -> str:
        return self.memory.dtype

    @property
    def itemsize(self) -> int:
        return np.dtype(self.dtype).itemsize

    def is_contiguous(self, count: int) -> bool:
        """Whether one aligned instruction can move such a run."""
        view = self.view
        aligned = all(
            n % count == 0 for n in (view.offset, view.block, view.block_stride, *view.strides[:-1])
        )
        movable = self.dtype in _CHUNKED_TYPES and count * self.itemsize in (4, 8, CHUNK_BYTES)
        return aligned and movable and (count == 1 or view.strides[-1] == 1)

    def pointer(self, at: Index) -> Expr:
        return self.memory.address(self._address(at))

    def element(self, at: Index, ahead: int = 0) -> Expr:
        return self.memory.load(self._address(_ahead(at, ahead)))

    def words(self, at: Index, count: int, load: Callable[[Expr, int], Words]) -> Words:
        """A run of whole words."""
        run = self._run(count)
        if run == 1:
            return self.device.pack([self.element(at, i) for i in range(count)])
        starts = (self.pointer(_ahead(at, i)) for i in range(0, count, run))
        return [word for start in starts for word in load(start, run * self.itemsize // 4)]

    def load(self, at: Index, count: int, inside: Expr = True, fill: Sequence[Expr] = ()) -> list[Expr]:
        """The values of a run. Where `inside` does not hold, nothing is read and they are `fill`."""
        device = self.device
        if self.view.strides[-1] == self.view.block_stride == 0 and inside is True:
            return [device.k.let(self.element(at))] * count
        if self._run(count) == 1:
            return [device.k.let(either(inside, self.element(at, i), fill and fill[i])) for i in range(count)]
        words = count * self.itemsize // 4
        chosen = device.choose(
            inside, lambda: self.words(at, count, device.load), lambda: device.pack(fill), words
        )
        return device.unpack(chosen, self.dtype)

    def store(self, at: Index, values: Sequence[Expr]) -> None:
        run = self._run(len(values))
        for first in range(0, len(values), run):
            place = _ahead(at, first)
            if run == 1:
                self.device.k.store(self.memory, self._address(place), values[first])
            else:
                self.device.do(
                    "rq_store", self.pointer(place), *self.device.pack(values[first : first + run])
                )

    def store_narrowed(self, at: Index, values: Sequence[Expr]) -> None:
        """Round a contiguous run of floats to codes."""
        fours = (values[i : i + 4] for i in range(0, len(values), 4))
        words = (self.device.value("int32", f"rq_narrow_{self.dtype}", *four) for four in fours)
        self.device.do("rq_store", self.pointer(at), *words)

    def _address(self, at: Index) -> Expr:
        """Hidden in a call from TVM's buffer flattening, which can turn `i % 16 * 4 % 3` into `i % 3`."""
        return self.device.value("int32", "rq_same", self.origin + self.view.at(at))

    def _run(self, count: int) -> int:
        return next((run for run in (16, 8, 4, 2) if count % run == 0 and self.is_contiguous(run)), 1)


class LayerTensors:
    """A layer's operands and its result, and the epilogue that leads from the ones to the other."""

    def __init__(self, device: Device, layer: Layer, inputs: Sequence[Memory], output: Memory) -> None:
        self.device, self.layer, self.inputs = device, layer, inputs
        self.arguments = [self.of(operand) for operand in layer.arguments]
        self.output = GpuTensor(device, output, layer.output)
        self.epilogue = Epilogue(layer, device.arithmetic)
        self._extremes = [_Extreme(kind, self.of(operand)) for kind, operand in layer.extremes]

    def of(self, operand: Operand) -> GpuTensor:
        return GpuTensor(self.device, self.inputs[operand.source], operand.view)

    def by_channel(self, first: Expr, count: int) -> dict[Operand, list[Expr]]:
        """The operands that vary with the last axis alone, loaded once for all the pixels of a thread."""
        at = [*[0] * (len(self.layer.shape) - 1), first]
        fixed = (operand for operand in self.layer.operands if not any(operand.view.strides[:-1]))
        return {operand: self.of(operand).load(at, count) for operand in fixed}

    def evaluate(
        self, step: int, at: Index, known: Sequence[dict[int, Expr]], loaded: dict[Operand, list[Expr]]
    ) -> list[Expr]:
        """A step of the program for a run of elements, given some steps of each and some operands."""
        loaded = dict(loaded)
        values: list[Expr] = []

        def load(operand: Operand) -> Expr:
            if operand not in loaded:
                loaded[operand] = self.of(operand).load(at, len(known))
            return loaded[operand][len(values)]

        for steps in known:
            values.append(self.epilogue.evaluate(step, dict(steps), load))
        return values

    def finish(
        self, at: Index, core: Sequence[Expr], loaded: dict[Operand, list[Expr]] | None = None
    ) -> None:
        """Store the results that follow from a run of the core's values."""
        known = [{self.epilogue.core: value} for value in core]
        last = self.layer.program[-1]
        if last.op == "narrow" and self.output.is_contiguous(len(core)):
            values = self.evaluate(last.args[0], at, known, loaded or {})
            self.device.arithmetic.refuse_nan([(value, 1) for value in values])
            self.output.store_narrowed(at, values)
        else:
            self.store(at, self.evaluate(self.epilogue.last, at, known, loaded or {}))

    def store(self, at: Index, results: Sequence[Expr]) -> None:
        self.output.store(at, results)
        self.note_extremes(at, results)

    def note_extremes(self, at: Index, results: Sequence[Expr]) -> None:
        for extreme in self._extremes:
            extreme.note(at, results)


class _Extreme:
    """Keeps the "max" or "min" of the results that share each place of a tensor, by atomics.

    Where many pixels share a place, a thread first looks whether it would change it. Where their channels
    do too, it holds its own extreme until the place changes.
    """

    def __init__(self, kind: str, places: GpuTensor) -> None:
        self.kind, self.places, self.device, self.k = kind, places, places.device, places.device.k
        *_, by_pixel, self.by_channel = 0, *places.view.strides
        self.is_crowded, self.combine = not by_pixel, REDUCERS[kind]
        self.place, self.held = (self.k.allocate(1, dtype, "extreme") for dtype in ("int32", "float32"))
        if self.is_crowded and not self.by_channel:
            self.k.store(self.place, 0, index(-1))
            self.k.store(self.held, 0, constant(0))
            self.device.at_end.append(self._hand_in)

    def note(self, at: Index, values: Sequence[Expr]) -> None:
        k, place = self.k, self.k.let(index(self.places.view.at(at)), "place")
        if self.by_channel:
            for i, value in enumerate(values):
                self._update(place + i * self.by_channel, value)
            return
        value = k.let(reduce(self.combine, values))
        if not self.is_crowded:
            self._update(place, value)
            return
        with k.when(self.place.load(0) != place):
            self._hand_in()
            k.store(self.place, 0, index(place))
            k.store(self.held, 0, value)
        k.store(self.held, 0, self.combine(self.held.load(0), value))

    def _hand_in(self) -> None:
        with self.k.when(self.place.load(0) >= 0):
            self._update(self.place.load(0), self.held.load(0))

    def _update(self, place: Expr, value: Expr) -> None:
        self.device.do(
            f"rq_note_{self.kind}<{int(self.is_crowded)}>", self.places.memory.address(place), value
        )


def seen_by(window: Window, pixel: Index, tap: Index) -> list[Expr]:
    """The input pixel that an output pixel sees at a tap."""
    axes = zip(pixel, tap, window.strides, window.dilation, window.padding, strict=True)
    return [i * stride + offset * dilation - before for i, offset, stride, dilation, (before, _) in axes]


def is_inside(device: Device, window: Window, extents: Shape, place: Index) -> Expr:
    """Whether a pixel that the window sees is in the image, and not in its padding."""
    inside = []
    for coordinate, padding, extent in zip(place, window.padding, extents, strict=True):
        if isinstance(coordinate, int) and not is_open(extent):
            inside.append(0 <= coordinate < extent)
        elif any(padding):
            inside.append(device.value("bool", "rq_within", coordinate, extent))
    return all_of(inside)


def _ahead(at: Index, steps: int) -> list[Expr]:
    return [*at[:-1], at[-1] + steps]
