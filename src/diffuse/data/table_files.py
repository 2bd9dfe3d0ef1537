"""Finds the tables that lie among images, and the splits that they state."""

import dataclasses
import functools
import io
import json
import posixpath
import re
import unicodedata
from collections.abc import Callable, Collection, Sequence

from diffuse.data import account, splits, tables
from diffuse.data.dataset import Query
from diffuse.data.tables import Table
from diffuse.data.tree import ImageFinder, Tree, stem, suffix
from diffuse.errors import UserError
from diffuse.utils import files
from diffuse.utils.progress import warn

_STANDARD = ("labels.csv", "labels.tsv", "metadata.csv", "metadata.jsonl", "metadata.parquet")
_JSON_TABLES = ("prompt", "metadata", "labels")


def is_standard(path: str) -> bool:
    """Such a table must fit the images. Any other is read only if it does."""
    return posixpath.basename(path).lower() in _STANDARD


def may_be_table(path: str) -> bool:
    name, ending = stem(posixpath.basename(path)).lower(), suffix(path)
    if ending in ("txt", "json"):
        return bool(_split_of(path)) or (ending == "json" and name in _JSON_TABLES)
    # Kaggle's sample_submission.csv gives every test image a made-up label.
    return ending in ("csv", "tsv", "jsonl", "parquet") and "submission" not in name


def decode(data: bytes, name: str) -> str:
    """Accents are composed, as in the images' paths. DOS ends a file with 0x1A."""
    return unicodedata.normalize("NFC", files.decode_text(data, name)).rstrip("\x1a")


def read_all(
    tree: Tree,
    candidates: dict[str, int],
    images: Sequence[str],
    reserved: Collection[str],
    query: Query,
) -> list[Table]:
    """Returns the tables that name some of the images."""
    finder, found = _finders(images), []
    for path, index in candidates.items():
        try:
            text = _text(tree, index, path)
            table = tables.parse(text, path, finder(path), reserved)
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


def among(found: Sequence[Table], images: Sequence[str]) -> list[Table]:
    """Returns the same tables, whose rows can now mean only these images."""
    finder = _finders(images)
    return [dataclasses.replace(table, finder=finder(table.path)) for table in found]


def _finders(images: Sequence[str]) -> Callable[[str], ImageFinder]:
    images = sorted(images)

    @functools.cache
    def below(folder: str, split: str | None) -> ImageFinder:
        # With `train/7.png` and `test/7.png`, the `7.png` of a train.csv is the first.
        own = [p for p in images if splits.named_in(posixpath.dirname(p)) == split] if split else []
        return ImageFinder(folder, own or images)

    def finder(path: str) -> ImageFinder:
        folder = posixpath.dirname(path)
        # Lists often lie in a folder of their own, such as `meta/`.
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


def stated_splits(found: Sequence[Table], query: Query) -> dict[str, str]:
    """Returns the split of each image that a column, or a table's name, gives one."""
    marks: dict[str, str] = {}
    has_held_out = any(_split_of(table.path) in splits.HELD_OUT for table in found)
    for table in found:
        column, meanings = _split_column(table)
        own = _split_of(table.path) if has_held_out else None
        own = "train" if own == "training" else own
        for place, image, cells in table.image_rows() if meanings or own else ():
            # A train.csv may set some of its rows aside, but nothing in a test.csv is trained on.
            split = own if own in splits.HELD_OUT or not meanings else meanings.get(cells[column])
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
    for n in sorted(samples, key=lambda n: tables.word(heads.get(n, "")) != "split"):
        if meanings := splits.of_column(heads.get(n, ""), samples[n][table.first :]):
            if n == len(heads) - 1 and (message := table.overflow()):
                raise UserError(message)
            table.read.add(n)
            return n, meanings
    return 0, {}


def warn_of_the_rest(found: Sequence[Table], *, has_labels: bool) -> None:
    for table in found:
        unread = [
            h for n, h in enumerate(table.header) if h and n not in {table.name_at, *table.read}
        ]
        hint = "" if has_labels else " To take classes from one, set label_column."
        account.warn_of_unread("column", unread, table.path, hint)
        if absent := table.absent():
            warn(f"{table.path} lists {len(absent)} that are not there, such as {absent[0]!r}.")
