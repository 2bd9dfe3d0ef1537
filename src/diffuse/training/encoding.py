"""Runs the frozen networks on a batch, outside the training step and its checkpoints."""

import dataclasses
import functools
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from diffuse.conditions import Text
from diffuse.conditions.protocol import Arrays, Condition, Randoms, null_of
from diffuse.data import Dataset, DatasetInfo, prepare
from diffuse.data.dataset import digest
from diffuse.data.latents import as_prepared, check_codec, probe
from diffuse.data.segmenting import segments_as_it_reads
from diffuse.diffusion.codecs import Codec, Shape, Standardised, is_latent, is_pixels
from diffuse.errors import UserError
from diffuse.models import serialising
from diffuse.nn.mesh import over_local_devices
from diffuse.pretrained import pinning
from diffuse.pretrained.dinov2 import PatchTokens
from diffuse.utils import files
from diffuse.utils.trees import Json

Examples = dict[str, jax.Array | np.ndarray]
"""A batch, by field."""
AUTOENCODER, FEATURE_ENCODER = "autoencoder", "feature encoder"


@dataclasses.dataclass(frozen=True)
class Encoding:
    """Turns stored examples into what a model trains on, computing whatever is not stored."""

    codec: Codec
    teacher: PatchTokens | None
    masks: bool = False
    conditions: tuple[Condition, ...] = ()

    def as_before(self, data: DatasetInfo, run: Json) -> Self:
        """Returns it with the frozen networks that made the stored data, or a checkpoint's run."""
        teacher = self.teacher
        if isinstance(teacher, PatchTokens) and teacher.antialias is None and teacher.affine:
            plain = dataclasses.replace(teacher, antialias=False)
            is_plain = not run["data"]["antialiased"] if run else data.features == plain.name
            teacher = plain if is_plain else teacher
        codec = at_version(as_prepared(data, self.codec), AUTOENCODER, run)
        return dataclasses.replace(
            self, codec=codec, teacher=at_version(teacher, FEATURE_ENCODER, run)
        )

    def check(self, data: DatasetInfo) -> None:
        """Refuses latents or features that other networks made."""
        described = None if is_pixels(self.codec) else serialising.describe(self.codec)
        check_codec(data, described, self.codec)
        stored, teacher = data.features_sha256, self.teacher
        is_used = stored and teacher and teacher.name == data.features
        if teacher and is_used and teacher.pinned(download=False).sha256 not in ("", stored):
            raise UserError(
                f"{data.name} holds the features of other weights than {teacher.spec} has. Use "
                "those, or prepare the images again."
            )

    def frozen_record(self, data: DatasetInfo) -> Json:
        """Returns the source and the hashes of each of its networks."""
        # Data that is encoded already needs no download.
        parts: dict[str, object] = {
            AUTOENCODER: pinning.pinned(self.codec, download=not data.codec),
            FEATURE_ENCODER: pinning.pinned(self.teacher, download=not data.features),
            **{f"{c.name} encoder": c.pinned() for c in self.conditions},
        }
        return {
            name: {"source": _source_of(part)}
            | {k: v for k in pinning.KEYS if (v := getattr(part, k, None))}
            for name, part in parts.items()
            if getattr(part, "sha256", "")
        }

    def fields(self, image_shape: Shape) -> dict[str, tuple[tuple[int, ...], type]]:
        """Returns the shape and dtype of each field of a finished example."""
        fields: dict[str, tuple[tuple[int, ...], type]] = {"label": ((), np.int32)}
        if is_pixels(self.codec):
            fields["image"] = image_shape, np.uint8
        else:
            fields["latent"] = self.codec.latent_shape(image_shape), np.float32
        if self.teacher:
            fields["features"] = self.teacher.shape, np.float16
        if self.masks:
            fields["mask"] = image_shape[:-1], np.uint16
        for condition in self.conditions:
            fields[f"condition_{condition.name}"] = null_of(condition).shape, np.float32
        return fields

    def stored_fields(self, info: DatasetInfo) -> list[str]:
        """Returns the fields to read from such data."""
        latents = [name for name in ("mean", "std") if name in info.fields]
        wanted = latents if latents and not is_pixels(self.codec) else ["image"]
        if self.teacher:
            if info.features not in (None, self.teacher.name) and "image" not in info.fields:
                raise UserError(
                    f"{info.name} holds the features of {info.features}, not {self.teacher.name}. "
                    "Change train_ds.features, or prepare the images again."
                )
            wanted = [*wanted, "features" if info.features == self.teacher.name else "image"]
        wanted += ["mask"] * self.masks + [f for c in self.conditions for f in c.fields]
        return ["label", *dict.fromkeys(wanted)]

    def cached(self, dataset: Dataset, flips: bool) -> Dataset:
        """Returns the data with all that is slow to compute stored in the cache folder."""
        codec, teacher, info = self.codec, self.teacher, dataset.info
        options: dict[str, Any] = {}
        if is_latent(codec) and not info.codec:
            options |= {"codec": codec, "codec_description": serialising.describe(codec)}
            if any("image" in condition.fields for condition in self.conditions):
                options["keep_pixels"] = True
        if teacher and info.features != teacher.name:
            options |= {"features": teacher, "features_name": teacher.name}
        if not options and not segments_as_it_reads(dataset):
            return dataset
        # These change when the networks do, even under the same names.
        hashes = [getattr(pinning.pinned(part), "sha256", None) for part in (codec, teacher)]
        outputs = np.round(probe(codec, info.image_shape), 2).tolist()
        networks = [outputs, teacher and teacher.name, *hashes, options.get("keep_pixels")]
        images = dataset.with_captions(None)  # A changed caption needs no new latents.
        folder = files.cache_dir("prepared") / digest(images.info.fingerprint, flips, networks)
        return prepare(images, folder, flips=flips, **options).with_captions(dataset.captions)

    def inputs(self, stored: Arrays, seed: int, step: int) -> Arrays:
        """Returns what a user would give the model to sample these examples."""
        randoms = _Randoms(len(stored["label"]), seed, step, 0)
        return {k: v for c in self.conditions for k, v in c.from_data(stored, randoms).items()}

    def finish(self, stored: dict[str, Any], seed: int, step: int) -> Examples:
        batch = {field: stored[field] for field in ("label", *["mask"] * self.masks)}
        for number, condition in enumerate(self.conditions):
            count = len(stored["label"])
            randoms = _Randoms(count, seed, step, jax.process_index() * count, number)
            encoded = condition.encode(condition.from_data(stored, randoms)).astype(np.float32)
            batch[f"condition_{condition.name}"] = condition.disturbed(encoded, randoms)
        if is_pixels(self.codec):
            batch["image"] = stored["image"]
        elif type(self.codec) is Standardised:
            batch["latent"] = _standardised(self.codec, stored["image"])
        else:
            if "mean" in stored:
                mean, std = stored["mean"], stored.get("std")
            else:
                mean, std = self.codec.encode(over_local_devices(stored["image"]))
            first_row = jax.process_index() * len(mean)
            batch["latent"] = _sample_latents(self.codec, mean, std, seed % 2**31, step, first_row)
        if "features" in stored:
            batch["features"] = stored["features"]
        elif self.teacher:
            batch["features"] = self.teacher(over_local_devices(stored["image"])).astype(np.float16)
        return batch


