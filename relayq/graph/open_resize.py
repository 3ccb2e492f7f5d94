"""Resizing along open axes, where the places of the samples are worked out at run time."""

from collections.abc import Callable, Mapping, Sequence
from functools import reduce

from relayq.graph import build as b
from relayq.graph import compose
from relayq.graph.node import Node
from relayq.graph.sizes import exact_quotient, is_open, most

Taps = list[tuple[Node, Node]]
"""Along one axis: whole-numbered places, each with its weight."""

_ROUNDINGS: dict[str, Callable[[Node], Node]] = {
    "floor": compose.floor,
    "ceil": compose.ceiling,
    "round": lambda place: b.elementwise("round", place),
    "round_prefer_floor": lambda place: compose.ceiling(b.sub(place, 0.5)),
    "round_prefer_ceil": lambda place: compose.floor(b.add(place, 0.5)),
}
# With these, nearest neighbours by a whole factor only repeat each pixel.
_REPEATING = {
    ("asymmetric", "floor"),
    ("tf_half_pixel_for_nn", "floor"),
    *(
        (name, f"round{tie}")
        for name in ("half_pixel", "pytorch_half_pixel")
        for tie in ("", "_prefer_floor", "_prefer_ceil")
    ),
}


def repeated(x: Node, repeats: Sequence[int]) -> Node:
    """Each element so many times along each axis, as one view."""
    spaced, copies = [], []
    for n, factor in zip(x.shape, repeats, strict=True):
        spaced += [n, 1] if factor > 1 else [n]
        copies += [n, factor] if factor > 1 else [n]
    shape = [n * factor for n, factor in zip(x.shape, repeats, strict=True)]
    return b.reshape(b.broadcast(b.reshape(x, spaced), copies), shape)


def resize_open_axes(
    x: Node,
    sizes: Mapping[int, int],
    method: str,
    coordinates: str,
    rounding: str,
    scales: Mapping[int, float] | None,
    cubic_slope: float,
) -> Node:
    """As `resize.resize`, without antialiasing."""
    repeats = [1] * x.rank
    for axis, m in sizes.items():
        n = x.shape[axis]
        factor = exact_quotient(m, n)
        is_whole = factor is not None and not is_open(factor) and (not scales or scales[axis] == factor)
        if is_whole and (factor == 1 or (method == "nearest" and (coordinates, rounding) in _REPEATING)):
            repeats[axis] = factor or 1
            continue
        scale = b.as_node(scales[axis]) if scales else b.div(m, n)
        place = _places(coordinates, n, m, scale)
        if method == "nearest":
            x = _picked(x, axis, _ROUNDINGS[rounding](place))
        else:
            x = _blended(x, axis, taps_around(place, method, cubic_slope))
    return repeated(x, repeats)


def _places(coordinates: str, n: int, m: int, scale: Node) -> Node:
    """In float32, as ONNX Runtime has them."""
    i = b.arange(0, (m,), "float32")
    if coordinates == "asymmetric":
        return b.div(i, scale)
    if coordinates == "align_corners":
        return b.div(b.mul(i, n - 1), most(m - 1, 1))
    centre = b.div(b.add(i, 0.5), scale)
    if coordinates == "tf_half_pixel_for_nn":
        return centre
    if coordinates == "half_pixel_symmetric":
        centre = b.add(centre, b.mul(b.sub(n, b.div(m, scale)), 0.5))
    place = b.sub(centre, 0.5)
    return b.mul(place, b.minimum(m - 1, 1.0)) if coordinates == "pytorch_half_pixel" else place


def _picked(x: Node, axis: int, indices: Node) -> Node:
    """Indices past an edge read that edge."""
    return b.gather(x, b.cast(compose.clip(indices, 0.0, x.shape[axis] - 1), "int32"), axis)


def _blended(x: Node, axis: int, taps: Taps) -> Node:
    return reduce(
        b.add, (b.mul(_picked(x, axis, place), compose.along(weight, axis, x.rank)) for place, weight in taps)
    )


def taps_around(place: Node, method: str, cubic_slope: float = -0.75) -> Taps:
    """By the "nearest", "linear" or "cubic" method."""
    if method == "nearest":
        return [(b.elementwise("round", place), b.const(1, "float32"))]
    below = compose.floor(place)
    fraction = b.sub(place, below)
    if method == "linear":
        return [(below, b.sub(1.0, fraction)), (b.add(below, 1.0), fraction)]

    def weight(step: int) -> Node:
        distance, a = b.elementwise("abs", b.sub(fraction, step)), cubic_slope
        coefficients = (a + 2, -a - 3, 0, 1) if step in (0, 1) else (a, -5 * a, 8 * a, -4 * a)
        return reduce(lambda total, each: b.add(b.mul(total, distance), each), map(b.as_node, coefficients))

    return [(b.add(below, step), weight(step)) for step in (-1, 0, 1, 2)]
