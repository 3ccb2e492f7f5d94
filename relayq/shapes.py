"""Sizes as users give them: a number, or bounds such as `16..2048`, of which either end may be left out."""

from __future__ import annotations

import numbers
import re
from typing import Any, NamedTuple

# Kernels address memory in int32, and padding may make a tensor larger.
LARGEST = 2**30


class Bounds(NamedTuple):
    """Both ends are included. None for `low` leaves it to the model."""

    low: int | None = None
    high: int = LARGEST

    def __str__(self) -> str:
        return f"{'' if self.low is None else self.low}..{'' if self.high == LARGEST else self.high}"


class Constant(NamedTuple):
    """In place of an input's shape: its value, so that it is no input of the module."""

    value: Any


def extent(given: Any) -> int | Bounds | None:
    """From a positive integer, text, a `range`, or None for any size.

    The result is None if it is none of those.
    """
    if given is None or isinstance(given, Bounds):
        return given or Bounds()
    if isinstance(given, range) and given.step == 1:
        given = f"{given.start}..{given.stop - 1}"
    if isinstance(given, str) and (match := re.fullmatch(r"(\d*)\.\.(\d*)", given.strip())):
        low, high = int(match[1]) if match[1] else None, int(match[2] or LARGEST)
        return None if not max(low or 1, 1) <= high <= LARGEST else high if low == high else Bounds(low, high)
    number = int(given) if isinstance(given, str) and given.isdecimal() else given
    return int(number) if isinstance(number, numbers.Integral) and int(number) > 0 else None
