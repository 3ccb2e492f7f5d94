"""The GPU benchmark's networks as ONNX models with seeded weights.

Speed does not depend on the weights, and a host with no network could not fetch the trained ones.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper

CHAIN_LENGTH = 8
HEAD = 64


class Value(NamedTuple):
    name: str
    channels: int


class Network:
    def __init__(self) -> None:
        self.random = np.random.default_rng(0)
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []

    def op(self, kind: str, x: Value, *others: Any, channels: int = 0, **attributes: Any) -> Value:
        inputs = [
            x.name,
            *(each.name if isinstance(each, Value) else self._constant(each) for each in others),
        ]
        result = Value(f"{kind.lower()}{len(self.nodes)}", channels or x.channels)
        self.nodes.append(helper.make_node(kind, inputs, [result.name], result.name, **attributes))
        return result

    def conv(
        self, x: Value, filters: int, size: int, stride: int = 1, groups: int = 1, gain: float = 1.4
    ) -> Value:
        """With its batch norm folded in."""
        weights = self._weights(gain, filters, x.channels // groups, size, size)
        attributes = {"strides": [stride] * 2, "pads": [size // 2] * 4, "group": groups}
        return self.op("Conv", x, weights, self._weights(0.1, filters), channels=filters, **attributes)

    def dense(self, x: Value, filters: int) -> Value:
        return self.op("MatMul", x, self._weights(1, filters, x.channels).T, channels=filters)

    def normalized(self, x: Value) -> Value:
        return self.op("LayerNormalization", x, np.ones(x.channels))

    def classify(self, x: Value) -> Value:
        pooled = self.op("Flatten", self.op("GlobalAveragePool", x))
        return self.op("Gemm", pooled, self._weights(1, 1000, x.channels), self._weights(0.1, 1000), transB=1)

    def table(self, rows: int, columns: int) -> str:
        return self._constant(self.random.standard_normal((rows, columns), "float32"))

    def _weights(self, gain: float, *shape: int) -> np.ndarray:
        return self.random.standard_normal(shape, "float32") * gain / np.sqrt(np.prod(shape[1:]))

    def _constant(self, value: Any) -> str:
        array = np.asarray(value, "int64" if isinstance(value, list | np.int64) else "float32")
        self.constants.append(numpy_helper.from_array(array, f"w{len(self.constants)}"))
        return self.constants[-1].name


def resnet(net: Network, x: Value, blocks: tuple[int, ...], bottleneck: bool) -> Value:
    relu = partial(net.op, "Relu")
    x = net.op("MaxPool", relu(net.conv(x, 64, 7, 2)), kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for stage, count in enumerate(blocks):
        width = 64 << stage
        for stride in [2 if stage else 1] + [1] * (count - 1):
            y = relu(net.conv(relu(net.conv(x, width, 1)) if bottleneck else x, width, 3, stride))
            y = net.conv(y, 4 * width, 1, gain=0.4) if bottleneck else net.conv(y, width, 3, gain=0.4)
            shortcut = x if x.channels == y.channels else net.conv(x, y.channels, 1, stride, gain=1)
            x = relu(net.op("Add", y, shortcut))
    return net.classify(x)


def mobilenet_v2(net: Network, x: Value) -> Value:
    def relu6(y: Value) -> Value:
        return net.op("Clip", y, 0, 6)

    x = relu6(net.conv(x, 32, 3, 2))
    stages = (
        (1, 16, 1, 1),
        (6, 24, 2, 2),
        (6, 32, 3, 2),
        (6, 64, 4, 2),
        (6, 96, 3, 1),
        (6, 160, 3, 2),
        (6, 320, 1, 1),
    )
    for expansion, filters, count, first_stride in stages:
        for stride in [first_stride] + [1] * (count - 1):
            y = relu6(net.conv(x, expansion * x.channels, 1)) if expansion > 1 else x
            y = net.conv(relu6(net.conv(y, y.channels, 3, stride, y.channels)), filters, 1, gain=0.8)
            x = net.op("Add", x, y) if x.channels == filters else y
    return net.classify(relu6(net.conv(x, 1280, 1)))


def chain(net: Network, x: Value) -> Value:
    """One of ResNet's 3x3 layers, repeated so that the conversions at the two ends count for little."""
    for _ in range(CHAIN_LENGTH):
        x = net.op("Relu", net.conv(x, x.channels, 3))
    return net.op("GlobalAveragePool", x)


