"""Round every matrix of a network once, in order."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from relayq.graph.node import Graph, Node
from relayq.kernels.jit import Opaque
from relayq.numerics import ErrorMeter, InputMoments
from relayq.passes.matrices import Compressed, Matrix
from relayq.quantizer.compress.layer_inputs import LayerInputs, Recording
from relayq.quantizer.compress.options import Options
from relayq.quantizer.compress.rounding import Rounder
from relayq.quantizer.workers import progress


class Attempt:
    """The network with one choice of types.

    `reasons` says why a matrix is not of the type that was asked for.
    """

    def __init__(
        self, graph: Graph, matrices: Mapping[Node, Matrix], dtypes: Mapping[Matrix, str], options: Options
    ) -> None:
        self.graph, self.matrices, self.dtypes, self.options = graph, matrices, dict(dtypes), options
        self.compressed: dict[Matrix, Compressed] = {}
        self.errors: dict[Matrix, ErrorMeter] = {}
        self.reasons: dict[Matrix, str] = {}

    def with_those_of(self, other: Attempt, reasons: Mapping[Matrix, str]) -> Attempt:
        """A copy in which these matrices are as the other attempt has them."""
        mixed = Attempt(
            self.graph, self.matrices, self.dtypes | {x: other.dtypes[x] for x in reasons}, self.options
        )
        mixed.compressed = self.compressed | {x: other.compressed[x] for x in reasons}
        mixed.errors, mixed.reasons = (
            self.errors | {x: other.errors[x] for x in reasons},
            {**self.reasons, **reasons},
        )
        return mixed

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
        dtype, reason = self.dtypes[matrix], self.reasons.get(matrix, "")
        if dtype != self.options.dtype and not reason:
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


def _tables(matrices: Mapping[Node, Matrix], options: Options) -> set[Matrix]:
    """The embeddings, if they have a type of their own."""
    return {matrix for node, matrix in matrices.items() if node.op == "gather" and options.embeddings}


def asked_types(matrices: Mapping[Node, Matrix], options: Options) -> dict[Matrix, str]:
    tables = _tables(matrices, options)
    return {x: str(options.embeddings if x in tables else options.dtype) for x in matrices.values()}


def as_asked(
    graph: Graph,
    matrices: Mapping[Node, Matrix],
    options: Options,
    recording: Recording | None,
    fitted: set[Matrix],
    opaque: Opaque | None,
) -> Attempt:
    """With the types that the options give. A `ratio` takes a second attempt."""
    dtypes, tables = asked_types(matrices, options), _tables(matrices, options)
    attempt = Attempt(graph, matrices, dtypes, options)
    attempt.round_all(recording, fitted, opaque)
    errors = {matrix: error for matrix, error in attempt.errors.items() if matrix not in tables}
    if raised := _most_sensitive(errors, options.ratio):
        attempt = Attempt(graph, matrices, dtypes | dict.fromkeys(raised, "int8"), options)
        attempt.round_all(recording, fitted, opaque)
    return attempt


def _most_sensitive(errors: Mapping[Matrix, ErrorMeter], ratio: float) -> list[Matrix]:
    """Those with the most error for their size, until at most `ratio` of the weights are left."""
    left = total = sum(matrix.values.size for matrix in errors)
    raised = []
    for matrix in sorted(errors, key=lambda matrix: -(errors[matrix].relative ** 2) / matrix.values.size):
        if left > ratio * total:
            raised.append(matrix)
            left -= matrix.values.size
    return raised
