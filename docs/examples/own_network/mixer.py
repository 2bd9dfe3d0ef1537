"""A network of your own: a small ConvMixer that takes a noisy image apart."""

import flax.linen as nn
import jax
import jax.numpy as jnp

from diffuse.diffusion import Output
from diffuse.nn import Traits


class Mixer(nn.Module):
    width: int = 64
    depth: int = 4
    # The trainer sets these two, from the data and the objective.
    num_classes: int = 0
    null_class: bool = False

    @nn.compact
    def __call__(
        self, x: jax.Array, time: jax.Array, labels: jax.Array, *, train: bool = False
    ) -> Output:
        condition = nn.Dense(self.width, name="time")(jnp.cos(time[:, None] * jnp.arange(16)))
        if self.num_classes:
            rows = self.num_classes + self.null_class
            condition += nn.Embed(rows, self.width, name="classes")(labels)

        h = nn.Conv(self.width, (4, 4), strides=4, name="stem")(x)
        h += self.param("places", nn.initializers.normal(0.1), h.shape[1:])
        for _ in range(self.depth):
            shift = nn.Dense(self.width)(nn.silu(condition))[:, None, None]
            h += nn.Conv(self.width, (3, 3))(nn.gelu(nn.LayerNorm()(h) + shift))
        return Output(nn.ConvTranspose(x.shape[-1], (4, 4), strides=(4, 4), name="out")(h))

    def traits(self) -> Traits:
        """Optional: the layers that Muon leaves to Adam, and the table of classes."""
        outer = frozenset({"time", "classes", "stem", "places", "out"})
        return Traits(outer_layers=outer, class_table=("classes", "embedding"))
