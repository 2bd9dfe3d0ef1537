"""Reads labels from tables, from EDM's `dataset.json`, and from a file beside each image."""

import collections
import functools
import json
import posixpath
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence

from diffuse.data import classes, messages, splits, storage
from diffuse.data.classes import Label
from diffuse.data.dataset import stratified
from diffuse.data.query import Query
from diffuse.data.readers import metadata
from diffuse.data.readers.file_tree import ImageFinder, Marks, Tree, fold
from diffuse.data.readers.metadata import Table
from diffuse.data.storage import stem, suffix
from diffuse.errors import UserError
from diffuse.utils import files
from diffuse.utils.progress import warn

_NO_VALUE = re.compile(r"|n/a|nan|null|#n/a|#[a-z/0]+[!?]", re.IGNORECASE)
FRACTION = re.compile(r"[-+]?[0-9]*[.,][0-9]*[1-9][0-9]*(e[-+]?[0-9]+)?", re.IGNORECASE)
_NOT_CLASSES = ("id", "index", "url", "score")
_SIDECAR_KEYS = ("label", "cls", "class", "class_id")
_CHOOSE = (
    f"Choose the labels with {messages.option('label_column', 'NAME')}, by a column's name or "
    "number, or set it to none"
)

Entry = tuple[str, str, Label]
"""A row's place, its image and its label."""


def stated(
    tree: Tree,
    images: list[int],
    unread: set[int],
    tables: Sequence[Table],
    marks: dict[int, Marks],
    query: Query,
) -> tuple[Mapping[int, Label | None] | None, bool]:
    """Returns labels by image if files state any, and whether they outrank class folders' names.

    It takes the `dataset.json` files that it reads out of `unread`.
    """
    paths = tree.paths
    if not query.reads_label_columns:
        return None, True

    def by_index(labels: dict[str, Label]) -> dict[int, Label]:
        return {i: labels[paths[i]] for i in images if paths[i] in labels}

    beside = {i: label for i, (label, _) in marks.items() if label is not None}
    query.report.found_label_column |= bool(beside)
    if beside and tree.archives:
        return beside, True
    standard = [table for table in tables if metadata.is_standard(table.path)]
    labels = _from_tables(standard, query)
    for i in [i for i in unread if is_edm_file(paths[i]) and not query.label_name]:
        listed = _from_edm(tree.read(i, None), paths[i], tree.paths_of(images))
        if listed is not None:
            labels = (labels or {}) | listed
            unread.remove(i)
    if labels is not None:
        return by_index(labels), True
    others = [table for table in tables if not metadata.is_standard(table.path)]
    beside = beside or by_index(_from_tables(others, query) or {})
    if query.label_name and not beside and tables:
        raise tables[0].lacks(query.label_name)
    return beside or None, bool(query.label_name)


def is_edm_file(path: str) -> bool:
    return posixpath.basename(path).lower() == "dataset.json"


def _from_tables(found: Sequence[Table], query: Query) -> dict[str, Label] | None:
    """Returns labels by image path, or `None` if no table has a column of them."""
    columns = [(table, n) for table in found if (n := _label_column(table, query)) is not None]
    if not columns:
        return None
    query.report.found_label_column = True
    try:
        labels = _merged(entry for table, n in columns for entry in _entries(table, n, query))
    except _TwoLabels as error:
        if query.label_name or any(metadata.is_standard(table.path) for table in found):
            raise
        warn(f"{error.args[0].partition('. Keep')[0]}, so that table gives no classes.")
        return None
    if not labels:
        warn(f"The label column of {columns[0][0].path} is empty, or holds lists.")
    return labels


