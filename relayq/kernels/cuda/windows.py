"""Pools and depthwise convs: each output reduces a window of one channel."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from relayq.graph import build as b
from relayq.graph.layer import Layer, Operand
from relayq.graph.node import Node
from relayq.graph.sizes import ceil_div, typical
from relayq.graph.view import View
from relayq.kernels.builder import Builder, Memory, constant, convert, index, unravel
from relayq.kernels.cuda.device import Device, all_of, below, clamped
from relayq.kernels.cuda.direct import BLOCK_SIZES, Items, block_size, lanes_for
from relayq.kernels.cuda.driver import BlockTiles
from relayq.kernels.cuda.layout import has_constant_weights, with_filters_last
from relayq.kernels.cuda.machine import SECTOR_BYTES, Gpu
from relayq.kernels.cuda.tensor import Index, LayerTensors, is_inside, seen_by
from relayq.kernels.kernel import Generator, Knobs, Space, Tiles
from relayq.kernels.pools import by_bands
from relayq.kernels.tir import Expr

UNROLLED_TAPS = 49
"""Up to this size a window is unrolled, and a thread reuses its loads for several rows of output."""

SPLIT_THREADS = 256
"""The size of a block that shares out larger windows among its threads."""

LONGEST_WINDOW = 2048
"""Beyond this, even a whole block takes longer over a window than a further launch does."""


class Windows(Generator):
    def __init__(self, name: str, op: str) -> None:
        super().__init__(name)
        self.op = op

    def decline(self, layer: Layer, machine: Gpu) -> str:
        if layer.core is None or layer.core.op != self.op:
            return f"not a {self.op}"
        depthwise = self.op == "pool" or (layer.core.groups > 1 and layer.arguments[1].view.shape[-1] == 1)
        return "" if depthwise else "not depthwise"

    def prepare(self, node: Node, machine: Gpu) -> Node:
        layer: Layer = node.attrs["layer"]
        assert layer.core
        if self.op == "pool":
            return by_bands(node) if typical(layer.core.window.taps) > LONGEST_WINDOW else node
        return with_filters_last(node) if has_constant_weights(node) else node

    def space(self, layer: Layer, machine: Gpu) -> Space:
        return {"threads": BLOCK_SIZES, "rows": _row_counts(layer)} if _is_small(layer) else {}

    def defaults(self, layer: Layer, machine: Gpu) -> Knobs:
        if not _is_small(layer):
            return {}
        items = typical(math.prod(layer.shape)) // _lanes(layer)
        rows = max(n for n in _row_counts(layer) if n == 1 or items // n >= 512 * machine.multiprocessors)
        return {"threads": block_size(items // rows, machine), "rows": rows}

    def tiles(
        self, k: Builder, layer: Layer, machine: Gpu, knobs: Knobs, inputs: Sequence[Memory], output: Memory
    ) -> Iterator[Tiles]:
        steps = [*[1] * (len(layer.shape) - 1), _lanes(layer)]
        steps[1] *= knobs.get("rows", 1)
        # In the order of the data, of which a thread loads more than it stores.
        items = Items(layer.shape, tuple(steps), _order(layer))
        threads = knobs.get("threads", SPLIT_THREADS)
        slices = 1 if _is_small(layer) else _slices(layer, typical(items.count), machine)
        per_block = threads // slices
        blocks = ceil_div(items.count, per_block)

        def tile(device: Device) -> None:
            work = _Thread(LayerTensors(device, layer, inputs, output))
            # Neighbouring threads take what is adjacent in the data: pixels of a window, or channels.
            if not _by_channels(layer):
                (item, part), stride = unravel(device.thread, (per_block, slices)), 1
            else:
                (part, item), stride = unravel(device.thread, (slices, per_block)), per_block
            item += device.block * per_block
            exists = below(item, items.count, blocks * per_block)
            if _is_small(layer):
                with k.when(exists):
                    work.small_windows(items.corner(item), knobs["rows"])
            else:
                at = items.corner(clamped(item, items.count, blocks * per_block))
                partial = work.part_of_window(at, part, slices)
                totals = device.all_reduce(partial, work.combine, slices, stride)
                with k.when(all_of([exists, part < 1])):
                    work.finish(at, totals)

        yield BlockTiles(tile, blocks, threads, shared_chunks=threads)


class _Thread:
    def __init__(self, tensors: LayerTensors) -> None:
        layer = tensors.layer
        assert layer.core
        self.tensors, self.k = tensors, tensors.device.k
        self.window, self.lanes = layer.core.window, _lanes(layer)
        self.data, *self.weights, self.fill = tensors.arguments
        self.kind = layer.core.kind or "sum"
        self.combine = self.tensors.device.arithmetic.combiner(self.kind)
        self.dtype = "int32" if self.data.dtype in b.INT8_TYPES else self.data.dtype
        self.multiplier = layer.shape[-1] // self.data.view.shape[-1]

    def small_windows(self, corner: Index, rows: int) -> None:
        """`rows` outputs, one below another, which share most of their inputs and all their weights."""
        window, height = self.window, self.tensors.layer.shape[1]
        fill, seen = self._fill(corner), {}
        totals: list[list[Expr] | None] = [None] * rows
        places = [[corner[0], corner[1] + row, *corner[2:]] for row in range(rows)]
        for tap in itertools.product(*map(range, window.size)):
            weights = self._weights(corner, tap)
            for row, at in enumerate(places):
                key = tap and (row * window.strides[0] + tap[0] * window.dilation[0], *tap[1:])
                if key not in seen:
                    seen[key] = self._input(at, tap, fill, checked=height % rows != 0)
                totals[row] = self._add(totals[row], seen[key], weights)
        loaded = self.tensors.by_channel(corner[-1], self.lanes)
        for at, total in zip(places, totals, strict=True):
            assert total
            with self.k.when(below(at[1], height, ceil_div(height, rows) * rows)):
                self.finish(at, total, loaded)

    def part_of_window(self, at: Index, part: Expr, slices: int) -> list[Expr]:
        """The total over every `slices`-th tap."""
        k, taps, fill = self.k, self.window.taps, self._fill(at)
        totals, turns = k.allocate(self.lanes, self.dtype, "totals"), ceil_div(taps, slices)
        for lane in range(self.lanes):
            k.store(totals, lane, constant(b.neutral(self.kind, self.dtype), self.dtype))
        for turn in k.serial(turns, "turn"):
            with k.when(below(turn * slices + part, taps, turns * slices)):
                tap = unravel(turn * slices + part, self.window.size)
                before = [totals.load(lane) for lane in range(self.lanes)]
                after = self._add(before, self._input(at, tap, fill), self._weights(at, tap))
                for lane, total in enumerate(after):
                    k.store(totals, lane, total)
        return [totals.load(lane) for lane in range(self.lanes)]

    def finish(self, at: Index, totals: list[Expr], loaded: dict[Operand, list[Expr]] | None = None) -> None:
        dtype = self.tensors.layer.program[self.tensors.epilogue.core].dtype
        self.tensors.finish(at, [convert(total, dtype) for total in totals], loaded)

    def _fill(self, at: Index) -> list[Expr]:
        return self.fill.load([at[0], *[0] * len(self.window.size), at[-1] // self.multiplier], self.lanes)

    def _input(self, at: Index, tap: Index, fill: list[Expr], checked: bool = False) -> list[Expr]:
        """`checked` is for rows that may lie below the last one."""
        place = seen_by(self.window, at[1:-1], tap)
        inside = is_inside(self.tensors.device, self.window, self.data.view.shape[1:-1], place)
        if checked:
            inside = all_of([inside, index(place[0]) < self.data.view.shape[1]])
        values = self.data.load([at[0], *place, at[-1] // self.multiplier], self.lanes, inside, fill)
        return [convert(value, self.dtype) for value in values]

    def _weights(self, at: Index, tap: Index) -> list[Expr] | None:
        if not self.weights:
            return None
        (weights,) = self.weights
        # With the filters as the last axis, a run of them is one load.
        rank = len(weights.view.shape)
        filters = rank - len(tap) - 2
        axes = [*range(filters), *range(filters + 1, rank), filters]
        by_filter = replace(weights, view=weights.view.transpose(axes))
        return [convert(x, self.dtype) for x in by_filter.load([*at[:filters], *tap, 0, at[-1]], self.lanes)]

    def _add(self, totals: list[Expr] | None, values: list[Expr], weights: list[Expr] | None) -> list[Expr]:
        if weights is None:
            return values if totals is None else list(map(self.combine, totals, values))
        totals = totals or [constant(0, self.dtype)] * self.lanes
        if self.dtype == "float32":
            return list(map(self.tensors.device.arithmetic.fma, values, weights, totals))
        return [total + value * weight for total, value, weight in zip(totals, values, weights, strict=True)]


def _is_small(layer: Layer) -> bool:
    """A global pool has too few outputs to give each to one thread, unless its window is tiny."""
    assert layer.core
    return layer.core.window.taps <= (UNROLLED_TAPS if math.prod(layer.shape[1:-1]) > 1 else 9)


def _by_channels(layer: Layer) -> bool:
    """Whether the data's channels lie together, by the sector at least."""
    data = layer.arguments[0]
    return data.view.is_channel_last or data.view.block * np.dtype(layer.dtype(data)).itemsize >= SECTOR_BYTES


