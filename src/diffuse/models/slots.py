"""A trained slot autoencoder: its `model.json`, and how it is run."""

import dataclasses
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from diffuse.diffusion.codecs import Shape
from diffuse.models import blocks, description
from diffuse.nn.slot_autoencoder import Decomposition

TASK = "object_discovery"


@dataclasses.dataclass(frozen=True)
class SlotsDescription:
    network: nn.Module
    image_shape: Shape

    def init_params(self, key: jax.Array) -> Any:
        images = jnp.zeros((1, *self.image_shape))
        return self.network.init({"params": key, "slots": key}, images)["params"]

    def decompose(self, params: Any, images: jax.Array, key: jax.Array) -> Decomposition:
        """Takes uint8 NHWC images. The key decides where the slots start."""
        found: Any = self.network.apply({"params": params}, images / 255, rngs={"slots": key})
        return found

    def to_json(self) -> dict[str, Any]:
        fields = {f.name: blocks.describe(getattr(self, f.name)) for f in dataclasses.fields(self)}
        return {"format_version": description.FORMAT_VERSION, "task": TASK, **fields}
