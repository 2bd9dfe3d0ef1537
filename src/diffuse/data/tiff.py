"""TIFF files of any depth and sample layout: their own values, and 8-bit pictures of them."""

import dataclasses
import io
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image

from diffuse.data.dataset import KEEP_FLOATS

if TYPE_CHECKING:
    import tifffile

SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
MORE_FRAMES = "has several frames, and only the first is read"
_STACKED = "has several frames, which are read as channels"
FRAME_DOUBTS = (MORE_FRAMES, _STACKED)
# Pillow's mode for each photometric interpretation.
_MODES = {"MINISBLACK": "L", "MINISWHITE": "L", "PALETTE": "P", "RGB": "RGB"}
_MODES |= {"SEPARATED": "CMYK", "YCBCR": "YCbCr", "CIELAB": "LAB"}
_ORIENTATION_TAG, _UNSPECIFIED, _PREMULTIPLIED = 274, 0, 1


@dataclasses.dataclass(frozen=True, eq=False)
class Page:
    """The first page of a file.

    Attributes:
        values: Upright and HWC, in the file's own type, with every channel.
        white: The value that the header makes the brightest.
        mode: Pillow's name for what the leading channels mean.
        is_inverted: Whether 0 is white.
        palette: The RGB bytes of a page in mode `P`.
        doubts: What `picture` leaves out or guesses.
        was_misread: Whether release 0.1 made other pixels of the same bytes.
    """

    values: np.ndarray
    white: int
    mode: str
    is_inverted: bool
    palette: bytes
    doubts: tuple[str, ...]
    was_misread: bool

    def picture(self) -> Image.Image:
        """Scales to 8 bits, and keeps any palette or transparency."""
        values = self.values[..., : Image.getmodebands(self.mode)]
        pixels = values.astype(np.uint8) if self.palette else to_bytes(values, self.white)
        if self.is_inverted:
            pixels[..., 0] = 255 - pixels[..., 0]
        image = Image.frombytes(self.mode, pixels.shape[1::-1], pixels.tobytes())
        if self.palette:
            image.putpalette(self.palette)
        return image.convert("RGBA") if self.mode == "RGBa" else image


def to_bytes(values: np.ndarray, white: int) -> np.ndarray:
    if not np.isfinite(values).all():
        raise ValueError("it holds NaN or infinite values")
    if not 0 <= values.min() <= values.max() <= white:
        found = f"{values.min():g} to {values.max():g}"
        raise ValueError(f"its values, {found}, are outside 0 to {white}. {KEEP_FLOATS}")
    if white == 255:
        return values.astype(np.uint8)
    return np.rint(values * np.float32(255 / white)).astype(np.uint8)


def read(data: bytes, most_pixels: int, *, stacks: bool = False) -> Page:
    """With `stacks`, the one-channel pages of a three-dimensional array become its channels."""
    import tifffile  # Most data has no TIFF in it.

    with tifffile.TiffFile(io.BytesIO(data)) as file:
        if not file.pages:
            raise ValueError("it is cut short")
        page = file.pages.first
        if max(page.imagewidth * page.imagelength, page.size // 4) > most_pixels:
            raise ValueError(f"it has more than the limit of {most_pixels:,} pixels")
        if max(np.add(page.dataoffsets, page.databytecounts)) > len(data):
            raise ValueError("it is cut short")
        # The axes are separate planes, depth, height, width and interleaved samples.
        planes = page.asarray(squeeze=False, maxworkers=1)[:, 0]
        values = np.moveaxis(planes, 0, 2).reshape(*planes.shape[1:3], -1)
        if values.dtype.kind not in "buif":
            raise ValueError(f"its values are {values.dtype}")
        mode, doubts = _mode(page)
        # Thumbnails and transparency masks are marked as such, and are no further frames.
        others = (other.aspage() for other in file.pages[1:3])
        if page.imagedepth > 1 or any(not other.subfiletype & 0b101 for other in others):
            is_stack = stacks and mode == "L" and values.shape[2] == 1 and file.series[0].ndim == 3
            values = _stack(file.series[0], most_pixels) if is_stack else values
            doubts.append(_STACKED if is_stack else MORE_FRAMES)
        bits, is_inverted = int(np.max(page.bitspersample)), page.photometric == 0
        is_raw_planar = len(planes) > 1 and page.compression == 1
        colours = page.colormap if mode in ("P", "PA") else None
        return Page(
            values=upright(values, page.tags.valueof(_ORIENTATION_TAG, 1)),
            white=1 if values.dtype.kind == "f" else 2 ** min(bits, 16) - 1,
            mode=mode,
            is_inverted=is_inverted,
            palette=b"" if colours is None else (colours.T >> 8).astype(np.uint8).tobytes(),
            doubts=tuple(doubts),
            was_misread=bits == 12 or (bits > 8 and (is_raw_planar or is_inverted)),
        )


def _stack(series: "tifffile.TiffPageSeries", most_pixels: int) -> np.ndarray:
    """tifffile writes an HWC array as H pages and a CHW one as C. Channels are usually fewest."""
    if series.size // 4 > most_pixels:
        raise ValueError(f"it has more than the limit of {most_pixels:,} pixels")
    values = series.asarray(maxworkers=1)
    first, middle, last = values.shape
    is_hwc = first == middle != last or (last < first and last != middle)
    return values if is_hwc and series.kind == "shaped" else np.moveaxis(values, 0, 2)


def _mode(page: "tifffile.TiffPage") -> tuple[str, list[str]]:
    import tifffile

    kind, channels = tifffile.PHOTOMETRIC(page.photometric).name, page.samplesperpixel
    if kind not in _MODES or (kind == "PALETTE" and page.bitspersample > 8):
        raise ValueError(f"its colours are stored as {page.bitspersample}-bit {kind}")
    # The JPEG decoder has already turned YCbCr into RGB.
    mode = "RGB" if kind == "YCBCR" and page.compression in (6, 7) else _MODES[kind]
    if kind == "MINISBLACK" and channels == 3:
        return "RGB", ["has three grey channels, which are read as red, green and blue"]
    extra = page.extrasamples[0] if page.extrasamples else None
    if mode in ("L", "P", "RGB") and channels > len(mode) and extra != _UNSPECIFIED:
        mode += "a" if mode == "RGB" and extra == _PREMULTIPLIED else "A"
    if (used := Image.getmodebands(mode)) < channels:
        return mode, [f"has {channels} channels, of which only the first {used} can be read"]
    return mode, []


def upright(values: np.ndarray, orientation: int) -> np.ndarray:
    if orientation in (5, 6, 7, 8):
        values = values.swapaxes(0, 1)
    rows, columns = orientation in (3, 4, 7, 8), orientation in (2, 3, 6, 7)
    return values[:: -1 if rows else 1, :: -1 if columns else 1]
