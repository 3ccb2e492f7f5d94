"""Which image files a folder or a list names, and their labels."""

import csv
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from relayq.errors import RelayqError

SUFFIXES = (
    *(".avif", ".bmp", ".gif", ".jfif", ".jpeg", ".jpg"),
    *(".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"),
)
LIST_SUFFIXES = (".txt", ".csv", ".tsv", ".list", ".lst")
LABEL_COLUMNS = ("label", "labels", "class", "class_id", "category", "target")

_SEPARATORS = "\t,;| "


@dataclass(frozen=True)
class ImageFiles:
    """`labels` is empty, or has a class number for each path. Numbered `class_names` are in sorted order."""

    paths: tuple[Path, ...]
    labels: tuple[int, ...] = ()
    class_names: tuple[str, ...] = ()

    @staticmethod
    def labelled(paths: Sequence[Path], labels: Sequence[str]) -> "ImageFiles":
        if all(map(_is_whole_number, labels)):
            return ImageFiles(tuple(paths), tuple(int(float(label)) for label in labels))
        numbers = {name: number for number, name in enumerate(sorted(set(labels)))}
        return ImageFiles(tuple(paths), tuple(numbers[label] for label in labels), tuple(numbers))


def in_folder(folder: Path) -> ImageFiles:
    """The images in a folder and below it. If they are spread over subfolders, those are their classes."""
    paths = sorted(path for path in _files_below(folder, set()) if _is_image(path.name))
    if not paths:
        raise RelayqError(f"The folder {folder} has no images ({' '.join(SUFFIXES)}).")
    places = [path.relative_to(folder).parts for path in paths]
    subfolders = [parts[0] for parts in places if len(parts) > 1]
    has_classes = len(subfolders) == len(paths) and len(set(subfolders)) > 1
    return ImageFiles.labelled(paths, subfolders) if has_classes else ImageFiles(tuple(paths))


def lists_in(folder: Path) -> list[Path]:
    """The files directly in a folder that name images."""
    texts = (path for path in sorted(folder.iterdir()) if path.suffix.lower() in LIST_SUFFIXES)
    return [path for path in texts if any(x.encode() in path.read_bytes().lower() for x in SUFFIXES)]


def in_list(file: Path) -> ImageFiles:
    """A text file with an image's path on each line, and perhaps its label. Paths start at the file."""
    try:
        lines = file.read_text(encoding="utf-8-sig").splitlines()
    except UnicodeDecodeError:
        raise RelayqError(f"The list {file} is not UTF-8 text. Save it as UTF-8.") from None
    header, paths, labels = "", list[Path](), dict[int, str]()
    for number, line in enumerate(lines, 1):
        if not line.strip(_SEPARATORS + '"') or line.lstrip().startswith("#"):
            continue
        if not paths and not any(suffix in line.lower() for suffix in SUFFIXES):
            header = line
            continue
        path, labels[number] = _read_row(line, header, file, f"Line {number} of {file}")
        paths.append(path)
    if not paths:
        raise RelayqError(f"The list {file} names no image. Write a path on each line, and then its label.")
    if not any(labels.values()):
        return ImageFiles(tuple(paths))
    _check_labels(labels, file)
    return ImageFiles.labelled(paths, list(labels.values()))


def _read_row(line: str, header: str, file: Path, where: str) -> tuple[Path, str]:
    """A path may hold any separator, so the reading that names an existing file is the right one."""
    named = []
    for fields, columns in _readings(line, header):
        for name in filter(_is_image, fields):
            named.append(name)
            if (path := file.parent / name.replace("\\", "/")).is_file():
                return path, _label(fields, fields.index(name), columns, where)
    if named:
        raise RelayqError(f"{where} names {min(named, key=len)!r}, which is not a file in {file.parent}.")
    raise RelayqError(f"{where} names no image: {line.strip()!r}. Remove it, or start it with #.")


def _readings(line: str, header: str) -> Iterator[tuple[list[str], list[str]]]:
    """Each way to cut a line into fields, with the header cut alike."""
    for separator in _SEPARATORS:
        rows = csv.reader([line.strip(" "), header.lower()], delimiter=separator, skipinitialspace=True)
        fields, columns = ([field.strip() for field in next(rows, [])] for _ in range(2))
        yield fields, columns
    for separator in _SEPARATORS:  # The path holds the separator, and has no quotes around it.
        yield [field.strip() for field in line.strip().rsplit(separator, 1)], []


def _label(fields: Sequence[str], path_column: int, columns: Sequence[str], where: str) -> str:
    others = {column: text for column, text in enumerate(fields) if text and column != path_column}
    for column, name in enumerate(columns):
        if name in LABEL_COLUMNS and column != path_column:
            return others.get(column, "")
    if len(others) > 1:
        raise RelayqError(
            f"{where} has {len(others)} values beside the path. Add a header that names one column `label`."
        )
    return next(iter(others.values()), "")


def _check_labels(labels: dict[int, str], file: Path) -> None:
    """Labels by line. One stray word among numbers would turn them all into names."""
    are_numbers = sum(map(_is_whole_number, labels.values())) > len(labels) / 2
    for number, label in labels.items():
        if not label:
            raise RelayqError(f"Line {number} of {file} has no label, and other lines have one.")
        if are_numbers and not _is_whole_number(label):
            raise RelayqError(f"Line {number} of {file} has the label {label!r}, and others have numbers.")


def _is_whole_number(text: str) -> bool:
    try:
        return "_" not in text and float(text).is_integer()
    except ValueError:
        return False


def _is_image(name: str) -> bool:
    return name.lower().endswith(SUFFIXES)


def _files_below(folder: Path, visited: set[Path]) -> Iterator[Path]:
    """Those that are not hidden. Links are followed, but into each folder only once."""
    visited.add(folder.resolve())
    for path in sorted(folder.iterdir()):
        if path.name.startswith("."):
            continue
        if path.is_file():
            yield path
        elif path.is_dir() and path.resolve() not in visited:
            yield from _files_below(path, visited)
