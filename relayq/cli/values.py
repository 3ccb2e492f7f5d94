"""Option values as people type them."""

import json
import math
import re
from argparse import ArgumentTypeError
from typing import Any

from relayq.shapes import Constant, extent

_SECONDS = {"": 1, "s": 1, "m": 60, "h": 3600}
_LONGEST_RANGE = 100_000


def _words(text: str) -> list[str]:
    return text.strip().strip("[]()").replace(",", " ").split()


def indices(text: str) -> list[int]:
    """`0,5`, `0, 5`, `[0,5]`, `-1` or `3-7`, where a range includes both ends."""
    found: list[int] = []
    for word in _words(re.sub(r"(?<=\d)\s*-\s+", "-", text)):
        match = re.fullmatch(r"(-?\d+)(?:-(-?\d+))?", word)
        if not match:
            raise ArgumentTypeError(f"{word!r} is not an index or a range. Write, for example, 0,3-7,-1")
        first, last = int(match[1]), int(match[2] or match[1])
        if not 0 <= last - first < _LONGEST_RANGE or first < 0 <= last:
            raise ArgumentTypeError(f"{word!r} is not a range of layers. Write, for example, 3-7 or -3--1")
        found.extend(range(first, last + 1))
    return found


def shape(text: str) -> tuple[str, tuple[Any, ...]]:
    """`NAME=1,3,224,224`, or with x between the sizes. A size may be bounds, such as `16..2048`."""
    name, _, sizes = text.rpartition("=")
    words = _words(sizes.lower().replace("x", ","))
    if not name or not all(map(extent, words)):
        raise ArgumentTypeError(
            f"{text!r} is not a name and positive sizes, such as input=1,3,224,224 or batch=1..64"
        )
    return name, tuple(map(extent, words))


def constant(text: str) -> tuple[str, Constant]:
    """`NAME=16000`, or several numbers."""
    name, _, numbers = text.rpartition("=")
    try:
        values = [json.loads(word) for word in _words(numbers.lower())]
    except ValueError:
        values = []
    if not (name and values):
        raise ArgumentTypeError(f"{text!r} is not a name and numbers, such as sr=16000 or scales=0.6,1,0.8")
    return name, Constant(values)


def pair(text: str) -> tuple[str, str]:
    """`INPUT=OUTPUT`."""
    first, _, second = map(str.strip, text.partition("="))
    if not (first and second):
        raise ArgumentTypeError(f"{text!r} is not an input and an output, such as state=stateN")
    return first, second


def seconds(text: str) -> float:
    """`90`, `90s`, `10m`, `1.5h` or `1h30m`."""
    part = r"(\d*\.?\d+) *([smh]?)(?:ec|in)? *"
    lowered = text.strip().lower()
    total = sum(float(count) * _SECONDS[unit] for count, unit in re.findall(part, lowered))
    if not total or re.sub(part, "", lowered):
        raise ArgumentTypeError(f"{text!r} is not a length of time, such as 90s, 10m or 1h30m")
    return total


def numbers(text: str) -> tuple[float, ...]:
    try:
        return tuple(map(float, _words(text) or [text]))
    except ValueError:
        raise ArgumentTypeError(f"{text!r} is not a list of numbers, such as 0.5,0.5,0.5") from None


def group_size(text: str) -> int:
    """-1 stands for a whole channel."""
    return -1 if text == "-1" else positive_int(text)


def positive_int(text: str) -> int:
    if not text.strip().isdecimal() or not int(text):
        raise ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def fraction(text: str) -> float:
    """`0.05` or `5%`."""
    if not 0 < (value := _number_or_percent(text)) < math.inf:
        raise ArgumentTypeError(f"{text!r} is not a positive number, such as 0.05 or 5%")
    return value


def share(text: str) -> float:
    """A plain 1 is refused: it is more often meant as one point than as all the samples."""
    value = _number_or_percent(text)
    if not (0 <= value < 1 or (value == 1 and text.endswith("%"))):
        raise ArgumentTypeError(f"{text!r} is not a share, such as 0.01 or 1%")
    return value


def _number_or_percent(text: str) -> float:
    try:
        return float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    except ValueError:
        return math.nan


def continues_list(text: str) -> bool:
    return bool(re.fullmatch(r"-?\.{0,2}\d[-\d.,\])]*", text))
