"""The representation autoencoder (arXiv 2510.11690): frozen DINOv2, and a trained decoder."""

import contextlib
import dataclasses
import functools
from typing import Any, ClassVar, Self

import flax.linen as nn
import jax
import numpy as np
from etils import epath
from flax import traverse_util

from diffuse.diffusion.codecs import Shape
from diffuse.errors import UserError
from diffuse.models import description
from diffuse.models.trained_codec import TrainedCodec, read_with_statistics
from diffuse.pretrained import hub, pinning
from diffuse.pretrained.dinov2 import PatchTokens
from diffuse.utils.trees import Json, Params

TASK = "reconstruction"
# The decoder's options that change its output, and that no weight's shape shows.
_HASHED_OPTIONS = ("heads", "exact_gelu", "norm_epsilon")


@dataclasses.dataclass(frozen=True)
class DecoderDescription:
    """The `model.json` of a decoder.

    Attributes:
        encoder: The DINOv2 whose tokens it reads, as `NAME_OR_FOLDER[@PIXELS]`. It is empty
            for an import without `--encoder`.
        token_shape: Rows, columns and width of those tokens. Decoding needs no more of DINOv2.
        encoder_sha256, encoder_revision: The pin of that DINOv2.
    """

    network: nn.Module
    encoder: str
    token_shape: Shape
    image_shape: Shape
    encoder_sha256: str = dataclasses.field(default="", kw_only=True)
    encoder_revision: str = dataclasses.field(default="", kw_only=True)

    def init_params(self, key: jax.Array) -> Params:
        return self.network.init(key, np.zeros((1, *self.token_shape), np.float32))["params"]

    def to_json(self) -> Json:
        return description.as_record(self, TASK)

    def reading(self, encoder: PatchTokens) -> Self:
        """Returns a copy that holds the pin of this encoder."""
        return dataclasses.replace(self, **_encoder_pin(encoder))

    @classmethod
    def read(cls, folder: epath.Path, step: int | None = None) -> Self:
        record = description.read_record(folder, TASK, step)
        return cls(**description.built_fields(cls, record, folder))


def _encoder_pin(encoder: PatchTokens) -> Json:
    return {"encoder_sha256": encoder.sha256, "encoder_revision": encoder.revision}


def read_weights(folder: epath.Path, step: int | None = None, ema: str | None = None) -> Params:
    """Returns a decoder's weights and statistics, from its run folder or its export."""
    described = DecoderDescription.read(folder, step)
    return read_with_statistics(folder, step, ema, described.init_params, described.token_shape)


@dataclasses.dataclass(frozen=True)
class RepresentationAutoencoder(TrainedCodec):
    """The codec whose latents are DINOv2's patch tokens, standardised.

    The weights load on first use. Call `encode` and `decode` outside `jax.jit`, which would make
    them constants.

    Attributes:
        source: The run folder of a trained decoder, its export, or a hub repository of one.
        encoder: The DINOv2 that the decoder must have been trained on. Naming it lets a config
            be checked before the decoder exists.
        encoder_sha256, encoder_revision: The pin of DINOv2, which decoding does not need.
    """

    ROLE: ClassVar[str] = "decoder"

    encoder: str | None = None
    encoder_sha256: str = dataclasses.field(default="", kw_only=True)
    encoder_revision: str = dataclasses.field(default="", kw_only=True)

    def latent_shape(self, image_shape: Shape) -> Shape:
        if len(image_shape) != 3:
            raise UserError(
                f"The decoder {self.source} is for images, and these examples have the shape "
                f"{tuple(image_shape)}. Leave out the codec."
            )
        if self.encoder and not self._is_local:
            return PatchTokens(self.encoder).shape
        return self._checked_token_shape(image_shape)

    def _checked_token_shape(self, image_shape: Shape) -> Shape:
        if tuple(image_shape) != self._description.image_shape:
            trained, given = (
                "×".join(map(str, shape)) for shape in (self._description.image_shape, image_shape)
            )
            raise UserError(
                f"The decoder {self.source} decodes to {trained} images, and these are {given}. "
                "Use its size and channels, or train a decoder on these images."
            )
        return self._description.token_shape

    def encode(self, images: jax.Array) -> tuple[jax.Array, None]:
        shape = self._checked_token_shape(images.shape[1:])
        if self._encoder.shape != shape:
            raise UserError(
                f"The decoder {self.source} reads {shape} tokens, and {self._encoder.spec} gives "
                f"{self._encoder.shape}. Import the decoder again, with its --encoder."
            )
        return self._encoder(images), None

    def normalise(self, latents: jax.Array) -> jax.Array:
        mean, std = self._mean_and_std
        return (latents.astype(np.float32) - mean) / std

    def decode(self, x: jax.Array) -> jax.Array:
        mean, std = self._mean_and_std
        return decode_tokens(self._description.network, self._params.beside(x), x * std + mean)

    def pinned(self, *, download: bool = True) -> Self:
        decoder = super().pinned(download=download)
        if self.encoder_sha256 or not decoder.sha256:
            return decoder
        # A model that only decodes, or trains on stored latents, may have no DINOv2 at hand.
        with contextlib.suppress(UserError), hub.allow_downloads(download):
            return dataclasses.replace(decoder, **_encoder_pin(self._encoder.pinned()))
        return decoder

    def encoder_hash(self) -> str:
        """Of all that makes stored latents. They outlive a change of the decoder."""
        return self._encoder.pinned().sha256

    def _read(self) -> Params:
        return read_weights(self._folder, self._step)

    def _hash(self, stored: Params) -> str:
        network = self._description.network
        return pinning.digest(
            pinning.digest_tensors(traverse_util.flatten_dict(stored, sep=".")),
            [getattr(network, name, None) for name in _HASHED_OPTIONS],
            self._description.image_shape,
        )

    @functools.cached_property
    def _description(self) -> DecoderDescription:
        found = DecoderDescription.read(self._folder, self._step)
        names = {PatchTokens(spec).name for spec in (self.encoder, found.encoder) if spec}
        if len(names) > 1:
            raise UserError(
                f"The decoder {self.source} reads the tokens of {found.encoder}, not of "
                f"{self.encoder}. Name that encoder, or train another decoder."
            )
        return found

    @functools.cached_property
    def _encoder(self) -> PatchTokens:
        pin = self if self.encoder_sha256 else self._description
        if not (spec := self.encoder or self._description.encoder):
            raise UserError(
                f"The decoder {self.source} does not say whose tokens it reads, so it can only "
                "decode. Import it again with its own --encoder: that of the authors' DINOv2 "
                "decoder is dinov2-with-registers-base."
            )
        return PatchTokens(spec, False, sha256=pin.encoder_sha256, revision=pin.encoder_revision)


@functools.partial(jax.jit, static_argnums=0)
def decode_tokens(network: nn.Module, params: Params, tokens: jax.Array) -> Any:
    """Runs a decoder on tokens as DINOv2 gives them."""
    return network.apply({"params": params}, tokens)
