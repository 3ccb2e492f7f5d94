import numpy as np
import pytest
from PIL import ExifTags, Image

from relayq.data import ImageReader, Preprocessing, batches, open_dataset
from relayq.errors import RelayqError
from relayq.graph.node import TensorType

pytestmark = pytest.mark.hostless

INPUT = TensorType((1, 3, 8, 8), "float32")
PLAIN = Preprocessing(resize=8, mean=(0,), std=(1 / 255,))
PIXELS = np.random.default_rng(0).integers(0, 256, (8, 8, 3), np.uint8)
GREY = PIXELS[..., :1].repeat(3, -1)
PHOTO = Image.fromarray(PIXELS)


def with_palette():
    """A colour for each pixel. Pillow's own `quantize` may merge some."""
    image = Image.fromarray(np.arange(64, dtype=np.uint8).reshape(8, 8))
    image.putpalette(PIXELS.tobytes())
    return image


def turned_exif():
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    return exif


KINDS = {
    "rgb.png": (PHOTO, {}, PIXELS),
    "grey.png": (Image.fromarray(PIXELS[..., 0]), {}, GREY),
    "rgba.png": (PHOTO.convert("RGBA"), {}, PIXELS),
    "palette.png": (with_palette(), {"transparency": bytes([255, 128])}, PIXELS),
    "cmyk.tif": (PHOTO.convert("CMYK"), {}, PIXELS),
    "16-bit.png": (Image.fromarray(PIXELS[..., 0].astype("uint16") * 257), {}, GREY),
    "turned.png": (PHOTO.transpose(Image.Transpose.ROTATE_90), {"exif": turned_exif()}, PIXELS),
}


@pytest.mark.parametrize("name", KINDS)
def test_every_kind_of_image_gives_its_pixels(tmp_path, name):
    image, options, expected = KINDS[name]
    image.save(tmp_path / name, **options)
    sample = ImageReader(INPUT, PLAIN).read(tmp_path / name)
    np.testing.assert_allclose(sample, expected.transpose(2, 0, 1), atol=1e-3)


def test_the_middle_is_cropped_and_normalized(tmp_path):
    Image.fromarray(np.pad(PIXELS, [(1, 1), (4, 4), (0, 0)])).save(tmp_path / "wide.png")
    reader = ImageReader(TensorType((1, 8, 8, 3), "float32"), Preprocessing(resize=10))
    expected = (PIXELS / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    np.testing.assert_allclose(reader.read(tmp_path / "wide.png"), expected, atol=1e-5)
    assert "resize 10" in str(reader) and "mean 0.485,0.456,0.406" in str(reader)


def test_a_uint8_model_gets_plain_pixels(tmp_path):
    PHOTO.save(tmp_path / "photo.png")
    reader = ImageReader(TensorType((1, 8, 8, 3), "uint8"), Preprocessing(resize=8))
    np.testing.assert_array_equal(reader.read(tmp_path / "photo.png"), PIXELS)


def test_nested_folders_are_searched_and_stray_files_passed_over(tmp_path):
    (tmp_path / "chats/été.jpg").mkdir(parents=True)
    for level, name in enumerate(["a.PNG", "chats/b c.Bmp", "chats/été.jpg/d.tiff"]):
        Image.new("L", (20, 12), level).save(tmp_path / name)
    for stray in ("labels.txt", "Thumbs.db", "._a.png", "chats/.DS_Store"):
        (tmp_path / stray).write_text("not an image")
    folder = open_dataset(tmp_path, {"x": INPUT}, PLAIN)
    assert sorted(round(batch.arrays["x"].mean()) for batch in batches(folder, {"x": INPUT})) == [0, 1, 2]


def test_a_damaged_image_is_named(tmp_path):
    PHOTO.save(tmp_path / "cut.png")
    (tmp_path / "cut.png").write_bytes((tmp_path / "cut.png").read_bytes()[:100])
    with pytest.raises(RelayqError, match="cut.png"):
        list(batches(tmp_path, {"x": INPUT}))


@pytest.mark.parametrize(
    ("inputs", "preprocessing", "message"),
    [
        ({"x": INPUT}, None, "has no images"),
        ({"x": INPUT, "y": INPUT}, None, "model has 2"),
        ({"x": TensorType((1, 128), "int64")}, None, "not a batch of grey or RGB"),
        ({"x": INPUT}, Preprocessing(resize=4), "at least the model's 8"),
        ({"x": INPUT}, Preprocessing(mean=(0.5, 0.5)), "one for each channel"),
        ({"x": INPUT}, Preprocessing(std=(0,)), "above zero"),
    ],
)
def test_folders_that_cannot_feed_the_model(tmp_path, inputs, preprocessing, message):
    with pytest.raises(RelayqError, match=message):
        open_dataset(tmp_path, inputs, preprocessing)


@pytest.mark.parametrize("dtype", ["float32", "int32"])
def test_32_bit_pixels_are_refused_by_name(dtype, tmp_path):
    Image.fromarray(PIXELS[..., 0].astype(dtype)).save(tmp_path / "scan.tif")
    with pytest.raises(RelayqError, match="scan.tif has 32-bit pixels"):
        list(batches(tmp_path, {"x": INPUT}))


def test_linked_folders_are_read_once_each(tmp_path):
    photos, elsewhere = tmp_path / "photos", tmp_path / "elsewhere"
    for folder, count in ((photos, 1), (elsewhere, 3)):
        folder.mkdir()
        for number in range(count):
            PHOTO.save(folder / f"{number}.png")
    for link, target in (
        (photos / "cats", elsewhere),
        (photos / "again", elsewhere),
        (elsewhere / "up", photos),
    ):
        link.symlink_to(target)
    assert len(open_dataset(photos, {"x": INPUT})) == 4
