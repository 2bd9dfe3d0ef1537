"""The format of prepared data: ArrayRecord shards, captions, and a manifest that describes them.

A record is one view of one example: the raw bytes of its fields, in the manifest's order. With
`"flips": true` each example has two records, the second made from the mirrored pixels.
"""

import contextlib
import dataclasses
import os
import tempfile
import threading
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from etils import epath

from diffuse import migrations
from diffuse.data import captions, storage, threads
from diffuse.data.dataset import (
    ENCODED_FIELDS,
    KEEP_FLOATS,
    ArraySpec,
    Captions,
    Dataset,
    DatasetInfo,
    Examples,
    FloatDataError,
    Reader,
    UnreadableError,
    digest,
)
from diffuse.data.query import Query
from diffuse.data.recordings import Recording
from diffuse.errors import UserError
from diffuse.utils import files
from diffuse.utils.trees import Json

FORMAT_VERSION = 3
MANIFEST, CAPTIONS = "prepared.json", "captions.jsonl"


def shard_name(number: int) -> str:
    return f"shard-{number:05d}.array_record"


def read_manifest(folder: epath.Path) -> Json:
    manifest = files.read_json(folder / MANIFEST)
    files.check_format_version(manifest, FORMAT_VERSION, folder / MANIFEST)
    return migrations.shards(manifest)


def planned(folder: epath.Path, plan: Json) -> dict[epath.Path, range]:
    """Returns each shard's path, and the examples in it."""
    spans = threads.chunks(0, plan["count"], plan["examples_per_shard"])
    return {folder / shard_name(number): span for number, span in enumerate(spans)}


def open_shards(folder: epath.Path, query: Query) -> Dataset:
    manifest = read_manifest(folder)
    try:
        dataset = _open(folder, manifest, query)
    except UserError:
        raise
    except (KeyError, TypeError, ValueError) as error:
        raise UserError(f"{folder / MANIFEST} is damaged. Prepare the data again.") from error
    _check_fits(dataset.info, query)
    return dataset


def _open(folder: epath.Path, manifest: Json, query: Query) -> Dataset:
    texts = None
    if "captions" in manifest and "text" in query.extra_fields:
        texts = _read_captions(folder, manifest["captions"])
    elif "captions" in manifest:
        query.report.unread.append("captions")
    reader, fingerprint = _reader(folder, manifest), manifest["fingerprint"]
    wanted = {"image", "label", "mask", *ENCODED_FIELDS, *query.extra_fields}
    if unread := [field for field in reader.fields if field not in wanted]:
        query.report.unread += unread
        reader = dataclasses.replace(reader, fields=[f for f in reader.fields if f in wanted])
        fingerprint = digest(fingerprint, reader.fields)
    encoded = manifest["preprocessing"]
    image = ArraySpec(tuple(encoded["image_shape"]), np.dtype(encoded.get("dtype", "uint8")))
    copied = (
        "has_missing",
        "skipped",
        "masks",
        "mask_ids_vary",
        "codec",
        "features",
        "features_sha256",
    )
    info = query.fitted(**manifest["kind"]).info(
        reader,
        fingerprint,
        manifest["class_names"],
        **{key: manifest[key] for key in copied},
        codec_probe=tuple(manifest["codec_probe"]),
        encoded_image=None if "image" in reader.fields else image,
        lacks_flips=bool(manifest["codec"] or manifest["features"]) and not manifest["flips"],
        path=os.fspath(folder),
    )
    counts = manifest["sequences"]
    return Dataset(reader, info, texts, recording=Recording.of(counts) if counts else None)


def _check_fits(info: DatasetInfo, query: Query) -> None:
    if not info.floats and len(info.image_shape) == 3:
        query.require_images()
    stored, wanted = (
        "x".join(map(str, shape)) for shape in (info.image_shape, query.shape(info.image_shape))
    )
    if len(info.image_shape) != len(query.kind.axes):
        raise UserError(
            f"The examples of {query.name} are {stored}, and must be {query.axes}. Open it as the "
            "kind that it was prepared as."
        )
    if query.length not in (None, info.image_shape[0]):
        raise UserError(
            f"{query.name} was prepared in windows of {info.image_shape[0]}, and {query.length} is "
            "requested. Change the length to match, or use the recording itself."
        )
    if query.normalise not in (None, getattr(info.kind, "normalised", False)):
        raise UserError(
            f"{query.name} was prepared with normalise={not query.normalise}. Leave that unset, "
            "or prepare the volumes again."
        )
    if wanted != stored:
        raise UserError(
            f"{query.name} was prepared at {stored}, and {wanted} is requested. Change the image "
            "size or channels to match, or prepare the images again."
        )
    if info.floats and not query.floats:
        raise FloatDataError(f"{query.name} is float data. {KEEP_FLOATS}.")
    if query.floats and not info.floats:
        raise UserError(
            f"{query.name} was rounded to 8 bits when it was prepared, and floats are requested. "
            "Prepare the data again with --floats."
        )
    if info.floats:
        query.report.values = "as float32"


