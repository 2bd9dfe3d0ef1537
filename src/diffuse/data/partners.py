"""Finds what goes with each image in a tree of files: its mask, paired image and vector."""

import dataclasses
import posixpath
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from diffuse.data import account, tables
from diffuse.data.dataset import SOURCE_COLUMN, Query
from diffuse.data.label_files import ImageFinder
from diffuse.data.numerals import NumberReader
from diffuse.errors import UserError


class Beside(NamedTuple):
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


def beside_images(folder: str, paths: Sequence[str], files: Sequence[int]) -> Beside:
    def below(name: str) -> dict[int, tuple[str, str]]:
        pieces = ((i, f"/{paths[i]}".partition(f"/{name}/")) for i in files)
        return {i: (top, posixpath.splitext(rest)[0]) for i, (top, found, rest) in pieces if found}

    own = below(folder)
    images = below("images") if own else {}
    parents = {parent for parent, _ in images.values()}
    own = {i: place for i, place in own.items() if place[0] in parents and i not in images}
    by_place = {place: i for i, place in own.items()}
    return Beside(folder, set(own), {i: by_place[at] for i, at in images.items() if at in by_place})


@dataclasses.dataclass
class Columns:
    """What tables say of each image, by its path. Text in place of a value says what is wrong.

    Attributes:
        source_head: The name of the column of paired images, if a table has one.
    """

    source_head: str = ""
    sources: dict[str, int | str] = dataclasses.field(default_factory=dict)
    vectors: dict[str, list[float] | str] = dataclasses.field(default_factory=dict)

    def vectors_of(self, images: Sequence[str], width: int) -> tuple[np.ndarray, dict[int, str]]:
        """Also returns, by row, why there is none."""
        rows = [self.vectors.get(path, f"No table gives {path} a vector.") for path in images]
        faults = {n: row for n, row in enumerate(rows) if isinstance(row, str)}
        filled = [[0.0] * width if isinstance(row, str) else row for row in rows]
        return np.array(filled, np.float32), faults


def source_heads(query: Query) -> tuple[str, str]:
    """Hugging Face's image folders add `_file_name` to the name of a column of images."""
    name = query.source_column or SOURCE_COLUMN
    return name, f"{name}_file_name"


def read_columns(
    texts: Mapping[str, str], images: Collection[str], files: Mapping[str, int], query: Query
) -> Columns:
    """Reads the tables. `files` are all the pictures, of which `images` may be examples."""
    names = (*source_heads(query), *query.vector_columns)
    is_named, parsed = query.source_column or query.vector_columns, []
    for path, text in texts.items():
        if not path.lower().endswith(".json") and (is_named or tables.may_have(text, names[0])):
            finder = ImageFinder(posixpath.dirname(path), sorted(images))
            if table := tables.parse(text, path, finder.find, names):
                parsed.append((table, finder))
    # A table of labels may lie beside the one with these columns.
    having = [pair for pair in parsed if any(pair[0].column(name) is not None for name in names)]
    found = Columns()
    for table, finder in having or parsed:
        _read_table(table, finder, files, query, found)
    return found


def _read_table(
    table: tables.Table, finder: ImageFinder, files: Mapping[str, int], query: Query, found: Columns
) -> None:
    def required(*names: str) -> int:
        if (column := table.column(*names)) is None:
            raise table.lacks(names[0])
        return column

    source_at = (required if query.source_column else table.column)(*source_heads(query))
    vector_at = [required(name) for name in query.vector_columns]
    if vector_at and (message := table.overflow(finder.find)):
        raise UserError(message)  # An unquoted decimal comma splits a number in two.
    rows, absent = [], []
    for line, cells in table.rows():
        place = f"{table.path}, line {line}"
        if image := finder.one(cells[table.name_at], place):
            rows.append((place, image, cells))
        elif posixpath.splitext(cells[table.name_at])[1]:
            absent.append(cells[table.name_at])
    if absent:
        account.warn(f"{table.path} lists {len(absent)} that are not there, such as {absent[0]!r}.")
    numbers = NumberReader((cells[n] for *_, cells in rows for n in vector_at), table.delimiter)
    folder = posixpath.dirname(table.path)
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
