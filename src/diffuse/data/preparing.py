"""Decodes, crops and encodes a data set once. The result is complete or absent."""

import contextlib
import dataclasses
import math
import os
import zipfile
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import filelock
import numpy as np
from etils import epath

from diffuse import migrations
from diffuse.data import latents, prepared_tokens, shards, storage
from diffuse.data.dataset import WHERE_CAPTIONS_GO, Captions, Dataset, digest
from diffuse.data.query import KIND_FIELDS, Query
from diffuse.data.readers import npy
from diffuse.errors import UserError
from diffuse.utils import files
from diffuse.utils.progress import Progress, say, warn
from diffuse.utils.trees import Json

if TYPE_CHECKING:
    from diffuse.conditions.text import Text
    from diffuse.diffusion.codecs import Codec

# A shard is the unit of resuming, and holds one file descriptor while it is read.
_MIN_PER_SHARD, _MAX_SHARDS = 1024, 256
_PLAN = "plan.json"
_NPZ_MARK = b"diffuse prepare "


def prepare(
    dataset: Dataset,
    out: epath.PathLike,
    *,
    codec: "Codec | None" = None,
    codec_description: Json | None = None,
    features: Callable[[np.ndarray], Any] | None = None,
    features_name: str | None = None,
    keep_pixels: bool | None = None,
    flips: bool = True,
    batch_size: int = 32,
    num_workers: int | None = None,
    text: "Text | None" = None,
) -> Dataset:
    """Writes a folder of shards or a `.npz`, and returns it opened.

    An interrupted call resumes, and damaged shards are made again. A call whose result is already
    there returns at once.

    Args:
        dataset: What to store. Latents or features that it already has are kept, unless replaced.
        out: A new or empty folder, or a name that ends in `.npz` (pixels only).
        codec: Stores its `mean` and `std`, unscaled.
        codec_description: Identifies the codec, for `check_codec`.
        features: Maps uint8 NHWC images to (N, rows, columns, width), stored as float16.
        features_name: Identifies that encoder.
        keep_pixels: Whether to store pixels beside a codec's latents. By default, no.
        flips: Whether to encode the mirrored images too. Pixels alone can always be flipped.
        batch_size: Images in each call of the codec and the encoder.
        num_workers: Threads that decode images. By default, one for each core.
        text: Stores the output of this condition's encoder for each distinct caption.
    """
    info, target = dataset.info, files.absolute(out)
    if not files.is_remote(target):
        target = files.absolute(os.path.realpath(target))  # A link may lead to a larger disk.
    # Going by way of shards makes the slow part, decoding, resumable for a `.npz` too.
    staged = _hidden(target, "shards")
    for path in target, _hidden(target, "partial"), staged, _hidden(staged, "partial"):
        if info.path and _is_same(path, files.absolute(info.path)):
            raise UserError(
                f"{out} would replace {info.name}, which is read. Choose another place."
            )
    if not len(dataset):
        raise UserError(f"{info.name} has no examples to prepare.")
    if text and not dataset.captions:
        raise UserError(f"{info.name} has no captions to encode. {WHERE_CAPTIONS_GO}.")
    networks = codec, codec_description, features, features_name
    arrays = dataset.with_captions(None)
    encoder = latents.Encoder(arrays, *networks, keep_pixels, batch_size, num_workers)
    writer = _ShardWriter(encoder, dataset.captions, flips)
    if target.suffix.lower() == ".npz":
        if text or not encoder.is_plain:
            raise UserError(
                "A .npz holds only pixels. For latents, features or tokens, name a folder."
            )
        if max(_sequence_sizes(dataset), default=1) > 1:
            say("note: A .npz keeps no order in time. To hold out by time, prepare a folder.")
        _write_npz(writer, target, staged, info.fingerprint)
        return npy.open_file(target, writer.query)

    if _hidden(target, "lock").exists() or not writer.is_finished(target):
        cache = os.path.realpath(files.cache_dir("prepared"))
        with _only_writer(target):
            writer.write(target, is_disposable=os.fspath(target.parent) == cache)
    prepared = shards.open_shards(target, writer.query)
    if codec:
        named = dataclasses.replace(prepared.info, name=os.fspath(target))
        latents.check_codec(named, codec_description, codec)
    if text:
        with _only_writer(target):
            prepared_tokens.write(target, dataset, text)
    return prepared_tokens.attached(prepared, [target])


