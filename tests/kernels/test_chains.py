"""Two layers in one kernel give the bits that they give apart."""

import numpy as np
import pytest
from graphs import assert_close, conv, graph_of, random_inputs, requantized

from relayq.graph import build as b
from relayq.graph import compose as c
from relayq.graph.ops import evaluate
from relayq.kernels.cpu import chains
from relayq.kernels.jit import compile_graph
from relayq.library import Library


@pytest.mark.parametrize(
    ("samples", "size", "stride", "residual", "bordered"),
    [
        (1, 3, 1, True, False),
        (2, 3, 2, False, True),
        pytest.param(3, 5, 1, True, True, marks=pytest.mark.slow),
    ],
)
def test_a_depthwise_conv_and_its_projection(samples, size, stride, residual, bordered, monkeypatch):
    rng, same = np.random.default_rng(samples), [(size // 2, size // 2)] * 2
    x = b.placeholder("x", (samples, 16 * stride, 19, 40), "uint8")
    wide = requantized(
        rng, conv(rng, x, 40, (size, size), 40, padding=same, strides=[stride] * 2), c.hard_swish
    )
    sums = conv(rng, wide, 24, (1, 1))
    y = requantized(rng, sums, residual=b.placeholder("skip", sums.shape, "uint8") if residual else None)
    graph = graph_of(conv(rng, y, 8, (3, 3), padding=[(1, 1)] * 2) if bordered else y)
    inputs = random_inputs(rng, graph)
    (apart,) = compile_graph(graph)(*inputs)
    monkeypatch.setattr(chains, "LARGE_BYTES", 0)
    library = Library(graph, "cpu")
    assert "cpu.depthwise_then_conv" in [kernel["name"] for kernel in library.manifest.kernels.values()]
    np.testing.assert_array_equal(library(*inputs), apart)
    if not bordered:
        assert_close(apart, evaluate(graph, *inputs)[0])
