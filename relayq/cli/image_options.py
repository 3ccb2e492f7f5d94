"""The options that say how images are prepared. They are the fields of `Preprocessing`."""

from argparse import ArgumentParser, Namespace
from typing import Any

from relayq.cli import values


def add_to(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("images").add_argument
    add(
        "--fit",
        choices=("crop", "letterbox", "stretch"),
        help="how they get the model's size (default: crop)",
    )
    add("--resize", type=values.positive_int, metavar="PX", help="the shorter side before cropping")
    add("--bgr", action="store_true", default=None, help="the model takes blue first, as OpenCV reads them")
    add("--mean", type=values.numbers, metavar="R,G,B", help="for pixels 0 to 1 (default: ImageNet's)")
    add("--std", type=values.numbers, metavar="R,G,B", help="the deviation, likewise")


def given(args: Namespace) -> dict[str, Any]:
    """A new way to fit an image ends the size that a module remembers for its crop."""
    options = {name: getattr(args, name) for name in ("fit", "resize", "bgr", "mean", "std")}
    return {
        **({"resize": None} if args.fit not in (None, "crop") else {}),
        **{k: v for k, v in options.items() if v},
    }
