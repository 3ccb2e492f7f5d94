"""A pool over a whole image has too few results to share among many threads, unless it goes by bands."""

import math

from relayq.graph import build as b
from relayq.graph.layer import Layer, arguments_of, with_arguments
from relayq.graph.node import Node, Window
from relayq.graph.sizes import is_open, typical

# A band holds this many pixels at least, so that the second pool has little left to do.
BAND_PIXELS = 14


def by_bands(node: Node) -> Node:
    """A global pool as one over the results of another, which pools bands of rows. Else the node itself."""
    layer: Layer = node.attrs["layer"]
    assert layer.core
    data, window, kind = arguments_of(node)[0], layer.core.window, layer.core.kind
    if layer.core.op != "pool" or not window.size or window != Window.of(data.shape[1:-1]):
        return node
    (height, *row), rows = window.size, _band_height(window)
    if not rows:
        return node
    ones = [1] * len(row)
    bands = b.pool(kind, data, Window.of([rows, *row], [rows, *ones]))
    fill = b.broadcast(b.const(b.neutral(kind, bands.dtype), bands.dtype), layer.arguments[-1].view.shape)
    return with_arguments(node, [bands, fill], window=Window.of([height // rows, *ones]))


def _band_height(window: Window) -> int:
    """It divides the image's. 0 if no band is large enough."""
    height, *row = window.size
    pixels = typical(math.prod(row))
    if is_open(height):
        return int(pixels >= BAND_PIXELS)
    fewest = max(BAND_PIXELS, math.isqrt(height * pixels))
    return next((n for n in range(1, height // 2 + 1) if height % n == 0 and n * pixels >= fewest), 0)
