"""Decodes, crops and encodes a data set once. The result is complete or absent."""

import contextlib
import dataclasses
import math
import os
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import filelock
import numpy as np
from etils import epath

from diffuse.data import (
    codec_identity,
    prepared_captions,
    prepared_tokens,
    shards,
    threads,
    writing,
)
from diffuse.data.dataset import (
    WHERE_CAPTIONS_GO,
    Captions,
    Dataset,
    Examples,
    Query,
    digest,
)
from diffuse.data.field_statistics import FieldSurvey
from diffuse.data.sources.arrays import open_arrays
from diffuse.errors import UserError
from diffuse.pretrained import pinning
from diffuse.utils import files
from diffuse.utils.progress import Progress, say, warn

if TYPE_CHECKING:
    from diffuse.conditions.text import Text
    from diffuse.diffusion.codecs import Codec

# A shard is the unit of resuming, and holds one file descriptor while it is read.
_FEWEST_PER_SHARD, _MOST_SHARDS = 1024, 256
_PLAN = "plan.json"


def prepare(
    dataset: Dataset,
    out: epath.PathLike,
    *,
    codec: "Codec | None" = None,
    codec_description: dict[str, Any] | None = None,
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
        text: Stores what this condition's encoder makes of each distinct caption.
    """
    if (codec is None) != (codec_description is None):
        raise ValueError("Pass codec and codec_description together.")
    if (features is None) != (features_name is None):
        raise ValueError("Pass features and features_name together.")
    captions, fingerprint = dataset.captions, dataset.info.fingerprint
    dataset = dataset.with_captions(None)
    target, info = files.absolute(out), dataset.info
    if not files.is_remote(target):
        target = files.absolute(os.path.realpath(target))  # A link may lead to a larger disk.
    # Going by way of shards makes the slow part, decoding, resumable for a `.npz` too.
    staged = target.parent / f".{target.name}.shards"
    for path in target, _work_folder(target), staged, _work_folder(staged):
        if info.path and _is_same(path, files.absolute(info.path)):
            raise UserError(
                f"{out} would replace {info.name}, which is read. Choose another place."
            )
    if not len(dataset):
        raise UserError(f"{info.name} has no examples to prepare.")
    if info.floats and (codec or features):
        raise UserError("Autoencoders and DINOv2 read 8-bit images. Leave out --floats, or them.")
    if text and not captions:
        raise UserError(f"{info.name} has no captions to encode. {WHERE_CAPTIONS_GO}.")
    if codec is not None:
        codec.latent_shape(info.image_shape)
    encoder = writing.Encoder(dataset, codec, features, keep_pixels, batch_size)
    is_plain = not (codec or features or info.codec or info.features)
    plan: dict[str, Any] = {
        "format_version": shards.FORMAT_VERSION,
        "count": len(dataset),
        "skipped": info.skipped,
        "class_names": list(info.class_names),
        "preprocessing": {"image_shape": list(info.image_shape), "crop": "adm_centre"},
        "codec": codec_description or info.codec,
        "features": features_name or info.features,
        "masks": info.masks,
        "flips": flips and not is_plain and info.can_flip,
        "examples_per_shard": max(_FEWEST_PER_SHARD, math.ceil(len(dataset) / _MOST_SHARDS)),
        "mask_ids_vary": info.mask_ids_vary,
    }
    recipe = codec_identity.without_locations(plan["codec"]), plan["features"], plan["flips"]
    plan["recipe"] = digest(info.fingerprint, recipe, encoder.keeps_pixels)
    fields = (
        "source",
        "vector",
        *(f for f in info.fields if f not in ("mask", "mean", "std", "features")),
    ) + ("text",) * bool(captions)
    query = Query(
        info.name,
        None,
        None,
        "train",
        False,
        floats=info.floats,
        extra_fields=fields,
        kind=info.kind,
    )

    def complete_plan() -> dict[str, Any]:
        probe = codec_identity.probe(codec, info.image_shape) if codec else info.codec_probe
        # Plain shards give the very examples of their source, so a run may move between the two.
        of_shards = info.fingerprint if is_plain else digest(plan["recipe"], probe)
        pins: dict[str, Any] = {
            "features_sha256": getattr(pinning.pinned(features), "sha256", info.features_sha256)
        }
        if codec and codec_description:
            pins["codec"] = codec_identity.record(codec_description, codec)
        return plan | pins | {"codec_probe": probe, "fingerprint": of_shards}

    def write_shards(folder: epath.Path, *, is_disposable: bool) -> None:
        if _is_finished(folder, plan, query, captions):
            (folder / _PLAN).unlink(missing_ok=True)
            return
        if (manifest := _record(folder / shards.MANIFEST)).get("recipe") == plan["recipe"]:
            if not is_disposable:
                prepared_captions.check_are_same(captions, folder, manifest)
            # Its sound shards then count as the work of an interrupted call.
            (folder / shards.MANIFEST).replace(folder / _PLAN)
        elif is_disposable and folder.exists():
            folder.rmtree()
        _check_is_free(folder)
        _write_shards(folder, complete_plan(), encoder, captions, num_workers)

    if target.suffix.lower() != ".npz":
        if _lock_path(target).exists() or not _is_finished(target, plan, query, captions):
            cache = os.path.realpath(files.cache_dir("prepared"))
            with _only_writer(target):
                write_shards(target, is_disposable=os.fspath(target.parent) == cache)
        prepared = shards.open_shards(target, query)
        if codec:
            named = dataclasses.replace(prepared.info, name=os.fspath(target))
            codec_identity.check_codec(named, codec_description, codec)
        if text and captions:
            survey = FieldSurvey(dataset.with_captions(captions))
            text = text.for_data(survey).with_stores(())
            text.review(survey)
            with _only_writer(target):
                prepared_tokens.write(target, captions, text)
        return prepared_tokens.attached(prepared, [target])
    if text or not is_plain:
        raise UserError("A .npz holds only pixels. For latents, features or tokens, name a folder.")
    is_tidy = not (staged.exists() or _lock_path(target).exists())
    if writing.npz_fingerprint(target) == fingerprint and is_tidy:
        return open_arrays(target, query)
    with _only_writer(target):
        if writing.npz_fingerprint(target) != fingerprint:
            write_shards(staged, is_disposable=True)
            writing.write_npz(shards.open_shards(staged, query), target)
        for leftover in (staged, _work_folder(staged)):
            leftover.rmtree(missing_ok=True)
        return open_arrays(target, query)


def _is_same(one: epath.Path, other: epath.Path) -> bool:
    if files.is_remote(one) or files.is_remote(other):
        return one == other
    return one.exists() and os.path.samefile(one, other)


def _record(path: epath.Path) -> dict[str, Any]:
    """Returns a manifest or plan, or nothing if it is absent, garbled or someone else's."""
    with contextlib.suppress(OSError, UserError):
        if isinstance(record := files.read_json(path), dict) and "recipe" in record:
            return shards.upgraded(record)
    return {}


def _is_finished(
    target: epath.Path, plan: dict[str, Any], query: Query, captions: Captions | None
) -> bool:
    manifest = _record(target / shards.MANIFEST)
    if manifest:
        files.check_format_version(manifest, shards.FORMAT_VERSION, target / shards.MANIFEST)
    keys = "recipe", "count", "class_names", "mask_ids_vary"
    is_same = all(manifest.get(key) == plan.get(key) for key in keys)
    if captions and manifest.get("captions", {}).get("fingerprint") != captions.fingerprint:
        return False
    return is_same and shards.are_sound(target, query)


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


def _write_shards(
    target: epath.Path,
    plan: dict[str, Any],
    encoder: writing.Encoder,
    captions: Captions | None,
    num_workers: int | None,
) -> None:
    in_place = _is_written_in_place(target) or (target / _PLAN).exists()
    work = target if in_place else _work_folder(target)
    if work.exists() and not _has_plan(work, plan):
        for stale in work.glob("shard-*.array_record"):
            stale.unlink()
    files.write_json(work / _PLAN, plan)
    for leftover in work.glob(".*.partial"):
        leftover.unlink()
    spans = list(threads.chunks(0, plan["count"], plan["examples_per_shard"]))
    paths = shards.planned_shards(work, plan)
    for path, records in paths.items():
        if path.exists() and not shards.is_sound(path, records):
            warn(f"{path} is damaged, so it is made again.")
            path.unlink()
    done = sum(len(span) for span, path in zip(spans, paths, strict=True) if path.exists())
    if done:
        say(f"Resuming: {done} of {plan['count']} images are already prepared.")
    with Progress("Preparing", plan["count"]) as progress:

        def encoded(span: range) -> Iterator[list[Examples]]:
            nonlocal done
            for views in encoder.encode(span, plan["flips"], num_workers):
                yield views
                done += len(views[0]["label"])
                progress.update(done)

        for span, path in zip(spans, paths, strict=True):
            if not path.exists():
                writing.write_shard(path, encoded(span))
    sizes = [path.stat().length for path in paths]
    manifest = plan | {"fields": encoder.fields(), "shard_bytes": sizes}
    if captions:
        manifest["captions"] = prepared_captions.write(captions, work)
    files.write_json(work / shards.MANIFEST, manifest)
    if not in_place:
        os.replace(work, target)
    (target / _PLAN).unlink()


def _work_folder(target: epath.Path) -> epath.Path:
    return target.parent / f".{target.name}.partial"


def _lock_path(target: epath.Path) -> epath.Path:
    """It outlasts a call that was killed, and so tells the next one to tidy up."""
    return target.parent / f".{target.name}.lock"


def _is_written_in_place(target: epath.Path) -> bool:
    """Where a folder cannot be renamed, only the manifest, written last, marks it complete."""
    return files.is_remote(target) or os.path.ismount(target)


def _has_plan(work: epath.Path, plan: dict[str, Any]) -> bool:
    earlier = _record(work / _PLAN)
    is_same = all(earlier.get(key) == plan[key] for key in ("recipe", "examples_per_shard"))
    return is_same and codec_identity.agree(earlier.get("codec_probe", ()), plan["codec_probe"])


@contextlib.contextmanager
def _only_writer(target: epath.Path) -> Iterator[None]:
    """The points of a sweep may all ask for the same cache. One writes it, and the rest wait."""
    if files.is_remote(target):
        yield
        return
    target.parent.mkdir(parents=True, exist_ok=True)
    path = _lock_path(target)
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
