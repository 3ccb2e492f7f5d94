"""The listings and the examples of docs/architecture.md. Running this file writes the listings anew."""

import re
import sys
from pathlib import Path

import numpy as np
import tvm

sys.path.insert(0, str(Path(__file__).parents[1]))

from graphs import assert_close
from onnx_models import Net, random_feeds, run_onnxruntime

import relayq
from relayq import kernels
from relayq.kernels import cpu
from relayq.onnx_io.reader import RULES, read
from relayq.passes.annotate import annotate
from relayq.passes.realize import realize
from relayq.quantizer.calibrate import calibrate

PAGE = Path(__file__).parents[2] / "docs" / "architecture.md"


def generated_page():
    net, config = Net(), relayq.qconfig(guard=False)
    model = net.model(net.Relu(net.conv(net.input(1, 4, 8, 8, name="x"), 4, 16, 3, 3, pads=[1] * 4)))
    target = tvm.target.Target({"kind": "llvm", "mtriple": "x86_64-linux-gnu", "mcpu": "cascadelake"})
    steps = {
        "read": read,
        "annotate": lambda graph: annotate(graph, config),
        "calibrate": lambda graph: calibrate(graph, config, random_feeds(model, 8))[0],
        "realize": realize,
        "plan": lambda graph: kernels.plan(graph, target),
    }
    page, graph = PAGE.read_text(encoding="utf-8"), model
    for name, step in steps.items():
        graph = step(graph)
        page = re.sub(f"(?s)(<!-- {name} -->\n).*?(<!-- end -->)", rf"\g<1>```\n{graph}\n```\n\g<2>", page)
    return page


def test_the_listings_are_up_to_date():
    assert PAGE.read_text(encoding="utf-8") == generated_page(), f"Run: python {__file__}"


def test_the_op_and_the_kernel_on_the_page_work(monkeypatch):
    names = {}
    monkeypatch.setitem(RULES, "Cosh", None)  # so that the page's rule is removed afterwards
    for example in re.findall(r"(?s)```python\n(.*?)```", PAGE.read_text(encoding="utf-8"))[:2]:
        exec(example, names)
    monkeypatch.setattr(cpu, "CANDIDATES", (names["generator"], *cpu.CANDIDATES))
    net = Net()
    model, x = net.model(net.Cosh(net.input(3, 5, 70))), np.linspace(-3, 3, 1050, dtype="f").reshape(3, 5, 70)
    library = relayq.build(relayq.from_onnx(model))
    assert [kernel["name"] for kernel in library.manifest.kernels.values()] == ["cpu.by_pixels"]
    assert_close(library(x), run_onnxruntime(model, {"x0": x})[0])


if __name__ == "__main__":
    PAGE.write_text(generated_page(), encoding="utf-8")
