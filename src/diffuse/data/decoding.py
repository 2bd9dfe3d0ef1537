"""From the bytes of an image file to plain 8-bit pixels of the wanted shape."""

import dataclasses
import io
import re
import struct
from collections.abc import Mapping

import numpy as np
from PIL import ExifTags, Image

from diffuse.data import tiff

MAX_PIXELS = 80_000_000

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


def has_image_signature(head: bytes) -> bool:
    return _SIGNATURE.match(head) is not None


@dataclasses.dataclass(frozen=True)
class Facts:
    """What one file holds. `low`, `high` and `white` are in its own units; see `tiff.Page`."""

    size: tuple[int, int]
    channels: int
    low: float
    high: float
    white: float
    warnings: tuple[str, ...] = ()
    losses: tuple[str, ...] = ()
    was_misread: bool = False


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
    if own := _deep_white(image):
        return _from_deep_grey(_turned(image), own, whites.get(own))
    if white := whites.get(255):
        return plain(image).point(lambda value: min(round(value * 255 / white), 255))
    return plain(image)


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


def orientation(data: bytes) -> int:
    page = _page(data)
    return page.orientation if page else exif_orientation(_open(data))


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
    if not data.startswith((b"\x89PNG", b"GIF")) or (image := _open_header(data)).mode != "P":
        return {}
    colours = bytes(image.getpalette() or ())
    return {n: colours[3 * n : 3 * n + 3] for n in np.flatnonzero(image.histogram()).tolist()}


def own_values(data: bytes) -> tuple[np.ndarray, Facts]:
    """Returns a file's values as it stores them: upright, HWC, unscaled and with every channel."""
    losses: tuple[str, ...] = ()
    if page := _page(data, stacks=True):
        page.check_is_whole()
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
    facts = _facts_of_values(values, values.shape[2], white)
    return values, dataclasses.replace(facts, warnings=warnings, losses=losses)


def is_jpeg(data: bytes) -> bool:
    return data.startswith(b"\xff\xd8\xff")


def inspect(data: bytes, *, quick: bool = False) -> Facts:
    """Proves that a file decodes. With `quick`, a JPEG's range of values may come out narrower."""
    if page := _page(data):
        page.check_is_whole()
        facts = _facts(plain(page.picture()))
        if page.values.itemsize > 1:
            colours = page.values[..., : facts.channels]
            facts = _facts_of_values(colours, facts.channels, page.white)
        return dataclasses.replace(
            facts, warnings=page.warnings, losses=page.losses, was_misread=page.was_misread
        )
    image = _open(data)
    if is_jpeg(data):
        size = image.size if exif_orientation(image) in (5, 6, 7, 8) else image.size[::-1]
        if quick:  # At an eighth of the size it reads the whole stream in a fraction of the time.
            image.draft(None, (1, 1))
        return dataclasses.replace(_facts(plain(image)), size=size)
    facts = _facts(plain(image))
    if white := _deep_white(image):
        facts = _facts_of_values(np.asarray(_turned(image)), 1, white)
    elif _is_deep_colour_png(data):
        facts = _facts_of_values(own_values(data)[0][..., : facts.channels], facts.channels, 65535)
    if getattr(image, "is_animated", False):  # Pillow's way to ask, since only some formats can be.
        return dataclasses.replace(facts, warnings=(_ANIMATED,))
    return facts


def _facts(image: Image.Image) -> Facts:
    return _facts_of_values(np.asarray(image), len(image.getbands()), 255)


def _facts_of_values(values: np.ndarray, channels: int, white: float) -> Facts:
    height, width = values.shape[:2]
    return Facts((height, width), channels, float(values.min()), float(values.max()), white)


def to_array(image: Image.Image, shape: tuple[int, int, int]) -> np.ndarray:
    """Crops a decoded image to a uint8 HWC array of one or three channels."""
    image = image.convert("L" if shape[2] == 1 else "RGB")
    return np.asarray(centre_crop(image, *shape[:2])).reshape(shape)


def on_white(image: Image.Image) -> Image.Image:
    if not image.has_transparency_data:
        return image
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))


def centre_crop(image: Image.Image, height: int, width: int) -> Image.Image:
    """ADM's crop, for any rectangle: halve with a box filter, scale to cover, cut the middle."""
    while image.width >= 2 * width and image.height >= 2 * height:
        image = image.resize((image.width // 2, image.height // 2), Image.Resampling.BOX)
    scaled, window = crop_window(image.size, height, width)
    if scaled[0] * scaled[1] > MAX_PIXELS:
        # A long thin strip would fill the memory if all of it were enlarged.
        x, y = image.width / scaled[0], image.height / scaled[1]
        box = window[0] * x, window[1] * y, window[2] * x, window[3] * y
        return image.resize((width, height), Image.Resampling.BICUBIC, box)
    return image.resize(scaled, Image.Resampling.BICUBIC).crop(window)


def crop_window(
    size: tuple[int, int], height: int, width: int
) -> tuple[tuple[int, int], tuple[int, int, int, int]]:
    """Returns the size that `centre_crop` scales to and the box that it cuts, in Pillow's order."""
    while size[0] >= 2 * width and size[1] >= 2 * height:
        size = size[0] // 2, size[1] // 2
    scale = max(width / size[0], height / size[1])
    scaled = round(size[0] * scale), round(size[1] * scale)
    left, top = (scaled[0] - width) // 2, (scaled[1] - height) // 2
    return scaled, (left, top, left + width, top + height)


def _open(data: bytes) -> Image.Image:
    if not data.startswith(b"\x89PNG"):
        return _open_header(data)
    try:
        (image := _open_header(data)).load()
    except ValueError:  # Pillow refuses notes that inflate past 1 MiB, such as an editor's history.
        image = _open_header(_without_notes(data))
    if "transparency" in image.info:
        _scale_colour_key(image, bit_depth=data[24])
    return image


def _without_notes(png: bytes) -> bytes:
    """A PNG is 8 bytes and then chunks, each a length (4 bytes), a kind (4), data and a sum (4)."""
    kept, start = [png[:8]], 8
    while start + 8 <= len(png):
        length, kind = struct.unpack_from(">I4s", png, start)
        if kind not in (b"tEXt", b"zTXt", b"iTXt", b"iCCP"):
            kept.append(png[start : start + length + 12])
        start += length + 12
    return b"".join(kept)


def _open_header(data: bytes) -> Image.Image:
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


def plain(image: Image.Image) -> Image.Image:
    image = _turned(image)
    if white := _deep_white(image):
        return _from_deep_grey(image, white)
    is_palette, is_grey = image.mode in ("P", "PA"), image.mode in ("1", "L", "LA", "La")
    image = on_white(image)
    if is_palette:
        colours = np.asarray(image.convert("RGB"))
        is_grey = bool((colours == colours[..., :1]).all())
    mode = "L" if is_grey else "RGB"
    return image if image.mode == mode else image.convert(mode)


def exif_orientation(image: Image.Image) -> int:
    try:
        return int(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # Damaged camera notes are no reason to lose a picture.
        return 1


def _deep_white(image: Image.Image) -> int | None:
    return 1 if image.mode == "F" else 65535 if image.mode.startswith("I") else None


def _from_deep_grey(image: Image.Image, white: int, stated: float | None = None) -> Image.Image:
    """Scales 16-bit and float images, which Pillow's own conversion would clip."""
    values = np.asarray(image)
    grey = tiff.to_bytes(np.minimum(values, stated) if stated else values, stated or white)
    if "transparency" in image.info:
        grey[values == image.info["transparency"]] = 255
    return Image.fromarray(grey)
