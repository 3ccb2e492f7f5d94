"""Whether a model that fixes its batch would do for another."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from relayq.errors import RelayqError
from relayq.graph import Graph, Node, TensorType
from relayq.graph.sizes import typical
from relayq.kernels.jit import Opaque, compile_graph
from relayq.passes.samples import keeps_samples_apart


def check_new_batch(
    graph: Graph,
    declared: Mapping[str, int],
    read_with: Callable[[Sequence[Node]], Graph],
    opaque: Opaque | None,
) -> None:
    """Refuse a batch size in place of the one that the model fixes, if the model then mixes the samples.

    `declared` has the model's own size for those inputs, and `read_with` reads it on other inputs.
    """
    name, size = next(iter(declared.items()))
    if keeps_samples_apart(graph, next(node.shape[0] for node in graph.inputs if node.name == name)):
        return

    def with_batches(count: int) -> Graph:
        shapes = [
            (count * declared[x.name], *x.shape[1:]) if x.name in declared else x.shape for x in graph.inputs
        ]
        return read_with(
            [
                replace(x, type=TensorType(typical(shape), x.dtype))
                for x, shape in zip(graph.inputs, shapes, strict=True)
            ]
        )

    alone, rng = with_batches(1), np.random.default_rng(0)
    shared = {x.name: _made_up(x, rng) for x in alone.inputs}
    calls = [
        [_made_up(x, rng) if x.name in declared else shared[x.name] for x in alone.inputs] for _ in range(2)
    ]
    joined = [
        np.concatenate(pair) if x.name in declared else pair[0]
        for x, *pair in zip(alone.inputs, *calls, strict=True)
    ]
    run_alone = compile_graph(alone, opaque)
    apart = zip(*(run_alone(*inputs) for inputs in calls), strict=True)
    if not all(map(_is_joined, compile_graph(with_batches(2), opaque)(*joined), apart)):
        raise RelayqError(
            f"The model has its batch of {size} written into it, so with another for {name!r} the samples "
            "would mix. Keep that batch, or export the model with the one that you want."
        )


def _made_up(node: Node, rng: np.random.Generator) -> np.ndarray:
    values = rng.standard_normal(node.shape) if "float" in node.dtype else rng.integers(2, size=node.shape)
    return np.asarray(values).astype(node.dtype)


def _is_joined(whole: np.ndarray, parts: Sequence[np.ndarray]) -> bool:
    """Whether the result of a batch is those of its two halves, joined along some axis."""
    candidates = [np.concatenate(parts, axis) for axis in range(parts[0].ndim)]
    if np.array_equal(parts[0], parts[1]):  # It does not depend on the samples.
        candidates.append(parts[0])
    tolerance = 1e-3 * np.abs(whole[np.isfinite(whole)], dtype="float64").max(initial=0)
    return any(
        x.shape == whole.shape and np.allclose(x, whole, 0, tolerance, equal_nan=True) for x in candidates
    )
