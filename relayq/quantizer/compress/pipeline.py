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
from relayq.graph.node import Graph, Node
from relayq.graph.usual_sizes import with_seen_sizes
from relayq.graph.verify import Form, gives
from relayq.kernels.jit import Opaque
from relayq.numerics import ErrorMeter, InputMoments
from relayq.passes.annotate import prepare
from relayq.passes.matrices import Compressed, Matrix
from relayq.passes.simplify import simplify
from relayq.quantizer.compress.layer_inputs import LayerInputs, Recording, random_tokens, token_inputs
from relayq.quantizer.compress.masks import compress_masks
from relayq.quantizer.compress.options import BITS, Options
from relayq.quantizer.compress.positions import compress_positions
from relayq.quantizer.compress.rounding import Rounder
from relayq.quantizer.findings import Findings, LayerFindings
from relayq.quantizer.workers import progress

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
    tables = {matrix for node, matrix in matrices.items() if node.op == "gather" and options.embeddings}
    dtypes = {
        matrix: str(options.embeddings if matrix in tables else options.dtype) for matrix in matrices.values()
    }
    source, fitted = dataset, set(dtypes)
    if dataset is None:
        source, fitted = _without_data(graph, matrices, dtypes, options)
    with tempfile.TemporaryDirectory(prefix="relayq-") as folder:
        recording = None if source is None else Recording(source, graph, Path(folder))
        result = _Attempt(graph, matrices, dtypes, options)
        result.round_all(recording, fitted, opaque)
        errors = {matrix: error for matrix, error in result.errors.items() if matrix not in tables}
        if raised := _most_sensitive(errors, options.ratio):
            result = _Attempt(graph, matrices, dtypes | dict.fromkeys(raised, "int8"), options)
            result.round_all(recording, fitted, opaque)
    layers = tuple(
        LayerFindings(node.info.order, result.errors[matrix].sqnr_db)
        for node, matrix in matrices.items()
        if node.info and node.info.order is not None
    )
    findings = Findings("weights", recording.samples if recording and source is dataset else 0, layers=layers)
    graph = compress_masks(compress_positions(simplify(graph.rewrite(result.replace))))
    if recording and source is dataset:
        graph = with_seen_sizes(graph, [batch.given for batch in recording.batches])
    return replace(graph, attrs={**graph.attrs, "findings": findings})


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


def _without_data(
    graph: Graph, matrices: Mapping[Node, Matrix], dtypes: Mapping[Matrix, str], options: Options
) -> tuple[Any, set[Matrix]]:
    """Made-up data, or None, and the int4 matrices to fit to it.

    A model of tokens has a few huge channels whatever the text, and plain rounding of the weights that meet
    them can ruin it. Random tokens find those channels. Float inputs cannot be made up, so if there are any,
    only the most fragile layer is fitted: one that is tied to the embedding.
    """
    lookups = {node: matrix for node, matrix in matrices.items() if node.op == "gather"}
    fitted = {matrix for node, matrix in matrices.items() if node.op == "conv" and dtypes[matrix] == "int4"}
    tokens = token_inputs(lookups)
    if not (tokens and all(node.type for node in graph.inputs) and (options.awq or options.error_feedback)):
        return None, set()
    if any("float" in node.dtype for node in graph.inputs):
        fitted.intersection_update(lookups.values())
    return random_tokens(graph, tokens) if fitted else None, fitted


def _most_sensitive(errors: Mapping[Matrix, ErrorMeter], ratio: float) -> list[Matrix]:
    """Those with the most error for their size, until at most `ratio` of the weights are left."""
    left = total = sum(matrix.values.size for matrix in errors)
    raised = []
    for matrix in sorted(errors, key=lambda matrix: -(errors[matrix].relative ** 2) / matrix.values.size):
        if left > ratio * total:
            raised.append(matrix)
            left -= matrix.values.size
    return raised


class _Attempt:
    """The network with one choice of types."""

    def __init__(
        self, graph: Graph, matrices: Mapping[Node, Matrix], dtypes: Mapping[Matrix, str], options: Options
    ) -> None:
        self.graph, self.matrices, self.dtypes, self.options = graph, matrices, dtypes, options
        self.compressed: dict[Matrix, Compressed] = {}
        self.errors: dict[Matrix, ErrorMeter] = {}

    def round_all(self, recording: Recording | None, fitted: set[Matrix], opaque: Opaque | None) -> None:
        """Each of `fitted` is fitted to the input of the first layer that multiplies by it.

        A table that is tied to a later layer is rounded twice: first plainly, and then for that layer.
        """
        layer_inputs, waiting = (
            recording and LayerInputs(self.graph, recording, self.replace, opaque),
            set(fitted),
        )
        for node, matrix in progress(self.matrices.items(), "Compressing weights"):
            if layer_inputs and node.op == "conv" and matrix in waiting:
                together = [each for each in self._sharing_input(node) if each in waiting]
                self._round(together, layer_inputs.moments(node, matrix))
                waiting.difference_update(together)
            elif matrix not in self.compressed:
                self._round([matrix], None)

    def replace(self, old: Node, node: Node) -> Node:
        if old not in self.matrices:
            return node
        assert node.info
        matrix = self.matrices[old]
        dtype, reason = self.dtypes[matrix], ""
        if dtype != self.options.dtype:
            is_table = any(each.op == "gather" and m is matrix for each, m in self.matrices.items())
            reason = (
                "embeddings" if is_table and self.options.embeddings else "ratio: among the most sensitive"
            )
        return self.compressed[matrix].apply(node, replace(node.info, precision=dtype, reason=reason))

    def _sharing_input(self, conv: Node) -> list[Matrix]:
        """The matrices that multiply the same rows, as those of queries, keys and values do."""

        def rows(node: Node) -> tuple[Any, ...]:
            return node.inputs[::2], node.attrs["window"], node.attrs["groups"], self.matrices[node].sets

        readers = [node for node in self.graph.users[conv.inputs[0]] if node in self.matrices]
        return [self.matrices[node] for node in readers if rows(node) == rows(conv)]

    def _round(self, matrices: list[Matrix], moments: InputMoments | None) -> None:
        schemes = {matrix: self.options.scheme(self.dtypes[matrix], matrix.depth) for matrix in matrices}
        rounder = Rounder(schemes, moments, self.options)
        for matrix in schemes:
            self.compressed[matrix], self.errors[matrix] = rounder.round(matrix)