def _reader(folder: epath.Path, manifest: Json) -> Reader:
    record_type, shards = _record_type(manifest["fields"]), []
    per_shard = manifest["examples_per_shard"] * (1 + manifest["flips"])
    for number, size in enumerate(manifest["shard_bytes"]):
        if not (path := folder / shard_name(number)).exists() or path.stat().length != size:
            raise UserError(f"{path} is missing or cut short. Copy or prepare the data again.")
        shards.append(RecordFile(path))

    def read(rows: np.ndarray, fields: Sequence[str]) -> Examples:
        batch = {field: np.empty(len(rows), record_type[field]) for field in fields}
        for index, row in enumerate(rows.tolist()):
            record = np.frombuffer(shards[row // per_shard].read(row % per_shard), record_type)
            for field, values in batch.items():
                values[index] = record[field][0]
        return batch

    fields = [field["name"] for field in manifest["fields"]]
    return Reader(manifest["count"], fields, read, stores_flips=manifest["flips"])


def describe(batch: Examples) -> list[Json]:
    """Returns the manifest's `fields`."""
    return [
        {"name": name, "dtype": values.dtype.name, "shape": list(values.shape[1:])}
        for name, values in batch.items()
    ]


def _record_type(fields: Sequence[Json]) -> np.dtype:
    return np.dtype(
        [(f["name"], np.dtype(f["dtype"]).newbyteorder("<"), tuple(f["shape"])) for f in fields]
    )


def to_records(views: list[Examples]) -> Iterator[bytes]:
    """Takes a batch as it is and, with flips, mirrored."""
    shape = len(views[0]["label"]), len(views)
    records = np.empty(shape, _record_type(describe(views[0])))
    for column, view in enumerate(views):
        for field, values in view.items():
            records[field][:, column] = values
    return (record.tobytes() for record in records.ravel())


def write_captions(texts: Captions, folder: epath.Path) -> Json:
    """Returns the manifest's entry."""
    with files.replacing(folder / CAPTIONS) as partial:
        with partial.open("wb") as file:
            captions.write(captions.each(texts), file)  # type: ignore[arg-type]
        files.flush(partial)
    sha256 = captions.load(folder / CAPTIONS).fingerprint
    return {"sha256": sha256, "fingerprint": texts.fingerprint}


def _read_captions(folder: epath.Path, entry: Json) -> Captions:
    found = captions.load(folder / CAPTIONS) if (folder / CAPTIONS).exists() else None
    if found is None or found.fingerprint != entry["sha256"]:
        raise UserError(
            f"{folder / CAPTIONS} is missing, or has changed since it was prepared. Copy it "
            "again, or run the same `diffuse prepare` again, which keeps the shards."
        )
    return dataclasses.replace(found, fingerprint=entry["fingerprint"])


def is_intact(path: epath.Path, records: int) -> bool:
    """Reads a whole shard. ArrayRecord checks each record against its checksum."""
    file = RecordFile(path)
    try:
        return all(file.read(position) for position in range(records))
    except UnreadableError:
        return False


def are_intact(folder: epath.Path, query: Query) -> bool:
    """Whether prepared data opens. Only the shards that changed after the manifest are read."""
    try:
        dataset, manifest = open_shards(folder, query), read_manifest(folder)
        dataset.read([0, -1])
    except (ValueError, IndexError):
        return False
    _, finished = storage.size_and_time(folder / MANIFEST)
    return all(
        storage.size_and_time(path)[1] < finished
        or is_intact(path, len(span) * (1 + manifest["flips"]))
        for path, span in planned(folder, manifest).items()
    )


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


def write_records(path: epath.Path, records: Iterable[bytes]) -> None:
    from array_record.python.array_record_module import ArrayRecordWriter

    with local_then_moved(path) as local:
        # One record to a chunk gives random access. Latents and features hardly compress.
        writer = ArrayRecordWriter(local, "group_size:1,uncompressed,max_parallelism:1")
        try:
            for record in records:
                with _as_os_error(path):
                    writer.write(record)
        finally:
            with _as_os_error(path):
                writer.close()


@contextlib.contextmanager
def _as_os_error(path: epath.Path) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:  # How ArrayRecord reports a full disk.
        raise OSError(f"Cannot write {path}: {error}") from error


@contextlib.contextmanager
def local_then_moved(path: epath.Path) -> Iterator[str]:
    """Yields a local name, since ArrayRecord and zipfile cannot write to object stores."""
    with files.replacing(path) as partial:
        if files.is_remote(path):
            with tempfile.TemporaryDirectory() as folder:
                yield f"{folder}/file"
                epath.Path(f"{folder}/file").copy(partial)
        else:
            yield os.fspath(partial)
            # Resuming trusts any shard that has its final name, even after a power cut.
            files.flush(partial)