def at_version(part: Any, name: str, run: Json) -> Any:
    """Gives a frozen network the commit or the checkpoint that a run recorded for it."""
    then = run.get("frozen", {}).get(name, {})
    versions = then.keys() & {"revision", "encoder_revision", "saved_step"}
    if not versions or then["source"] != _source_of(part):
        return part
    pinned = dataclasses.replace(part, **{key: then[key] for key in versions})
    return pinned.with_stores(part.stores) if isinstance(part, Text) else pinned


def _source_of(part: object) -> str | None:
    places = (getattr(part, key, None) for key in ("source", "spec", "encoder"))
    return next(filter(None, places), None)


class _Randoms(Randoms):
    """A generator for each example, keyed by its row in the global batch.

    They are made on first use, since that takes longer than reading the batch, and few are used.
    """

    def __init__(self, count: int, seed: int, step: int, first_row: int, stream: int = 0) -> None:
        self._keys = [(seed, step, first_row + row, 2 + stream) for row in range(count)]

    @functools.cached_property
    def _generators(self) -> list[np.random.Generator]:
        return [np.random.default_rng(key) for key in self._keys]

    def __getitem__(self, index: Any) -> Any:
        return self._generators[index]

    def __len__(self) -> int:
        return len(self._keys)


def _standardised(codec: Standardised, images: np.ndarray) -> np.ndarray:
    """The compiled `codec.normalise`, bit for bit, in less time than JAX takes to call that."""
    mean, inverse_std = _per_value(codec, images.shape[1:])
    latents = np.subtract(images, mean, dtype=np.float32)
    latents *= inverse_std
    return latents


@functools.lru_cache(maxsize=1)
def _per_value(codec: Standardised, shape: Shape) -> tuple[np.ndarray, np.ndarray]:
    """NumPy is slow to broadcast along a few channels."""
    mean, std = (np.full(shape, values, np.float32) for values in (codec.mean, codec.std))
    return mean, 1 / std


@functools.partial(jax.jit, static_argnums=0)
def _sample_latents(
    codec: Codec, mean: jax.Array, std: jax.Array | None, seed: int, step: int, first_row: int
) -> jax.Array:
    """Samples a new latent at each use, keyed by the example's row in the global batch."""
    latents = mean.astype(jnp.float32)
    if std is not None:
        key = jax.random.fold_in(jax.random.key(seed), step)
        rows = first_row + jnp.arange(len(mean))
        noise = jax.vmap(
            lambda row: jax.random.normal(jax.random.fold_in(key, row), mean.shape[1:])
        )
        latents += std * noise(rows)
    return codec.normalise(latents)
