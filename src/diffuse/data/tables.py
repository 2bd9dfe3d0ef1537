"""Reads a table of file names, labels and other columns, however a spreadsheet has saved it."""

import collections
import csv
import dataclasses
import itertools
import json
import posixpath
import re
import unicodedata
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any

from diffuse.data import account, splits
from diffuse.data.classes import Label
from diffuse.errors import UserError
from diffuse.progress import say

_LABEL_HEADS = ("label", "labels", "class", "classname", "labelname", "category", "target", "cls")
_CAPTION_HEADS = ("text", "caption", "prompt", "description", "additionalfeature")
_NO_VALUE = re.compile(r"|n/a|nan|null|#n/a|#[a-z/0]+[!?]", re.IGNORECASE)
_INVISIBLE = re.compile("[\0\u200b\ufeff]")
_LINE = re.compile(r"[^\r\n]*(?:\r\n?|\n)|[^\r\n]+")
_ROWS_TO_JUDGE_BY = 1000

Row = tuple[int, list[str]]
"""A line number, and the cells on that line."""
Entry = tuple[str, str, Label]
"""A row's place, its file name and its label."""


@dataclasses.dataclass(frozen=True)
class Table:
    """A table's text, and what was made out of it. Rows are parsed anew at each pass.

    Attributes:
        delimiter: Empty for JSON lines.
        rows: Yields those below the header, padded to one width.
        name_at: The column that names the images.
        first: The first row that names one that is there.
    """

    path: str
    text: str
    delimiter: str
    header: list[str]
    rows: Callable[[], Iterator[Row]]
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

    def first_column(self, names: Iterable[str]) -> int | None:
        """Finds the column of the first name that has one."""
        return next((n for n in map(self.column, names) if n is not None), None)

    def lacks(self, column: str) -> UserError:
        heads = account.some(list(filter(None, self.header)), 20)
        has = f"Its columns are {heads}" if heads else "Give it a header row"
        return UserError(f"{self.path} has no column {column!r}. {has}.")

    def overflow(self, find: Callable[[str], list[str]]) -> str | None:
        """Tells of the first row of an image that has more cells than the header."""
        for line, cells in self.rows() if self.header else ():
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
        cells = {cell for _, row in rows if len(row) > 1 for cell in enumerate(row)}
        others = {n for n, cell in cells if _word(cell) in words and not find(cell)}
        names = (n for n, cell in sorted(cells) if cell and n not in others and find(cell))
        counts = collections.Counter(names)
        return counts.most_common(1)[0] if counts else (0, 0)

    def fit(rows: list[Row]) -> tuple[int, int]:
        # Cut at its decimal commas, `7.png;0,7` also names an image, but no header fits that.
        count, heads = file_column(rows)[1], {"filename", *_LABEL_HEADS, *words}
        found = {_word(cell) for _, row in rows[:20] if len(row) > 1 for cell in row} & heads
        return count and len(found), count

    heads = _json_heads(text, path) if _is_jsonl(path) else []

    def all_rows(delimiter: str) -> Iterator[Row]:
        return _split(text, delimiter, path) if delimiter else _json_rows(text, path, heads)

    readings = (
        (delimiter, list(itertools.islice(all_rows(delimiter), _ROWS_TO_JUDGE_BY)))
        for delimiter in ([""] if _is_jsonl(path) else ",;\t|")
    )
    delimiter, rows = max(readings, key=lambda reading: fit(reading[1]))
    name_at, count = file_column(rows)
    if not count:
        return None
    width = len(heads) or max(len(cells) for _, cells in _raw_rows(text, delimiter, path))
    first = next(n for n, (_, row) in enumerate(rows) if row[name_at:] and find(row[name_at]))
    header, start = _header(rows[:first], {*_LABEL_HEADS, *_CAPTION_HEADS, *words})

    def padded_rows() -> Iterator[Row]:
        for line, cells in itertools.islice(all_rows(delimiter), start, None):
            yield line, cells + [""] * (width - len(cells))

    return Table(path, text, delimiter, header, padded_rows, name_at, first - start)


def read_labels(
    text: str,
    path: str,
    find: Callable[[str], list[str]],
    reserved: Collection[str],
    caption_keys: Sequence[str] = (),
) -> list[Entry] | None:
    """Returns the rows, or `None` for a table without labels."""
    if (table := parse(text, path, find, (*reserved, *caption_keys))) is None:
        if _is_optional(path):
            account.warn(f"{path} gives no labels for these images, so it is passed over.")
            return None
        raise names_nothing(path)
    header, name_at = table.header, table.name_at

    def rows() -> Iterator[Row]:
        return itertools.islice(table.rows(), table.first, None)

    taken = {n for name in reserved if (n := table.column(name)) is not None}
    caption_at = table.first_column(caption_keys)
    label_at = _label_column(header, rows(), {name_at, *taken}, caption_at, path)
    read = {name_at, label_at, caption_at, *taken}
    unread = {n: head for n, head in enumerate(header) if head and n not in read}
    account.warn_of_unread("column", list(unread.values()), path)
    for n in (n for n, head in unread.items() if _word(head) in splits.COLUMN_NAMES):
        splits.warn_of_held_out((cells[n] for _, cells in rows()), path)
    if label_at is None:
        return None
    if message := table.overflow(find):
        # A comma in a last caption moves no label.
        if label_at == len(header) - 1 or not _ends_with_caption(header, caption_at):
            raise UserError(message)
        account.warn(message)
    entries: list[Entry] = [
        (f"line {line}", cells[name_at], _plain_number(cells[label_at]))
        for line, cells in table.rows()
        if cells[name_at] and not _NO_VALUE.fullmatch(cells[label_at])
        if cells[: len(header) or None] != header
    ]
    if not entries:
        account.warn(f"The label column of {path} is empty, so the images have no labels.")
    return entries


def may_have(text: str, column: str) -> bool:
    """A quick test, which spares most tables a second reading."""
    return _word(column) in _word(text[: 2**16])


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
    """Lists and objects become empty cells."""
    return clean(str(value)) if isinstance(value, Label) else ""


def _json_heads(text: str, path: str) -> list[str]:
    return list(dict.fromkeys(key for _, record in json_records(text, path) for key in record))


def _json_rows(text: str, path: str, heads: list[str]) -> Iterator[Row]:
    """Gives the rows that the same table has as CSV."""
    yield 0, heads
    for line, record in json_records(text, path):
        yield line, [json_cell(record.get(head)) for head in heads]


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


def _label_column(
    header: list[str], rows: Iterable[Row], taken: set[int], caption_at: int | None, path: str
) -> int | None:
    heads = [_word(cell) for cell in header]
    for head in _LABEL_HEADS:
        if head in heads and heads.index(head) not in taken:
            return heads.index(head)
    others = {column for _, cells in rows for column, cell in enumerate(cells) if cell}
    no_labels = ("split", *(_CAPTION_HEADS if _is_optional(path) else ()))
    others -= {*taken, *(column for column, head in enumerate(heads) if head in no_labels)}
    if _ends_with_caption(header, caption_at):  # What follows is the rest of an unquoted one.
        others = {column for column in others if column < len(header)}
    if len(taken) > 1:  # Beside pairs or vectors, one more column is as likely another number.
        return None
    if caption_at is not None and (
        others != {caption_at} or heads[caption_at] not in _CAPTION_HEADS
    ):
        others.discard(caption_at)  # A labels.csv may call its labels `text`.
        if not others:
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


def _ends_with_caption(header: list[str], caption_at: int | None) -> bool:
    return bool(header) and (_word(header[-1]) in _CAPTION_HEADS or caption_at == len(header) - 1)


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
