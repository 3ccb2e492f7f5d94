"""The reader's graphs, evaluated in NumPy, against ONNX's own cases and against ONNX Runtime."""

import numpy as np
import pytest
from onnx import TensorProto, helper
from onnx_models import Net, operator_cases, random_feeds, run_onnxruntime

from relayq.graph.ops import evaluate
from relayq.onnx_io.reader import read
from relayq.passes.fuse import fuse
from relayq.passes.simplify import simplify

pytestmark = pytest.mark.hostless

# For each op, words in the names of the cases that the reader leaves to the host.
LEFT_TO_THE_HOST = {
    **dict.fromkeys(["Conv", "ConvTranspose", "Gemm", "MatMul", "GRU", "LSTM", "RNN", "Concat"], ()),
    **dict.fromkeys(["Gather", "Softmax", "Split", "Tile", "Expand", "Flatten", "Transpose"], ()),
    **dict.fromkeys(["Squeeze", "Unsqueeze", "DepthToSpace", "SpaceToDepth", "Gelu", "PRelu", "Selu"], ()),
    **dict.fromkeys(["LayerNormalization", "GroupNormalization", "RMSNormalization", "ReduceMean"], ()),
    **dict.fromkeys(["QLinearConv", "QLinearMatMul", "ConvInteger", "MatMulInteger"], ()),
    **dict.fromkeys(["Floor", "Ceil", "Mish"], ()),
    **dict.fromkeys(["GatherElements", "GatherND", "ArgMax", "ArgMin"], ()),
    **dict.fromkeys(["LogSoftmax", "Hardmax", "Softplus", "LRN", "Clip", "Sign", "Log"], ()),
    **dict.fromkeys(["ScatterElements", "ScatterND"], ("mean",)),
    "MaxPool": ("argmax",),
    "Resize": ("tf_crop",),
    "Slice": (),
    "Pad": (),
}


# Integers and bools must be equal.
TOLERANCES = {"float32": (1e-4, 1e-5), "float16": (2e-3, 1e-4)}


def assert_reads_as(model, feeds, expected):
    graph = read(model)
    for stage in (graph, fuse(simplify(graph))):
        results = evaluate(stage, *(feeds[node.name] for node in graph.inputs))
        for actual, wanted in zip(results, expected, strict=True):
            rtol, atol = TOLERANCES.get(wanted.dtype.name, (0, 0))
            np.testing.assert_allclose(actual, wanted, rtol, atol, strict=True)


def assert_matches_onnxruntime(model):
    feeds = random_feeds(model)[0]
    assert_reads_as(model, feeds, run_onnxruntime(model, feeds))


@pytest.mark.parametrize("op", LEFT_TO_THE_HOST)
def test_onnx_operator_cases(op, subtests):
    cases = operator_cases(op)
    assert cases
    for name, (model, feeds, expected) in cases.items():
        covered = all(x.size and x.dtype != "float64" for x in feeds.values())
        if covered and not any(word in name for word in LEFT_TO_THE_HOST[op]):
            with subtests.test(name):
                assert_reads_as(model, feeds, expected)


IMAGE, SCALES = (2, 4, 7, 6), [1.0, 1.0, 2.5, 2.0]