class _ShardWriter:
    """Fills a hidden folder and renames it. A plan in it lets a later call resume."""

    def __init__(self, encoder: latents.Encoder, captions: Captions | None, flips: bool) -> None:
        self._encoder, self._captions = encoder, captions
        info, count = encoder.dataset.info, len(encoder.dataset)
        fields = info.fields + ("text",) * bool(captions)
        self.query = Query(info.name, info.kind, floats=info.floats, extra_fields=fields)
        codec = latents.without_locations(encoder.codec_description or info.codec)
        features = encoder.features_name or info.features
        flips = flips and not encoder.is_plain and info.can_flip
        self._plan: Json = {
            "format_version": shards.FORMAT_VERSION,
            "count": count,
            "skipped": info.skipped,
            "has_missing": info.has_missing,
            "kind": {name: getattr(info.kind, name, None) for name in KIND_FIELDS},
            "sequences": _sequence_sizes(encoder.dataset),
            "class_names": list(info.class_names),
            "preprocessing": {"image_shape": list(info.image_shape), "crop": "adm_centre"}
            | ({"dtype": "float32"} if info.floats and codec else {}),
            "features": features,
            "masks": info.masks,
            "mask_ids_vary": info.mask_ids_vary,
            "flips": flips,
            "examples_per_shard": max(_MIN_PER_SHARD, math.ceil(count / _MAX_SHARDS)),
            "recipe": digest(info.fingerprint, (codec, features, flips), encoder.keep_pixels),
        }

    def is_finished(self, target: epath.Path) -> bool:
        if manifest := _record(target / shards.MANIFEST):
            files.check_format_version(manifest, shards.FORMAT_VERSION, target / shards.MANIFEST)
        keys = "recipe", "count", "class_names", "mask_ids_vary"
        is_same = all(manifest.get(key) == self._plan[key] for key in keys)
        return is_same and self._has_captions(manifest) and shards.are_intact(target, self.query)

    def write(self, target: epath.Path, *, is_disposable: bool) -> None:
        """A disposable folder is replaced if it holds something else."""
        if self.is_finished(target):
            (target / _PLAN).unlink(missing_ok=True)
            return
        manifest, captions = _record(target / shards.MANIFEST), target / shards.CAPTIONS
        if manifest.get("recipe") == self._plan["recipe"]:
            # A run may have been trained on the captions that are there.
            are_others = "captions" in manifest and not self._has_captions(manifest)
            if are_others and captions.exists() and not is_disposable:
                raise UserError(
                    f"{target} holds these images with other captions. To replace only the "
                    f"captions, delete {captions} and run this again. Or choose another folder."
                )
            # Its intact shards then count as the work of an interrupted call.
            (target / shards.MANIFEST).replace(target / _PLAN)
        elif is_disposable and target.exists():
            target.rmtree()
        _check_is_free(target)
        # Where a folder cannot be renamed, only the manifest, written last, marks it complete.
        in_place = files.is_remote(target) or os.path.ismount(target) or (target / _PLAN).exists()
        self._fill(work := target if in_place else _hidden(target, "partial"))
        if not in_place:
            os.replace(work, target)
        (target / _PLAN).unlink()

    def _has_captions(self, manifest: Json) -> bool:
        stored = manifest.get("captions", {}).get("fingerprint")
        return not self._captions or stored == self._captions.fingerprint

    def _fill(self, work: epath.Path) -> None:
        encoder = self._encoder
        plan = self._plan | encoder.identity()
        # Plain shards give the very examples of their source, so a run may move between the two.
        encoded = digest(plan["recipe"], plan["codec_probe"])
        plan["fingerprint"] = encoder.dataset.info.fingerprint if encoder.is_plain else encoded
        spans, fields = _missing_shards(work, plan), None
        if done := plan["count"] - sum(map(len, spans.values())):
            say(f"Resuming: {done} of {plan['count']} images are already prepared.")

        def records(span: range) -> Iterator[bytes]:
            nonlocal done, fields
            for views in encoder.batches(span, plan["flips"]):
                yield from shards.to_records(views)
                done, fields = done + len(views[0]["label"]), shards.describe(views[0])
                progress.update(done)

        with Progress("Preparing", plan["count"]) as progress:
            for path, span in spans.items():
                shards.write_records(path, records(span))
        # An earlier call may have written every shard, and stopped before the manifest.
        plan["fields"] = fields or shards.describe(next(encoder.batches(range(1), False))[0])
        plan["shard_bytes"] = [path.stat().length for path in shards.planned(work, plan)]
        if self._captions:
            plan["captions"] = shards.write_captions(self._captions, work)
        files.write_json(work / shards.MANIFEST, plan)


