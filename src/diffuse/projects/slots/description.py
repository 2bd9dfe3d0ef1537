"""A trained slot autoencoder: its `model.json`, and how it is run."""

import dataclasses
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from diffuse.diffusion.codecs import Shape
from diffuse.models import cards, description
from diffuse.projects.slots.autoencoder import Decomposition
from diffuse.utils.trees import Json, Params

TASK = "object_discovery"
_USE = """\
`model.safetensors` holds the parameters of a `diffuse.nn.SlotAutoencoder`, and `model.json` its
settings. It reads NHWC pixels in [0, 1], and draws from the random stream `slots`."""


@dataclasses.dataclass(frozen=True)
class SlotsDescription:
    network: nn.Module
    image_shape: Shape

    def init_params(self, key: jax.Array) -> Params:
        images = jnp.zeros((1, *self.image_shape))
        return self.network.init({"params": key, "slots": key}, images)["params"]

    def decompose(self, params: Params, images: jax.Array, key: jax.Array) -> Decomposition:
        """Takes uint8 NHWC images. The key decides where the slots start."""
        found: Any = self.network.apply({"params": params}, images / 255, rngs={"slots": key})
        return found

    def to_json(self) -> Json:
        return description.as_record(self, TASK)


def card(record: Json, tree: Params) -> cards.Card:
    attention = record["network"]["attention"]
    slots = {"Slots": str(attention["num_slots"]), "Invariance": attention["invariance"]}
    summary = "An autoencoder that splits images into objects, by Slot Attention."
    return cards.Card("image-segmentation", summary, cards.common_facts(record, tree) | slots, _USE)
