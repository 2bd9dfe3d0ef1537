"""Writes a stream of samples to a folder, a grid or an array file, a batch at a time."""

import itertools
import math
import struct
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from typing import IO

import numpy as np
from etils import epath

from diffuse import files, pixels
from diffuse.errors import UserError
from diffuse.models import folders

Batches = Iterable[tuple[np.ndarray, np.ndarray]]
"""Pairs of NHWC samples and their labels."""

_OTHER_FORMATS = {".jpg", ".jpeg", ".webp", ".gif", ".bmp", ".tif", ".tiff", ".pdf", ".zip", ".pt"}
_PNG_COLOUR_TYPES = {1: 0, 2: 4, 3: 2, 4: 6}  # By number of channels.


def takes_floats(path: epath.Path) -> bool:
    """Whether the path stores the solver's output, and not pixels."""
    return path.suffix.lower() == ".npy"


def check(path: epath.Path) -> None:
    """Refuses a path that cannot take the samples."""
    if path.suffix.lower() in _OTHER_FORMATS:
        raise UserError(f"Samples cannot be {path.suffix}. Give a folder, .png, .npz or .npy.")
    if path.suffix.lower() not in _WRITERS:
        folders.check_unused(path)
    elif path.is_dir():
        raise UserError(f"{path} is a folder, but its name asks for a file. Choose another path.")


def write(path: epath.Path, batches: Batches, count: int) -> None:
    """Writes the `count` samples in the form that the path's ending asks for."""
    writer = _WRITERS.get(path.suffix.lower())
    if writer is None:
        with folders.filling(path) as folder:
            digits = max(6, len(str(count - 1)))
            for index, image in enumerate(_one_by_one(batches)):
                pixels.write_png(folder / f"{index:0{digits}d}.png", image)
    else:
        with files.replacing(path) as partial, partial.open("wb") as stream:
            writer(stream, batches, count)


def _one_by_one(batches: Batches) -> Iterator[np.ndarray]:
    return itertools.chain.from_iterable(samples for samples, _ in batches)


def _write_npy(stream: IO[bytes], batches: Batches, count: int) -> None:
    for index, (samples, _) in enumerate(batches):
        if index == 0:
            shape = (count, *samples.shape[1:])
            header = {"descr": samples.dtype.str, "fortran_order": False, "shape": shape}
            np.lib.format.write_array_header_1_0(stream, header)
        stream.write(samples.tobytes())


def _write_npz(stream: IO[bytes], batches: Batches, count: int) -> None:
    all_labels: list[int] = []

    def keeping_labels() -> Batches:
        for samples, labels in batches:
            all_labels.extend(labels.tolist())
            yield samples, labels

    with zipfile.ZipFile(stream, "w") as archive:
        with archive.open("arr_0.npy", "w", force_zip64=True) as entry:
            _write_npy(entry, keeping_labels(), count)
        with archive.open("arr_1.npy", "w") as entry:
            np.save(entry, np.array(all_labels, np.int64))


def _write_grid(stream: IO[bytes], batches: Batches, count: int) -> None:
    """Encodes the PNG one row of pictures at a time. Pillow would need the whole grid at once."""

    def chunk(kind: bytes, data: bytes) -> None:
        stream.write(struct.pack(">I4s", len(data), kind) + data)
        stream.write(struct.pack(">I", zlib.crc32(kind + data)))

    columns, images = math.ceil(math.sqrt(count)), _one_by_one(batches)
    rows, compressor = math.ceil(count / columns), zlib.compressobj()
    for row in range(rows):
        pictures = np.stack(list(itertools.islice(images, columns)))
        strip = pixels.grid(pictures, columns)
        strip = strip if strip.shape[-1] <= 4 else pixels.displayable(strip)
        if row == 0:
            height, width, channels = strip.shape
            size, colour = (width, rows * (height - 1) + 1), _PNG_COLOUR_TYPES[channels]
            stream.write(b"\x89PNG\r\n\x1a\n")
            chunk(b"IHDR", struct.pack(">IIBB3x", *size, 8, colour))
        # Strips share their borders, and the last may be short. Each line starts with filter 0.
        lines = np.pad(strip, ((0, 0), (0, width - strip.shape[1]), (0, 0)), "edge")[min(row, 1) :]
        lines = np.pad(lines.reshape(len(lines), -1), ((0, 0), (1, 0)))
        chunk(b"IDAT", compressor.compress(lines.tobytes()))
    chunk(b"IDAT", compressor.flush())
    chunk(b"IEND", b"")


_WRITERS = {".npy": _write_npy, ".npz": _write_npz, ".png": _write_grid}
