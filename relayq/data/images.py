"""Photos as model inputs."""

import math
import random
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from relayq.data.calls import declared_shapes
from relayq.data.image_files import ImageFiles
from relayq.data.inputs import InputType
from relayq.errors import RelayqError
from relayq.graph.sizes import bounds, is_open

IMAGENET_CROP = 0.875
IMAGENET_MEAN = {1: (0.449,), 3: (0.485, 0.456, 0.406)}
IMAGENET_STD = {1: (0.226,), 3: (0.229, 0.224, 0.225)}
# Networks halve an image up to five times, and many take only sides that this leaves whole.
SIDE_STEP = 32
FITS = ("crop", "letterbox", "stretch")
LETTERBOX_GREY = "#727272"  # 114, as YOLO pads


@dataclass(frozen=True, kw_only=True)
class Preprocessing:
    """Fit the image to the model's size, then take (pixel / 255 - mean) / std in the model's channel order.

    "crop" scales the shorter side to `resize` and cuts out the middle. "letterbox" scales the whole image to
    fit, and pads it with grey. "stretch" scales each side. What is None follows ImageNet, except that a
    letterbox has mean 0 and deviation 1, as in YOLO. A model with a uint8 input gets plain pixels.
    """

    fit: str = "crop"
    resize: int | None = None
    bgr: bool = False
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None


class ImageReader:
    """Reads image files as samples of one model input, channel-first or channel-last."""

    def __init__(self, input_type: InputType, preprocessing: Preprocessing) -> None:
        shape = declared_shapes({"image": input_type})["image"]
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
        self.preprocessing, self.fit = preprocessing, preprocessing.fit
        if self.fit not in FITS:
            raise RelayqError(f"fit is {self.fit!r}, but must be one of {', '.join(FITS)}.")
        self.is_open = is_open((self.height, self.width))
        if self.is_open and preprocessing.resize is not None:
            raise RelayqError("The model takes images of any size, so resize does not apply. Fix its shape.")
        side = 0 if self.is_open else min(self.height, self.width)
        self.resize = round(side / IMAGENET_CROP) if preprocessing.resize is None else preprocessing.resize
        if self.resize < side:
            raise RelayqError(f"resize is {self.resize}, but must be at least the model's {side} pixels.")
        if preprocessing.resize is not None and self.fit != "crop":
            raise RelayqError(f"resize is the size before a crop, so it does not apply to a {self.fit}.")
        self.order = slice(None, None, -1 if preprocessing.bgr else 1)
        usual = IMAGENET_MEAN[self.channels][self.order], IMAGENET_STD[self.channels][self.order]
        mean, std = ((0.0,), (1.0,)) if self.fit == "letterbox" else usual
        self.mean, self.std = preprocessing.mean or mean, preprocessing.std or std
        for name, values in (("mean", self.mean), ("std", self.std)):
            if len(values) not in (1, self.channels) or not all(map(math.isfinite, values)):
                raise RelayqError(f"{name} is {values}; give one number, or one for each channel.")
        if min(self.std) <= 0:
            raise RelayqError(f"std is {self.std}, but must be above zero.")

    def __str__(self) -> str:
        mean, std = (",".join(f"{value:g}" for value in values) for values in (self.mean, self.std))
        values = "pixels 0 to 255" if self.plain_pixels else f"pixels 0 to 1, mean {mean}, std {std}"
        colour = "RGB"[self.order] if self.channels == 3 else "grey"
        fit = f"resize {self.resize}, centre crop" if self.fit == "crop" else self.fit
        size = "each near its own size" if self.is_open else f"{fit} {self.height}x{self.width}"
        return f"{colour}, {size}, {values}"

    def read(self, path: Path) -> np.ndarray:
        try:
            with Image.open(path) as image:
                fitted = self._fitted(self._eight_bit(ImageOps.exif_transpose(image), path))
        except RelayqError:
            raise
        except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
            raise RelayqError(f"Cannot read the image {path}: {error}. Remove or repair it.") from error
        pixels = np.atleast_3d(np.asarray(fitted))[..., self.order]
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

    def _fitted(self, image: Image.Image) -> Image.Image:
        size = self.width, self.height
        if self.is_open:
            return image.resize(self._nearest_size(image), Image.Resampling.BILINEAR)
        if self.fit == "stretch":
            return image.resize(size, Image.Resampling.BILINEAR)
        if self.fit == "letterbox":
            return ImageOps.pad(image, size, Image.Resampling.BILINEAR, LETTERBOX_GREY)
        return self._crop(image)

    def _nearest_size(self, image: Image.Image) -> tuple[int, int]:
        """An open side follows the image, scaled as a fixed side is."""
        sides = (self.width, image.width), (self.height, image.height)
        scale = next((n / own for n, own in sides if not is_open(n)), 1.0)

        def nearest(n: int, own: int) -> int:
            low, high = bounds(n)
            return min(max(max(round(own * scale / SIDE_STEP), 1) * SIDE_STEP, low), high)

        return nearest(*sides[0]), nearest(*sides[1])

    def _crop(self, image: Image.Image) -> Image.Image:
        cover = max(self.width / image.width, self.height / image.height)
        scale = cover * self.resize / min(self.width, self.height)
        width, height = round(image.width * scale), round(image.height * scale)
        left, top = (width - self.width) // 2, (height - self.height) // 2
        scaled = image.resize((width, height), Image.Resampling.BICUBIC)
        return scaled.crop((left, top, left + self.width, top + self.height))


class Images:
    """Image files as a dataset, read as they are needed. If they have labels, each item has its own.

    The order is shuffled, the same way each time, so that any part of files sorted by class is a fair sample.
    """

    def __init__(self, files: ImageFiles, reader: ImageReader, limit: int | None) -> None:
        order = list(range(len(files.paths)))
        random.Random(0).shuffle(order)
        self.reader, self.class_names = reader, files.class_names
        self.paths = [files.paths[i] for i in order[:limit]]
        self.labels = [files.labels[i] for i in order[:limit]] if files.labels else []

    def __len__(self) -> int:
        return len(self.paths)

    def __iter__(self) -> Iterator[np.ndarray | tuple[np.ndarray, int]]:
        samples = map(self.reader.read, self.paths)
        return zip(samples, self.labels, strict=True) if self.labels else samples
