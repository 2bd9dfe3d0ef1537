"""Reads the files that a command's flags name, and pairs images with their masks and sources.

Unlike a data set, images come in natural order, are never enlarged, and keep their first size.
"""

import collections
import dataclasses
import io
import re
import unicodedata
from collections.abc import Callable, Sequence

import numpy as np
from PIL import Image

from diffuse.data import classes, decoding, ranges, storage, tiff, transforms, volumes
from diffuse.data.readers.npy import open_solver_output
from diffuse.errors import UserError, require_extra
from diffuse.models.editing import touched
from diffuse.models.masks import marked_pixels
from diffuse.utils import files
from diffuse.utils.progress import say

_Decoded = tuple[np.ndarray, tuple[int, ...]]
"""A file's cropped values, and its height and width before that."""
_SAY_WHICH = "Say which part to redraw, with --redraw=white, black, transparent or opaque"
_ROLE = re.compile(r"(?<![^/])(mask|source)[-_. ]|[-_. ](mask|source)$")
_BY_ORDER = "To pair them in order, repeating as needed, add --pair_by=order."


@dataclasses.dataclass(frozen=True, eq=False)
class Rows:
    """What one argument gives.

    Attributes:
        names: Each row's file, if it has one.
        folder: The folder or archive that they are in, if the argument names one.
        sizes: The height and width of each image before it was cropped.
    """

    values: np.ndarray
    names: Sequence[str] = ()
    folder: str = ""
    sizes: Sequence[tuple[int, ...]] = ()


def is_array(text: str) -> bool:
    return text.lower().endswith(".npy")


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


def array_rows(text: str) -> Rows:
    """Reads a `.npy`. One that `diffuse sample` wrote is decoded."""
    values, samples = array(text), open_solver_output(files.absolute(text))
    return Rows(samples.take(np.arange(len(values))) if samples else values)


def noise(text: str) -> np.ndarray:
    found = array(text)
    if found.ndim < 2 or found.dtype.kind != "f":
        raise UserError(
            f"{text} must be a .npy file of one float array, with a row for each sample."
        )
    return found


def prompts(name: str) -> list[str]:
    """Returns the lines of a file that are not blank."""
    path = files.absolute(name)
    if not path.exists() or path.is_dir():
        raise UserError(f"There is no file {name}. For one prompt, use --prompt=TEXT.")
    text = files.decode_text(path.read_bytes(), name)
    if "\0" in text:
        raise UserError(f"{name} is not plain text. Save it as UTF-8, with a prompt on each line.")
    if not (lines := [line.strip() for line in text.splitlines() if line.strip()]):
        raise UserError(f"{name} is empty. Write a prompt on each line.")
    return lines


def images(
    text: str, shape: tuple[int, ...], *, floats: bool, may_resize: bool, white: float | None
) -> Rows:
    """Returns NHWC images, cropped to `shape` as in training."""
    height, width, channels = shape

    def decode(data: bytes) -> _Decoded:
        if floats:
            values = decoding.decode_floats(data)[0]
            return values, values.shape[:2]
        facts = decoding.inspect(data, quick=True)
        if white is None and facts.white > 255 and ranges.is_dark(facts.high, facts.white):
            raise ValueError(
                f"its values reach only {facts.high:g} of {facts.white:g}. Say which is white, as "
                "in --white=4095"
            )
        image = decoding.decode(data, {facts.white: white} if white else None)
        return transforms.to_array(image, (height, width, channels)), (image.height, image.width)

    return _stacked(text, shape, decode, may_resize=may_resize and not floats)


def class_maps(text: str, shape: tuple[int, ...]) -> Rows:
    """Returns NHW grey values or palette indices, cropped as their images are."""

    def decode(data: bytes) -> _Decoded:
        ids, is_renumbered = decoding.decode_mask(data, as_classes=True)
        if is_renumbered:
            raise ValueError("it is in colour, and a class map holds each class as a grey value")
        return transforms.crop_masks(ids, *shape[:2]), ids.shape

    return _stacked(text, shape, decode, are_masks=True)


