"""Whole CUDA modules at sizes that are chosen at run time, against the NumPy reference."""

import numpy as np
import pytest
from gpus import runnable
from graphs import assert_close
from open_graphs import KINDS, random_calls, random_open_graph

from relayq.errors import RelayqError
from relayq.graph.ops import evaluate
from relayq.library import Library

pytestmark = [pytest.mark.cuda, pytest.mark.slow]


@pytest.mark.parametrize("seed", range(len(KINDS) + 3))
def test_a_random_graph_at_random_sizes(seed):
    graph = random_open_graph(seed)
    library = Library(graph, runnable((75, 80)[seed % 2]))
    for inputs in random_calls(np.random.default_rng(seed), graph, 4, most=8_000):
        results = library(*inputs)
        results = results if isinstance(results, tuple) else [results]
        for found, expected in zip(results, evaluate(graph, *inputs), strict=True):
            assert_close(found, expected)


def test_a_bad_size_is_refused_before_any_launch():
    library = Library(random_open_graph(2), runnable(80))
    with pytest.raises(RelayqError, match="h must be from 1"):
        library(np.zeros((1, 0, 4, 64), "uint8"))
