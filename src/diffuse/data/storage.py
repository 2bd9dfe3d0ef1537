"""Reads parts of files, and keeps slow results about them in the user's cache."""

import contextlib
import json
import os
import posixpath
import shutil
import time
import zipfile
from collections.abc import Callable, Iterable, Iterator
from typing import IO, TypeVar

from etils import epath

from diffuse.data.dataset import digest
from diffuse.errors import UserError
from diffuse.utils import files
from diffuse.utils.files import is_remote

MAX_ENTRY_BYTES = 256 * 2**20
_SECONDS_WORTH_CACHING = 0.5
# Raise this when a change to the code makes earlier results wrong.
_CACHE_VERSION = 1
_CLUTTER = {"__macosx", "__pycache__", "thumbs.db", "@eadir", "$recycle.bin", "lost+found"}
_CLUTTER |= {"system volume information"}

Result = TypeVar("Result")


def stem(path: str) -> str:
    return _split(path)[0]


def suffix(path: str) -> str:
    return _split(path)[1][1:].lower()


def _split(path: str) -> tuple[str, str]:
    """A `.nii.gz` counts as a `.nii`."""
    return posixpath.splitext(path[:-3] if path[-7:].lower() == ".nii.gz" else path)


def open_binary(path: epath.PathLike) -> IO[bytes]:
    # epath takes longer to choose its backend than a small local file takes to read.
    return epath.Path(path).open("rb") if is_remote(path) else open(path, "rb")  # type: ignore[return-value]


def open_zip(path: epath.Path) -> zipfile.ZipFile:
    try:
        return zipfile.ZipFile(open_binary(path) if is_remote(path) else path)
    except zipfile.BadZipFile as error:
        raise UserError(f"{path} is damaged or cut short. Copy or download it again.") from error


def read_range(path: epath.PathLike, offset: int, size: int) -> bytes:
    """Opens the file for each read, so that thousands of shards need no descriptors."""
    with open_binary(path) as file:
        file.seek(offset)
        data = file.read(size)
    if len(data) < size:
        raise OSError("the file is cut short")
    return data


def has_near_an_end(path: epath.PathLike, mark: bytes) -> bool:
    """Formats keep their comments at the start or the end."""
    part = min(size := size_and_time(path)[0], 2**17)
    return any(mark in read_range(path, start, part) for start in (0, size - part))


def check_entry_size(size: int) -> None:
    if size > MAX_ENTRY_BYTES:
        raise ValueError(
            f"it takes {size / 2**20:,.0f} MiB, and the limit is {MAX_ENTRY_BYTES // 2**20} MiB"
        )


def size_and_time(path: epath.PathLike) -> tuple[int, int]:
    if is_remote(path):
        remote = epath.Path(path).stat()
        return remote.length, remote.mtime
    local = os.stat(path)
    # Copying tools restore the modification time, but cannot restore the change time.
    return local.st_size, max(local.st_mtime_ns, local.st_ctime_ns)


def stamp(paths: Iterable[epath.PathLike]) -> str:
    """Returns a key that changes whenever one of the files is moved or written."""
    return digest([(os.fspath(path), *size_and_time(path)) for path in paths])


def walk(folder: epath.Path) -> Iterator[str]:
    """Yields the relative path of each file that is not clutter. It follows links to folders."""
    return _walk(os.fspath(folder), "", frozenset())


def _walk(folder: str, prefix: str, ancestors: frozenset[str]) -> Iterator[str]:
    if is_remote(folder):
        entries = [(child.name, child.is_dir()) for child in epath.Path(folder).iterdir()]
    else:
        if (real := os.path.realpath(folder)) in ancestors:
            return
        ancestors |= {real}
        with os.scandir(folder) as found:
            entries = [(child.name, child.is_dir()) for child in found]
    if prefix and {"run.json", "config.json"} <= {name for name, _ in entries}:
        return  # A run's samples are not examples.
    for name, is_folder in entries:
        if is_clutter(name):
            continue
        if is_folder:
            yield from _walk(f"{folder}/{name}", f"{prefix}{name}/", ancestors)
        else:
            yield prefix + name


def is_clutter(name: str) -> bool:
    """Whether a file or folder name is one that systems and tools leave among people's files."""
    return name.startswith(".") or name.lower() in _CLUTTER


def cached(key: object, find: Callable[[], Result]) -> Result:
    """Returns the JSON value that `find` gives, from the cache if it was slow to find before."""
    path = files.cache_dir("data") / f"{digest(_CACHE_VERSION, key)}.json"
    with contextlib.suppress(OSError, ValueError):
        checksum, _, text = path.read_text().partition("\n")
        if checksum == digest(text):
            return json.loads(text)
    start = time.monotonic()
    found = find()
    if time.monotonic() - start >= _SECONDS_WORTH_CACHING:
        # Without a writable cache the data still opens, only more slowly.
        with contextlib.suppress(OSError):
            text = json.dumps(found)
            files.write_text(path, f"{digest(text)}\n{text}")
    return found


def cached_file(key: object, write: Callable[[IO[bytes]], object]) -> epath.Path:
    """Returns a file in the cache that `write` fills, for formats with no random access.

    A `.seal` file beside it holds its size and time, so it is filled again after any change.
    """
    path = files.cache_dir("data") / f"{digest(_CACHE_VERSION, key)}.unpacked"
    seal = path.with_suffix(".seal")
    with contextlib.suppress(OSError):
        if seal.read_bytes().decode(errors="replace") == repr(size_and_time(path)):
            return path
    with files.replacing(path) as partial:
        with partial.open("wb") as file:
            write(file)  # type: ignore[arg-type]
        files.flush(partial)
    files.write_text(seal, repr(size_and_time(path)))
    return path


def local_copy(path: epath.PathLike) -> str:
    """A request for each record would be too slow, so a remote file is copied to the cache."""
    if not is_remote(path):
        return os.fspath(path)

    def download(copy: IO[bytes]) -> None:
        with open_binary(path) as file:
            shutil.copyfileobj(file, copy, 16 * 2**20)

    return os.fspath(cached_file(stamp([path]), download))
