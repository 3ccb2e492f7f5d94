import json

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx_models import Net
from PIL import Image

import relayq
from relayq import Preprocessing, RelayqError
from relayq.cli import main
from relayq.data import ImageReader
from relayq.data.image_files import in_list
from relayq.runtime.executor import Port

SETTINGS = Preprocessing(fit="letterbox", bgr=True, mean=(0.5,), std=(0.1,))
OPTIONS = "--fit", "letterbox", "--bgr", "--mean", "0.5", "--std", "0.1"
PORT = Port("image", (1, 3, 8, 8), "float32")


def function(run, *ports):
    def model(*arrays):
        return run(*arrays)

    model.inputs = ports
    return model


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A module for a batch of 4, and 30 photos in class folders. Six are filed under a wrong class."""
    folder, rng, net = tmp_path_factory.mktemp("eval"), np.random.default_rng(0), Net()
    x = net.Conv(net.input("batch", 3, 8, 8, name="image"), np.eye(3, dtype="f")[..., None, None])
    onnx.save(net.model(net.Flatten(net.GlobalAveragePool(x))), folder / "model.onnx")
    for number in range(30):
        pixels = rng.integers(0, 100, (12, 16, 3), np.uint8)
        pixels[..., number % 3] += 150
        name = ("2 red", "1 green", "0 blue")[(number + (number < 6)) % 3]
        (folder / "photos" / name).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(folder / "photos" / name / f"{number}.png")
    words = ["compile", folder / "model.onnx", "-o", folder / "model.so", "--calib", folder / "photos"]
    assert main([*map(str, words), *OPTIONS, "--shape", "batch=4", "--max-drop", "0%", "--debug"]) == 0
    return folder


def test_a_module_is_scored_with_the_settings_that_it_remembers(folder, relayq_command):
    words = "eval", folder / "model.so", "--data", folder / "photos"
    found = json.loads(relayq_command(*words, "--reference", folder / "model.onnx", "--json"))
    assert [found[key] for key in ("samples", "top1", "top5", "changed", "drop")] == [30, 0.8, 1, 0, 0]

    reader, model = ImageReader(PORT, SETTINGS), relayq.load(folder / "model.so")
    images = {str(path): reader.read(path)[None] for path in (folder / "photos").rglob("*.png")}
    session = onnxruntime.InferenceSession(folder / "model.onnx")
    exact = np.concatenate([session.run(None, {"image": x})[0] for x in images.values()])
    noise = np.array([model(x.repeat(4, 0))[0] for x in images.values()]) - exact
    assert found["outputs"][0]["error"] == pytest.approx(np.sqrt(np.mean(noise**2)) / exact.std(), 0.02)
    by_sample = np.linalg.norm(noise, axis=1) / np.linalg.norm(exact, axis=1)
    assert found["worst"][0]["name"] == list(images)[by_sample.argmax()]

    text = relayq_command(*words)
    assert "Top-1    80.00%" in text and "classes above its label" in text


def test_a_limit_sets_the_exit_status(folder, relayq_command, capsys):
    words = ["eval", str(folder / "model.so"), "--data", str(folder / "photos")]
    assert main([*words, "--min-top1", "80%"]) == 0
    assert main([*words, "--min-top1", "81%"]) == 3
    assert "top1 is 80.00%, and --min-top1 is 81.00%" in capsys.readouterr().err
    assert main([*words, "--reference", str(folder / "model.so"), "--max-drop", "0"]) == 0
    capsys.readouterr()
    assert "Add --reference" in relayq_command(*words, "--max-drop", "1%", fails=True)
    np.save(folder / "plain.npy", np.zeros((2, 3, 8, 8)))
    words[-1] = folder / "plain.npy"
    assert "needs labels" in relayq_command(*words, "--min-top1", "1%", fails=True)


def test_the_figures_on_known_outputs(tmp_path):
    scores = np.float32(np.arange(7)[::-1] + np.zeros((5, 1)))
    labels, port = np.array([0, 0, 4, 5, 1]), Port("x", (2, 7), "float32")
    model = function(lambda x: (x, x.argmax(1)), port)

    def reference(x):
        moved = x + np.float32([0, 2, 0, 0, 0, 0, 0]) * (x[:, -1:] > 0)
        return moved, moved.argmax(1)

    scores[4] += 1
    np.savez(tmp_path / "data.npz", x=scores, labels=labels[:, None])
    for data in (tmp_path / "data.npz", list(zip(scores, labels, strict=True))):
        found = relayq.evaluate(model, data, reference)
        assert (found.samples, found.top1, found.top5, found.changed) == (5, 0.4, 0.8, 0.2)
        assert found.drop == pytest.approx(0.2) and found.outputs[1].changed == 0.2
        assert found.outputs[0].largest_difference == 2 and [x.name for x in found.worst] == ["sample 4"]
    assert [x.badness for x in relayq.evaluate(model, data).worst] == [5, 4, 1]
    with pytest.raises(RelayqError, match="label of sample 2 is 7.*0 to 6"):
        relayq.evaluate(model, {"x": scores, "labels": [0, 0, 7, 0, 0]})


def test_some_of_the_classes_by_name_are_not_numbered_as_if_they_were_all(folder, caplog):
    found = relayq.evaluate(function(lambda x: np.ones((1, 10), "f"), PORT), folder / "photos")
    assert found.top1 is None and "names 3 classes and the model has 10" in caplog.text


LISTS = {
    "spaces": "a b.png 3\nc,d.png   10\n",
    "commas": 'a b.png, 3\n"c,d.png",10',
    "unquoted": "./a b.png,3\nc,d.png,10\n",
    "tabs, CRLF and a mark": "\ufeffa b.png\t3\r\n\r\nc,d.png\t10\r\n",
    "a spreadsheet": "My photos;\npath;label\n.\\a b.png;3.0\nc,d.png;1.0E+01\n;\n",
    "pandas": ',label,file\n0,3,a b.png\n1,10,"c,d.png"\n',
}


@pytest.fixture
def listing(tmp_path):
    def read(text):
        for name in ("a b.png", "c,d.png"):
            (tmp_path / name).touch()
        (tmp_path / "list.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
        return in_list(tmp_path / "list.csv")

    return read


@pytest.mark.hostless
@pytest.mark.parametrize("name", LISTS)
def test_a_list_is_read_as_people_save_it(listing, name):
    files = listing(LISTS[name])
    assert ([path.name for path in files.paths], files.labels) == (["a b.png", "c,d.png"], (3, 10))


@pytest.mark.hostless
@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a b.png,1\nlost.png,2", "Line 2 .* 'lost.png', which is not a file"),
        ("a b.png,1\na b.png", "Line 2 .* has no label"),
        ("a b.png,1\na b.png,2\na b.png,N/A", "Line 3 .* 'N/A'"),
        ("7,a b.png,1", "names one column `label`"),
        ("a b.png,1".encode("utf-16"), "not UTF-8"),
    ],
)
def test_an_unclear_list_is_refused_by_line(listing, text, message):
    with pytest.raises(RelayqError, match=message):
        listing(text)


@pytest.mark.hostless
def test_letterbox_stretch_and_bgr(tmp_path):
    pixels = np.zeros((8, 16, 3), np.uint8)
    pixels[:, :4] = 255, 51, 0
    Image.fromarray(pixels).save(tmp_path / "wide.png")

    def read(**settings):
        return ImageReader(PORT, Preprocessing(**settings)).read(tmp_path / "wide.png")

    boxed = read(fit="letterbox")
    np.testing.assert_allclose(boxed[:, [0, 1, 6, 7]], 114 / 255)
    np.testing.assert_allclose(boxed[:, 2:6, 0].T, [[1, 0.2, 0]] * 4)
    stretched = read(fit="stretch", bgr=True, mean=(0,), std=(1,))
    np.testing.assert_allclose(stretched[:, :, 0].T, [[0, 0.2, 1]] * 8)
    np.testing.assert_array_equal(read(bgr=True), read()[::-1])


@pytest.mark.slow
def test_results_of_other_sizes_count_as_wrong():
    def above(threshold):
        net = Net()
        x = net.input(1, 4)
        return relayq.build(
            relayq.from_onnx(net.model(net.Compress(x, net.Greater(net.Reshape(x, [4]), threshold), axis=1)))
        )

    result = relayq.evaluate(above(0.0), np.float32([[2, 3, -1, 5], [0.5, 3, -1, 5]]), above(1.0))
    assert (result.other_sizes, [sample.name for sample in result.worst]) == (1, ["sample 1"])
    assert result.error > 0.5
