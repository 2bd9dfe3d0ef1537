"""Reads and writes `.npy` and `.npz` files, without loading a large array."""

import copy
import dataclasses
import itertools
import json
import math
import os
import shutil
import struct
import tempfile
import weakref
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping
from typing import IO, NamedTuple

import numpy as np
from etils import epath

from diffuse import kinds, pixels
from diffuse.data import captions, storage, threads
from diffuse.data.dataset import STANDARD_FIELDS, Captions, Dataset, UnreadableError
from diffuse.data.query import KIND_FIELDS, Query
from diffuse.data.readers import arrays, lazy
from diffuse.errors import UserError
from diffuse.pictures import Scale
from diffuse.utils.trees import Json

_MARK = b"diffuse solver output, NHWC"
_LENGTH_BYTES = 4


def open_file(path: epath.Path, query: Query) -> Dataset:
    if query.normalise and storage.has_near_an_end(path, kinds.SAMPLE_MARK):
        query = dataclasses.replace(query, normalise=None)  # They are in their model's units.
    try:
        if path.suffix.lower() == ".npz":
            with storage.open_zip(path) as archive:
                return arrays.to_dataset(_Npz(path, archive), path, query)
        if samples := open_solver_output(path):
            return arrays.to_dataset({"images": samples, "layout": np.array("NHWC")}, path, query)
        return arrays.to_dataset({"images": StoredArray(path)}, path, query)
    except UserError:
        raise
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise UserError(
            f"Cannot read {query.name}: {error}. Save plain arrays again with NumPy."
        ) from error


class _Npz(Mapping[str, "StoredArray"]):
    """Unlike `np.load`, it reads rows in place. An array is opened only when it is used."""

    def __init__(self, path: epath.Path, archive: zipfile.ZipFile) -> None:
        self._path, self._archive = path, archive
        self._keys = [n.removesuffix(".npy") for n in archive.namelist() if n.endswith(".npy")]

    def __getitem__(self, key: str) -> "StoredArray":
        return StoredArray(self._path, self._archive, key)

    def __iter__(self) -> Iterator[str]:
        return iter(self._keys)

    def __len__(self) -> int:
        return len(self._keys)


class StoredArray:
    """One array of a `.npy` or `.npz`. A memory map would count as resident, and needs a disk."""

    def __init__(
        self,
        path: epath.Path,
        archive: zipfile.ZipFile | None = None,
        key: str = "",
        *,
        is_one_of_many: bool = False,
    ) -> None:
        self._path, self._whole = path, None
        with archive.open(f"{key}.npy") if archive else storage.open_binary(path) as file:
            self.shape, is_fortran, self.dtype = read_header(file)
            self._offset = file.tell()
            size = math.prod(self.shape) * self.dtype.itemsize
            stored = archive.getinfo(f"{key}.npy").file_size if archive else path.stat().length
            if stored < self._offset + size:
                raise ValueError("it is cut short")
            # The rows of a Fortran-ordered array are scattered through the file.
            if (size <= arrays.IN_MEMORY_BYTES and not is_one_of_many) or is_fortran:
                values = np.frombuffer(file.read(size), self.dtype)
                self._whole = values.reshape(self.shape, order="F" if is_fortran else "C")
            elif archive:
                self._locate(archive.getinfo(f"{key}.npy"), file)

    def take(self, indices: np.ndarray) -> np.ndarray:
        if self._whole is not None:
            return self._whole[indices]
        rows = np.empty((len(indices), *self.shape[1:]), self.dtype)
        row_bytes = rows[:1].nbytes
        try:
            with storage.open_binary(self._path) as file:
                for place, index in lazy.runs(indices):
                    file.seek(self._offset + index * row_bytes)
                    if file.readinto(rows[place]) < rows[place].nbytes:  # type: ignore[attr-defined]
                        raise OSError("it is cut short")
        except (OSError, ValueError) as error:
            raise UnreadableError(f"Cannot read {self._path} any more: {error}.") from error
        return rows

    __getitem__ = take

    def reshape(self, shape: tuple[int, ...]) -> "StoredArray":
        other = copy.copy(self)
        other.shape, other._whole = (
            shape,
            None if self._whole is None else self._whole.reshape(shape),
        )
        return other

    def _locate(self, entry: zipfile.ZipInfo, file: IO[bytes]) -> None:
        if entry.compress_type == zipfile.ZIP_STORED:
            # A local header has 30 bytes, and ends with the lengths of the two fields after it.
            lengths = struct.unpack(
                "<HH", storage.read_range(self._path, entry.header_offset + 26, 4)
            )
            self._offset += entry.header_offset + 30 + sum(lengths)
        else:
            key = storage.stamp([self._path]), entry.filename
            self._path = storage.cached_file(key, lambda out: shutil.copyfileobj(file, out))
            self._offset = 0


