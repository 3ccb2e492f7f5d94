"""The command line's grammar. It imports nothing heavy, so that `--help` answers at once."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

from relayq import __version__
from relayq.cli import image_options, values

_LIST_OPTIONS = ("--skip-conv-layers", "--shape", "--constant", "--mean", "--std")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message}. See `{self.prog} --help`.\n")


def parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = _Parser(prog="relayq", description="Turn a float network into a fast, accurate int8 module.")
    parser.add_argument("--version", action="version", version=f"relayq {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, (summary, add_options) in _COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
        add_options(command)
        command.add_argument("--debug", action="store_true", help="show a traceback on errors")
    return parser.parse_args(_join_lists(argv) or ["--help"])


def _join_lists(argv: Sequence[str]) -> list[str]:
    """argparse takes `-1,0` for an option, and the shell splits `0, 5`. Attach both to their option."""
    joined: list[str] = []
    for word in argv:
        last = joined[-1] if joined else ""
        if last in _LIST_OPTIONS and not word.startswith("--"):
            joined[-1] += f"={word}"
        elif last.partition("=")[0] in _LIST_OPTIONS and last.endswith(",") and values.continues_list(word):
            joined[-1] += word
        else:
            joined.append(word)
    return joined


def _model(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=Path, metavar="MODEL.onnx")
    add = parser.add_argument_group("model").add_argument
    repeated: dict[str, Any] = {"action": "append", "default": []}
    add(
        "--shape",
        type=values.shape,
        metavar="NAME=1,3,224,224",
        help="an input's shape, or one size by its name; a size may be bounds, as in batch=1..64",
        **repeated,
    )
    add(
        "--constant",
        dest="shape",
        type=values.constant,
        metavar="NAME=16000",
        help="bind an input to a value, so that what it rules out is dropped",
        **repeated,
    )
    add(
        "--skip-conv-layers",
        type=values.indices,
        action="extend",
        default=[],
        metavar="0,3-7,-1",
        help="convolutions to leave in float, by their index in `relayq layers`",
    )
    add("--skip-layers", metavar="NAME", help="a layer to leave in float, by name or glob", **repeated)


def _calibration(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("calibration").add_argument
    add("--calib", type=Path, metavar="DATA", help="a .npy, an .npz, a folder or list of images, or a text")
    add("--calib-samples", type=values.positive_int, metavar="N", help="use only N of its samples")
    add("--calibrate-mode", metavar="MODE", help="auto (default), minmax, percentile, kl_divergence, mse...")
    add("--max-error", type=values.fraction, metavar="5%", help="the guard's budget for the output's error")
    add("--no-guard", action="store_true", help="never keep a layer in float for accuracy")
    add("--save-ranges", type=Path, metavar="FILE", help="write the calibrated ranges")
    add("--load-ranges", type=Path, metavar="FILE", help="use saved ranges in place of data")
    add("--max-drop", type=values.share, metavar="1%", help="the guard's budget for the top-1 that is lost")
    add("--labelled", type=Path, metavar="DATA", help="the data that top-1 is measured on (default: --calib)")
    image_options.add_to(parser)


def _layers(parser: argparse.ArgumentParser) -> None:
    _model(parser)
    parser.add_argument("--json", action="store_true", help="print JSON in place of the table")


def _compile(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("-o", "--output", type=Path, required=True, metavar="model.so")
    add(
        "--target",
        default="cpu",
        help="cpu (this machine; the default), cpu:haswell,znver4, cuda or cuda:sm_75,sm_90",
    )
    add("--no-tensor-cores", dest="tensor_cores", action="store_false", help="on CUDA, keep to dp4a and fma")
    add("--report", type=Path, action="append", default=[], metavar="FILE", help="a .json or .html report")
    add("--tune", type=values.seconds, metavar="10m", help="spend this long on finding faster kernels")
    add("--log", type=Path, metavar="tune.log", help="the tuning log to build with, and for --tune to extend")
    add("--tracker", metavar="HOST:PORT", help="tune on the devices of this RPC tracker, not on this machine")
    add("--device-key", metavar="KEY", help="the key that the tracker knows those devices by")
    add(
        "--state",
        type=values.pair,
        action="append",
        default=[],
        metavar="INPUT=OUTPUT",
        help="an input that takes this output of the call before, in a stream",
    )
    add("--weights", choices=("int8", "int4"), help="compress the weights only, as for a language model")
    add("--group-size", type=values.group_size, metavar="128", help="how many of those share a scale, or -1")
    add("--symmetric", action="store_true", default=None, help="store those with no zero points")
    add("--ratio", type=float, metavar="0.8", help="the share of them in int4; the most sensitive stay int8")
    add("--embeddings", choices=("int8", "int4"), help="another type for embeddings and layers tied to them")
    add(
        "--max-divergence",
        type=values.fraction,
        metavar="0.11",
        help="the guard's budget for a decoder's weights",
    )
    _model(parser)
    _calibration(parser)


def _export(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="qdq.onnx")
    _model(parser)
    _calibration(parser)


def _eval(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("module", type=Path, metavar="model.so")
    add("--data", type=Path, required=True, help="a .npy, an .npz, or a folder or list of images")
    add("--reference", type=Path, metavar="MODEL.onnx", help="the float model, or a module, to compare with")
    add("--samples", type=values.positive_int, metavar="N", help="use only N of the samples")
    add("--threads", type=values.positive_int, metavar="N", help="default: one for each core")
    add("--json", action="store_true", help="print JSON in place of text")
    add = parser.add_argument_group("limits", "Past any of them, the exit status is 3.").add_argument
    add("--max-drop", type=values.share, metavar="1%", help="the top-1 that may be lost")
    add("--max-changed", type=values.share, metavar="2%", help="the share of answers that may change")
    add("--max-error", type=values.fraction, metavar="5%", help="the relative error of any output")
    add("--min-top1", type=values.share, metavar="75%", help="the top-1 that must be reached")
    image_options.add_to(parser)


def _bench(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("module", type=Path, metavar="model.so")
    add("--threads", type=values.positive_int, metavar="N", help="default: one for each core")
    add(
        "--shape",
        type=values.shape,
        action="append",
        default=[],
        metavar="NAME=1,128",
        help="for open sizes: an input's shape, or one size by its name",
    )
    add("--time", type=values.seconds, default=2.0, metavar="2s", help="how long to measure for")
    add("--layers", action="store_true", help="time each kernel against its compute and memory limits")
    add("--json", action="store_true", help="print JSON in place of text")


def _generate(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("module", type=Path, metavar="model.so")
    add(
        "prompt", metavar="PROMPT", help="the text to answer or to go on from; - reads it from standard input"
    )
    add("--max-tokens", type=values.positive_int, default=256, metavar="256", help="stop after so many")
    add(
        "--temperature",
        type=float,
        default=0.0,
        metavar="0.7",
        help="sample; the default, 0, takes the likeliest",
    )
    add("--top-k", type=values.positive_int, default=0, metavar="40", help="sample among so many tokens")
    add(
        "--top-p",
        type=float,
        default=1.0,
        metavar="0.9",
        help="sample among those with this much probability",
    )
    add("--seed", type=int, metavar="N", help="make sampling repeatable")
    add("--raw", action="store_true", help="go without the model's chat template")
    add(
        "--encoder", type=Path, metavar="encoder.so", help="the module that reads the prompt, if there is one"
    )
    add("--threads", type=values.positive_int, metavar="N", help="default: one for each core")


def _runtime(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--folder", type=Path, default=Path(), help="where to put the wheel (default: here)")
    add("--cuda", action="store_true", help="let it run CUDA modules too")


def _demo(parser: argparse.ArgumentParser) -> None:
    help_text = "where to put the model, photos, module and report (default: relayq-demo)"
    parser.add_argument("--folder", type=Path, default=Path("relayq-demo"), help=help_text)


_COMMANDS = {
    "layers": ("list a model's layers, with their indices", _layers),
    "compile": ("quantize a model and build a module", _compile),
    "export": ("quantize a model and write it as QDQ ONNX", _export),
    "eval": ("check a built module on your data", _eval),
    "bench": ("time a built module", _bench),
    "generate": ("write text with a language model's module", _generate),
    "runtime": ("write a small wheel that only runs modules", _runtime),
    "doctor": ("check what this machine can build and run", lambda parser: None),
    "demo": ("download a ResNet-18, then quantize, build and check it", _demo),
}
