"""Tar shards in the WebDataset layout, and plain tars of class folders. Nothing is extracted."""

import bz2
import dataclasses
import gzip
import json
import lzma
import os
import posixpath
import tarfile
import zlib
from collections.abc import Sequence
from typing import IO, Any

from etils import epath

from diffuse.data import decoding, layout, splits, storage
from diffuse.data.dataset import Query
from diffuse.data.encoded import ImageFiles
from diffuse.errors import UserError

SUFFIXES = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
_DECOMPRESSORS: dict[bytes, Any] = {b"\x1f\x8b\x08": gzip, b"BZh": bz2, b"\xfd7z": lzma}
_LABEL_KEYS = ("label", "cls", "class", "class_id")


def tar_images(folder: epath.Path, names: Sequence[str], query: Query) -> ImageFiles:
    def tree(split: str) -> layout.Tree:
        return _tree([folder / name for name in splits.choose_shards(names, split, query.name)])

    if len(splits.group_shards(names)) == 1:  # Any splits are folders inside the archives.
        return layout.find_images(tree("train"), query)
    training_labels = [] if query.split == "train" else list(tree("train").labels.values())
    whole = dataclasses.replace(query, split="train")
    return layout.find_images(tree(query.split), whole, training_labels)


def _tree(shards: Sequence[epath.Path]) -> layout.Tree:
    paths: list[str] = []
    places: list[tuple[str, int, int]] = []
    labels = {}
    for shard in shards:
        plain, members = _open_shard(shard)
        for path, offset, size, label in members:
            if label is not None:
                labels[len(paths)] = label
            paths.append(path)
            places.append((plain, offset, size))

    def read(index: int, count: int | None) -> bytes:
        plain, offset, size = places[index]
        if count is None:
            storage.check_entry_size(size)
        return storage.read_range(plain, offset, min(size, count or size))

    return layout.Tree(paths, read, lambda _: storage.stamp(shards), labels)


def _open_shard(shard: epath.Path) -> tuple[str, list[Any]]:
    """Returns an uncompressed tar, and the path, offset, size and label of its files."""
    stamp = storage.stamp([shard])
    try:
        plain = shard
        with storage.open_binary(shard) as file:
            module = _DECOMPRESSORS.get(file.read(3))
        if module:
            plain = storage.unpacked(stamp, lambda out: _decompress(shard, module, out))
        return os.fspath(plain), storage.remembered(("tar", stamp), lambda: _index(plain))
    except (tarfile.TarError, EOFError, zlib.error, lzma.LZMAError, gzip.BadGzipFile) as error:
        raise UserError(
            f"{shard} is damaged or cut short ({error}). Copy it again, or remove it."
        ) from error


def _decompress(shard: epath.Path, module: Any, out: IO[bytes]) -> None:
    with (
        storage.open_binary(shard) as packed,
        module.open(packed) as file,
        tarfile.open(fileobj=file, mode="r|") as source,
        tarfile.open(fileobj=out, mode="w|") as copy,
    ):
        for member in source:
            try:
                storage.check_entry_size(member.size)
            except ValueError as error:
                # Passing over it would mean inflating it, however large it is.
                raise UserError(f"Cannot read {member.name} in {shard}: {error}.") from error
            if member.isfile():
                copy.addfile(member, source.extractfile(member))
            elif member.islnk():
                copy.addfile(member)


def _index(path: epath.Path) -> list[Any]:
    members, labels = [], {}
    places: dict[str, tuple[int, int]] = {}
    with storage.open_binary(path) as file, tarfile.open(fileobj=file, mode="r:") as archive:
        for member in archive:
            if member.isfile():
                offset, size = places[member.name] = member.offset_data, member.size
            elif member.islnk() and member.linkname in places:
                offset, size = places[member.linkname]
            else:
                continue
            key, ending = _key_and_ending(member.name)
            if ending in ("cls", "json") and size <= 2**20:
                file.seek(offset)
                label = _sidecar_label(file.read(size), ending)
                if label is not None and (ending == "cls" or key not in labels):
                    labels[key] = label
            members.append((member.name, offset, size))
        # tarfile takes a file that stops between two members for a whole one.
        file.seek(archive.offset)
        if file.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
            raise tarfile.ReadError("it has no end mark")
    parts = [_key_and_ending(name) for name, _, _ in members]
    with_image = {key for key, ending in parts if ending in decoding.IMAGE_SUFFIXES}
    return [
        (*member, labels.get(key))
        for member, (key, ending) in zip(members, parts, strict=True)
        # Beside `7.jpg`, files such as `7.cls` and `7.depth.png` are parts of the same example.
        if ending in decoding.IMAGE_SUFFIXES or key not in with_image
    ]


def _key_and_ending(path: str) -> tuple[str, str]:
    """WebDataset groups files by their name up to its first dot."""
    folder, name = posixpath.split(path)
    stem, _, ending = name.partition(".")
    return f"{folder}/{stem}", ending.lower()


def _sidecar_label(data: bytes, ending: str) -> Any:
    text = data.decode("utf-8-sig", "replace").strip()
    if ending == "cls":
        return int(text) if text.removeprefix("-").isdecimal() else text or None
    try:
        record = json.loads(text)
    except ValueError:
        return None
    if not isinstance(record, dict):
        return None
    return next((record[key] for key in _LABEL_KEYS if key in record), None)
