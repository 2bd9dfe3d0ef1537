"""The training of a KL autoencoder. `models.vae` runs it, as a codec."""

from collections.abc import Mapping
from typing import Any, Self

import flax.linen as nn
import jax
import jax.numpy as jnp

from diffuse import kinds
from diffuse.diffusion.codecs import Pixels, Standardised
from diffuse.diffusion.network import MISSING
from diffuse.diffusion.objectives import example_mean
from diffuse.errors import UserError
from diffuse.models import cards, vae
from diffuse.models.missing import MissingValues
from diffuse.models.weights import NETWORK
from diffuse.nn.autoencoder import Autoencoder
from diffuse.tasks.picture_losses import PictureLosses
from diffuse.tasks.protocol import Frozen, Task, TrainingData
from diffuse.tasks.reconstruction import gather_statistics
from diffuse.utils.trees import Json, Params

_USE = """\
```sh
diffuse train --cfg=CONFIG --cfg.aux.data=DATA --cfg.train_ds.codec=MODEL --cfg.train_ds.cache=True
```"""
# The encoder changes, so its statistics weigh the updates as a PowerEMA of length 0.05 does.
_RECENCY = 17.0


class Autoencoding(nn.Module, Task):
    """Teaches an autoencoder to reconstruct each example from a sample of its latents.

    It also gathers the mean and the variance of each latent channel, with which the codec
    standardises them. The trainer fills `image_shape`, `kind`, `scaling` and `missing`.

    Attributes:
        kl_weight: Of the latents' KL divergence from a unit Gaussian, in nats for each value of
            an example. More makes latents noisier and smoother, and reconstructions worse.
        power: Of each value's error: 2 for the squared error, or 1 for L1.
        losses: What pictures add.
    """

    network: Autoencoder
    kl_weight: float = 1e-4
    power: int = 2
    losses: PictureLosses = PictureLosses()
    image_shape: tuple[int, ...] = (0, 0, 0)
    kind: kinds.Kind = kinds.Image()
    scaling: Pixels | Standardised = Pixels()
    missing: MissingValues | None = None

    @nn.compact
    def __call__(self, batch: Mapping[str, jax.Array]) -> dict[str, jax.Array]:
        model = self.description
        x = batch["latent"] if model.scale else model.scaled(batch["image"])
        network: Any = model.network.bind({"params": self.param(NETWORK, model.init_params)})
        x = network.shifted(x, self.make_rng("default"))
        mean, log_std = network.encode(x)
        gaps, is_empty = jnp.isnan(x), ~network.cells(~jnp.isnan(x))
        x, mean, std = jnp.where(gaps, 0, x), jnp.where(is_empty, 0, mean), jnp.exp(log_std)
        noise = jax.random.normal(self.make_rng("default"), mean.shape)
        latents = jnp.where(is_empty, 0, mean + std * noise)
        decoded = network.decode(latents, self.image_shape)

        rows, is_used = latents.reshape(-1, latents.shape[-1]), ~is_empty.reshape(-1, 1)
        gather_statistics(self, rows, is_used | ~is_used.any(), _RECENCY)
        error = example_mean(jnp.abs(decoded - x) ** self.power, {MISSING: gaps})
        nats = jnp.where(is_empty, 0, (mean**2 + std**2 - 1) / 2 - log_std)
        kl = nats.reshape(len(x), -1).sum(axis=1) / (~gaps).reshape(len(x), -1).sum(axis=1).clip(1)
        outputs = self.losses.added(self, error + self.kl_weight * kl, decoded, x)
        return outputs | {"error": error, "kl": kl}

    @property
    def description(self) -> vae.AutoencoderDescription:
        network = self.network.clone(parent=None, name=None)
        parts = self.image_shape, self.kind, self.scaling, self.missing
        return vae.AutoencoderDescription(network, *parts)

    @nn.nowrap
    def for_data(self, data: TrainingData) -> Self:
        if not isinstance(self.network, Autoencoder):
            raise UserError("The network of tasks.Autoencoding must be an nn.Autoencoder.")
        if type(data.model_codec) not in (Pixels, Standardised):
            raise UserError("An autoencoder trains on the data itself. Leave train_ds.codec unset.")
        never = data.never_observed
        return self.clone(
            network=self.network.clone(takes_gaps=never is not None),
            losses=self.losses.for_data(data.info),
            image_shape=data.info.image_shape,
            kind=data.model_kind,
            scaling=data.model_codec,
            missing=None if never is None else MissingValues.of(never),
        )

    @nn.nowrap
    def check(self) -> None:
        if self.power not in (1, 2):
            raise UserError(f"model.power must be 1 or 2, not {self.power}.")
        if not self.kl_weight >= 0:
            raise UserError(f"model.kl_weight must be at least 0, not {self.kl_weight}.")
        self.network.latent_shape(self.image_shape)

    @nn.nowrap
    def frozen_sources(self) -> Mapping[str, Frozen]:
        return self.losses.frozen_sources()

    @nn.nowrap
    def after_update(self, params: Params, collections: Params, progress: jax.Array) -> Params:
        return self.losses.after_update(collections, progress)

    @nn.nowrap
    def to_json(self) -> Json:
        return self.description.to_json()

    exported_weights = staticmethod(vae.read_weights)

    @staticmethod
    def card(record: Json, tree: Params) -> cards.Card:
        network = record["network"]
        facts = cards.common_facts(record, tree["params"])
        facts |= {"Reduction": str(network["reduction"])}
        facts |= {"Latent channels": str(network["latent_channels"])}
        return cards.Card("autoencoder", "A KL autoencoder, for latent diffusion.", facts, _USE)
