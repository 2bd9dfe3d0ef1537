"""Finds and parses the tables among images, however a spreadsheet has saved them."""

import collections
import csv
import dataclasses
import functools
import io
import itertools
import json
import posixpath
import re
import unicodedata
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any

from diffuse.data import captions, classes, decoding, messages, splits
from diffuse.data.classes import Label
from diffuse.data.query import Query
from diffuse.data.readers.file_tree import ImageFinder, Tree
from diffuse.data.storage import stem, suffix
from diffuse.errors import UserError
from diffuse.utils import files
from diffuse.utils.progress import warn

_STANDARD = ("labels.csv", "labels.tsv", "metadata.csv", "metadata.jsonl", "metadata.parquet")
_JSON_TABLES = ("prompt", "metadata", "labels")
CAPTION_HEADS = ("text", "caption", "prompt", "description", "additionalfeature")
_FILE_HEADS = ("filename", "file", "filepath", "path", "image", "imagepath", "img", "target")
_EXAMPLE_SUFFIXES = decoding.IMAGE_SUFFIXES | {
    "npy",
    "nii",
    "mp4",
    "m4v",
    "mov",
    "mkv",
    "webm",
    "avi",
}
_CONTROLNET_HEADS = {"source": "conditioning_image", "target": "image", "prompt": "text"}
_LINE = re.compile(r"[^\r\n]*(?:\r\n?|\n)|[^\r\n]+")
_ROWS_TO_JUDGE_BY = 1000

Row = tuple[int, list[str]]
"""A line number, and the cells on that line."""


@dataclasses.dataclass(frozen=True)
class Table:
    """A table's text and structure. Rows are parsed again at each pass, to save memory.

    Attributes:
        delimiter: Empty for JSON lines.
        keys: The header as it is written.
        rows: Yields those below the header, padded to one width.
        name_at: The column that names the images.
        first: The first row that names one that is there.
        read: The columns that have been read.
    """

    path: str
    text: str
    delimiter: str
    header: list[str]
    keys: list[str]
    rows: Callable[[], Iterator[Row]]
    name_at: int
    first: int
    finder: ImageFinder
    read: set[int] = dataclasses.field(default_factory=set)

    def cells(self, column: int) -> Iterator[str]:
        return (cells[column] for _, cells in itertools.islice(self.rows(), self.first, None))

    def filled_columns(self) -> set[int]:
        """Returns those with a cell below the header, but for the images' names."""
        rows = itertools.islice(self.rows(), self.first, None)
        return {n for _, cells in rows for n, cell in enumerate(cells) if cell} - {self.name_at}

    def names_files(self, column: int) -> bool:
        cells = itertools.islice(filter(None, self.cells(column)), 20)
        return any(suffix(cell) in _EXAMPLE_SUFFIXES for cell in cells)

    def image_rows(self) -> Iterator[tuple[str, str, list[str]]]:
        """Yields the place, image and cells of each row whose image is there."""
        for line, cells in self.rows():
            place = f"{self.path}, line {line}"
            if image := self.finder.one(cells[self.name_at], place):
                yield place, image, cells

    def absent(self) -> list[str]:
        """Returns the file names in it that match no image."""
        names = (cells[self.name_at] for _, cells in self.rows())
        return [n for n in names if suffix(n) in _EXAMPLE_SUFFIXES and not self.finder.find(n)]

    def column(self, *names: str) -> int | None:
        """Finds a column by any of its names: as written, or else by its letters and digits."""
        for spell in (str, word):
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
        heads = messages.preview(list(filter(None, self.header)), 20)
        has = f"Its columns are {heads}" if heads else "Give it a header row"
        return UserError(f"{self.path} has no column {column!r}. {has}.")

    def overflow(self) -> str | None:
        """Returns a message about the first row of an image that has more cells than the header."""
        for line, cells in self.rows() if self.header else ():
            if any(cells[len(self.header) :]) and self.finder.find(cells[self.name_at]):
                return (
                    f"{self.path}, line {line} has more cells than the header. Quote those with "
                    "commas."
                )
        return None