def transformer_layer(
    net: Network, x: Value, with_past: Callable[[Value], Value] = lambda x: x, mask: Value | None = None
) -> Value:
    def by_head(y: Value) -> Value:
        return net.op("Transpose", net.op("Reshape", y, [0, 0, x.channels // HEAD, HEAD]), perm=[0, 2, 1, 3])

    normal = net.normalized(x)
    queries, *new = (by_head(net.dense(normal, x.channels)) for _ in range(3))
    keys, values = map(with_past, new)
    scores = net.op(
        "Mul", net.op("MatMul", queries, net.op("Transpose", keys, perm=[0, 1, 3, 2])), HEAD**-0.5
    )
    mixed = net.op("MatMul", net.op("Softmax", net.op("Add", scores, mask) if mask else scores), values)
    joined = net.op("Reshape", net.op("Transpose", mixed, perm=[0, 2, 1, 3]), [0, 0, x.channels])
    x = net.op("Add", x, net.dense(joined, x.channels))
    return net.op(
        "Add", x, net.dense(net.op("Gelu", net.dense(net.normalized(x), 4 * x.channels)), x.channels)
    )


def encoder(net: Network, x: Value) -> Value:
    """BERT-base's layers, on 128 tokens at the full size."""
    for _ in range(x.channels // HEAD):
        x = transformer_layer(net, x)
    return x


def decoder(width: int, vocabulary: int) -> onnx.ModelProto:
    """With a width of 768 it has GPT-2's layers, and a past as optimum exports one."""
    net, element = Network(), onnx.TensorProto
    inputs = [helper.make_tensor_value_info("input_ids", element.INT64, [1, "new"])]
    inputs.append(helper.make_tensor_value_info("attention_mask", element.INT64, [1, "past + new"]))
    results: dict[str, Value] = {}

    def with_past(new: Value) -> Value:
        name = f"{len(results) // 2}.{('key', 'value')[len(results) % 2]}"
        past = helper.make_tensor_value_info(
            f"past_key_values.{name}", element.FLOAT, [1, width // HEAD, "past", HEAD]
        )
        inputs.append(past)
        return results.setdefault(f"present.{name}", net.op("Concat", Value(past.name, width), new, axis=2))

    ids, mask = (Value(each.name, 1) for each in inputs)
    places = net.op("CumSum", mask, np.int64(1))
    new_places = net.op("Slice", places, net.op("Neg", net.op("Shape", ids, start=1)), [2**62], [1])
    is_seen = net.op("LessOrEqual", places, net.op("Transpose", new_places))
    bias = net.op("Where", is_seen, 0, -np.inf)
    x = net.op("Gather", Value(net.table(vocabulary, width), width), ids)
    for _ in range(width // HEAD):
        x = transformer_layer(net, x, with_past, bias)
    results = {"logits": net.dense(net.normalized(x), vocabulary), **results}
    net.nodes += [helper.make_node("Identity", [value.name], [name]) for name, value in results.items()]
    return _model(net, inputs, list(results))


# How each is built, its input's channels, and by how much its input is smaller than an image; 0 for tokens.
NETWORKS: dict[str, tuple[Callable[[Network, Value], Value], int, int]] = {
    "resnet50": (partial(resnet, blocks=(3, 4, 6, 3), bottleneck=True), 3, 1),
    "encoder": (encoder, 0, 0),
    "resnet18": (partial(resnet, blocks=(2, 2, 2, 2), bottleneck=False), 3, 1),
    "mobilenetv2": (mobilenet_v2, 3, 1),
    "3x3-64": (chain, 64, 4),
    "3x3-256": (chain, 256, 16),
}


def transformer_width(size: int) -> int:
    return HEAD * max(size * 12 // 224, 1)


def input_shape(name: str, batch: int, size: int) -> tuple[int, ...]:
    _, channels, reduction = NETWORKS[name]
    if not channels:
        return batch, size * 128 // 224, transformer_width(size)
    return batch, channels, size // reduction, size // reduction


def model(name: str, batch: int, size: int) -> onnx.ModelProto:
    net, shape = Network(), input_shape(name, batch, size)
    result = NETWORKS[name][0](net, Value("x", NETWORKS[name][1] or shape[-1]))
    return _model(net, [helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, shape)], [result.name])


def _model(net: Network, inputs: list[onnx.ValueInfoProto], outputs: list[str]) -> onnx.ModelProto:
    results = [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in outputs]
    graph = helper.make_graph(net.nodes, "network", inputs, results, net.constants)
    built = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)], ir_version=9)
    return onnx.shape_inference.infer_shapes(built)
