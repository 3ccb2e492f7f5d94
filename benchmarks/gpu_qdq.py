"""A benchmark network in the QDQ form that TensorRT takes: int8, symmetric, with weights by channel.

The activations' scale is made up, which changes results and not speed.
"""

import numpy as np
import onnx
from onnx import helper, numpy_helper

ACTIVATION_SCALE = 0.05


def with_qdq(model: onnx.ModelProto) -> onnx.ModelProto:
    graph, nodes, rounded = model.graph, [], set()
    weights = {each.name: numpy_helper.to_array(each) for each in graph.initializer}
    has_convs = any(node.op_type == "Conv" for node in graph.node)

    def round_trip(name: str, axis: int) -> str:
        if name not in rounded:
            rounded.add(name)
            scale = np.asarray(ACTIVATION_SCALE, "float32")
            if name in weights:
                by_channel = np.moveaxis(weights[name], axis, 0)
                scale = abs(by_channel).reshape(len(by_channel), -1).max(1) / np.float32(127)
            grid = {f"{name}.scale": scale, f"{name}.zero": np.zeros(scale.shape, "int8")}
            graph.initializer.extend(numpy_helper.from_array(array, key) for key, array in grid.items())
            nodes.append(helper.make_node("QuantizeLinear", [name, *grid], [f"{name}.q"], axis=axis))
            nodes.append(
                helper.make_node("DequantizeLinear", [f"{name}.q", *grid], [f"{name}.dq"], axis=axis)
            )
        return f"{name}.dq"

    for node in graph.node:
        positions = {"Conv": [0, 1], "Gemm": [0, 1], "MatMul": [0, 1], "GlobalAveragePool": [0]}.get(
            node.op_type, []
        )
        if node.op_type == "Add" and has_convs:  # The shortcut alone, so that the add joins the other conv.
            positions = [next((i for i, name in enumerate(node.input) if name in rounded), 1)]
        for i in positions:
            node.input[i] = round_trip(node.input[i], axis=int(node.op_type == "MatMul"))
        nodes.append(node)
    model.graph.CopyFrom(helper.make_graph(nodes, graph.name, graph.input, graph.output, graph.initializer))
    return model
