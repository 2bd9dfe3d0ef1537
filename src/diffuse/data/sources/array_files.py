"""Rows of an array in a `.npy` or `.npz` file, without loading a large one."""

import math
import shutil
import struct
import zipfile
from typing import IO

import numpy as np
from etils import epath

from diffuse.data import storage, threads
from diffuse.data.dataset import UnreadableError

# An array up to this size is held in memory, where a batch costs one copy.
IN_MEMORY_BYTES = 32 * 2**20


class StoredArray:
    """One array of a `.npy` file, or of a `.npz` archive."""

    def __init__(
        self, path: epath.Path, archive: zipfile.ZipFile | None = None, key: str = ""
    ) -> None:
        self._path, self._whole = path, None
        with archive.open(f"{key}.npy") if archive else storage.open_binary(path) as file:
            self.shape, is_fortran, self.dtype = _read_header(file)
            self._offset = file.tell()
            self.row_bytes = math.prod(self.shape[1:]) * self.dtype.itemsize
            size = math.prod(self.shape) * self.dtype.itemsize
            stored = archive.getinfo(f"{key}.npy").file_size if archive else path.stat().length
            if stored < self._offset + size:
                raise ValueError("it is cut short")
            # The rows of a Fortran-ordered array are scattered through the file.
            if size <= IN_MEMORY_BYTES or is_fortran:
                values = np.frombuffer(file.read(size), self.dtype)
                self._whole = values.reshape(self.shape, order="F" if is_fortran else "C")
            elif archive:
                self._locate(archive.getinfo(f"{key}.npy"), file)

    def take(self, indices: np.ndarray) -> np.ndarray:
        if self._whole is not None:
            return self._whole[indices]
        rows = np.empty((len(indices), *self.shape[1:]), self.dtype)
        try:
            with storage.open_binary(self._path) as file:
                for place, index in enumerate(indices.tolist()):
                    file.seek(self._offset + index * self.row_bytes)
                    row = np.frombuffer(file.read(self.row_bytes), self.dtype)
                    rows[place] = row.reshape(self.shape[1:])
        except (OSError, ValueError) as error:
            raise UnreadableError(f"Cannot read {self._path} any more: {error}.") from error
        return rows

    def blocks(self) -> list[np.ndarray]:
        """Returns all the indices, in groups whose rows take a few megabytes."""
        size = max(1, 2**22 // max(self.row_bytes, 1))
        return [np.arange(rows.start, rows.stop) for rows in threads.chunks(0, self.shape[0], size)]

    def _locate(self, entry: zipfile.ZipInfo, file: IO[bytes]) -> None:
        if entry.compress_type == zipfile.ZIP_STORED:
            # A local header has 30 bytes, and ends with the lengths of the two fields after it.
            lengths = struct.unpack(
                "<HH", storage.read_range(self._path, entry.header_offset + 26, 4)
            )
            self._offset += entry.header_offset + 30 + sum(lengths)
        else:
            key = storage.stamp([self._path]), entry.filename
            self._path = storage.unpacked(key, lambda out: shutil.copyfileobj(file, out))
            self._offset = 0


def _read_header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
    npy = np.lib.format
    is_first_version = npy.read_magic(file) == (1, 0)
    header = (npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0)(file)
    if header[2].hasobject:
        raise ValueError("it holds pickled Python objects, which are unsafe to load")
    return header
