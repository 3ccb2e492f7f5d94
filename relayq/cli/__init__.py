"""The `relayq` command. Each subcommand is the `run` function of the module with its name."""

import importlib
import logging
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TextIO

from relayq.cli.arguments import parse
from relayq.errors import RelayqError


def main(argv: Sequence[str] | None = None) -> int:
    args = parse(sys.argv[1:] if argv is None else argv)
    try:
        with _progress_messages(sys.stderr if getattr(args, "json", False) else sys.stdout):
            importlib.import_module(f"relayq.cli.{args.command}").run(args)
        sys.stdout.flush()
    except BrokenPipeError:  # The reader, such as `head`, has had enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except SystemExit as status:  # The command ran, and its result is not the one that was asked for.
        return int(status.code or 0)
    except KeyboardInterrupt:
        print("relayq: interrupted", file=sys.stderr)
        return 130
    except Exception as error:
        if args.debug:
            raise
        print(f"relayq: error: {_one_line(error)}", file=sys.stderr)
        return 1
    return 0


def _one_line(error: Exception) -> str:
    if isinstance(error, RelayqError | OSError):
        return " ".join(str(error).splitlines())
    if isinstance(error, MemoryError):
        return "Out of memory. Try a smaller input shape or fewer calibration samples."
    cause = str(error).strip().rpartition("\n")[2]
    return f"unexpected {type(error).__name__}: {cause} (--debug shows where; please report it)"


@contextmanager
def _progress_messages(stream: TextIO) -> Iterator[None]:
    """Show what the library logs, such as the guard's choice, among the command's own lines."""
    logger, handler = logging.getLogger("relayq"), logging.StreamHandler(stream)
    level = logger.level
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
