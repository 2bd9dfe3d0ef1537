"""The format of prepared data: ArrayRecord shards, and a manifest that describes them.

A record is one view of one example: the raw bytes of its fields, in the manifest's order. With
`"flips": true` each example has two records, the second made from the mirrored pixels.

Captions are in a file of their own.
"""

import dataclasses
import os
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np
from etils import epath

from diffuse.data import prepared_captions, storage, threads
from diffuse.data.dataset import (
    ENCODED_FIELDS,
    KEEP_FLOATS,
    MIRRORED_FIELDS,
    ArraySpec,
    Dataset,
    DatasetInfo,
    Examples,
    FloatDataError,
    Query,
    UnreadableError,
    basic_spec,
    digest,
    mirror,
)
from diffuse.errors import UserError
from diffuse.utils import files

FORMAT_VERSION = 3
MANIFEST = "prepared.json"


def upgraded(manifest: dict[str, Any]) -> dict[str, Any]:
    """Fills in what format versions 1 and 2 left out."""
    unset = {"masks": None, "mask_ids_vary": False, "features_sha256": None}
    return unset | manifest


def shard_name(number: int) -> str:
    return f"shard-{number:05d}.array_record"


def record_type(fields: Sequence[dict[str, Any]]) -> np.dtype:
    return np.dtype(
        [(f["name"], np.dtype(f["dtype"]).newbyteorder("<"), tuple(f["shape"])) for f in fields]
    )


def read_manifest(folder: epath.Path) -> dict[str, Any]:
    manifest = files.read_json(folder / MANIFEST)
    files.check_format_version(manifest, FORMAT_VERSION, folder / MANIFEST)
    return upgraded(manifest)


def open_shards(folder: epath.Path, query: Query) -> Dataset:
    manifest = read_manifest(folder)
    try:
        source, captions = _ShardSource(folder, manifest), None
        if "captions" in manifest and "text" in query.extra_fields:
            captions = prepared_captions.read(folder, manifest["captions"])
        elif "captions" in manifest:
            query.account.unread.append("captions")
        spec = {
            f["name"]: ArraySpec(tuple(f["shape"]), np.dtype(f["dtype"]))
            for f in manifest["fields"]
        }
        image = basic_spec(manifest["preprocessing"]["image_shape"])["image"]
        info = DatasetInfo(
            name=query.name,
            spec=spec,
            encoded_image=None if "image" in spec else image,
            kind=query.kind,
            class_names=tuple(manifest["class_names"]),
            fingerprint=manifest["fingerprint"],
            codec=manifest["codec"],
            codec_probe=tuple(manifest["codec_probe"]),
            features=manifest["features"],
            features_sha256=manifest.get("features_sha256"),
            skipped=manifest["skipped"],
            lacks_flips=bool(manifest["codec"] or manifest["features"]) and not manifest["flips"],
            masks=manifest.get("masks"),
            mask_ids_vary=manifest.get("mask_ids_vary", False),
            path=os.fspath(folder),
        )
    except UserError:
        raise
    except (KeyError, TypeError, ValueError) as error:
        raise UserError(f"{folder / MANIFEST} is damaged. Prepare the data again.") from error
    if not info.floats:
        query.require_images()
    shape = "x".join(map(str, info.image_shape))
    if len(info.image_shape) != len(query.kind.axes):
        raise UserError(
            f"The examples of {query.name} are {shape}, and must be "
            f"({', '.join(query.kind.axes)}). Open it as the kind that it was prepared as."
        )
    wanted = query.shape(info.image_shape)
    if wanted != info.image_shape:
        raise UserError(
            f"{query.name} was prepared at {shape}, and "
            f"{'x'.join(map(str, wanted))} is asked for. Change the image size or channels to "
            "match, or prepare the images again."
        )
    return Dataset(source, _as_asked(info, query), captions=captions)


