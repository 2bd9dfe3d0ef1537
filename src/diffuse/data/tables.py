"""Reads a table of file names and labels, however a spreadsheet has saved it."""

import collections
import csv
import io
import posixpath
import re
import unicodedata
from collections.abc import Callable
from typing import Any

from diffuse.errors import UserError
from diffuse.progress import say

_LABEL_HEADS = ("label", "labels", "class", "classname", "labelname", "category", "target", "cls")
_CAPTION_HEADS = ("text", "caption", "prompt", "description", "additionalfeature")
_NO_VALUE = re.compile(r"|n/a|nan|null|#n/a|#[a-z/0]+[!?]", re.IGNORECASE)

Row = tuple[int, list[str]]
"""A line number, and the cells on that line."""


def read_table(
    text: str, path: str, find: Callable[[str], list[str]]
) -> list[tuple[str, str, Any]] | None:
    """Returns each row's place, file name and label, or `None` for a table without labels.

    The table is found by the cells that name images, so titles and footers do not matter.
    """

    def file_column(rows: list[Row]) -> tuple[int, int]:
        # Counting each name once tells files called 0 to 9 from labels called the same.
        names = {
            (column, cell)
            for _, cells in rows[:1000]
            for column, cell in enumerate(cells)
            if len(cells) > 1 and cell and find(cell)
        }
        counts = collections.Counter(column for column, _ in names)
        return max(((count, -column) for column, count in counts.items()), default=(0, 0))

    rows = max((_split(text, delimiter, path) for delimiter in ",;\t|"), key=file_column)
    count, name_at = file_column(rows)
    name_at = -name_at
    if not count:
        if _is_optional(path):
            say(f"warning: {path} gives no labels for these images, so it is passed over.")
            return None
        raise names_nothing(path)
    rows = [(line, cells) for line, cells in rows if len(cells) > name_at]
    first = next(n for n, (_, cells) in enumerate(rows) if find(cells[name_at]))
    header, start = _header(rows[:first])
    label_at = _label_column(header, rows[first:], name_at, path)
    if label_at is None:
        return None
    return [
        (f"line {line}", cells[name_at], _plain_number(cells[label_at]))
        for line, cells in rows[start:]
        if len(cells) > label_at
        and cells[name_at]
        and not _NO_VALUE.fullmatch(cells[label_at])
        and cells != header
    ]


def _split(text: str, delimiter: str, path: str) -> list[Row]:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    try:
        rows = [(reader.line_num, [_clean(cell) for cell in cells]) for cells in reader]
    except csv.Error as error:
        raise UserError(f"{path}, line {reader.line_num}: {error}. Check its quotes.") from error
    return [(line, cells) for line, cells in rows if any(cells)]


def _clean(cell: str) -> str:
    return cell.replace("\u200b", "").replace("\ufeff", "").replace("\xa0", " ").strip()


def _plain_number(label: str) -> str:
    """Undoes a spreadsheet's number formats: `2.0`, `2,00` and `2E+00` are all `2`."""
    number = unicodedata.normalize("NFKC", label)
    if re.fullmatch(r"[0-9]+[.,]0{1,2}|[0-9](\.[0-9]+)?[eE]\+0?[0-9]", number):
        value = float(number.replace(",", "."))
        return str(int(value)) if value.is_integer() else label
    return number if number.isdecimal() else label


def _word(cell: str) -> str:
    return re.sub(r"[\W_]", "", cell.casefold())


def _header(rows: list[Row]) -> tuple[list[str], int]:
    """Picks the header from the rows above the first image. Also returns where the data starts."""
    wide = [(n, cells) for n, (_, cells) in enumerate(rows) if sum(map(bool, cells)) > 1]
    for n, cells in reversed(wide):
        if any(_word(cell) in _LABEL_HEADS + _CAPTION_HEADS for cell in cells):
            return cells, n + 1
    return (wide[-1][1] if wide else []), len(rows)


def _label_column(header: list[str], rows: list[Row], name_at: int, path: str) -> int | None:
    heads = [_word(cell) for cell in header]
    for head in _LABEL_HEADS:
        if head in heads and heads.index(head) != name_at:
            return heads.index(head)
    others = {column for _, cells in rows for column, cell in enumerate(cells) if cell}
    others -= {name_at}
    if _is_optional(path):
        others -= {column for column, head in enumerate(heads) if head in _CAPTION_HEADS}
    if len(others) == 1:
        column = others.pop()
        if column < len(header):
            say(f"The labels are the column {header[column]!r} of {path}.")
        return column
    if _is_optional(path):
        say(f"warning: {path} has no column named 'label', so it is passed over.")
        return None
    raise UserError(f"It is unclear which column of {path} holds the labels. Name it 'label'.")


def _is_optional(path: str) -> bool:
    """A `metadata.csv` often holds captions or licences, and no labels."""
    return posixpath.basename(path).lower() == "metadata.csv"


def names_nothing(path: str) -> UserError:
    return UserError(
        f"{path} names none of the images. Each row needs an image's path, relative to that "
        "file, and its label."
    )
