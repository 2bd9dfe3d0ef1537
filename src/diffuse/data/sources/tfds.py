"""TensorFlow Datasets, read in place from their TFRecord or ArrayRecord files."""

import os
import struct
from collections.abc import Callable
from typing import Any

import numpy as np
from etils import epath

from diffuse.data import account, classes, splits, storage
from diffuse.data.dataset import Query, digest
from diffuse.data.shards import RecordFile
from diffuse.data.survey import ImageFiles
from diffuse.errors import UserError


def tfds_images(source: str | epath.Path, query: Query) -> ImageFiles:
    """Opens a data set by its name, building it if need be, or by the folder of one version."""
    query.require_images()
    try:
        import tensorflow_datasets as tfds
        from tensorflow_datasets.proto import tf_example_pb2
    except ImportError as error:
        raise UserError("This data needs TFDS: pip install tensorflow-datasets.") from error

    info = _builder(tfds, source).info
    image_key = _feature(info.features, tfds.features.Image, "image")
    label_key = _feature(info.features, tfds.features.ClassLabel, query.label_name or "label")
    query.account.found_label_column = label_key is not None and label_key == query.label_name
    label_key = label_key if query.reads_label_columns else None
    if image_key is None:
        raise UserError(f"{query.name} has no image feature. Choose a data set of images.")
    available = list(info.splits)
    if len(available) == 1:
        splits.require_train(query)
        query.account.split = available[0]
    chosen = (
        available if len(available) == 1 else splits.members({n: [n] for n in available}, query)
    )
    unread = sorted(set(info.features.keys()) - {image_key, label_key})
    account.warn_of_unread("feature", unread, query.name)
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
        record = readers[number](index - int(starts[number]))
        return tf_example_pb2.Example.FromString(record).features.feature

    def label(index: int) -> int:
        try:
            return example(index)[label_key].int64_list.value[0]
        except Exception:  # The check of the images names this record, and stops or skips it.
            return 0

    labels, names = [-1] * starts[-1], ()
    if label_key is not None:
        key = "tfds", stamp, label_key
        labels = storage.remembered(key, lambda: list(map(label, range(starts[-1]))))
        names = info.features[label_key].names
    rows, numbers, class_names, left_out = classes.number_classes(
        labels, query, lambda row: f"Example {row} of {query.name}", names=names
    )
    return ImageFiles(
        read=lambda index: example(int(rows[index]))[image_key].bytes_list.value[0],
        name=lambda index: f"example {rows[index]} of {query.name}",
        labels=numbers,
        class_names=class_names,
        stamp=digest(stamp, image_key, rows),
        left_out=left_out,
    )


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
    """TFDS reads TFRecords only in order. Each is a length (8 bytes), a sum (4), data, a sum."""

    def find_offsets() -> list[int]:
        offsets, size = [0], storage.size_and_time(path)[0]
        with storage.open_binary(path) as file:
            while offsets[-1] + 16 <= size:
                file.seek(offsets[-1])
                offsets.append(offsets[-1] + 16 + struct.unpack("<Q", file.read(8))[0])
        if len(offsets) != count + 1 or offsets[-1] != size:
            raise UserError(f"{path} is damaged or cut short. Copy or build the data set again.")
        return offsets

    offsets = np.array(storage.remembered(("tfrecord", storage.stamp([path])), find_offsets))

    def read(position: int) -> bytes:
        start, stop = offsets[position : position + 2].tolist()
        storage.check_entry_size(stop - start)
        return storage.read_range(path, start + 12, stop - start - 16)

    return read