def masks(text: str, shape: tuple[int, ...], redraw: str | None) -> Rows:
    """Returns the part to redraw, as NHW booleans that are cropped as their images are."""

    def decode(data: bytes) -> _Decoded:
        image = _mask_image(data)
        try:
            marked = marked_pixels(image, redraw)
        except ValueError as error:
            raise ValueError(f"{error}. {_SAY_WHICH}") from None
        (columns, rows), (left, top, right, bottom) = transforms.crop_window(image.size, *shape[:2])
        cropped = touched(marked[None], rows, columns)[0, top:bottom, left:right]
        if marked.any() and not cropped.any():
            raise ValueError("all that it marks lies outside the centre crop. Crop the images")
        return cropped, marked.shape

    return _stacked(text, shape, decode, are_masks=True)


def scans(text: str, shape: tuple[int, ...], *, are_masks: bool, normalise: bool = False) -> Rows:
    """Returns a NIfTI file or a folder of them, cropped or padded to `shape` as in training."""
    root = files.absolute(text)
    names = list(storage.walk(root)) if root.is_dir() else [root.name] * root.exists()
    if not (names := classes.natural_order(n for n in names if storage.suffix(n) == "nii")):
        raise UserError(f"There is no NIfTI file at {text}. Give one, a folder of them, or a .npy.")
    require_extra("nifti", ["nibabel"], f"read {text}")
    found = []
    for path in [root / name for name in names] if root.is_dir() else [root]:
        try:
            scan = volumes.read_nifti(path.read_bytes())
            found.append(
                volumes.centred(scan.ids(), shape[:3], 0)
                if are_masks
                else volumes.fitted(
                    scan.values, shape[:3], normalise=normalise and not scan.is_sample
                )
            )
        except Exception as error:  # Damaged files raise errors of almost every type.
            raise UserError(f"Cannot read {files.shortened(path)}: {error}.") from error
    return Rows(np.stack(found), names, text * root.is_dir())


def _mask_image(data: bytes) -> Image.Image:
    """Keeps the palette and the transparency, and a 1 among 16 bits."""
    values = decoding.unscaled(data)
    if values.ndim == 3 or values.dtype != np.uint8:
        return Image.fromarray(values)
    if data.startswith(tiff.SIGNATURES):
        return tiff.read(data, transforms.MAX_PIXELS).picture()
    return decoding._turned(decoding._open(data))


def _stacked(
    text: str,
    shape: tuple[int, ...],
    decode: Callable[[bytes], _Decoded],
    *,
    may_resize: bool = True,
    are_masks: bool = False,
) -> Rows:
    root = files.absolute(text)
    if not root.exists():
        raise UserError(f"There is no file or folder {text}. Check the path.")
    folder = text if root.is_dir() else ""
    names = _image_names(text, are_masks) if folder else [root.name]
    found, sizes, resized, wanted = [], [], [], "×".join(map(str, shape))
    for path in [root / name for name in names] if folder else [root]:
        try:
            values, size = decode(path.read_bytes())
        except Exception as error:  # Damaged files raise errors of almost every type.
            raise UserError(f"Cannot read {files.shortened(path)}: {error}.") from error
        if values.shape != shape or size != shape[:2]:
            sides = "×".join(map(str, size + values.shape[2:]))
            resized.append(f"{files.shortened(path)} is {sides}")
            if not may_resize or size[0] < shape[0] or size[1] < shape[1]:
                raise UserError(f"{resized[-1]}, and this model takes {wanted}. Give that size.")
        found.append(values)
        sizes.append(size)
    if resized:
        say(f"note: {len(resized):,} cropped and shrunk to {wanted}, as in training. {resized[0]}.")
    return Rows(np.stack(found), names, folder, sizes)


