"""Parquet files as the Hugging Face hub stores images: a column of {bytes, path}."""

import contextlib
import dataclasses
import functools
import itertools
import json
import os
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from etils import epath

from diffuse.data import captions, classes, messages, ranges, splits, storage
from diffuse.data.dataset import Captions, Dataset, Texts, digest
from diffuse.data.query import Query
from diffuse.data.readers import image_files, metadata
from diffuse.errors import UserError
from diffuse.utils.progress import warn

_IMAGE_COLUMNS = ("image", "img", "jpg", "png", "pixel_values")
_LABEL_COLUMNS = ("label", "labels", "finelabel", "class", "cls", "category", *classes.COLUMNS)
_List = pa.ListType | pa.LargeListType | pa.FixedSizeListType


def image_count(path: epath.Path) -> int:
    """It is 0 for a table that holds no encoded images."""
    with contextlib.suppress(pa.ArrowException, OSError), storage.open_binary(path) as file:
        table = pq.ParquetFile(file)
        return table.metadata.num_rows * any(map(_holds_bytes, table.schema_arrow.types))
    return 0


def open_files(folder: epath.Path, names: Sequence[str], query: Query) -> Dataset:
    query.require_images()
    chosen, others = splits.choose_shards(names, query)
    shards = [_Shard(folder / name, query) for name in chosen]
    starts = np.cumsum([0] + [shard.count for shard in shards])

    def locate(row: int) -> tuple[_Shard, int]:
        number = int(np.searchsorted(starts, row, side="right")) - 1
        return shards[number], row - int(starts[number])

    def name_row(row: int) -> str:
        shard, within = locate(row)
        return f"row {within} of {shard.path}"

    if len({(shard.class_names, shard.labels is None) for shard in shards}) > 1:
        raise UserError(
            f"The Parquet files of {query.name} list different classes. Point at the files "
            "of one data set, as in 'folder/train-*.parquet'."
        )
    labels = _labels(shards, query)
    rows, lost = list(range(starts[-1])), list[int]()
    if others:
        training_labels = _labels([_Shard(folder / name, query) for name in others], query)
    else:
        groups, lost = _groups(shards, name_row, query)
        rows, training = sorted(splits.members(groups, query)), splits.training(groups)
        training_labels = [] if rows == training else [labels[row] for row in training]
    labelled = classes.number_classes(
        [labels[row] for row in rows],
        query,
        lambda n: name_row(rows[n]).replace("row", "Row", 1),
        names=shards[0].class_names,
        training_labels=training_labels,
    )
    labelled.left_out.extend(splits.lacks_split(name_row(row)) for row in lost)
    kept = np.array(rows, int)[labelled.rows]
    unread = dict.fromkeys(column for shard in shards for column in shard.unread_columns)
    hint = "" if labelled.class_names else " To take classes from one, set label_column."
    messages.warn_unread("column", list(unread), query.name, hint)
    fields = ["image", *(f for f in ("source", "mask") if any(f in s.columns for s in shards))]
    for shard in shards:
        shard.unpack(fields)

    def read(field: str, index: int) -> bytes:
        shard, row = locate(int(kept[index]))
        return shard.read(field, row)

    def name(index: int) -> str:
        return name_row(int(kept[index]))

    numbers, gaps = {}, {}
    for field in query.numeric_columns:
        if parts := [shard.numbers[field] for shard in shards if field in shard.numbers]:
            if len(parts) < len(shards) or len({part.shape[1:] for part in parts}) > 1:
                raise UserError(f"The {field}s in the files of {query.name} differ in length.")
            numbers[field] = np.concatenate(parts)[kept]
            for index in np.argwhere(~ranges.are_finite(numbers[field]))[:, 0].tolist():
                gaps[index] = f"The {field} in {name(index)} has a missing, NaN or infinite value."
    files = {field: functools.partial(read, field) for field in fields}
    stamp = digest(storage.stamp(s.path for s in shards), [s.columns for s in shards], kept)
    texts = (found := _captions(shards, name_row)) and found.subset(kept)
    images = image_files.ImageFiles(files, name, labelled, stamp, numbers, gaps, texts)
    return image_files.to_dataset(images, query)


