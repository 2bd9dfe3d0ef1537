"""The training of an RAE decoder. `models.rae` runs it, as a codec."""

from collections.abc import Mapping
from typing import Any, Self

import flax.linen as nn
import jax
import jax.numpy as jnp

from diffuse import pixels
from diffuse.errors import UserError
from diffuse.models import cards
from diffuse.models.rae import DecoderDescription, read_weights
from diffuse.models.trained_codec import STATISTICS
from diffuse.models.weights import NETWORK
from diffuse.pretrained.dinov2 import PatchTokens
from diffuse.tasks.picture_losses import PictureLosses
from diffuse.tasks.protocol import Frozen, Task, TrainingData
from diffuse.utils.trees import Json, Params

_PREPARE = """\
```sh
diffuse prepare IMAGES SHARDS --codec=MODEL
```"""


def gather_statistics(
    task: nn.Module, rows: jax.Array, where: jax.Array | None = None, recency: float = 0.0
) -> None:
    """Merges rows into the task's moments. Batch n weighs about n to the power of `recency`."""
    count = task.variable(STATISTICS, "batches", jnp.zeros, (), jnp.int32)
    mean = task.variable(STATISTICS, "mean", jnp.zeros, rows.shape[1:])
    variance = task.variable(STATISTICS, "variance", jnp.ones, rows.shape[1:])
    if task.is_initializing() or not task.is_mutable_collection(STATISTICS):
        return
    count.value += 1
    weight, shift = (1 + recency) / (count.value + recency), rows.mean(0, where=where) - mean.value
    mean.value += weight * shift
    variance.value += weight * (rows.var(0, where=where) + (1 - weight) * shift**2 - variance.value)


class Reconstruction(nn.Module, Task):
    """Teaches a decoder to reconstruct each image from its DINOv2 tokens, with the L1 loss.

    It also gathers the tokens' mean and variance, with which the codec standardises its latents.

    Attributes:
        noise: Each example's tokens get noise of a std sampled up to this, so that the decoder
            copes with the imperfect tokens that a diffusion model samples.
        encoder, image_shape: The trainer fills them from the data.
        losses: What is added to the L1 loss.
    """

    network: nn.Module
    noise: float = 0.8
    encoder: str = ""
    image_shape: tuple[int, int, int] = (0, 0, 0)
    losses: PictureLosses = PictureLosses()

    @nn.compact
    def __call__(self, batch: Mapping[str, jax.Array]) -> dict[str, jax.Array]:
        description, tokens = self.description, batch["features"].astype(jnp.float32)
        gather_statistics(self, tokens)
        level_key, noise_key = jax.random.split(self.make_rng("default"))
        level = jax.random.uniform(level_key, (len(tokens), 1, 1, 1), maxval=self.noise)
        tokens += level * jax.random.normal(noise_key, tokens.shape)
        params = self.param(NETWORK, description.init_params)
        decoded: Any = description.network.apply({"params": params}, tokens)
        real = pixels.to_unit_range(batch["image"])
        return self.losses.added(self, jnp.abs(decoded - real).mean(axis=(1, 2, 3)), decoded, real)

    @property
    def description(self) -> DecoderDescription:
        network = self.network.clone(parent=None, name=None)
        token_shape = PatchTokens(self.encoder).shape
        return DecoderDescription(network, self.encoder, token_shape, self.image_shape)

    @nn.nowrap
    def for_data(self, data: TrainingData) -> Self:
        if not isinstance(data.features, PatchTokens) or data.features.affine:
            raise UserError(
                "An RAE decoder reads tokens without the last norm's gain and bias. Set "
                "train_ds.features to PatchTokens(spec, affine=False)."
            )
        shape = data.info.image_shape
        network = self.network.clone(image_shape=shape)
        encoder, losses = data.features.spec, self.losses.for_data(data.info)
        return self.clone(network=network, encoder=encoder, image_shape=shape, losses=losses)

    @nn.nowrap
    def frozen_sources(self) -> Mapping[str, Frozen]:
        return self.losses.frozen_sources()

    @nn.nowrap
    def after_update(self, params: Params, collections: Params, progress: jax.Array) -> Params:
        return self.losses.after_update(collections, progress)

    @nn.nowrap
    def to_json(self) -> Json:
        encoder = PatchTokens(self.encoder, affine=False).pinned(download=False)
        return self.description.reading(encoder).to_json()

    exported_weights = staticmethod(read_weights)

    @staticmethod
    def card(record: Json, tree: Params) -> cards.Card:
        summary = (
            "The decoder of a representation autoencoder: it decodes DINOv2's tokens to pixels."
        )
        facts = cards.common_facts(record, tree["params"]) | {"Encoder": record["encoder"]}
        return cards.Card("autoencoder", summary, facts, _PREPARE)