def _sequence_sizes(dataset: Dataset) -> list[int]:
    """The examples of each sequence, so that prepared data is still held out by time."""
    if not dataset.recording or (np.diff(dataset.starts) <= 0).any():
        return []
    return np.unique(dataset.recording.sequence_of(dataset.starts), return_counts=True)[1].tolist()


def _missing_shards(work: epath.Path, plan: Json) -> dict[epath.Path, range]:
    """Stores the plan, and deletes the shards that are damaged or belong to another."""
    earlier = _record(work / _PLAN)
    is_same = all(earlier.get(key) == plan[key] for key in ("recipe", "examples_per_shard"))
    if work.exists() and not (
        is_same and latents.agree(earlier["codec_probe"], plan["codec_probe"])
    ):
        for stale in work.glob("shard-*.array_record"):
            stale.unlink()
    files.write_json(work / _PLAN, plan)
    for leftover in work.glob(".*.partial"):
        leftover.unlink()
    spans = shards.planned(work, plan)
    for path, span in spans.items():
        if path.exists() and not shards.is_intact(path, len(span) * (1 + plan["flips"])):
            warn(f"{path} is damaged, so it is made again.")
            path.unlink()
    return {path: span for path, span in spans.items() if not path.exists()}


def _write_npz(
    writer: _ShardWriter, path: epath.Path, staged: epath.Path, fingerprint: str
) -> None:
    mark = _NPZ_MARK + fingerprint.encode()
    if _npz_mark(path) == mark and not (staged.exists() or _hidden(path, "lock").exists()):
        return
    with _only_writer(path):
        if _npz_mark(path) != mark:
            writer.write(staged, is_disposable=True)
            with shards.local_then_moved(path) as local:
                npy.write_dataset(local, shards.open_shards(staged, writer.query), mark)
        for leftover in staged, _hidden(staged, "partial"):
            leftover.rmtree(missing_ok=True)


def _npz_mark(path: epath.Path) -> bytes | None:
    """Returns the comment of a prepared `.npz`, which has its fingerprint. Refuses other files."""
    if not path.exists():
        return None
    with (
        contextlib.suppress(zipfile.BadZipFile, IsADirectoryError),
        storage.open_binary(path) as file,
    ):
        if (comment := zipfile.ZipFile(file).comment).startswith(_NPZ_MARK):
            return comment
    raise UserError(f"{path} exists and is not prepared data. Delete it, or choose another name.")


def _is_same(one: epath.Path, other: epath.Path) -> bool:
    if files.is_remote(one) or files.is_remote(other):
        return one == other
    return one.exists() and os.path.samefile(one, other)


def _record(path: epath.Path) -> Json:
    """Returns a manifest or plan, or nothing if it is absent, garbled or someone else's."""
    with contextlib.suppress(OSError, UserError):
        if isinstance(record := files.read_json(path), dict) and "recipe" in record:
            return migrations.shards(record)
    return {}


def _check_is_free(target: epath.Path) -> None:
    if (target / shards.MANIFEST).exists():
        is_readable = _record(target / shards.MANIFEST)
        why = "was prepared from other images or with other settings"
        raise UserError(
            f"{target} {why if is_readable else f'has a damaged {shards.MANIFEST}'}. Delete it, "
            "or choose another folder."
        )
    is_ours = _record(target / _PLAN)
    if target.exists() and not is_ours and (not target.is_dir() or any(target.iterdir())):
        raise UserError(f"{target} exists and is not prepared data. Choose a new folder.")


def _hidden(target: epath.Path, ending: str) -> epath.Path:
    return target.parent / f".{target.name}.{ending}"


@contextlib.contextmanager
def _only_writer(target: epath.Path) -> Iterator[None]:
    """The points of a sweep may all ask for the same cache. One writes it, and the rest wait."""
    if files.is_remote(target):
        yield
        return
    target.parent.mkdir(parents=True, exist_ok=True)
    path = _hidden(target, "lock")  # It outlasts a killed call, so the next one tidies up.
    lock = filelock.FileLock(os.fspath(path))
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        say(f"Waiting for another process that is preparing {target}.")
        lock.acquire()
    try:
        yield
    finally:
        path.unlink(missing_ok=True)  # Those who wait open it anew at each try.
        lock.release()
