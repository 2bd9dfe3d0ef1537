"""The files of a folder, a zip or tars, which are all read alike. Nothing is extracted."""

import array
import bisect
import collections
import contextlib
import hashlib
import os
import posixpath
import threading
import unicodedata
import zipfile
from collections.abc import Callable, Iterable, Sequence

import numpy as np
from etils import epath

from diffuse.data import storage
from diffuse.data.classes import Label
from diffuse.errors import UserError

_UTF8_FLAG, _ENCRYPTED_FLAG = 0x800, 0x1
Marks = tuple[Label | None, str]
"""The label and the split that a file beside an image gives it."""


class Tree:
    """Files by index.

    Attributes:
        paths: Relative, with forward slashes.
        read: Returns a file's bytes, or only the first few if given a count.
        stamp: Returns a key that changes whenever the given files may have.
        marks: By index, for storage that reads them as it lists its files.
        place: Returns a file's own path, if it is in a folder.
        archives: For tars, a number for the one that each file is in. Several may use one path.
    """

    def __init__(
        self,
        paths: Iterable[str],
        read: Callable[[int, int | None], bytes],
        stamp: Callable[[Sequence[int]], str],
        marks: dict[int, Marks] | None = None,
        archives: Sequence[int] = (),
        place: Callable[[int], str | None] = lambda _: None,
    ) -> None:
        self.paths, self.read, self.stamp = list(map(_tidy, paths)), read, stamp
        self.marks, self.archives, self.place = marks, archives, place

    def paths_of(self, indices: Iterable[int]) -> list[str]:
        return [self.paths[index] for index in indices]

    def within(self, index: int, name: str) -> str:
        """Makes a name unique to the archive that a file is in."""
        return f"{self.archives[index]}:{name}" if self.archives else name


def of_folder(folder: epath.Path, paths: Sequence[str]) -> Tree:
    root = os.fspath(folder)

    def read(index: int, count: int | None) -> bytes:
        path = f"{root}/{paths[index]}"
        size, _ = storage.size_and_time(path)
        if count is None:
            storage.check_entry_size(size)
        return storage.read_range(path, 0, min(size, count or size)) if size else b""

    def stamp(indices: Sequence[int]) -> str:
        hashed = hashlib.sha256(os.fsencode(root))
        for index in indices:
            with contextlib.suppress(OSError):  # A broken link is reported when it is read.
                hashed.update(repr(storage.size_and_time(f"{root}/{paths[index]}")).encode())
        return hashed.hexdigest()

    return Tree(paths, read, stamp, place=lambda index: f"{root}/{paths[index]}")


def of_zip(path: epath.Path) -> Tree:
    archive, lock = storage.open_zip(path), threading.Lock()
    entries = [entry for entry in archive.infolist() if not entry.is_dir()]
    if any(entry.flag_bits & _ENCRYPTED_FLAG for entry in entries):
        raise UserError(f"{path} needs a password. Unpack it, and use the folder.")

    def read(index: int, count: int | None) -> bytes:
        entry = entries[index]
        if count is None:
            storage.check_entry_size(entry.file_size)
        with lock, archive.open(entry) as file:
            # Asking for the stated size keeps an entry that lies about it from filling memory.
            return file.read(min(count or entry.file_size, entry.file_size))

    return Tree([_entry_path(entry) for entry in entries], read, lambda _: storage.stamp([path]))


def _entry_path(entry: zipfile.ZipInfo) -> str:
    path = entry.filename.replace("\\", "/")
    if not entry.flag_bits & _UTF8_FLAG:
        # macOS and Info-ZIP write UTF-8 without saying so.
        with contextlib.suppress(UnicodeError):
            return path.encode("cp437").decode("utf-8")
    return path


def _tidy(path: str) -> str:
    # macOS stores accents apart from their letters, and nobody types them that way.
    path = unicodedata.normalize("NFC", path)
    if path.startswith(("./", "/")) or "//" in path or "/./" in path:
        return "/".join(part for part in path.split("/") if part not in ("", "."))
    return path


def is_hidden(path: str) -> bool:
    return any(storage.is_clutter(name) for name in path.split("/") if name not in (".", ".."))


def shared_depth(paths: Sequence[str], depth: int = 0) -> int:
    """Counts the outer folders that only wrap the data, as the `flowers/` in a zip does."""
    while True:
        counts = collections.Counter(folder_at(path, depth) for path in paths)
        loose = counts.pop(None, 0)
        if len(counts) != 1 or counts.total() <= loose:
            return depth
        depth += 1


def folder_at(path: str, depth: int) -> str | None:
    parts = path.split("/")
    return parts[depth] if len(parts) > depth + 1 else None


class ImageFinder:
    """Matches a cell to one of the sorted images: by its path, the end of it, or its stem."""

    def __init__(self, folder: str, images: Sequence[str]) -> None:
        self.folder, self._prefix = folder, f"{folder}/" if folder else ""
        start = bisect.bisect_left(images, self._prefix)
        self._below = images[start : bisect.bisect_left(images, f"{self._prefix}\U0010ffff")]
        # Each image goes by several names. Their hashes take a twentieth of a dict's memory.
        hashes, owners = array.array("q"), array.array("i")
        for number, path in enumerate(self._below):
            relative = fold(path.removeprefix(self._prefix))
            for form in {relative, posixpath.splitext(relative)[0]}:
                for end in [f"/{form}", *_ends(form)]:  # Only a whole path has the slash.
                    hashes.append(hash(end))
                    owners.append(number)
        order = np.argsort(hashes, kind="stable")
        self._hashes, self._owners = np.asarray(hashes)[order], np.asarray(owners)[order]

    def find(self, cell: str) -> list[str]:
        """Returns no more matches than it takes to tell that there are several."""
        name = posixpath.normpath(cell.replace("\\", "/"))
        at = bisect.bisect_left(self._below, whole := self._prefix + name)
        if whole in self._below[at : at + 1]:
            return [whole]
        ends = _ends(fold(name).lstrip("/"))
        keys = [hash(ends[0]), *(hash(f"/{end}") for end in ends)]
        spans = zip(
            self._hashes.searchsorted(keys), self._hashes.searchsorted(keys, "right"), strict=True
        )
        return sorted({self._below[n] for low, high in spans for n in self._owners[low:high][:2]})

    def one(self, cell: str, place: str) -> str | None:
        if len(matches := self.find(cell)) > 1:
            raise UserError(
                f"{place}: {cell!r} could be {matches[0]} or {matches[1]}. Give the whole path."
            )
        return next(iter(matches), None)


def _ends(path: str) -> list[str]:
    return [path.split("/", cuts)[-1] for cuts in range(path.count("/") + 1)]


def fold(text: str) -> str:
    return unicodedata.normalize("NFKC", text).casefold().strip()
