"""The steps of calibration in order: with a dataset, from a ranges file, or with neither."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any

import numpy as np

from relayq.config import QConfig
from relayq.errors import RelayqError
from relayq.files import check_writable
from relayq.graph.node import Graph, Node
from relayq.graph.usual_sizes import Call, with_seen_sizes
from relayq.kernels.jit import Opaque
from relayq.numerics import Range
from relayq.passes.attention import is_exponentials
from relayq.passes.pool_order import reorder_pools
from relayq.quantizer.calibrate import saved
from relayq.quantizer.calibrate.activations import Dynamic, Rounding, Static, scheme_of
from relayq.quantizer.calibrate.choices import HeldChoices
from relayq.quantizer.calibrate.decisions import WEIGHT_ONLY, Decisions, Simulation
from relayq.quantizer.calibrate.firing import guess_firing, measure_firing
from relayq.quantizer.calibrate.fit import fit_layers
from relayq.quantizer.calibrate.guard import Guard
from relayq.quantizer.calibrate.measure import accumulated_sqnr, layer_findings
from relayq.quantizer.calibrate.network import Network, QuantizedLayer
from relayq.quantizer.calibrate.probe import Probes
from relayq.quantizer.calibrate.raw_features import RAW_FEATURES, raw_feature_readers
from relayq.quantizer.calibrate.samples import Samples
from relayq.quantizer.calibrate.statistics import Statistics
from relayq.quantizer.calibrate.summary import conclude
from relayq.quantizer.calibrate.weights import without_data
from relayq.quantizer.findings import Findings
from relayq.quantizer.workers import progress, serial_matrix_products

# The decisions, the layers that are to stay in float with the reasons, and what was measured.
Outcome = tuple[Decisions, dict[int, str], Findings]


def calibrate(
    graph: Graph, config: QConfig, dataset: Any = None, opaque: Opaque | None = None
) -> tuple[Graph, Findings]:
    """`dataset` is read once. `opaque` compiles the nodes that only the host can run."""
    is_as_written = (
        config.load_ranges is not None and saved.version_of(config.load_ranges) == saved.AS_WRITTEN
    )
    reordered = graph if is_as_written else reorder_pools(graph)
    version = saved.AS_WRITTEN if reordered is graph else saved.REORDERED
    network = _compress_weight_only(Network(reordered, config))
    if not network.layers:
        return Simulation(network, Decisions()).graph(), Findings("static")
    choices = HeldChoices(network.graph)
    if choices.graph is not network.graph:
        network = Network(choices.graph, config)
    if config.save_ranges is not None:
        check_writable(config.save_ranges)
    seen: Sequence[Call] = ()
    if config.load_ranges is not None:
        if dataset is not None:
            raise RelayqError("load_ranges takes the place of a dataset. Give one or the other.")
        decisions, reasons = saved.load(config.load_ranges, network, version)
        findings = Findings(_mode(decisions))
    elif dataset is None:
        decisions, reasons, findings = _without_data(network)
    else:
        with serial_matrix_products():
            samples = Samples(dataset, choices.samples(dataset, opaque))
            decisions, reasons, findings = _with_data(Probes(network, opaque, choices), network, samples)
            seen = samples.sizes
    if config.save_ranges is not None:
        saved.save(config.save_ranges, network, decisions, reasons, version)
    final = network.with_float(reasons)
    return with_seen_sizes(choices.released(Simulation(final, decisions).graph()), seen), conclude(
        findings, final
    )


def _with_data(probes: Probes, network: Network, samples: Samples) -> Outcome:
    statistics = Statistics(network, probes.exact, samples)
    if samples.are_all_zero:
        raise RelayqError(
            "The dataset holds only zeros, which give no ranges. Pass real samples, or no dataset."
        )
    reasons = {
        layer.order: "its input is NaN, infinite or huge on the calibration data"
        for layer in network.layers
        if not all(statistics.tensors[place].finite for place in layer.operands)
    }
    network = network.with_float(reasons)
    decisions = statistics.ranges(network)
    fits, unseen = fit_layers(network, decisions, statistics.moments, probes.exact, samples)

    guard = Guard(network, decisions, probes, samples.checked, unseen.outputs, fits)
    raised = guard.choose()
    final = probes.simulating(network.with_float(raised), decisions)
    accumulated = accumulated_sqnr(network, final, samples.checked, fits)
    layers = tuple(
        layer_findings(layer, decisions, fits[layer.place], accumulated[layer.place], statistics, unseen)
        for layer in network.layers
    )
    findings = Findings(
        _mode(decisions), samples.count, budget=guard.budget, layers=layers, groups=statistics.groups
    )
    if held_back := sum(sample.count for sample in samples.held_back):
        findings = replace(findings, held_back=held_back, **asdict(guard.verdict(raised)))
    decisions.firing = measure_firing(network, decisions, unseen.rounded)
    return decisions, reasons | raised, findings


def _without_data(network: Network) -> Outcome:
    if network.config.max_error is not None or network.config.metric is not None:
        raise RelayqError("max_error and metric need data to measure the error on. Pass a dataset.")
    reasons = dict.fromkeys(raw_feature_readers(network), RAW_FEATURES) if network.config.guard else {}
    decisions = Decisions(firing=guess_firing(network))
    for layer in progress(network.layers, "Rounding weights"):
        decisions.operands[layer.place] = tuple(_unmeasured(layer, i) for i in range(len(layer.operands)))
        if layer.weights is not None:
            decisions.weights[layer.place] = without_data(layer, decisions.data(layer))
    return decisions, reasons, Findings(_mode(decisions))


def _unmeasured(layer: QuantizedLayer, operand: int) -> Rounding:
    options = layer.options
    if is_exponentials(layer.node.inputs[operand]):
        return Static(Range(np.zeros((), np.float32), np.ones((), np.float32)), scheme_of(layer, operand))
    if options.calibrate_mode in ("auto", "dynamic"):
        return Dynamic.of(layer, operand)
    if options.calibrate_mode != "global_scale":
        raise RelayqError(
            f"calibrate_mode={options.calibrate_mode!r} needs a dataset. "
            "Pass one, or leave the mode out to measure the ranges at run time."
        )
    threshold = np.array(options.global_scale * options.range_factor, np.float32)
    return Static(Range(-threshold, threshold), scheme_of(layer, operand))


def _mode(decisions: Decisions) -> str:
    roundings = [rounding for operands in decisions.operands.values() for rounding in operands]
    return "dynamic" if any(isinstance(rounding, Dynamic) for rounding in roundings) else "static"


def _compress_weight_only(network: Network) -> Network:
    """Store the weights of `weight_only` layers in 8 bits, and treat those layers as float from here on."""
    layers = [layer for layer in network.layers if layer.options.weight_only and layer.operands]
    if not layers:
        return network
    weights = {layer.node: without_data(layer, None).emit() for layer in layers if layer.weights is not None}

    def compress(old: Node, node: Node) -> Node:
        return node.with_inputs([node.inputs[0], weights[old], node.inputs[2]]) if old in weights else node

    compressed = Network(network.graph.rewrite(compress), network.config)
    return compressed.with_float({layer.order: WEIGHT_ONLY for layer in layers})
