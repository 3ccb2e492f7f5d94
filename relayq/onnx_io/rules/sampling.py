"""Ops that read an image between its pixels, as a weighted sum of gathers."""

import itertools
import math
from collections.abc import Sequence
from functools import reduce

from relayq.graph import Node, compose, integers
from relayq.graph import build as b
from relayq.graph.open_resize import Taps, taps_around
from relayq.graph.sizes import ceil_div
from relayq.onnx_io.call import OnnxCall, rule


def _within(place: Node, low: b.Value, high: b.Value) -> Node:
    """A NaN goes to `low`, so that it is a safe index."""
    return b.elementwise("select", b.sub(place, low), b.minimum(place, high), low)


def _terms(image: Node, sample: Node, taps: Sequence[Taps]) -> list[Node]:
    """A weighted pixel for each combination of taps. The image is channel-last, and `sample` int32."""
    pixels, terms = b.reshape(image, (math.prod(image.shape[:-1]), image.shape[-1])), []
    for combination in itertools.product(*taps):
        row = sample
        for (place, _), extent in zip(combination, image.shape[1:-1], strict=True):
            row = b.integer(
                "iadd", b.integer("imul", row, extent), b.cast(_within(place, 0, extent - 1), "int32")
            )
        weight = reduce(b.mul, (each for _, each in combination))
        terms.append(b.mul(b.gather(pixels, row), b.reshape(weight, (*weight.shape, 1))))
    return terms


def _zero_outside(weight: Node, place: Node, low: b.Value, high: b.Value) -> Node:
    return b.elementwise("select", b.maximum(b.sub(low, place), b.sub(place, high)), 0.0, weight)


def _reflected(place: Node, low: Node, high: Node) -> Node:
    period = b.maximum(b.mul(b.sub(high, low), 2.0), 1e-30)
    offset = b.sub(place, low)
    return b.add(
        b.elementwise("abs", b.sub(offset, b.mul(b.elementwise("round", b.div(offset, period)), period))), low
    )


@rule("GridSample")
def grid_sample(call: OnnxCall) -> Node:
    image, grid = compose.channels_last(call.real(0)), call.real(1)
    method, padding = call.attrs["mode"].removeprefix("bi"), call.attrs["padding_mode"]
    aligned = call.attrs["align_corners"]

    def along(position: int, extent: int) -> Taps:
        given = b.reshape(b.window_of(grid, grid.rank - 1, position, 1), grid.shape[:-1])
        spread = b.mul(b.add(given, 1.0), extent - 1 if aligned else extent)
        place = b.mul(spread if aligned else b.sub(spread, 1.0), 0.5)
        edge = 0.0 if aligned else 0.5
        taps = taps_around(place, method)
        if padding == "reflection":
            return [(_reflected(x, b.as_node(-edge), b.add(extent - 1, edge)), weight) for x, weight in taps]
        if padding == "zeros":
            return [(x, _zero_outside(weight, x, 0, extent - 1)) for x, weight in taps]
        return taps

    extents = image.shape[1:-1]
    taps = [along(len(extents) - 1 - axis, extent) for axis, extent in enumerate(extents)]
    sample = compose.along(b.arange(0, image.shape[:1], "int32"), 0, grid.rank - 1)
    return compose.channels_first(reduce(b.add, _terms(image, sample, taps)))


@rule("RoiAlign")
def roi_align(call: OnnxCall) -> Node:
    """The points form `[boxes, rows, points of a bin, columns, points of a bin]`."""
    image, boxes = compose.channels_last(call.real(0)), b.mul(call.real(1), call.attrs["spatial_scale"])
    is_centred = call.attrs.get("coordinate_transformation_mode") == "half_pixel"
    count, bins = boxes.shape[0], (call.attrs["output_height"], call.attrs["output_width"])
    boxes = b.sub(boxes, 0.5 * is_centred)

    def along(axis: int) -> tuple[Taps, Node, Node]:
        """The taps, whether each point is used, and how many of a bin's are."""
        start, end = (b.reshape(b.window_of(boxes, 1, i - axis, 1), (count, 1, 1, 1, 1)) for i in (1, 3))
        size = b.div(b.sub(end, start) if is_centred else b.maximum(b.sub(end, start), 1.0), bins[axis])
        extent, most = image.shape[axis + 1], call.attrs["sampling_ratio"]
        points = b.as_node(most) if most else compose.ceiling(size)
        if not most:  # A box that is larger than the image would need more.
            most = ceil_div(extent, bins[axis]) + 1
            points = b.cast(integers.in_range(b.cast(b.maximum(points, 0.0), "int32"), most + 1), "float32")
        step, bin_number = (
            compose.along(b.arange(0, (n,), "float32"), 2 * axis + i, 5)
            for n, i in ((most, 2), (bins[axis], 1))
        )
        place = b.add(start, b.mul(size, b.add(bin_number, b.div(b.add(step, 0.5), b.maximum(points, 1.0)))))
        taps = taps_around(_within(place, 0, extent - 1), "linear")
        return (
            [(x, _zero_outside(weight, place, -1, extent)) for x, weight in taps],
            b.sub(points, step),
            points,
        )

    (rows, row_used, row_points), (columns, column_used, column_points) = along(0), along(1)
    sample = b.reshape(integers.in_range(call.tensor(2), image.shape[0]), (count, 1, 1, 1, 1))
    terms, is_used = _terms(image, sample, [rows, columns]), b.minimum(row_used, column_used)
    is_used = b.reshape(b.with_rank(is_used, 5), (*b.with_rank(is_used, 5).shape, 1))
    if call.attrs["mode"] == "max":
        largest = b.reduce(
            "max", b.elementwise("select", is_used, reduce(b.maximum, terms), -math.inf), [2, 4]
        )
        pooled = b.elementwise("select", b.reduce("max", is_used, [2, 4]), largest, 0.0)
    else:
        total = b.reduce("sum", b.elementwise("select", is_used, reduce(b.add, terms), 0.0), [2, 4])
        points = b.maximum(b.mul(row_points, column_points), 1.0)
        pooled = b.div(total, b.reshape(points, (*points.shape, 1)))
    return compose.channels_first(b.reshape(pooled, (count, *bins, image.shape[-1])))
