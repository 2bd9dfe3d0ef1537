"""`tf.Example` records, read without TensorFlow: TFDS, and DeepMind's multi-object data."""

import gzip
import hashlib
import math
import os
import struct
import zlib
from collections.abc import Callable, Iterator
from typing import IO, Any

import numpy as np
from etils import epath

from diffuse.data import classes, messages, splits, storage, transforms
from diffuse.data.dataset import Dataset, Reader, digest
from diffuse.data.query import Query
from diffuse.data.readers import arrays, image_files
from diffuse.data.shards import RecordFile
from diffuse.errors import UserError
from diffuse.utils.progress import Progress

SUFFIXES = (".tfrecords", ".tfrecord", ".tfrecords.gz", ".tfrecord.gz")
_CLEVR = 240, 320, 3
# The files do not state their shape, but each has another number of bytes.
_SHAPES = {math.prod(shape): shape for shape in [(35, 35, 3), (64, 64, 1), (64, 64, 3), _CLEVR]}
_CLEVR_CROP = slice(29, 221), slice(64, 256)
_ROOM_SURFACES = 4


def open_tfds(source: str | epath.Path, query: Query) -> Dataset:
    """Opens a data set by its name, building it if need be, or by the folder of one version."""
    query.require_images()
    import tensorflow_datasets as tfds  # It is slow to import.

    info = _builder(tfds, source).info
    image_key = _feature(info.features, tfds.features.Image, "image")
    label_key = _feature(info.features, tfds.features.ClassLabel, query.label_name or "label")
    query.report.found_label_column = label_key is not None and label_key == query.label_name
    label_key = label_key if query.reads_label_columns else None
    if image_key is None:
        raise UserError(f"{query.name} has no image feature. Choose a data set of images.")
    available = list(info.splits)
    if len(available) == 1:
        splits.require_train(query)
        query.report.split = available[0]
    chosen = (
        available if len(available) == 1 else splits.members({n: [n] for n in available}, query)
    )
    unread = sorted(set(info.features.keys()) - {image_key, label_key})
    messages.warn_unread("feature", unread, query.name)
    paths = [epath.Path(path) for split in chosen for path in info.splits[split].filepaths]
    lengths = [length for split in chosen for length in info.splits[split].shard_lengths]
    if absent := [path for path in paths if not path.exists()]:
        raise UserError(f"{absent[0]} is missing. Copy or build the data set again.")
    file_format = info.file_format.value if info.file_format else "tfrecord"
    if file_format not in ("tfrecord", "array_record"):
        raise UserError(
            f"{query.name} is stored as {file_format}. Build it with --file_format=array_record."
        )
    readers = [
        RecordFile(path).read if file_format == "array_record" else _tfrecord_reader(path, length)
        for path, length in zip(paths, lengths, strict=True)
    ]
    starts, stamp = np.cumsum([0, *lengths]), storage.stamp(paths)

    def example(index: int) -> Any:
        number = int(np.searchsorted(starts, index, side="right")) - 1
        return _features(readers[number](index - int(starts[number])))

    def label(index: int) -> int:
        try:
            return example(index)[label_key].int64_list.value[0]
        except Exception:  # The check of the images names this record, and stops or skips it.
            return 0

    labels, names = [-1] * starts[-1], ()
    if label_key is not None:
        key = "tfds", stamp, label_key
        labels = storage.cached(key, lambda: list(map(label, range(starts[-1]))))
        names = info.features[label_key].names
    labelled = classes.number_classes(
        labels, query, lambda row: f"Example {row} of {query.name}", names=names
    )
    rows = labelled.rows
    images = image_files.ImageFiles(
        {"image": lambda index: example(int(rows[index]))[image_key].bytes_list.value[0]},
        lambda index: f"example {rows[index]} of {query.name}",
        labelled,
        digest(stamp, image_key, rows),
    )
    return image_files.to_dataset(images, query)


def _builder(tfds: Any, source: str | epath.Path) -> Any:
    try:
        if not isinstance(source, str):
            return tfds.builder_from_directory(os.fspath(source))
        builder = tfds.builder(source)
        if not builder.is_prepared():
            builder.download_and_prepare()
        return builder
    except ModuleNotFoundError as error:
        raise UserError(f"TFDS needs the module {error.name} for {source}. Install it.") from error
    except Exception as error:  # TFDS has no common error type, and its messages run to pages.
        reason = next(iter(str(error).strip().splitlines()), type(error).__name__)
        raise UserError(
            f"TFDS cannot open {source}: {reason.rstrip('.')}. Check the name, or build it with "
            "`tfds build` and set TFDS_DATA_DIR."
        ) from error


def _feature(features: Any, kind: type, usual_name: str) -> str | None:
    keys = features.keys() if hasattr(features, "keys") else ()
    found = sorted(key for key in keys if isinstance(features[key], kind))
    found.sort(key=lambda key: not splits.MASK_WORDS.isdisjoint(splits.words(key)))
    return usual_name if usual_name in found else next(iter(found), None)


