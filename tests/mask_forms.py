"""One hole, as editors and programs save masks, and pictures that do not say what to redraw."""

import numpy as np
from PIL import Image

HOLE = np.pad(np.ones((4, 5), bool), ((1, 3), (2, 5)))
_RANDOM = np.random.default_rng(0)
_PHOTO = _RANDOM.integers(256, size=(8, 12, 3))


def _picture(*channels):
    return Image.fromarray(np.dstack(channels).astype(np.uint8).squeeze())


def _two_colours(inside, outside):
    picture = _picture(~HOLE).convert("P")
    picture.putpalette([*inside, *outside])
    return picture


CLEAR = {
    "white first in the palette": _two_colours((255, 255, 255), (0, 0, 0)),
    "dark red on black": _two_colours((128, 0, 0), (0, 0, 0)),
    "a black of 1": _picture(np.where(HOLE, 255, 1)).convert("RGB"),
    "noisy": _picture(np.abs(255 * HOLE - _RANDOM.integers(40, size=HOLE.shape))),
    "opaque RGBA": _picture(255 * HOLE).convert("RGBA"),
    "0 and 1": _picture(HOLE),
    "16 bits": Image.fromarray(np.where(HOLE, 65535, 300).astype(np.uint16)),
    "erased from a photo": _picture(_PHOTO, 255 * ~HOLE),
    "white on a clear layer": _picture(np.full(HOLE.shape, 255), 100 * HOLE),
    "floats": np.where(HOLE, 0.9, 0.004),
    "ids": HOLE * _RANDOM.integers(1, 9, HOLE.shape),
}
UNCLEAR = {
    "it has transparency": _picture(0 * HOLE, 255 * HOLE),
    "no black part": _two_colours((255, 0, 0), (255, 255, 255)),
    "not black and white": _picture(_PHOTO),
    "nowhere zero": Image.new("L", (12, 8), 1),
}
