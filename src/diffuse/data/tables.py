"""Reads a table of file names, labels and other columns, however a spreadsheet has saved it."""

import collections
import csv
import dataclasses
import itertools
import json
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

from diffuse.data import account, classes, decoding, splits
from diffuse.data.classes import Label
from diffuse.data.tree import ImageFinder, suffix
from diffuse.errors import UserError

CAPTION_HEADS = ("text", "caption", "prompt", "description", "additionalfeature")
_FILE_HEADS = ("filename", "file", "filepath", "path", "image", "imagepath", "img", "target")
_PICTURE_SUFFIXES = decoding.IMAGE_SUFFIXES | {"npy"}
_CONTROLNET_HEADS = {"source": "conditioning_image", "target": "image", "prompt": "text"}
_INVISIBLE = re.compile("[\0\u200b\ufeff]")
_LINE = re.compile(r"[^\r\n]*(?:\r\n?|\n)|[^\r\n]+")
_ROWS_TO_JUDGE_BY = 1000

Row = tuple[int, list[str]]
"""A line number, and the cells on that line."""


@dataclasses.dataclass(frozen=True)
class Table:
    """A table's text, and what was made out of it. Rows are parsed anew at each pass.

    Attributes:
        delimiter: Empty for JSON lines.
        keys: The header as it is written.
        rows: Yields those below the header, padded to one width.
        name_at: The column that names the images.
        first: The first row that names one that is there.
        read: The columns that something has taken.
    """

    path: str
    text: str
    delimiter: str
    header: list[str]
    keys: list[str]
    rows: Callable[[], Iterator[Row]]
    name_at: int
    first: int
    finder: ImageFinder
    read: set[int] = dataclasses.field(default_factory=set)

    def cells(self, column: int) -> Iterator[str]:
        return (cells[column] for _, cells in itertools.islice(self.rows(), self.first, None))

    def filled_columns(self) -> set[int]:
        """Returns those with a cell below the header, but for the images' own."""
        rows = itertools.islice(self.rows(), self.first, None)
        return {n for _, cells in rows for n, cell in enumerate(cells) if cell} - {self.name_at}

    def names_files(self, column: int) -> bool:
        cells = itertools.islice(filter(None, self.cells(column)), 20)
        return any(suffix(cell) in _PICTURE_SUFFIXES for cell in cells)

    def image_rows(self) -> Iterator[tuple[str, str, list[str]]]:
        """Yields the place, image and cells of each row whose image is there."""
        for line, cells in self.rows():
            place = f"{self.path}, line {line}"
            if image := self.finder.one(cells[self.name_at], place):
                yield place, image, cells

    def absent(self) -> list[str]:
        """Returns the file names that it lists in vain."""
        names = (cells[self.name_at] for _, cells in self.rows())
        return [n for n in names if suffix(n) in _PICTURE_SUFFIXES and not self.finder.find(n)]

    def column(self, *names: str) -> int | None:
        """Finds a column by any of its names: as written, or else by its letters and digits."""
        for spell in (str, word):
            wanted = set(map(spell, names)) - {""}
            found = [n for n, head in enumerate(self.header) if spell(head) in wanted]
            if len(found) > 1:
                raise UserError(f"{self.path} has two columns like {names[0]!r}. Rename one.")
            if found:
                return found[0]
        return None

    def first_column(self, names: Iterable[str]) -> int | None:
        """Finds the column of the first name that has one."""
        return next((n for n in map(self.column, names) if n is not None), None)

    def lacks(self, column: str) -> UserError:
        heads = account.some(list(filter(None, self.header)), 20)
        has = f"Its columns are {heads}" if heads else "Give it a header row"
        return UserError(f"{self.path} has no column {column!r}. {has}.")

    def overflow(self) -> str | None:
        """Tells of the first row of an image that has more cells than the header."""
        for line, cells in self.rows() if self.header else ():
            if any(cells[len(self.header) :]) and self.finder.find(cells[self.name_at]):
                return (
                    f"{self.path}, line {line} has more cells than the header. Quote those with "
                    "commas."
                )
        return None


