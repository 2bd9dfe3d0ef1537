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
from typing import IO, Any, NamedTuple

from etils import epath

from diffuse.data import account, caption_files, decoding, label_files, layout, splits, storage
from diffuse.data.classes import Label
from diffuse.data.dataset import Query
from diffuse.data.survey import ImageFiles
from diffuse.data.tree import Tree, suffix
from diffuse.errors import UserError

SUFFIXES = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
_DECOMPRESSORS: dict[bytes, Any] = {b"\x1f\x8b\x08": gzip, b"BZh": bz2, b"\xfd7z": lzma}
_LABEL_KEYS = ("label", "cls", "class", "class_id")
_CAPTION_SUFFIXES = (*caption_files.TEXT_SUFFIXES, "json")

_MOST_PARTS = 8


class _Member(NamedTuple):
    """A file in a tar. `plain` is the uncompressed tar, and a link to elsewhere has no offset."""

    plain: str
    path: str
    offset: int | None
    size: int
    label: Label | None


def tar_images(folder: epath.Path, names: Sequence[str], query: Query) -> ImageFiles:
    def tree(chosen: Sequence[str]) -> tuple[Tree, list[str]]:
        return _tree([folder / name for name in chosen], "text" in query.extra_fields)

    training_labels: list[Label] = []
    if len(splits.group_shards(names)) == 1:  # Any splits are folders inside the archives.
        names = splits.choose_shards(names, dataclasses.replace(query, split="train"))
    else:
        if query.split != "train":
            training, _ = tree(splits.training_shards(names, query.name))
            training_labels = list(training.labels.values())
        names = splits.choose_shards(names, query)
        query = dataclasses.replace(query, split="train")
    found, unread = tree(names)
    account.warn_of_unread_files(unread, query.name)
    return layout.find_images(found, query, training_labels)


def _tree(shards: Sequence[epath.Path], with_captions: bool) -> tuple[Tree, list[str]]:
    """Also returns the paths that are left out of the tree, and hold no label."""
    everything = [member for shard in shards for member in _open_shard(shard)]
    everything = [member for member in everything if not layout.is_hidden(member.path)]
    stored = [member for member in everything if member.offset is not None]
    parts = _other_parts(stored)
    if with_captions:
        parts = {part for part in parts if suffix(part.path) not in _CAPTION_SUFFIXES}
    members = [member for member in stored if member not in parts]
    unread = [
        member.path
        for member in everything
        if member.offset is None
        or (member in parts and (member.label is None or not _may_hold_label(member.path)))
    ]

    def read(index: int, count: int | None) -> bytes:
        plain, _, offset, size, _ = members[index]
        if count is None:
            storage.check_entry_size(size)
        return storage.read_range(plain, offset or 0, min(size, count or size))

    labels = {n: member.label for n, member in enumerate(members) if member.label is not None}
    paths = [member.path for member in members]
    numbers: dict[str, int] = {}
    archives = [numbers.setdefault(member.plain, len(numbers)) for member in members]
    return Tree(paths, read, lambda _: storage.stamp(shards), labels, archives), unread


def _other_parts(members: Sequence[_Member]) -> set[_Member]:
    """Returns what accompanies an example: `7.cls` and `7.depth.png` beside `7.jpg`.

    In a plain tar of pictures, `a.flip.png` beside `a.png` is an example of its own.
    """
    samples: dict[tuple[str, str], list[_Member]] = {}
    for member in members:
        samples.setdefault((member.plain, _key_and_ending(member.path)[0]), []).append(member)
    pictures = [sorted(filter(_is_picture, sample), key=_rank) for sample in samples.values()]
    is_webdataset = _are_samples([found for found in pictures if found])
    parts: set[_Member] = set()
    for sample, found in zip(samples.values(), pictures, strict=True):
        if found and (is_webdataset or not _rank(found[0])[1]):
            parts.update(member for member in sample if not _is_picture(member))
        for other in found[1:]:
            if is_webdataset or _rank(other)[0] > _rank(found[0])[0]:
                parts.add(other)
    # A sample that has lost its picture must not give its mask instead.
    lost = {_key_and_ending(part.path)[1] for part in parts if _rank(part)[0]}
    parts.update(member for member in members if _key_and_ending(member.path)[1] in lost)
    return {part for part in parts if not label_files.is_label_file(part.path)}


