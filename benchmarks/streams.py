"""Seeded calls of mixed sizes, for the models of `open_sizes.py` and `tasks.py`.

The text is Python's own reference manual.
"""

import itertools
import re
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFilter, ImageFont
from scipy import signal
from scipy.io import wavfile

from relayq.data import open_dataset

Feed = dict[str, np.ndarray]

TOKENIZER = "Xenova/all-MiniLM-L6-v2"
SAMPLE_RATE = 16_000
WORDS = re.findall(r"[A-Za-z][a-z]*[,.]?|\d+", " ".join(topics.values()))


def _between(rng: np.random.Generator, low: int, high: int) -> int:
    """Each doubling is as likely as any other."""
    return min(int(np.exp(rng.uniform(np.log(low), np.log(high + 1)))), high)


def _phrase(rng: np.random.Generator, words: int) -> str:
    start = rng.integers(len(WORDS) - words)
    return " ".join(WORDS[start : start + words])


def sentences(rng: np.random.Generator, data: Path | None) -> Iterator[Feed]:
    """1 to 8 sentences of 3 to 256 tokens, padded to the longest."""
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_pretrained(TOKENIZER)
    while True:
        longest, rows = _between(rng, 3, 256), []
        for number in range(rng.integers(1, 9)):
            length = rng.integers(max(longest // 2, 3), longest + 1) if number else longest
            encoded = tokenizer.compile().encode(_phrase(rng, 300))
            ids = [token for token in encoded.ids if token]
            rows.append([*np.resize(ids[:-1], length - 1), ids[-1], *[0] * (longest - length)])
        tokens = np.array(rows, "int64")
        yield {
            "input_ids": tokens,
            "attention_mask": (tokens > 0).astype("int64"),
            "token_type_ids": 0 * tokens,
        }


def _printed(
    rng: np.random.Generator, height: int, width: int, lines: list[tuple[int, int, int]]
) -> np.ndarray:
    """Dark words on light paper, a little blurred and noisy.

    A line is its left, its top and its font's size.
    """
    paper, ink = (tuple(rng.integers(*shades, 3).tolist()) for shades in ((190, 256), (0, 90)))
    image = Image.new("RGB", (width, height), paper)
    for left, top, size in lines:
        font, text = ImageFont.load_default(size), _phrase(rng, 60)
        while font.getlength(text) > width - left - 2:
            text = text.rpartition(" ")[0] or text[:-1]
        ImageDraw.Draw(image).text((left, top), text, ink, font)
    pixels = np.asarray(image.filter(ImageFilter.GaussianBlur(rng.uniform(0, 1))), "float32")
    pixels = np.clip(pixels + rng.normal(0, 4, pixels.shape), 0, 255)
    return np.ascontiguousarray(pixels.transpose(2, 0, 1)[None] / 127.5 - 1, "float32")


def text_lines(rng: np.random.Generator, data: Path | None, width: int = 0) -> Iterator[Feed]:
    """48 pixels high, and unless that is given, 64 to 900 wide."""
    while True:
        line = int(rng.integers(2, 10)), int(rng.integers(0, 6)), int(rng.integers(26, 38))
        yield {"x": _printed(rng, 48, width or int(rng.integers(64, 901)), [line])}


def pages(rng: np.random.Generator, data: Path | None, side: int = 0) -> Iterator[Feed]:
    """Unless their side is given, with sides of 320 to 960, in steps of 32."""
    while True:
        (height, width), size = (32 * rng.integers(10, 31, 2)).tolist(), int(rng.integers(14, 32))
        height, width = side or height, side or width
        tops = [top for top in range(10, height - 2 * size, 2 * size) if rng.random() < 0.7]
        yield {
            "x": _printed(rng, height, width, [(int(rng.integers(8, width // 3)), top, size) for top in tops])
        }


def speech(rng: np.random.Generator, data: Path | None) -> Iterator[Feed]:
    """3 to 20 words, spoken by espeak-ng."""
    while True:
        with tempfile.NamedTemporaryFile(suffix=".wav") as file:
            options = ["-s", str(rng.integers(130, 190)), "-p", str(rng.integers(30, 70)), "-w", file.name]
            subprocess.run(["espeak-ng", *options, _phrase(rng, _between(rng, 3, 20))], check=True)
            rate, sound = wavfile.read(file.name)
        sound = signal.resample_poly(sound.astype("float32"), SAMPLE_RATE, rate)
        yield {"input": ((sound - sound.mean()) / sound.std()).astype("float32")[None]}


def spectra(rng: np.random.Generator, data: Path | None) -> Iterator[Feed]:
    """That speech as Whisper takes it: 80 bands on Slaney's mel scale, every 10 ms for 30 s."""
    mels = np.linspace(0, 15 + 27 * np.log(8) / np.log(6.4), 82)
    edges, hertz = (
        np.where(mels < 15, mels * 200 / 3, 1000 * 6.4 ** ((mels - 15) / 27)),
        np.linspace(0, 8000, 201),
    )
    bands = np.array(
        [np.interp(hertz, edges[i : i + 3], [0, 2 / (edges[i + 2] - edges[i]), 0]) for i in range(80)]
    )
    for feed in speech(rng, data):
        sound = feed["input"][0] / 10
        padded = np.pad(np.pad(sound, (0, 30 * SAMPLE_RATE - len(sound))), 200, "reflect")
        frames = np.lib.stride_tricks.sliding_window_view(padded, 400)[::160][:3000]
        power = abs(np.fft.rfft(frames * signal.get_window("hann", 400))) ** 2
        levels = np.log10(np.maximum(bands @ power.T, 1e-10))
        yield {"input": (np.maximum(levels, levels.max() - 8)[None] / 4 + 1).astype("float32")}


def photos(rng: np.random.Generator, data: Path | None) -> Iterator[Feed]:
    """Batches of 1 to 32."""
    assert data, "photos need --images"
    images: Iterator[Any] = itertools.cycle(
        open_dataset(data, {"input": np.empty((1, 3, 224, 224), "float32")})
    )
    while True:
        yield {"input": np.stack(list(itertools.islice(images, _between(rng, 1, 32))))}
