"""Small layers that the transformers share."""

import math
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp


class Linear(nn.Module):
    """A dense layer in the input's dtype, with Xavier weights unless told otherwise."""

    features: int
    kernel_init: Any = nn.initializers.xavier_uniform()

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        kernel = self.param("kernel", self.kernel_init, (x.shape[-1], self.features))
        bias = self.param("bias", nn.initializers.zeros, (self.features,))
        # XLA's CPU backend is much faster on plain matrices, above all in the backward pass.
        rows = x.reshape(-1, x.shape[-1]) @ kernel.astype(x.dtype) + bias.astype(x.dtype)
        return rows.reshape(*x.shape[:-1], self.features)


class Norm(nn.Module):
    """LayerNorm with no parameters, or RMSNorm with a gain. Statistics are taken in float32."""

    rms: bool = False

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        y = x.astype(jnp.float32)
        if not self.rms:
            y -= y.mean(axis=-1, keepdims=True)
        y *= jax.lax.rsqrt(jnp.mean(y * y, axis=-1, keepdims=True) + 1e-6)
        if self.rms:
            y *= self.param("scale", nn.initializers.ones, x.shape[-1:])
        return y.astype(x.dtype)


@jax.custom_jvp
def gelu(x: jax.Array) -> jax.Array:
    """The tanh approximation."""
    return jax.nn.gelu(x, approximate=True)


@gelu.defjvp
def _gelu_jvp(primals: tuple[jax.Array], tangents: tuple[jax.Array]) -> tuple[jax.Array, jax.Array]:
    # The gate is written as a sigmoid here, so that XLA computes it again in the backward pass.
    # That is faster than storing the tanh and reading it back.
    (x,), (tangent,) = primals, tangents
    slope, bend = 2 * math.sqrt(2 / math.pi), 0.044715
    gate = jax.nn.sigmoid(slope * x * (1 + bend * x * x))
    return gelu(x), tangent * gate * (1 + x * (1 - gate) * slope * (1 + 3 * bend * x * x))


def patchify(images: jax.Array, patch: int) -> jax.Array:
    """Maps NHWC to (batch, rows, columns, values), each token laid out (row, column, channel)."""
    batch, height, width, channels = images.shape
    split = images.reshape(batch, height // patch, patch, width // patch, patch, channels)
    return split.swapaxes(2, 3).reshape(batch, height // patch, width // patch, -1)


def unpatchify(tokens: jax.Array, patch: int) -> jax.Array:
    """Undoes `patchify`."""
    batch, rows, columns, _ = tokens.shape
    split = tokens.reshape(batch, rows, columns, patch, patch, -1)
    return split.swapaxes(2, 3).reshape(batch, rows * patch, columns * patch, -1)
