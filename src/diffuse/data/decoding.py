"""From the bytes of an image file to plain 8-bit pixels of the wanted shape."""

import io
import re

import numpy as np
from PIL import ExifTags, Image

MAX_PIXELS = 80_000_000

# Pillow knows many more, some through outside programs that untrusted files should not reach.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "JPEG2000", "AVIF")
# The last three cannot be decoded. They are listed so that they are named, not passed over.
IMAGE_SUFFIXES = frozenset(
    {"jpg", "jpeg", "jpe", "jfif", "png", "webp", "bmp", "gif", "tif", "tiff"}
    | {"ppm", "pgm", "pbm", "pnm", "jp2", "avif", "heic", "heif", "jxl"}
)
_SIGNATURE = re.compile(
    rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|RIFF....WEBP|BM....\0\0\0\0|II\*\0|MM\0\*|....ftypavif",
    re.DOTALL,
)
SIGNATURE_BYTES = 12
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


def decode(data: bytes) -> Image.Image:
    """Returns the first frame, upright and opaque, in mode `L` or `RGB`."""
    return plain(_open(data))


def upright(data: bytes) -> Image.Image:
    """Returns the first frame in its own mode, turned as its EXIF block says."""
    return _turned(_open(data))


def is_jpeg(data: bytes) -> bool:
    return data.startswith(b"\xff\xd8\xff")


def inspect(data: bytes) -> tuple[tuple[int, int], bool]:
    """Proves that a file decodes. Returns its height and width, and whether it is in colour."""
    image = _open(data)
    if image.format in ("JPEG", "MPO"):
        size = image.size if _orientation(image) in (5, 6, 7, 8) else image.size[::-1]
        # At an eighth of the size it reads the whole stream in a fraction of the time.
        image.draft(None, (1, 1))
        return size, plain(image).mode == "RGB"
    image = plain(image)
    return (image.height, image.width), image.mode == "RGB"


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
    if image.format == "PNG" and "transparency" in image.info:
        _scale_colour_key(image, bit_depth=data[24])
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
    turn = _TURNS.get(_orientation(image))
    return image if turn is None else image.transpose(turn)


def plain(image: Image.Image) -> Image.Image:
    image = _turned(image)
    if image.mode == "F" or image.mode.startswith("I"):
        return _from_deep_grey(image)
    is_palette, is_grey = image.mode in ("P", "PA"), image.mode in ("1", "L", "LA", "La")
    image = on_white(image)
    if is_palette:
        colours = np.asarray(image.convert("RGB"))
        is_grey = bool((colours == colours[..., :1]).all())
    mode = "L" if is_grey else "RGB"
    return image if image.mode == mode else image.convert(mode)


def _orientation(image: Image.Image) -> int:
    try:
        return int(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # Damaged camera notes are no reason to lose a picture.
        return 1


def _from_deep_grey(image: Image.Image) -> Image.Image:
    """Scales 16-bit and float images, which Pillow's own conversion would clip."""
    values = np.asarray(image)
    white = 1 if image.mode == "F" else 65535
    if not 0 <= values.min() <= values.max() <= white:
        raise ValueError(f"its values, {values.min()} to {values.max()}, are outside 0 to {white}")
    grey = np.rint(values * np.float32(255 / white)).astype(np.uint8)
    if "transparency" in image.info:
        grey[values == image.info["transparency"]] = 255
    return Image.fromarray(grey)
