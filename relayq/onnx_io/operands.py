"""The constants of 8-bit layers, in the form that lets ONNX Runtime do its best with each layer."""

import numpy as np

from relayq.graph import Graph, Node
from relayq.graph import build as b
from relayq.onnx_io.call import element_type
from relayq.onnx_io.translate import onnx_node

# ONNX Runtime carries a rounding across these. If that leaves a layer with float weights between two
# roundings, it rounds those weights by itself, with one scale for all and no care for 16-bit sums.
_MOVEMENTS = ("MaxPool", "Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze")


def with_fusable_operands(graph: Graph) -> Graph:
    """Takes and returns a graph of ONNX ops."""

    def rule(old: Node, node: Node) -> Node:
        if node.op not in ("Conv", "Gemm") or not _is_dequantized_constant(node.inputs[1]):
            return node
        data = _before_movements(node.inputs[0])
        if data.op != "DequantizeLinear" or (node.op == "Conv" and not _is_rounded_next(old, graph)):
            return _with_foldable_weights(node)
        return _with_integer_bias(node, data.inputs[1].value) if len(node.inputs) > 2 else node

    return graph.rewrite(rule)


def _before_movements(node: Node) -> Node:
    while node.op in _MOVEMENTS:
        node = node.inputs[0]
    return node


def _is_rounded_next(node: Node, graph: Graph) -> bool:
    return node not in graph.outputs and all(
        user.op == "QuantizeLinear" or (user.op in _MOVEMENTS and _is_rounded_next(user, graph))
        for user in graph.users[node]
    )


def _is_dequantized_constant(node: Node) -> bool:
    return node.op == "DequantizeLinear" and node.inputs[0].is_const


def _by_filter(layer: Node, values: np.ndarray) -> np.ndarray:
    return values.reshape(-1, *[1] * (layer.rank - 1)) if layer.op == "Conv" else values


def _with_foldable_weights(layer: Node) -> Node:
    """ONNX Runtime will run this layer in float, and would repeat a DequantizeLinear at every call."""
    x, weights, *bias = layer.inputs
    codes, scale, _ = weights.inputs
    values = onnx_node("Cast", weights, codes, to=element_type("float32"))
    return layer.with_inputs([x, onnx_node("Mul", weights, values, _by_filter(layer, scale.value)), *bias])


def _with_integer_bias(layer: Node, data_scale: np.ndarray) -> Node:
    """In int32, on the scale of the sums."""
    x, weights, bias = layer.inputs
    codes = weights.inputs[0].value
    own_scale = np.broadcast_to(weights.inputs[1].value, bias.shape)
    # A filter that is next to nothing beside its bias gets a coarser grid, or the bias would overflow.
    scale = np.maximum(own_scale, np.abs(bias.value) / data_scale / 2**30)
    codes = np.rint(codes * _by_filter(layer, own_scale / scale)).astype(codes.dtype)
    zeros, axis = b.const(np.zeros(bias.shape, codes.dtype)), 0 if layer.op == "Conv" else 1
    weights = onnx_node("DequantizeLinear", weights, b.const(codes), scale, zeros, axis=axis)
    steps = b.const(np.rint(bias.value / (scale * data_scale)), "int32")
    return layer.with_inputs(
        [x, weights, onnx_node("DequantizeLinear", bias, steps, scale * data_scale, axis=0)]
    )
