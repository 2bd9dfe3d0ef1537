"""Each slot's frame of reference in Invariant Slot Attention (arXiv 2302.04973)."""

import math
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

INVARIANCES = ("none", "translation", "scale", "rotation")
"""Each includes those before it. The paper calls them SA, ISA-T, ISA-TS and ISA-TSR."""
_SCALES = 0.001, 2.0
_EPSILON = 1e-8

Slots = Float[Array, "batch slots features"]
Places = Float[Array, "cells 2"]
"""The (y, x) of each cell."""
PerCell = Float[Array, "#batch #slots cells"]


def coordinates(height: int, width: int) -> Float[Array, "{height}*{width} 2"]:
    """Returns the (y, x) of each cell, row by row, from -1 to 1 inclusive."""
    axes = jnp.linspace(-1, 1, height), jnp.linspace(-1, 1, width)
    return jnp.stack(jnp.meshgrid(*axes, indexing="ij"), axis=-1).reshape(-1, 2)


class Frames(NamedTuple):
    """Where slots are. A part that the slots are not invariant to is `None`.

    Attributes:
        position: As (y, x).
        scale: The deviation along the frame's own y and x.
        angle: From the image's x axis towards its y axis, within ±45°.
    """

    position: Float[Array, "batch slots 2"] | None = None
    scale: Float[Array, "batch slots 2"] | None = None
    angle: Float[Array, "batch slots"] | None = None

    @classmethod
    def random(cls, key: PRNGKeyArray, shape: tuple[int, int], invariance: str) -> Self:
        keys = jax.random.split(key, 3)
        parts = (
            jax.random.uniform(keys[0], (*shape, 2), minval=-1, maxval=1),
            jnp.clip(0.1 + 0.1 * jax.random.normal(keys[1], (*shape, 2)), *_SCALES),
            jax.random.uniform(keys[2], shape, minval=-math.pi / 4, maxval=math.pi / 4),
        )
        return cls(*parts[: INVARIANCES.index(invariance)])

    def relative(self, grid: Places) -> tuple[PerCell, PerCell]:
        """Returns the y and x of each cell in each frame."""
        y, x = self._turned(grid)
        if self.scale is None:
            return y, x
        return y / (5 * self.scale[..., :1]), x / (5 * self.scale[..., 1:])

    def fitted(self, weights: PerCell, grid: Places) -> "Frames":
        """Returns the frames of weights that sum to 1 over the cells, as in Algorithm 1."""
        if self.position is None:
            return self
        frames = Frames(weights @ grid)
        if self.angle is not None:
            frames = frames._replace(angle=_principal_angle(weights, *frames._turned(grid)))
        if self.scale is not None:
            variances = [((weights + _EPSILON) * a**2).sum(-1) for a in frames._turned(grid)]
            # Clipping before the root keeps its slope finite.
            clipped = jnp.clip(jnp.stack(variances, axis=-1), _SCALES[0] ** 2, _SCALES[1] ** 2)
            frames = frames._replace(scale=jnp.sqrt(clipped))
        return frames

    def _turned(self, grid: Places) -> tuple[PerCell, PerCell]:
        y, x = grid[None, None, :, 0], grid[None, None, :, 1]
        if self.position is not None:
            y, x = y - self.position[..., :1], x - self.position[..., 1:]
        if self.angle is None:
            return y, x
        cos, sin = jnp.cos(self.angle)[..., None], jnp.sin(self.angle)[..., None]
        return cos * y - sin * x, cos * x + sin * y


def _principal_angle(weights: PerCell, y: PerCell, x: PerCell) -> Float[Array, "batch slots"]:
    """½·arctan(2·Cxy/(Cxx − Cyy)), written to have a finite slope at every covariance."""
    mixed, difference = (weights * x * y).sum(-1), (weights * (x * x - y * y)).sum(-1)
    is_aligned = jnp.abs(mixed) < 1e-6
    rise = jnp.where(is_aligned, 0, 2 * jnp.where(difference < 0, -mixed, mixed))
    return jnp.arctan2(rise, jnp.where(is_aligned, 1, jnp.abs(difference))) / 2