def find(
    tree: Tree, candidates: list[int], images: list[int], others: Sequence[int], query: Query
) -> list[Table]:
    """Returns the tables among `others` that name some of the images."""
    by_path = {tree.paths[i]: i for i in others if _may_be_table(tree.paths[i])}
    if loose := {stem(path): path for path in by_path if not is_standard(path)}:
        for path in filter(None, (loose.get(stem(tree.paths[i])) for i in candidates)):
            by_path.pop(path, None)  # It belongs to one image.
    numeric = itertools.chain(*query.numeric_columns.values())
    reserved = *source_heads(query), *numeric, *captions.keys(query)
    finder, found = _finders(tree.paths_of(images)), []
    for path, index in by_path.items():
        try:
            text = _text(tree, index, path)
            table = _parse(text, path, finder(path), reserved)
        except UserError:
            if is_standard(path) or (_split_of(path) and suffix(path) in ("csv", "tsv", "jsonl")):
                raise
            continue
        is_labels = posixpath.basename(path).lower().startswith("labels.")
        lists_images = (
            re.search(r"\.(jpe?g|png|webp|tiff?)\b", text, re.I) and not query.skip_errors
        )
        if table:
            found.append(table)
        elif is_standard(path) and (query.reads_label_columns if is_labels else lists_images):
            raise UserError(
                f"{path} names none of the images. Each row needs an image's path, relative to "
                "that file. Repair or remove it."
            )
    return found


def is_standard(path: str) -> bool:
    """Such a table must fit the images. Any other is read only if it does."""
    return posixpath.basename(path).lower() in _STANDARD


def _may_be_table(path: str) -> bool:
    name, ending = stem(posixpath.basename(path)).lower(), suffix(path)
    if ending in ("txt", "json"):
        return bool(_split_of(path)) or (ending == "json" and name in _JSON_TABLES)
    # Kaggle's sample_submission.csv gives every test image a made-up label.
    return ending in ("csv", "tsv", "jsonl", "parquet") and "submission" not in name


def source_heads(query: Query) -> tuple[str, str]:
    """Hugging Face's image folders add `_file_name` to the name of a column of images."""
    return query.source_head, f"{query.source_head}_file_name"


def having(tables: Sequence[Table], heads: Sequence[str]) -> list[Table]:
    """Returns the standard tables with one of these columns, or else any others with one."""
    found = [table for table in tables if table.first_column(heads) is not None]
    return [table for table in found if is_standard(table.path)] or found


def conflict(place: str, image: str) -> UserError:
    return UserError(f"{place} differs from an earlier row for {image}. Keep one of them.")


def among(found: Sequence[Table], images: Sequence[str]) -> list[Table]:
    """Returns the same tables, whose rows can now mean only these images."""
    finder = _finders(images)
    return [dataclasses.replace(table, finder=finder(table.path)) for table in found]


def stated_splits(found: Sequence[Table], query: Query) -> dict[str, str]:
    """Returns the split of each image that a column, or a table's name, gives one."""
    marks: dict[str, str] = {}
    has_held_out = any(_split_of(table.path) in splits.HELD_OUT for table in found)
    for table in found:
        column, meanings = _split_column(table)
        named = _split_of(table.path) if has_held_out else None
        named = "train" if named == "training" else named
        for place, image, cells in table.image_rows() if meanings or named else ():
            # A train.csv may set some of its rows aside, but nothing in a test.csv is trained on.
            split = (
                named if named in splits.HELD_OUT or not meanings else meanings.get(cells[column])
            )
            before = marks.setdefault(image, split) if split else split
            if before != split and "train" in (before, split) and query.split != splits.ALL:
                raise UserError(
                    f"{place} puts {image} in the split {split}, and an earlier row in {before}. "
                    f"Keep one of them. {splits.READ_ALL}."
                )
    return marks


def _split_column(table: Table) -> tuple[int, dict[object, str]]:
    columns = sorted(table.filled_columns() - table.read)
    heads = dict(enumerate(table.header))
    samples: dict[int, list[str]] = {n: [] for n in columns}
    for _, cells in table.rows() if columns else ():
        for n, sample in list(samples.items()):
            sample.append(cells[n])
            if len(sample) == 100 and len(set(sample)) > 20:  # No column of splits is so varied.
                del samples[n]
    for n in sorted(samples, key=lambda n: word(heads.get(n, "")) != "split"):
        if meanings := splits.of_column(heads.get(n, ""), samples[n][table.first :]):
            if n == len(heads) - 1 and (message := table.overflow()):
                raise UserError(message)
            table.read.add(n)
            return n, meanings
    return 0, {}


