"""Write the files that a user of the installed relayq might keep, for later releases to open.

    tests/emulate python tests/released/write_release.py VERSION

Run it on each host, at the commit that is released, and never again for that version.
"""

import lzma
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
import tvm

sys.path.insert(0, str(Path(__file__).parents[1]))

from onnx_models import Net

import relayq
from relayq.report import make_report
from relayq.runtime.installed import host_name

CPU, CUDA = "cpu:haswell", "cuda:sm_75"


def network():
    """A little of everything: each kind of layer, fused arithmetic, and an op that is left to TVM."""
    net = Net()
    image, tokens = net.input(1, 3, 16, 16, name="image"), net.input(1, 6, dtype="int64", name="tokens")
    stem = net.Relu(net.conv(image, 3, 16, 3, 3, pads=[1] * 4))
    wide = net.HardSwish(net.conv(stem, 16, 32, 1, 1))
    wide = net.conv(wide, 32, 32, 3, 3, group=32, pads=[1] * 4)
    block = net.Add(net.conv(net.Mul(wide, net.Sigmoid(wide)), 32, 16, 1, 1), stem)
    pooled = net.MaxPool(net.Concat(block, stem, axis=1), kernel_shape=[2, 2], strides=[2, 2])
    features = net.Flatten(net.GlobalAveragePool(net.Tanh(net.conv(pooled, 32, 16, 3, 3))))

    words = net.LayerNormalization(net.Gather(net.weights(20, 16, depth=1), tokens), np.ones(16))
    scores = net.MatMul(net.dense(words, 16, 16), net.Transpose(words, perm=[0, 2, 1]))
    mixed = net.Transpose(net.MatMul(net.Softmax(net.Div(scores, 4.0)), words), perm=[1, 0, 2])
    weights = [net.weights(1, 64, 16, depth=16) for _ in range(2)]
    _, state = net.LSTM(mixed, *weights, hidden_size=16, outputs=2)
    logits = net.dense(net.Add(features, net.Reshape(state, np.array([1, 16]))), 16, 10)
    return net.model(logits, net.Atan(logits))


def samples(count):
    rng = np.random.default_rng(0)
    images = rng.standard_normal((count, 3, 16, 16)).astype("float32")
    return {"image": images, "tokens": rng.integers(20, size=(count, 6))}


def stock_export(qmod, path):
    target = tvm.target.Target({"kind": "llvm", "mcpu": "haswell"})
    with tvm.transform.PassContext(opt_level=3):
        compiled = tvm.relay.build(qmod, target) if host_name() == "relay" else tvm.compile(qmod, target)
    compiled.export_library(str(path), options=["-Wl,--strip-debug"])


def write_all(folder):
    model, data = network(), samples(32)
    feed = {name: array[:1] for name, array in data.items()}
    onnx.save(model, folder / "model.onnx")
    mod = relayq.from_onnx(model)
    with relayq.qconfig(save_ranges=folder / "ranges.json", guard=False):
        qmod = relayq.quantize(mod, dataset=data)
    with relayq.qconfig(do_simulation=True, load_ranges=folder / "ranges.json"):
        simulated = relayq.quantize(mod)
    modules = {
        "quantized": qmod,
        "simulated": simulated,
        "dynamic": relayq.quantize(mod),
        "compressed": relayq.compress_weights(mod, "int4"),
    }
    results = {}
    for name, module in modules.items():
        (folder / f"{name}.json").write_text(tvm.ir.save_json(module))
        results[name] = np.stack(relayq.build(module, CPU)(**feed))
    np.savez(folder / "values.npz", **feed, **results)

    relayq.tune(qmod, CPU, 60, folder / "tune.log", threads=1)
    library = relayq.build(qmod, CPU)
    library.export_library(folder / "cpu.so")
    make_report(qmod, library).write(folder / "report.json")
    relayq.build(qmod, CUDA).export_library(folder / "cuda.so")
    stock_export(qmod, folder / "stock.so")


if __name__ == "__main__":
    destination = Path(__file__).parent / sys.argv[1] / host_name()
    destination.mkdir(parents=True)
    with tempfile.TemporaryDirectory() as scratch:
        write_all(Path(scratch))
        for file in Path(scratch).iterdir():
            (destination / f"{file.name}.xz").write_bytes(lzma.compress(file.read_bytes()))
