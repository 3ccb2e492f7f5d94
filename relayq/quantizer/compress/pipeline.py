"""The steps of weight compression in order: find the matrices, choose their types, round them."""

from __future__ import annotations

import logging
import math
import tempfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from relayq.config import QConfig
from relayq.errors import RelayqError
from relayq.graph.node import Graph, Node
from relayq.graph.sizes import bounds
from relayq.graph.state import logits_of
from relayq.graph.usual_sizes import with_seen_sizes
from relayq.graph.verify import Form, gives
from relayq.kernels.jit import Opaque
from relayq.passes.annotate import prepare
from relayq.passes.matrices import Matrix
from relayq.passes.simplify import simplify
from relayq.quantizer.compress.attempt import Attempt, as_asked, asked_types
from relayq.quantizer.compress.decoders import compress_decoder
from relayq.quantizer.compress.layer_inputs import Recording, random_tokens, token_inputs
from relayq.quantizer.compress.masks import compress_masks
from relayq.quantizer.compress.options import BITS, Options
from relayq.quantizer.compress.positions import compress_positions
from relayq.quantizer.findings import Findings, LayerFindings
from relayq.quantizer.runner import samples_of

logger = logging.getLogger("relayq")


@gives(Form.SIMULATED)
def compress(
    graph: Graph, options: Options, config: QConfig, dataset: Any = None, opaque: Opaque | None = None
) -> Graph:
    """`config` gives the layers to skip. The result's attribute `findings` has each layer's error."""
    graph, skipped = prepare(graph, config)
    graph, matrices = _find_matrices(graph, skipped, options)
    if not matrices:
        logger.warning("Nothing was compressed, and the model stays in float: relayq.layers says why.")
        return graph
    if _is_guardable(graph, options, config, dataset):
        attempt, graph, findings = compress_decoder(graph, matrices, options, config, dataset, opaque)
    else:
        if options.max_divergence is not None:
            raise RelayqError(
                "max_divergence is for a decoder: a model with `logits`, and past_key_values of open length."
            )
        attempt, graph, findings = _compress_any(graph, matrices, options, dataset, opaque)
    layers = tuple(
        LayerFindings(node.info.order, attempt.errors[matrix].sqnr_db)
        for node, matrix in matrices.items()
        if node.info and node.info.order is not None
    )
    graph = compress_masks(compress_positions(simplify(graph)))
    return replace(graph, attrs={**graph.attrs, "findings": replace(findings, layers=layers)})


def _is_guardable(graph: Graph, options: Options, config: QConfig, dataset: Any) -> bool:
    """Whether it is a decoder that can read a whole text, and there is cause to run it."""
    logits = logits_of(graph)
    has_cause = config.guard or options.max_divergence or dataset is not None
    return bool(logits and bounds(logits.shape[1])[0] == 1 < bounds(logits.shape[1])[1] and has_cause)


def _compress_any(
    graph: Graph, matrices: Mapping[Node, Matrix], options: Options, dataset: Any, opaque: Opaque | None
) -> tuple[Attempt, Graph, Findings]:
    source, fitted = dataset, set(matrices.values())
    if dataset is None:
        source, fitted = _without_data(graph, matrices, options)
    with tempfile.TemporaryDirectory(prefix="relayq-") as folder:
        recording = None if source is None else Recording(samples_of(source, graph), graph, Path(folder))
        attempt = as_asked(graph, matrices, options, recording, fitted, opaque)
    result = graph.rewrite(attempt.replace)
    if recording is None or dataset is None:
        return attempt, result, Findings("weights")
    seen = with_seen_sizes(result, [batch.given for batch in recording.batches])
    return attempt, seen, Findings("weights", recording.samples)


def _find_matrices(
    graph: Graph, skipped: Mapping[int | None, str], options: Options
) -> tuple[Graph, dict[Node, Matrix]]:
    """The graph with a reason on each layer that stays in float, and the others' matrices, tied ones once."""
    found: dict[Node, Matrix] = {}
    distinct: list[Matrix] = []

    def decide(_: Node, node: Node) -> Node:
        if node.info is None or node.info.precision.startswith("int"):
            return node
        matrix = Matrix.of(node)
        if reason := skipped.get(node.info.order) or _obstacle(node, matrix, options):
            precision = node.info.precision if node.op == "opaque" else "float32"
            return node.with_attrs(info=replace(node.info, precision=precision, reason=reason))
        assert matrix
        found[node] = next(filter(matrix.equals, distinct), matrix)
        if found[node] is matrix:
            distinct.append(matrix)
        return node

    return graph.rewrite(decide), found


def _obstacle(node: Node, matrix: Matrix | None, options: Options) -> str:
    assert node.info
    if node.op not in ("conv", "gather"):
        return node.info.reason or "relayq has no kernel for this op on compressed weights"
    if matrix is None:
        is_conv = node.op == "conv"
        return "it has no constant float weights" if is_conv else "it picks no rows of a float table"
    if not math.isfinite(matrix.magnitude):
        return "its weights are not all finite"
    if not matrix.shrinks(BITS[options.dtype]):
        return "its filters are too few or too short to get any smaller"
    return ""


def _without_data(graph: Graph, matrices: Mapping[Node, Matrix], options: Options) -> tuple[Any, set[Matrix]]:
    """Made-up data, or None, and the int4 matrices to fit to it.

    A model of tokens has a few huge channels whatever the text, and plain rounding of the weights that meet
    them can ruin it. Random tokens find those channels. Float inputs cannot be made up, so if there are any,
    only the most fragile layer is fitted: one that is tied to the embedding.
    """
    dtypes = asked_types(matrices, options)
    lookups = {node: matrix for node, matrix in matrices.items() if node.op == "gather"}
    fitted = {matrix for node, matrix in matrices.items() if node.op == "conv" and dtypes[matrix] == "int4"}
    tokens = token_inputs(lookups)
    if not (tokens and all(node.type for node in graph.inputs) and (options.awq or options.error_feedback)):
        return None, set()
    if any("float" in node.dtype for node in graph.inputs):
        fitted.intersection_update(lookups.values())
    return random_tokens(graph, tokens) if fitted else None, fitted
