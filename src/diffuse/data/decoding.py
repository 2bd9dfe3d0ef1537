"""From the bytes of an image file to 8-bit pixels, to its stored values, or to a mask's ids."""

import dataclasses
import io
import re
import struct
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image

from diffuse.data import ranges, tiff, transforms
from diffuse.data.transforms import MAX_PIXELS

# Pillow knows many more, some through outside programs that untrusted files should not reach.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "PPM", "JPEG2000", "AVIF")
# The last three cannot be decoded. They are listed so that they are named, not passed over.
IMAGE_SUFFIXES = frozenset(
    {"jpg", "jpeg", "jpe", "jfif", "png", "webp", "bmp", "gif", "tif", "tiff"}
    | {"ppm", "pgm", "pbm", "pnm", "jp2", "avif", "heic", "heif", "jxl"}
)
_SIGNATURE = re.compile(
    rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|RIFF....WEBP|BM....\0\0\0\0|II[*+]\0|MM\0[*+]|....ftypavif",
    re.DOTALL,
)
SIGNATURE_BYTES = 12
_ANIMATED = "is an animation, whose first frame is read"
# By EXIF orientation. `ImageOps.exif_transpose` also rewrites the EXIF block, which can fail.
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_MAX_IDS = 2**16


def has_image_signature(head: bytes) -> bool:
    return _SIGNATURE.match(head) is not None


def is_jpeg(data: bytes) -> bool:
    return data.startswith(b"\xff\xd8\xff")


@dataclasses.dataclass(frozen=True)
class Facts:
    """What one file holds. `low`, `high` and `white` are in its stored units; see `tiff.Page`.

    `spacing` and `std` are those of a NIfTI scan.
    """

    size: tuple[int, ...]
    channels: int
    low: float
    high: float
    white: float
    warnings: tuple[str, ...] = ()
    losses: tuple[str, ...] = ()
    is_unusual: bool = False
    has_nan: bool = False
    spacing: tuple[float, ...] = ()
    std: float = 0.0


class Mask(NamedTuple):
    ids: np.ndarray
    is_renumbered: bool


def decode(data: bytes, whites: Mapping[float, float] | None = None) -> Image.Image:
    """Returns the first frame, upright and opaque, in mode `L` or `RGB`.

    `whites` maps the white of a file's type to the value that is to be white instead.
    """
    whites, page = whites or {}, _page(data)
    if page is None and 65535 in whites and _is_deep_colour_png(data):
        values = own_values(data)[0]
        page = tiff.Page(values, 65535, {2: "LA", 3: "RGB", 4: "RGBA"}[values.shape[2]])
    if page and page.values.itemsize > 1:
        if white := whites.get(page.white):
            page = dataclasses.replace(page, values=np.minimum(page.values, white), white=white)
        return plain(page.picture())
    image = page.picture() if page else _open(data)
    if native := _deep_white(image):
        return _from_deep_grey(_turned(image), native, whites.get(native))
    if white := whites.get(255):
        return plain(image).point(lambda value: min(round(value * 255 / white), 255))
    return plain(image)


def inspect(data: bytes, *, quick: bool = False) -> Facts:
    """Checks that a file decodes. With `quick`, a JPEG's range of values may come out narrower."""
    if page := _page(data):
        page.check_no_data()
        facts = _facts(plain(page.picture()))
        if page.values.itemsize > 1:
            colours = page.values[..., : facts.channels]
            facts = facts_of(colours, facts.channels, page.white)
        return dataclasses.replace(
            facts, warnings=page.warnings, losses=page.losses, is_unusual=page.is_unusual
        )
    image = _open(data)
    if is_jpeg(data):
        size = image.size if exif_orientation(image) in (5, 6, 7, 8) else image.size[::-1]
        if quick:  # At an eighth of the size it reads the whole stream in a fraction of the time.
            image.draft(None, (1, 1))
        return dataclasses.replace(_facts(plain(image)), size=size)
    facts = _facts(plain(image))
    if white := _deep_white(image):
        facts = facts_of(np.atleast_3d(np.asarray(_turned(image))), 1, white)
    elif _is_deep_colour_png(data):
        facts = facts_of(own_values(data)[0][..., : facts.channels], facts.channels, 65535)
    if getattr(image, "is_animated", False):  # Only some formats have the attribute.
        return dataclasses.replace(facts, warnings=(_ANIMATED,))
    return facts


