"""Compression of a decoder of tokens: fitted to text, its own if there is no other, and guarded."""

from __future__ import annotations

import itertools
import logging
import tempfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from relayq.config import QConfig
from relayq.graph.node import Graph, Node
from relayq.graph.sizes import at
from relayq.graph.state import logits_of
from relayq.kernels.jit import Opaque
from relayq.passes.matrices import Matrix
from relayq.quantizer.compress import guard as guarding
from relayq.quantizer.compress.attempt import Attempt, as_asked, asked_types
from relayq.quantizer.compress.divergence import Divergence
from relayq.quantizer.compress.layer_inputs import Recording
from relayq.quantizer.compress.options import Options
from relayq.quantizer.compress.own_text import own_text
from relayq.quantizer.findings import Findings
from relayq.quantizer.runner import Sample, samples_of

logger = logging.getLogger("relayq")

# One sample in so many is held back to measure on, until those have so many tokens.
HELD_BACK_STEP, HELD_BACK_TOKENS = 4, 1024
MOST_SAMPLES = 512


def compress_decoder(
    graph: Graph,
    matrices: Mapping[Node, Matrix],
    options: Options,
    config: QConfig,
    dataset: Any,
    opaque: Opaque | None,
) -> tuple[Attempt, Graph, Findings]:
    """A user who picks the groups or the types has chosen the error too, unless they give a budget."""
    logits = logits_of(graph)
    assert logits
    in_int8 = Attempt(graph, matrices, dict.fromkeys(matrices.values(), "int8"), Options("int8"))
    in_int8.round_all(None, set(), opaque)
    source = own_text(graph.rewrite(in_int8.replace), opaque) if dataset is None else dataset
    samples = list(itertools.islice(samples_of(source, graph), MOST_SAMPLES))
    held_back = _held_back(samples, logits)
    divergence = Divergence(graph, held_back or samples[:1], opaque)
    guard = guarding.Guard(graph, divergence, in_int8, options.max_divergence or guarding.BUDGET)

    has_defaults = (options.group_size, options.ratio, options.embeddings) == (None, 1, None)
    picks_groups = options.group_size is None and options.dtype == "int4"
    fitted = {
        x for x, dtype in asked_types(matrices, options).items() if dataset is not None or dtype == "int4"
    }
    with tempfile.TemporaryDirectory(prefix="relayq-") as folder:
        recording = Recording((x for x in samples if x not in held_back), graph, Path(folder))

        def in_groups_of(size: int) -> Attempt:
            sized = replace(options, group_size=size) if picks_groups else options
            return as_asked(graph.with_outputs([logits]), matrices, sized, recording, fitted, opaque)

        attempt = in_groups_of(guarding.GROUP)
        guard.choose_arithmetic(attempt)
        if options.max_divergence or (config.guard and has_defaults):
            attempt = guard.mended(
                attempt, (lambda: in_groups_of(guarding.SMALL_GROUP)) if picks_groups else None
            )

    findings = Findings("weights", divergence=guard.measure(attempt), budget=guard.budget)
    if dataset is not None:
        findings = replace(
            findings, samples=sum(x.count for x in samples), held_back=sum(x.count for x in held_back)
        )
    findings = replace(findings, summary=_summary(findings, attempt, divergence.tokens))
    is_within = guard.measure(attempt) <= guard.budget
    logger.log(logging.INFO if is_within and held_back else logging.WARNING, "%s", findings.summary)
    return attempt, guard.arithmetic.applied(graph.rewrite(attempt.replace)), findings


def _held_back(samples: list[Sample], logits: Node) -> list[Sample]:
    """They are spread over the dataset."""
    candidates = samples[HELD_BACK_STEP - 1 :: HELD_BACK_STEP]
    tokens = sum(at(logits.size // logits.shape[-1], sample.sizes) for sample in candidates)
    return candidates[:: max(round(tokens / HELD_BACK_TOKENS), 1)]


def _summary(findings: Findings, attempt: Attempt, tokens: int) -> str:
    assert findings.divergence is not None and findings.budget
    text = (
        "held-back text"
        if findings.held_back
        else "the dataset"
        if findings.samples
        else "the model's own text"
    )
    lines = [
        f"Divergence from float: {findings.divergence:.3f} nats a token, on {tokens:,} tokens of {text}."
    ]
    if findings.samples and not findings.held_back:
        lines.append("The weights were fitted to those too: it takes 4 batches or more to hold some back.")
    if attempt.reasons:
        lines.append(
            f"The guard raised {len(attempt.reasons)} of {len(attempt.compressed)} matrices to int8."
        )
    if findings.divergence > findings.budget:
        advice = (
            "Skip the layers that the report shows to be worst."
            if attempt.reasons or attempt.options.dtype == "int8"
            else ("Set max_divergence, and the guard will raise matrices to int8.")
        )
        lines.append(f"That is over {findings.budget:g}. {advice}")
    return "\n".join(lines)
