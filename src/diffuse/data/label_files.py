"""Reads `labels.csv`, `metadata.csv` and EDM's `dataset.json`, as spreadsheets save them."""

import codecs
import collections
import csv
import io
import json
import posixpath
import re
import unicodedata
from collections.abc import Callable, Sequence
from typing import Any

from diffuse.errors import UserError
from diffuse.progress import say

_NAMES = ("labels.csv", "labels.tsv", "metadata.csv", "dataset.json")
_LABEL_HEADS = ("label", "labels", "class", "classname", "labelname", "category", "target", "cls")
_CAPTION_HEADS = ("text", "caption", "prompt", "description", "additionalfeature")
_NO_VALUE = ("", "n/a", "#n/a", "nan", "null")

Row = tuple[int, list[str]]
"""A line number, and the cells on that line."""


def is_label_file(path: str) -> bool:
    return posixpath.basename(path).lower() in _NAMES


def read_all(
    label_files: dict[str, int], read: Callable[[int], bytes], images: Sequence[str]
) -> dict[str, Any] | None:
    """Returns labels by image path, or `None` if no file has a say about labels."""
    labels: dict[str, Any] = {}
    found_any = False
    for path, index in label_files.items():
        try:
            text = _to_text(read(index))
        except Exception as error:
            raise UserError(f"Cannot read {path}: {error}. Repair or remove it.") from error
        finder = _ImageFinder(posixpath.dirname(path), images)
        is_json = path.lower().endswith(".json")
        entries = _read_json(text, path) if is_json else _read_table(text, path, finder)
        if entries is not None:
            found_any = True
            _assign(entries, path, finder, labels)
    return _merge_spellings(labels) if found_any else None


class _ImageFinder:
    """Matches a cell to an image: by its path, or else by the end of it, or without a suffix."""

    def __init__(self, folder: str, images: Sequence[str]) -> None:
        self._prefix = f"{folder}/" if folder else ""
        self._by_stem: dict[str, list[str]] = collections.defaultdict(list)
        for path in images:
            if path.startswith(self._prefix):
                name = posixpath.basename(path).casefold()
                for key in {name, posixpath.splitext(name)[0]}:
                    self._by_stem[key].append(path)
        self._paths = set(images)

    def find(self, cell: str) -> list[str]:
        name = posixpath.normpath(cell.replace("\\", "/"))
        if self._prefix + name in self._paths:
            return [self._prefix + name]
        wanted = f"/{name.casefold().lstrip('/')}"
        matches = []
        for path in self._by_stem.get(posixpath.basename(wanted), ()):
            own = f"/{path.removeprefix(self._prefix).casefold()}"
            forms = own, posixpath.splitext(own)[0]
            if any(form.endswith(wanted) or wanted.endswith(form) for form in forms):
                matches.append(path)
        return matches


def _assign(
    entries: list[tuple[str, str, Any]], path: str, finder: _ImageFinder, labels: dict[str, Any]
) -> None:
    absent = []
    for place, name, label in entries:
        matches = finder.find(name)
        if not matches:
            absent.append(name)
        elif len(matches) > 1:
            raise UserError(
                f"{path}, {place}: {name!r} could be {matches[0]} or {matches[1]}. "
                "Give the whole path."
            )
        elif str(labels.setdefault(matches[0], label)).casefold() != str(label).casefold():
            raise UserError(
                f"{path}, {place}: {name} is labelled {label!r}, and before that "
                f"{labels[matches[0]]!r}. Keep one label for each image."
            )
    if absent and len(absent) == len(entries):
        raise _names_nothing(path)
    if absent:
        say(f"warning: {path} lists {len(absent)} that are not there, such as {absent[0]!r}.")


def _names_nothing(path: str) -> UserError:
    return UserError(
        f"{path} names none of the images. Each row needs an image's path, relative to that "
        "file, and its label."
    )


def _to_text(data: bytes) -> str:
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        text = data.decode("utf-16")
    else:
        try:
            text = data.decode("utf-8-sig")
        except UnicodeDecodeError:
            text = data.decode("cp1252")  # What Excel writes, unless told otherwise.
    return unicodedata.normalize("NFC", text).rstrip("\x1a")


def _read_json(text: str, path: str) -> list[tuple[str, str, Any]] | None:
    try:
        record = json.loads(text)
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON ({error}). Repair or remove it.") from error
    if not isinstance(record, dict) or "labels" not in record:
        return None
    # EDM writes null for unlabelled data, whose numbered folders are not classes.
    pairs = record["labels"] or []
    try:
        pairs = pairs.items() if isinstance(pairs, dict) else pairs
        return [(f"entry {n}", str(name), label) for n, (name, label) in enumerate(pairs, 1)]
    except (TypeError, ValueError) as error:
        raise UserError(f'"labels" in {path} must be a list of [file name, label].') from error


def _read_table(text: str, path: str, finder: _ImageFinder) -> list[tuple[str, str, Any]] | None:
    """Finds the table by the cells that name images, so titles and footers do not matter."""

    def file_column(rows: list[Row]) -> tuple[int, int]:
        # Counting each name once tells files called 0 to 9 from labels called the same.
        names = {
            (column, cell)
            for _, cells in rows[:1000]
            for column, cell in enumerate(cells)
            if len(cells) > 1 and cell and finder.find(cell)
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
        raise _names_nothing(path)
    rows = [(line, cells) for line, cells in rows if len(cells) > name_at]
    first = next(n for n, (_, cells) in enumerate(rows) if finder.find(cells[name_at]))
    header, start = _header(rows[:first])
    label_at = _label_column(header, rows[first:], name_at, path)
    if label_at is None:
        return None
    return [
        (f"line {line}", cells[name_at], re.sub(r"^([0-9]+)[.,]0+$", r"\1", cells[label_at]))
        for line, cells in rows[start:]
        if len(cells) > label_at
        and cells[name_at]
        and cells[label_at].casefold() not in _NO_VALUE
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
        return others.pop()
    if _is_optional(path):
        say(f"warning: {path} has no column named 'label', so it is passed over.")
        return None
    raise UserError(f"It is unclear which column of {path} holds the labels. Name it 'label'.")


def _is_optional(path: str) -> bool:
    """A `metadata.csv` often holds captions or licences, and no labels."""
    return posixpath.basename(path).lower() == "metadata.csv"


def _merge_spellings(labels: dict[str, Any]) -> dict[str, Any]:
    """Makes `Cat` and `cat` one class. Single letters stay apart, for data sets of glyphs."""
    counts = collections.Counter(v for v in labels.values() if isinstance(v, str) and len(v) > 1)
    usual: dict[str, str] = {}
    for spelling, _ in counts.most_common():
        if (first := usual.setdefault(spelling.casefold(), spelling)) != spelling:
            say(f"warning: The label {spelling!r} is read as {first!r}.")
    return {
        path: usual.get(label.casefold(), label) if isinstance(label, str) else label
        for path, label in labels.items()
    }
