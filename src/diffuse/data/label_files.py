"""Opens label tables and EDM's `dataset.json`, and matches their rows to images."""

import array
import bisect
import codecs
import collections
import json
import posixpath
import unicodedata
from collections.abc import Callable, Collection, Sequence

import numpy as np

from diffuse.data import tables
from diffuse.data.account import warn
from diffuse.data.classes import Label
from diffuse.errors import UserError

_NAMES = ("labels.csv", "labels.tsv", "metadata.csv", "metadata.jsonl", "dataset.json")
_UTF16_MARKS = codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE
NOT_UNICODE = "is not UTF-8, so it is read as Windows-1252. For other languages, save it as UTF-8"


def is_label_file(path: str) -> bool:
    return posixpath.basename(path).lower() in _NAMES


def read_texts(
    label_files: dict[str, int], read: Callable[[int], bytes], *, has_captions: bool
) -> dict[str, str]:
    texts = {}
    for path, index in label_files.items():
        try:
            texts[path] = to_text(data := read(index))
        except Exception as error:
            raise UserError(f"Cannot read {path}: {error}. Repair or remove it.") from error
        if has_captions and not is_unicode(data):  # Labels are shown, so a wrong guess is seen.
            warn(f"{path} {NOT_UNICODE}.")
    return texts


def read_all(
    texts: dict[str, str],
    images: Sequence[str],
    reserved: Collection[str],
    caption_keys: Sequence[str] = (),
) -> dict[str, Label] | None:
    """Returns labels by image path, or `None` if no file has a say about labels."""
    labels: dict[str, Label] = {}
    found_any, images = False, sorted(images)
    for path, text in texts.items():
        finder = ImageFinder(posixpath.dirname(path), images)
        entries = (
            _read_json(text, path)
            if path.lower().endswith(".json")
            else tables.read_labels(text, path, finder.find, reserved, caption_keys)
        )
        if entries is not None:
            found_any = True
            _assign(entries, path, finder, labels)
    return _merge_spellings(labels) if found_any else None


class ImageFinder:
    """Matches a cell to one of the sorted images: by its path, the end of it, or its stem."""

    def __init__(self, folder: str, images: Sequence[str]) -> None:
        self._prefix = f"{folder}/" if folder else ""
        start = bisect.bisect_left(images, self._prefix)
        self._below = images[start : bisect.bisect_left(images, f"{self._prefix}\U0010ffff")]
        # Each image goes by several names. Their hashes take a twentieth of a dict's memory.
        hashes, owners = array.array("q"), array.array("i")
        for number, path in enumerate(self._below):
            own = _fold(path.removeprefix(self._prefix))
            for form in {own, posixpath.splitext(own)[0]}:
                for end in [f"/{form}", *_ends(form)]:  # Only a whole path has the slash.
                    hashes.append(hash(end))
                    owners.append(number)
        order = np.argsort(hashes, kind="stable")
        self._hashes, self._owners = np.asarray(hashes)[order], np.asarray(owners)[order]

    def find(self, cell: str) -> list[str]:
        """Returns no more matches than it takes to tell that there are several."""
        name = posixpath.normpath(cell.replace("\\", "/"))
        at = bisect.bisect_left(self._below, whole := self._prefix + name)
        if whole in self._below[at : at + 1]:
            return [whole]
        ends = _ends(_fold(name).lstrip("/"))
        keys = [hash(ends[0]), *(hash(f"/{end}") for end in ends)]
        spans = zip(
            self._hashes.searchsorted(keys), self._hashes.searchsorted(keys, "right"), strict=True
        )
        return sorted({self._below[n] for low, high in spans for n in self._owners[low:high][:2]})

    def one(self, cell: str, place: str) -> str | None:
        if len(matches := self.find(cell)) > 1:
            raise UserError(
                f"{place}: {cell!r} could be {matches[0]} or {matches[1]}. Give the whole path."
            )
        return next(iter(matches), None)


def _ends(path: str) -> list[str]:
    return [path.split("/", cuts)[-1] for cuts in range(path.count("/") + 1)]


def _assign(
    entries: list[tables.Entry], path: str, finder: ImageFinder, labels: dict[str, Label]
) -> None:
    absent = []
    for place, name, label in entries:
        if (image := finder.one(name, f"{path}, {place}")) is None:
            absent.append(name)
        elif _fold(str(labels.setdefault(image, label))) != _fold(str(label)):
            raise UserError(
                f"{path}, {place}: {name} is labelled {label!r}, and before that "
                f"{labels[image]!r}. Keep one label for each image."
            )
    if absent and len(absent) == len(entries):
        raise tables.names_nothing(path)
    if absent:
        warn(f"{path} lists {len(absent)} that are not there, such as {absent[0]!r}.")


def _fold(text: str) -> str:
    return unicodedata.normalize("NFKC", text).casefold().strip()


def is_unicode(data: bytes) -> bool:
    try:
        return data.startswith(_UTF16_MARKS) or data.isascii() or bool(data.decode())
    except UnicodeDecodeError:
        return False


def to_text(data: bytes) -> str:
    if data.startswith(_UTF16_MARKS):
        text = data.decode("utf-16")
    else:  # Excel writes Windows-1252, unless told otherwise.
        text = data.decode("utf-8-sig" if is_unicode(data) else "cp1252")
    return unicodedata.normalize("NFC", text).rstrip("\x1a")


def _read_json(text: str, path: str) -> list[tables.Entry] | None:
    try:
        record = json.loads(text)
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON ({error}). Repair or remove it.") from error
    if not isinstance(record, dict) or "labels" not in record:
        warn(f'{path} has no "labels", so it is passed over.')
        return None
    # EDM writes null for unlabelled data, whose numbered folders are not classes.
    pairs = record["labels"] or []
    try:
        pairs = pairs.items() if isinstance(pairs, dict) else pairs
        return [(f"entry {n}", str(name), label) for n, (name, label) in enumerate(pairs, 1)]
    except (TypeError, ValueError) as error:
        raise UserError(f'"labels" in {path} must be a list of [file name, label].') from error


def _merge_spellings(labels: dict[str, Label]) -> dict[str, Label]:
    """Makes `Cat` and `cat.` one class. Single letters stay apart, for data sets of glyphs."""
    counts = collections.Counter(v for v in labels.values() if isinstance(v, str) and len(v) > 1)
    commonest: dict[str, str] = {}
    renamed = {}
    for spelling in sorted(counts, key=lambda text: (-counts[text], len(text.encode()))):
        if (first := commonest.setdefault(_fold(spelling).rstrip("."), spelling)) != spelling:
            warn(f"The label {spelling!r} is read as {first!r}.")
            renamed[spelling] = first
    return {path: renamed.get(str(label), label) for path, label in labels.items()}
