"""Tells examples from their masks and paired images in a tree of files, and pairs them."""

import contextlib
import posixpath
import re
import statistics
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from diffuse.data import decoding, messages, splits
from diffuse.data.dataset import stratified
from diffuse.data.query import Query
from diffuse.data.readers import metadata
from diffuse.data.readers.file_tree import ImageFinder, Tree, shared_depth
from diffuse.data.readers.metadata import Table
from diffuse.data.storage import stem, suffix
from diffuse.errors import UserError
from diffuse.utils.progress import warn

_MAY_BE_MASK = re.compile("|".join(splits.MASK_WORDS), re.IGNORECASE)
_ROLE_WORDS = splits.MASK_WORDS | splits.IMAGE_WORDS
_TOKEN = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+|[^\W\d_A-Za-z]+")
_MAX_COLOURS = 64
_OF_VOLUMES = ("imagesTr", "labelsTr"), ("images", "labels")
_KEEP_ALL = f"If they are examples, set {messages.option('all_images')}"

File = int | str
"""An index in the tree, or why there is no such file."""


class Examples(NamedTuple):
    """The files that are examples, and the mask and the source of each.

    `unpaired` are the masks and sources that no example has.
    """

    images: list[int]
    tables: list[Table]
    masks: dict[int, int]
    sources: dict[int, File]
    unpaired: set[int]

    def files_of(self, images: Sequence[int]) -> dict[str, Sequence[File]]:
        files: dict[str, Sequence[File]] = {"image": images}
        if any(i in self.masks for i in images):
            files["mask"] = [self.masks.get(i, "there is no file of that name") for i in images]
        if self.sources:
            files["source"] = [self.sources[i] for i in images]
        return files


def find(tree: Tree, candidates: list[int], others: Sequence[int], query: Query) -> Examples:
    """`candidates` are the image files, and `others` the rest."""
    paths = tree.paths
    masks = _beside_images("masks", paths, candidates)
    for folders in _OF_VOLUMES if query.is_volume else ():
        masks = masks if masks.files else _beside_images(folders[1], paths, candidates, folders[0])
    masks.check_names(paths)
    images = [i for i in candidates if i not in masks.files]
    beside = _beside_images("sources", paths, images)
    if not beside.files and not query.all_images:
        beside = _beside_images("conditioning_images", paths, images)
    images = [i for i in images if i not in beside.files]

    tables = metadata.find(tree, candidates, images, others, query)
    by_path = {paths[i]: i for i in candidates} if tables else {}
    named: dict[int, int | None] = {}
    if not query.all_images:
        named = _named_like_masks(tree, images, query) | _in_other_columns(tables, by_path, query)
    if named:
        # A file that has its own row is an example, whatever it is called.
        rows = (t.finder.find(cell) for t in tables for cell in t.cells(t.name_at))
        with_rows = {by_path[matches[0]] for matches in rows if len(matches) == 1}
        named = {i: image for i, image in named.items() if i not in with_rows}
        images = [i for i in images if i not in named]
        tables = metadata.among(tables, tree.paths_of(images))
    head, in_tables = _source_column(tables, by_path, query)
    # In a sequence, each frame is an example and also the source of the next.
    listed = set(in_tables.values())
    images = [i for i in images if i not in listed or paths[i] in in_tables]
    if aside := [i for i in named if i not in listed and i not in masks.files | beside.files]:
        warn(
            f"Took {messages.counted(len(aside), 'image')} of {query.name} for masks or partners "
            f"of others, such as {paths[aside[0]]}. {_KEEP_ALL}."
        )
    mask_of = {image: i for i, image in reversed(named.items()) if image is not None}
    if mask_of and not (query.wants_masks or masks.files):
        query.report.unread.append("masks")
    mask_of = masks.of_image or (mask_of if query.wants_masks else {})

    sources: dict[int, File] = {}
    folder = f"{beside.folder}/" * bool(beside.files)
    if "source" not in query.extra_fields:
        query.report.unread += filter(None, [head or folder])
    elif head:
        sources = {i: in_tables.get(paths[i], "no table lists it") for i in images}
    elif folder:
        beside.check_names(paths)
        sources = {
            i: beside.of_image.get(i, f"`{folder}` has no file of that name") for i in images
        }
    unpaired = masks.files.difference(masks.of_image.values())
    unpaired |= beside.files.difference(sources.values()) if sources else set()
    return Examples(images, tables, mask_of, sources, unpaired)


