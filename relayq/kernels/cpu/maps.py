"""The axes on which a layer without a core is best run. Its elements are independent, so any will do."""

import math
from functools import partial

from relayq.graph.layer import Layer
from relayq.graph.sizes import common_factor, is_open
from relayq.graph.view import View

# Rows shorter than this many vectors waste lanes, and longer ones are too few to share among threads.
SHORT_ROW, LONG_ROW = 4, 256


def with_better_rows(layer: Layer, lanes: int) -> Layer | None:
    """The layer with its last axes cut into rows of another length, if its own suit vectors badly."""
    if layer.core or is_open(layer.shape[-1]) or SHORT_ROW * lanes <= layer.shape[-1] <= LONG_ROW * lanes:
        return None
    for axis in range(len(layer.shape)):
        outer, size = layer.shape[:axis], math.prod(layer.shape[axis:])
        factor = common_factor(size)
        lengths = [n for n in range(SHORT_ROW * lanes, min(factor, LONG_ROW * lanes) + 1) if factor % n == 0]
        flat = (
            layer.with_views(partial(View.reshape, shape=(*outer, size)))
            if lengths or is_open(size)
            else None
        )
        if flat and lengths:
            length = min(lengths, key=lambda n: (-n % (SHORT_ROW * lanes) / n, -n))
            return flat.with_views(partial(View.reshape, shape=(*outer, size // length, length)))
        if flat:
            return flat
    return None


def is_transposed(view: View) -> bool:
    """Whether neighbouring pixels lie together, and neighbouring channels do not."""
    return view.strides[-2:-1] == (1,) and view.strides[-1] not in (0, 1)


def with_adjacent_pixels(layer: Layer, lanes: int) -> Layer | None:
    """The layer with the axis along which a transposed operand lies as the last of its pixels."""
    *pixels, channels = range(len(layer.shape))
    for axis in pixels:
        order = [*(other for other in pixels if other != axis), axis, channels]
        moved = layer.with_views(partial(View.transpose, axes=order))
        if moved and layer.shape[axis] >= lanes // 2 and any(is_transposed(x.view) for x in moved.operands):
            return moved
    return None
