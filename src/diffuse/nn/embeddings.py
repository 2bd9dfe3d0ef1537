"""Patches, positions and timesteps. A grid may have any number of axes."""

import itertools
import math
from collections.abc import Sequence

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Shaped

from diffuse.diffusion.network import PerExample
from diffuse.errors import UserError
from diffuse.nn.cpu.kernels import Queries
from diffuse.nn.layers import Linear

Rope = Float[Array, "#batch tokens 2 pairs"]
"""The cosine and the sine of the angle by which each token rotates each pair of channels."""


def patch_grid(sides: Sequence[int], patch: Sequence[int]) -> tuple[int, ...]:
    """Returns how many patches cover each side."""
    return tuple(math.ceil(side / size) for side, size in zip(sides, patch, strict=True))


def patch_within(sides: Sequence[int], tokens: int) -> tuple[int, ...]:
    """Doubles a patch along the side with most patches, the last of equals, until few enough."""
    patch = [1] * len(sides)
    while math.prod(grid := patch_grid(sides, patch)) > tokens:
        patch[len(grid) - 1 - int(np.argmax(grid[::-1]))] *= 2
    return tuple(patch)


def patchify(
    x: Shaped[Array, "batch *sides channels"], patch: Sequence[int]
) -> Shaped[Array, "batch *grid features"]:
    """Flattens each patch to a token, channels last. Zeros pad each side's end to a whole patch."""
    batch, *sides, channels = x.shape
    grid, rank = patch_grid(sides, patch), len(sides)
    padding = [(0, -side % size) for side, size in zip(sides, patch, strict=True)]
    x = jnp.pad(x, [(0, 0), *padding, (0, 0)])
    x = x.reshape(batch, *itertools.chain(*zip(grid, patch, strict=True)), channels)
    x = jnp.moveaxis(x, range(1, 2 * rank, 2), range(1, rank + 1))
    return x.reshape(batch, *grid, -1)


def unpatchify(
    tokens: Float[Array, "batch *grid features"], patch: Sequence[int], sides: Sequence[int]
) -> Float[Array, "batch *sides channels"]:
    """Undoes `patchify` for an input with these sides."""
    batch, *grid, _ = tokens.shape
    x, rank = tokens.reshape(batch, *grid, *patch, -1), len(grid)
    x = jnp.moveaxis(x, range(1, rank + 1), range(1, 2 * rank, 2))
    x = x.reshape(batch, *np.multiply(grid, patch), -1)
    return x[:, *map(slice, sides)]


def _frequencies(count: int, period: float = 10000.0) -> Float[np.ndarray, " {count}"]:
    return period ** (-np.arange(count) / count)


def _angles_by_axis(shape: Sequence[int], span: float | None = None) -> list[np.ndarray]:
    """Splits the pairs of channels evenly between a grid's axes. Any extra go to the first axes."""
    *grid, channels = shape
    pairs, extra = divmod(channels // 2, len(grid))
    if not pairs:
        raise UserError(
            f"Positions along {len(grid)} axes need {2 * len(grid)} channels, and have {channels}. "
            "Use a larger width or, with rope, fewer heads."
        )
    axes = [np.arange(n) if span is None else np.linspace(0, span, n) for n in grid]
    return [
        positions[..., None] * _frequencies(pairs + (axis < extra))
        for axis, positions in enumerate(np.meshgrid(*axes, indexing="ij"))
    ]


def position_table(*shape: int) -> Float[np.ndarray, "*grid width"]:
    """DiT's fixed table of shape (*grid, width): arXiv 1706.03762, Section 3.5, last axis first."""
    axes = reversed(_angles_by_axis(shape))
    return np.concatenate([wave(angles) for angles in axes for wave in (np.sin, np.cos)], axis=-1)


def rope_angles(*shape: int, span: float | None = None) -> Float[np.ndarray, "tokens pairs"]:
    """Axial RoPE (arXiv 2104.09864) for the shape (*grid, head size), first axis first."""
    angles = np.concatenate(_angles_by_axis(shape, span), axis=-1)
    return angles.reshape(-1, angles.shape[-1])


def rope_table(angles: Float[np.ndarray, "tokens pairs"], dtype: jnp.dtype) -> Rope:
    """A subset of the tokens takes its rows of the result, which may differ for each example."""
    return jnp.asarray(np.stack([np.cos(angles), np.sin(angles)], axis=1)[None], dtype)


def apply_rope(x: Queries, rope: Rope) -> Queries:
    cos, sin = rope[:, :, :1], rope[:, :, 1:]
    pairs = x.reshape(*x.shape[:-1], -1, 2)
    even, odd = pairs[..., 0], pairs[..., 1]
    return jnp.stack([even * cos - odd * sin, even * sin + odd * cos], axis=-1).reshape(x.shape)


class TimeEmbedding(nn.Module):
    """Sinusoids of the timestep through an MLP, in float32: bfloat16 would merge close timesteps.

    Attributes:
        period: The frequencies fall from 1 towards its inverse.
        fourier: The frequencies are random instead (arXiv 2006.10739), and there are twice as many.
        features: The number of sines and cosines.
    """

    width: int
    period: float = 10000.0
    fourier: bool = False
    features: int = 256

    @nn.compact
    def __call__(self, time: PerExample) -> Float[Array, "batch {self.width}"]:
        if self.fourier:
            frequencies = self.param("frequencies", nn.initializers.normal(1), (self.features,))
            angles = time[:, None] * jax.lax.stop_gradient(frequencies) * (2 * np.pi)
            waves = jnp.concatenate([jnp.sin(angles), jnp.cos(angles)], axis=-1)
        else:
            angles = time[:, None] * _frequencies(self.features // 2, self.period).astype("f4")
            waves = jnp.concatenate([jnp.cos(angles), jnp.sin(angles)], axis=-1)
        small = nn.initializers.normal(0.02)
        hidden = nn.silu(Linear(self.width, small, name="first")(waves))
        return Linear(self.width, small, name="second")(hidden)
