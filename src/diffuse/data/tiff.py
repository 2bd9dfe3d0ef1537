"""TIFF files of any depth and sample layout: their stored values, and 8-bit images of them."""

import dataclasses
import io
import logging
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image

from diffuse.data import ranges
from diffuse.data.dataset import KEEP_FLOATS

if TYPE_CHECKING:
    import tifffile

SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
MORE_PAGES = "several pages"
STACKED = "has several pages, which are read as channels"
# Pillow's mode for each photometric interpretation.
_MODES = {"MINISBLACK": "L", "MINISWHITE": "L", "PALETTE": "P", "RGB": "RGB"}
_MODES |= {"SEPARATED": "CMYK", "YCBCR": "YCbCr", "CIELAB": "LAB"}
_ORIENTATION_TAG, _UNSPECIFIED, _PREMULTIPLIED = 274, 0, 1
_NO_DATA_TAG = 42113
# tifffile complains of float32's lowest value in that tag, which is parsed here instead.
logging.getLogger("tifffile").addFilter(lambda record: "GDAL_NODATA" not in record.getMessage())


@dataclasses.dataclass(frozen=True, eq=False)
class Page:
    """The first page of a file.

    Attributes:
        values: Upright and HWC, in the file's dtype, with every channel.
        white: The value that the header makes the brightest.
        mode: Pillow's name for what the leading channels mean.
        is_inverted: Whether 0 is white.
        palette: The RGB bytes of a page in mode `P`.
        warnings: How it is read, where that may be a surprise.
        losses: What it has several of, where `picture` gives only the first.
        is_unusual: 12 bits, or deep and inverted or planar. Stored fingerprints mark such files.
        orientation: The EXIF orientation that was undone.
        no_data: The value that GDAL's tag declares as missing.
    """

    values: np.ndarray
    white: float
    mode: str
    is_inverted: bool = False
    palette: bytes = b""
    warnings: tuple[str, ...] = ()
    losses: tuple[str, ...] = ()
    is_unusual: bool = False
    orientation: int = 1
    no_data: str | None = None

    def check_no_data(self) -> None:
        if self.no_data:
            ranges.check_no_data(self.values, self.no_data)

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


def to_bytes(values: np.ndarray, white: float) -> np.ndarray:
    if not np.isfinite(values).all():
        raise ValueError("it holds NaN or infinite values")
    if not 0 <= values.min() <= values.max() <= white:
        found = f"{values.min():g} to {values.max():g}"
        raise ValueError(f"its values, {found}, are outside 0 to {white}. {KEEP_FLOATS}")
    if white == 255 and values.dtype.kind != "f":
        return values.astype(np.uint8)
    return np.rint(values * np.float32(255 / white)).astype(np.uint8)


def read(data: bytes, max_pixels: int, *, stacks: bool = False) -> Page:
    """With `stacks`, the one-channel pages of a three-dimensional array become its channels."""
    import tifffile  # Most data has no TIFF in it.

    with tifffile.TiffFile(io.BytesIO(data)) as file:
        if not file.pages:
            raise ValueError("it is cut short")
        page = file.pages.first
        if max(page.imagewidth * page.imagelength, page.size // 4) > max_pixels:
            raise ValueError(f"it has more than the limit of {max_pixels:,} pixels")
        if max(np.add(page.dataoffsets, page.databytecounts)) > len(data):
            raise ValueError("it is cut short")
        # The axes are separate planes, depth, height, width and interleaved samples.
        planes = page.asarray(squeeze=False, maxworkers=1)[:, 0]
        values = np.moveaxis(planes, 0, 2).reshape(*planes.shape[1:3], -1)
        if values.dtype.kind not in "buif":
            raise ValueError(f"its values are {values.dtype}")
        mode, warnings = _mode(page)
        losses = channel_losses(mode, values.shape[2])
        # Thumbnails and transparency masks are marked as such, and are no further frames.
        others = (other.aspage() for other in file.pages[1:3])
        if page.imagedepth > 1 or any(not other.subfiletype & 0b101 for other in others):
            is_stack = stacks and mode == "L" and values.shape[2] == 1 and file.series[0].ndim == 3
            values = _stack(file.series[0], max_pixels) if is_stack else values
            warnings += (STACKED,) * is_stack
            losses += (MORE_PAGES,) * (not is_stack)
        bits, is_inverted = int(np.max(page.bitspersample)), page.photometric == 0
        is_raw_planar = len(planes) > 1 and page.compression == 1
        colours = page.colormap if mode in ("P", "PA") else None
        orientation = int(page.tags.valueof(_ORIENTATION_TAG, 1))
        return Page(
            values=upright(values, orientation),
            white=1 if values.dtype.kind == "f" else 2 ** min(bits, 16) - 1,
            mode=mode,
            is_inverted=is_inverted,
            palette=b"" if colours is None else (colours.T >> 8).astype(np.uint8).tobytes(),
            warnings=warnings,
            losses=losses,
            orientation=orientation,
            no_data=page.tags.valueof(_NO_DATA_TAG),
            is_unusual=bits == 12 or (bits > 8 and (is_raw_planar or is_inverted)),
        )


def _stack(series: "tifffile.TiffPageSeries", max_pixels: int) -> np.ndarray:
    """tifffile writes an HWC array as H pages and a CHW one as C. Channels are usually fewest."""
    if series.size // 4 > max_pixels:
        raise ValueError(f"it has more than the limit of {max_pixels:,} pixels")
    values = series.asarray(maxworkers=1)
    first, middle, last = values.shape
    is_hwc = first == middle != last or (last < first and last != middle)
    return values if is_hwc and series.kind == "shaped" else np.moveaxis(values, 0, 2)


def _mode(page: "tifffile.TiffPage") -> tuple[str, tuple[str, ...]]:
    import tifffile

    kind, channels = tifffile.PHOTOMETRIC(page.photometric).name, page.samplesperpixel
    if kind not in _MODES or (kind == "PALETTE" and page.bitspersample > 8):
        raise ValueError(f"its colours are stored as {page.bitspersample}-bit {kind}")
    # The JPEG decoder has already turned YCbCr into RGB.
    mode = "RGB" if kind == "YCBCR" and page.compression in (6, 7) else _MODES[kind]
    if kind == "MINISBLACK" and channels == 3:
        return "RGB", ("has three grey channels, which are read as red, green and blue",)
    extra = page.extrasamples[0] if page.extrasamples else None
    if mode in ("L", "P", "RGB") and channels > len(mode) and extra != _UNSPECIFIED:
        mode += "a" if mode == "RGB" and extra == _PREMULTIPLIED else "A"
    return mode, ()


def channel_losses(mode: str, channels: int) -> tuple[str, ...]:
    return (f"{channels} channels",) * (Image.getmodebands(mode) < channels)


def upright(values: np.ndarray, orientation: int) -> np.ndarray:
    if orientation == 1:
        return values
    if orientation in (5, 6, 7, 8):
        values = values.swapaxes(0, 1)
    rows, columns = orientation in (3, 4, 7, 8), orientation in (2, 3, 6, 7)
    return values[:: -1 if rows else 1, :: -1 if columns else 1]
