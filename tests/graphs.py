"""Small graphs of primitives with seeded random operands, for the tests of passes and kernels."""

import numpy as np

from relayq.graph import Graph, Window
from relayq.graph import build as b
from relayq.graph import compose as c
from relayq.graph.node import post_order


def random_array(rng, shape, dtype="float32"):
    if dtype.startswith("float"):
        return rng.standard_normal(shape).astype(dtype)
    limits = np.iinfo(dtype if dtype.endswith("int8") else "int8")
    return rng.integers(limits.min, limits.max + 1, shape).astype(dtype)


def graph_of(*outputs):
    return Graph(tuple(node for node in post_order(outputs) if node.op == "input"), outputs)


def random_inputs(rng, graph):
    """An input that indexes a table picks from both its ends, and stays within it."""
    arrays = {node: random_array(rng, node.shape, node.dtype) for node in graph.inputs}
    limits = {}
    for node in graph.nodes:
        if node.op in ("gather", "packed_gather"):
            packed = node.op == "packed_gather"
            rows = node.attrs["packing"].filters if packed else node.inputs[0].shape[node.attrs["axis"]]
            for indices in arrays.keys() & post_order([node.inputs[not packed]]):
                limits[indices] = min(rows, limits.get(indices, rows))
    for indices, rows in limits.items():
        arrays[indices] = rng.integers(-rows, rows, indices.shape).astype(indices.dtype)
    return list(arrays.values())


def assert_close(found, expected, tolerance=2e-5):
    """Sums of integers are exact; codes may differ by one step where a value lies on a rounding boundary."""
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    if found.dtype.itemsize == 1:
        difference = np.abs(found.astype(int) - expected)
        assert difference.max() <= 1
        assert np.count_nonzero(difference) <= 2 + difference.size // 50
    elif found.dtype.kind == "i":
        np.testing.assert_array_equal(found, expected)
    else:
        finite = np.abs(expected[np.isfinite(expected)])
        np.testing.assert_allclose(found, expected, rtol=tolerance, atol=tolerance * finite.max(initial=0))


def conv(rng, x, filters, size, groups=1, **window):
    """On random constant weights, and padded with a different value for each channel if the data is 8-bit."""
    integer = x.dtype != "float32"
    weights = random_array(rng, (filters, *size, x.shape[-1] // groups), "int8" if integer else "float32")
    fill = b.const(random_array(rng, x.shape[-1:], x.dtype)) if integer else 0
    return b.conv(x, b.const(weights), Window.of(size, **window), groups, fill)


def requantized(rng, sums, activation=c.relu, dtype="uint8", residual=None):
    """The usual epilogue, scaled so that the codes use their range and some saturate."""
    channels, weights = sums.shape[-1], sums.inputs[1]
    spread = np.sqrt(weights.size / channels) * (1 if sums.dtype == "float32" else 1e4)
    y = b.add(
        b.mul(b.cast(sums, "float32"), rng.uniform(0.5, 2, channels) / spread), rng.normal(size=channels)
    )
    if residual is not None:
        y = b.add(
            y, b.dequantize(residual, rng.uniform(0.005, 0.02, channels), rng.integers(0, 99, channels))
        )
    return b.quantize(activation(y), rng.uniform(0.01, 0.03, channels), rng.integers(0, 60, channels), dtype)


def random_conv(rng, depthwise=False):
    """Any rank, grouping, stride, dilation, padding and data type."""
    rank = int(rng.choice([0, 1, 2, 2, 2, 2, 3][int(depthwise) :]))
    size = rng.choice([1, 2, 3, 3, 3, 5] if rank < 3 else [1, 2, 3], rank).tolist()
    window = {
        "strides": rng.choice([1, 1, 2, 3], rank).tolist(),
        "dilation": rng.choice([1, 1, 1, 2], rank).tolist(),
        "padding": rng.integers(0, 3, (rank, 2)).tolist(),
    }
    spatial = [span + int(rng.integers(0, 16 // rank)) for span in Window.of(size, **window).span]
    groups = int(rng.choice([5, 16, 24, 72] if depthwise else [1, 1, 1, 2, 6]))
    depth, filters = (
        (1, 1) if depthwise else (int(rng.choice(n)) for n in ([1, 3, 4, 6, 10, 32], [1, 4, 10, 24, 70]))
    )
    x = b.placeholder(
        "x", (rng.integers(1, 3), *spatial, groups * depth), str(rng.choice(["uint8", "int8", "float32"]))
    )
    sums = conv(rng, x, groups * filters, size, groups, **window)
    if rng.random() < 0.4:
        return graph_of(sums)
    residual = b.placeholder("residual", sums.shape, "uint8") if rng.random() < 0.5 else None
    activation = [c.relu, c.silu, c.hard_swish, c.gelu][rng.integers(4)]
    return graph_of(requantized(rng, sums, activation, str(rng.choice(["uint8", "int8"])), residual))


def mobile_block(rng):
    x = b.placeholder("x", (1, 3, 20, 20))
    codes = b.quantize(c.channels_last(x), [0.02, 0.03, 0.04], [128, 120, 100])
    stem = requantized(rng, conv(rng, codes, 24, (3, 3), strides=(2, 2), padding=[(1, 1)] * 2), c.hard_swish)
    wide = requantized(rng, conv(rng, stem, 72, (1, 1)), c.silu)
    wide = requantized(rng, conv(rng, wide, 72, (3, 3), 72, padding=[(1, 1)] * 2), c.gelu)
    return graph_of(requantized(rng, conv(rng, wide, 24, (1, 1)), lambda y: y, residual=stem))