def _are_samples(pictures: Sequence[Sequence[_Member]]) -> bool:
    """Whether pictures that share a key are one example. Not so `cat.1.jpg` and `cat.2.jpg`."""
    if any(found[0].label is not None for found in pictures):
        return True
    endings = {_key_and_ending(member.path)[1] for found in pictures for member in found}
    return (
        sum(len(found) > 1 for found in pictures) >= 0.75 * len(pictures)
        and len({posixpath.dirname(found[0].path) for found in pictures})
        <= len({found[0].plain for found in pictures})
        and len(endings) <= _MOST_PARTS
        and not any(ending.partition(".")[0].isdecimal() for ending in endings)
    )


def _is_picture(member: _Member) -> bool:
    return suffix(member.path) in decoding.IMAGE_SUFFIXES


def _rank(member: _Member) -> tuple[bool, bool, bool, str]:
    """Sorts a sample's pictures: masks last, then named parts, and a JPEG before the rest."""
    ending = _key_and_ending(member.path)[1]
    name, _, kind = ending.rpartition(".")
    is_mask = not splits.MASK_WORDS.isdisjoint(splits.words(name))
    return is_mask, name not in ("", "image", "img", "rgb"), kind not in ("jpg", "jpeg"), ending


def _may_hold_label(path: str) -> bool:
    return _key_and_ending(path)[1] in ("cls", "json")


def _open_shard(shard: epath.Path) -> list[_Member]:
    stamp = storage.stamp([shard])
    try:
        plain = shard
        with storage.open_binary(shard) as file:
            module = _DECOMPRESSORS.get(file.read(3))
        if module:
            plain = storage.unpacked(stamp, lambda out: _decompress(shard, module, out))
        index = storage.remembered(("tar", stamp), lambda: _index(plain))
        return [_Member(os.fspath(plain), *entry) for entry in index]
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
            elif member.islnk() or member.issym():
                copy.addfile(member)


def _index(path: epath.Path) -> list[tuple[str, int | None, int, Label | None]]:
    members: list[tuple[str, int | None, int]] = []
    labels: dict[str, Label] = {}
    places: dict[str, tuple[int, int]] = {}
    with storage.open_binary(path) as file, tarfile.open(fileobj=file, mode="r:") as archive:
        for member in archive:
            if member.isfile():
                offset, size = places[member.name] = member.offset_data, member.size
            elif member.islnk() and member.linkname in places:
                offset, size = places[member.linkname]
            else:
                if member.issym() or member.islnk():
                    members.append((member.name, None, 0))
                continue
            key, ending = _key_and_ending(member.name)
            if _may_hold_label(member.name) and size <= 2**20:
                file.seek(offset)
                label = _sidecar_label(file.read(size), ending)
                if label is not None and (ending == "cls" or key not in labels):
                    labels[key] = label
            members.append((member.name, offset, size))
        # tarfile takes a file that stops between two members for a whole one.
        file.seek(archive.offset)
        if file.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
            raise tarfile.ReadError("it has no end mark")
    return [(*member, labels.get(_key_and_ending(member[0])[0])) for member in members]


def _key_and_ending(path: str) -> tuple[str, str]:
    """WebDataset groups files by their name up to its first dot."""
    folder, name = posixpath.split(path)
    stem, _, ending = name.partition(".")
    return f"{folder}/{stem}", ending.lower()


def _sidecar_label(data: bytes, ending: str) -> Label | None:
    text = data.decode("utf-8-sig", "replace").strip()
    if ending == "cls":
        return int(text) if text.removeprefix("-").isdecimal() else text or None
    try:
        record = json.loads(text)
    except ValueError:
        return None
    if not isinstance(record, dict):
        return None
    label = next((record[key] for key in _LABEL_KEYS if key in record), None)
    return label if isinstance(label, Label) else None
