"""Each CPU generator at sizes that are chosen at run time, against the NumPy reference."""

import numpy as np
import pytest
from graphs import assert_close
from open_graphs import KINDS, random_calls, random_open_graph
from test_cpu_kernels import seeds, target_for

from relayq.graph.ops import evaluate
from relayq.kernels.jit import compile_graph


def check(seed, target=None):
    graph = random_open_graph(seed)
    compiled = compile_graph(graph, target=target)
    for inputs in random_calls(np.random.default_rng(seed), graph, 8):
        for found, expected in zip(compiled(*inputs), evaluate(graph, *inputs), strict=True):
            assert_close(found, expected)


@pytest.mark.parametrize("seed", seeds(1, 3 * len(KINDS)))
def test_a_random_graph_at_random_sizes(seed):
    check(seed)


@pytest.mark.parametrize("seed", seeds(0, len(KINDS)))
def test_a_random_graph_without_masked_bytes(seed):
    check(100 + seed, target_for(("haswell", "x86-64")[seed % 2]))
