"""Finds the images, the split and the labels in a tree of files: a folder, a zip or tars."""

import collections
import dataclasses
import posixpath
import unicodedata
from collections.abc import Callable, Sequence
from typing import Any

from diffuse.data import classes, decoding, label_files, splits, storage
from diffuse.data.dataset import Query, digest
from diffuse.data.encoded import ImageFiles
from diffuse.errors import UserError
from diffuse.progress import say

# These come by the million beside images, so they are not opened to look for a misnamed one.
_SIDECAR_SUFFIXES = frozenset({"txt", "json", "cls", "xml", "caption", "npy", "npz"})


@dataclasses.dataclass(frozen=True, eq=False)
class Tree:
    """Files by index.

    Attributes:
        paths: Relative, with forward slashes.
        read: Returns a file's bytes, or only the first few if given a count.
        stamp: Returns a key that changes whenever the given files may have.
        labels: Labels by index, for storage that has its own.
    """

    paths: Sequence[str]
    read: Callable[[int, int | None], bytes]
    stamp: Callable[[Sequence[int]], str]
    labels: dict[int, Any] = dataclasses.field(default_factory=dict)


def suffix(path: str) -> str:
    return posixpath.splitext(path)[1][1:].lower()


def find_images(tree: Tree, query: Query, training_labels: Sequence[Any] = ()) -> ImageFiles:
    """Returns the images of the split that was asked for, in sorted path order."""
    paths = [_tidy(path) for path in tree.paths]
    visible = [i for i, path in enumerate(paths) if not _is_hidden(path)]
    visible.sort(key=lambda i: paths[i].replace("/", "\0"))
    images = [i for i in visible if _is_image(tree, i)]
    if not images:
        raise UserError(
            f"{query.name} holds no images. Point at a folder or archive of JPEG, PNG, WebP, "
            "BMP, GIF or TIFF files."
        )
    images, mask_of = _pair_with_masks(paths, images)
    groups = _group_by_split(paths, images)
    chosen = splits.choose(groups, query.split, query.name)
    training = splits.choose(groups, "train", query.name)

    tables = label_files.read_all(
        {paths[i]: i for i in visible if label_files.is_label_file(paths[i])},
        lambda i: tree.read(i, None),
        [paths[i] for i in images],
    )
    depth = _shared_depth([paths[i] for i in groups[training]])

    def labels_of(rows: list[int]) -> list[Any]:
        if tree.labels:
            return [tree.labels.get(i) for i in rows]
        if tables is not None:
            return [tables.get(paths[i]) for i in rows]
        return [_folder_at(paths[i], depth) for i in rows]

    rows, labels = groups[chosen], labels_of(groups[chosen])
    if chosen != training:
        training_labels = [label for label in labels_of(groups[training]) if label is not None]
    missing = [paths[i] for i, label in zip(rows, labels, strict=True) if label is None]
    left_out = []
    if len(missing) == len(rows):
        numbers, class_names = classes.unlabelled(len(rows))
    else:
        if tables is not None or tree.labels:
            left_out = [f"{path} has no label, though other images do." for path in missing]
        elif missing:
            _report_strays(missing, len(rows), query.name)
        rows = [i for i, label in zip(rows, labels, strict=True) if label is not None]
        labels = [label for label in labels if label is not None]
        numbers, class_names = classes.number_classes(
            labels, query.name, training_labels=training_labels
        )
    masks = [mask_of[i] for i in rows if i in mask_of]

    def read_mask(index: int) -> bytes:
        if rows[index] not in mask_of:
            raise ValueError("`masks/` has no file of that name")
        return tree.read(mask_of[rows[index]], None)

    return ImageFiles(
        read=lambda index: tree.read(rows[index], None),
        name=lambda index: f"{tree.paths[rows[index]]} in {query.name}",
        labels=numbers,
        class_names=class_names,
        stamp=digest(tree.stamp(rows + masks), [paths[i] for i in rows + masks]),
        left_out=left_out,
        read_mask=read_mask if masks else None,
    )


def _pair_with_masks(paths: Sequence[str], files: list[int]) -> tuple[list[int], dict[int, int]]:
    """Sets apart each `masks/` that lies beside an `images/`. Returns the rest, and their masks."""

    def below(folder: str) -> dict[int, tuple[str, str]]:
        pieces = ((i, f"/{paths[i]}".partition(f"/{folder}/")) for i in files)
        return {i: (top, posixpath.splitext(rest)[0]) for i, (top, found, rest) in pieces if found}

    masks = below("masks")
    images = below("images") if masks else {}
    parents = {parent for parent, _ in images.values()}
    masks = {i: place for i, place in masks.items() if place[0] in parents and i not in images}
    by_place = {place: i for i, place in masks.items()}
    mask_of = {i: by_place[place] for i, place in images.items() if place in by_place}
    if masks and not mask_of:
        raise UserError(
            f"No file in `images/` has the name of one in `masks/`, such as {paths[min(masks)]}. "
            "Name each mask as its image; only the ending may differ."
        )
    return [i for i in files if i not in masks], mask_of


def _tidy(path: str) -> str:
    # macOS stores accents apart from their letters, and nobody types them that way.
    path = unicodedata.normalize("NFC", path)
    if path.startswith(("./", "/")) or "//" in path or "/./" in path:
        return "/".join(part for part in path.split("/") if part not in ("", "."))
    return path


def _is_hidden(path: str) -> bool:
    return any(storage.is_clutter(name) for name in path.split("/") if name != "..")


def _is_image(tree: Tree, index: int) -> bool:
    ending = suffix(tree.paths[index])
    if ending in decoding.IMAGE_SUFFIXES or ending in _SIDECAR_SUFFIXES:
        return ending in decoding.IMAGE_SUFFIXES
    try:
        return decoding.has_image_signature(tree.read(index, decoding.SIGNATURE_BYTES))
    except Exception:  # Neither its name nor its bytes say that it is an image.
        return False


def _shared_depth(paths: Sequence[str]) -> int:
    """Counts the outer folders that only wrap the data, as the `flowers/` in a zip does."""
    depth = 0
    while True:
        counts = collections.Counter(_folder_at(path, depth) for path in paths)
        loose = counts.pop(None, 0)
        if len(counts) != 1 or counts.total() <= loose:
            return depth
        depth += 1


def _folder_at(path: str, depth: int) -> str | None:
    parts = path.split("/")
    return parts[depth] if len(parts) > depth + 1 else None


def _group_by_split(paths: Sequence[str], images: list[int]) -> dict[str, list[int]]:
    depth = _shared_depth([paths[i] for i in images])
    groups: dict[str, list[int]] = {}
    for i in images:
        if folder := _folder_at(paths[i], depth):
            groups.setdefault(folder, []).append(i)
    named = {folder.lower() for folder in groups} & splits.SPLIT_NAMES
    # A `train` folder beside `bus` and `car` is a class.
    if len(named) > 1 and named & {"train", "training"}:
        return groups
    return {"train": images}


def _report_strays(strays: list[str], total: int, name: str) -> None:
    """A cover picture beside the class folders is left out. A mostly flat folder is unclear."""
    if 2 * len(strays) >= total:
        raise UserError(
            f"{name} has {len(strays)} images outside any subfolder, such as {strays[0]}, and "
            f"{total - len(strays)} inside. Put every image in a class folder, or none."
        )
    say(f"warning: Left out {len(strays)} outside the class folders, such as {strays[0]}.")
