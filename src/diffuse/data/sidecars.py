"""Finds what goes with each image in a tree of files: its mask, paired image and vector."""

import dataclasses
import posixpath
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from diffuse.data import account, captions, mask_names, splits, table_files
from diffuse.data.dataset import SOURCE_COLUMN, Query
from diffuse.data.numerals import NumberReader
from diffuse.data.tables import Table
from diffuse.data.tree import ImageFinder, Tree, stem
from diffuse.errors import UserError
from diffuse.utils.progress import warn


class _Beside(NamedTuple):
    """The files of each folder of one name that lies beside an `images/`, and whose they are."""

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


def _beside_images(folder: str, paths: Sequence[str], files: Sequence[int]) -> _Beside:
    def below(name: str) -> dict[int, tuple[str, str]]:
        pieces = ((i, f"/{paths[i]}".partition(f"/{name}/")) for i in files)
        return {i: (top, rest) for i, (top, found, rest) in pieces if found}

    own = below(folder)
    images = below("images") if own else {}
    parents = {parent for parent, _ in images.values()}
    own = {i: place for i, place in own.items() if place[0] in parents and i not in images}
    pairs: dict[int, int] = {}
    for form in stem, mask_names.bare:
        by_place = {(top, form(rest)): i for i, (top, rest) in own.items()}
        places = ((i, (top, form(rest))) for i, (top, rest) in images.items())
        pairs = pairs or {i: by_place[place] for i, place in places if place in by_place}
    return _Beside(folder, set(own), pairs)


@dataclasses.dataclass
class Columns:
    """What tables say of each image, by its path. Text in place of a value says what is wrong.

    Attributes:
        source_head: The name of the column of paired images, if a table has one.
    """

    source_head: str = ""
    sources: dict[str, int | str] = dataclasses.field(default_factory=dict)
    vectors: dict[str, list[float] | str] = dataclasses.field(default_factory=dict)
    custom: dict[str, dict[str, float | str]] = dataclasses.field(default_factory=dict)

    def numbers_of(self, field: str, images: Sequence[str]) -> tuple[np.ndarray, dict[int, str]]:
        rows = [self.custom[field].get(p, f"No table gives {p} a {field}.") for p in images]
        faults = {n: row for n, row in enumerate(rows) if isinstance(row, str)}
        return np.array([0.0 if isinstance(row, str) else row for row in rows]), faults

    def vectors_of(self, images: Sequence[str], width: int) -> tuple[np.ndarray, dict[int, str]]:
        """Also returns, by row, why there is none."""
        rows = [self.vectors.get(path, f"No table gives {path} a vector.") for path in images]
        faults = {n: row for n, row in enumerate(rows) if isinstance(row, str)}
        filled = [[0.0] * width if isinstance(row, str) else row for row in rows]
        return np.array(filled, np.float32), faults


class Partners(NamedTuple):
    """The pictures that are examples, and by example its mask and its source or why it has none.

    `unpaired` are the masks and sources that no example has.
    """

    images: list[int]
    tables: list[Table]
    masks: dict[int, int]
    sources: dict[int, int | str]
    columns: Columns
    unpaired: set[int]


def find(
    tree: Tree, paths: Sequence[str], pictures: list[int], others: Sequence[int], query: Query
) -> Partners:
    masks = _beside_images("masks", paths, pictures)
    masks.check_names(paths)
    images = [i for i in pictures if i not in masks.files]
    beside = _beside_images("sources", paths, images)
    if not beside.files and not query.all_images:
        beside = _beside_images(f"{SOURCE_COLUMN}s", paths, images)
    images = [i for i in images if i not in beside.files]

    candidates = {paths[i]: i for i in others if table_files.may_be_table(paths[i])}
    if loose := {stem(path): path for path in candidates if not table_files.is_standard(path)}:
        for path in filter(None, (loose.get(stem(paths[i])) for i in pictures)):
            candidates.pop(path, None)  # It belongs to one image.
    reserved = (
        *_source_heads(query),
        *query.vector_columns,
        *query.custom_fields,
        *captions.keys(query),
    )
    tables = table_files.read_all(tree, candidates, [paths[i] for i in images], reserved, query)
    by_path = {paths[i]: i for i in pictures} if tables else {}
    named = {} if query.all_images else mask_names.find(tree, paths, images, query)
    named |= {} if query.all_images else _in_other_columns(tables, by_path, query)
    if named:
        # A file that has a row of its own is an example, whatever it is called.
        rows = (t.finder.find(cell) for t in tables for cell in t.cells(t.name_at))
        listed = {by_path[matches[0]] for matches in rows if len(matches) == 1}
        named = {i: image for i, image in named.items() if i not in listed}
        images = [i for i in images if i not in named]
        tables = table_files.among(tables, [paths[i] for i in images])
    columns = _read_columns(tables, by_path, query)
    # In a sequence, each frame is an example and also the source of the next.
    listed = set(columns.sources.values())  # type: ignore[arg-type]
    images = [i for i in images if i not in listed or paths[i] in columns.sources]
    if aside := [i for i in named if i not in listed and i not in masks.files | beside.files]:
        warn(
            f"Took {account.counted(len(aside), 'image')} of {query.name} for masks or partners "
            f"of others, such as {paths[aside[0]]}. {mask_names.KEEP_ALL}."
        )
    mask_of = {image: i for i, image in reversed(named.items()) if image is not None}
    if mask_of and not (query.wants_masks or masks.files):
        query.account.unread.append("masks")
    sources = _sources(paths, images, beside, columns, query)
    unpaired = masks.files.difference(masks.of_image.values())
    unpaired |= beside.files.difference(sources.values()) if sources else set()
    mask_of = masks.of_image or (mask_of if query.wants_masks else {})
    return Partners(images, tables, mask_of, sources, columns, unpaired)


