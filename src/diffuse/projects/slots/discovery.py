"""The training of a slot autoencoder, and its `model.json`."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Self

import flax.linen as nn
import jax
import jax.numpy as jnp

from diffuse import kinds
from diffuse.diffusion.codecs import Pixels, Shape
from diffuse.errors import UserError
from diffuse.models import cards
from diffuse.models.description import as_record
from diffuse.models.weights import NETWORK
from diffuse.projects.slots.autoencoder import Decomposition
from diffuse.tasks.protocol import Task, TrainingData
from diffuse.utils.trees import Json, Params

TASK = "object_discovery"
_USE = """\
`model.safetensors` holds the parameters of a `diffuse.nn.SlotAutoencoder`, and `model.json` its
settings. It reads NHWC pixels in [0, 1], and uses the RNG stream `slots`."""


@dataclasses.dataclass(frozen=True)
class SlotsDescription:
    network: nn.Module
    image_shape: Shape

    def init_params(self, key: jax.Array) -> Params:
        images = jnp.zeros((1, *self.image_shape))
        return self.network.init({"params": key, "slots": key}, images)["params"]

    def decompose(self, params: Params, images: jax.Array, key: jax.Array) -> Decomposition:
        """Takes uint8 NHWC images. The key decides where the slots start."""
        output: Any = self.network.apply({"params": params}, images / 255, rngs={"slots": key})
        return output

    def to_json(self) -> Json:
        return as_record(self, TASK)


class ObjectDiscovery(nn.Module, Task):
    """Trains a `SlotAutoencoder` to reconstruct images. It never sees their masks.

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
        output = description.decompose(params, images, self.make_rng("default"))
        return {"loss": jnp.square(output.reconstruction - images / 255).sum(axis=(1, 2, 3))}

    @property
    def description(self) -> SlotsDescription:
        return SlotsDescription(self.network.clone(parent=None, name=None), self.image_shape)

    @nn.nowrap
    def for_data(self, data: TrainingData) -> Self:
        if not isinstance(data.model_kind, kinds.Image):
            raise UserError(
                f"Slot Attention trains on images, and train_ds.kind is {data.model_kind}."
            )
        if data.codec not in ("pixels", Pixels()):
            raise UserError("Slot Attention trains on pixels. Leave train_ds.codec unset.")
        return self.clone(image_shape=data.info.image_shape)

    @nn.nowrap
    def to_json(self) -> Json:
        return self.description.to_json()

    @staticmethod
    def card(record: Json, tree: Params) -> cards.Card:
        attention = record["network"]["attention"]
        slots = {"Slots": str(attention["num_slots"]), "Invariance": attention["invariance"]}
        summary = "An autoencoder that splits images into objects, by Slot Attention."
        facts = cards.common_facts(record, tree) | slots
        return cards.Card("image-segmentation", summary, facts, _USE)
