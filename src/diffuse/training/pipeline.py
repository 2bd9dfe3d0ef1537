"""Feeds Kauldron from a data set. Each batch is a pure function of the seed and the step."""

import contextlib
import dataclasses
import functools
import json
import os
import zlib
from collections.abc import Callable, Generator
from typing import Any, Self, TypeVar

import jax
import numpy as np
from etils import enp
from kauldron import kd

from diffuse import data, kinds
from diffuse.conditions import Condition
from diffuse.data import caching, windows
from diffuse.data.batching import Transform, transformed
from diffuse.data.dataset import (
    WHERE_CAPTIONS_GO,
    evenly_spaced,
    stratified,
)
from diffuse.data.field_statistics import FieldSurvey
from diffuse.data.latents import check_reads
from diffuse.data.query import options_for
from diffuse.data.transforms import MIRRORED_FIELDS
from diffuse.diffusion.codecs import (
    Codec,
    Fitted,
    Pixels,
    Standardised,
    is_float,
    is_latent,
    is_pixels,
)
from diffuse.diffusion.masking import Symbols
from diffuse.errors import UserError, suggest
from diffuse.models.autoencoders import open_codec
from diffuse.pictures import Scale
from diffuse.pretrained.dinov2 import PatchTokens
from diffuse.training.encoding import Encoding, Examples, at_version
from diffuse.utils import files
from diffuse.utils.trees import Json

_Found = TypeVar("_Found")
_PICKERS = {"stratified": stratified, "even": evenly_spaced}
_RESIZINGS = ("exact", "fast", "auto")
_READER_OPTIONS = (
    *("on_error", "masks", "source_column", "vector_columns", "caption_column", "caption_template"),
    *("label_column", "split", "white", "all_images", "turn_masks", "length"),
    *("columns", "variables", "normalise"),
)
SETTINGS = ("flip", "hold_out", "limit", "picking", "stride", *_READER_OPTIONS)
"""The fields that choose and read the examples, besides those that a model's shape fixes."""