class _Beside(NamedTuple):
    """The files in the folders of one name beside an `images/`, and the one for each image."""

    folder: str
    files: set[int]
    of_image: dict[int, int]

    def check_names(self, paths: Sequence[str]) -> None:
        if self.files and not self.of_image:
            raise UserError(
                f"No file in `images/` has the name of one in `{self.folder}/`, such as "
                f"{paths[min(self.files)]}. Name each {self.folder[:-1]} as its image; only the "
                "ending may differ."
            )


def _beside_images(
    folder: str, paths: Sequence[str], files: Sequence[int], beside: str = "images"
) -> _Beside:
    def below(name: str) -> dict[int, tuple[str, str]]:
        pieces = ((i, f"/{paths[i]}".partition(f"/{name}/")) for i in files)
        return {i: (top, rest) for i, (top, found, rest) in pieces if found}

    partners = below(folder)
    images = below(beside) if partners else {}
    parents = {parent for parent, _ in images.values()}
    partners = {
        i: place for i, place in partners.items() if place[0] in parents and i not in images
    }
    pairs: dict[int, int] = {}
    for form in stem, _bare, lambda path: stem(path).removesuffix("_0000"):  # nnU-Net's.
        by_place = {(top, form(rest)): i for i, (top, rest) in partners.items()}
        places = ((i, (top, form(rest))) for i, (top, rest) in images.items())
        pairs = pairs or {i: by_place[place] for i, place in places if place in by_place}
    return _Beside(folder, set(partners), pairs)


def _bare(path: str) -> str:
    """Gives `images/7.jpg`, `masks/7.png` and `7_mask.png` the same name."""
    tokens = map(str.lower, _TOKEN.findall(stem(path)))
    return " ".join(token for token in tokens if token not in _ROLE_WORDS)


def _named_like_masks(tree: Tree, images: Sequence[int], query: Query) -> dict[int, int | None]:
    """Returns each file such as `7_mask.png` beside `7.png`, with its image if that is known."""
    top = shared_depth(tree.paths_of(images))
    paths = [path.split("/", top)[-1] for path in tree.paths]
    by_word: dict[str, list[int]] = {}
    for i in (i for i in images if _MAY_BE_MASK.search(paths[i])):
        for word in splits.MASK_WORDS.intersection(splits.words(stem(paths[i]))):
            by_word.setdefault(word, []).append(i)
    # A word that is in every path, as in `with_mask/` and `without_mask/`, marks nothing.
    groups = {word: group for word, group in sorted(by_word.items()) if len(group) < len(images)}
    marked = {i for group in groups.values() for i in group}
    plain = [i for i in images if i not in marked]
    found = _twins(tree, paths, plain, query)
    by_name = (
        {tree.within(i, _bare(paths[i])): i for i in plain if i not in found} if groups else {}
    )
    for word, group in groups.items() if plain else ():
        partners = {i: by_name.get(tree.within(i, _bare(paths[i]))) for i in group}
        clear = {
            i: image
            for i, image in partners.items()
            if image is not None and _is_clear(paths[i], paths[image], word)
        }
        are_all_masks = 2 * len(clear) >= len(group) or _look_like_masks(tree, group, plain)
        masks = partners if are_all_masks else clear
        found |= dict.fromkeys(masks) if word == "depth" else masks  # Depths are not ids.
    return found


def _is_clear(mask: str, image: str, word: str) -> bool:
    """`face_mask/` may be a class beside `face/`, but `labels/` is none beside `images/`."""
    folders = set(image.split("/")[:-1]) - set(mask.split("/"))
    words = {word for folder in folders for word in splits.words(folder)}
    return word in splits.words(posixpath.basename(mask)) or not words.isdisjoint(
        splits.IMAGE_WORDS | splits.SPLIT_NAMES
    )


