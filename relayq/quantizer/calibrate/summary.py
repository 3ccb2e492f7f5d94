"""What the user is told after calibration."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import replace

from relayq.graph.node import LayerInfo, int8_share
from relayq.numerics.error import decibels
from relayq.passes.layer_table import layer_table
from relayq.quantizer.calibrate.decisions import WEIGHT_ONLY
from relayq.quantizer.calibrate.guard import REASON
from relayq.quantizer.calibrate.network import Network
from relayq.quantizer.findings import Findings

FEW_SAMPLES = 16

logger = logging.getLogger("relayq")


def conclude(findings: Findings, network: Network) -> Findings:
    """Add the skip lists and the summary, and log that. `network` is the final one."""
    table, config = layer_table(network.graph), network.config
    raised = [info for info in table if info.reason.startswith(REASON)]
    weight_only = [info for info in raised if info.reason.endswith(WEIGHT_ONLY)]
    skipped = [info for info in raised if info not in weight_only]
    findings = replace(
        findings,
        skip_conv_layers=(
            *config.skip_conv_layers,
            *(info.index for info in skipped if info.index is not None),
        ),
        skip_layers=(*config.skip_layers, *(info.name for info in skipped if info.index is None)),
        weight_only=tuple(info.name if info.index is None else info.index for info in weight_only),
    )
    lines = [_coverage(table, findings)]
    if findings.error is not None:
        judged = _count(findings.held_back, "held-back sample")
        lines.append(f"Output error {findings.error:.1%} ({decibels(findings.error):.1f} dB) on {judged}.")
    if findings.answers:
        lines[-1] += f" {findings.changed:,} of their {_count(findings.answers, 'answer')} changed."
    if unchecked := findings.samples and not findings.held_back:
        lines.append("The result is unchecked: that takes 4 different batches or more, to hold some back.")
    if findings.groups:
        lines.append(
            f"The samples fall into about {findings.groups} groups of look-alikes, so that is no check on "
            "other data, which may fare worse. More varied samples are safer."
        )
    if 0 < findings.samples < FEW_SAMPLES:
        lines.append("Ranges from so few samples may clip other inputs. A hundred or so are safer.")
    if raised:
        lists = {"skip_conv_layers": findings.skip_conv_layers, "skip_layers": findings.skip_layers}
        options = "".join(f"{name}={list(items)}, " for name, items in lists.items() if items)
        kept = f"{len(raised)} in float"
        if weight_only:
            by_layer = {key: {"weight_only": True} for key in findings.weight_only}
            options += f"layer_options={by_layer}, "
            kept += f", {len(weight_only)} of them with 8-bit weights"
        lines.append(f"The guard kept {kept}. To repeat its choice: qconfig({options}guard=False)")
    over_budget = findings.error is not None and findings.budget and findings.error > findings.budget
    if over_budget:
        lines.append(
            f"That is over {findings.budget:.1%}. Set max_error, and the guard will keep layers in float."
        )
    summary = "\n".join(lines)
    logger.log(
        logging.WARNING if raised or over_budget or unchecked or findings.groups else logging.INFO,
        "%s",
        summary,
    )
    return replace(findings, summary=summary)


def _coverage(table: Sequence[LayerInfo], findings: Findings) -> str:
    quantized = [info for info in table if info.precision == "int8"]
    share = int8_share(table)
    data = f" and {_count(findings.samples, 'sample')}" if findings.samples else ""
    source = f"{findings.mode} ranges{data}"
    return (
        f"{len(quantized)} of {len(table)} layers ({share:.1%} of the multiply-adds) are int8, with {source}."
    )


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"
