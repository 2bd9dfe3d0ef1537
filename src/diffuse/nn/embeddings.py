"""Embeddings of position and time."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from diffuse.diffusion.shapes import PerExample
from diffuse.nn.layers import Linear
from diffuse.nn.shapes import Heads

_TIME_FEATURES = 256


def _frequencies(count: int, period: float = 10000.0) -> Float[np.ndarray, " {count}"]:
    return period ** (-np.arange(count) / count)


def position_table(
    rows: int, columns: int, width: int
) -> Float[np.ndarray, "{rows} {columns} {width}"]:
    """DiT's fixed table: the waves of arXiv 1706.03762, Section 3.5, the column's first."""
    row, column = np.indices((rows, columns))[..., None] * _frequencies(width // 4)
    return np.concatenate([np.sin(column), np.cos(column), np.sin(row), np.cos(row)], axis=-1)


def rope_angles(
    rows: int, columns: int, size: int, span: float | None = None
) -> Float[np.ndarray, "{rows}*{columns} {size}//2"]:
    """The turn of each pair of a head's channels: the first half by row, the second by column."""
    axes = [np.arange(n) if span is None else np.linspace(0, span, n) for n in (rows, columns)]
    row, column = np.stack(np.meshgrid(*axes, indexing="ij"))[..., None] * _frequencies(size // 4)
    return np.concatenate([row, column], axis=-1).reshape(rows * columns, -1)


def rotate_by_position(x: Heads, rows: int, columns: int, span: float | None = None) -> Heads:
    """2-D RoPE (arXiv 2104.09864). Tokens before those of the grid are left alone."""
    angles = rope_angles(rows, columns, x.shape[-1], span)
    angles = np.pad(angles, [(x.shape[1] - len(angles), 0), (0, 0)])
    cos, sin = (jnp.asarray(wave(angles), x.dtype) for wave in (np.cos, np.sin))
    pairs = x.reshape(*x.shape[:-1], -1, 2)
    even, odd = pairs[..., 0], pairs[..., 1]
    return jnp.stack([even * cos - odd * sin, even * sin + odd * cos], axis=-1).reshape(x.shape)


class TimeEmbedding(nn.Module):
    """Waves of the time through two layers, in float32: bfloat16 cannot tell close times apart.

    Attributes:
        period: The frequencies fall from 1 towards its inverse.
        fourier: The frequencies are random instead (arXiv 2006.10739), and there are twice as many.
    """

    width: int
    period: float = 10000.0
    fourier: bool = False

    @nn.compact
    def __call__(self, time: PerExample) -> Float[Array, "batch {self.width}"]:
        if self.fourier:
            drawn = self.param("frequencies", nn.initializers.normal(1), (_TIME_FEATURES,))
            angles = time[:, None] * jax.lax.stop_gradient(drawn) * (2 * np.pi)
            waves = jnp.concatenate([jnp.sin(angles), jnp.cos(angles)], axis=-1)
        else:
            angles = time[:, None] * _frequencies(_TIME_FEATURES // 2, self.period).astype("f4")
            waves = jnp.concatenate([jnp.cos(angles), jnp.sin(angles)], axis=-1)
        small = nn.initializers.normal(0.02)
        hidden = nn.silu(Linear(self.width, small, name="first")(waves))
        return Linear(self.width, small, name="second")(hidden)