def _twins(
    tree: Tree, paths: Sequence[str], images: Sequence[int], query: Query
) -> dict[int, int | None]:
    """Finds the masks among files such as `7.png` beside `7.jpg`."""
    photos = {
        tree.within(i, stem(paths[i])): i for i in images if suffix(paths[i]) in ("jpg", "jpeg")
    }
    others = (i for i in images if suffix(paths[i]) not in ("jpg", "jpeg"))
    twins = {i: photos[name] for i in others if (name := tree.within(i, stem(paths[i]))) in photos}
    if twins and _look_like_masks(tree, list(twins), list(twins.values())):
        return dict(twins)
    if 4 * len(twins) > len(images):
        twin, photo = next(iter(twins.items()))
        raise UserError(
            f"Most images of {query.name} come in pairs, such as {paths[photo]} and {paths[twin]}. "
            f"If the second are masks, put them in `masks/` beside `images/`. {_KEEP_ALL}."
        )
    return {}


def _look_like_masks(tree: Tree, candidates: Sequence[int], images: Sequence[int]) -> bool:
    """Masks have a few colours, and far fewer than their images."""

    def colours(files: Sequence[int]) -> list[int]:
        counts = []
        for n in stratified(min(len(files), 8), len(files)):
            with contextlib.suppress(Exception):  # The check of the images names a damaged one.
                found = decoding.decode(tree.read(files[n], None)).getcolors(4 * _MAX_COLOURS)
                counts.append(len(found) if found else 4 * _MAX_COLOURS)
        return counts or [0]

    most = max(colours(candidates))
    return 2 <= most <= _MAX_COLOURS and 4 * most <= statistics.median(colours(images))


def _in_other_columns(
    tables: Sequence[Table], files: Mapping[str, int], query: Query
) -> dict[int, int | None]:
    """Returns the files that go with a row's image. Those in a column of masks have that image."""
    found: dict[int, int | None] = {}
    for table in tables:
        columns = table.filled_columns() - {table.column(*metadata.source_heads(query))}
        for n in filter(table.names_files, sorted(columns)):
            head = table.header[n] if n < len(table.header) else ""
            are_masks = splits.names_masks(head)
            for _, cells in table.rows():
                image, other = (table.finder.find(cells[at]) for at in (table.name_at, n))
                if len(image) == len(other) == 1 and image != other:
                    found[files[other[0]]] = files[image[0]] if are_masks else None
    return found


def _source_column(
    tables: Sequence[Table], files: Mapping[str, int], query: Query
) -> tuple[str, dict[str, File]]:
    """Returns the name of the tables' column of paired images, and each image's file in it."""
    heads, is_read = metadata.source_heads(query), "source" in query.extra_fields
    if query.all_images and not is_read and not query.vector_columns:
        tables = [table for table in tables if metadata.is_standard(table.path)]
    having = metadata.having(tables, [*heads, *query.vector_columns])
    head, found = "", dict[str, File]()
    for table in having or tables:
        if (column := table.column(*heads)) is None:
            if query.source_column:
                raise table.lacks(heads[0])
            continue
        table.read.add(column)
        anywhere = ImageFinder(table.finder.folder, sorted(files))
        for place, image, cells in table.image_rows():
            head, paired = table.header[column], _source(cells[column], image, anywhere, files)
            paired = f"{place} names {paired}" if isinstance(paired, str) else paired
            if found.setdefault(image, paired) != paired and is_read:
                raise metadata.conflict(place, image)
    return head, found


def _source(cell: str, image: str, anywhere: ImageFinder, files: Mapping[str, int]) -> File:
    folder, name = anywhere.folder, cell.replace("\\", "/")
    if (path := posixpath.normpath(posixpath.join(folder, name))) in files:
        return files[path]
    # A missing `edges/7.png` must not be taken for the `7.png` beside the table.
    near = [p for p in anywhere.find(cell) if "/" not in name or posixpath.dirname(p) != folder]
    if len(near := [p for p in near if p != image]) == 1:
        return files[near[0]]
    cause = "could be several files" if near else "is not there"
    return f"{cell!r}, which {cause}" if cell else "none"
