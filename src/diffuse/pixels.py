"""Conversions between bytes and the [-1, 1] range, and picture grids."""

import io
import math
from typing import Any

import numpy as np
from etils import epath
from PIL import Image

from diffuse import files


def to_unit_range(images: Any, margin: float = 0.0) -> Any:
    """Maps uint8 pixels, as NumPy or JAX arrays, to float32 in [-1, 1].

    Values of 0 and 255 go `margin` further out.
    """
    x = images.astype(np.float32) / 127.5 - 1.0
    return x + margin * ((images == 255).astype(np.float32) - (images == 0)) if margin else x


def to_bytes(images: Any) -> np.ndarray:
    """Quantises [-1, 1] pixels as the DiT and EDM samplers do before they write a PNG."""
    return np.clip(127.5 * np.asarray(images, np.float32) + 128.0, 0, 255).astype(np.uint8)


def grid(images: np.ndarray, columns: int | None = None, gap: int = 1) -> np.ndarray:
    """Lays uint8 NHWC images out row by row, in a near square unless `columns` is given."""
    count, height, width, channels = images.shape
    columns = min(columns or math.ceil(math.sqrt(count)), count)
    rows = math.ceil(count / columns)
    shape = (rows * (height + gap) + gap, columns * (width + gap) + gap, channels)
    canvas = np.full(shape, 64, np.uint8)
    for index, image in enumerate(images):
        top = gap + index // columns * (height + gap)
        left = gap + index % columns * (width + gap)
        canvas[top : top + height, left : left + width] = image
    return canvas


def displayable(images: np.ndarray) -> np.ndarray:
    """Keeps the channels that a screen can show: the first three, or else the first."""
    return images[..., :3] if images.shape[-1] >= 3 else images[..., :1]


def write_png(path: epath.PathLike, image: np.ndarray) -> None:
    """Writes one uint8 HWC image. Past four channels, only the first three are kept."""
    image = image if image.shape[-1] <= 4 else displayable(image)
    encoded = io.BytesIO()
    Image.fromarray(image[..., 0] if image.shape[-1] == 1 else image).save(encoded, "PNG")
    with files.replacing(path) as partial:
        partial.write_bytes(encoded.getvalue())
