"""Tables and figures for the terminal."""

from collections.abc import Collection, Sequence

from relayq.numerics.error import EXACT_DB


def printable(text: str, keep: str = "") -> str:
    """Names come from the model's file, so their control characters must not reach a terminal."""
    return "".join(
        letter if letter.isprintable() or letter in keep else repr(letter)[1:-1] for letter in text
    )


def table(header: Sequence[str], rows: Sequence[Sequence[str]], numeric: Collection[str] = ()) -> str:
    """Aligned columns. Those that are empty in every row are left out."""
    columns = [
        [printable(cell) for cell in column] for column in zip(header, *rows, strict=True) if any(column[1:])
    ]
    padded = []
    for column in columns:
        align, width = str.rjust if column[0] in numeric else str.ljust, max(map(len, column))
        padded.append([align(cell, width) for cell in column])
    return "\n".join("  ".join(line).rstrip() for line in zip(*padded, strict=True))


def shape(extents: Sequence[int]) -> str:
    return "x".join(map(str, extents))


def count(number: float) -> str:
    """1814073344 is "1.81G"."""
    for suffix, unit in (("G", 1e9), ("M", 1e6), ("k", 1e3)):
        if number >= 0.9995 * unit:
            return f"{number / unit:.3g}{suffix}"
    return f"{number:.0f}"


def megabytes(size: int) -> str:
    return f"{size / 1e6:.1f} MB" if size >= 1e6 else f"{size / 1e3:.0f} kB"


def decibels(value: float | None) -> str:
    return "" if value is None else "exact" if value >= EXACT_DB else f"{value:.1f} dB"


def optional(index: int | None) -> str:
    return "" if index is None else str(index)