def warn_unread(found: Sequence[Table], *, has_labels: bool) -> None:
    for table in found:
        unread = [
            h for n, h in enumerate(table.header) if h and n not in {table.name_at, *table.read}
        ]
        hint = "" if has_labels else " To take classes from one, set label_column."
        messages.warn_unread("column", unread, table.path, hint)
        if absent := table.absent():
            warn(f"{table.path} lists {len(absent)} that are not there, such as {absent[0]!r}.")


def decode(data: bytes, name: str) -> str:
    """Accents are composed, as in the images' paths. DOS ends a file with 0x1A."""
    return unicodedata.normalize("NFC", files.decode_text(data, name)).rstrip("\x1a")


def _finders(images: Sequence[str]) -> Callable[[str], ImageFinder]:
    images = sorted(images)

    @functools.cache
    def below(folder: str, split: str | None) -> ImageFinder:
        # With `train/7.png` and `test/7.png`, the `7.png` of a train.csv is the first.
        inside = (
            [p for p in images if splits.named_in(posixpath.dirname(p)) == split] if split else []
        )
        return ImageFinder(folder, inside or images)

    def finder(path: str) -> ImageFinder:
        folder = posixpath.dirname(path)
        # Lists often lie in a separate folder, such as `meta/`.
        while (
            folder and not is_standard(path) and not any(p.startswith(f"{folder}/") for p in images)
        ):
            folder = posixpath.dirname(folder)
        return below(folder, _split_of(path))

    return finder


def _text(tree: Tree, index: int, path: str) -> str:
    """Parquet files and JSON lists become JSON lines."""
    try:
        data = tree.read(index, None)
        if suffix(path) == "parquet":
            import pyarrow.parquet as pq  # It is slow to import.

            records = pq.ParquetFile(io.BytesIO(data)).read(use_threads=False).to_pylist()
        elif (text := decode(data, path)).lstrip().startswith("[") and "json" in suffix(path):
            records = json.loads(text)
        else:
            return text
    except UserError:
        raise
    except Exception as error:  # Damaged archives raise errors of almost every type.
        raise UserError(f"Cannot read {path}: {error}. Repair or remove it.") from error
    lines = (json.dumps(record, ensure_ascii=False, default=str) for record in records)
    return unicodedata.normalize("NFC", "\n".join(lines))


def _split_of(path: str) -> str | None:
    """As in `train.csv` and `val_labels.csv`."""
    return splits.plainly_named(stem(posixpath.basename(path)), splits.MASK_WORDS | {"captions"})


