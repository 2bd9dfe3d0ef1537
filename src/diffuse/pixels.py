"""8-bit images: conversion to and from [-1, 1], grids, lettering and PNG files."""

import io
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
from etils import epath
from PIL import Image, ImageDraw, ImageFont

from diffuse.utils import files

BACKGROUND = 64
PNG_CHANNELS = 4
# Pillow's bitmap font needs no FreeType, and has all of Latin-1. Its other one has only ASCII.
LETTER_WIDTH, _LINE_HEIGHT = 6, 11


def to_unit_range(images: Any, margin: float = 0.0) -> Any:
    """Maps uint8 pixels, as NumPy or JAX arrays, to float32 in [-1, 1].

    Values of 0 and 255 go `margin` further out.
    """
    x = images.astype(np.float32) / 127.5 - 1.0
    return x + margin * ((images == 255).astype(np.float32) - (images == 0)) if margin else x


def to_bytes(images: npt.ArrayLike) -> np.ndarray:
    """Quantises [-1, 1] pixels as the DiT and EDM samplers do before they write a PNG."""
    return np.clip(127.5 * np.asarray(images, np.float32) + 128.0, 0, 255).astype(np.uint8)


def grid(images: np.ndarray, columns: int | None = None, gap: int = 1) -> np.ndarray:
    """Lays uint8 NHWC images out row by row, in a near square unless `columns` is given."""
    count, height, width, channels = images.shape
    columns = min(columns or math.ceil(math.sqrt(count)), count)
    rows = math.ceil(count / columns)
    shape = (rows * (height + gap) + gap, columns * (width + gap) + gap, channels)
    canvas = np.full(shape, BACKGROUND, np.uint8)
    for index, image in enumerate(images):
        top = gap + index // columns * (height + gap)
        left = gap + index % columns * (width + gap)
        canvas[top : top + height, left : left + width] = image
    return canvas


def lettering(lines: Sequence[str], width: int, align: float = 0.5) -> np.ndarray:
    """Returns Latin-1 text as a grey HWC strip. `align` runs from 0, the left, to 1."""
    strip = Image.new("L", (width, _LINE_HEIGHT * len(lines) + 2), BACKGROUND)
    font = ImageFont.load_default_imagefont()
    for row, line in enumerate(lines):
        left = math.floor((width - LETTER_WIDTH * len(line)) * align)
        ImageDraw.Draw(strip).text((left, _LINE_HEIGHT * row), line, 255, font)
    return np.asarray(strip)[..., None]


def displayable(images: np.ndarray) -> np.ndarray:
    """Keeps the channels that a screen can show: the first three, or else the first."""
    return images[..., :3] if images.shape[-1] >= 3 else images[..., :1]


def as_png(image: np.ndarray) -> bytes:
    """Encodes one uint8 HWC image. Past four channels, only the first three are kept."""
    image = image if image.shape[-1] <= PNG_CHANNELS else displayable(image)
    encoded = io.BytesIO()
    Image.fromarray(image[..., 0] if image.shape[-1] == 1 else image).save(encoded, "PNG")
    return encoded.getvalue()


def write_png(path: epath.PathLike, image: np.ndarray) -> None:
    with files.replacing(path) as partial:
        partial.write_bytes(as_png(image))
