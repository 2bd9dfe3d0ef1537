"""Reads a table of numbers from text, a block of rows at a time, however it was saved."""

import collections
import contextlib
import csv
import io
import itertools
import re
import unicodedata
from collections.abc import Collection, Iterable, Iterator

import chardet
import numpy as np
from etils import epath

from diffuse.data import captions, storage
from diffuse.data.readers.metadata import Row, word
from diffuse.data.readers.numeric_columns import NumberReader, is_missing, is_number
from diffuse.errors import UserError
from diffuse.utils.progress import warn

# Of two that find as many numbers, the first is meant: `1,5;2,5` has decimal commas.
_DELIMITERS = "\t;|, "
_HEAD_BYTES, _ROWS_TO_JUDGE_BY, _CELLS_AT_ONCE = 2**20, 1000, 2**16
_TOTAL = re.compile(r"(grand |sub)?totals?:?|sum|average", re.IGNORECASE)


class TextTable:
    """Its delimiter and header are found from where the numbers are, so titles do not matter.

    Attributes:
        header: Columns with no header are `x0`, `x1` and so on.
        numeric: The columns that hold mostly numbers.
        head: The cells of each column's first rows.
    """

    def __init__(self, path: epath.Path, name: str, wanted: Collection[str]) -> None:
        self._path, self.name = path, name
        with storage.open_binary(path) as file:
            found = chardet.detect(file.read(_HEAD_BYTES), max_bytes=_HEAD_BYTES)["encoding"]
        self._encoding = "utf-8" if found in (None, "ascii") else found
        readings = {d: self._first_rows(d) for d in _DELIMITERS}
        self._delimiter = max(readings, key=lambda d: _count_numbers(readings[d][:100]))
        rows = readings[self._delimiter]
        self.numeric = _numeric_columns(rows)
        if not self.numeric:
            raise UserError(f"{name} has no column of numbers. Save a row for each example.")
        self._written, start = _header(rows, self.numeric, set(map(word, wanted)))
        self._first_line, rows = rows[start][0], rows[start:]
        width = len(self._written) or max(len(cells) for _, cells in rows)
        self.header = self._written or [f"x{n}" for n in range(width)]
        body = [cells for _, cells in self._body(rows, is_quiet=True)]
        self.head = [list(cells) for cells in zip(*body, strict=True)]
        self.numeric = [n for n in self.numeric if n < width]
        self._numbers = NumberReader(
            (c for n in self.numeric for c in self.head[n]), self._delimiter
        )

    def blocks(self) -> Iterator["Block"]:
        rows = self._body(row for row in self._rows(self._delimiter) if row[0] >= self._first_line)
        while block := list(itertools.islice(rows, max(_CELLS_AT_ONCE // len(self.header), 1))):
            yield Block(self, block, self._numbers)

    def _first_rows(self, delimiter: str) -> list[Row]:
        rows: list[Row] = []
        with contextlib.suppress(_BadQuotes):  # With the right delimiter, `blocks` reports it.
            for line, cells in itertools.islice(self._rows(delimiter), _ROWS_TO_JUDGE_BY):
                rows.append((line, list(map(_tidy, cells))))
        return rows

    def _rows(self, delimiter: str) -> Iterator[Row]:
        with io.TextIOWrapper(storage.open_binary(self._path), self._encoding, newline="") as text:
            lines = (line.strip(" \x1a") for line in text)
            reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
            try:
                yield from ((reader.line_num, cells) for cells in reader if "".join(cells).strip())
            except csv.Error as error:
                place = f"{self.name}, line {reader.line_num}"
                raise _BadQuotes(f"{place}: {error}. Check its quotes.") from error
            except UnicodeError:
                raise UserError(
                    f"{self.name} is not text in one known encoding. Save it as UTF-8."
                ) from None

    def _body(self, rows: Iterable[Row], *, is_quiet: bool = False) -> Iterator[Row]:
        width, last = len(self.header), max(self.numeric)
        for line, cells in rows:
            if (first := cells[0]).startswith("#") and not is_missing(first):
                continue
            may_be_header = self._written and _tidy(first) == self._written[0]
            if may_be_header and list(map(_tidy, cells[:width])) == self._written:
                continue  # Joined tables repeat it.
            is_note = len(cells) == 1 < width and not is_number(first)
            if is_note or _TOTAL.fullmatch(first):
                if not is_quiet:
                    warn(f"Left out line {line} of {self.name}, which begins {first[:40]!r}.")
                continue
            if len(cells) != width:
                if "".join(cells[width:]).strip() or len(cells) <= min(last, width - 1):
                    raise UserError(
                        f"{self.name}, line {line} has {len(cells)} cells, and the table has "
                        f"{width} columns. Quote cells that hold the separator, write NA for a "
                        "missing value, or copy the file again if it is cut short."
                    )
                cells = (cells + [""] * width)[:width]
            yield line, cells


class Block:
    """Some rows of a `TextTable`."""

    def __init__(self, table: TextTable, rows: list[Row], numbers: NumberReader) -> None:
        self._table, self._numbers = table, numbers
        self._lines = [line for line, _ in rows]
        self._columns = list(zip(*(cells for _, cells in rows), strict=True))

    def place(self, row: int) -> str:
        return f"{self._table.name}, line {self._lines[row]}"

    def texts(self, column: int) -> list[str]:
        tidy = {cell: _tidy(cell) for cell in set(self._columns[column])}
        return [tidy[cell] for cell in self._columns[column]]

    def numbers(self, column: int) -> np.ndarray:
        if (plain := self._numbers.read_plain(self._columns[column])) is not None:
            return plain
        values = np.full(len(self._lines), np.nan)
        for row, cell in enumerate(self.texts(column)):
            try:
                values[row] = np.nan if is_missing(cell) else self._numbers.read(cell)
            except ValueError as error:
                raise UserError(
                    f"{self.place(row)}: {self._table.header[column]} {error}. Repair it, or write "
                    "NA for a missing value."
                ) from None
        return values


class _BadQuotes(UserError):
    """The `csv` module gave up."""


def _tidy(cell: str) -> str:
    """A quote before a sign only keeps a spreadsheet from running the cell as a formula."""
    return unicodedata.normalize("NFC", re.sub(r"^'(?=[-=+@])", "", captions.clean(cell)))


def _count_numbers(rows: list[Row]) -> int:
    """Counts only rows of the usual width, since spaces also part the words of a cell."""
    widths = collections.Counter(len(cells) for _, cells in rows).most_common(1)
    return sum(sum(map(is_number, cells)) for _, cells in rows if len(cells) == widths[0][0])


def _numeric_columns(rows: list[Row]) -> list[int]:
    """The first row may be a header, and does not count against a column."""
    numbers, words = collections.Counter[int](), collections.Counter[int]()
    for _, cells in rows:
        for n, cell in enumerate(cells):
            if not is_missing(cell) and (is_number(cell) or numbers):
                (numbers if is_number(cell) else words)[n] += 1
    return sorted(n for n in numbers if numbers[n] >= words[n])


def _header(rows: list[Row], numeric: list[int], wanted: set[str]) -> tuple[list[str], int]:
    """Returns the header, which may be empty, and the first row of the data."""

    def count(cells: list[str]) -> int:
        given = (cells[n] for n in numeric if n < len(cells))
        return sum(is_number(cell) or is_missing(cell) for cell in given) * any(
            map(is_number, cells)
        )

    first = next((n for n, (_, cells) in enumerate(rows) if 2 * count(cells) > len(numeric)), 0)
    counted = [cell for cell in rows[first][1] if cell]
    if (
        not first
        and len(rows) > 1 < len(counted)
        and counted == list(map(str, range(len(counted))))
    ):
        return rows[0][1], 1  # What pandas writes for an array.
    if not first:
        return [], 0

    def rank(n: int) -> tuple[int, int, int]:
        """A row of units lies below the names, and a title above them."""
        filled = sum(map(bool, rows[n][1]))
        return len(wanted & set(map(word, rows[n][1]))), filled, n if filled == 1 else -n

    at = max(range(first), key=rank)
    header = [rows[at][1][0].removeprefix("#").strip(), *rows[at][1][1:]]
    header = header[1:] if rows[at][1][0] == "#" and len(header) > len(rows[first][1]) else header
    if len(header) == 1 and len(rows[first][1]) > 2:
        return [], first  # Only a title.
    # A row that lies between has a fault, or has no values, unless it gives the units.
    between = (
        n
        for n in range(at + 1, first)
        if any(map(is_number, rows[n][1])) or all(map(is_missing, rows[n][1]))
    )
    return header, next(between, first)
