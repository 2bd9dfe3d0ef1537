"""Writes captions below images."""

import functools
import importlib.resources
import math
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from diffuse import pixels

NARROWEST, _LINE_HEIGHT, _LINES = 120, 13, 3


def on_one_line(text: str) -> str:
    return " ".join(text.split())


def with_captions(images: np.ndarray, captions: Sequence[str]) -> np.ndarray:
    """Takes and returns uint8 NHWC images. Small ones are enlarged to make room.

    The font has Latin, Greek and Cyrillic letters. It draws a box for one that it lacks.
    """
    zoom = math.ceil(NARROWEST / images.shape[2])
    images = pixels.displayable(images).repeat(zoom, axis=1).repeat(zoom, axis=2)
    strips = np.stack([_strip(caption, images.shape[2]) for caption in captions])
    return np.concatenate([images, strips[..., None].repeat(images.shape[-1], axis=-1)], axis=1)


def _strip(caption: str, width: int) -> np.ndarray:
    strip = Image.new("L", (width, _LINE_HEIGHT * _LINES + 4), pixels.BACKGROUND)
    for row, line in enumerate(_wrapped(on_one_line(caption), width - 4)):
        ImageDraw.Draw(strip).text((2, 1 + _LINE_HEIGHT * row), line, 255, _font())
    return np.asarray(strip)


def _wrapped(rest: str, width: int) -> list[str]:
    lines: list[str] = []
    while rest and len(lines) < _LINES:
        end = min(len(rest), width // 3)
        while end > 1 and _font().getlength(rest[:end]) > width:
            end -= 1
        if end < len(rest) and " " in rest[1 : end + 1]:
            end = rest.rindex(" ", 1, end + 1)
        lines.append(rest[:end])
        rest = rest[end:].lstrip()
    return [*lines[:-1], lines[-1][:-1] + "…"] if rest else lines


@functools.cache
def _font() -> ImageFont.FreeTypeFont:
    path = importlib.resources.files("matplotlib") / "mpl-data/fonts/ttf/DejaVuSans.ttf"
    return ImageFont.truetype(str(path), 10)
