"""Image files in a folder or a zip. A zip is read in place, and never extracted."""

import contextlib
import hashlib
import os
import threading
import zipfile
from collections.abc import Sequence

from etils import epath

from diffuse.data import storage
from diffuse.data.tree import Tree
from diffuse.errors import UserError
from diffuse.utils import files

_UTF8_FLAG, _ENCRYPTED_FLAG = 0x800, 0x1


def folder_tree(folder: epath.Path, paths: Sequence[str]) -> Tree:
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

    return Tree(paths, read, stamp)


def open_zip(path: epath.Path) -> zipfile.ZipFile:
    try:
        return zipfile.ZipFile(storage.open_binary(path) if files.is_remote(path) else path)
    except zipfile.BadZipFile as error:
        raise UserError(f"{path} is damaged or cut short. Copy or download it again.") from error


def zip_tree(path: epath.Path) -> Tree:
    archive, lock = open_zip(path), threading.Lock()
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
