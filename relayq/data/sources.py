"""Datasets on disk: .npy, .npz, folders of those, and folders or lists of images."""

import random
import zipfile
import zlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np

from relayq.data import image_files
from relayq.data.images import ImageReader, Images, Preprocessing
from relayq.data.inputs import InputTypes
from relayq.errors import RelayqError
from relayq.files import PathLike

LABELS = "labels"
_ARRAY_SUFFIXES = (".npy", ".npz")


def holds_images(path: Path) -> bool:
    return not _array_files(path) if path.is_dir() else path.suffix.lower() in image_files.LIST_SUFFIXES


def _array_files(folder: Path) -> list[Path]:
    """None if it also has images, beside which an array is more likely their labels."""
    files = sorted(path for path in folder.iterdir() if not path.name.startswith("."))
    has_images = any(path.suffix.lower() in image_files.SUFFIXES for path in files)
    return [path for path in files if path.suffix.lower() in _ARRAY_SUFFIXES and not has_images]


class CallFiles(Sequence[Any]):
    """Files that each hold the inputs of one call. They are read as they are needed."""

    def __init__(self, paths: Sequence[Path], names: list[str]) -> None:
        self.paths, self._names = paths, names

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, number: Any) -> Any:
        return _read_arrays(self.paths[number], self._names, None)


def open_dataset(
    path: PathLike,
    inputs: InputTypes,
    preprocessing: Preprocessing | None = None,
    limit: int | None = None,
    labelled: bool = False,
) -> Images | CallFiles | np.ndarray | dict[str, np.ndarray]:
    """A .npy (first axis: samples), an .npz (one key per input), or a folder or a list of images.

    In a folder of .npy or .npz files, each file is one call.

    With a `limit`, only that many samples are read. Labels are read only if it is to be `labelled`.
    """
    path = Path(path)
    if not path.exists():
        raise RelayqError(f"The dataset {path} does not exist.")
    if holds_images(path):
        if len(inputs) != 1:
            raise RelayqError(f"Images feed one input, but the model has {len(inputs)}. Use an .npz file.")
        reader = ImageReader(next(iter(inputs.values())), preprocessing or Preprocessing())
        found = _image_files(path, labelled)
        return Images(found if labelled else replace(found, labels=()), reader, limit)
    if preprocessing:
        raise RelayqError(f"Resize, mean and the like apply to images only; {path} is used as it is.")
    names = [*inputs, *([LABELS] if labelled else [])]
    if path.is_dir():
        files = _array_files(path)
        return CallFiles(
            files if limit is None else random.Random(0).sample(files, min(limit, len(files))), names
        )
    if path.suffix.lower() not in _ARRAY_SUFFIXES:
        raise RelayqError(
            f"The dataset {path} is not a .npy file, an .npz file, or a folder or list of images."
        )
    return _read_arrays(path, names, limit)


def _read_arrays(path: Path, names: list[str], limit: int | None) -> np.ndarray | dict[str, np.ndarray]:
    try:
        return _load_arrays(path, names, limit)
    except (OSError, ValueError, EOFError, TokenError, zipfile.BadZipFile, zlib.error) as error:
        raise RelayqError(
            f"Cannot read {path}: it is damaged, or holds pickled objects, which are never loaded. "
            "Save arrays of numbers with numpy.save or numpy.savez."
        ) from error


def _image_files(path: Path, labelled: bool) -> image_files.ImageFiles:
    """A folder's labels are those of the one list in it, or else its subfolders."""
    if not path.is_dir():
        return image_files.in_list(path)
    lists = image_files.lists_in(path) if labelled else []
    if len(lists) > 1:
        raise RelayqError(f"{path} has several lists of images. Name one of them, such as {lists[0]}.")
    return image_files.in_list(lists[0]) if lists else image_files.in_folder(path)


def _load_arrays(path: Path, names: list[str], limit: int | None) -> np.ndarray | dict[str, np.ndarray]:
    def first(array: np.ndarray) -> np.ndarray:
        return array[:limit] if array.ndim else array

    loaded = np.load(path, mmap_mode="r", allow_pickle=False)
    if isinstance(loaded, np.ndarray):
        return first(loaded)
    with loaded:
        # numpy.savez names the arrays that it is given by position arr_0, arr_1 and so on.
        by_position = {f"arr_{position}": name for position, name in enumerate(names)}
        keys = {by_position.get(key, key): key for key in loaded}
        # The other keys are never read: they may be large, or pickled. An error still lists their names.
        return {name: first(loaded[key]) if name in names else np.empty(0) for name, key in keys.items()}
