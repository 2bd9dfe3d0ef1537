"""Reads the images and masks that a flag names: one file, a folder of them, or a `.npy`."""

import io
from collections.abc import Callable

import numpy as np
from etils import epath

from diffuse import files
from diffuse.data import classes, decoding, storage, tree
from diffuse.data import floats as float_files
from diffuse.data import masks as mask_files
from diffuse.errors import UserError
from diffuse.progress import say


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


def images(
    text: str, shape: tuple[int, ...], *, floats: bool = False, may_resize: bool = True
) -> np.ndarray:
    """Returns NHWC images. Pictures, but not arrays, are cropped to `shape` as in training."""
    height, width, channels = shape

    def read(data: bytes) -> tuple[np.ndarray, tuple[int, ...]]:
        if floats:
            values = float_files.decode(data)[0]
            return values, values.shape[:2]
        image = decoding.decode(data)
        return decoding.to_array(image, (height, width, channels)), (image.height, image.width)

    return _stacked(text, shape, read, may_resize and not floats)


def masks(text: str, shape: tuple[int, ...], *, are_classes: bool = False) -> np.ndarray:
    """Returns NHW masks, cropped as their images are. Without `are_classes`, 0 is black."""

    def read(data: bytes) -> tuple[np.ndarray, tuple[int, ...]]:
        ids, is_renumbered = mask_files.read(data, as_classes=are_classes)
        if are_classes and is_renumbered:
            raise ValueError("it is in colour, and a class map holds each class as a grey value")
        return mask_files.centre_crop(ids, *shape[:2]), ids.shape

    return _stacked(text, shape, read, may_resize=True)


def _stacked(
    text: str,
    shape: tuple[int, ...],
    read: Callable[[bytes], tuple[np.ndarray, tuple[int, ...]]],
    may_resize: bool,
) -> np.ndarray:
    if text.lower().endswith(".npy"):
        return array(text)
    found, resized, wanted = [], [], "×".join(map(str, shape))
    for path in paths(text):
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
    if resized:
        say(f"note: {len(resized):,} cropped and shrunk to {wanted}, as in training. {resized[0]}.")
    return np.stack(found)


def paths(text: str) -> list[epath.Path]:
    """A folder's files come in the order of their names, with 2 before 10."""
    path = files.absolute(text)
    if not path.exists():
        raise UserError(f"There is no file or folder {text}. Check the path.")
    if not path.is_dir():
        return [path]
    names = classes.natural_order(storage.walk(path))
    chosen = [name for name in names if tree.suffix(name) in decoding.IMAGE_SUFFIXES]
    if not chosen:
        raise UserError(f"{text} holds no images. Give an image, a folder of them, or a .npy.")
    if others := sorted(set(names) - set(chosen)):
        say(f"note: {len(others):,} in {text} are not images and are left out, as {others[0]}.")
    return [path / name for name in chosen]