def _label_column(table: Table, query: Query) -> int | None:
    if not query.reads_label_columns:
        return None
    if name := query.label_name:
        column = table.column(name)
        is_number = name.isdecimal() and int(name) - 1 in table.filled_columns()
        return int(name) - 1 if column is None and is_number else column
    heads = [metadata.word(cell) for cell in table.header]
    for column in (heads.index(head) for head in classes.COLUMNS if head in heads):
        if column not in {table.name_at, *table.read} and not table.names_files(column):
            if fraction := next(filter(FRACTION.fullmatch, table.cells(column)), None):
                raise UserError(
                    f"The column {table.header[column]!r} of {table.path} holds numbers such as "
                    f"{fraction}, which are seldom classes. {_CHOOSE}."
                )
            return column
    return _unnamed_column(table, heads)


def _unnamed_column(table: Table, heads: list[str]) -> int | None:
    """A `labels.csv`, or a table with no header, may have just one column that can be meant."""
    is_labels = stem(posixpath.basename(table.path)).lower() == "labels"
    if (heads and not is_labels) or table.read:  # Beside vectors, it is as likely another number.
        return None
    if not (metadata.is_standard(table.path) or is_labels or splits.named_in(table.path)):
        return None
    head_of = collections.defaultdict(str, enumerate(heads))
    others = {n for n in table.filled_columns() if not table.names_files(n)}
    others = {n for n in others if not splits.of_column(head_of[n], set(table.cells(n)))}
    if (
        heads and heads[-1] in metadata.CAPTION_HEADS
    ):  # What follows is the rest of an unquoted one.
        others = {n for n in others if n < len(heads)}
    texts = {n for n in others if head_of[n] in metadata.CAPTION_HEADS}
    if len(candidates := others - texts or texts) == 1:
        column = candidates.pop()
        cells = list(table.cells(column))
        do_repeat = len(cells) < 4 or len(set(cells)) <= 0.75 * len(cells)
        if (
            do_repeat
            and head_of[column] not in _NOT_CLASSES
            and not any(map(FRACTION.fullmatch, cells))
        ):
            return column
    if others - texts and metadata.is_standard(table.path):
        raise UserError(
            f"It is unclear which column of {table.path} holds classes, if any. {_CHOOSE}."
        )
    return None


def _entries(table: Table, column: int, query: Query) -> Iterable[Entry]:
    table.read.add(column)
    if message := table.overflow():
        # A comma in a last caption moves no label.
        last = len(table.header) - 1
        captions = *metadata.CAPTION_HEADS, metadata.word(query.caption_column or "text")
        if column == last or metadata.word(table.header[last]) not in captions:
            raise UserError(message)
    for place, image, cells in table.image_rows():
        if not _NO_VALUE.fullmatch(cells[column]):
            yield place, image, _plain_number(cells[column])


def _plain_number(label: str) -> str:
    """Undoes a spreadsheet's number formats: `2.0`, `2,00` and `2E+00` are all `2`."""
    number = unicodedata.normalize("NFKC", label)
    if re.fullmatch(r"[0-9]+[.,]0{1,2}|[0-9](\.[0-9]+)?[eE]\+0?[0-9]", number):
        value = float(number.replace(",", "."))
        return str(int(value)) if value.is_integer() else label
    return number if number.isdecimal() else label


def _from_edm(data: bytes, path: str, images: Sequence[str]) -> dict[str, Label] | None:
    """Returns `None` for a `dataset.json` of another kind."""
    try:
        record = json.loads(metadata.decode(data, path))
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON ({error}). Repair or remove it.") from error
    if not isinstance(record, dict) or "labels" not in record:
        return None
    pairs = record["labels"] or []  # EDM writes null for unlabelled data.
    try:
        pairs = pairs.items() if isinstance(pairs, dict) else pairs
        listed = [
            (f"{path}, entry {n}", str(name), label) for n, (name, label) in enumerate(pairs, 1)
        ]
    except (TypeError, ValueError) as error:
        raise UserError(f'"labels" in {path} must be a list of [file name, label].') from error
    finder = ImageFinder(posixpath.dirname(path), sorted(images))
    labels = _merged(
        (place, image, label) for place, name, label in listed if (image := finder.one(name, place))
    )
    if listed and not labels:
        raise UserError(f"{path} names none of the images. Give their paths, relative to it.")
    return labels