def _sources(
    paths: Sequence[str], images: list[int], beside: _Beside, columns: Columns, query: Query
) -> dict[int, int | str]:
    """Returns each image's source or why it has none, if they are there and asked for."""
    folder = f"{beside.folder}/" * bool(beside.files)
    if "source" not in query.extra_fields:
        query.account.unread += filter(None, [columns.source_head or folder])
    elif columns.source_head:
        return {i: columns.sources.get(paths[i], "no table lists it") for i in images}
    elif beside.files:
        beside.check_names(paths)
        return {i: beside.of_image.get(i, f"`{folder}` has no file of that name") for i in images}
    return {}


def _source_heads(query: Query) -> tuple[str, str]:
    """Hugging Face's image folders add `_file_name` to the name of a column of images."""
    name = query.source_column or SOURCE_COLUMN
    return name, f"{name}_file_name"


def _in_other_columns(
    tables: Sequence[Table], files: Mapping[str, int], query: Query
) -> dict[int, int | None]:
    """Returns the files that go with a row's image. Those in a column of masks have that image."""
    found: dict[int, int | None] = {}
    for table in tables:
        columns = table.filled_columns() - {table.column(*_source_heads(query))}
        for n in filter(table.names_files, sorted(columns)):
            head = table.header[n] if n < len(table.header) else ""
            are_masks = not (splits.MASK_WORDS - {"depth"}).isdisjoint(splits.words(head))
            for _, cells in table.rows():
                own, other = (table.finder.find(cells[at]) for at in (table.name_at, n))
                if len(own) == len(other) == 1 and own != other:
                    found[files[other[0]]] = files[own[0]] if are_masks else None
    return found


def _read_columns(tables: Sequence[Table], files: Mapping[str, int], query: Query) -> Columns:
    """`files` are all the pictures, by path."""
    names, all_tables = (*_source_heads(query), *query.vector_columns), tables
    if query.all_images and "source" not in query.extra_fields and not query.vector_columns:
        tables = [table for table in tables if table_files.is_standard(table.path)]
    # A table of labels may lie beside the one with these columns.
    having = [table for table in tables if any(table.column(name) is not None for name in names)]
    standard = [table for table in having if table_files.is_standard(table.path)]
    found = Columns()
    for table in (
        standard or having or (tables if query.source_column or query.vector_columns else ())
    ):
        _read_table(table, files, query, found)
    for field in query.custom_fields:
        for table in all_tables:
            if (column := table.column(field)) is not None:
                _read_numbers(table, column, found.custom.setdefault(field, {}))
    return found


def _read_numbers(table: Table, column: int, found: dict[str, float | str]) -> None:
    if message := table.overflow():
        raise UserError(message)
    table.read.add(column)
    numbers = NumberReader(table.cells(column), table.delimiter)
    for place, image, cells in table.image_rows():
        try:
            value: float | str = numbers.read(cells[column])
        except ValueError as error:
            value = f"{place}: {table.header[column]} {error}."
        if found.setdefault(image, value) != value:
            raise UserError(f"{place} differs from an earlier row for {image}. Keep one of them.")


def _read_table(table: Table, files: Mapping[str, int], query: Query, found: Columns) -> None:
    def required(*names: str) -> int:
        if (column := table.column(*names)) is None:
            raise table.lacks(names[0])
        return column

    source_at = (required if query.source_column else table.column)(*_source_heads(query))
    vector_at = [required(name) for name in query.vector_columns]
    if vector_at and (message := table.overflow()):
        raise UserError(message)  # An unquoted decimal comma splits a number in two.
    table.read.update(n for n in (source_at, *vector_at) if n is not None)
    rows = list(table.image_rows())
    numbers = NumberReader((cells[n] for *_, cells in rows for n in vector_at), table.delimiter)
    folder = table.finder.folder
    anywhere = ImageFinder(folder, [] if source_at is None else sorted(files))

    def source(place: str, image: str, cell: str) -> int | str:
        path = posixpath.normpath(posixpath.join(folder, name := cell.replace("\\", "/")))
        if path in files:
            return files[path]
        # A missing `edges/7.png` must not be taken for the `7.png` beside the table.
        near = [p for p in anywhere.find(cell) if "/" not in name or posixpath.dirname(p) != folder]
        if len(near := [p for p in near if p != image]) == 1:
            return files[near[0]]
        cause = "could be several files" if near else "is not there"
        return f"{place} names {cell!r}, which {cause}" if cell else f"{place} names none"

    def vector(place: str, cells: list[str]) -> list[float] | str:
        values = []
        for n in vector_at:
            try:
                values.append(numbers.read(cells[n]))
            except ValueError as error:
                return f"{place}: {table.header[n]} {error}."
        return values

    for place, image, cells in rows:
        agrees = True
        if source_at is not None:
            found.source_head = table.header[source_at]
            paired = source(place, image, cells[source_at])
            agrees = found.sources.setdefault(image, paired) == paired
            agrees |= "source" not in query.extra_fields
        if vector_at:
            values = vector(place, cells)
            agrees &= found.vectors.setdefault(image, values) == values
        if not agrees:
            raise UserError(f"{place} differs from an earlier row for {image}. Keep one of them.")