def spilled(blocks: Iterable[np.ndarray]) -> StoredArray | None:
    """Joins blocks of rows in a file that lasts as long as the result. It is None for no rows."""
    descriptor, name = tempfile.mkstemp(".npy")
    try:
        with open(descriptor, "wb") as file:
            count, rest = 0, iter(blocks)
            for first in itertools.islice(rest, 1):
                write_header(file, first.shape, first.dtype)
                for block in itertools.chain([first], rest):
                    count += len(block)
                    file.write(block.tobytes())
                file.seek(0)  # NumPy pads a header so that the first axis can grow.
                write_header(file, (count, *first.shape[1:]), first.dtype)
        array = StoredArray(epath.Path(name)) if count else None
    except BaseException:
        os.unlink(name)
        raise
    if array and lazy.nbytes(array) > arrays.IN_MEMORY_BYTES:
        weakref.finalize(array, os.unlink, name)
    else:
        os.unlink(name)
    return array


def write_header(file: IO[bytes], shape: tuple[int, ...], dtype: np.dtype) -> None:
    header = {"descr": dtype.str, "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(file, header)


def read_header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
    npy = np.lib.format
    is_first_version = npy.read_magic(file) == (1, 0)
    header = (npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0)(file)
    if header[2].hasobject:
        raise ValueError(
            "it holds pickled Python objects, which are unsafe to load. If its rows differ in "
            "length, pad them with NaN, or save each as a file of its own"
        )
    return header


class SolverOutput:
    """A `.npy` of `diffuse sample`, read as bytes or in the data's units. Latents stay as they are.

    The format has no metadata, so a JSON record follows the array, where NumPy does not look.
    """

    def __init__(self, stored: StoredArray, record: Json) -> None:
        self._stored, self._scale = stored, record["scale"]
        self.shape = stored.shape
        self.dtype = stored.dtype if self._scale or record["is_latent"] else np.dtype(np.uint8)

    def take(self, indices: np.ndarray) -> np.ndarray:
        x = self._stored.take(indices)
        if self._scale:
            mean, std = np.array(self._scale, np.float32)
            return x * std + mean
        return pixels.to_bytes(x) if self.dtype == np.uint8 else x

    __getitem__ = take


def open_solver_output(path: epath.Path) -> SolverOutput | None:
    """Returns None for any other file."""
    tail = _LENGTH_BYTES + len(_MARK)
    end = storage.size_and_time(path)[0] - tail
    if end < 0 or not (last := storage.read_range(path, end, tail)).endswith(_MARK):
        return None
    length = int.from_bytes(last[:_LENGTH_BYTES])
    record = json.loads(storage.read_range(path, end - length, length))
    return SolverOutput(StoredArray(path), record)


def write_record(stream: IO[bytes], scale: Scale | None, is_latent: bool) -> None:
    record = json.dumps({"scale": scale, "is_latent": is_latent}).encode()
    stream.write(record + len(record).to_bytes(_LENGTH_BYTES) + _MARK)


class Blocks(NamedTuple):
    """An array to write, a few rows at a time."""

    shape: tuple[int, ...]
    dtype: np.dtype
    rows: Iterable[np.ndarray]


def write_npz(
    file: str | IO[bytes], entries: Mapping[str, np.ndarray | Blocks], comment: bytes = b""
) -> None:
    """Unlike `np.savez`, it streams. Nothing is compressed, so rows can be read in place."""
    with zipfile.ZipFile(file, "w") as archive:
        archive.comment = comment
        for key, values in entries.items():
            with archive.open(f"{key}.npy", "w", force_zip64=True) as entry:
                if isinstance(values, np.ndarray):
                    np.lib.format.write_array(entry, values)
                    continue
                write_header(entry, values.shape, values.dtype)
                entry.writelines(block.tobytes() for block in values.rows)


def text_blocks(found: Captions) -> Blocks:
    """Gives a row for each image, with blanks where it has fewer captions than others."""
    count, width = len(found.counts), max(int(found.counts.max(initial=0)), 1)
    lengths = (len(text) for texts in captions.each(found) for text in texts)
    dtype = np.dtype(f"<U{max(lengths, default=1)}")
    groups = (found.read(np.array(span)) for span in threads.chunks(0, count, 256))
    rows = (np.array([t + ("",) * (width - len(t)) for t in group], dtype) for group in groups)
    return Blocks((count,) if width == 1 else (count, width), dtype, rows)


def write_dataset(path: str, dataset: Dataset, comment: bytes) -> None:
    info, count = dataset.info, len(dataset)

    def rows(field: str) -> Iterator[np.ndarray]:
        return (dataset.read(span, fields=[field])[field] for span in threads.chunks(0, count, 32))

    entries: dict[str, np.ndarray | Blocks] = {}
    for field, (shape, dtype) in dataset.stored.spec.items():
        key = f"{field}s" if field in STANDARD_FIELDS else field
        entries[key] = Blocks((count, *shape), dtype, rows(field))
    entries["class_names"] = np.array(info.class_names, str)
    if dataset.captions:
        entries["texts"] = text_blocks(dataset.captions)
    if info.mask_ids_vary:
        entries["mask_ids_vary"] = np.array(True)
    for name in KIND_FIELDS:
        if value := getattr(info.kind, name, None):
            entries[name] = np.array(value)
    is_image = isinstance(info.kind, kinds.Image)
    if is_image and arrays.likely_layouts((count, *info.image_shape)) != {"NHWC"}:
        entries["layout"] = np.array("NHWC")
    write_npz(path, entries, comment)
