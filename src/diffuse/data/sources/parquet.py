"""Parquet files as the Hugging Face hub stores images: a column of {bytes, path}."""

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

from diffuse.data import account, caption_store, captions, classes, floats, splits, storage
from diffuse.data.dataset import SOURCE_COLUMN, Captions, Query, Texts, digest
from diffuse.data.survey import ImageFiles
from diffuse.errors import UserError

_IMAGE_COLUMNS = ("image", "img", "jpg", "png")
_LABEL_COLUMNS = ("label", "labels", "fine_label", "class", "cls", "category")
_List = pa.ListType | pa.LargeListType | pa.FixedSizeListType


def parquet_images(folder: epath.Path, names: Sequence[str], query: Query) -> ImageFiles:
    shards = [_Shard(folder / name, query) for name in splits.choose_shards(names, query)]
    unread = dict.fromkeys(column for shard in shards for column in shard.unread_columns)
    account.warn_of_unread("column", list(unread), query.name)
    if query.split == "train":
        splits.warn_of_held_out((mark for shard in shards for mark in shard.marks), query.name)
    starts = np.cumsum([0] + [shard.count for shard in shards])
    if len({(shard.class_names, shard.labels is None) for shard in shards}) > 1:
        raise UserError(
            f"The Parquet files of {query.name} list different classes. Point at the files "
            "of one data set, as in 'folder/train-*.parquet'."
        )
    labels = [label for shard in shards for label in shard.labels or ()]
    if all(label is None for label in labels):
        numbers, class_names = classes.unlabelled(starts[-1])
        if labels:
            account.warn(f"The label column of {query.name} is empty.")
    elif None in labels:
        raise UserError(f"Row {labels.index(None)} of {query.name} has no label. Give it one.")
    else:
        training = [] if query.split == "train" else splits.training_shards(names, query.name)
        numbers, class_names = classes.number_classes(
            labels,
            query.name,
            names=shards[0].class_names,
            training_labels=[
                label for n in training for label in _Shard(folder / n, query).labels or ()
            ],
        )
    fields = ["image", *(["source"] if any("source" in s.columns for s in shards) else [])]
    for shard in shards:
        shard.unpack(fields)

    def locate(index: int) -> tuple[_Shard, int]:
        number = int(np.searchsorted(starts, index, side="right")) - 1
        return shards[number], index - int(starts[number])

    def read(field: str, index: int) -> bytes:
        shard, row = locate(index)
        return shard.read(field, row)

    def name(index: int) -> str:
        shard, row = locate(index)
        return f"row {row} of {shard.path}"

    vectors, faults = None, {}
    if query.vector_columns:
        if len({shard.vectors.shape[1] for shard in shards}) > 1:
            raise UserError(f"The vectors in the files of {query.name} differ in length.")
        vectors = np.concatenate([shard.vectors for shard in shards])
        is_sound = np.asarray(floats.are_finite(vectors).all(axis=1))
        for index in np.flatnonzero(~is_sound).tolist():
            faults[index] = f"The vector in {name(index)} has a missing, NaN or infinite value."
        vectors = np.where(is_sound[:, None], vectors, 0).astype(np.float32)
    return ImageFiles(
        read=functools.partial(read, "image"),
        name=name,
        labels=numbers,
        class_names=class_names,
        stamp=digest(storage.stamp(s.path for s in shards), [s.columns for s in shards]),
        read_source=functools.partial(read, "source") if "source" in fields else None,
        vectors=vectors,
        faults=faults,
        captions=_captions(shards, name),
    )


def _captions(shards: Sequence["_Shard"], name: Callable[[int], str]) -> Captions | None:
    if not (columns := [shard.caption_column for shard in shards if shard.caption_column]):
        return None
    found = caption_store.collect(texts for shard in shards for texts in shard.captions())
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
                self.columns = _picture_columns(table.schema_arrow, path, query)
                column, self.class_names = _label_column(table.schema_arrow, query.vector_columns)
                self.labels = table.read([column])[column].to_pylist() if column else None
                numbers = [_numbers(table, name, path) for name in query.vector_columns]
                self.vectors = np.hstack([np.zeros((self.count, 0)), *numbers])
                self.caption_column = _caption_column(table.schema_arrow, path, query)
                read = *self.columns.values(), column, self.caption_column, *query.vector_columns
                self.unread_columns = [n for n in names if n not in read]
                marks = table.read([n for n in names if n.lower() in splits.COLUMN_NAMES])
                self.marks = [str(mark) for cells in marks.columns for mark in cells.to_pylist()]
        except (pa.ArrowException, OSError) as error:
            raise self._damaged(error) from error

    def unpack(self, fields: Sequence[str]) -> None:
        for field in fields:
            if field not in self.columns:
                raise UserError(f"{self.path} has no paired images, though other files do.")
            key = storage.stamp([self.path]), self.columns[field]
            copy = storage.unpacked(key, functools.partial(self._write_copy, self.columns[field]))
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


def _picture_columns(schema: pa.Schema, path: epath.Path, query: Query) -> dict[str, str]:
    """Returns the column of `image` and, if it is there and asked for, of `source`."""

    def holds_bytes(kind: pa.DataType) -> bool:
        if pa.types.is_struct(kind):
            return kind.get_field_index("bytes") >= 0
        return pa.types.is_binary(kind) or pa.types.is_large_binary(kind)

    found = [field.name for field in schema if holds_bytes(field.type)]
    source, paired = query.source_column or SOURCE_COLUMN, {}
    if "source" in query.extra_fields and (query.source_column or source in found):
        if source not in found:
            raise UserError(
                f"{path} has no column {source!r} of encoded images. Those that it has are "
                f"{', '.join(found)}."
            )
        paired = {"source": source}
    found = [name for name in found if name != source] or ([] if paired else found)
    found = [name for name in found if name.lower() in _IMAGE_COLUMNS][:1] or found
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
    """Returns a column of numbers, or of lists of them, as (N, D) with NaN for what is missing."""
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
    return np.array([row or [None] * width for row in rows], np.float64).reshape(-1, width)


def _label_column(schema: pa.Schema, taken: Sequence[str]) -> tuple[str | None, tuple[str, ...]]:
    """Returns the column of labels, and the class names that the hub's metadata gives it."""
    metadata = json.loads((schema.metadata or {}).get(b"huggingface", b"{}"))
    features: dict[str, Any] = metadata.get("info", {}).get("features", {})
    declared = {
        column: tuple(feature.get("names", ()))
        for column, feature in features.items()
        if isinstance(feature, dict) and feature.get("_type") == "ClassLabel"
    }
    columns = {name.lower(): name for name in schema.names}
    usual = [columns[name] for name in _LABEL_COLUMNS if name in columns]
    free = set(schema.names) - set(taken)
    column = next((name for name in [*usual, *declared] if name in free), None)
    return column, declared.get(column or "", ())
