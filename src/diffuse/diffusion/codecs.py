"""Codecs map data to the space that a model works in, and back."""

import dataclasses
from typing import NoReturn, Protocol, runtime_checkable

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Real, UInt8

from diffuse import pixels
from diffuse.errors import UserError
from diffuse.kinds import Kind
from diffuse.pictures import Scale

Shape = tuple[int, ...]
"""Of one example. Channels come last."""
Latents = Real[Array, "batch ..."]
"""As they are stored. Those of `Pixels` are bytes."""


class Codec(Protocol):
    """A frozen dataclass of JSON-friendly fields. It loads any weights on first use.

    Stored latents stay apart from normalised ones, so prepared data outlives a change of scale.
    It counts as an autoencoder of bytes, unless it sets `is_latent` or `is_float` otherwise.
    """

    def latent_shape(self, image_shape: Shape) -> Shape:
        """Returns the model's shape for such images, or raises `UserError` if they do not fit."""

    def encode(self, images: UInt8[Array, "batch ..."]) -> tuple[Latents, Latents | None]:
        """Maps uint8 NHWC images to stored latents: a mean, and a std if there is one."""

    def normalise(self, latents: Latents) -> Float[Array, "batch ..."]:
        """Maps stored latents to the model's space. It is cheap, and can be traced."""

    def decode(self, x: Float[Array, "batch ..."]) -> Float[Array, "batch ..."]:
        """Maps the model's space to float pixels in about [-1, 1]."""


@runtime_checkable
class Fitted(Protocol):
    """An autoencoder that knows the data it was trained on. A latent with no value to it is NaN."""

    def check_data(self, name: str, kind: Kind, has_missing: bool) -> None:
        """Raises `UserError` for data that means something else."""

    def data_scale(self) -> Scale | None:
        """Returns the statistics of its data's channels, if that was floats."""

    def never_observed(self) -> np.ndarray | None:
        """Marks the values that its data never had. It is None for data with no NaN."""

    def unused_latents(self) -> np.ndarray:
        """Marks the latents that stand only for such values, and that decoding ignores."""

    def cells(self, marks: np.ndarray) -> np.ndarray:
        """Marks, in one channel, each latent of a batch that stands for a marked value."""


def is_latent(codec: Codec) -> bool:
    """Whether the model's space is another than the data's, beyond a change of scale."""
    return getattr(codec, "is_latent", True)


def is_float(codec: object) -> bool:
    """Whether it encodes and decodes floats in the data's own units, and not bytes."""
    return getattr(codec, "is_float", False)


def is_pixels(codec: Codec) -> bool:
    """Whether the model works on bytes as they are, which may be clipped to their range."""
    return not (is_latent(codec) or is_float(codec))


@dataclasses.dataclass(frozen=True)
class Pixels:
    """The identity codec: the model works on pixels in [-1, 1]."""

    @property
    def is_latent(self) -> bool:
        return type(self) is not Pixels  # A subclass has an encoder of its own.

    def latent_shape(self, image_shape: Shape) -> Shape:
        return image_shape

    def encode(self, images: UInt8[Array, "batch ..."]) -> tuple[Latents, None]:
        return jnp.asarray(images), None

    def normalise(self, latents: Latents) -> Float[Array, "batch ..."]:
        return pixels.to_unit_range(latents)

    def decode(self, x: Float[Array, "batch ..."]) -> Float[Array, "batch ..."]:
        return x


@dataclasses.dataclass(frozen=True)
class Standardised:
    """For float data of any range: the model works on each channel at mean 0 and std 1.

    It encodes float32 in the data's own units, and decodes to them.
    """

    mean: tuple[float, ...]
    std: tuple[float, ...]
    is_latent, is_float = False, True

    def latent_shape(self, image_shape: Shape) -> Shape:
        if image_shape[-1] != len(self.mean):
            raise UserError(
                f"The data has {image_shape[-1]} channels, and the model's statistics are for "
                f"{len(self.mean)}. Use data with those channels."
            )
        return image_shape

    def encode(self, images: Latents) -> tuple[Latents, None]:
        return jnp.asarray(images, jnp.float32), None

    def normalise(self, latents: Latents) -> Float[Array, "batch ..."]:
        return (latents - jnp.array(self.mean)) / jnp.array(self.std)

    def decode(self, x: Float[Array, "batch ..."]) -> Float[Array, "batch ..."]:
        return x * np.array(self.std, "f4") + np.array(self.mean, "f4")


@dataclasses.dataclass(frozen=True)
class Undecoded:
    """For latents whose autoencoder is not at hand. They can be sampled, but are no pictures."""

    def latent_shape(self, image_shape: Shape) -> Shape:
        return image_shape

    def decode(self, x: Latents) -> NoReturn:
        raise UserError(
            "This model was imported without its decoder, so it has only latents. Sample them to "
            "a .npy file, or import it again with the decoder as --codec."
        )

    def encode(self, images: Latents) -> NoReturn:
        self.decode(images)

    def normalise(self, latents: Latents) -> NoReturn:
        self.decode(latents)
