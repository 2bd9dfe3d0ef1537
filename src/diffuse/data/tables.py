"""Reads a table of file names, labels and other columns, however a spreadsheet has saved it."""

import collections
import csv
import dataclasses
import io
import json
import posixpath
import re
import unicodedata
from collections.abc import Callable, Collection

from diffuse.data import account, splits
from diffuse.data.classes import Label
from diffuse.errors import UserError
from diffuse.progress import say

_LABEL_HEADS = ("label", "labels", "class", "classname", "labelname", "category", "target", "cls")
_CAPTION_HEADS = ("text", "caption", "prompt", "description", "additionalfeature")
_NO_VALUE = re.compile(r"|n/a|nan|null|#n/a|#[a-z/0]+[!?]", re.IGNORECASE)

Row = tuple[int, list[str]]
"""A line number, and the cells on that line."""
Entry = tuple[str, str, Label]
"""A row's place, its file name and its label."""


@dataclasses.dataclass(frozen=True)
class Table:
    """The rows from the header on, padded to one width.

    Attributes:
        delimiter: Empty for JSON lines.
        name_at: The column that names the images.
        first: The first row that names one that is there.
    """

    path: str
    delimiter: str
    header: list[str]
    rows: list[Row]
    name_at: int
    first: int

    def column(self, *names: str) -> int | None:
        """Finds a column by any of its names: as written, or else by its letters and digits."""
        for spell in (str, _word):
            wanted = set(map(spell, names)) - {""}
            found = [n for n, head in enumerate(self.header) if spell(head) in wanted]
            if len(found) > 1:
                raise UserError(f"{self.path} has two columns like {names[0]!r}. Rename one.")
            if found:
                return found[0]
        return None

    def overflow(self, find: Callable[[str], list[str]]) -> str | None:
        """Tells of the first row of an image that has more cells than the header."""
        for line, cells in self.rows if self.header else ():
            if any(cells[len(self.header) :]) and find(cells[self.name_at]):
                return (
                    f"{self.path}, line {line} has more cells than the header. Quote those with "
                    "commas."
                )
        return None


def parse(
    text: str, path: str, find: Callable[[str], list[str]], reserved: Collection[str]
) -> Table | None:
    """Returns `None` if it names no image. Columns with `reserved` names hold something else.

    The table is found by the cells that name images, so titles and footers do not matter.
    """
    words = set(map(_word, reserved)) - {""}

    def file_column(rows: list[Row]) -> tuple[int, int]:
        # Counting each name once tells files called 0 to 9 from labels called the same.
        cells = {cell for _, row in rows[:1000] if len(row) > 1 for cell in enumerate(row)}
        others = {n for n, cell in cells if _word(cell) in words and not find(cell)}
        names = (n for n, cell in sorted(cells) if cell and n not in others and find(cell))
        counts = collections.Counter(names)
        return counts.most_common(1)[0] if counts else (0, 0)

    def fit(rows: list[Row]) -> tuple[int, int]:
        # Cut at its decimal commas, `7.png;0,7` also names an image, but no header fits that.
        count, heads = file_column(rows)[1], {"filename", *_LABEL_HEADS, *words}
        found = {_word(cell) for _, row in rows[:20] if len(row) > 1 for cell in row} & heads
        return count and len(found), count

    readings = ((delimiter, _split(text, delimiter, path)) for delimiter in ",;\t|")
    delimiter, rows = (
        ("", _json_lines(text, path))
        if _is_jsonl(path)
        else max(readings, key=lambda reading: fit(reading[1]))
    )
    name_at, count = file_column(rows)
    if not count:
        return None
    width = max(len(cells) for _, cells in rows)
    first = next(n for n, (_, row) in enumerate(rows) if row[name_at:] and find(row[name_at]))
    header, start = _header(rows[:first], {*_LABEL_HEADS, *_CAPTION_HEADS, *words})
    rows = [(line, cells + [""] * (width - len(cells))) for line, cells in rows[start:]]
    return Table(path, delimiter, header, rows, name_at, first - start)


