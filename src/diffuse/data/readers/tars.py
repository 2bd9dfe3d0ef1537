"""Tar shards in the WebDataset layout, and plain tars of class folders. Nothing is extracted.

The `webdataset` package reads only in order, and a batch needs random access.
"""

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

from diffuse.data import decoding, messages, splits, storage
from diffuse.data.classes import Label
from diffuse.data.dataset import Dataset
from diffuse.data.query import Query, Report
from diffuse.data.readers import caption_files, image_files, image_folder, label_files, metadata
from diffuse.data.readers.file_tree import Marks, Tree, is_hidden
from diffuse.data.storage import stem, suffix
from diffuse.errors import UserError

SUFFIXES = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
_COMPRESSED = (b"\x1f\x8b\x08", b"BZh", b"\xfd7z")
_CAPTION_SUFFIXES = (*caption_files.TEXT_SUFFIXES, "json")
_EXAMPLE_SUFFIXES = decoding.IMAGE_SUFFIXES | {"npy"}
_MAX_PARTS = 8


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


def open_tars(folder: epath.Path, names: Sequence[str], query: Query) -> Dataset:
    chosen, training = splits.choose_shards(names, query)
    class_names = None
    if training:
        as_training = dataclasses.replace(query, split="train", extra_fields=(), report=Report())
        found = _tree([folder / name for name in training], as_training)[0]
        class_names = image_folder.find_images(found, as_training).labelled.class_names
    found, unread = _tree([folder / name for name in chosen], query)
    messages.warn_unread_files(unread, query.name)
    return image_files.to_dataset(image_folder.find_images(found, query, class_names), query)


def image_count(shard: epath.Path) -> int:
    return sum(map(_is_image, _open_shard(shard, None)))


def _tree(shards: Sequence[epath.Path], query: Query) -> tuple[Tree, list[str]]:
    """Also returns the paths that are left out of the tree, and hold no label."""
    everything = [member for shard in shards for member in _open_shard(shard, query.label_name)]
    everything = [member for member in everything if not is_hidden(member.path)]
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

    In a plain tar of images, `a.flip.png` beside `a.png` is a separate example.
    """
    samples: dict[tuple[str, str], list[_Member]] = {}
    for member in members:
        samples.setdefault((member.plain, member.key), []).append(member)
    images = [sorted(filter(_is_image, sample), key=_rank) for sample in samples.values()]
    is_webdataset = _are_samples([found for found in images if found])
    parts: set[_Member] = set()
    for sample, found in zip(samples.values(), images, strict=True):
        if found and (is_webdataset or not _rank(found[0])[1]):
            parts.update(member for member in sample if not _is_image(member))
        for other in found[1:]:
            if is_webdataset or _rank(other)[0] > _rank(found[0])[0]:
                parts.add(other)
    # A sample that has lost its image must not give its mask instead.
    lost = {part.ending for part in parts if _rank(part)[0]}
    parts.update(member for member in members if member.ending in lost)
    return {
        p for p in parts if not (metadata.is_standard(p.path) or label_files.is_edm_file(p.path))
    }


def _are_samples(images: Sequence[Sequence[_Member]]) -> bool:
    """Whether images that share a key are one example. Not so `cat.1.jpg` and `cat.2.jpg`."""
    if any(found[0].label is not None for found in images):
        return True
    endings = {member.ending for found in images for member in found}
    return (
        sum(len(found) > 1 for found in images) >= 0.75 * len(images)
        and len({posixpath.dirname(found[0].path) for found in images})
        <= len({found[0].plain for found in images})
        and len(endings) <= _MAX_PARTS
        and not any(ending.partition(".")[0].isdecimal() for ending in endings)
    )


def _is_image(member: _Member) -> bool:
    return suffix(member.path) in decoding.IMAGE_SUFFIXES


def _rank(member: _Member) -> tuple[bool, bool, bool, str]:
    """Sorts a sample's images: masks last, then named parts, and a JPEG before the rest."""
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
            if file.read(3) in _COMPRESSED:
                plain = storage.cached_file(stamp, lambda out: _decompress(shard, out))
        index = storage.cached(("samples", stamp, label_key), lambda: _index(plain, label_key))
        return [_Member(os.fspath(plain), *entry) for entry in index]
    except (tarfile.TarError, EOFError, zlib.error, lzma.LZMAError, gzip.BadGzipFile) as error:
        reason = str(error).partition(":\n")[0]
        raise UserError(
            f"{shard} is damaged or cut short ({reason}). Copy it again, or remove it."
        ) from error


def _decompress(shard: epath.Path, out: IO[bytes]) -> None:
    with (
        storage.open_binary(shard) as packed,
        tarfile.open(fileobj=packed) as source,
        tarfile.open(fileobj=out, mode="w|") as copy,
    ):
        for member in source:
            try:
                storage.check_entry_size(member.size)
            except ValueError as error:
                # Skipping it would mean inflating it, however large it is.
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
    # Where `a.1.cls` lies beside `a.1.jpg`, the key contains a dot.
    stems = {stem(name) for name, *_ in members if suffix(name) in _EXAMPLE_SUFFIXES}
    dotted = {stem(name) for name in sidecars} & {
        ".".join(parts[:n])
        for parts in (name.split(".") for name in stems)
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
