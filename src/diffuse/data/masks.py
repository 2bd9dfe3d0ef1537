"""From a stored mask to a uint16 map of ids that lines up with its cropped image."""

from typing import NamedTuple

import numpy as np

from diffuse.data import decoding

_MOST_IDS = 2**16


class Mask(NamedTuple):
    ids: np.ndarray
    is_renumbered: bool


def decode(data: bytes) -> np.ndarray:
    """Returns a file's grey values or palette indices, or a number for each of its colours."""
    return read(data).ids


def read(data: bytes, *, as_classes: bool = False) -> Mask:
    """With `as_classes`, an RGB file that holds only greys keeps their values."""
    values = decoding.unscaled(data)
    if decoding.is_jpeg(data):
        raise ValueError("JPEG blurs a mask's ids, so save it as PNG")
    if values.ndim == 2:
        return Mask(as_ids(values), is_renumbered=False)
    colours = values[..., :3].astype(np.int64) * (values[..., 3:] > 0)
    if as_classes and (colours == colours[..., :1]).all():
        return Mask(as_ids(colours[..., 0]), is_renumbered=False)
    packed = colours @ (2**16, 2**8, 1)
    # Black stays 0, the background, even in a mask that has none.
    return Mask(as_ids(np.searchsorted(np.union1d(packed, 0), packed)), is_renumbered=True)


def as_ids(values: np.ndarray) -> np.ndarray:
    if values.dtype.kind not in "bui" or not 0 <= values.min() <= int(values.max()) < _MOST_IDS:
        raise ValueError(f"a mask's ids must be whole numbers from 0 to {_MOST_IDS - 1:,}")
    return values.astype(np.uint16)


def centre_crop(masks: np.ndarray, height: int, width: int) -> np.ndarray:
    """Crops the last two axes as images are cropped, taking the id at each pixel's centre."""
    own_height, own_width = masks.shape[-2:]
    scaled, (left, top, _, _) = decoding.crop_window((own_width, own_height), height, width)
    rows = (2 * (top + np.arange(height)) + 1) * own_height // (2 * scaled[1])
    columns = (2 * (left + np.arange(width)) + 1) * own_width // (2 * scaled[0])
    return masks.take(rows, axis=-2).take(columns, axis=-1)