def read_labels(
    text: str, path: str, find: Callable[[str], list[str]], reserved: Collection[str]
) -> list[Entry] | None:
    """Returns the rows, or `None` for a table without labels."""
    if (table := parse(text, path, find, reserved)) is None:
        if _is_optional(path):
            account.warn(f"{path} gives no labels for these images, so it is passed over.")
            return None
        raise names_nothing(path)
    header, name_at, rows = table.header, table.name_at, table.rows[table.first :]
    taken = {n for name in reserved if (n := table.column(name)) is not None}
    label_at = _label_column(header, rows, {name_at, *taken}, path)
    read = {name_at, label_at, *taken}
    unread = {n: head for n, head in enumerate(header) if head and n not in read}
    account.warn_of_unread("column", list(unread.values()), path)
    for n in (n for n, head in unread.items() if _word(head) in splits.COLUMN_NAMES):
        splits.warn_of_held_out((cells[n] for _, cells in rows), path)
    if label_at is None:
        return None
    if message := table.overflow(find):
        if _word(header[-1]) not in _CAPTION_HEADS:  # A comma in a last caption moves no label.
            raise UserError(message)
        account.warn(message)
    entries: list[Entry] = [
        (f"line {line}", cells[name_at], _plain_number(cells[label_at]))
        for line, cells in table.rows
        if cells[name_at] and not _NO_VALUE.fullmatch(cells[label_at])
        if cells[: len(header) or None] != header
    ]
    if not entries:
        account.warn(f"The label column of {path} is empty, so the images have no labels.")
    return entries


def may_have(text: str, column: str) -> bool:
    """A quick test, which spares most tables a second reading."""
    return _word(column) in _word(text[: 2**16])


def _json_lines(text: str, path: str) -> list[Row]:
    """Gives the rows that the same table has as CSV. Lists and objects become empty cells."""
    records = {}
    for line, content in enumerate(text.split("\n"), 1):
        try:
            records[line] = {**json.loads(content.strip() or "{}")}
        except (TypeError, ValueError) as error:
            raise UserError(f"{path}, line {line} is not a JSON object. Repair it.") from error
    heads = list(dict.fromkeys(key for record in records.values() for key in record))
    cells = ((line, map(record.get, heads)) for line, record in records.items() if record)
    rows = [(n, [_clean(str(v)) if isinstance(v, Label) else "" for v in row]) for n, row in cells]
    return [(0, heads), *rows]


def _split(text: str, delimiter: str, path: str) -> list[Row]:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    try:
        rows = [(reader.line_num, [_clean(cell) for cell in cells]) for cells in reader]
    except csv.Error as error:
        raise UserError(f"{path}, line {reader.line_num}: {error}. Check its quotes.") from error
    return [(line, cells) for line, cells in rows if any(cells)]


def _clean(cell: str) -> str:
    return re.sub("[\0\u200b\ufeff]", "", cell).replace("\xa0", " ").strip()


def _plain_number(label: str) -> str:
    """Undoes a spreadsheet's number formats: `2.0`, `2,00` and `2E+00` are all `2`."""
    number = unicodedata.normalize("NFKC", label)
    if re.fullmatch(r"[0-9]+[.,]0{1,2}|[0-9](\.[0-9]+)?[eE]\+0?[0-9]", number):
        value = float(number.replace(",", "."))
        return str(int(value)) if value.is_integer() else label
    return number if number.isdecimal() else label


def _word(cell: str) -> str:
    return re.sub(r"[\W_]", "", cell.casefold())


def _header(rows: list[Row], known: Collection[str]) -> tuple[list[str], int]:
    """Picks the header from the rows above the first image. Also returns where the data starts."""
    wide = [(n, cells) for n, (_, cells) in enumerate(rows) if sum(map(bool, cells)) > 1]
    for n, cells in reversed(wide):
        if any(_word(cell) in known for cell in cells):
            return cells, n + 1
    return (wide[-1][1] if wide else []), len(rows)


def _label_column(header: list[str], rows: list[Row], taken: set[int], path: str) -> int | None:
    heads = [_word(cell) for cell in header]
    for head in _LABEL_HEADS:
        if head in heads and heads.index(head) not in taken:
            return heads.index(head)
    others = {column for _, cells in rows for column, cell in enumerate(cells) if cell}
    no_labels = ("split", *(_CAPTION_HEADS if _is_optional(path) else ()))
    others -= {*taken, *(column for column, head in enumerate(heads) if head in no_labels)}
    if len(taken) > 1:  # Beside pairs or vectors, one more column is as likely another number.
        return None
    if len(others) == 1 and not _is_jsonl(path):
        column = others.pop()
        if column < len(header):
            say(f"The labels are the column {header[column]!r} of {path}.")
        return column
    if _is_optional(path):
        if not header:  # Otherwise its columns are named as unread.
            account.warn(f"{path} has no column named 'label', so it is passed over.")
        return None
    raise UserError(f"It is unclear which column of {path} holds the labels. Name it 'label'.")


def _is_optional(path: str) -> bool:
    """A `metadata.csv` often holds captions or licences, and no labels."""
    return posixpath.basename(path).lower().startswith("metadata.")


def _is_jsonl(path: str) -> bool:
    return path.lower().endswith(".jsonl")


def names_nothing(path: str) -> UserError:
    return UserError(
        f"{path} names none of the images. Each row needs an image's path, relative to that "
        "file, and its label."
    )