def _as_asked(info: DatasetInfo, query: Query) -> DatasetInfo:
    if info.floats and not query.floats:
        raise FloatDataError(f"{query.name} is float data. {KEEP_FLOATS}.")
    if query.floats and not info.floats:
        raise UserError(
            f"{query.name} was rounded to 8 bits when it was prepared, and floats are asked for. "
            "Prepare the data again with --floats."
        )
    if info.floats:
        query.account.values = "as float32"
    opened = {"image", "label", "mask", *ENCODED_FIELDS, *query.extra_fields}
    if not (unread := [field for field in info.fields if field not in opened]):
        return info
    query.account.unread += unread
    spec = {field: value for field, value in info.spec.items() if field in opened}
    return dataclasses.replace(info, spec=spec, fingerprint=digest(info.fingerprint, list(spec)))


class _ShardSource:
    decodes = False

    def __init__(self, folder: epath.Path, manifest: dict[str, Any]) -> None:
        self._count, self._per_shard = manifest["count"], manifest["examples_per_shard"]
        self._views = 2 if manifest["flips"] else 1
        self._type = record_type(manifest["fields"])
        self._shards = [
            _whole_shard(folder / shard_name(number), size)
            for number, size in enumerate(manifest["shard_bytes"])
        ]

    def __len__(self) -> int:
        return self._count

    def read(self, indices: np.ndarray, flipped: np.ndarray, fields: Sequence[str]) -> Examples:
        types = {field: self._type[field] for field in fields}
        batch = {f: np.empty((len(indices), *t.shape), t.base) for f, t in types.items()}
        numbers, within = np.divmod(indices, self._per_shard)
        positions = within * self._views + (flipped if self._views == 2 else 0)
        for place, (number, position) in enumerate(zip(numbers, positions.tolist(), strict=True)):
            record = np.frombuffer(self._shards[number].read(position), self._type)
            for field, values in batch.items():
                values[place] = record[field][0]
        if self._views == 1:
            for field in batch.keys() & MIRRORED_FIELDS:
                mirror(batch[field], flipped)
        return batch


def _whole_shard(path: epath.Path, size: int) -> "RecordFile":
    if not path.exists() or path.stat().length != size:
        raise UserError(f"{path} is missing or cut short. Copy or prepare the data again.")
    return RecordFile(path)


def is_sound(path: epath.Path, records: int) -> bool:
    """Reads a whole shard. ArrayRecord checks each record against a sum of its own."""
    file = RecordFile(path)
    try:
        return all(file.read(position) for position in range(records))
    except UnreadableError:
        return False


def are_sound(folder: epath.Path, query: Query) -> bool:
    """Whether prepared data opens. Only the shards that changed after the manifest are read."""
    try:
        dataset, manifest = open_shards(folder, query), read_manifest(folder)
        dataset.read([0, -1])
    except (ValueError, IndexError):
        return False
    _, finished = storage.size_and_time(folder / MANIFEST)
    return all(
        storage.size_and_time(path)[1] < finished or is_sound(path, records)
        for path, records in planned_shards(folder, manifest).items()
    )


def planned_shards(folder: epath.Path, plan: dict[str, Any]) -> dict[epath.Path, int]:
    """Returns each shard's path and number of records."""
    spans = threads.chunks(0, plan["count"], plan["examples_per_shard"])
    views = 2 if plan["flips"] else 1
    return {folder / shard_name(n): len(span) * views for n, span in enumerate(spans)}


class RecordFile:
    """Random access to an ArrayRecord file, from any thread. It opens on first use."""

    def __init__(self, path: epath.PathLike) -> None:
        self._path, self._lock = os.fspath(path), threading.Lock()
        self._reader: Any = None

    def read(self, position: int) -> bytes:
        with self._lock:
            try:
                if self._reader is None:
                    from array_record.python.array_record_module import ArrayRecordReader

                    options = "readahead_buffer_size:0,max_parallelism:0"
                    self._reader = ArrayRecordReader(
                        storage.local_copy(self._path), options, file_reader_buffer_size=4096
                    )
                return self._reader.read([position])[0]
            except (RuntimeError, IndexError, ValueError) as error:
                self._reader = None  # A reader that has failed once fails for every record.
                raise UnreadableError(f"Record {position} of {self._path} is damaged.") from error
