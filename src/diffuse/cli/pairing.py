"""Pairs each image with its mask and its source, and names the results after the images."""

import collections
import dataclasses
import posixpath
import re
import unicodedata
from collections.abc import Sequence

import numpy as np

from diffuse.errors import UserError

_ROLE = re.compile(r"(?<![^/])(mask|source)[-_. ]|[-_. ](mask|source)$")
_BY_ORDER = "To pair them in order, repeating in turn, add --pair_by=order."


@dataclasses.dataclass(frozen=True, eq=False)
class Rows:
    """What one argument gives.

    Attributes:
        names: Each row's file, if it has one.
        folder: The folder or archive that they are in, if the argument names one.
        sizes: The height and width of each picture before it was cropped.
    """

    values: np.ndarray
    names: Sequence[str] = ()
    folder: str = ""
    sizes: Sequence[tuple[int, ...]] = ()


def paired(images: Rows, others: Rows, pair_by: str) -> Rows:
    """Puts a folder's files in the order of the images. Anything else repeats in turn."""
    if pair_by == "name" and images.names and others.folder:
        places = _places(images, others)
        names, sizes = [others.names[n] for n in places], [others.sizes[n] for n in places]
        others = Rows(others.values[places], names, others.folder, sizes)
    if images.sizes and others.sizes:
        for row in range(max(len(images.sizes), len(others.sizes))):
            _check_proportions(images, others, row)
    return others


def masks_among(names: Sequence[str]) -> set[str]:
    """Returns each `NAME_mask.png` that lies beside its image."""
    stems = set(map(_stem, names))
    marked = (name for name in names if "mask" in _stem(name) and _key(name) != _stem(name))
    return {name for name in marked if _key(name) in stems}


def result_stems(names: Sequence[str], count: int) -> list[str]:
    """Returns a distinct path for each result, with no ending. The images repeat in turn."""
    if not names or any(name.startswith("/") or ".." in name.split("/") for name in names):
        return []  # An archive may hold any path.
    stems = [posixpath.splitext(name)[0] for name in names]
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
        if not found and not images.folder:  # One picture, to be tried with each of them.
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
    own, other = row % len(images.sizes), row % len(others.sizes)
    (height, width), size = images.sizes[own], others.sizes[other]
    if size != others.values.shape[1:3] and abs(size[0] * width / (size[1] * height) - 1) > 0.02:
        raise UserError(
            f"{others.names[other]} is {size[0]}×{size[1]}, and its image {images.names[own]} is "
            f"{height}×{width}, so they do not line up. Give both one size."
        )


def _stem(name: str) -> str:
    return unicodedata.normalize("NFC", posixpath.splitext(name)[0]).casefold()


def _key(name: str) -> str:
    return _ROLE.sub("", _stem(name))
