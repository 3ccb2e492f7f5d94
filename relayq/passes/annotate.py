"""Choose the layers that run in 8 bits, and mark the tensors that are stored in 8 bits for them."""

from dataclasses import replace

import numpy as np

from relayq.config import QConfig
from relayq.graph import build as b
from relayq.graph.node import Graph, LayerInfo, Node
from relayq.graph.recurrent import Operands
from relayq.graph.sizes import bounds
from relayq.graph.verify import Form, gives
from relayq.passes.cached_attention import fuse_cached_attention
from relayq.passes.layer_table import by_index, by_name, layer_table, number_layers
from relayq.passes.marks import INTEGRAL, mark_tensors
from relayq.passes.simplify import simplify, without

# Longer sums of 8-bit products could overflow int32.
MAX_DEPTH = 2**31 // (255 * 128)

STOCK_NAMES = {"matmul": ("nn.batch_matmul", "nn.matmul"), "embedding": ("take",)}


@gives(Form.ANNOTATED)
def annotate(graph: Graph, config: QConfig) -> Graph:
    graph, skipped = prepare(graph, config)
    imported = _is_imported(graph)

    def decide(_: Node, node: Node) -> Node:
        if node.info is None or node.op == "layer" or "packing" in node.attrs:
            return node
        reason = skipped.get(node.info.order) or _obstacle(node, imported)
        precision = node.info.precision if reason else "int8"
        if reason and precision == "int8" and node.op != "opaque":  # an earlier annotate chose it
            precision = "float32"
        return node.with_attrs(info=replace(node.info, precision=precision, reason=reason))

    graph = graph.rewrite(decide)
    if config.partition_conversions == "fully_integral":
        graph = replace(graph, attrs={**graph.attrs, INTEGRAL: True})
    return graph if imported else mark_tensors(graph)


def prepare(graph: Graph, config: QConfig) -> tuple[Graph, dict[int | None, str]]:
    """The graph numbered and simplified, and why the user wants each layer in float, by its `order`."""
    graph = number_layers(without(graph, "mark"))
    table = layer_table(graph)
    choices: dict[str, list[LayerInfo]] = {
        "not in debug_enabled_ops": [info for info in table if not _is_enabled(info, config)],
        "skip_dense_layer": [info for info in table if config.skip_dense_layer and info.op == "dense"],
        "in a float region": [node.info for node in _float_regions(graph) if node.info],
        "skip_layers": by_name(table, config.skip_layers, "skip_layers"),
        "skip_conv_layers": by_index(table, config.skip_conv_layers, "skip_conv_layers"),
    }
    skipped = {info.order: reason for reason, layers in choices.items() for info in layers}
    return simplify(fuse_cached_attention(without(graph, "float_begin", "float_end"))), skipped


def _is_enabled(info: LayerInfo, config: QConfig) -> bool:
    names = {info.op, f"nn.{info.op}", *STOCK_NAMES.get(info.op, ())}
    return config.debug_enabled_ops is None or not names.isdisjoint(config.debug_enabled_ops)


def _is_imported(graph: Graph) -> bool:
    """Whether the model rounds its own activations, or takes them as codes."""
    return any(
        node.op == "quantize" or (node.op == "conv" and (node.dtype == "int32" or _multiplies_codes(node)))
        for node in graph.nodes
    )


def _multiplies_codes(conv: Node) -> bool:
    x, weights, _ = conv.inputs
    return x.op == weights.op == "dequantize"


def _float_regions(graph: Graph) -> set[Node]:
    inside: set[Node] = set()
    for node in graph.nodes:
        if node.op == "float_begin" or (node.op != "float_end" and inside.intersection(node.inputs)):
            inside.add(node)
    return inside


def _obstacle(node: Node, imported: bool) -> str:
    """What keeps a layer from running in 8 bits, if anything."""
    assert node.info
    if node.op in ("opaque", "attention"):
        return node.info.reason or "relayq has no kernel for this form of the op"
    if node.op == "gather":
        table = node.inputs[0]
        quantizable = table.dtype in b.INT8_TYPES or (table.is_const and not imported)
        return "" if quantizable else "the table is not quantized"
    if node.op not in ("conv", "scan") or node.dtype == "int32":
        return ""
    if imported:
        return (
            "" if node.op == "conv" and _multiplies_codes(node) else "the imported model leaves it in float"
        )
    if node.op == "scan":
        return "" if Operands(*node.inputs).weights.is_const else "its weights are not constant"
    weights = node.inputs[1]
    if weights.op == "dequantize" and weights.inputs[0].is_const:
        return "the imported model has only its weights in 8 bits"
    if not weights.is_const and node.info.op != "matmul":
        return "its weights are not constant"
    if weights.is_const and not np.isfinite(weights.value).all():
        return "its weights are not all finite"
    if bounds(node.attrs["window"].taps * weights.shape[-1])[0] > MAX_DEPTH:
        return f"it sums over {MAX_DEPTH} products, which could overflow int32"
    return ""
