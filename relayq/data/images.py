"""Folders of photos as model inputs."""

import math
import random
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from relayq.data.inputs import InputType
from relayq.errors import RelayqError

SUFFIXES = {
    ".avif",
    ".bmp",
    ".gif",
    ".jfif",
    ".jpeg",
    ".jpg",
    ".pgm",
    ".png",
    ".ppm",
    ".tif",
    ".tiff",
    ".webp",
}
IMAGENET_CROP = 0.875
IMAGENET_MEAN = {1: (0.449,), 3: (0.485, 0.456, 0.406)}
IMAGENET_STD = {1: (0.226,), 3: (0.229, 0.224, 0.225)}


@dataclass(frozen=True, kw_only=True)
class Preprocessing:
    """Scale the shorter side to `resize`, crop the middle, then take (pixel / 255 - mean) / std.

    What is None follows the ImageNet convention. A model with a uint8 input gets plain pixels.
    """

    resize: int | None = None
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None


class ImageReader:
    """Reads image files as samples of one model input, channel-first or channel-last."""

    def __init__(self, input_type: InputType, preprocessing: Preprocessing) -> None:
        shape = tuple(input_type.shape)
        if len(shape) != 4 or not {shape[1], shape[3]} & {1, 3}:
            raise RelayqError(
                f"The model's input has shape {shape}, which is not a batch of grey or RGB images. "
                "Give the samples as a .npy file."
            )
        self.channel_first = shape[1] in (1, 3)
        self.channels = shape[1] if self.channel_first else shape[3]
        self.height, self.width = shape[2:] if self.channel_first else shape[1:3]
        self.plain_pixels = np.dtype(input_type.dtype) == np.uint8
        if self.plain_pixels and (preprocessing.mean or preprocessing.std):
            raise RelayqError("The model takes uint8 pixels, so a mean and a deviation do not apply.")
        side = min(self.height, self.width)
        self.resize = round(side / IMAGENET_CROP) if preprocessing.resize is None else preprocessing.resize
        self.mean = preprocessing.mean or IMAGENET_MEAN[self.channels]
        self.std = preprocessing.std or IMAGENET_STD[self.channels]
        if self.resize < side:
            raise RelayqError(f"resize is {self.resize}, but must be at least the model's {side} pixels.")
        for name, values in (("mean", self.mean), ("std", self.std)):
            if len(values) not in (1, self.channels) or not all(map(math.isfinite, values)):
                raise RelayqError(f"{name} is {values}; give one number, or one for each channel.")
        if min(self.std) <= 0:
            raise RelayqError(f"std is {self.std}, but must be above zero.")

    def __str__(self) -> str:
        mean, std = (",".join(f"{value:g}" for value in values) for values in (self.mean, self.std))
        values = "pixels 0 to 255" if self.plain_pixels else f"pixels 0 to 1, mean {mean}, std {std}"
        colour = "RGB" if self.channels == 3 else "grey"
        return f"{colour}, resize {self.resize}, centre crop {self.height}x{self.width}, {values}"

    def read(self, path: Path) -> np.ndarray:
        try:
            with Image.open(path) as image:
                cropped = self._crop(self._eight_bit(ImageOps.exif_transpose(image), path))
        except RelayqError:
            raise
        except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
            raise RelayqError(f"Cannot read the image {path}: {error}. Remove or repair it.") from error
        pixels = np.atleast_3d(np.asarray(cropped))
        if not self.plain_pixels:
            pixels = ((pixels / 255 - self.mean) / self.std).astype(np.float32)
        return pixels.transpose(2, 0, 1) if self.channel_first else pixels

    def _eight_bit(self, image: Image.Image, path: Path) -> Image.Image:
        if image.mode == "F" or (image.mode == "I" and path.suffix.lower() in (".tif", ".tiff")):
            raise RelayqError(
                f"The image {path} has 32-bit pixels, and nothing says which value is white. Save it with 8 "
                "or 16 bits, or give the model's inputs as a .npy file."
            )
        if image.mode.startswith("I"):  # Pillow would clip 16-bit grey at 255 instead of scaling it.
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        return image.convert("RGBA").convert("RGB" if self.channels == 3 else "L")

    def _crop(self, image: Image.Image) -> Image.Image:
        cover = max(self.width / image.width, self.height / image.height)
        scale = cover * self.resize / min(self.width, self.height)
        width, height = round(image.width * scale), round(image.height * scale)
        left, top = (width - self.width) // 2, (height - self.height) // 2
        scaled = image.resize((width, height), Image.Resampling.BICUBIC)
        return scaled.crop((left, top, left + self.width, top + self.height))


class ImageFolder:
    """The images in a folder and below it, read as they are needed.

    The order is shuffled, the same way each time, so that any part of a folder sorted by class is
    a fair sample of it.
    """

    def __init__(
        self, folder: Path, input_type: InputType, preprocessing: Preprocessing, limit: int | None
    ) -> None:
        self.reader = ImageReader(input_type, preprocessing)
        self.paths = sorted(path for path in _files_below(folder, set()) if path.suffix.lower() in SUFFIXES)
        if not self.paths:
            raise RelayqError(f"The folder {folder} has no images ({' '.join(sorted(SUFFIXES))}).")
        random.Random(0).shuffle(self.paths)
        self.paths = self.paths[:limit]

    def __len__(self) -> int:
        return len(self.paths)

    def __iter__(self) -> Iterator[np.ndarray]:
        return map(self.reader.read, self.paths)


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