def _labels(shards: Sequence["_Shard"], query: Query) -> list[Any]:
    """Returns a label or `None` for each row. Lists serve if they hold one, or are one-hot."""
    labels = [label for s in shards for label in s.labels or itertools.repeat(None, s.count)]
    lists = [label for label in labels if isinstance(label, list)]
    if all(len(label) <= 1 for label in lists):
        return [next(iter(label), None) if isinstance(label, list) else label for label in labels]
    if len(set(map(len, lists))) == 1 and all(
        row.count(1) == 1 == len(row) - row.count(0) for row in lists
    ):
        return [label and label.index(1) for label in labels]
    problem = f"The images of {query.name} have several labels each, which give no classes."
    if query.label_name:
        raise UserError(f"{problem} Choose another label_column, or none.")
    warn(problem)
    return [None] * len(labels)


def _groups(
    shards: Sequence["_Shard"], name: Callable[[int], str], query: Query
) -> tuple[dict[str, list[int]], list[int]]:
    """Divides the rows by a column of splits or, failing that, by the images' file names."""
    marks = dict(enumerate(mark for shard in shards for mark in shard.splits))
    is_named = bool(query.report.other_splits)
    if is_named and set(marks.values()).isdisjoint(splits.HELD_OUT):
        return {"train": list(marks)}, []
    groups, lost = splits.divided({"train": list(marks)}, marks, query)
    if len(groups) > 1 or lost or is_named or query.split == splits.ALL:
        return groups, lost
    named = splits.of_file_names(
        [path for shard in shards for path in shard.file_names()], query.name
    )
    return splits.by_names(dict(enumerate(named)), name, query), []


def _captions(shards: Sequence["_Shard"], name: Callable[[int], str]) -> Captions | None:
    if not (columns := [shard.caption_column for shard in shards if shard.caption_column]):
        return None
    found = captions.collect(texts for shard in shards for texts in shard.captions())
    return dataclasses.replace(found, origin=f"the column {columns[0]!r}", name=name)


