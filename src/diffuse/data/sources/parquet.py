"""Parquet files as the Hugging Face hub stores images: a column of {bytes, path}."""

import json
import os
import struct
from collections.abc import Iterator, Sequence
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from etils import epath

from diffuse.data import account, classes, splits, storage
from diffuse.data.dataset import Query
from diffuse.data.survey import ImageFiles
from diffuse.errors import UserError

_IMAGE_COLUMNS = ("image", "img", "jpg", "png")
_LABEL_COLUMNS = ("label", "labels", "fine_label", "class", "cls", "category")


def parquet_images(folder: epath.Path, names: Sequence[str], query: Query) -> ImageFiles:
    shards = [_Shard(folder / name) for name in splits.choose_shards(names, query)]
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
            training_labels=[label for n in training for label in _Shard(folder / n).labels or ()],
        )
    for shard in shards:
        shard.unpack()

    def locate(index: int) -> tuple[_Shard, int]:
        number = int(np.searchsorted(starts, index, side="right")) - 1
        return shards[number], index - int(starts[number])

    def read(index: int) -> bytes:
        shard, row = locate(index)
        return shard.read(row)

    def name(index: int) -> str:
        shard, row = locate(index)
        return f"row {row} of {shard.path}"

    return ImageFiles(read, name, numbers, class_names, storage.stamp(s.path for s in shards))


class _Shard:
    """Parquet can only be read a row group at a time, so the images are copied to the cache."""

    def __init__(self, path: epath.Path) -> None:
        self.path = path
        try:
            with storage.open_binary(path) as file:
                table = pq.ParquetFile(file)
                self.count = table.metadata.num_rows
                self._column = _image_column(table.schema_arrow, path)
                column, self.class_names = _label_column(table.schema_arrow)
                self.labels = table.read([column])[column].to_pylist() if column else None
                names = table.schema_arrow.names
                self.unread_columns = [n for n in names if n not in (self._column, column)]
                marks = table.read([n for n in names if n.lower() in splits.COLUMN_NAMES])
                self.marks = [str(mark) for cells in marks.columns for mark in cells.to_pylist()]
        except (pa.ArrowException, OSError) as error:
            raise self._damaged(error) from error

    def unpack(self) -> None:
        self._copy = os.fspath(storage.unpacked(storage.stamp([self.path]), self._write_copy))
        size = 8 * (self.count + 1)
        table = storage.read_range(self._copy, storage.size_and_time(self._copy)[0] - size, size)
        self._offsets = np.frombuffer(table, "<i8")

    def read(self, row: int) -> bytes:
        start, stop = self._offsets[row : row + 2].tolist()
        storage.check_entry_size(stop - start)
        return storage.read_range(self._copy, start, stop - start)

    def _write_copy(self, out: IO[bytes]) -> None:
        """Writes the files end to end, and then their offsets."""
        offsets = [0]
        for data in self._images():
            offsets.append(offsets[-1] + out.write(data))
        out.write(struct.pack(f"<{len(offsets)}q", *offsets))

    def _images(self) -> Iterator[bytes]:
        try:
            with storage.open_binary(self.path) as file:
                table = pq.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
                for batch in table.iter_batches(32, columns=[self._column], use_threads=False):
                    for cell in batch[0].to_pylist():
                        yield self._bytes(cell if isinstance(cell, dict) else {"bytes": cell})
        except (pa.ArrowException, OSError) as error:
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


def _image_column(schema: pa.Schema, path: epath.Path) -> str:
    def holds_bytes(kind: pa.DataType) -> bool:
        if pa.types.is_struct(kind):
            return kind.get_field_index("bytes") >= 0
        return pa.types.is_binary(kind) or pa.types.is_large_binary(kind)

    found = [field.name for field in schema if holds_bytes(field.type)]
    found = [name for name in found if name.lower() in _IMAGE_COLUMNS][:1] or found
    if len(found) != 1:
        raise UserError(
            f"{path} needs one column of encoded images, or one named 'image'. Its columns are "
            f"{', '.join(schema.names)}."
        )
    return found[0]


def _label_column(schema: pa.Schema) -> tuple[str | None, tuple[str, ...]]:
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
    column = next((name for name in [*usual, *declared] if name in schema.names), None)
    return column, declared.get(column or "", ())