def _image_names(folder: str, are_masks: bool) -> list[str]:
    """They come with 2 before 10. One folder may hold both `NAME.png` and `NAME_mask.png`."""
    names = classes.natural_order(storage.walk(files.absolute(folder)))
    chosen = [name for name in names if storage.suffix(name) in decoding.IMAGE_SUFFIXES]
    if not chosen:
        raise UserError(f"{folder} holds no images. Give an image, a folder of them, or a .npy.")
    if others := sorted(set(names) - set(chosen)):
        say(f"note: {len(others):,} in {folder} are not images and are left out, as {others[0]}.")
    stems = set(map(_stem, chosen))
    beside = {n for n in chosen if "mask" in _stem(n) and _stem(n) != _key(n) in stems}
    return [name for name in chosen if (name in beside) == are_masks] if beside else chosen


def paired(images: Rows, others: Rows, pair_by: str) -> Rows:
    """Puts a folder's files in the order of the images. Anything else is left to repeat."""
    if pair_by == "name" and images.names and others.folder:
        places = _places(images, others)
        names = [others.names[n] for n in places]
        sizes = [others.sizes[n] for n in places if others.sizes]
        others = Rows(others.values[places], names, others.folder, sizes)
    if images.sizes and others.sizes:
        for row in range(max(len(images.sizes), len(others.sizes))):
            _check_proportions(images, others, row)
    return others


def result_stems(names: Sequence[str], count: int) -> list[str]:
    """Returns a distinct path for each result, with no suffix. The images repeat."""
    if not names or any(name.startswith("/") or ".." in name.split("/") for name in names):
        return []  # An archive may hold any path.
    stems = list(map(storage.stem, names))
    if count <= len(set(map(_stem, names))) == len(names):
        return stems[:count]
    digits = len(str(count - 1))
    return [f"{stems[row % len(stems)]}_{row:0{digits}d}" for row in range(count)]


def _places(images: Rows, others: Rows) -> list[int]:
    by_key = collections.defaultdict(list)
    for place, name in enumerate(others.names):
        by_key[_key(name)].append(place)
    taken: dict[int, str] = {}
    for name in images.names:
        # The others may lack the image's outer folders, such as `train/`.
        parts = _key(name).split("/")
        keys = ("/".join(parts[start:]) for start in range(len(parts)))
        found = next((by_key[key] for key in keys if key in by_key), [])
        if not found and not images.folder:  # One image, to be tried with each of them.
            return list(range(len(others.names)))
        if not found:
            raise UserError(
                f"{name} in {images.folder} has no file of its name in {others.folder}. Add one, "
                f"or move it out. {_BY_ORDER}"
            )
        if len(found) > 1 or found[0] in taken:
            alike = [others.names[n] for n in found] if found[1:] else [taken[found[0]], name]
            raise UserError(
                f"{alike[0]} and {alike[1]} have the same name, so {others.folder} cannot be "
                f"paired by it. Rename one. {_BY_ORDER}"
            )
        taken[found[0]] = name
    if images.folder and (odd := [name for n, name in enumerate(others.names) if n not in taken]):
        raise UserError(
            f"{odd[0]} in {others.folder} has no image of its name in {images.folder}. Add one, "
            f"or move it out. {_BY_ORDER}"
        )
    return list(taken)


def _check_proportions(images: Rows, others: Rows, row: int) -> None:
    """Each is cropped by itself, so they line up only if their shapes agree."""
    place, other = row % len(images.sizes), row % len(others.sizes)
    (height, width), size = images.sizes[place], others.sizes[other]
    if size != others.values.shape[1:3] and abs(size[0] * width / (size[1] * height) - 1) > 0.02:
        raise UserError(
            f"{others.names[other]} is {size[0]}×{size[1]}, and its image {images.names[place]} is "
            f"{height}×{width}, so they do not line up. Give both one size."
        )


def _stem(name: str) -> str:
    return unicodedata.normalize("NFC", storage.stem(name)).casefold()


def _key(name: str) -> str:
    return _ROLE.sub("", _stem(name))
