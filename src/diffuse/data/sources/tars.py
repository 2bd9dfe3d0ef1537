"""Tar shards in the WebDataset layout, and plain tars of class folders. Nothing is extracted."""

import bz2
import dataclasses
import gzip
import lzma
import os
import posixpath
import tarfile
import zlib
from collections.abc import Collection, Sequence
from typing import IO, Any, NamedTuple

from etils import epath

from diffuse.data import (
    account,
    caption_files,
    decoding,
    label_files,
    layout,
    splits,
    storage,
    table_files,
)
from diffuse.data.classes import Label
from diffuse.data.dataset import Query
from diffuse.data.survey import ImageFiles
from diffuse.data.tree import Marks, Tree, stem, suffix
from diffuse.errors import UserError

SUFFIXES = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
_DECOMPRESSORS: dict[bytes, Any] = {b"\x1f\x8b\x08": gzip, b"BZh": bz2, b"\xfd7z": lzma}
_CAPTION_SUFFIXES = (*caption_files.TEXT_SUFFIXES, "json")
_EXAMPLE_SUFFIXES = decoding.IMAGE_SUFFIXES | {"npy"}
_MOST_PARTS = 8


class _Member(NamedTuple):
    """A file in a tar. `plain` is the uncompressed tar, and a link to elsewhere has no offset.

    `key` names its sample, which has the label and the split. `ending` is the rest of its name.
    """

    plain: str
    path: str
    offset: int | None
    size: int
    key: str
    ending: str
    label: Label | None
    split: str


def tar_images(folder: epath.Path, names: Sequence[str], query: Query) -> ImageFiles:
    chosen, training = splits.choose_shards(names, query)
    class_names = None
    if training:
        as_training = dataclasses.replace(
            query, split="train", extra_fields=(), account=account.Account()
        )
        found = _tree([folder / name for name in training], as_training)[0]
        class_names = layout.find_images(found, as_training).class_names
    found, unread = _tree([folder / name for name in chosen], query)
    account.warn_of_unread_files(unread, query.name)
    return layout.find_images(found, query, class_names)


def image_count(shard: epath.Path) -> int:
    return sum(map(_is_picture, _open_shard(shard, None)))


def _tree(shards: Sequence[epath.Path], query: Query) -> tuple[Tree, list[str]]:
    """Also returns the paths that are left out of the tree, and hold no label."""
    everything = [member for shard in shards for member in _open_shard(shard, query.label_name)]
    everything = [member for member in everything if not layout.is_hidden(member.path)]
    stored = [member for member in everything if member.offset is not None]
    parts = _other_parts(stored)
    if "text" in query.extra_fields:
        parts = {part for part in parts if suffix(part.path) not in _CAPTION_SUFFIXES}
    members = [member for member in stored if member not in parts]
    unread = [
        member.path
        for member in everything
        if member.offset is None
        or (member in parts and (member.label is None or not _may_hold_label(member.path)))
    ]

    def read(index: int, count: int | None) -> bytes:
        plain, _, offset, size, *_ = members[index]
        if count is None:
            storage.check_entry_size(size)
        return storage.read_range(plain, offset or 0, min(size, count or size))

    marks = {n: (m.label, m.split) for n, m in enumerate(members) if m.label is not None or m.split}
    paths = [member.path for member in members]
    numbers: dict[str, int] = {}
    archives = [numbers.setdefault(member.plain, len(numbers)) for member in members]
    return Tree(paths, read, lambda _: storage.stamp(shards), marks, archives), unread


def _other_parts(members: Sequence[_Member]) -> set[_Member]:
    """Returns what accompanies an example: `7.cls` and `7.depth.png` beside `7.jpg`.

    In a plain tar of pictures, `a.flip.png` beside `a.png` is an example of its own.
    """
    samples: dict[tuple[str, str], list[_Member]] = {}
    for member in members:
        samples.setdefault((member.plain, member.key), []).append(member)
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
    lost = {part.ending for part in parts if _rank(part)[0]}
    parts.update(member for member in members if member.ending in lost)
    return {
        p for p in parts if not (table_files.is_standard(p.path) or label_files.is_edm_file(p.path))
    }


def _are_samples(pictures: Sequence[Sequence[_Member]]) -> bool:
    """Whether pictures that share a key are one example. Not so `cat.1.jpg` and `cat.2.jpg`."""
    if any(found[0].label is not None for found in pictures):
        return True
    endings = {member.ending for found in pictures for member in found}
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
    ending = member.ending
    name, _, kind = ending.rpartition(".")
    is_mask = not splits.MASK_WORDS.isdisjoint(splits.words(name))
    return is_mask, name not in ("", "image", "img", "rgb"), kind not in ("jpg", "jpeg"), ending


def _may_hold_label(path: str) -> bool:
    return suffix(path) in ("cls", "json")


def _open_shard(shard: epath.Path, label_key: str | None) -> list[_Member]:
    stamp = storage.stamp([shard])
    try:
        plain = shard
        with storage.open_binary(shard) as file:
            module = _DECOMPRESSORS.get(file.read(3))
        if module:
            plain = storage.unpacked(stamp, lambda out: _decompress(shard, module, out))
        index = storage.remembered(("samples", stamp, label_key), lambda: _index(plain, label_key))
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


def _index(path: epath.Path, label_key: str | None) -> list[tuple[Any, ...]]:
    """Returns the fields of each `_Member`, but for the first."""
    members: list[tuple[str, int | None, int]] = []
    sidecars: dict[str, Marks] = {}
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
            if _may_hold_label(member.name) and size <= 2**20:
                file.seek(offset)
                marks = label_files.marks_in(file.read(size), member.name, label_key)
                sidecars |= {member.name: marks} if marks != (None, "") else {}
            members.append((member.name, offset, size))
        # tarfile takes a file that stops between two members for a whole one.
        file.seek(archive.offset)
        if file.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
            raise tarfile.ReadError("it has no end mark")
    # Where `a.1.cls` lies beside `a.1.jpg`, the key has a dot of its own.
    pictures = {stem(name) for name, *_ in members if suffix(name) in _EXAMPLE_SUFFIXES}
    dotted = {stem(name) for name in sidecars} & {
        ".".join(parts[:n])
        for parts in (name.split(".") for name in pictures)
        for n in range(2, len(parts) + 1)
    }
    of_sample: dict[str, Marks] = {}
    for name in sorted(sidecars, key=lambda name: suffix(name) == "cls"):
        key, ending = _key_and_ending(name, dotted)
        if ending == "json" or suffix(name) == "cls":
            of_sample[key] = label_files.combined(of_sample.get(key), sidecars[name])
    keys = (_key_and_ending(name, dotted) for name, *_ in members)
    return [
        (*member, key, ending, *of_sample.get(key, (None, "")))
        for member, (key, ending) in zip(members, keys, strict=True)
    ]


def _key_and_ending(path: str, dotted: Collection[str]) -> tuple[str, str]:
    """WebDataset groups files by their name up to its first dot, unless a longer key is known."""
    key = path
    while key not in dotted and "." in posixpath.basename(key)[1:]:
        key = key.rpartition(".")[0]
    return key, path[len(key) + 1 :].lower()
