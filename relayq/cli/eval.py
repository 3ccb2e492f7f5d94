"""`relayq eval`: how good a module is on the user's data, with limits that can gate a CI job."""

import json
import sys
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import replace

from relayq.cli import image_options
from relayq.data import Images, Preprocessing, open_dataset
from relayq.data.sources import holds_images
from relayq.errors import RelayqError
from relayq.evaluation.run import evaluate, remembered_settings
from relayq.evaluation.scores import Evaluation
from relayq.report import text
from relayq.runtime.model import load

LIMIT_PASSED = 3

# Each option, the figure that it limits, and what that figure needs.
_LIMITS = {
    "min_top1": ("top1", "labels, and an output of class scores"),
    "max_drop": ("drop", "labels, and an output of class scores"),
    "max_changed": ("changed", "an output of class scores"),
    "max_error": ("error", "a float output"),
}


def run(args: Namespace) -> None:
    limits = {name: limit for name in _LIMITS if (limit := getattr(args, name)) is not None}
    if (needy := limits.keys() - {"min_top1"}) and not args.reference:
        raise RelayqError(f"{_option(min(needy))} compares with the float model. Add --reference MODEL.onnx.")
    model = load(args.module, args.threads)
    given, settings = image_options.given(args), None
    if given or holds_images(args.data):
        settings = replace(remembered_settings(model) or Preprocessing(), **given)
    data = open_dataset(args.data, {x.name: x for x in model.inputs}, settings, args.samples, labelled=True)
    if isinstance(data, Images):
        print(f"Evaluating on {len(data)} images: {data.reader}.", file=sys.stderr)
    result = evaluate(model, data, args.reference)
    print(json.dumps(result.as_json(), indent=2) if args.json else "\n".join(_lines(result)))
    if passed := list(_passed_limits(result, limits)):
        print(f"relayq: {'; '.join(passed)}.", file=sys.stderr)
        raise SystemExit(LIMIT_PASSED)


def _passed_limits(result: Evaluation, limits: dict[str, float]) -> Iterator[str]:
    slack = 1e-9  # forgives the rounding of a share that is exactly at its limit
    for name, limit in limits.items():
        figure, needs = _LIMITS[name]
        value = getattr(result, figure)
        if value is None:
            raise RelayqError(f"{_option(name)} cannot be checked: it needs {needs}.")
        if value < limit - slack if name.startswith("min") else value > limit + slack:
            yield f"{figure} is {value:.2%}, and {_option(name)} is {limit:.2%}"


def _option(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _lines(result: Evaluation) -> Iterator[str]:
    yield f"Samples  {result.samples}"
    if result.top1 is not None:
        beside = "" if result.reference_top1 is None else f" (reference {result.reference_top1:.2%})"
        yield f"Top-1    {result.top1:.2%}{beside}"
    if result.top5 is not None:
        yield f"Top-5    {result.top5:.2%}"
    if result.other_sizes:
        yield f"Sizes    {result.other_sizes} samples give a result of another size, which counts as wrong"
    if result.changed is not None:
        yield f"Changed  {result.changed:.2%} of the answers"
    for output in result.outputs:
        name = text.printable(output.name)
        if output.changed is not None:
            yield f"Output   {name}: {output.changed:.2%} of its values differ"
        elif output.error is not None:
            figures = f"{output.error:.2%} ({text.decibels(output.sqnr_db)})"
            yield f"Output   {name}: error {figures}, largest difference {output.largest_difference:.3g}"
    yield f"Speed    {result.median_ms:.3f} ms a call, {result.samples_per_second:.0f} samples a second"
    has_reference = any(each.error is not None or each.changed is not None for each in result.outputs)
    if result.top1 is None and not has_reference:
        yield "For accuracy, give data with labels, or --reference MODEL.onnx."
    if result.worst:
        yield f"\n{_worst_samples(result, has_reference)}"


def _worst_samples(result: Evaluation, has_reference: bool) -> str:
    figures = ("error" if has_reference else "classes above its label", "label", "answer", "reference")
    rows = [
        (
            sample.name,
            format(sample.badness, ".1%" if has_reference else ".0f"),
            *map(text.optional, (sample.label, sample.answer, sample.reference_answer)),
        )
        for sample in result.worst
    ]
    return text.table(("worst samples", *figures), rows, numeric=figures)