def parse(text: str, path: str, finder: ImageFinder, reserved: Collection[str]) -> Table | None:
    """Returns `None` if it names no image. Columns with `reserved` names hold something else.

    The table is found by the cells that name images, so titles and footers do not matter. CleverCSV
    and `csv.Sniffer` see only the text, and often misjudge the delimiter where there is no header.
    """
    words, find = set(map(word, reserved)) - {""}, finder.find
    known = {*classes.COLUMNS, *CAPTION_HEADS, *words}

    def file_column(rows: list[Row], narrowest: int) -> tuple[int, int]:
        # Counting each name once tells files called 0 to 9 from labels called the same.
        cells = sorted(
            {cell for _, row in rows if len(row) >= narrowest for cell in enumerate(row)}
        )
        found = [(n, cell) for n, cell in cells if cell and find(cell)]
        heads = {(n, word(cell)) for n, cell in set(cells) - set(found)}
        with_endings = {n for n, cell in found if suffix(cell) in _PICTURE_SUFFIXES}
        others = {n for n, head in heads if head in words}
        others |= {n for n, head in heads if head in classes.COLUMNS} - with_endings
        masks = {n for n, head in heads if head in splits.MASK_WORDS}
        named = {n for n, head in heads if head in _FILE_HEADS} & with_endings
        counts = collections.Counter(n for n, _ in found if n not in others)

        def rank(n: int) -> tuple[bool, bool, int, bool]:
            return n not in masks & with_endings, n in named, counts[n], n in with_endings

        column = max(counts, key=rank, default=0)
        return column, counts[column]

    def fit(rows: list[Row]) -> tuple[int, int]:
        # Cut at its decimal commas, `7.png;0,7` also names an image, but no header fits that.
        count = file_column(rows, 2)[1]
        heads = {word(cell) for _, row in rows[:20] if len(row) > 1 for cell in row}
        return count and len(heads & {"filename", *known}), count

    is_json = suffix(path) in ("jsonl", "json", "parquet")
    heads = _json_heads(text, path) if is_json else {}

    def all_rows(delimiter: str) -> Iterator[Row]:
        return _split(text, delimiter, path) if delimiter else _json_rows(text, path, heads)

    delimiters = [""] if is_json else ",;\t|" + " " * (suffix(path) == "txt")
    readings = ((d, list(itertools.islice(all_rows(d), _ROWS_TO_JUDGE_BY))) for d in delimiters)
    delimiter, rows = max(readings, key=lambda reading: fit(reading[1]))
    name_at, count = max(file_column(rows, 2), file_column(rows, 1), key=lambda found: found[1] > 0)
    if not count:
        return None
    width = len(heads) or max(len(cells) for _, cells in _raw_rows(text, delimiter, path))
    first = next(n for n, (_, row) in enumerate(rows) if row[name_at:] and find(row[name_at]))
    keys, start = _header(rows[:first], {*known, "split"})
    is_controlnet = keys[name_at : name_at + 1] == ["target"] and "source" in keys
    header = [_CONTROLNET_HEADS.get(key, key) for key in keys] if is_controlnet else keys

    def padded_rows() -> Iterator[Row]:
        for line, cells in itertools.islice(all_rows(delimiter), start, None):
            if not keys or cells[: len(keys)] != keys:  # Joined tables repeat their header.
                yield line, cells + [""] * (width - len(cells))

    return Table(path, text, delimiter, header, keys, padded_rows, name_at, first - start, finder)


def json_records(text: str, path: str) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yields each object with its line number."""
    for line, content in enumerate(_LINE.finditer(text), 1):
        try:
            record = {**json.loads(content[0].strip() or "{}")}
        except (TypeError, ValueError) as error:
            raise UserError(f"{path}, line {line} is not a JSON object. Repair it.") from error
        if record:
            yield line, record


def json_cell(value: object) -> str:
    """Lists and objects become empty cells, but for the hub's `{"bytes": null, "path": …}`."""
    value = value.get("path") if isinstance(value, dict) else value
    return clean(str(value)) if isinstance(value, Label) else ""


def _json_heads(text: str, path: str) -> dict[str, bool]:
    """Returns the keys, and whether each ever holds a list of several values."""
    heads: dict[str, bool] = {}
    for _, record in json_records(text, path):
        for key, value in record.items():
            heads[key] = heads.get(key, False) or (isinstance(value, list) and len(value) > 1)
    return heads


def _json_rows(text: str, path: str, heads: dict[str, bool]) -> Iterator[Row]:
    """Gives the rows that the same table has as CSV."""

    def cell(value: object, has_lists: bool) -> str:
        is_wrapped = isinstance(value, list) and value and not has_lists
        return json_cell(value[0] if is_wrapped else value)  # type: ignore[index]

    yield 0, list(heads)
    for line, record in json_records(text, path):
        yield line, [cell(record.get(head), has_lists) for head, has_lists in heads.items()]


def _raw_rows(text: str, delimiter: str, path: str) -> Iterator[Row]:
    lines = (line[0] for line in _LINE.finditer(text))  # StringIO would take 4 bytes a letter.
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    try:
        for cells in reader:
            yield reader.line_num, cells
    except csv.Error as error:
        raise UserError(f"{path}, line {reader.line_num}: {error}. Check its quotes.") from error


def _split(text: str, delimiter: str, path: str) -> Iterator[Row]:
    rows = ((line, list(map(clean, cells))) for line, cells in _raw_rows(text, delimiter, path))
    return ((line, cells) for line, cells in rows if any(cells))


def clean(cell: str) -> str:
    return _INVISIBLE.sub("", cell).replace("\xa0", " ").strip()


def word(cell: str) -> str:
    return re.sub(r"[\W_]", "", cell.casefold())


def _header(rows: list[Row], known: Collection[str]) -> tuple[list[str], int]:
    """Picks the header from the rows above the first image. Also returns where the data starts."""
    wide = [(n, cells) for n, (_, cells) in enumerate(rows) if sum(map(bool, cells)) > 1]
    for n, cells in reversed(wide):
        if any(word(cell) in known for cell in cells):
            return cells, n + 1
    return (wide[-1][1] if wide else []), len(rows)
