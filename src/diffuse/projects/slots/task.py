"""The training of a slot autoencoder."""

from collections.abc import Mapping
from typing import Self

import flax.linen as nn
import jax
import jax.numpy as jnp

from diffuse.diffusion.codecs import Pixels
from diffuse.errors import UserError
from diffuse.models.weights import NETWORK
from diffuse.projects.slots.description import SlotsDescription, card
from diffuse.tasks.protocol import Task, TrainingData
from diffuse.utils.trees import Json


class ObjectDiscovery(nn.Module, Task):
    """Teaches a `SlotAutoencoder` to redraw images. It never sees their masks.

    The loss is the squared error on [0, 1] pixels, summed over each image. The trainer fills
    `image_shape` from the data.
    """

    network: nn.Module
    image_shape: tuple[int, int, int] = (0, 0, 0)

    @nn.compact
    def __call__(self, batch: Mapping[str, jax.Array]) -> dict[str, jax.Array]:
        description, images = self.description, batch["image"]
        params = self.param(NETWORK, description.init_params)
        if self.is_initializing():
            return {}
        drawn = description.decompose(params, images, self.make_rng("default")).reconstruction
        return {"loss": jnp.square(drawn - images / 255).sum(axis=(1, 2, 3))}

    @property
    def description(self) -> SlotsDescription:
        return SlotsDescription(self.network.clone(parent=None, name=None), self.image_shape)

    @nn.nowrap
    def for_data(self, data: TrainingData) -> Self:
        if data.codec not in ("pixels", Pixels()):
            raise UserError("Slot Attention trains on pixels. Leave train_ds.codec unset.")
        return self.clone(image_shape=data.info.image_shape)

    @nn.nowrap
    def to_json(self) -> Json:
        return self.description.to_json()

    card = staticmethod(card)
