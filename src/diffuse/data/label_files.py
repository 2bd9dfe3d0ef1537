"""Opens `labels.csv`, `metadata.csv` and EDM's `dataset.json`, and matches them to images."""

import codecs
import collections
import json
import posixpath
import unicodedata
from collections.abc import Callable, Sequence
from typing import Any

from diffuse.data import tables
from diffuse.errors import UserError
from diffuse.progress import say

_NAMES = ("labels.csv", "labels.tsv", "metadata.csv", "dataset.json")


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
        entries = _read_json(text, path) if is_json else tables.read_table(text, path, finder.find)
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
                name = _fold(posixpath.basename(path))
                for key in {name, posixpath.splitext(name)[0]}:
                    self._by_stem[key].append(path)
        self._paths = set(images)

    def find(self, cell: str) -> list[str]:
        name = posixpath.normpath(cell.replace("\\", "/"))
        if self._prefix + name in self._paths:
            return [self._prefix + name]
        wanted = f"/{_fold(name).lstrip('/')}"
        matches = []
        for path in self._by_stem.get(posixpath.basename(wanted), ()):
            own = f"/{_fold(path.removeprefix(self._prefix))}"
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
        elif _fold(str(labels.setdefault(matches[0], label))) != _fold(str(label)):
            raise UserError(
                f"{path}, {place}: {name} is labelled {label!r}, and before that "
                f"{labels[matches[0]]!r}. Keep one label for each image."
            )
    if absent and len(absent) == len(entries):
        raise tables.names_nothing(path)
    if absent:
        say(f"warning: {path} lists {len(absent)} that are not there, such as {absent[0]!r}.")


def _fold(text: str) -> str:
    return unicodedata.normalize("NFKC", text).casefold().strip()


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


def _merge_spellings(labels: dict[str, Any]) -> dict[str, Any]:
    """Makes `Cat` and `cat.` one class. Single letters stay apart, for data sets of glyphs."""
    counts = collections.Counter(v for v in labels.values() if isinstance(v, str) and len(v) > 1)
    commonest: dict[str, str] = {}
    renamed = {}
    for spelling in sorted(counts, key=lambda text: (-counts[text], len(text.encode()))):
        if (first := commonest.setdefault(_fold(spelling).rstrip("."), spelling)) != spelling:
            say(f"warning: The label {spelling!r} is read as {first!r}.")
            renamed[spelling] = first
    return {path: renamed.get(str(label), label) for path, label in labels.items()}