def _parse(text: str, path: str, finder: ImageFinder, reserved: Collection[str]) -> Table | None:
    """Returns `None` if it names no image. Columns with `reserved` names hold something else.

    The table is found by the cells that name images, so titles and footers do not matter. pandas,
    CleverCSV and `csv.Sniffer` see only the text, and often misjudge the delimiter of a table with
    no header. The `csv` module does the parsing.
    """
    words, find = set(map(word, reserved)) - {""}, finder.find
    known = {*classes.COLUMNS, *CAPTION_HEADS, *words}

    def file_column(rows: list[Row], narrowest: int) -> tuple[int, int]:
        # Counting each name once tells files called 0 to 9 from labels called the same.
        cells = sorted(
            {cell for _, row in rows if len(row) >= narrowest for cell in enumerate(row)}
        )
        found = [(n, cell) for n, cell in cells if cell and find(cell)]
        heads = {(n, word(cell)) for n, cell in set(cells) - set(found)}
        with_endings = {n for n, cell in found if suffix(cell) in _EXAMPLE_SUFFIXES}
        others = {n for n, head in heads if head in words}
        others |= {n for n, head in heads if head in classes.COLUMNS} - with_endings
        masks = {n for n, head in heads if head in splits.MASK_WORDS}
        named = {n for n, head in heads if head in _FILE_HEADS} & with_endings
        counts = collections.Counter(n for n, _ in found if n not in others)

        def rank(n: int) -> tuple[bool, bool, int, bool]:
            return n not in masks & with_endings, n in named, counts[n], n in with_endings

        column = max(counts, key=rank, default=0)
        return column, counts[column]

    def fit(rows: list[Row]) -> tuple[int, int]:
        # Cut at its decimal commas, `7.png;0,7` also names an image, but no header fits that.
        count = file_column(rows, 2)[1]
        heads = {word(cell) for _, row in rows[:20] if len(row) > 1 for cell in row}
        return count and len(heads & {"filename", *known}), count

    is_json = suffix(path) in ("jsonl", "json", "parquet")
    heads = _json_heads(text, path) if is_json else {}

    def all_rows(delimiter: str) -> Iterator[Row]:
        return _split(text, delimiter, path) if delimiter else _json_rows(text, path, heads)

    delimiters = [""] if is_json else ",;\t|" + " " * (suffix(path) == "txt")
    readings = ((d, list(itertools.islice(all_rows(d), _ROWS_TO_JUDGE_BY))) for d in delimiters)
    delimiter, rows = max(readings, key=lambda reading: fit(reading[1]))
    name_at, count = max(file_column(rows, 2), file_column(rows, 1), key=lambda found: found[1] > 0)
    if not count:
        return None
    width = len(heads) or max(len(cells) for _, cells in _raw_rows(text, delimiter, path))
    first = next(n for n, (_, row) in enumerate(rows) if row[name_at:] and find(row[name_at]))
    keys, start = _header(rows[:first], {*known, "split"})
    is_controlnet = keys[name_at : name_at + 1] == ["target"] and "source" in keys
    header = [_CONTROLNET_HEADS.get(key, key) for key in keys] if is_controlnet else keys

    def padded_rows() -> Iterator[Row]:
        for line, cells in itertools.islice(all_rows(delimiter), start, None):
            if not keys or cells[: len(keys)] != keys:  # Joined tables repeat their header.
                yield line, cells + [""] * (width - len(cells))

    return Table(path, text, delimiter, header, keys, padded_rows, name_at, first - start, finder)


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
    """Lists and objects become empty cells, but for the hub's `{"bytes": null, "path": …}`."""
    value = value.get("path") if isinstance(value, dict) else value
    return captions.clean(str(value)) if isinstance(value, Label) else ""


def _json_heads(text: str, path: str) -> dict[str, bool]:
    """Returns the keys, and whether each ever holds a list of several values."""
    heads: dict[str, bool] = {}
    for _, record in json_records(text, path):
        for key, value in record.items():
            heads[key] = heads.get(key, False) or (isinstance(value, list) and len(value) > 1)
    return heads


def _json_rows(text: str, path: str, heads: dict[str, bool]) -> Iterator[Row]:
    """Gives the rows that the same table has as CSV."""

    def cell(value: object, has_lists: bool) -> str:
        is_wrapped = isinstance(value, list) and value and not has_lists
        return json_cell(value[0] if is_wrapped else value)  # type: ignore[index]

    yield 0, list(heads)
    for line, record in json_records(text, path):
        yield line, [cell(record.get(head), has_lists) for head, has_lists in heads.items()]


def _raw_rows(text: str, delimiter: str, path: str) -> Iterator[Row]:
    lines = (line[0] for line in _LINE.finditer(text))  # StringIO would take 4 bytes a letter.
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    try:
        for cells in reader:
            yield reader.line_num, cells
    except csv.Error as error:
        raise UserError(f"{path}, line {reader.line_num}: {error}. Check its quotes.") from error


def _split(text: str, delimiter: str, path: str) -> Iterator[Row]:
    rows = (
        (line, list(map(captions.clean, cells))) for line, cells in _raw_rows(text, delimiter, path)
    )
    return ((line, cells) for line, cells in rows if any(cells))


def word(cell: str) -> str:
    return re.sub(r"[\W_]", "", cell.casefold())


def _header(rows: list[Row], known: Collection[str]) -> tuple[list[str], int]:
    """Picks the header from the rows above the first image. Also returns where the data starts."""
    wide = [(n, cells) for n, (_, cells) in enumerate(rows) if sum(map(bool, cells)) > 1]
    for n, cells in reversed(wide):
        if any(word(cell) in known for cell in cells):
            return cells, n + 1
    return (wide[-1][1] if wide else []), len(rows)
