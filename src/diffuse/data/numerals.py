"""Numbers as spreadsheets write them, with a decimal point or a decimal comma."""

import re
import unicodedata
from collections.abc import Iterable

from diffuse.data import floats

_OTHER = {".": ",", ",": "."}
_NUMBER = (
    r"[-+]?(?=[{0}]?\d)(\d*|[1-9]\d{{0,2}}([{1} '’])\d{{3}}(\2\d{{3}})*)([{0}]\d*)?(e[-+]?\d+)?"
)
_PATTERNS = {mark: re.compile(_NUMBER.format(mark, other), re.I) for mark, other in _OTHER.items()}


class NumberReader:
    """Reads the cells of one table, whose clear numbers settle what `1,234` means in it."""

    def __init__(self, cells: Iterable[str], delimiter: str) -> None:
        """The delimiter is empty for JSON, which has only the decimal point."""
        clear = [(cell, *found) for cell in set(cells) if len(found := _readings(cell)) == 1]
        marks = {mark for _, mark in clear} or ({"."} if delimiter in ("", ",") else set())
        self._mark = marks.pop() if len(marks) == 1 else None
        self._has_groups = any(_OTHER[mark] in cell for cell, mark in clear)

    def read(self, cell: str) -> float:
        if not (found := _readings(cell)):
            raise ValueError(f"is {cell!r}, which is not a number" if cell else "holds no number")
        if len(set(found.values())) > 1:
            # A lone `1.234` among decimal commas may as well have been typed by another hand.
            if self._mark is None or (self._mark not in cell and not self._has_groups):
                low, high = sorted(found.values(), key=abs)
                raise ValueError(f"is {cell!r}: write {low:.4f} or {high:.0f}, whichever it means")
            found = {self._mark: found[self._mark]}
        if not floats.are_finite(values := list(found.values())).all():
            raise ValueError(f"is {cell!r}, which is too large for float32")
        return values[0]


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