def own_values(data: bytes) -> tuple[np.ndarray, Facts]:
    """Returns a file's values as it stores them: upright, HWC, unscaled and with every channel."""
    losses: tuple[str, ...] = ()
    if page := _page(data, stacks=True):
        page.check_no_data()
        is_coded = page.mode in ("P", "PA", "YCbCr")
        values, white = np.asarray(plain(page.picture())) if is_coded else page.values, page.white
        warnings = (tiff.STACKED,) * (tiff.STACKED in page.warnings)
        losses = (tiff.MORE_PAGES,) * (tiff.MORE_PAGES in page.losses)
    else:
        image = _open(data)
        if image.format in ("PPM", "JPEG2000", "AVIF"):
            raise ValueError(f"{image.format} may lose bits when read, so save it as TIFF or PNG")
        white = 65535 if image.format == "PNG" and data[24] == 16 else 255
        if _is_deep_colour_png(data):
            import imagecodecs  # Most data has no need of it.

            values = tiff.upright(imagecodecs.png_decode(data), exif_orientation(image))
        else:
            values = np.asarray(plain(image) if image.mode in ("1", "P") else _turned(image))
        warnings = (_ANIMATED,) if getattr(image, "is_animated", False) else ()
    values = np.atleast_3d(values)
    facts = facts_of(values, values.shape[2], white)
    return values, dataclasses.replace(facts, warnings=warnings, losses=losses)


def decode_floats(data: bytes) -> tuple[np.ndarray, Facts]:
    """Returns an image file as float32 HWC, and what it holds."""
    return as_floats(*own_values(data))


def as_floats(values: np.ndarray, facts: Facts) -> tuple[np.ndarray, Facts]:
    if np.isnan(facts.low):
        low, high = ranges.extremes(values)
        facts = dataclasses.replace(facts, low=low, high=high, has_nan=True)
        if np.isnan(low):
            raise ValueError("it holds nothing but NaN")
    if not ranges.are_finite([facts.low, facts.high]).all():
        raise ValueError("it holds infinite values. Replace them, or mark them as missing with NaN")
    ranges.check_no_fill_value(facts.low, facts.high)
    return values.astype(np.float32), facts


def decode_mask(data: bytes, *, as_classes: bool = False) -> Mask:
    """Returns a file's grey values or palette indices, or a number for each of its colours.

    With `as_classes`, an RGB file that holds only greys keeps their values.
    """
    values = unscaled(data)
    if is_jpeg(data):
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
    if values.dtype.kind not in "bui" or not 0 <= values.min() <= int(values.max()) < _MAX_IDS:
        raise ValueError(f"a mask's ids must be whole numbers from 0 to {_MAX_IDS - 1:,}")
    return values.astype(np.uint16)


def unscaled(data: bytes) -> np.ndarray:
    """Returns the first frame upright: HW grey values or palette indices, or else RGBA bytes."""
    if page := _page(data):
        if page.mode == "L" and page.values.itemsize > 1:
            return page.values[..., 0]
        image = page.picture().convert("1") if page.white == 1 else page.picture()
    else:
        image = _turned(_open(data))
    return np.asarray(image if len(image.getbands()) == 1 else image.convert("RGBA"))


def palette(data: bytes) -> dict[int, bytes]:
    """Returns the colour of each palette index that a PNG or GIF uses."""
    if not data.startswith((b"\x89PNG", b"GIF")) or (image := open_header(data)).mode != "P":
        return {}
    colours = bytes(image.getpalette() or ())
    return {n: colours[3 * n : 3 * n + 3] for n in np.flatnonzero(image.histogram()).tolist()}


def orientation(data: bytes) -> int:
    page = _page(data)
    return page.orientation if page else exif_orientation(_open(data))