def _tfrecord_reader(path: epath.Path, count: int) -> Callable[[int], bytes]:
    """TFDS's data source gives random access only to ArrayRecord files."""

    def find_spans() -> list[tuple[int, int]]:
        with storage.open_binary(path) as file:
            spans = [(file.tell() - 4 - len(data), len(data)) for data in _records(file, path)]
        if len(spans) != count:
            raise _damaged(path)
        return spans

    spans = np.array(storage.cached(("tfrecord spans", storage.stamp([path])), find_spans))
    return lambda position: storage.read_range(path, *spans[position].tolist())


def _records(file: IO[bytes], path: epath.Path) -> Iterator[bytes]:
    """A record is a length (8 bytes), a CRC (4), the data and a CRC.

    TensorBoard's reader takes no gzip, gives no offsets, and computes each CRC in Python.
    """
    is_gzip = file.read(3) == b"\x1f\x8b\x08"
    file.seek(0)
    stream: Any = gzip.GzipFile(fileobj=file) if is_gzip else file
    try:
        while header := stream.read(12):
            (size,) = struct.unpack("<Q4x", header)
            storage.check_entry_size(size)
            data = stream.read(size)
            if len(stream.read(4)) < 4:
                raise EOFError
            yield data
    except (EOFError, ValueError, struct.error, zlib.error, gzip.BadGzipFile) as error:
        raise _damaged(path) from error


def _damaged(path: epath.Path) -> UserError:
    return UserError(f"{path} is damaged or cut short. Copy, download or build it again.")


def _features(record: bytes) -> Any:
    from tensorflow_datasets.proto import tf_example_pb2

    return tf_example_pb2.Example.FromString(record).features.feature


def open_multi_object(path: epath.Path, query: Query) -> Dataset:
    """Opens Tetrominoes, CLEVR, Multi-dSprites or Objects Room.

    Each is one gzipped file with no random access. It is unpacked once, into rows of pixels with
    the mask's id as a last channel.
    """
    query.require_images()
    splits.require_train(query)
    key, size = ("multi_object", storage.stamp([path])), storage.size_and_time(path)[0]
    with storage.open_binary(path) as file:
        if (record := next(_records(file, path), None)) is None:
            raise _damaged(path)
    stored = _scene(record, query.name).shape

    def unpack(out: IO[bytes]) -> None:
        progress = Progress("Unpacking", math.ceil(size / 2**20), unit="MiB")
        with storage.open_binary(path) as file, progress:
            for record in _records(file, path):
                if (scene := _scene(record, query.name)).shape != stored:
                    raise _other_records(query.name)
                out.write(scene.tobytes())
                progress.update(file.tell() // 2**20)

    scenes = np.memmap(storage.cached_file(key, unpack), np.uint8, "r").reshape(-1, *stored)
    native = *stored[:2], stored[2] - 1
    shape = query.shape(native)
    arrays.check_channels(native[2], shape[2], query.name)
    columns = {
        "image": lambda rows: transforms.crop_bytes(scenes[rows, ..., :-1], shape),
        "label": lambda rows: np.zeros(len(rows), np.int32),
        "mask": lambda rows: transforms.crop_masks(scenes[rows, ..., -1], *shape[:2]).astype("u2"),
    }
    reader = Reader.of(len(scenes), columns, decodes=shape != native)
    content = storage.cached(key, lambda: hashlib.sha256(scenes.data).hexdigest())
    return Dataset(reader, query.info(reader, digest(content, shape)))


def _other_records(name: str) -> UserError:
    return UserError(
        f"{name} is not Tetrominoes, CLEVR with masks, Multi-dSprites or Objects Room. For TFDS's "
        "records, give the folder of the data set."
    )


def _scene(record: bytes, name: str) -> np.ndarray:
    """Returns one `tf.Example` as uint8 HWC, with the mask's id as an added channel."""
    from google.protobuf.message import DecodeError

    try:
        features = _features(record)
    except DecodeError as error:
        raise _other_records(name) from error
    # Each byte is a string. Serialised, those are a tag, a length and the byte, and need no loop.
    lists = (features[key].bytes_list.SerializeToString() for key in ("image", "mask"))
    stored = [np.frombuffer(data, np.uint8) for data in lists]
    are_bytes = all(len(each) and (each[1::3] == 1).all() for each in stored)
    image, layers = (each[2::3] for each in stored)
    shape = _SHAPES.get(len(image))
    if shape is None or not are_bytes or len(layers) % (shape[0] * shape[1]):
        raise _other_records(name)
    # Multi-dSprites alone puts the objects last. Objects Room alone has no positions.
    if shape[0] == 64 and "x" in features:
        ids = layers.reshape(*shape[:2], -1).argmax(-1)
    else:
        ids = layers.reshape(-1, *shape[:2]).argmax(0)
        if shape[0] == 64:
            ids = np.maximum(ids - (_ROOM_SURFACES - 1), 0)
    scene = np.dstack([image.reshape(shape), ids.astype(np.uint8)])
    return scene[_CLEVR_CROP] if shape == _CLEVR else scene
