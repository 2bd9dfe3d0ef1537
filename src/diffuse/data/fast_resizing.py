"""Decodes and crops an image file in less time than ADM's crop takes, to nearly its pixels."""

from typing import Any, NamedTuple

import numpy as np
import pic_scale
from PIL import Image

from diffuse.data import decoding, transforms

_BICUBIC = pic_scale.Resampling.BICUBIC
_JPEG_END = b"\xff\xd9"


def read(data: bytes, shape: tuple[int, ...]) -> np.ndarray:
    """Returns ADM's window as uint8 HWC, from one antialiased bicubic resize."""
    height, width, channels = shape
    image, full_size, (x0, y0, x1, y1) = _decode(data, height, width)
    mode = "L" if channels == 1 else "RGB"
    image = image if image.mode.startswith(mode) else image.convert(mode)
    scaled, (left, top, right, bottom) = transforms.crop_window(full_size, height, width)
    x, y = _Axis(x0, x1, scaled[0]), _Axis(y0, y1, scaled[1])
    # pic-scale is three times as fast as Pillow, but takes no box that ends inside a pixel.
    is_mild = 1 <= image.width / scaled[0] < 4
    if is_mild and (rows := y.widened(top, bottom)) and (columns := x.widened(left, right)):
        box = x.at(columns.start), y.at(rows.start), x.at(columns.stop), y.at(rows.stop)
        size = len(columns), len(rows)
        image = pic_scale.resize(image.crop(box), size, _BICUBIC, premultiply_alpha=False)
        values = np.frombuffer(image.tobytes("raw", mode), np.uint8).reshape(*size[::-1], channels)
        return values[top - rows.start :, left - columns.start :][:height, :width]
    image = image if image.mode == mode else image.convert(mode)
    box = x.at(left), y.at(top), x.at(right), y.at(bottom)
    image = image.resize((width, height), Image.Resampling.BICUBIC, box, reducing_gap=2.0)
    return np.asarray(image).reshape(shape)


class _Reduced(NamedTuple):
    """A picture of `full_size` that fills `box` of `image`. Its last pixels may be partial."""

    image: Image.Image
    full_size: tuple[int, int]
    box: tuple[float, float, float, float]


def _decode(data: bytes, height: int, width: int) -> _Reduced:
    """A JPEG is decoded at a half, a quarter or an eighth of its size, if that covers the crop."""
    if not decoding.is_jpeg(data):
        image = decoding.decode(data)
        return _Reduced(image, image.size, (0, 0, *image.size))
    image = decoding.open_header(data)
    orientation = decoding.exif_orientation(image)
    order = slice(None, None, -1 if orientation in (5, 6, 7, 8) else 1)
    full_size: Any = image.size[order]
    drafted: Any = image.draft(None, (width, height)[order])  # type: ignore[arg-type]
    x, y = drafted[1][2:][order]
    is_plain = image.size == full_size and image.mode == "RGB" and orientation == 1
    if is_plain and data.endswith(_JPEG_END):  # Only Pillow refuses a file that is cut short.
        import imagecodecs  # Most data has no need of it.

        # As opaque RGBA, the pixels reach pic-scale without being repacked three times.
        image = Image.fromarray(imagecodecs.jpeg8_decode(data, outcolorspace="RGBA"))
    else:
        image = decoding.plain(image)
    # The partial pixels are at the right and the bottom until the image is turned.
    left = image.width - x if orientation in (2, 3, 6, 7) else 0
    top = image.height - y if orientation in (3, 4, 7, 8) else 0
    return _Reduced(image, full_size, (left, top, left + x, top + y))


class _Axis(NamedTuple):
    """The span of an image from `start` to `stop`, resized to `length` pixels."""

    start: float
    stop: float
    length: int

    def at(self, edge: int) -> float:
        return self.start + (self.stop - self.start) * edge / self.length

    def widened(self, first: int, last: int) -> range | None:
        """Widens a window by the filter's reach, and on to edges at the image's whole pixels."""
        before = range(max(first - 2, 0), -1, -1)
        after = range(min(last + 2, self.length), self.length + 1)
        start, stop = (next(filter(self._is_whole, edges), None) for edges in (before, after))
        return None if start is None or stop is None else range(start, stop)

    def _is_whole(self, edge: int) -> bool:
        return abs(self.at(edge) - round(self.at(edge))) < 1 / 20