def exif_orientation(image: Image.Image) -> int:
    try:
        return int(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # A damaged EXIF block is no reason to lose an image.
        return 1


def plain(image: Image.Image) -> Image.Image:
    """Returns an image upright and opaque, in mode `L` or `RGB`."""
    image = _turned(image)
    if white := _deep_white(image):
        return _from_deep_grey(image, white)
    is_palette, is_grey = image.mode in ("P", "PA"), image.mode in ("1", "L", "LA", "La")
    image = transforms.on_white(image)
    if is_palette:
        colours = np.asarray(image.convert("RGB"))
        is_grey = bool((colours == colours[..., :1]).all())
    mode = "L" if is_grey else "RGB"
    return image if image.mode == mode else image.convert(mode)


def facts_of(values: np.ndarray, channels: int, white: float) -> Facts:
    """`values` has a last axis of channels."""
    return Facts(values.shape[:-1], channels, float(values.min()), float(values.max()), white)


def _facts(image: Image.Image) -> Facts:
    return facts_of(np.atleast_3d(np.asarray(image)), len(image.getbands()), 255)


def _page(data: bytes, *, stacks: bool = False) -> tiff.Page | None:
    """Reads the formats that hold any array: TIFF, and a `.npy` of one example."""
    if data.startswith(tiff.SIGNATURES):
        return tiff.read(data, MAX_PIXELS, stacks=stacks)
    if not data.startswith(np.lib.format.MAGIC_PREFIX):
        return None
    values = _channels_last(np.load(io.BytesIO(data), allow_pickle=False))
    is_bytes, channels = values.dtype == np.uint8, values.shape[2]
    mode = "RGBA" if channels == 4 and is_bytes else "RGB" if channels >= 3 else "L"
    white = 255 if is_bytes else 1 if values.dtype.kind in "bf" else 65535
    return tiff.Page(values, white, mode, losses=tiff.channel_losses(mode, channels))


def _channels_last(values: np.ndarray) -> np.ndarray:
    if values.ndim in (2, 3) and values.size and values.dtype.kind in "buif":
        first, middle, last = np.atleast_3d(values).shape
        if values.ndim == 2 or last < min(first, middle) or first == middle != last:
            return np.atleast_3d(values)
        if first < min(middle, last) and (first <= 4 or 4 * first <= min(middle, last)):
            return np.moveaxis(values, 0, 2)
    raise ValueError(
        f"it is {values.dtype} of shape {values.shape}, and each .npy in a folder must be one "
        "example, (H, W) or (H, W, C). Join files of several examples into one array"
    )


def _is_deep_colour_png(data: bytes) -> bool:
    """Pillow keeps only their high bytes. The header holds the depth, then the colour type."""
    return data.startswith(b"\x89PNG") and data[24] == 16 and data[25] != 0


def _open(data: bytes) -> Image.Image:
    if not data.startswith(b"\x89PNG"):
        return open_header(data)
    try:
        (image := open_header(data)).load()
    except ValueError:  # Pillow refuses text chunks that inflate past 1 MiB.
        image = open_header(_without_text(data))
    if "transparency" in image.info:
        _scale_colour_key(image, bit_depth=data[24])
    return image


def _without_text(png: bytes) -> bytes:
    """A PNG is 8 bytes and then chunks, each a length (4 bytes), a type (4), data and a CRC (4)."""
    kept, start = [png[:8]], 8
    while start + 8 <= len(png):
        length, kind = struct.unpack_from(">I4s", png, start)
        if kind not in (b"tEXt", b"zTXt", b"iTXt", b"iCCP"):
            kept.append(png[start : start + length + 12])
        start += length + 12
    return b"".join(kept)


def open_header(data: bytes) -> Image.Image:
    too_large = f"it has more than the limit of {MAX_PIXELS:,} pixels"
    Image.init()
    try:
        image = Image.open(io.BytesIO(data), formats=[f for f in _FORMATS if f in Image.OPEN])
    except Image.UnidentifiedImageError:
        raise ValueError("it is not in a known image format" if data else "it is empty") from None
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise ValueError(too_large) from None
    if image.width * image.height > MAX_PIXELS:
        raise ValueError(too_large)
    return image


def _scale_colour_key(image: Image.Image, bit_depth: int) -> None:
    """Pillow scales a PNG's pixels to 8 bits, but not the colour that marks them transparent."""
    key = image.info["transparency"]
    if image.mode == "L" and bit_depth < 8 and key < 2**bit_depth:
        image.info["transparency"] = key * 255 // (2**bit_depth - 1)
    elif image.mode == "RGB" and bit_depth == 16:
        image.info["transparency"] = tuple(value >> 8 for value in key)


def _turned(image: Image.Image) -> Image.Image:
    image.load()
    turn = _TURNS.get(exif_orientation(image))
    return image if turn is None else image.transpose(turn)


def _deep_white(image: Image.Image) -> int | None:
    return 1 if image.mode == "F" else 65535 if image.mode.startswith("I") else None


def _from_deep_grey(image: Image.Image, white: int, stated: float | None = None) -> Image.Image:
    """Scales 16-bit and float images, which Pillow's own conversion would clip."""
    values = np.asarray(image)
    grey = tiff.to_bytes(np.minimum(values, stated) if stated else values, stated or white)
    if "transparency" in image.info:
        grey[values == image.info["transparency"]] = 255
    return Image.fromarray(grey)