@dataclasses.dataclass(frozen=True, kw_only=True, eq=True)
class Images(kd.data.Pipeline):
    """Batches of `label`, and `image` (uint8) or with a codec `latent`, and perhaps `features`.

    Attributes:
        source: A path, or the name of a data set.
        kind: What an example is: `images`, or a `kinds.Kind`. Any but images and video is floats.
        image_size: A side, or (height, width). `None` keeps the data's own.
        channels: By default the data's own.
        flip: Mirrors each example with probability one half. `None` does, unless the data is
            floats, or the model reads what a mirror would contradict, such as captions.
        on_error: `stop` at an unreadable image, or `skip` it.
        hold_out: Keeps this many examples from training, for data with no `val` split. `None`
            uses that split if there is one, and else keeps a tenth, up to 1,000. Recordings are
            held out by time or by sequence.
        limit: Trains on only this many examples.
        picking: How `hold_out` and `limit` pick: `stratified` takes a pseudo-random row from each
            of equal runs of rows, and `even` the first. `None` is `stratified` in a new run.
        resizing: How image files are resized for training. `exact` is ADM's crop. `fast` decodes
            JPEGs at a reduced size, and resizes once. `auto` is what the run began with. In a new
            run it is `fast` if the data is too large to keep in memory, and no network encodes it.
        fingerprint: Refuses data whose fingerprint is another.
        masks: Adds `mask` to the batch: `auto`, `data`, `grid:N` or `felzenszwalb`.
        codec: An autoencoder's folder or hub name, or a codec object. `None` is `pixels`.
        features: A DINOv2, such as `dinov2-base`, whose tokens join the batch for REPA.
        cache: Encodes and segments the data once, into the cache folder, and not at every step.
        transform: Maps an example and a NumPy generator to an example of the same shapes, for
            augmentation. The generator follows from the seed, the step and the row.
        floats: Reads images as float32 of any range, unrounded. The model standardises them.
        source_column: The column of a table that holds paired images, if not `conditioning_image`.
        vector_columns: The numeric columns of a table that make each example's vector.
        caption_column: The column of a table that holds captions, if not `text` or `caption`.
        caption_template: The caption of each image that has none, with `{}` for its class name.
        stride: The steps between the windows that are trained on. `None` is 1, or more where that
            would give over a million.
        length, columns, variables, normalise: As for `data.open_dataset`.
        label_column, white, all_images, turn_masks: As for `data.open_dataset`.
        split: The part that is trained on. With `all`, the data has no validation split.
        num_workers: Threads that read ahead.
    """

    source: str
    batch_size: int
    kind: kinds.Kind | str = "images"
    image_size: int | tuple[int, ...] | None = None
    channels: int | None = None
    flip: bool | None = False
    on_error: str = "stop"
    hold_out: int | None = 0
    limit: int | None = None
    picking: str | None = None
    resizing: str = "auto"
    fingerprint: str | None = None
    masks: str | None = None
    codec: Codec | str | None = "pixels"
    features: PatchTokens | str | None = None
    cache: bool = False
    num_workers: int | None = None
    transform: Transform | None = None
    floats: bool = False
    source_column: str | None = None
    vector_columns: tuple[str, ...] = ()
    caption_column: str | None = None
    caption_template: str | None = None
    label_column: str | int | None = None
    split: str = "train"
    white: float | None = None
    all_images: bool = False
    turn_masks: bool | None = None
    length: int | None = None
    stride: int | None = None
    columns: tuple[str, ...] | str = ()
    variables: tuple[str, ...] | str = ()
    normalise: bool | None = None
    # Kauldron copies a pipeline several times, and opening a large folder is slow.
    _opened: dict[Any, data.Dataset] = dataclasses.field(
        default_factory=dict, compare=False, repr=False
    )
    _conditions: tuple[Condition, ...] = dataclasses.field(default=(), repr=False)
    _fitted: dict[object, Any] = dataclasses.field(default_factory=dict, compare=False, repr=False)
    _kept: tuple[str, ...] = dataclasses.field(default=(), repr=False)
    _run: Json = dataclasses.field(default_factory=dict, compare=False, repr=False)
    is_smoke_test = False

    @functools.cached_property
    def dataset(self) -> data.Dataset:
        """The examples that are trained on. Of a recording, those windows that do not overlap."""
        rest = self._split()[0] if self._held_out_count else self._open("train")
        if self.limit is not None and self.limit < 1:
            raise UserError(f"train_ds.limit is {self.limit}. It must be at least 1, or None.")
        if self.limit is None or self.limit >= len(rest):
            return rest
        return rest.subset(self._pick(self.limit, len(rest)))

    @functools.cached_property
    def sliding(self) -> data.Dataset:
        """What batches are drawn from: `dataset`, and every window that lies across its windows."""
        if self.stride is not None and not (isinstance(self.stride, int) and self.stride > 0):
            raise UserError(f"train_ds.stride is {self.stride!r}. It must be at least 1, or None.")
        if self.stride and not self.dataset.recording:
            raise UserError(f"{self.source} is not cut into windows. Leave train_ds.stride unset.")
        return windows.sliding(self.dataset, self.stride)

    @property
    def never_observed(self) -> np.ndarray | None:
        """Marks the values that no example has. It is None for data with no NaN."""
        codec = self.model_codec
        unknown = codec.never_observed() if isinstance(codec, Fitted) else None
        if "image" not in self.info.fields:
            return unknown
        has_own_split = self.hold_out is None and not self._held_out_count
        if not (self.info.has_missing or (has_own_split and self.held_out.info.has_missing)):
            return unknown
        never = self._once("never_observed", FieldSurvey(self.dataset).never_observed)
        return never if unknown is None else never | unknown

    @property
    def held_out(self) -> data.Dataset:
        try:
            return self._split()[1] if self._held_out_count else self._open("val")
        except data.MissingSplitError as error:
            raise UserError(
                f"{self.source} has no validation split. Set train_ds.hold_out to the number of "
                "examples to keep from training."
            ) from error

    @property
    def info(self) -> data.DatasetInfo:
        return self.dataset.info

    @property
    def flips(self) -> bool:
        if self.flip is not None:
            return self.flip
        read = {field for condition in self.model_conditions for field in condition.fields}
        return not self._reads_floats and read <= MIRRORED_FIELDS and self.info.can_flip

    @property
    def used_resizing(self) -> str:
        """`exact` or `fast`. Evaluators and the cache always read `dataset`, which is exact."""
        if self.resizing not in _RESIZINGS:
            raise UserError(
                f"train_ds.resizing is {self.resizing!r}. {suggest(self.resizing, _RESIZINGS)}"
            )
        if not self.dataset.reader.fast or (self.cache and self._is_encoded):
            return "exact"
        if self.resizing != "auto":
            return self.resizing
        return "exact" if self._is_encoded or caching.fits(self.dataset) else "fast"

    @functools.cached_property
    def probe(self) -> list[float]:
        """Sums of what `transform` makes of some examples. It is empty if they do not repeat."""
        if self.transform is None:
            return []
        fields = self.encoding.stored_fields(self.info)
        first, second = (_sums(transformed(self._some(fields), self.transform, 0, 0)) for _ in "12")
        return first if first == second else []

    def record(self) -> Json:
        """Returns what a run stores of its data."""
        settings = {name: getattr(self, name) for name in SETTINGS} | {"flip": self.flips}
        path, teacher = files.absolute(self.source), self.encoding.teacher
        is_path = path.exists() or (os.sep in self.source and path.parent.exists())
        return {
            "name": self.info.name,
            "source": os.fspath(path) if is_path else self.source,
            "fingerprint": self.info.fingerprint,
            "skipped": self.info.skipped,
            "settings": json.loads(json.dumps(settings)),
            "kept": {name: getattr(self, name) for name in self._kept},
            "resizing": self.used_resizing,
            "antialiased": bool(teacher and getattr(teacher, "is_antialiased", False)),
        }

    @property
    def model_kind(self) -> kinds.Kind:
        """The kind, with what the data says of it."""
        return self.info.kind

    @property
    def model_codec(self) -> Codec:
        """The codec, as an object."""
        return self.encoding.codec

    @property
    def model_conditions(self) -> tuple[Condition, ...]:
        """The model's conditions, fitted to the examples that are trained on."""
        survey = FieldSurvey(self.dataset, self.vector_columns)
        fitted = [self._once(c, functools.partial(c.for_data, survey)) for c in self._conditions]
        for condition in filter(None, fitted):  # A trainer's copies start from these.
            self._once(condition, lambda own=condition: own)  # type: ignore[misc]
        return tuple(at_version(c, f"{c.name} encoder", self._run) for c in filter(None, fitted))

    def with_conditions(self, conditions: tuple[Condition, ...]) -> Self:
        return dataclasses.replace(self, _conditions=conditions)

    def keeping(self, settings: Json) -> Self:
        """Sets those at their defaults as a run began, and records that for its next start."""
        unset = {
            name: value
            for name, value in settings.items()
            if getattr(self, name) == getattr(Images, name)
        }
        return dataclasses.replace(self, **unset, _kept=tuple(dict.fromkeys((*self._kept, *unset))))

    def with_run(self, contents: Json) -> Self:
        """Takes a checkpoint's contents, so as to read the same frozen networks."""
        return dataclasses.replace(self, _run=contents)

    @functools.cached_property
    def frozen_record(self) -> Json:
        """The source and the hashes of each network that encodes the data."""
        return self.encoding.frozen_record(self.info)

    @functools.cached_property
    def encoding(self) -> Encoding:
        codec = open_codec(self.codec) if isinstance(self.codec, str) else self.codec or Pixels()
        if self._reads_floats and self.features:
            raise UserError(
                "DINOv2 reads 8-bit images, and this data is read as floats. Leave "
                "train_ds.features unset."
            )
        if self.model_kind.vocabulary_size:
            if self.features or is_latent(codec):
                raise UserError("Tokens take no train_ds.codec or features. Leave them unset.")
            codec = Symbols()
        if is_latent(codec):
            check_reads(self.info, codec)
            if isinstance(codec, Fitted):
                codec.latent_shape(self.info.image_shape)
        if self._reads_floats and is_pixels(codec):
            codec = self._once(
                "codec", lambda: Standardised(*FieldSurvey(self.dataset).moments("image"))
            )
        teacher: Any = (
            PatchTokens(self.features) if isinstance(self.features, str) else self.features
        )
        encoding = Encoding(codec, teacher, self.masks is not None, self.model_conditions)
        return encoding.as_before(self.info, self._run)

    @functools.cached_property
    def element_spec(self) -> dict[str, enp.ArraySpec]:
        rows = self.batch_size // jax.process_count()
        fields = self.encoding.fields(self.info.image_shape)
        return {k: enp.ArraySpec((rows, *shape), dtype) for k, (shape, dtype) in fields.items()}

    def check(self) -> None:
        """Refuses what would fail at the first batch, without encoding one."""
        devices = jax.device_count()
        if self.batch_size < 1 or self.batch_size % devices:
            raise UserError(
                f"The batch size is {self.batch_size}, and must be a positive multiple of the "
                f"number of devices, {devices}. Change aux.batch_size."
            )
        if self.fingerprint not in (None, self.info.fingerprint):
            raise UserError(
                f"{self.source}, as it is read here, is not the data that the base was trained on. "
                "To train on it all the same, or to say where the original is, set aux.data."
            )
        self.encoding.check(self.info)
        if isinstance(base := self.codec, Standardised):  # A base's, which has other data.
            images = self._some(["image"])["image"]
            Scale(base.mean, base.std).check_constants(images, "Channel")
        fields = self.encoding.stored_fields(self.info)
        self._resized.read([], fields=fields, flipped=self.flips)
        if self.transform is not None:
            if (self.cache and self._is_encoded) or not {"mean", "features"}.isdisjoint(fields):
                raise UserError(
                    "Stored latents and features cannot follow a transform of the pixels. Train "
                    "on the images with train_ds.cache=False, or leave out train_ds.transform."
                )
            transformed(self.dataset.read([0], fields=fields), self.transform, 0, 0)

    def __iter__(self) -> Generator[Examples, None, None]:
        return self.batches(0)

    def batches(self, start: int) -> Generator[Examples, None, None]:
        """Yields this process's part of each batch, from the one after that many updates on."""
        if jax.process_index() == 0:
            for condition in self.model_conditions:
                condition.review(FieldSurvey(self.dataset))
        dataset = self.encoding.cached(self._resized, self.flips) if self.cache else self._resized
        stream = data.batches(
            dataset,
            batch_size=self.batch_size,
            seed=self.seed,
            start_step=start,
            flip=self.flips,
            fields=self.encoding.stored_fields(dataset.info),
            transform=self.transform,
            process_index=jax.process_index(),
            process_count=jax.process_count(),
            num_workers=self.num_workers,
        )
        with contextlib.closing(stream):
            for step, stored in enumerate(stream, start):
                yield self.encoding.finish(stored, self.seed, step)

    @property
    def _resized(self) -> data.Dataset:
        return self.sliding.with_fast_resizing() if self.used_resizing == "fast" else self.sliding

    @property
    def _is_encoded(self) -> bool:
        return bool(self.features) or is_latent(self.model_codec)

    @property
    def _reads_floats(self) -> bool:
        return self.floats or is_float(self.codec) or kinds.named(self.kind).dtype == "float32"

    def _some(self, fields: list[str]) -> dict[str, np.ndarray]:
        count = len(self.dataset)
        return self.dataset.read(stratified(min(count, 32), count), fields=fields)

    def _once(self, key: object, find: Callable[[], _Found]) -> _Found:
        if (key, self.info.fingerprint) not in self._fitted:
            self._fitted[key, self.info.fingerprint] = find()
        return self._fitted[key, self.info.fingerprint]

    def _open(self, split: str) -> data.Dataset:
        if split == "val" and self.split != "train":
            raise data.MissingSplitError(f"The split {self.split} may hold the validation rows.")
        read = {field for condition in self._conditions for field in condition.fields}
        options = {
            name: getattr(self, name) for name in ("image_size", "channels", *_READER_OPTIONS)
        }
        options |= {"kind": kinds.named(self.kind), "floats": self._reads_floats}
        options |= {"extra_fields": sorted(read - {"image", "label"})}
        if split != "train":
            options["split"] = split
            # Its files may differ in size, range and vocabulary.
            if isinstance(options["kind"], kinds.Volume | kinds.Tokens):
                trained = self._open("train").info
                options |= {"kind": trained.kind, **options_for(trained.kind, trained.image_shape)}
        key = (self.source, repr(options))
        if key not in self._opened:
            self._opened[key] = data.open_dataset(self.source, **options)
        if "text" in read and not self._opened[key].captions:
            part = self.source if split == "train" else f"The held-out split of {self.source}"
            raise UserError(f"{part} has no captions. {WHERE_CAPTIONS_GO}.")
        return self._opened[key]

    @functools.cached_property
    def _held_out_count(self) -> int:
        if self.hold_out is not None:
            return self.hold_out
        try:
            self._open("val")
        except data.MissingSplitError:
            return min(max(len(self._open("train")) // 10, 1), 1000)
        return 0

    def _split(self) -> tuple[data.Dataset, data.Dataset]:
        whole, count = self._open("train"), self._held_out_count
        if not 0 < count < len(whole):
            raise UserError(
                f"hold_out is {count}, and {self.source} has {len(whole)} examples. "
                "Hold out fewer than that."
            )
        if whole.recording:
            trained, kept_out = windows.held_out(whole, count)
            if not len(trained):
                raise UserError(
                    f"{self.source} gives only {len(whole)} examples that do not overlap, too few "
                    f"to hold out {count} after a gap. Lower aux.length or train_ds.hold_out."
                )
            return whole.subset(trained), whole.subset(kept_out)
        kept_out = self._pick(count, len(whole))
        return whole.subset(np.delete(np.arange(len(whole)), kept_out)), whole.subset(kept_out)

    def _pick(self, count: int, total: int) -> np.ndarray:
        """Each class of sorted data gives its part, whatever the seed."""
        if (picking := self.picking or "stratified") not in _PICKERS:
            raise UserError(f"train_ds.picking is {picking!r}. {suggest(picking, _PICKERS)}")
        return _PICKERS[picking](count, total)


def _sums(batch: dict[str, np.ndarray]) -> list[float]:
    """Each example's, weighted by place, so that a turn or a shift shows too."""
    sums = []
    for _, values in sorted(batch.items()):
        if values.dtype == object:
            values = np.array([zlib.crc32(repr(texts).encode()) for texts in values])
        rows = values.reshape(len(values), -1).astype(np.float64)
        sums += (rows @ (np.arange(1, rows.shape[1] + 1) * 37 % 251)).tolist()
    return sums
