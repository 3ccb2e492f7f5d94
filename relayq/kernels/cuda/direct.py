"""Layers in which each thread computes its outputs alone: elementwise maps, concat and gather."""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence

from relayq.graph.layer import Layer
from relayq.graph.node import Shape
from relayq.graph.sizes import ceil_div, common_factor, typical
from relayq.graph.view import View
from relayq.kernels.builder import Builder, Memory, index, unravel
from relayq.kernels.cuda.device import Device, all_of, below
from relayq.kernels.cuda.driver import BlockTiles
from relayq.kernels.cuda.machine import Gpu
from relayq.kernels.cuda.tensor import Index, LayerTensors
from relayq.kernels.indexing import gathered
from relayq.kernels.kernel import Generator, Knobs, Space, Tiles
from relayq.kernels.tir import Expr

BLOCK_SIZES = (64, 128, 256, 512)


class Items:
    """The boxes of `steps` that make up `shape`, numbered in the order in which `view` stores them."""

    def __init__(self, shape: Shape, steps: Shape, view: View) -> None:
        # The last axis counts as two: its blocks, and the boxes within one.
        block = max(view.block, steps[-1])
        strides = [*view.strides[:-1], view.block_stride or view.strides[-1], 0]
        self.steps = (*steps[:-1], block, steps[-1])
        self.counts = [ceil_div(n, step) for n, step in zip((*shape, block), self.steps, strict=True)]
        self.order = sorted(range(len(strides)), key=lambda axis: -abs(strides[axis]))
        self.count = math.prod(self.counts)

    def corner(self, item: Expr) -> list[Expr]:
        coordinates = unravel(item, [self.counts[axis] for axis in self.order])
        *outer, block, within = (coordinates[self.order.index(i)] * step for i, step in enumerate(self.steps))
        return [*outer, block + within]


def lanes_for(layer: Layer, *boundaries: int) -> int:
    """How many neighbours along the last axis a thread takes: four, if any tensor keeps them adjacent."""
    views = [layer.output, *(operand.view for operand in (*layer.arguments, *layer.operands))]
    adjacent = (
        any(view.strides[-1] == 1 and any(view.strides[:-1]) for view in views)
        or math.prod(layer.shape[:-1]) == 1
    )
    return 4 if adjacent and common_factor(4, layer.shape[-1], *boundaries) == 4 else 1


def block_size(items: int, gpu: Gpu) -> int:
    """Small blocks where large ones would leave multiprocessors idle."""
    return next((size for size in (256, 128) if items >= 2 * size * gpu.multiprocessors), 64)


def thread_tiles(tile: Callable[[Expr], None], count: int, work: float) -> BlockTiles:
    """A thread for each of `count` tiles."""
    threads = BLOCK_SIZES[0]
    blocks = ceil_div(count, threads)

    def block(device: Device) -> None:
        number = device.block * threads + device.thread
        with device.k.when(below(number, count, blocks * threads)):
            tile(number)

    return BlockTiles(block, blocks, threads)


class Direct(Generator):
    def __init__(self, name: str, op: str | None) -> None:
        super().__init__(name)
        self.op = op

    def decline(self, layer: Layer, machine: Gpu) -> str:
        fits = (layer.core and layer.core.op) == self.op and not layer.reduces_rows
        return "" if fits else f"not a {self.op or 'map'}"

    def space(self, layer: Layer, machine: Gpu) -> Space:
        return {"threads": BLOCK_SIZES}

    def defaults(self, layer: Layer, machine: Gpu) -> Knobs:
        return {"threads": block_size(typical(math.prod(layer.shape)) // 4, machine)}

    def tiles(
        self, k: Builder, layer: Layer, machine: Gpu, knobs: Knobs, inputs: Sequence[Memory], output: Memory
    ) -> Iterator[Tiles]:
        lanes, threads = self.lanes(layer), knobs["threads"]
        items = Items(layer.shape, (*[1] * (len(layer.shape) - 1), lanes), layer.output)
        blocks = ceil_div(items.count, threads)

        def tile(device: Device) -> None:
            tensors = LayerTensors(device, layer, inputs, output)
            item = device.block * threads + device.thread
            with k.when(below(item, items.count, blocks * threads)):
                self.finish(tensors, items.corner(item), lanes)

        yield BlockTiles(tile, blocks, threads)

    def finish(self, tensors: LayerTensors, at: Index, lanes: int) -> None:
        tensors.finish(at, self.core(tensors, at, lanes))

    def lanes(self, layer: Layer) -> int:
        return lanes_for(layer)

    @abstractmethod
    def core(self, tensors: LayerTensors, at: Index, lanes: int) -> list[Expr]:
        """The core's values for a run of outputs."""


class Map(Direct):
    def tiles(
        self, k: Builder, layer: Layer, machine: Gpu, knobs: Knobs, inputs: Sequence[Memory], output: Memory
    ) -> Iterator[Tiles]:
        return super().tiles(k, _in_memory_order(layer), machine, knobs, inputs, output)

    def core(self, tensors: LayerTensors, at: Index, lanes: int) -> list[Expr]:
        return [None] * lanes


class Concat(Direct):
    def lanes(self, layer: Layer) -> int:
        return lanes_for(layer, *(piece.view.shape[-1] for piece in layer.arguments))

    def core(self, tensors: LayerTensors, at: Index, lanes: int) -> list[Expr]:
        assert tensors.layer.core
        k, axis, start = tensors.device.k, tensors.layer.core.axis, 0
        values = k.allocate(lanes, tensors.arguments[0].dtype, "piece")
        for piece in tensors.arguments:
            end = start + piece.view.shape[axis]
            with k.when(all_of([index(at[axis]) >= start, index(at[axis]) < end])):
                for lane, value in enumerate(
                    piece.load([*at[:axis], at[axis] - start, *at[axis + 1 :]], lanes)
                ):
                    k.store(values, lane, value)
            start = end
        return [values.load(lane) for lane in range(lanes)]


class Gather(Direct):
    def lanes(self, layer: Layer) -> int:
        assert layer.core
        return 1 if layer.core.axis == len(layer.arguments[0].view.shape) - 1 else lanes_for(layer)

    def core(self, tensors: LayerTensors, at: Index, lanes: int) -> list[Expr]:
        at = gathered(tensors.device.k, tensors.layer, tensors.inputs, at)
        return tensors.arguments[0].load(at, lanes)


def _in_memory_order(layer: Layer) -> Layer:
    """A map with its axes in the order of its output's, so that its runs are of adjacent outputs."""
    if any(view.block for view in (layer.output, *(operand.view for operand in layer.operands))):
        return layer
    axes = sorted(
        range(len(layer.shape)), key=lambda axis: (layer.shape[axis] > 1, -layer.output.strides[axis])
    )
    moved = layer.with_views(lambda view: view.transpose(axes))
    assert moved
    return moved
