"""A network for point clouds, and a kind of example that draws them.

    python kd_main.py --cfg=docs/examples/point_clouds.py --cfg.aux.data=clouds.npz

`clouds.npz` holds `images` of shape (clouds, points, 3), and perhaps `labels`. To write one with
rings and spheres, run this file: `python docs/examples/point_clouds.py clouds.npz`.
"""

import dataclasses
import sys

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from kauldron import konfig

from diffuse import diffusion, kinds, load_config
from diffuse.nn import Traits

with konfig.imports(lazy=True):
    import point_clouds

SIDE = 64


@dataclasses.dataclass(frozen=True)
class PointCloud(kinds.Kind):
    axes = ("points", "coordinates")
    reach: float = 1.5

    def picture(self, examples: np.ndarray) -> np.ndarray:
        """Plots each cloud from above."""
        tiles = np.zeros((len(examples), SIDE, SIDE, 1), np.uint8)
        places = ((examples / self.reach + 1) / 2 * SIDE).astype(int).clip(0, SIDE - 1)
        tiles[np.arange(len(examples))[:, None], places[..., 1], places[..., 0]] = 255
        return tiles


class DeepSet(nn.Module):
    """Each point sees the mean of all the others, so their order means nothing."""

    width: int = 64
    depth: int = 3
    num_classes: int = 0
    null_class: bool = False

    @nn.compact
    def __call__(
        self, x: jax.Array, time: jax.Array, labels: jax.Array, *, train: bool = False
    ) -> diffusion.Output:
        angles = time[:, None] * jnp.geomspace(1, 100, 8)
        waves = jnp.concatenate([jnp.sin(angles), jnp.cos(angles)], axis=-1)
        condition = nn.Dense(self.width, name="time")(waves)
        if self.num_classes:
            rows = self.num_classes + self.null_class
            condition += nn.Embed(rows, self.width, name="label")(labels)
        h = nn.Dense(self.width, name="stem")(x)
        for _ in range(self.depth):
            context = nn.Dense(self.width)(h.mean(axis=1)) + condition
            hidden = nn.silu(nn.Dense(self.width)(h) + context[:, None])
            h += nn.Dense(self.width)(hidden)
        final = nn.Dense(x.shape[-1], kernel_init=nn.initializers.zeros, name="final")
        return diffusion.Output(final(nn.silu(h)))

    def traits(self) -> Traits:
        return Traits(outer_layers=frozenset({"time", "label", "stem", "final"}))


def get_config() -> konfig.ConfigDict:
    cfg = load_config("flow")
    cfg.aux.update(data="clouds.npz", guidance=1.0, solver="heun")
    cfg.train_ds.kind = point_clouds.PointCloud()
    cfg.model.network = point_clouds.DeepSet()
    return cfg


def rings_and_spheres(count: int = 512, points: int = 64) -> dict[str, np.ndarray]:
    labels = np.arange(count) % 2
    clouds = np.random.default_rng(0).normal(size=(count, points, 3)).astype(np.float32)
    clouds[labels == 0, :, 2] = 0
    clouds /= np.linalg.norm(clouds, axis=-1, keepdims=True)
    return {"images": clouds, "labels": labels, "class_names": np.array(["ring", "sphere"])}


if __name__ == "__main__":
    np.savez(sys.argv[1], **rings_and_spheres())
