"""Quantize an ONNX model, and write it back with QuantizeLinear and DequantizeLinear for other runtimes."""

import itertools
import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

import onnx

from relayq import hosts
from relayq.config import QConfig, current_qconfig
from relayq.errors import RelayqError
from relayq.files import PathLike, atomic_write, check_writable
from relayq.graph import Graph
from relayq.graph.routines import is_routine
from relayq.kernels.jit import Opaque
from relayq.onnx_io.files import Source, load_model
from relayq.onnx_io.inputs import Shapes, batch_symbol
from relayq.onnx_io.patterns import in_runtime_patterns
from relayq.onnx_io.reader import read_loaded
from relayq.onnx_io.writer import KeepAsOnnx, write
from relayq.passes.annotate import annotate
from relayq.passes.marks import FOR_RUNTIMES
from relayq.passes.samples import keeps_samples_apart
from relayq.quantizer.calibrate import calibrate
from relayq.quantizer.calibrate.network import Network
from relayq.quantizer.equalize import equalize
from relayq.quantizer.findings import Findings
from relayq.quantizer.runner import as_dataset, samples_of

logger = logging.getLogger("relayq")

# ONNX has no QDQ form of these, so they are written back as they came.
WRITTEN_BACK = (
    "LSTM",
    "GRU",
    "RNN",
    "If",
    "Loop",
    "Scan",
    "TopK",
    "CumSum",
    "CumProd",
    "ReduceProd",
    "GridSample",
    "RoiAlign",
    "STFT",
    "DFT",
)
EQUALIZING_BATCHES = 64


def export_qdq(model: Source, output: PathLike, dataset: Any, shapes: Shapes | None = None) -> Findings:
    """Calibrate `model` under the current qconfig, and write it to `output` in the form that runtimes fuse.

    Open sizes stay open. So does a batch that is the only one, if no layer mixes the samples.
    """
    check_writable(output)
    config = current_qconfig()
    if dataset is None and config.load_ranges is None and config.calibrate_mode != "global_scale":
        raise RelayqError("A QDQ model has fixed ranges, so exporting needs a dataset (--calib).")
    original, folder = load_model(model)
    if any(node.op_type == "QuantizeLinear" for node in original.graph.node):
        raise RelayqError("This model is quantized already. Export from the float model.")
    frontend = KeepAsOnnx(hosts.current())
    graph = read_loaded(original, folder, shapes, frontend, leave=WRITTEN_BACK)
    if any(node.op == "counted" or is_routine(node, "ticket") for node in graph.nodes):
        raise RelayqError(
            "relayq export cannot write random numbers, or sizes that depend on the data. Use relayq compile."
        )
    if dataset is None or config.save_ranges is not None:
        logger.warning(
            "Without a dataset or with a ranges file, export keeps relayq's own scheme, which runs slowly."
        )
        graph = annotate(graph, config)
    else:
        graph, config, dataset = _for_runtimes(graph, config, dataset, frontend.compile_opaque)
    graph, findings = calibrate(graph, config, dataset, frontend.compile_opaque)
    symbol = None if graph.is_open else batch_symbol(original.graph)
    if symbol and not (_runs_any_batch(graph) and _has_independent_samples(original, folder, graph)):
        logger.warning("The exported model has a fixed batch of %d.", graph.inputs[0].shape[0])
        symbol = None
    with atomic_write(output) as draft:
        onnx.save(write(in_runtime_patterns(graph), original, symbol), draft, format="protobuf")
    return findings


def _for_runtimes(graph: Graph, config: QConfig, dataset: Any, opaque: Opaque) -> tuple[Graph, QConfig, Any]:
    """The annotated graph, the options and the unread dataset for a model with one scale a tensor."""
    graph = annotate(replace(graph, attrs={**graph.attrs, FOR_RUNTIMES: True}), config)
    stream = samples_of(dataset, graph)
    first = list(itertools.islice(stream, EQUALIZING_BATCHES))
    graph = equalize(graph, first, opaque)
    # Runtimes fuse attention whole, and only in float.
    network = Network(graph, config)
    products = [layer.order for layer in network.layers if layer.weights is None]
    graph = network.with_float(dict.fromkeys(products, "runtimes fuse it in float")).graph
    unread = as_dataset(itertools.chain(first, stream))
    return graph, config.replace(per_channel_input=bool(config.per_channel_input)), unread


def _runs_any_batch(graph: Graph) -> bool:
    batches = {node.shape[:1] for node in (*graph.inputs, *graph.outputs)}
    return len(batches) == 1 and keeps_samples_apart(graph, graph.inputs[0].shape[0])


def _has_independent_samples(original: onnx.ModelProto, folder: Path | None, graph: Graph) -> bool:
    """With a batch of one, an op across the samples leaves no trace in the graph. With two it does."""
    shapes = {node.name: (2, *node.shape[1:]) for node in graph.inputs}
    try:
        return keeps_samples_apart(read_loaded(original, folder, shapes, KeepAsOnnx(hosts.current())), 2)
    except RelayqError:  # a batch of one is written into the model
        return False
