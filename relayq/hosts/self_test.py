"""Try a TVM that is newer than the tested one, so that it fails now and not in the middle of a user's job."""

from typing import Any

import numpy as np

from relayq.graph import Graph, compose
from relayq.graph import build as b
from relayq.kernels.jit import compile_graph, native_target


def check(host: Any) -> None:
    """Take a small layer through the host's IR and its compiler. Raises whatever goes wrong."""
    x, ones = b.placeholder("x", (1, 4)), np.ones((4, 4), "float32")
    graph = host.lift(host.lower(Graph((x,), (compose.dense(x, b.const(ones)),))))
    host.build(graph, native_target())
    (sums,) = compile_graph(graph)(ones[:1])
    if (sums != 4).any():
        raise RuntimeError("a kernel gave a wrong result")
