"""Flips, crops and scaling of arrays. Stored runs resume on these exact pixels."""

import numpy as np
from PIL import Image

MAX_PIXELS = 80_000_000
MIRRORED_FIELDS = frozenset({"image", "mask", "source"})


def flip(batch: dict[str, np.ndarray], flipped: np.ndarray) -> dict[str, np.ndarray]:
    """Mirrors the marked examples from left to right, in place."""
    for field in batch.keys() & MIRRORED_FIELDS if flipped.any() else ():
        batch[field][flipped] = _mirrored(batch[field][flipped])
    return batch


def _mirrored(images: np.ndarray) -> np.ndarray:
    """NumPy is up to four times as slow if it copies `images[:, :, ::-1]` as it is."""
    if images.ndim == 3 or images[0, 0, 0].nbytes > 4:
        return images.take(np.arange(images.shape[2])[::-1], axis=2)
    mirrored = np.empty_like(images)
    for channel in range(images.shape[3]):
        mirrored[..., channel] = images[:, :, ::-1, channel]
    return mirrored


def to_uint8(images: np.ndarray, black: float, white: float) -> np.ndarray:
    if images.dtype == np.uint8 and white == 255:
        return images
    scaled = (images.astype(np.float32) - black) * (255 / (white - black))
    return np.rint(scaled).clip(0, 255).astype(np.uint8)


def on_white(image: Image.Image) -> Image.Image:
    if not image.has_transparency_data:
        return image
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))


def to_array(image: Image.Image, shape: tuple[int, ...]) -> np.ndarray:
    """Crops a decoded image to a uint8 HWC array of one or three channels."""
    image = image.convert("L" if shape[2] == 1 else "RGB")
    return np.asarray(centre_crop(image, *shape[:2])).reshape(shape)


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


def crop_bytes(images: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Gives uint8 NHWC images the pixels that they would have if read from PNG files."""
    if images.shape[1:] == shape:
        return np.ascontiguousarray(images)
    result = np.empty((len(images), *shape), np.uint8)
    for index, image in enumerate(images):
        if image.shape[2] == shape[2] != 3:
            for channel in range(shape[2]):
                plane = Image.fromarray(image[..., channel])
                result[index, ..., channel] = np.asarray(centre_crop(plane, *shape[:2]))
        else:
            opened = Image.fromarray(image[..., 0] if image.shape[2] == 1 else image)
            result[index] = to_array(on_white(opened), shape)
    return result


def crop_floats(values: np.ndarray, height: int, width: int) -> np.ndarray:
    """Crops an HWC array as images are cropped, a channel at a time."""
    values = values.astype(np.float32)
    if values.shape[:2] == (height, width):
        return values
    planes = (Image.fromarray(plane) for plane in np.moveaxis(values, 2, 0))
    return np.dstack([np.asarray(centre_crop(p, height, width)) for p in planes])


def crop_masks(masks: np.ndarray, height: int, width: int) -> np.ndarray:
    """Crops the last two axes as images are cropped, taking the id at each pixel's centre."""
    stored_height, stored_width = masks.shape[-2:]
    scaled, (left, top, _, _) = crop_window((stored_width, stored_height), height, width)
    rows = (2 * (top + np.arange(height)) + 1) * stored_height // (2 * scaled[1])
    columns = (2 * (left + np.arange(width)) + 1) * stored_width // (2 * scaled[0])
    return masks.take(rows, axis=-2).take(columns, axis=-1)
