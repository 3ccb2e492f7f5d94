import re
import runpy
import sys
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest

import relayq
from relayq.numerics import relative_error

pytestmark = pytest.mark.slow

TUTORIALS = Path(__file__).parents[2] / "tutorials"


@pytest.fixture
def tutorial(monkeypatch, capsys):
    """Runs a tutorial as a script, and returns what it printed."""

    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(TUTORIALS / name), run_name="__main__")
        return capsys.readouterr().out

    return run


@pytest.fixture
def inputs(project):
    return project / "model.onnx", project / "data.npy"


def figure(label, output):
    return float(re.search(rf"^{label}.*: ([\d.]+)$", output, re.MULTILINE)[1])


def test_quantize_and_skip_layers(tutorial, inputs):
    output = tutorial("quantize_and_skip_layers.py", *inputs)
    assert re.findall(r"^(\d) \S+ float32 skip_conv_layers", output, re.MULTILINE) == ["0", "2"]
    assert figure("error against float", output) < 0.03


def test_fix_accuracy(tutorial, inputs, tmp_path):
    output = tutorial("fix_accuracy.py", *inputs, tmp_path / "report.html")
    assert "the worst layer is <script>" in output
    assert figure("damaged", output) > 0.05
    assert all(figure(f"by {way}", output) < 0.03 for way in ("hand", "budget", "metric"))


def test_tune(tutorial, inputs, tmp_path):
    output = tutorial("tune.py", *inputs, tmp_path / "tune.log", 0.01)
    assert "4 trials, after 0 in the log" in output and figure("largest difference", output) == 0


def test_deploy(tutorial, inputs, tmp_path):
    assert figure("largest difference", tutorial("deploy.py", *inputs, tmp_path)) == 0


@pytest.mark.relax
def test_current_tvm(tutorial):
    output = tutorial("current_tvm.py")
    assert "['int8', 'int8']" in output and figure("error against float", output) < 0.03


@pytest.fixture(params=["local", "tracker"])
def where_to_tune(request):
    """The tutorial's options for this machine's GPU, reached directly or through a tracker on loopback."""
    from tvm.rpc import Server
    from tvm.rpc.tracker import Tracker

    from relayq.runtime.cuda.loader import plugin_folder

    if request.param == "local":
        yield []
        return
    with ExitStack() as stack:
        tracker = Tracker("127.0.0.1", 9200, 9999, silent=True)
        stack.callback(tracker.terminate)
        options = {"key": "gpu", "load_library": str(plugin_folder() / "libtvm_cuda_runtime.so")}
        server = Server("127.0.0.1", 9200, 9999, tracker_addr=("127.0.0.1", tracker.port), **options)
        stack.callback(server.terminate)
        yield ["--tracker", f"127.0.0.1:{tracker.port}"]


@pytest.mark.relay
@pytest.mark.cuda
def test_tune_for_cuda(tutorial, inputs, where_to_tune, tmp_path):
    from tvm.autotvm.record import load_from_file

    log, module = tmp_path / "tune.log", tmp_path / "model.so"
    briefly = ["--tasks", 1, "--trials", 1, "--runs", 1]
    tutorial("tune_for_cuda.py", *inputs, log, module, *briefly, *where_to_tune)
    (_, default), _ = load_from_file(log)
    assert default.error_no == 0
    image = np.load(inputs[1])[:1].astype("float32")
    assert relative_error(relayq.build(relayq.from_onnx(inputs[0]))(image), relayq.load(module)(image)) < 0.03
