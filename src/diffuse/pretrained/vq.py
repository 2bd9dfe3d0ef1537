"""The quantised autoencoder of latent diffusion (arXiv 2112.10752, Section 3.1), as a codec."""

import dataclasses
import functools
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from diffuse.pretrained import vae_network
from diffuse.pretrained.vae import StableDiffusionVAE, read_config
from diffuse.pretrained.vae_network import Config, Tensors
from diffuse.utils import files


@dataclasses.dataclass(frozen=True)
class VQAutoencoder(StableDiffusionVAE):
    """diffusers' `VQModel`. Its latents are continuous: only decoding rounds them to codes."""

    CLASS_NAME: ClassVar[str] = "VQModel"

    def _encoded(self, tensors: Tensors, images: Any) -> tuple[jax.Array, None]:
        return vae_network.encoder_output(self._config, tensors, images), None

    def _decoded(self, tensors: Tensors, latents: jax.Array) -> jax.Array:
        # `arrange` takes every matrix for a convolution's kernel.
        codes = tensors["quantize.embedding.weight"][0, 0].T
        return super()._decoded(tensors, _nearest(codes, latents))

    @functools.cached_property
    def _config(self) -> Config:
        config = read_config(self.config_path, self.CLASS_NAME)
        stored = files.read_json(self.config_path)
        channels = stored.get("vq_embed_dim") or stored.get("latent_channels", 3)
        return dataclasses.replace(config, latent_channels=channels)


def autoencoder_at(source: str) -> StableDiffusionVAE:
    """Returns the codec that the config in a diffusers folder or repository asks for."""
    codec = StableDiffusionVAE(source)
    return VQAutoencoder(source) if codec.stored_class == VQAutoencoder.CLASS_NAME else codec


@jax.jit
def _nearest(codes: jax.Array, latents: jax.Array) -> jax.Array:
    """One row of each image at a time: all distances at once would take gigabytes."""

    def of_row(row: jax.Array) -> jax.Array:
        return codes[jnp.sum((row[..., None, :] - codes) ** 2, axis=-1).argmin(axis=-1)]

    return jax.lax.map(of_row, latents.swapaxes(0, 1)).swapaxes(0, 1)
