"""Augmentation that the network is told of, so that none leaks into its samples.

It is that of EDM (arXiv 2206.00364, Appendix F.2), with bilinear resampling.
"""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from diffuse.diffusion.network import (
    AUGMENTATION,
    Batched,
    Labels,
    Network,
    Output,
    PerExample,
    as_mapping,
)
from diffuse.diffusion.objectives import Batch, Denoising, Losses, Objective
from diffuse.diffusion.process import Process
from diffuse.errors import UserError

_Numbers = Float[Array, "batch 9"]
_Grids = Float[Array, "batch rows columns channels"]
_OCTAVES, _SHIFT = 0.2, 0.125


@dataclasses.dataclass(frozen=True)
class Augmented:
    """Trains any objective on warped images or latents. The network needs `augmentation_input`.

    Attributes:
        objective: The main objective.
        probability: Of each of a random flip from top to bottom, a scaling, a rotation, a stretch
            and a shift. Half of the examples are mirrored besides.
    """

    objective: Objective = Denoising()
    probability: float = 0.12

    def __post_init__(self) -> None:
        if not 0 <= self.probability < 1:
            raise UserError(
                f"The probability of augmentation is {self.probability}. Give one from 0 to below "
                "1, such as 0.12."
            )

    @property
    def label_dropout(self) -> float:
        return self.objective.label_dropout

    def __call__(
        self, network: Network, process: Process, batch: Batch, key: PRNGKeyArray
    ) -> Losses:
        if batch.data.ndim != 4 or any(x.ndim == 4 for x in as_mapping(batch.labels).values()):
            raise UserError(
                "Augmented is for images with no missing values, and no condition that is itself "
                "an image. Use the objective that it wraps."
            )
        own_key, key = jax.random.split(key)
        numbers = self.draw(own_key, len(batch.data))

        def told(
            x: Batched, time: PerExample, labels: Labels, span: PerExample | None = None
        ) -> Output:
            return network(x, time, as_mapping(labels) | {AUGMENTATION: numbers}, span)

        features = None if batch.features is None else warped(batch.features, numbers)
        batch = batch._replace(data=warped(batch.data, numbers), features=features)
        return self.objective(told, process, batch, key)

    def draw(self, key: PRNGKeyArray, count: int) -> _Numbers:
        """Two flips, a scale, and two numbers each for a rotation, a stretch and a shift."""
        uniform_key, normal_key = jax.random.split(key)
        uniforms = jax.random.uniform(uniform_key, (10, count))
        scale, stretch, *shift = jax.random.normal(normal_key, (4, count))
        mirror, flip, is_slanted = uniforms[:3] < 0.5
        turn, slant = (2 * uniforms[3:5] - 1) * math.pi
        groups: list[list[jax.Array]] = [
            [flip],
            [scale],
            [jnp.cos(turn) - 1, jnp.sin(turn)],
            [stretch * jnp.cos(slant * is_slanted), stretch * jnp.sin(slant * is_slanted)],
            shift,
        ]
        used = zip(groups, uniforms[5:] < self.probability, strict=True)
        return jnp.stack([mirror, *(x * is_used for group, is_used in used for x in group)], 1)


def warped(grids: _Grids, numbers: _Numbers) -> _Grids:
    """Applies what `Augmented.draw` describes. What lies past an edge is its reflection."""
    return jax.vmap(_one_warped)(grids, numbers)


def _one_warped(grid: jax.Array, numbers: jax.Array) -> jax.Array:
    mirror, flip, scale, cosine, sine, along, across, right, down = numbers
    sides = np.array(grid.shape[:2])
    slant, stretch = _rotation(jnp.arctan2(across, along)), jnp.hypot(along, across)
    stretching = slant * 2 ** (_OCTAVES * jnp.array([stretch, -stretch])) @ slant.T
    flips = 1 - 2 * jnp.array([[flip], [mirror]])
    matrix = flips * 2 ** (-_OCTAVES * scale) * _rotation(jnp.arctan2(sine, cosine + 1))
    centre = (sides - 1) / 2
    places = (
        np.indices(grid.shape[:2]).reshape(2, -1).T
        - centre
        - _SHIFT * sides * jnp.array([down, right])
    )
    sources = jnp.matmul(places, (matrix @ stretching).T, precision="highest") + centre

    def resampled(plane: jax.Array) -> jax.Array:
        return jax.scipy.ndimage.map_coordinates(plane, list(sources.T), order=1, mode="mirror")

    return jax.vmap(resampled, -1, -1)(grid).reshape(grid.shape)


def _rotation(angle: jax.Array) -> Float[Array, "2 2"]:
    return jnp.array([[jnp.cos(angle), -jnp.sin(angle)], [jnp.sin(angle), jnp.cos(angle)]])
