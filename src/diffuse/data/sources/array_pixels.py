"""Works out what the axes and values of an array of images mean, and converts them."""

import numpy as np
from PIL import Image

from diffuse.data import account, decoding, ranges
from diffuse.data.dataset import KEEP_FLOATS, FloatDataError, Query
from diffuse.errors import UserError

_LAYOUTS = ("NHW", "NHWC", "NCHW")


def find_layout(shape: tuple[int, ...], stated: str | None, query: Query) -> str:
    name, channels = query.name, query.channels
    if stated is not None:
        if stated not in _LAYOUTS or len(stated) != len(shape):
            raise UserError(f"The layout {stated!r} of {name} does not fit its shape, {shape}.")
        return stated
    if len(shape) not in (3, 4) or 0 in shape:
        raise UserError(f"{name} has shape {shape}. Images must be NHW, NHWC or NCHW.")
    candidates = likely_layouts(shape)
    if (
        len(candidates) != 1
        and len(shape) == 4
        and (shape[1] == channels) != (shape[3] == channels)
    ):
        candidates = {"NHWC" if shape[3] == channels else "NCHW"}
    if not candidates and len(shape) == 4 and query.floats:
        # Fields often have five channels or more, on a grid that is not square.
        if shape[3] < min(shape[1:3]):
            candidates = {"NHWC"}
        elif 4 * shape[1] <= min(shape[2:]):
            candidates = {"NCHW"}
    if len(candidates) != 1:
        raise UserError(
            f"The layout of {name} is ambiguous: its shape is {shape}. State it, as in "
            "np.savez(path, images=images, layout='NHWC'). NHW and NCHW also work."
            + " If it is one example, give the folder that holds them all."
            * (len(shape) == 3)
        )
    return candidates.pop()


def likely_layouts(shape: tuple[int, ...]) -> set[str]:
    """Channels are usually few, and images often square."""
    if len(shape) == 3:
        # With such a last axis, it could as well be one HWC image.
        is_thin = 4 * shape[2] <= min(shape[:2]) and (shape[2] <= 4 or shape[0] == shape[1])
        return set() if shape[2] in (1, 3) or is_thin else {"NHW"}
    _, first, middle, last = shape
    evidence = {
        "NHWC": last <= 4 < first or first == middle != last,
        "NCHW": first <= 4 < last or last == middle != first,
    }
    return {layout for layout, is_likely in evidence.items() if is_likely}


def to_nhwc(images: np.ndarray, layout: str) -> np.ndarray:
    if layout == "NHW":
        return images[..., None]
    return images.transpose(0, 2, 3, 1) if layout == "NCHW" else images


def find_range(dtype: np.dtype, low: float, high: float, query: Query) -> tuple[float, float]:
    """Returns the values that stand for black and white."""
    black, white = usual_range(dtype, low, high) or (0, None)
    if query.white and (low >= -1e-3 or query.white == white):
        return black, query.white
    if white is None:
        raise FloatDataError(
            f"The range of {query.name} is ambiguous: its {dtype.name} values run from {low:g} to "
            f"{high:g}, which is not clearly [0, 1], [-1, 1] or [0, 255]. Save the images as uint8"
            + f", or state their white, as in {account.option('white', f'{high:g}')}"
            * bool(low >= 0)
            + f". {KEEP_FLOATS}."
        )
    if black == 0 and ranges.is_dark(high, white):
        return 0, ranges.white_of_dark(query.name, low, max(high, 0), white)
    return black, white


def usual_range(dtype: np.dtype, low: float, high: float) -> tuple[float, float] | None:
    slack = 1e-3
    if dtype == np.uint8:
        return 0, 255
    if dtype.kind == "u" and dtype.itemsize == 2:
        return 0, 65535
    if low >= -slack and high <= 1 + slack:
        return 0, 1
    if dtype.kind == "f" and -1 - slack <= low <= -0.25 and high <= 1 + slack:
        return -1, 1
    if low >= -slack and 64 <= high <= 255 + slack:
        return 0, 255
    return None


def to_uint8(images: np.ndarray, black: float, white: float) -> np.ndarray:
    if images.dtype == np.uint8 and white == 255:
        return images
    scaled = (images.astype(np.float32) - black) * (255 / (white - black))
    return np.rint(scaled).clip(0, 255).astype(np.uint8)


def check_channels(stored: int, wanted: int, name: str, *, floats: bool = False) -> None:
    if stored != wanted and (floats or stored > 4 or wanted not in (1, 3)):
        raise UserError(
            f"Cannot turn the {stored} channels of {name} into {wanted}. Leave channels unset."
        )


def reshape(images: np.ndarray, shape: tuple[int, int, int]) -> np.ndarray:
    """Gives uint8 NHWC images the pixels that they would have if read from PNG files."""
    if images.shape[1:] == shape:
        return np.ascontiguousarray(images)
    result = np.empty((len(images), *shape), np.uint8)
    for place, image in enumerate(images):
        if image.shape[2] == shape[2] != 3:
            for channel in range(shape[2]):
                plane = Image.fromarray(image[..., channel])
                result[place, ..., channel] = np.asarray(decoding.centre_crop(plane, *shape[:2]))
        else:
            picture = Image.fromarray(image[..., 0] if image.shape[2] == 1 else image)
            result[place] = decoding.to_array(decoding.on_white(picture), shape)
    return result
