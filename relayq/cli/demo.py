"""`relayq demo`: a pretrained ResNet-18, from its download to a module that is checked against float."""

import shlex
from argparse import Namespace
from importlib.util import find_spec
from pathlib import Path

import onnx

import relayq
from relayq.cli import arguments, bench, common
from relayq.cli import compile as compile_command
from relayq.demo import photos, resnet
from relayq.errors import RelayqError
from relayq.files import atomic_write
from relayq.report import text


def run(args: Namespace) -> None:
    if not all(map(find_spec, ("huggingface_hub", "safetensors", "skimage"))):
        raise RelayqError(
            "The demo needs three more packages: pip install huggingface-hub safetensors scikit-image"
        )
    folder = args.folder
    source, module, report = folder / "resnet18.onnx", folder / "resnet18.so", folder / "report.html"
    calibration, unseen = folder / "calibration", folder / "unseen"
    photos.write_crops(photos.CALIBRATION, 64, calibration)
    photos.write_crops(photos.UNSEEN, 100, unseen)
    print(f"Downloading {resnet.REPOSITORY} from Hugging Face.")
    network = resnet.resnet18(resnet.download_weights())
    with atomic_write(source) as draft:
        onnx.save(network, draft)

    words = list(map(str, ["compile", source, "-o", module, "--calib", calibration, "--report", report]))
    print(f"\n$ relayq {shlex.join(words)}")
    qmod = compile_command.run(arguments.parse(words))
    print(f"\n{common.layer_table(relayq.layers(qmod))}\n")
    _compare(source, module, unseen)


def _compare(source: Path, module: Path, images: Path) -> None:
    exact, quantized = relayq.build(relayq.from_onnx(source)).model, relayq.load(module)
    checked = relayq.evaluate(quantized, images, exact)
    before, after = (text.megabytes(path.stat().st_size) for path in (source, module))
    slow, fast = (bench.latency(model, 1.0)["median_ms"] for model in (exact, quantized))
    print(
        f"Agreement  {1 - checked.changed:.0%} of {checked.samples} crops of unseen photos get float's "
        f"top-1 answer; logits at {checked.outputs[0].sqnr_db:.1f} dB\n"
        f"Size       {after}, from {before} in float\n"
        f"Speed      {fast:.2f} ms on {quantized.threads} thread(s), "
        f"from {slow:.2f} ms on relayq's float kernels ({slow / fast:.1f}x)"
    )
