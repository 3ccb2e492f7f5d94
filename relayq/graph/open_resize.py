"""Resizing along open axes, where the places of the samples are worked out at run time."""

from collections.abc import Callable, Mapping, Sequence

from relayq.graph import build as b
from relayq.graph import compose
from relayq.graph.node import Node
from relayq.graph.sizes import exact_quotient, is_open, most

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
) -> Node:
    """As `resize.resize`, by the "nearest" or the "linear" method."""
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
        x = _picked(x, axis, _ROUNDINGS[rounding](place)) if method == "nearest" else _blended(x, axis, place)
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


def _blended(x: Node, axis: int, place: Node) -> Node:
    first = compose.floor(place)
    weight = compose.along(b.sub(place, first), axis, x.rank)
    lower, upper = _picked(x, axis, first), _picked(x, axis, b.add(first, 1.0))
    return b.add(b.mul(lower, b.sub(1.0, weight)), b.mul(upper, weight))