@pytest.mark.parametrize(
    ("opset", "build"),
    [
        (7, lambda n, x: n.Upsample(x, scales=SCALES)),
        (7, lambda n, x: n.Dropout(x, outputs=2)[0]),
        (8, lambda n, x: n.MaxPool(x, kernel_shape=[2, 2], outputs=2)[0]),
        (9, lambda n, x: n.Upsample(x, SCALES, mode="linear")),
        (9, lambda n, x: n.Slice(x, starts=[1, -4], ends=[3, 99], axes=[1, 3])),
        (10, lambda n, x: n.Resize(x, [1.0, 1.0, 0.6, 0.5])),
        (10, lambda n, x: n.Resize(x, [1.0, 1.0, 2.0, 0.6])),
        (10, lambda n, x: n.Clip(x, min=-0.5)),
        (10, lambda n, x: n.Pad(x, pads=[0, 0, 1, -1, 0, 1, 2, 0], value=3.0)),
        (11, lambda n, x: n.Softmax(x)),
        (11, lambda n, x: n.Split(x, axis=2, split=[3, 4], outputs=2)[1]),
        (11, lambda n, x: n.Squeeze(n.Unsqueeze(n.ReduceSum(x, axes=[-1, 1]), axes=[0, -1]))),
        (13, lambda n, x: n.LpNormalization(n.Relu(x), axis=1)),
        (13, lambda n, x: n.LpNormalization(x, p=1)),
        (13, lambda n, x: n.Slice(x, [-99, 5], [-999, -999], [2, 3], [-1, -2])),
        (13, lambda n, x: n.Pad(x, [0, 0, 2, 1, 0, 0, -1, 3], mode="reflect")),
        (13, lambda n, x: n.Resize(x, "", "", [2, 4, 14, 9], mode="linear")),
        (13, lambda n, x: n.Where(n.And(n.Less(x, 1.0), n.Not(n.Less(x, -0.3))), x, -np.inf)),
        (13, lambda n, x: n.Where(n.IsNaN(n.Sqrt(x)), 7.0, n.Pow(x, -2.0))),
        (13, lambda n, x: n.Reshape(x, n.Concat(n.Slice(n.Shape(x), [0], [2]), [-1], axis=0))),
        (17, lambda n, x: n.InstanceNormalization(x, n.weights(4), n.weights(4))),
        (17, lambda n, x: n.conv(x, 4, 6, 4, 3, strides=[2, 3], group=2, auto_pad="SAME_LOWER")),
        (17, lambda n, x: n.ConvTranspose(x, n.weights(4, 3, 3, 4), strides=[2, 3], auto_pad="SAME_UPPER")),
        (13, lambda n, x: n.Einsum(x, n.weights(2, 5, 4), equation="bchw, bqc -> bwqh")),
        (13, lambda n, x: n.Einsum(n.weights(3, 6, 4), x, equation="owc,bchw->hbo")),
        (11, lambda n, x: n.SequenceAt(n.SplitToSequence(x, 3, axis=-2), -1)),
        (
            13,
            lambda n, x: n.ConcatFromSequence(n.SplitToSequence(x, axis=1, keepdims=0), axis=-1, new_axis=1),
        ),
        (
            13,
            lambda n, x: n.ConcatFromSequence(
                n.SequenceInsert(n.SplitToSequence(x, [4, 2], axis=3), x, 1), axis=3
            ),
        ),
        (17, lambda n, x: n.MatMul(n.weights(5, 7), x)),
        (18, lambda n, x: n.ReduceL2(x, [1], keepdims=0)),
        (19, lambda n, x: n.AveragePool(x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4, ceil_mode=1)),
        (
            19,
            lambda n, x: n.AveragePool(
                x, kernel_shape=[2, 3], strides=[2, 2], ceil_mode=1, count_include_pad=1
            ),
        ),
    ],
)
def test_forms_that_onnx_has_no_case_for(opset, build):
    net = Net(opset)
    assert_matches_onnxruntime(net.model(build(net, net.input(*IMAGE))))


@pytest.mark.parametrize(
    ("op", "gates", "attrs"),
    [
        ("LSTM", 4, {}),
        ("LSTM", 4, {"clip": 0.5, "input_forget": 1}),
        (
            "LSTM",
            4,
            {
                "activations": ["HardSigmoid", "Relu", "Tanh"] * 2,
                "activation_alpha": [0.3, 0.1],
                "activation_beta": [0.5, 0.4],
            },
        ),
        ("GRU", 3, {}),
        ("GRU", 3, {"linear_before_reset": 1}),
        ("RNN", 1, {"activations": ["Relu", "Tanh"]}),
    ],
)
def test_recurrent_options_with_lengths_and_initial_states(op, gates, attrs):
    net, rows = Net(), gates * 6
    x, lengths = net.input(4, 3, 5), net.input(3, dtype="int32")
    weights = (
        net.weights(2, rows, 5, depth=5),
        net.weights(2, rows, 6, depth=6),
        net.weights(2, 2 * rows, depth=4),
    )
    more = [net.input(2, 3, 6), net.weights(2, 18, depth=2)] if op == "LSTM" else []
    outputs = getattr(net, op)(
        x,
        *weights,
        lengths,
        net.input(2, 3, 6),
        *more,
        outputs=2 + bool(more),
        hidden_size=6,
        direction="bidirectional",
        **attrs,
    )
    assert_matches_onnxruntime(net.model(*outputs))


def test_a_branch_on_a_shape_is_decided_while_reading():
    def branch(op, x):
        result = helper.make_tensor_value_info(op, TensorProto.FLOAT, None)
        return helper.make_graph([helper.make_node(op, [x], [op])], op, [], [result])

    net = Net()
    x = net.input(2, 3)
    wide = net.Greater(net.Gather(net.Shape(x), 1), 2)
    assert_matches_onnxruntime(
        net.model(net.If(wide, then_branch=branch("Tanh", x), else_branch=branch("Sin", x)))
    )
