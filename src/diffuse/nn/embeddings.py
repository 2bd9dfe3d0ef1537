"""Embeddings of position and time."""

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from diffuse.diffusion.shapes import PerExample
from diffuse.nn.layers import Linear
from diffuse.nn.shapes import Heads

_TIME_FEATURES = 256


def _frequencies(count: int) -> Float[np.ndarray, " {count}"]:
    return 10000.0 ** (-np.arange(count) / count)


def position_table(
    rows: int, columns: int, width: int
) -> Float[np.ndarray, "{rows} {columns} {width}"]:
    """DiT's fixed table: the waves of arXiv 1706.03762, Section 3.5, the column's first."""
    row, column = np.indices((rows, columns))[..., None] * _frequencies(width // 4)
    return np.concatenate([np.sin(column), np.cos(column), np.sin(row), np.cos(row)], axis=-1)


def rotate_by_position(x: Heads, rows: int, columns: int) -> Heads:
    """2-D RoPE (arXiv 2104.09864): the first half turns by row, the second by column."""
    row, column = np.indices((rows, columns))[..., None] * _frequencies(x.shape[-1] // 4)
    angles = np.concatenate([row, column], axis=-1).reshape(rows * columns, -1)
    cos, sin = (jnp.asarray(wave(angles), x.dtype) for wave in (np.cos, np.sin))
    pairs = x.reshape(*x.shape[:-1], -1, 2)
    even, odd = pairs[..., 0], pairs[..., 1]
    return jnp.stack([even * cos - odd * sin, even * sin + odd * cos], axis=-1).reshape(x.shape)


class TimeEmbedding(nn.Module):
    """Waves of the time through two layers, in float32: bfloat16 cannot tell close times apart."""

    width: int

    @nn.compact
    def __call__(self, time: PerExample) -> Float[Array, "batch {self.width}"]:
        angles = time[:, None] * _frequencies(_TIME_FEATURES // 2).astype(np.float32)
        waves = jnp.concatenate([jnp.cos(angles), jnp.sin(angles)], axis=-1)
        small = nn.initializers.normal(0.02)
        hidden = nn.silu(Linear(self.width, small, name="first")(waves))
        return Linear(self.width, small, name="second")(hidden)
