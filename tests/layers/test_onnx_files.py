"""Shapes, weight files, and the errors for broken models."""

import numpy as np
import onnx
import pytest
from onnx_models import Net, random_feeds, run_onnxruntime

from relayq.errors import RelayqError
from relayq.graph.ops import evaluate
from relayq.onnx_io.reader import read
from relayq.passes.layer_table import layer_table

pytestmark = pytest.mark.hostless


def small_cnn():
    net = Net()
    return net.model(net.Relu(net.conv(net.input("batch", 3, 8, 8, name="image"), 3, 16, 3, 3)))


def two_sequences(*dims):
    net = Net()
    return net.model(net.Add(net.input(*dims, name="a"), net.input(*dims, name="b")))


def refused(*arguments):
    with pytest.raises(RelayqError) as caught:
        read(*arguments)
    assert "\n" not in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize(
    ("dims", "shapes", "expected"),
    [
        (("N", 5), None, (1, 5)),
        ((None, 5), None, (1, 5)),
        ((7, "batch_size", 5), None, (7, 1, 5)),
        (("batch", "tokens"), {"a": (2, 9)}, (2, 9)),
        (("batch", "tokens"), {"tokens": 9}, (1, 9)),
        ((1, 5), {"a": [4, 5], "b": np.array([4, 5])}, (4, 5)),
    ],
)
def test_symbolic_dimensions(dims, shapes, expected):
    graph = read(two_sequences(*dims), shapes)
    assert [node.shape for node in (*graph.inputs, *graph.outputs)] == [expected] * 3


@pytest.mark.parametrize(
    ("dims", "shapes", "message"),
    [
        (("batch", 4), {"c": (1, 4)}, "the model's inputs are 'a', 'b'"),
        (("batch", 4), {"a": (1, 4, 1)}, "'a' is [batch, 4] in the model, so it cannot be [1, 4, 1]"),
        (("batch", 4), {"a": (1, 5)}, "cannot be [1, 5]"),
        (("batch", 4), {"a": (0, 4)}, "positive integers"),
        (("batch", 4), {"a": "1,4"}, "positive integers"),
        (("batch", 4), (1, 4), "must map input names"),
        (("batch", "n1"), {"a": (1, 4), "b": (1, 5)}, "Node 'add0' (Add) cannot be read"),
    ],
)
def test_bad_shapes(dims, shapes, message):
    assert message in refused(two_sequences(*dims), shapes)


@pytest.mark.parametrize(
    "layer", [lambda n, x: n.conv(x, 3, 4, 5, 5), lambda n, x: n.AveragePool(x, kernel_shape=[5, 5])]
)
def test_an_image_smaller_than_the_window(layer):
    net = Net()
    model = net.model(layer(net, net.input(1, 3, "h", "w")))
    assert "smaller than the window" in refused(model, {"x0": (1, 3, 2, 2)})


def test_a_file_cut_anywhere_is_refused(tmp_path):
    content, path = small_cnn().SerializeToString(), tmp_path / "cut.onnx"
    for length in [*range(12), len(content) // 2, *range(len(content) - 12, len(content))]:
        path.write_bytes(content[:length])
        assert "truncated" in refused(path)
    assert "No such file" in refused(tmp_path / "absent.onnx")


def test_external_weights(tmp_path):
    path, weights = tmp_path / "modèle 1.onnx", tmp_path / "weights.bin"
    onnx.save(small_cnn(), path, save_as_external_data=True, location=weights.name)
    feeds = random_feeds(small_cnn())[0]
    expected = run_onnxruntime(small_cnn(), feeds)[0]
    np.testing.assert_allclose(evaluate(read(path), feeds["image"])[0], expected, atol=1e-5)

    assert "Pass its path" in refused(onnx.load(path, load_external_data=False))
    weights.write_bytes(weights.read_bytes()[:100])
    assert "weights.bin does not hold" in refused(path)
    weights.unlink()
    assert "weights.bin is missing" in refused(path)


def test_layers_are_numbered_from_the_outputs_and_not_by_their_place_in_the_file():
    net = Net()
    x = net.input(1, 4, 6, 6)
    written_first, written_second = net.conv(x, 4, 4, 1, 1), net.conv(x, 4, 4, 1, 1)
    net.Sin(net.conv(x, 4, 4, 1, 1))
    flat = net.Flatten(net.Add(written_second, written_first))
    table = layer_table(read(net.model(net.Gemm(flat, net.weights(5, 144), transB=1))))
    assert [(row.index, row.name, row.op) for row in table] == [
        (0, "conv1", "conv2d"),
        (1, "conv0", "conv2d"),
        (None, "gemm6", "dense"),
    ]