class _Shard:
    """Parquet can only be read a row group at a time, so the images are copied to the cache."""

    def __init__(self, path: epath.Path, query: Query) -> None:
        self.path = path
        self._copies: dict[str, tuple[str, np.ndarray]] = {}
        try:
            with storage.open_binary(path) as file:
                table = pq.ParquetFile(file)
                self.count, names = table.metadata.num_rows, table.schema_arrow.names
                self.columns = _image_columns(table.schema_arrow, path, query)
                column, self.class_names = _label_column(table.schema_arrow, path, query)
                self.labels = table.read([column])[column].to_pylist() if column else None
                self.caption_column = _caption_column(table.schema_arrow, path, query)
                read = [*self.columns.values(), column, self.caption_column, *query.vector_columns]
                self.numbers: dict[str, np.ndarray] = {}
                if parts := [_numbers(table, name, path) for name in query.vector_columns]:
                    self.numbers["vector"] = np.column_stack(parts)
                for field in query.custom_fields:
                    if key := captions.find_key(names, [field]):
                        self.numbers[field] = _numbers(table, key, path)
                        read.append(key)
                split, self.splits = _splits(table, [n for n in names if n not in read])
                self.unread_columns = [n for n in names if n not in (*read, split)]
                kind = table.schema_arrow.field(self.columns["image"]).type
                self._has_paths = pa.types.is_struct(kind) and kind.get_field_index("path") >= 0
        except (pa.ArrowException, OSError) as error:
            raise self._damaged(error) from error

    def unpack(self, fields: Sequence[str]) -> None:
        for field in fields:
            if field not in self.columns:
                raise UserError(f"{self.path} has no {field} column, though other files do.")
            key = storage.stamp([self.path]), self.columns[field]
            copy = storage.cached_file(
                key, functools.partial(self._write_copy, self.columns[field])
            )
            size = 8 * (self.count + 1)
            table = storage.read_range(copy, storage.size_and_time(copy)[0] - size, size)
            self._copies[field] = os.fspath(copy), np.frombuffer(table, "<i8")

    def read(self, field: str, row: int) -> bytes:
        copy, offsets = self._copies[field]
        start, stop = offsets[row : row + 2].tolist()
        storage.check_entry_size(stop - start)
        return storage.read_range(copy, start, stop - start)

    def _write_copy(self, column: str, out: IO[bytes]) -> None:
        """Writes the files end to end, and then their offsets."""
        offsets = [0]
        for cell in self._cells(column, 32):
            data = self._bytes(cell if isinstance(cell, dict) else {"bytes": cell})
            offsets.append(offsets[-1] + out.write(data))
        out.write(struct.pack(f"<{len(offsets)}q", *offsets))

    def file_names(self) -> list[str]:
        if not self._has_paths:
            return [""] * self.count
        cells = self._cells(f"{self.columns['image']}.path", 2**16)
        return [(cell and cell["path"]) or "" for cell in cells]

    def captions(self) -> Iterator[Texts]:
        if self.caption_column is None:
            return itertools.repeat((), self.count)
        return map(captions.of_value, self._cells(self.caption_column, 1024))

    def _cells(self, column: str, batch_size: int) -> Iterator[Any]:
        try:
            with storage.open_binary(self.path) as file:
                table = pq.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
                for batch in table.iter_batches(batch_size, columns=[column], use_threads=False):
                    yield from batch[0].to_pylist()
        except (pa.ArrowException, OSError, UnicodeError) as error:
            raise self._damaged(error) from error

    def _bytes(self, cell: dict[str, Any]) -> bytes:
        if cell["bytes"] is None and cell.get("path"):
            raise UserError(
                f"The rows of {self.path} hold paths, such as {cell['path']!r}, and no image "
                "bytes. Give the folder of those images, with the labels in a metadata.csv, or "
                "save the table again with the images embedded."
            )
        return cell["bytes"] or b""

    def _damaged(self, error: Exception) -> UserError:
        return UserError(
            f"Cannot read {self.path} as Parquet ({str(error).strip()}). Download it again; a "
            "git clone needs `git lfs pull`."
        )


def _holds_bytes(kind: pa.DataType) -> bool:
    if pa.types.is_struct(kind):
        return kind.get_field_index("bytes") >= 0
    return pa.types.is_binary(kind) or pa.types.is_large_binary(kind)


def _image_columns(schema: pa.Schema, path: epath.Path, query: Query) -> dict[str, str]:
    """Returns the column of `image` and, if there and requested, those of `source` and `mask`."""
    found = [field.name for field in schema if _holds_bytes(field.type)]
    source, paired = query.source_head, {}
    if "source" in query.extra_fields and (query.source_column or source in found):
        if source not in found:
            raise UserError(
                f"{path} has no column {source!r} of encoded images. Those that it has are "
                f"{', '.join(found)}."
            )
        paired = {"source": source}
    found = [name for name in found if name != source] or ([] if paired else found)
    masks = [name for name in found if splits.names_masks(name)]
    found = [name for name in found if name not in masks] or found
    found = [name for name in found if name.lower() in _IMAGE_COLUMNS][:1] or found
    if query.wants_masks and masks and masks[0] not in found:
        paired["mask"] = masks[0]
    if len(found) != 1:
        raise UserError(
            f"{path} needs one column of encoded images, or one named 'image'. Its columns are "
            f"{', '.join(schema.names)}."
        )
    return {"image": found[0]} | paired


def _caption_column(schema: pa.Schema, path: epath.Path, query: Query) -> str | None:
    def holds_text(kind: pa.DataType) -> bool:
        if isinstance(kind, _List | pa.DictionaryType):
            kind = kind.value_type
        return kind in (pa.string(), pa.large_string(), pa.string_view(), pa.null())

    texts = [field.name for field in schema if holds_text(field.type)]
    column = captions.find_key(texts, captions.keys(query))
    if column is None and query.caption_column:
        has = f"Those that it has are {', '.join(texts)}" if texts else "It has none"
        raise UserError(f"{path} has no column {query.caption_column!r} of text. {has}.")
    return column


