"""What the commands that read a model share: its shapes, the options, and the dataset."""

import shlex
from argparse import Namespace
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from relayq.cli import image_options
from relayq.config import QConfig, qconfig
from relayq.data import Images, Preprocessing, open_dataset
from relayq.data.labels import labelled_batches
from relayq.data.sources import holds_images
from relayq.data.text import is_text, read_text
from relayq.errors import RelayqError
from relayq.evaluation.run import evaluate
from relayq.files import check_writable
from relayq.graph.node import LayerInfo, TensorType
from relayq.onnx_io.files import load_model
from relayq.onnx_io.inputs import placeholders
from relayq.report import text

if TYPE_CHECKING:
    from relayq.quantizer.findings import Findings


def configuration(args: Namespace) -> QConfig:
    names = ("skip_conv_layers", "skip_layers", "calibrate_mode", "max_error", "save_ranges", "load_ranges")
    given = {name: value for name in names if (value := getattr(args, name, None)) is not None}
    if getattr(args, "max_drop", None) is not None:
        given |= {"metric": _top1_metric(args), "max_drop": args.max_drop}
    elif getattr(args, "labelled", None):
        raise RelayqError("--labelled is the data for the guard's --max-drop. Add --max-drop 1%.")
    return qconfig(**given, guard=not getattr(args, "no_guard", False))


def _top1_metric(args: Namespace) -> Callable[[Any], float]:
    if args.calib is None or args.no_guard:
        raise RelayqError(
            "--max-drop is the guard's budget, so it needs --calib and cannot go with --no-guard."
        )
    path, inputs = args.labelled or args.calib, _inputs(args)
    settings = _preprocessing(args) if holds_images(path) else None
    data = open_dataset(path, inputs, settings, labelled=True)
    refusal = RelayqError(f"--max-drop needs class labels that fit the model, and {path} has none.")
    if next(labelled_batches(data, inputs))[1] is None:
        raise refusal

    def top1(model: Any) -> float:
        if (score := evaluate(model, data).top1) is None:
            raise refusal
        return score

    return top1


def _inputs(args: Namespace) -> dict[str, TensorType]:
    return {x.name: x.tensor for x in placeholders(load_model(args.model, {})[0].graph, dict(args.shape))}


def _preprocessing(args: Namespace) -> Preprocessing | None:
    return Preprocessing(**given) if (given := image_options.given(args)) else None


def check_outputs(outputs: Iterable[Path | None], inputs: Iterable[Path | None]) -> None:
    """Before any work: each output can be written, and is no other file of this command."""
    taken = {path.resolve() for path in inputs if path}
    for path in filter(None, outputs):
        check_writable(path)
        if path.resolve() in taken:
            raise RelayqError(
                f"Writing {path} would replace another file of this command. Choose another name."
            )
        taken.add(path.resolve())


def dataset(args: Namespace) -> Any:
    """What --calib names. For images, say how they are prepared: it must match how the model was trained."""
    if args.calib is None:
        if _preprocessing(args) or args.calib_samples:
            raise RelayqError("The options for images and --calib-samples describe a dataset. Add --calib.")
        return None
    inputs = _inputs(args)
    if is_text(args.calib, inputs):
        if _preprocessing(args) or args.calib_samples:
            raise RelayqError("The options for images and --calib-samples do not apply to a text.")
        read_text(args.calib)
        return args.calib
    opened = open_dataset(args.calib, inputs, _preprocessing(args), args.calib_samples)
    if isinstance(opened, Images):
        print(f"Calibrating on {len(opened)} images: {opened.reader}.")
    return opened


def print_guard_choice(findings: "Findings | None", config: QConfig) -> None:
    """The library has logged it as Python; these are the same skip lists as options."""
    if findings is None:
        return
    if findings.weight_only:
        print("On the command line, --save-ranges and --load-ranges repeat that choice.")
        return
    indices, names = findings.skip_conv_layers, findings.skip_layers
    if len(indices) > len(config.skip_conv_layers) or len(names) > len(config.skip_layers):
        options = [f"--skip-conv-layers={','.join(map(str, indices))}"] if indices else []
        options += [f"--skip-layers={name}" for name in names]
        print(text.printable(f"On the command line: {shlex.join(options)} --no-guard"))


def layer_table(layers: Sequence[LayerInfo]) -> str:
    header = ("index", "name", "op", "shape", "MACs", "precision", "reason")
    rows = [
        (text.optional(x.index), x.name, x.op, text.shape(x.shape), text.count(x.macs), x.precision, x.reason)
        for x in layers
    ]
    return text.table(header, rows, numeric=("index", "MACs"))
