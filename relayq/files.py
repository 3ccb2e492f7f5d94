"""Writing files so that a failed run leaves the old one whole."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from relayq.errors import RelayqError

PathLike = str | os.PathLike[str]


def check_writable(path: PathLike) -> None:
    """Refuse an output path now, rather than after minutes of work."""
    path = Path(path).resolve()
    if path.is_dir():
        raise RelayqError(f"Cannot write {path}: it is a folder. Name a file in it.")
    if path.exists() and not path.is_file():
        raise RelayqError(f"Cannot write {path}: it is not a regular file. Name another path.")
    if not path.parent.is_dir():
        raise RelayqError(f"Cannot write {path}: its folder does not exist. Create it first.")
    if not os.access(path.parent, os.W_OK):
        raise RelayqError(f"Cannot write {path}: its folder is read-only. Name another path.")


@contextmanager
def atomic_write(path: PathLike) -> Iterator[Path]:
    """Yield a scratch path with the same file name, and move it into place if the block succeeds."""
    check_writable(path)
    target = Path(path).resolve()
    try:
        with tempfile.TemporaryDirectory(prefix=".relayq-", dir=target.parent) as folder:
            draft = Path(folder, Path(path).name)
            yield draft
            with draft.open("rb") as written:
                os.fsync(written.fileno())
            if target.exists():
                shutil.copymode(target, draft)
            draft.replace(target)
    except OSError as error:
        raise RelayqError(f"Cannot write {path}: {error.strerror or error}.") from error
