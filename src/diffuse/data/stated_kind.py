"""The kind of example that a file's format, or the mark of `diffuse sample`, leaves no doubt of."""

import contextlib
import gzip

from etils import epath

from diffuse import formats, kinds
from diffuse.data import decoding, storage
from diffuse.data.readers import videos
from diffuse.utils import files

_MARK_BYTES = 2**16


def stated_kind(spec: str) -> kinds.Kind | None:
    """Looks at a file, or at a folder's first example. Opening it will report any fault."""
    with contextlib.suppress(OSError, EOFError, ValueError):
        path = files.absolute(spec)
        if is_folder := path.is_dir():
            examples = {*decoding.IMAGE_SUFFIXES, *videos.SUFFIXES, "npy", "nii"}
            path /= next((n for n in storage.walk(path) if storage.suffix(n) in examples), "")
        suffix, size = storage.suffix(path.name), storage.size_and_time(path)[0]
        part = min(size, _MARK_BYTES)
        if suffix in ("npy", "npz"):
            return kinds.from_mark(storage.read_range(path, size - part, part))
        if suffix == "nii":
            return of_nifti(path) or kinds.Volume()
        if suffix in videos.SUFFIXES and not is_folder:
            return kinds.Video()
        if suffix == "txt" and not is_folder:
            return kinds.Tokens()
        if suffix in ("csv", "tsv"):
            header = ",".join(formats.SERIES_COLUMNS).encode()
            is_series = storage.read_range(path, 0, part).startswith(header)
            return kinds.Series() if is_series else kinds.Points()
    return None


def of_nifti(path: epath.Path) -> kinds.Kind | None:
    """Returns the kind in the header of a file that `diffuse sample` wrote."""
    with storage.open_binary(path) as file:
        unpacked = gzip.GzipFile(fileobj=file) if path.suffix == ".gz" else file
        return kinds.from_mark(unpacked.read(_MARK_BYTES))
