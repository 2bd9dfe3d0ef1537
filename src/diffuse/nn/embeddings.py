"""Embeddings of position and time."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from diffuse.nn.layers import Linear

_TIME_FEATURES = 256


def _frequencies(count: int) -> np.ndarray:
    return 10000.0 ** (-np.arange(count) / count)


def position_table(rows: int, columns: int, width: int) -> np.ndarray:
    """DiT's fixed table, as (rows, columns, width). The column's waves come first."""
    row, column = np.indices((rows, columns))[..., None] * _frequencies(width // 4)
    return np.concatenate([np.sin(column), np.cos(column), np.sin(row), np.cos(row)], axis=-1)


def rotate_by_position(x: jax.Array, rows: int, columns: int) -> jax.Array:
    """2-D RoPE on (..., tokens, size): the first half turns by row, the second by column."""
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
    def __call__(self, time: jax.Array) -> jax.Array:
        angles = time[:, None] * _frequencies(_TIME_FEATURES // 2).astype(np.float32)
        waves = jnp.concatenate([jnp.cos(angles), jnp.sin(angles)], axis=-1)
        small = nn.initializers.normal(0.02)
        hidden = nn.silu(Linear(self.width, small, name="first")(waves))
        return Linear(self.width, small, name="second")(hidden)
