"""Checks what a caller gives."""

import os
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps

from ...models.masks import marked_pixels

PICTURE_MODES = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}


def batch_of(name: str, given: Any, shape: tuple[int, ...], read: Any) -> np.ndarray:
    """Stacks pictures, files, arrays (channels last) or tensors (channels first).

    `read` turns a picture into an array.
    """
    parts = []
    for item in given if isinstance(given, list | tuple) else [given]:
        if isinstance(item, str | os.PathLike):
            item = np.load(item) if str(item).lower().endswith(".npy") else Image.open(item)
        if isinstance(item, Image.Image):
            upright = ImageOps.exif_transpose(item)
            upright.format = item.format
            item = read(upright)
        if isinstance(item, torch.Tensor):
            has_channels = item.ndim == 4 or item.ndim == len(shape) == 3
            item = (item.movedim(-3, -1) if has_channels else item).detach().cpu()
            item = item.float() if item.is_floating_point() else item
        values = np.asarray(item)
        # One example needs no batch axis, and one channel needs no axis, but may have one.
        forms = [shape, shape[:-1] if shape[-1] == 1 else (*shape, 1)]
        if not any(form in (values.shape, values.shape[1:]) for form in forms):
            raise ValueError(
                f"`{name}` has shape {values.shape}, and this model takes {shape}, with a first "
                "axis for several. Arrays have their channels last, and tensors first."
            )
        if values.dtype.kind not in "buif" or not np.isfinite(values).all():
            raise ValueError(f"`{name}` must hold finite numbers.")
        parts.append(values.reshape(-1, *shape))
    if not sum(map(len, parts)):
        raise ValueError(f"`{name}` is empty. Give one or more.")
    if name == "source" and len({part.dtype.kind for part in parts}) > 1:
        raise ValueError("`source` mixes whole numbers and floats. Give one kind.")
    return np.concatenate(parts)


def byte_images(given: Any, shape: tuple[int, ...]) -> np.ndarray:
    """Floats run from 0 to 1, as they do throughout diffusers."""

    def read(image: Image.Image) -> np.ndarray:
        if image.mode.startswith(("I", "F")):
            raise ValueError("`source` has more than 8 bits a channel. Convert it to bytes.")
        if shape[-1] in (1, 3):
            white = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(white, image.convert("RGBA"))
        return np.asarray(image.convert(PICTURE_MODES.get(shape[-1])))

    values = batch_of("source", given, shape, read)
    if values.dtype.kind == "f" and 0 <= values.min() <= values.max() <= 1:
        return np.rint(255 * values).astype(np.uint8)
    if values.dtype != np.uint8:
        raise ValueError(
            f"`source` is {values.dtype} from {values.min():g} to {values.max():g}. Give uint8, or "
            "floats from 0 to 1."
        )
    return values


def drawn_part(mask: Image.Image | np.ndarray) -> np.ndarray:
    try:
        return marked_pixels(mask)
    except ValueError as error:
        raise ValueError(f"`mask` is unclear: {error}. Give True where to draw.") from None


def inpainting_masks(given: Any, size: tuple[int, ...]) -> np.ndarray:
    """Returns NHW1 booleans. An array may have colours and transparency, as a picture may."""
    parts = []
    for item in given if isinstance(given, list | tuple) else [given]:
        has_channels = isinstance(item, np.ndarray) and item.shape[-3:-1] == size != item.shape[1:]
        shape = item.shape[-3:] if has_channels else size
        parts += [drawn_part(one) for one in batch_of("mask", item, shape, drawn_part)]
    return batch_of("mask", parts, size, drawn_part)[..., None]


def class_ids(image: Image.Image) -> np.ndarray:
    if image.format == "JPEG":
        raise ValueError("JPEG blurs a class map's values. Save it as PNG.")
    if len(image.getbands()) == 1:
        return np.asarray(image)
    rgba = np.asarray(image.convert("RGBA"))
    colours = rgba[..., :3] * (rgba[..., 3:] > 0)
    if (colours != colours[..., :1]).any():
        raise ValueError("The class map is in colour. Save each class as a grey value.")
    return colours[..., 0]


def texts(name: str, given: Any) -> np.ndarray:
    values = np.atleast_1d(np.array(given, object))
    if values.ndim > 1 or not values.size or not all(isinstance(text, str) for text in values):
        raise ValueError(f"`{name}` must be a text, or a list of one or more.")
    return values


def class_numbers(given: Any, names: list[str]) -> np.ndarray:
    """Text is first taken as a name, since a class may be called `2`."""
    given = given.cpu().numpy() if isinstance(given, torch.Tensor) else given
    folded, numbers = [name.casefold() for name in names], []
    for label in np.atleast_1d(np.array(given, object)):
        if isinstance(label, str) and label in names:
            numbers.append(names.index(label))
        elif isinstance(label, str) and folded.count(label.casefold()) == 1:
            numbers.append(folded.index(label.casefold()))
        elif str(label).isdecimal() and int(str(label)) < len(names):
            numbers.append(int(str(label)))
        else:
            raise ValueError(
                f"This model has no class {label!r}. Give a number from 0 to {len(names) - 1}, or "
                "one of the pipeline's `class_names`."
            )
    if not numbers:
        raise ValueError("`labels` is empty. Give one or more.")
    typed = [label for label in np.ravel(np.array(given, object)) if isinstance(label, str)]
    named = [t for t in typed if t.isdecimal() and t in names and names.index(t) != int(t)]
    if named and any(t.isdecimal() and t not in names for t in typed):
        raise ValueError("`labels` mixes names and positions. Give positions as integers.")
    return np.array(numbers)
