"""Captions in a `.npz`: an array of text with a row for each image, and blanks where it has few."""

import zipfile
from typing import IO

import numpy as np
from etils import epath

from diffuse.data import caption_store, captions, threads
from diffuse.data.dataset import Captions
from diffuse.data.sources.array_files import StoredArray
from diffuse.errors import UserError


def read(path: epath.Path, archive: zipfile.ZipFile, key: str, count: int, name: str) -> Captions:
    try:
        stored = StoredArray(path, archive, key)
        if stored.dtype.kind not in "US" or stored.shape[:1] != (count,) or stored.shape[2:]:
            raise ValueError(f"it is {stored.dtype} of shape {stored.shape}")
        blocks = (stored.take(rows).tolist() for rows in stored.blocks())
        return caption_store.collect(captions.of_value(row) for block in blocks for row in block)
    except ValueError as error:
        raise UserError(
            f"Cannot read `{key}` in {name}: {error}. Save np.array(captions, dtype=str), of shape "
            f"({count},), or ({count}, K) with '' where an image has fewer than K captions."
        ) from error


def write(found: Captions, file: IO[bytes]) -> None:
    """Writes a `.npy`, a few rows at a time."""
    count, most = len(found.counts), max(int(found.counts.max(initial=0)), 1)
    lengths = (len(text) for texts in caption_store.each(found) for text in texts)
    dtype = np.dtype(f"<U{max(lengths, default=1)}")
    shape = (count,) if most == 1 else (count, most)
    header = {"descr": dtype.str, "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(file, header)
    for span in threads.chunks(0, count, 256):
        rows = [texts + ("",) * (most - len(texts)) for texts in found.read(np.array(span))]
        file.write(np.array(rows, dtype).tobytes())
