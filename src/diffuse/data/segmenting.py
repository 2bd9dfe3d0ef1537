"""Gives a data set masks that need no labels: Felzenszwalb's segments, or a grid."""

import dataclasses
import math
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from diffuse.data import decoding, transforms
from diffuse.data.dataset import OWN_MASKS, Dataset, Examples
from diffuse.errors import UserError

# DetCon's scale and smallest segment, both 1000, are for photos of about this side.
_PHOTO_SIDE = 400
_RECIPES = "auto, data, grid:N, felzenszwalb or felzenszwalb:SCALE:MIN_SIZE"
_PATTERN = r"auto|data|grid:[1-9]\d?|felzenszwalb(:[1-9]\d*:[1-9]\d*)?"


def check_recipe(recipe: str) -> None:
    if not isinstance(recipe, str) or not re.fullmatch(_PATTERN, recipe):
        raise UserError(f"There are no masks called {recipe!r}. Choose {_RECIPES}, as in grid:4.")


def with_masks(dataset: Dataset, recipe: str) -> Dataset:
    """Returns the data with the masks of a checked recipe. Stored ones are used if they match."""
    info = dataset.info
    if recipe in ("auto", OWN_MASKS) and info.masks:
        return dataset
    if recipe == OWN_MASKS:
        raise UserError(
            f"{info.name} has no masks. Put its images in `images/` and their masks in `masks/` "
            "beside it, or choose felzenszwalb or grid:N."
        )
    if recipe in ("auto", "felzenszwalb"):
        ratio = math.sqrt(info.image_shape[0] * info.image_shape[1]) / _PHOTO_SIDE
        recipe = f"felzenszwalb:{max(round(1000 * ratio), 1)}:{max(round(1000 * ratio**2), 1)}"
    if recipe == info.masks:
        return dataset
    dataset.read([], fields=["image"])  # Refuses data that has only latents.
    method, *numbers = recipe.split(":")
    segment: Any = _grid if method == "grid" else _felzenszwalb
    inner = dataset.reader

    def read(rows: np.ndarray, fields: Sequence[str]) -> Examples:
        if "mask" not in fields:
            return inner.read(rows, fields)
        batch = inner.read(rows, list({"image", *fields} - {"mask"}))
        # A mirror image would give other segments than the mirrored ones of its original.
        flipped = (rows % 2 == 1) & inner.stores_flips
        images = transforms.flip({"image": batch["image"].copy()}, flipped)["image"]
        masks = np.empty(images.shape[:3], np.uint16)
        for index, image in enumerate(images):
            masks[index] = segment(*map(int, numbers), image)
        batch |= transforms.flip({"mask": masks}, flipped)
        return {field: batch[field] for field in fields}

    fields = tuple(dict.fromkeys((*inner.fields, "mask")))
    decodes = method != "grid" or inner.decodes
    reader = dataclasses.replace(inner, fields=fields, read=read, decodes=decodes, segments=True)
    return dataset.with_reader(reader, recipe, masks=recipe, mask_ids_vary=method != "grid")


def segments_as_it_reads(dataset: Dataset) -> bool:
    return dataset.reader.segments


def _grid(cells: int, image: np.ndarray) -> np.ndarray:
    rows, columns = (np.arange(side) * cells // side for side in image.shape[:2])
    return rows[:, None] * cells + columns


def _felzenszwalb(scale: int, min_size: int, image: np.ndarray) -> np.ndarray:
    from skimage import segmentation  # It is slow to import.

    try:
        return decoding.as_ids(segmentation.felzenszwalb(image, scale, min_size=min_size))
    except ValueError as error:
        raise UserError(f"Cannot segment an image: {error}. Raise MIN_SIZE.") from error
