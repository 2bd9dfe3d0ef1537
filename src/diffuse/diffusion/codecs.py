"""Codecs map pixels to the space that a model works in, and back."""

import dataclasses
from typing import Protocol

import jax.numpy as jnp
from jaxtyping import Array, Float, Real, UInt8

from diffuse import pixels

Shape = tuple[int, int, int]
"""Height, width and channels of one example."""
Latents = Real[Array, "batch rows columns depth"]
"""As they are stored. Those of `Pixels` are bytes."""


class Codec(Protocol):
    """A frozen dataclass of JSON-friendly fields. It loads any weights on first use.

    Stored latents stay apart from normalised ones, so prepared data outlives a change of scale.
    """

    def latent_shape(self, image_shape: Shape) -> Shape:
        """Returns the model's shape for such images, or raises `UserError` if they do not fit."""

    def encode(
        self, images: UInt8[Array, "batch height width channels"]
    ) -> tuple[Latents, Latents | None]:
        """Maps uint8 NHWC images to stored latents: a mean, and a deviation if there is one."""

    def normalise(self, latents: Latents) -> Float[Array, "batch rows columns depth"]:
        """Maps stored latents to the model's space. It is cheap, and can be traced."""

    def decode(
        self, x: Float[Array, "batch rows columns depth"]
    ) -> Float[Array, "batch height width channels"]:
        """Maps the model's space to float pixels in about [-1, 1]."""


@dataclasses.dataclass(frozen=True)
class Pixels:
    """The identity codec: the model works on pixels in [-1, 1]."""

    def latent_shape(self, image_shape: Shape) -> Shape:
        return image_shape

    def encode(self, images: UInt8[Array, "batch height width channels"]) -> tuple[Latents, None]:
        return jnp.asarray(images), None

    def normalise(self, latents: Latents) -> Float[Array, "batch rows columns depth"]:
        return pixels.to_unit_range(latents)

    def decode(
        self, x: Float[Array, "batch rows columns depth"]
    ) -> Float[Array, "batch height width channels"]:
        return x
