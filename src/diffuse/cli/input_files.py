"""Reads the images and masks that a flag names: one file, a folder of them, or a `.npy`."""

import io
from collections.abc import Callable

import numpy as np
from PIL import Image

from diffuse.cli import pairing
from diffuse.cli.pairing import Rows
from diffuse.data import classes, decoding, ranges, storage, tiff, tree
from diffuse.data import floats as float_files
from diffuse.data import masks as mask_files
from diffuse.data.sources.solver_output import open_solver_output
from diffuse.errors import UserError
from diffuse.models.editing import touched
from diffuse.models.masks import marked_pixels
from diffuse.utils import files
from diffuse.utils.progress import say

_Read = Callable[[bytes], tuple[np.ndarray, tuple[int, ...]]]
"""From a file to its cropped values, and its own height and width."""
_SAY_WHICH = "Say which part to draw, with --redraw=white, black, transparent or opaque"


def array(text: str) -> np.ndarray:
    path = files.absolute(text)
    try:
        is_remote = files.is_remote(path)
        found = (
            np.load(io.BytesIO(path.read_bytes())) if is_remote else np.load(path, mmap_mode="r")
        )
    except (OSError, ValueError, EOFError) as error:
        cause = "is not a whole .npy file" if path.exists() else "does not exist"
        raise UserError(f"{text} {cause}. Save one array with numpy.save.") from error
    if not isinstance(found, np.ndarray):
        raise UserError(f"{text} holds several arrays. Save one with numpy.save.")
    return found


def is_array(text: str) -> bool:
    return text.lower().endswith(".npy")


def images(
    text: str,
    shape: tuple[int, ...],
    *,
    floats: bool = False,
    may_resize: bool = True,
    white: float | None = None,
) -> Rows:
    """Returns NHWC images. Pictures, but not arrays, are cropped to `shape` as in training."""
    if is_array(text):
        values, samples = array(text), open_solver_output(files.absolute(text))
        return Rows(samples.take(np.arange(len(values))) if samples else values)
    height, width, channels = shape

    def read(data: bytes) -> tuple[np.ndarray, tuple[int, ...]]:
        if floats:
            values = float_files.decode(data)[0]
            return values, values.shape[:2]
        facts = decoding.inspect(data, quick=True)
        if white is None and facts.white > 255 and ranges.is_dark(facts.high, facts.white):
            raise ValueError(
                f"its values reach only {facts.high:g} of {facts.white:g}. Say which is white, as "
                "in --white=4095"
            )
        image = decoding.decode(data, {facts.white: white} if white else None)
        return decoding.to_array(image, (height, width, channels)), (image.height, image.width)

    return _stacked(text, shape, read, may_resize=may_resize and not floats)


def class_maps(text: str, shape: tuple[int, ...]) -> Rows:
    """Returns NHW grey values or palette indices, cropped as their images are."""

    def read(data: bytes) -> tuple[np.ndarray, tuple[int, ...]]:
        ids, is_renumbered = mask_files.read(data, as_classes=True)
        if is_renumbered:
            raise ValueError("it is in colour, and a class map holds each class as a grey value")
        return mask_files.centre_crop(ids, *shape[:2]), ids.shape

    return Rows(array(text)) if is_array(text) else _stacked(text, shape, read, are_masks=True)


def masks(text: str, shape: tuple[int, ...], redraw: str | None) -> Rows:
    """Returns what to draw, as NHW booleans that are cropped as their images are."""
    if is_array(text):
        if redraw:
            raise UserError(f"--redraw is for pictures. Save {text} with True where to draw.")
        return Rows(array(text))

    def read(data: bytes) -> tuple[np.ndarray, tuple[int, ...]]:
        picture = _mask_picture(data)
        try:
            marked = marked_pixels(picture, redraw)
        except ValueError as error:
            raise ValueError(f"{error}. {_SAY_WHICH}") from None
        (columns, rows), (left, top, right, bottom) = decoding.crop_window(picture.size, *shape[:2])
        cropped = touched(marked[None], rows, columns)[0, top:bottom, left:right]
        if marked.any() and not cropped.any():
            raise ValueError(
                "all that it marks lies outside the centre crop. Crop the images first"
            )
        return cropped, marked.shape

    return _stacked(text, shape, read, are_masks=True)


def _mask_picture(data: bytes) -> Image.Image:
    """Keeps the palette and the transparency, and a 1 among 16 bits."""
    values = decoding.unscaled(data)
    if values.ndim == 3 or values.dtype != np.uint8:
        return Image.fromarray(values)
    if data.startswith(tiff.SIGNATURES):
        return tiff.read(data, decoding.MAX_PIXELS).picture()
    return decoding._turned(decoding._open(data))


def _stacked(
    text: str,
    shape: tuple[int, ...],
    read: _Read,
    *,
    may_resize: bool = True,
    are_masks: bool = False,
) -> Rows:
    root = files.absolute(text)
    if not root.exists():
        raise UserError(f"There is no file or folder {text}. Check the path.")
    folder = text if root.is_dir() else ""
    names = _picture_names(text, are_masks) if folder else [root.name]
    found, sizes, resized, wanted = [], [], [], "×".join(map(str, shape))
    for path in [root / name for name in names] if folder else [root]:
        try:
            values, size = read(path.read_bytes())
        except Exception as error:  # Damaged files raise errors of almost every type.
            raise UserError(f"Cannot read {files.shortened(path)}: {error}.") from error
        if values.shape != shape or size != shape[:2]:
            resized.append(
                f"{files.shortened(path)} is {'×'.join(map(str, size + values.shape[2:]))}"
            )
            is_smaller = size[0] < shape[0] or size[1] < shape[1]
            if not may_resize or is_smaller:
                raise UserError(f"{resized[-1]}, and this model takes {wanted}. Give that size.")
        found.append(values)
        sizes.append(size)
    if resized:
        say(f"note: {len(resized):,} cropped and shrunk to {wanted}, as in training. {resized[0]}.")
    return Rows(np.stack(found), names, folder, sizes)


def _picture_names(folder: str, are_masks: bool) -> list[str]:
    """They come with 2 before 10. One folder may hold both the images and their masks."""
    names = classes.natural_order(storage.walk(files.absolute(folder)))
    chosen = [name for name in names if tree.suffix(name) in decoding.IMAGE_SUFFIXES]
    if not chosen:
        raise UserError(f"{folder} holds no images. Give an image, a folder of them, or a .npy.")
    if others := sorted(set(names) - set(chosen)):
        say(f"note: {len(others):,} in {folder} are not images and are left out, as {others[0]}.")
    beside = pairing.masks_among(chosen)
    return [name for name in chosen if (name in beside) == are_masks] if beside else chosen
