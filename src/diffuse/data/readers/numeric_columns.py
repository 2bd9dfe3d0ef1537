"""Fields from a table's columns of numbers, written with a decimal point or a decimal comma."""

import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from diffuse.data import ranges
from diffuse.data.query import Query
from diffuse.data.readers import metadata
from diffuse.data.readers.metadata import Table
from diffuse.errors import UserError

_OTHER = {".": ",", ",": "."}
_NUMBER = (
    r"[-+]?(?=[{0}]?\d)(\d*|[1-9]\d{{0,2}}([{1} '’])\d{{3}}(\2\d{{3}})*)([{0}]\d*)?(e[-+]?\d+)?"
)
_PATTERNS = {mark: re.compile(_NUMBER.format(mark, other), re.I) for mark, other in _OTHER.items()}
_NO_VALUE = re.compile(r"|-+|[–—?.]|n/?a|-?nan|nat|null|none|<na>|#n/a|#[a-z/0]+[!?]", re.I)

Numbers = dict[str, list[float] | str]
"""By an image's path, its numbers or why it has none."""


def read(tables: Sequence[Table], query: Query) -> dict[str, Numbers]:
    """Returns each field that a table has."""
    found: dict[str, Numbers] = {}
    for field, heads in query.numeric_columns.items():
        for table in metadata.having(tables, heads) or (tables if field == "vector" else ()):
            _read_table(table, heads, found.setdefault(field, {}))
    return found


def stacked(
    found: Mapping[str, Numbers], images: Sequence[str], query: Query
) -> tuple[dict[str, np.ndarray], dict[int, str]]:
    """Returns an array for each field and, by row, why numbers are missing."""
    arrays, gaps = {}, {}
    for field, numbers in found.items():
        values = np.zeros((len(images), len(query.numeric_columns[field])))
        for row, path in enumerate(images):
            if isinstance(cells := numbers.get(path, f"No table gives {path} a {field}."), str):
                gaps[row] = cells
            else:
                values[row] = cells
        arrays[field] = values if field == "vector" else values[:, 0]
    return arrays, gaps


def _read_table(table: Table, heads: Sequence[str], found: Numbers) -> None:
    columns = []
    for head in heads:
        if (column := table.column(head)) is None:
            raise table.lacks(head)
        columns.append(column)
    if message := table.overflow():
        raise UserError(message)  # An unquoted decimal comma splits a number in two.
    table.read.update(columns)
    rows = list(table.image_rows())
    reader = NumberReader((cells[n] for *_, cells in rows for n in columns), table.delimiter)

    def numbers(place: str, cells: list[str]) -> list[float] | str:
        values = []
        for n in columns:
            try:
                values.append(reader.read(cells[n]))
            except ValueError as error:
                return f"{place}: {table.header[n]} {error}."
        return values

    for place, image, cells in rows:
        if found.setdefault(image, values := numbers(place, cells)) != values:
            raise metadata.conflict(place, image)


class NumberReader:
    """Reads the cells of one table, whose clear numbers settle what `1,234` means in it."""

    def __init__(self, cells: Iterable[str], delimiter: str) -> None:
        """The delimiter is empty for JSON, which has only the decimal point."""
        clear = [(cell, *found) for cell in set(cells) if len(found := _readings(cell)) == 1]
        marks = {mark for _, mark in clear} or ({"."} if delimiter in ("", ",") else set())
        self._mark = marks.pop() if len(marks) == 1 else None
        self._has_groups = any(_OTHER[mark] in cell for cell, mark in clear)

    def read_plain(self, cells: Sequence[str]) -> np.ndarray | None:
        """The quick way, for cells that are all digits with the table's decimal mark, or NA."""
        text = "\n".join(cells)
        if "_" in text or any(mark in text for mark in ".," if mark != self._mark):
            return None
        cells = text.replace(",", ".").split("\n") if text.count("\n") < len(cells) else cells
        try:
            return np.array(["nan" if cell in ("", "NA") else cell for cell in cells], np.float64)
        except ValueError:
            return None

    def read(self, cell: str) -> float:
        if not (found := _readings(cell)):
            raise ValueError(f"is {cell!r}, which is not a number" if cell else "holds no number")
        if len(set(found.values())) > 1:
            # A lone `1.234` among decimal commas may also be someone else's decimal.
            if self._mark is None or (self._mark not in cell and not self._has_groups):
                low, high = sorted(found.values(), key=abs)
                raise ValueError(f"is {cell!r}: write {low:.4f} or {high:.0f}, whichever it means")
            found = {self._mark: found[self._mark]}
        if not ranges.are_finite(values := list(found.values())).all():
            raise ValueError(f"is {cell!r}, which is too large for float32")
        return values[0]


def is_number(cell: str) -> bool:
    return bool(_readings(cell))


def is_missing(cell: str) -> bool:
    return bool(_NO_VALUE.fullmatch(cell))


def _readings(cell: str) -> dict[str, float]:
    """Returns the value that a cell has with each decimal mark that it can be read with."""
    if re.search("[²³¹⁰-₟]", cell):  # Normalising would turn 10³ into 103.
        return {}
    text = unicodedata.normalize("NFKC", cell).replace("\u2212", "-").removeprefix("'")
    return {
        mark: float(re.sub(f"[{_OTHER[mark]} '’]", "", text).replace(mark, "."))
        for mark, pattern in _PATTERNS.items()
        if pattern.fullmatch(text)
    }
