"""Datasets on disk: .npy, .npz, and folders or lists of images."""

import zipfile
import zlib
from dataclasses import replace
from pathlib import Path
from tokenize import TokenError

import numpy as np

from relayq.data import image_files
from relayq.data.images import ImageReader, Images, Preprocessing
from relayq.data.inputs import InputTypes
from relayq.errors import RelayqError
from relayq.files import PathLike

LABELS = "labels"


def holds_images(path: Path) -> bool:
    return path.is_dir() or path.suffix.lower() in image_files.LIST_SUFFIXES


def open_dataset(
    path: PathLike,
    inputs: InputTypes,
    preprocessing: Preprocessing | None = None,
    limit: int | None = None,
    labelled: bool = False,
) -> Images | np.ndarray | dict[str, np.ndarray]:
    """A .npy (first axis: samples), an .npz (one key per input), or a folder or a list of images.

    With a `limit`, only that many samples are read. Labels are read only if it is to be `labelled`.
    """
    path = Path(path)
    if not path.exists():
        raise RelayqError(f"The dataset {path} does not exist.")
    if holds_images(path):
        if len(inputs) != 1:
            raise RelayqError(f"Images feed one input, but the model has {len(inputs)}. Use an .npz file.")
        reader = ImageReader(next(iter(inputs.values())), preprocessing or Preprocessing())
        files = _image_files(path, labelled)
        return Images(files if labelled else replace(files, labels=()), reader, limit)
    if preprocessing:
        raise RelayqError(f"Resize, mean and the like apply to images only; {path} is used as it is.")
    if path.suffix.lower() not in (".npy", ".npz"):
        raise RelayqError(
            f"The dataset {path} is not a .npy file, an .npz file, or a folder or list of images."
        )
    try:
        return _load_arrays(path, [*inputs, *([LABELS] if labelled else [])], limit)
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