def _order(layer: Layer) -> View:
    """The data's view, unless it has other channels than the result, or only some of a block."""
    data = layer.arguments[0].view
    return (
        data
        if data.shape[-1] == layer.shape[-1] and data.shape[-1] % (data.block or 1) == 0
        else layer.output
    )


def _row_counts(layer: Layer) -> tuple[int, ...]:
    """A 1-D image has no axis to spare: its pixels are what neighbouring threads take."""
    return tuple(n for n in (1, 2, 4) if n == 1 or (len(layer.shape) > 3 and n <= layer.shape[1]))


def _lanes(layer: Layer) -> int:
    return lanes_for(layer) if layer.shape[-1] == layer.arguments[0].view.shape[-1] else 1


def _slices(layer: Layer, items: int, gpu: Gpu) -> int:
    """Threads to a window: enough to fill the GPU. They set the order of the sums, so they are no knob."""
    assert layer.core
    channel_last = _by_channels(layer)
    # Keep whole sectors together: eight items of channel-last data, or eight taps of a global window.
    most = SPLIT_THREADS // min(8, 1 << items.bit_length() - 1) if channel_last else SPLIT_THREADS
    wanted = 512 * gpu.multiprocessors // items
    if not channel_last and math.prod(layer.shape[1:-1]) == 1:
        wanted = max(wanted, 8)
    return 1 << max(1, min(most, wanted, typical(layer.core.window.taps) // 2)).bit_length() - 1
