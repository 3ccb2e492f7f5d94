"""The kernel that skips zeros gives the direct kernel's sums, whatever the zeros are."""

import numpy as np
import pytest
from graphs import assert_close, conv, graph_of, random_array, requantized
from test_cpu_kernels import seeds, target_for

import relayq
from relayq.graph import LayerInfo, sizes
from relayq.graph import build as b
from relayq.graph.conditions import open_size, read_with_conditions
from relayq.graph.ops import evaluate
from relayq.kernels.jit import compile_graph, compile_kernel

CPUS = ("cascadelake", "haswell", "alderlake", "skylake-avx512")


def sparse_conv(rng, x, filters, size, **window):
    return conv(rng, x, filters, size, **window).with_attrs(info=LayerInfo("conv2d", density=0.05))


def sparse_codes(rng, shape, density):
    """Zeros come in single bytes, in words and in whole pixels."""
    codes = random_array(rng, shape, "uint8") * (rng.random(shape) < density)
    return codes * (rng.random((*shape[:-1], 1)) < max(density, 0.8))


def sparse_nodes(compiled):
    return [
        x for x in compiled.graph.nodes if x.op == "kernel" and x.attrs["kernel"].name == "cpu.conv_sparse"
    ]


@pytest.mark.parametrize("seed", seeds(2, 12))
def test_random_layers_at_any_density(seed):
    rng, target = np.random.default_rng(seed), target_for(CPUS[seed % 4])
    channels, filters = int(rng.choice([68, 96, 260, 520])), int(rng.choice([96, 130, 200, 272]))
    size = [(1, 1), (3, 1), (2, 3)][seed % 3]
    x = b.placeholder("x", (1 + seed % 2, 11, int(rng.choice([9, 27])), channels), "uint8")
    sums = sparse_conv(rng, x, filters, size, strides=(1, 1 + seed // 6), padding=[(1, 0), (0, 1)])
    bordered = conv(rng, requantized(rng, sums), 4, (3, 3), padding=[(1, 1)] * 2)
    compiled = compile_graph(graph_of(sums), target=target)
    (node,) = sparse_nodes(compiled)
    kernel = node.attrs["kernel"]
    knobs = {name: int(rng.choice(values)) for name, values in kernel.space().items()}
    for threaded in (compiled.functions[node], compile_kernel(kernel, target, knobs)):
        compiled.functions[node] = threaded
        for density in (0, 0.1, 1):
            codes = sparse_codes(rng, x.shape, density)
            np.testing.assert_array_equal(compiled(codes)[0], evaluate(graph_of(sums), codes)[0])
    if seed > 1:
        plain = graph_of(bordered).rewrite(lambda _, n: n.with_attrs(info=LayerInfo("")) if n.info else n)
        found, expected = (compile_graph(g, target=target)(codes)[0] for g in (graph_of(bordered), plain))
        np.testing.assert_array_equal(found, expected)


@pytest.mark.slow
def test_threads_share_no_sums():
    rng = np.random.default_rng(0)
    x = b.placeholder("x", (1, 28, 28, 512), "uint8")
    graph = graph_of(sparse_conv(rng, x, 256, (1, 1)))
    model, codes = relayq.build(relayq.hosts.current().lower(graph)).model, sparse_codes(rng, x.shape, 0.4)
    (expected,) = evaluate(graph, codes)
    for _ in range(20):
        np.testing.assert_array_equal(model(codes), expected)


@pytest.mark.slow
@pytest.mark.parametrize("cpu", CPUS[:2])
def test_open_sizes(cpu):
    rng = np.random.default_rng(0)

    def network():
        shape = [
            open_size(sizes.Symbol(name, typical)) for name, typical in zip("nhw", (1, 9, 9), strict=True)
        ]
        sums = sparse_conv(
            rng, b.placeholder("x", (*shape, 128), "uint8"), 160, (1, 3), padding=[(0, 0), (1, 1)]
        )
        return graph_of(requantized(rng, sums))

    graph = read_with_conditions(network)
    compiled = compile_graph(graph, target=target_for(cpu))
    assert sparse_nodes(compiled)
    for shape in [(1, 1, 1), (3, 5, 7), (2, 19, 17)]:
        codes = sparse_codes(rng, (*shape, 128), 0.3)
        assert_close(compiled(codes)[0], evaluate(graph, codes)[0])
