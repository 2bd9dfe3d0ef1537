"""DeepMind's multi-object data sets: Tetrominoes, CLEVR, Multi-dSprites and Objects Room.

Each is one gzipped TFRecord file, which has no random access and keeps every byte of a picture
as a string of its own. It is unpacked once, into rows of pixels with the id as a last channel.
"""

import contextlib
import gzip
import hashlib
import itertools
import math
import struct
import zlib
from collections.abc import Iterator
from typing import IO, Any

import numpy as np
from etils import epath

from diffuse.data import classes, masks, splits, storage
from diffuse.data.dataset import Dataset, DatasetInfo, PixelSource, Query, basic_spec, digest
from diffuse.data.sources import array_pixels
from diffuse.errors import UserError
from diffuse.utils.progress import Progress

SUFFIXES = (".tfrecords", ".tfrecord", ".tfrecords.gz", ".tfrecord.gz")
_CLEVR = 240, 320, 3
# The files do not state their shape, but each has another number of bytes.
_SHAPES = {math.prod(shape): shape for shape in [(35, 35, 3), (64, 64, 1), (64, 64, 3), _CLEVR]}
_CLEVR_CROP = slice(29, 221), slice(64, 256)
_ROOM_SURFACES = 4


def open_multi_object(path: epath.Path, query: Query) -> Dataset:
    query.require_images()
    splits.require_train(query)
    key = "multi_object", storage.stamp([path])
    try:
        with storage.open_binary(path) as file:
            first = _scene(next(_records(file)))
        unpacked = storage.unpacked(key, lambda out: _unpack(path, first.shape, out))
    except UserError:
        raise
    except _OtherRecords as error:
        raise UserError(
            f"{query.name} is not Tetrominoes, CLEVR with masks, Multi-dSprites or Objects "
            "Room. For TFDS's records, give the folder of the data set."
        ) from error
    except (EOFError, StopIteration, ValueError, struct.error, zlib.error, gzip.BadGzipFile) as e:
        raise UserError(f"{path} is damaged or cut short. Download it again.") from e
    scenes = np.memmap(unpacked, np.uint8, "r").reshape(-1, *first.shape)
    native = first.shape[0], first.shape[1], first.shape[2] - 1
    shape = query.shape(native)
    array_pixels.check_channels(native[2], shape[2], query.name)
    source = PixelSource(
        images=lambda rows: array_pixels.reshape(scenes[rows][..., :-1], shape),
        masks=lambda rows: masks.centre_crop(scenes[rows][..., -1], *shape[:2]).astype(np.uint16),
        labels=classes.unlabelled(len(scenes))[0],
        decodes=shape != native,
    )
    content = storage.remembered(key, lambda: hashlib.sha256(scenes.data).hexdigest())
    return Dataset(
        source, DatasetInfo(query.name, basic_spec(shape), (), digest(content, shape)).masked()
    )


class _OtherRecords(Exception):
    """The records are sound, and hold something else."""


def _unpack(path: epath.Path, shape: tuple[int, ...], out: IO[bytes]) -> None:
    size = math.ceil(storage.size_and_time(path)[0] / 2**20)
    with storage.open_binary(path) as file, Progress("Unpacking", size, unit="MiB") as progress:
        for record in _records(file):
            if (scene := _scene(record)).shape != shape:
                raise _OtherRecords
            out.write(scene.tobytes())
            progress.update(file.tell() // 2**20)


def _records(file: IO[bytes]) -> Iterator[memoryview]:
    """A record is a length (8 bytes), a sum (4), the data and a sum. Gzip checks its own sum."""
    is_gzip = file.read(3) == b"\x1f\x8b\x08"
    file.seek(0)
    stream: Any = gzip.GzipFile(fileobj=file) if is_gzip else file
    while header := stream.read(12):
        (size,) = struct.unpack("<Q4x", header)
        storage.check_entry_size(size)
        if len(data := stream.read(size + 4)) < size + 4:
            raise EOFError
        yield memoryview(data)[:size]


def _scene(record: memoryview) -> np.ndarray:
    """Returns one `tf.Example` as uint8 HWC, with the mask's id as an added channel."""
    features = {}
    with contextlib.suppress(IndexError, KeyError):
        for _, entry in _fields(dict(_fields(record))[1]):
            parts = dict(_fields(entry))
            features[bytes(parts[1])] = parts[2]
    image, layers = (_single_bytes(features.get(name)) for name in (b"image", b"mask"))
    shape = _SHAPES.get(len(image))
    if shape is None or len(layers) % (shape[0] * shape[1]):
        raise _OtherRecords
    # Multi-dSprites alone puts the objects last. Objects Room alone has no positions.
    if shape[0] == 64 and b"x" in features:
        ids = layers.reshape(*shape[:2], -1).argmax(-1)
    else:
        ids = layers.reshape(-1, *shape[:2]).argmax(0)
        if shape[0] == 64:
            ids = np.maximum(ids - (_ROOM_SURFACES - 1), 0)
    scene = np.dstack([image.reshape(shape), ids.astype(np.uint8)])
    return scene[_CLEVR_CROP] if shape == _CLEVR else scene


def _single_bytes(feature: memoryview | None) -> np.ndarray:
    """Reads a list of one-byte strings. Each takes three bytes: a tag, a length and itself."""
    stored = np.frombuffer(dict(_fields(feature)).get(1, b"") if feature else b"", np.uint8)
    if not stored.size or stored.size % 3 or (stored[1::3] != 1).any():
        raise _OtherRecords
    return stored[2::3]


def _fields(message: memoryview) -> Iterator[tuple[int, memoryview]]:
    """Yields the number and content of each field of a protocol buffer of messages and text."""
    start = 0
    while start < len(message):
        number, size = message[start] >> 3, 0
        for shift in itertools.count(0, 7):
            start += 1
            size |= (message[start] & 0x7F) << shift
            if message[start] < 0x80:
                break
        yield number, message[start + 1 : start + 1 + size]
        start += 1 + size
