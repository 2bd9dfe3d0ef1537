"""The losses that make a decoder's pictures sharp: a perceptual one, and an adversarial one."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from diffuse import kinds
from diffuse.data import DatasetInfo
from diffuse.diffusion.objectives import example_mean
from diffuse.errors import UserError
from diffuse.nn.autoencoder import PatchDiscriminator
from diffuse.pretrained import dinov2
from diffuse.tasks.protocol import Frozen
from diffuse.utils.progress import say
from diffuse.utils.trees import Json, Params

PERCEPTUAL = "perceptual network"
_DISCRIMINATOR, _SCHEDULE = "discriminator", "schedule"


@dataclasses.dataclass(frozen=True)
class PictureLosses:
    """What a task adds to the error of its pixels. The frames of a video count as pictures.

    Attributes:
        perceptual: The weight of the squared distance between the two pictures' DINOv2 tokens.
        adversarial: The size of a discriminator's gradient on the picture, relative to that of the
            L1 error. It has the hinge loss, and learns beside the decoder from the first update.
        adversarial_after: The fraction of training after which the decoder heeds it.
        encoder: The DINOv2, as `NAME_OR_FOLDER[@PIXELS]`. By default it reads pictures at about
            their own size, from 56 to 224 pixels.
        blocks: The tokens are those after this many of its blocks. Early ones see texture.
    """

    perceptual: float = 0.0
    adversarial: float = 0.0
    adversarial_after: float = 0.5
    encoder: str = "dinov2-small"
    blocks: int = 4

    def for_data(self, data: DatasetInfo) -> "PictureLosses":
        if min(self.perceptual, self.adversarial, self.blocks) < 0:
            raise UserError("The weights and the blocks of model.losses must be at least 0.")
        if not 0 <= self.adversarial_after <= 1:
            raise UserError(f"adversarial_after is from 0 to 1, not {self.adversarial_after}.")
        is_picture = isinstance(data.kind, kinds.Image | kinds.Video) and not data.floats
        if (self.perceptual or self.adversarial) and not is_picture:
            raise UserError(
                f"The perceptual and adversarial losses are for 8-bit pictures, which {data.name} "
                "does not hold. Set their weights to 0."
            )
        if self.perceptual and data.image_shape[-1] not in (1, 3):
            say("note: DINOv2 reads only grey and colour pictures, so there is no perceptual loss.")
            return dataclasses.replace(self, perceptual=0.0)
        if not self.perceptual or self.encoder.rpartition("@")[2].isdigit():
            return self
        tokens = np.clip(round(max(data.image_shape[-3:-1]) / dinov2.PATCH), 4, 16)
        return dataclasses.replace(self, encoder=f"{self.encoder}@{tokens * dinov2.PATCH}")

    def frozen_sources(self) -> Mapping[str, Frozen]:
        return {PERCEPTUAL: self._features} if self.perceptual else {}

    def after_update(self, collections: Params, progress: jax.Array) -> Params:
        if not self.adversarial:
            return collections
        return {**collections, _SCHEDULE: {"progress": progress.astype(jnp.float32)}}

    def added(
        self, task: Any, loss: jax.Array, decoded: jax.Array, real: jax.Array
    ) -> dict[str, jax.Array]:
        """Returns the task's outputs, with these added to its `loss`. Pixels are in [-1, 1]."""
        logs, count = {}, len(real)
        if self.perceptual or self.adversarial:
            decoded, real = (x.reshape(-1, *x.shape[-3:]) for x in (decoded, real))
        if self.perceptual:
            tokens = functools.partial(self._features, task.frozen_weights(PERCEPTUAL))
            logs["perceptual"] = _each((tokens(decoded) - tokens(real)) ** 2, count)
            loss += self.perceptual * logs["perceptual"]
        if self.adversarial:
            fooling, logs["discriminator"] = self._contest(task, decoded, real, count)
            # The logged loss stays one that falls as the pictures improve.
            both = fooling + logs["discriminator"]
            loss += both - jax.lax.stop_gradient(both)
        return {"loss": loss, **logs}

    def _contest(
        self, task: nn.Module, decoded: jax.Array, real: jax.Array, count: int
    ) -> tuple[jax.Array, jax.Array]:
        """Returns the losses of the decoder and the discriminator. Each moves only its own."""
        network, fixed = PatchDiscriminator(parent=None), jax.lax.stop_gradient(decoded)
        params = task.param(_DISCRIMINATOR, lambda key: network.init(key, real[:1])["params"])
        progress = task.variable(_SCHEDULE, "progress", jnp.zeros, ()).value

        def scores(weights: Params, pictures: jax.Array) -> Any:
            return network.apply({"params": weights}, pictures)

        hinge = nn.relu(1 - scores(params, real)) + nn.relu(1 + scores(params, fixed))
        slope = jax.grad(lambda x: -scores(jax.lax.stop_gradient(params), x).sum())(fixed)
        # As VQGAN does (arXiv 2012.09841, Equation 7), but on the picture, where L1's slope is ±1.
        slope /= jnp.sqrt(jnp.mean(slope**2) + 1e-12)
        weight = self.adversarial * (progress >= self.adversarial_after)
        return weight * _each(slope * decoded, count), _each(hinge, count)

    @functools.cached_property
    def _features(self) -> "_Features":
        return _Features(self.encoder, self.blocks)


def _each(of_frames: jax.Array, count: int) -> jax.Array:
    return example_mean(of_frames.reshape(count, -1))


@dataclasses.dataclass(frozen=True)
class _Features:
    """The first blocks of a DINOv2, as a task's frozen weights."""

    source: str
    blocks: int

    def __call__(self, weights: Params, pictures: jax.Array) -> jax.Array:
        return self._network.tokens(weights, 127.5 * (pictures + 1))

    def shapes(self) -> Params:
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), self.read())

    def read(self) -> Params:
        return self._network.first_blocks(self.blocks)

    def record(self) -> Json:
        return {"source": self.source, "sha256": dinov2.PatchTokens(self.source).pinned().sha256}

    @functools.cached_property
    def _network(self) -> dinov2.Dinov2:
        return dinov2.Dinov2(dinov2.Spec.parse(self.source), antialias=True)
