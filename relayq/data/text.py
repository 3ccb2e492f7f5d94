"""Plain text as the calls of a model of tokens."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from relayq.errors import RelayqError
from relayq.graph.state import TOKENS
from relayq.runtime.text import TextSettings

WINDOW = 256
MOST_TOKENS = 8192
FEWEST_CALLS = 4
# Of a longer file, only so much is read.
_MOST_CHARACTERS = 1 << 22


def is_text(dataset: Any, input_names: Iterable[str]) -> bool:
    """Otherwise a .txt is a list of images."""
    is_path = isinstance(dataset, str | os.PathLike)
    return is_path and Path(dataset).suffix.lower() == ".txt" and TOKENS in input_names


def read_text(path: Path) -> str:
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(_MOST_CHARACTERS).strip()
    except OSError as error:
        raise RelayqError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise RelayqError(f"{path} is not UTF-8 text. Save it as UTF-8.")
    return text


def windows(path: Path, settings: TextSettings, low: int, high: int) -> list[np.ndarray]:
    """Runs of `low` to `high` tokens, from all over the file. Each starts as the tokenizer starts a text."""
    start = list(settings.start or _first_tokens(settings))
    body = settings.plain_tokens(read_text(path))
    length = max(min(WINDOW, high, len(body) // FEWEST_CALLS + len(start)), low, len(start) + 2)
    step = length - len(start)
    if len(body) < FEWEST_CALLS * 2 or len(body) < step:
        raise RelayqError(f"{path} has only {len(body)} tokens. A few thousand are best.")
    firsts = _spread(range(0, len(body) - step + 1, step), max(MOST_TOKENS // length, FEWEST_CALLS))
    return [np.array([*start, *body[first : first + step]]) for first in firsts]


def lines(path: Path, settings: TextSettings, high: int) -> list[np.ndarray]:
    """Each line that is not empty, cut to `high` tokens."""
    found = list(filter(None, map(str.strip, read_text(path).split("\n"))))
    if not found:
        raise RelayqError(f"{path} has no text.")
    return [np.array(settings.tokens(line)[: min(high, WINDOW)]) for line in _spread(found, WINDOW)]


def _first_tokens(settings: TextSettings) -> list[int]:
    whole, plain = settings.tokens("a"), settings.plain_tokens("a")
    return whole[: whole.index(plain[0])] if plain else []


def _spread(items: Sequence, most: int) -> list:
    count = min(len(items), most)
    return [items[i * len(items) // count] for i in range(count)]