class _TwoLabels(UserError):
    """An image has several, as in a table of boxes."""


def _merged(entries: Iterable[Entry]) -> dict[str, Label]:
    labels: dict[str, Label] = {}
    for place, image, label in entries:
        if fold(str(labels.setdefault(image, label))) != fold(str(label)):
            raise _TwoLabels(
                f"{place}: {image} is labelled {label!r}, and before that {labels[image]!r}. Keep "
                f"one label for each image. {classes.NO_LABELS}."
            )
    renamed = _usual_spellings(
        collections.Counter(v for v in labels.values() if isinstance(v, str))
    )
    return {path: renamed.get(str(label), label) for path, label in labels.items()}


def unified(cells: Sequence[str], counts: Iterable[int]) -> list[str]:
    """Returns the class that each of a column's distinct cells means. It is empty for none."""
    texts = [
        "" if cell == "NA" or _NO_VALUE.fullmatch(cell) else _plain_number(cell) for cell in cells
    ]
    renamed = _usual_spellings(dict(zip(texts, counts, strict=True)))
    return [renamed.get(text, text) for text in texts]


def _usual_spellings(counts: Mapping[str, int]) -> dict[str, str]:
    """Makes `Cat` and `cat.` one class. Single letters stay apart, for data sets of glyphs."""
    counts = {text: count for text, count in counts.items() if len(text) > 1}
    commonest: dict[str, str] = {}
    renamed = {}
    for spelling in sorted(counts, key=lambda text: (-counts[text], len(text.encode()))):
        if (first := commonest.setdefault(fold(spelling).rstrip("."), spelling)) != spelling:
            warn(f"The label {spelling!r} is read as {first!r}.")
            renamed[spelling] = first
    return renamed


def marks_in(data: bytes, path: str, key: str | None) -> Marks:
    """Reads a `.cls` or `.json` file. `key` names the label in place of the usual ones."""
    if suffix(path) == "cls":
        text = files.decode_text(data, path).strip() if key in (None, "cls") else ""
        return int(text) if text.removeprefix("-").isdecimal() else text or None, ""
    try:
        record = {**json.loads(files.decode_text(data, path))}
    except (TypeError, ValueError):
        return None, ""
    label = next(
        (record[name] for name in ([key] if key else _SIDECAR_KEYS) if name in record), None
    )
    split = metadata.json_cell(record.get("split"))
    return label if isinstance(label, Label) else None, split


def from_sidecars(
    tree: Tree, images: Sequence[int], others: Iterable[int], query: Query
) -> tuple[dict[int, Marks], set[int]]:
    """Returns what `NAME.cls` and `NAME.json` say of each image, and the files that said it."""
    paths = tree.paths
    if tree.marks is not None:
        return tree.marks, {
            i for i in others if i in tree.marks and suffix(paths[i]) in ("json", "cls")
        }

    def read(file: int) -> Marks:
        return marks_in(tree.read(file, 2**20), paths[file], query.label_name)

    marks: dict[int, Marks] = {}
    used, by_path = set(), {paths[i]: i for i in others}
    for ending in "json", "cls":
        pairs = {i: by_path[p] for i in images if (p := f"{stem(paths[i])}.{ending}") in by_path}
        sidecars = list(pairs.values())
        # A million files that hold only captions need not all be opened.
        if any(
            read(sidecars[n]) != (None, "") for n in stratified(min(len(pairs), 20), len(pairs))
        ):
            key = "marks", tree.stamp(sidecars), tree.paths_of(sidecars), query.label_name
            found = storage.cached(key, functools.partial(list[Marks], map(read, sidecars)))
            for image, stored in zip(pairs, found, strict=True):
                marks[image] = combined(marks.get(image), stored)
            used.update(sidecars)
    return marks, used


def combined(of_json: Marks | None, of_cls: Marks) -> Marks:
    label, split = of_json or (None, "")
    return label if of_cls[0] is None else of_cls[0], of_cls[1] or split
