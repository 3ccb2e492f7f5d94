"""Chooses how tensors lie in memory. Kernels read and write any view, so no layout costs a launch.

Images are NCHWc, in the widest blocks that their channels allow: 4 channels are a word for dp4a,
16 are one 128-bit load, and 32 fill a sector, so that a stride wastes none. From Ampere on, channels in
16s stay last, for the long rows that `cp.async` copies. Channels that are not a multiple of 4 are NCHW.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from relayq.graph import build as b
from relayq.graph.layer import Layer, Operand
from relayq.graph.node import Graph, Node, Shape, TensorType
from relayq.graph.sizes import always_at_most, coordinates, is_open, sizes_in, typical
from relayq.graph.view import View
from relayq.kernels.cuda.machine import SECTOR_BYTES, Gpu

BLOCKS = (32, 16, 8, 4)


def adjacent_channels(view: View) -> int:
    """How many neighbours along the last axis lie together."""
    return view.block or (view.shape[-1] if view.is_channel_last else 1)


@dataclass(frozen=True)
class Planes:
    """A channel-last `shape`, stored as `[samples, channels / block, *spatial, block]`."""

    shape: Shape
    block: int

    @property
    def stored_shape(self) -> Shape:
        samples, *spatial, channels = self.shape
        return (samples, channels // self.block, *spatial, *([self.block] if self.block > 1 else []))

    def convert(self, view: View) -> View | None:
        """The view of the same elements here, if it walks channels by its last axis and by no other."""
        channels, pixels = self.shape[-1], math.prod(self.shape[1:-1])
        sample, pixel, channel = coordinates(view.offset, (self.shape[0], pixels, channels))
        if (
            not view.is_channel_last
            or channel % self.block
            or not always_at_most(channel + view.shape[-1], channels)
        ):
            return None
        strides, lowest, highest = [], pixel, pixel
        for extent, stride in zip(view.shape[:-1], view.strides[:-1], strict=True):
            if stride % channels:
                return None
            moves = 0 if stride % (channels * pixels) == 0 else stride // channels
            strides.append(moves * self.block or stride)
            lowest, highest = lowest + min(0, moves) * (extent - 1), highest + max(0, moves) * (extent - 1)
        if not (always_at_most(0, lowest) and always_at_most(highest, pixels - 1)):
            return None
        offset = (sample * channels + channel) * pixels + pixel * self.block
        if self.block == 1:
            return View(view.shape, (*strides, pixels), offset)
        return View(view.shape, (*strides, 1), offset, self.block, pixels * self.block)


def lay_out(graph: Graph, gpu: Gpu) -> Graph:
    """Expects layers on dense channel-last tensors."""
    layouts = {node: planes for node in graph.nodes if (planes := _planes(node, graph, gpu))}

    def rule(old: Node, node: Node) -> Node:
        if node.op != "layer":
            return node

        def moved(operands: tuple[Operand, ...]) -> tuple[Operand, ...]:
            return tuple(
                replace(x, view=_converted(layouts.get(old.inputs[x.source]), x.view)) for x in operands
            )

        layer: Layer = node.attrs["layer"]
        core = layer.core and replace(layer.core, arguments=moved(layer.arguments))
        layer = replace(layer, core=core, operands=moved(layer.operands))
        if old in layouts:
            result = TensorType(layouts[old].stored_shape, node.dtype)
            layer = replace(layer, result=result, output=_converted(layouts[old], layer.output))
            if _copies_in_place(layer):  # As for an NCHW input that a first layer reads as it is.
                return node.inputs[0]
        return layer.node(node.inputs, **node.attrs)

    return graph.rewrite(rule)


def _converted(planes: Planes | None, view: View) -> View:
    converted = planes.convert(view) if planes else view
    assert converted
    return converted


def _copies_in_place(layer: Layer) -> bool:
    return len(layer.program) == 1 and layer.core is None and layer.operands[0].view == layer.output


def _planes(node: Node, graph: Graph, gpu: Gpu) -> Planes | None:
    """None for a tensor that stays channel-last: by choice, or since someone needs it so."""
    if node.op != "layer" or node in graph.outputs or node.rank < 3 or math.prod(node.shape[1:-1]) == 1:
        return None
    if any(each.op != "layer" or each.attrs["layer"].reduces_rows for each in (node, *graph.users[node])):
        return None
    views = [node.attrs["layer"].output]
    for user in graph.users[node]:
        reader: Layer = user.attrs["layer"]
        if any(user.inputs[operand.source] is node for operand in _tables(reader)):
            return None
        views += [operand.view for operand in reader.reads if user.inputs[operand.source] is node]
    candidates = (Planes(node.shape, block) for block in _blocks(node, graph, gpu))
    return next((planes for planes in candidates if all(map(planes.convert, views))), None)


def _blocks(node: Node, graph: Graph, gpu: Gpu) -> list[int]:
    """Those that are better for a tensor than channel-last, the best first."""
    channels = node.shape[-1]
    if is_open(channels):
        return []
    if channels % 4:
        return [1]
    if gpu.has_mma and channels % 16 == 0:
        return []
    # On either side of a stride, blocks narrower than a sector waste more of each than whole pixels do.
    cores = (each.attrs["layer"].core for each in (node, *graph.users[node]))
    strided = any(core and core.window.strides[-1:] > (1,) for core in cores)
    narrowest = SECTOR_BYTES // np.dtype(node.dtype).itemsize if strided else 4
    return [block for block in BLOCKS if block >= narrowest and channels % block == 0]


def _tables(layer: Layer) -> tuple[Operand, ...]:
    """Weights, fills and the tables of gathers, which are indexed in ways of their own."""
    images = {"conv": 1, "pool": 1, "gather": 0}.get(layer.core.op) if layer.core else None
    return () if images is None else layer.arguments[images:]


def has_constant_weights(node: Node) -> bool:
    weights: Operand = node.attrs["layer"].arguments[1]
    return node.inputs[weights.source].is_const and not any(sizes_in(weights.view))


def constant_argument(node: Node, position: int) -> np.ndarray:
    """The values of an argument of a layer's core. Only an axis along which they repeat may be open."""
    argument: Operand = node.attrs["layer"].arguments[position]
    return typical(argument.view).read(node.inputs[argument.source].value)


def with_constant_argument(node: Node, position: int, stored: np.ndarray, view: View) -> Node:
    """The layer with an argument of its core as `view` of a new constant."""
    layer: Layer = node.attrs["layer"]
    assert layer.core
    arguments = list(layer.arguments)
    arguments[position] = Operand(len(node.inputs), view)
    layer = replace(layer, core=replace(layer.core, arguments=tuple(arguments)))
    return layer.node([*node.inputs, b.const(stored)], **node.attrs)


def with_filters_last(node: Node) -> Node:
    """A conv with its constant weights stored so that neighbouring filters lie together."""
    weights = constant_argument(node, 1)
    filters = weights.ndim - len(node.attrs["layer"].shape)
    moved = np.moveaxis(weights, filters, -1).copy()
    axes = [*range(filters), moved.ndim - 1, *range(filters, moved.ndim - 1)]
    return with_constant_argument(node, 1, moved, View.dense(moved.shape).transpose(axes))
