"""Runs the frozen networks on a batch, outside the training step and its checkpoints."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from diffuse import pixels
from diffuse.conditions.protocol import Arrays, Condition, Randoms, null_of
from diffuse.data import DatasetInfo
from diffuse.data.codec_identity import probe
from diffuse.diffusion.codecs import Codec, Pixels, Shape
from diffuse.errors import UserError
from diffuse.nn.mesh import over_local_devices
from diffuse.pretrained import pinning
from diffuse.pretrained.dinov2 import PatchTokens

Examples = dict[str, jax.Array | np.ndarray]
"""A batch, by field."""


@dataclasses.dataclass(frozen=True)
class Encoding:
    """Turns stored examples into what a model trains on, computing whatever is not stored."""

    codec: Codec
    teacher: PatchTokens | None
    masks: bool = False
    conditions: tuple[Condition, ...] = ()

    def fields(self, image_shape: Shape) -> dict[str, tuple[tuple[int, ...], type]]:
        """Returns the shape and dtype of each field of a finished example."""
        fields: dict[str, tuple[tuple[int, ...], type]] = {"label": ((), np.int32)}
        if self.codec == Pixels():
            fields["image"] = image_shape, np.uint8
        else:
            fields["latent"] = self.codec.latent_shape(image_shape), np.float32
        if self.teacher:
            fields["features"] = self.teacher.shape, np.float16
        if self.masks:
            fields["mask"] = image_shape[:2], np.uint16
        for condition in self.conditions:
            fields[f"condition_{condition.name}"] = null_of(condition).shape, np.float32
        return fields

    def stored_fields(self, info: DatasetInfo) -> list[str]:
        """Returns the fields to read from such data."""
        latents = [name for name in ("mean", "std") if name in info.fields]
        wanted = latents if latents and self.codec != Pixels() else ["image"]
        if self.teacher:
            if info.features not in (None, self.teacher.name) and "image" not in info.fields:
                raise UserError(
                    f"{info.name} holds the features of {info.features}, not {self.teacher.name}. "
                    "Change train_ds.features, or prepare the images again."
                )
            wanted = [*wanted, "features" if info.features == self.teacher.name else "image"]
        wanted += ["mask"] * self.masks + [f for c in self.conditions for f in c.fields]
        return ["label", *dict.fromkeys(wanted)]

    def identity(self, image_shape: Shape) -> list[object]:
        """Returns values that change when the networks do, even under the same names."""
        codec = probe(self.codec, image_shape)
        parts = (pinning.pinned(part) for part in (self.codec, self.teacher))
        hashes = [getattr(part, "sha256", None) for part in parts]
        return [np.round(codec, 2).tolist(), self.teacher and self.teacher.name, *hashes]

    def inputs(self, stored: Arrays, seed: int, step: int) -> Arrays:
        """Returns what a user would give the model to draw these examples."""
        randoms = _randoms(len(stored["label"]), seed, step, 0) if self.conditions else []
        return {k: v for c in self.conditions for k, v in c.from_data(stored, randoms).items()}

    def finish(self, stored: dict[str, Any], seed: int, step: int) -> Examples:
        batch = {field: stored[field] for field in ("label", *["mask"] * self.masks)}
        for number, condition in enumerate(self.conditions):
            count = len(stored["label"])
            randoms = _randoms(count, seed, step, jax.process_index() * count, number)
            encoded = condition.encode(condition.from_data(stored, randoms)).astype(np.float32)
            batch[f"condition_{condition.name}"] = condition.disturbed(encoded, randoms)
        if self.codec == Pixels():
            batch["image"] = stored["image"]
        else:
            if "mean" in stored:
                mean, deviation = stored["mean"], stored.get("std")
            else:
                mean, deviation = self.codec.encode(over_local_devices(stored["image"]))
            first_row = jax.process_index() * len(mean)
            batch["latent"] = _draw(self.codec, mean, deviation, seed % 2**31, step, first_row)
        if "features" in stored:
            batch["features"] = stored["features"]
        elif self.teacher:
            batch["features"] = self.teacher(over_local_devices(stored["image"])).astype(np.float16)
        return batch


def _randoms(count: int, seed: int, step: int, first_row: int, stream: int = 0) -> Randoms:
    """Each is keyed by its example's row in the global batch."""
    return [
        np.random.default_rng([seed, step, first_row + row, 2 + stream]) for row in range(count)
    ]


@functools.partial(jax.jit, static_argnums=0)
def _draw(
    codec: Codec, mean: jax.Array, deviation: jax.Array | None, seed: int, step: int, first_row: int
) -> jax.Array:
    """Draws a new latent at each use, keyed by the example's row in the global batch."""
    latents = mean.astype(jnp.float32)
    if deviation is not None:
        key = jax.random.fold_in(jax.random.key(seed), step)
        rows = first_row + jnp.arange(len(mean))
        draw = jax.vmap(lambda row: jax.random.normal(jax.random.fold_in(key, row), mean.shape[1:]))
        latents += deviation * draw(rows)
    return codec.normalise(latents)


@dataclasses.dataclass(frozen=True)
class ResizedPixels:
    """Stands in for an autoencoder or an encoder of the same shape, so `--is_test` is offline."""

    shape: Shape
    image_shape: Shape
    name: str = "resized_pixels"

    def latent_shape(self, image_shape: Shape) -> Shape:
        return self.shape

    def __call__(self, images: jax.Array) -> jax.Array:
        return jax.image.resize(pixels.to_unit_range(images), (len(images), *self.shape), "nearest")

    def encode(self, images: jax.Array) -> tuple[jax.Array, None]:
        return self(images), None

    def normalise(self, latents: jax.Array) -> jax.Array:
        return latents

    def decode(self, x: jax.Array) -> jax.Array:
        return jax.image.resize(x, (len(x), *self.image_shape), "nearest")
