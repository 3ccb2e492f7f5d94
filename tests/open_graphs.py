"""Seeded random graphs whose sizes are open, and random sizes to run them at."""

import numpy as np
from graphs import conv, graph_of, random_array, requantized

from relayq.graph import Window, rearrange, sizes
from relayq.graph import build as b
from relayq.graph import compose as c
from relayq.graph.conditions import CONDITIONS, misfit, open_size, read_with_conditions
from relayq.graph.resize import resize

# Around the edges of words, vectors, blocks and tiles.
EXTENTS = (1, 1, 2, 3, 4, 5, 7, 8, 13, 16, 17, 31, 33)


def pick(rng, choices):
    return choices[rng.integers(len(choices))]


def size(rng, name, always=False, low=1):
    """Open more often than not, and planned for a size that may be far from those that it meets."""
    if always or rng.random() < 0.7:
        return open_size(sizes.Symbol(name, pick(rng, (1, 4, 20, 150)), low))
    return pick(rng, (5, 6, 9))


def image(rng, channels, dtype, rank=2):
    always = rng.integers(rank + 1)
    shape = [size(rng, name, always == axis) for axis, name in enumerate("nhwd"[: rank + 1])]
    return b.placeholder("x", (*shape, channels), dtype)


def window(rng, rank):
    size = [pick(rng, (1, 2, 3, 3, 3, 5)) for _ in range(rank)]
    padding = [(n // 2, n // 2) if rng.random() < 0.7 else (0, int(rng.integers(2))) for n in size]
    return size, {"strides": [pick(rng, (1, 1, 2)) for _ in size], "padding": padding}


def dense_conv(rng):
    rank, groups = pick(rng, (0, 1, 2, 2)), pick(rng, (1, 1, 1, 2))
    x = image(rng, groups * pick(rng, (3, 4, 10, 32)), pick(rng, ("uint8", "int8", "float32")), rank)
    size, options = window(rng, rank)
    sums = conv(rng, x, groups * pick(rng, (1, 4, 24, 70)), size, groups, **options)
    return [
        sums
        if rng.random() < 0.4
        else requantized(rng, sums, residual=b.placeholder("r", sums.shape, "uint8"))
    ]


def wide_3x3(rng):
    """Winograd's kernel takes these."""
    shape = [open_size(sizes.Symbol(name, typical)) for name, typical in zip("nhw", (1, 28, 28), strict=True)]
    return [conv(rng, b.placeholder("x", (*shape, 64), "uint8"), 64, (3, 3), padding=[(1, 1)] * 2)]


def mobile_block(rng):
    x = image(rng, 3, "float32")
    planes = b.placeholder("x", (x.shape[0], 3, *x.shape[1:3]))
    codes = b.quantize(c.channels_last(planes), [0.02, 0.03, 0.04], [128, 120, 100])
    return [
        c.channels_first(
            b.cast(conv(rng, codes, 24, (3, 3), strides=(2, 2), padding=[(1, 1)] * 2), "float32")
        )
    ]


def depthwise(rng):
    channels, rank = pick(rng, (5, 16, 72)), pick(rng, (1, 2, 2, 2))
    size, options = window(rng, rank)
    x = image(rng, channels, pick(rng, ("uint8", "uint8", "float32")), rank)
    return [conv(rng, x, channels, size, channels, **options)]


def pools(rng):
    x = image(rng, pick(rng, (3, 20, 64)), "float32")
    size, options = window(rng, 2)
    sliding, ceil = Window.of(size, **options), bool(rng.integers(2))
    return [
        c.max_pool(x, sliding, ceil),
        c.average_pool(x, sliding, ceil, bool(rng.integers(2))),
        c.mean(x, [1, 2]),
    ]


def products(rng):
    """Of two inputs, with the rows, the columns and the depth open."""
    samples, rows, columns, depth = (size(rng, name, always=name == "k") for name in "nmpk")
    dtype = pick(rng, ("uint8", "int8", "float32"))
    x = b.placeholder("x", (samples, rows, depth), dtype)
    return [c.matmul(x, b.placeholder("y", (samples, depth, columns), dtype.removeprefix("u")))]


def attention(rng):
    """Over a past, which may be empty, and the new tokens."""
    new, past, depth = size(rng, "new", True), size(rng, "past", True, low=0), pick(rng, (8, 32))
    x, cache = b.placeholder("x", (2, new, depth)), b.placeholder("cache", (2, past, depth))
    keys = b.concat([cache, x], 1)
    places = b.arange(0, (past + new,), "float32")
    hidden = b.sub(places, b.reshape(b.arange(past, (new,), "float32"), (new, 1)))
    scores = b.add(c.matmul(x, b.transpose(keys, (0, 2, 1))), b.elementwise("select", hidden, -1e9, 0.0))
    return [c.matmul(c.softmax(b.mul(scores, 0.2)), keys), keys]


def rows(rng):
    x = b.placeholder("x", (size(rng, "n"), size(rng, "m"), size(rng, "k", True)))
    return [
        b.quantize(c.softmax(x), 0.004, 0.0),
        c.normalize(x, [pick(rng, (0, 1, 2))], 0.1),
        b.reduce("max", x, [2]),
    ]


def moves(rng):
    x = image(rng, pick(rng, (1, 3, 12, 40)), pick(rng, ("float32", "uint8")))
    y = x
    for _ in range(3):
        axis = int(rng.integers(4))
        sides = [(int(rng.integers(3)), int(rng.integers(2))) if i == axis else (0, 0) for i in range(4)]
        y = pick(
            rng,
            (
                lambda y: b.transpose(y, rng.permutation(4)),
                lambda y, axis=axis: b.slice_axis(
                    y, axis, *pick(rng, ((-3, None), (0, None, 2), (None, None, -1)))
                ),
                lambda y, axis=axis: b.concat([y, y], axis),
                lambda y, sides=sides: rearrange.pad(y, sides, pick(rng, ("constant", "edge"))),
                lambda y: resize(y, {1: 2 * y.shape[1]}, "nearest", "asymmetric", "floor"),
                lambda y, axis=axis: b.gather(y, b.const([0, -1], "int32"), axis),
            ),
        )(y)
    return [b.add(b.cast(y, "float32"), 1.0)]


KINDS = (
    dense_conv,
    dense_conv,
    wide_3x3,
    mobile_block,
    depthwise,
    pools,
    products,
    attention,
    rows,
    moves,
    moves,
)


def random_open_graph(seed):
    def read():
        graph = graph_of(*KINDS[seed % len(KINDS)](np.random.default_rng(seed)))
        return type(graph)(tuple(sorted(graph.inputs, key=lambda x: x.name != "x")), graph.outputs)

    return read_with_conditions(read)


def random_calls(rng, graph, count, most=60_000):
    """Inputs at sizes that the graph takes, none with more than so many elements."""
    symbols = sorted(sizes.symbols_in([x.shape for x in graph.inputs]), key=str)
    while count:
        values = {x: max(pick(rng, (0, *EXTENTS, 70, 131)), x.low) for x in symbols}
        types = [sizes.at(x.tensor, values) for x in graph.inputs]
        if not misfit(graph.attrs.get(CONDITIONS, ()), values) and max(x.size for x in types) <= most:
            count -= 1
            yield [random_array(rng, x.shape, x.dtype) for x in types]