def _numbers(table: pq.ParquetFile, name: str, path: epath.Path) -> np.ndarray:
    """Returns a column of numbers as (N,), or of lists as (N, D), with NaN for what is missing."""
    if name not in (names := table.schema_arrow.names):
        raise UserError(f"{path} has no column {name!r}. Its columns are {', '.join(names)}.")
    column, types = table.read([name])[name], pa.types
    is_list = isinstance(column.type, _List)
    kind = column.type.value_type if is_list else column.type
    numeric = types.is_integer, types.is_floating, types.is_decimal, types.is_boolean
    if not any(test(kind) for test in numeric):
        raise UserError(f"The column {name!r} of {path} holds {column.type}. Save it as numbers.")
    rows = [cell if is_list else [cell] for cell in column.to_pylist()]
    width = next((len(row) for row in rows if row), 1)
    for number, row in enumerate(rows):
        if row and len(row) != width:
            raise UserError(
                f"Row {number} of {path} has {len(row)} numbers in {name!r}, and earlier rows "
                f"{width}. Give all the same number."
            )
    values = np.array([row or [None] * width for row in rows], np.float64)
    return values.reshape((-1, width) if is_list else -1)


def _declared_classes(schema: pa.Schema) -> dict[str, tuple[str, ...]]:
    """Returns the class names that the hub's metadata gives each column that has some."""
    metadata = json.loads((schema.metadata or {}).get(b"huggingface", b"{}"))
    found = {}
    for column, feature in metadata.get("info", {}).get("features", {}).items():
        feature = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
        if isinstance(feature, dict) and feature.get("_type") == "ClassLabel":
            found[column] = tuple(feature.get("names", ()))
    return found


def _is_plain(kind: pa.DataType) -> bool:
    kind = kind.value_type if isinstance(kind, pa.DictionaryType) else kind
    return not (pa.types.is_nested(kind) or _holds_bytes(kind))


def _label_column(
    schema: pa.Schema, path: epath.Path, query: Query
) -> tuple[str | None, tuple[str, ...]]:
    """Returns the column of labels, and its declared class names."""
    declared = _declared_classes(schema)
    kinds = {f.name: f.type.value_type if isinstance(f.type, _List) else f.type for f in schema}
    usable = [name for name, kind in kinds.items() if _is_plain(kind)]
    if query.label_name:
        column = captions.find_key(usable, [query.label_name])
        query.report.found_label_column |= column is not None
        if column is None and query.split == "train":
            raise UserError(
                f"{path} has no column {query.label_name!r} of names or numbers. Its columns are "
                f"{', '.join(schema.names)}."
            )
    else:
        free = [
            name for name in usable if name not in (*query.vector_columns, *query.custom_fields)
        ]
        usual = [name for head in _LABEL_COLUMNS for name in free if metadata.word(name) == head]
        others = [n for n in declared if n in free and not splits.of_column(n, declared[n])]
        column = next(iter(usual + others), None) if query.reads_label_columns else None
    return column, declared.get(column or "", ())


def _splits(table: pq.ParquetFile, free: Sequence[str]) -> tuple[str | None, list[str]]:
    """Returns the column of splits, and each row's split, which is empty if none is stated."""
    schema, count = table.schema_arrow, table.metadata.num_rows
    declared = _declared_classes(schema)
    for name in sorted(free, key=lambda name: name.lower() != "split"):
        if not count or not _is_plain(schema.field(name).type):
            continue
        if len(next(table.iter_batches(100, columns=[name]))[0].unique()) > 20:
            continue  # No column of splits is so varied.
        cells = table.read([name])[name].to_pylist()
        if names := dict(enumerate(declared.get(name, ()))):
            cells = [names.get(cell) for cell in cells]
        if meanings := splits.of_column(name, cells):
            return name, [meanings[cell] for cell in cells]
    return None, [""] * count
