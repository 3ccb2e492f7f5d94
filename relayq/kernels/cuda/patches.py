"""Takes the stride out of a first layer, whose few channels would be gathered from every other pixel.

The map that quantizes its input still writes NCHW, but with the pixels of each patch of `strides` together,
so that a patch of 2x2 is a word. The conv then slides over patches, with the channels as a third axis of its
window: 7x7 pixels of 3 channels become 3x4x4 words, and neighbouring threads read neighbouring words.
"""

import math
from dataclasses import replace

import numpy as np

from relayq.graph import build as b
from relayq.graph.layer import Layer, Operand, with_arguments
from relayq.graph.node import Node, Shape, TensorType, Window
from relayq.graph.sizes import ceil_div, is_open
from relayq.graph.view import View
from relayq.kernels.cuda.device import CHUNK_BYTES
from relayq.kernels.cuda.layout import constant_argument, has_constant_weights


def without_stride(node: Node) -> Node:
    """The same conv on patches, where that costs neither a launch nor more products. Else the node itself."""
    if not _suits(node):
        return node
    layer: Layer = node.attrs["layer"]
    assert layer.core
    (data, _, fill), window = layer.arguments, layer.core.window
    filters = _by_patch(constant_argument(node, 1), window)
    if ceil_div(filters[0].size, CHUNK_BYTES) > ceil_div(window.taps, 4):
        return node

    patches = _as_patches(node.inputs[data.source], data.view.shape, *window.strides)
    if patches is None:
        return node
    samples, channels, *extents, pixels = patches.shape
    before = -(-np.array(window.padding)[:, 0] // window.strides)
    after = np.maximum(np.add(layer.shape[1:3], filters.shape[2:4]) - 1 - before - extents, 0)
    window = Window.of(
        filters.shape[1:4], padding=[(0, 0), *zip(before.tolist(), after.tolist(), strict=True)]
    )
    by_sample, *_, by_channel = fill.view.strides
    fills = View((samples, channels, 1, 1, pixels), (by_sample, by_channel, 0, 0, 0), fill.view.offset)

    def deeper(view: View) -> View:
        return View((samples, 1, *view.shape[1:]), (view.strides[0], 0, *view.strides[1:]), view.offset)

    node = node.with_attrs(layer=layer.with_views(deeper))
    return with_arguments(node, [patches, b.const(filters), Operand(fill.source, fills)], window=window)


def _suits(node: Node) -> bool:
    layer: Layer = node.attrs["layer"]
    assert layer.core
    (data, weights, _), window = layer.arguments, layer.core.window
    return (
        data.view.is_dense
        and layer.dtype(data) in b.INT8_TYPES
        and data.view.shape[-1] < 4
        and has_constant_weights(node)
        and (len(weights.view.shape), layer.core.groups, window.dilation) == (4, 1, (1, 1))
        and all(stride in (2, 4, 8, 16, 32) for stride in window.strides)
        and not is_open(data.view.shape[1:3])
        and not any(np.mod(data.view.shape[1:3], window.strides))
    )


def _by_patch(filters: np.ndarray, window: Window) -> np.ndarray:
    """With zeros around them, so that they start and end on the edges of patches."""
    zeros = []
    for size, stride, (before, _) in zip(window.size, window.strides, window.padding, strict=True):
        zeros.append((-before % stride, (before - size) % stride))
    padded = np.pad(filters, [(0, 0), *zeros, (0, 0)])
    (count, height, width, channels), (down, across) = padded.shape, window.strides
    split = padded.reshape(count, height // down, down, width // across, across, channels)
    return split.transpose(0, 5, 1, 3, 2, 4).reshape(count, channels, height // down, width // across, -1)


def _as_patches(node: Node, images: Shape, down: int, across: int) -> Node | None:
    """A map that makes `images`, as one over `[samples, channels, rows, columns, pixels of a patch]`."""
    layer: Layer | None = node.attrs["layer"] if node.op == "layer" else None
    if not layer or layer.core or layer.reduces_rows or node.size != math.prod(images):
        return None
    views = {operand: view for operand in layer.operands if (view := operand.view.reshape(images))}
    if not layer.output.is_dense or views.keys() != set(layer.operands):
        return None
    samples, height, width, channels = images
    shape = (samples, channels, height // down, width // across, down * across)

    def patched(operand: Operand) -> Operand:
        sample, row, column, channel = views[operand].strides
        view = View(shape, (sample, channel, row * down, column * across, column), operand.view.offset)
        return Operand(
            operand.source, replace(view, block=across, block_stride=row) if row or column else view
        )

    moved = replace(layer.with_reads(patched), shape=shape, output=View.dense(shape))
    return replace(moved, result=TensorType(shape, node.dtype)).node(node.inputs)
