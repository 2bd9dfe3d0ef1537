"""Small layers that the transformers share."""

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Shaped

from diffuse.nn.matmul import product
from diffuse.nn.shapes import Tokens


class Linear(nn.Module):
    """A dense layer in the input's dtype, with Xavier weights unless told otherwise."""

    features: int
    kernel_init: nn.initializers.Initializer = nn.initializers.xavier_uniform()
    use_bias: bool = True

    @nn.compact
    def __call__(
        self, x: Float[Array, "*leading inputs"]
    ) -> Float[Array, "*leading {self.features}"]:
        kernel = self.param("kernel", self.kernel_init, (x.shape[-1], self.features))
        # XLA's CPU backend is much faster on plain matrices, above all in the backward pass.
        rows = product(x.reshape(-1, x.shape[-1]), kernel.astype(x.dtype))
        if self.use_bias:
            rows += self.param("bias", nn.initializers.zeros, (self.features,)).astype(x.dtype)
        return rows.reshape(*x.shape[:-1], self.features)


class Norm(nn.Module):
    """LayerNorm with no parameters, or RMSNorm with a gain (arXiv 1910.07467, Equation 4).

    Statistics are taken in float32.
    """

    rms: bool = False
    epsilon: float = 1e-6

    @nn.compact
    def __call__(self, x: Float[Array, "*leading features"]) -> Float[Array, "*leading features"]:
        y = x.astype(jnp.float32)
        if not self.rms:
            y -= y.mean(axis=-1, keepdims=True)
        y *= jax.lax.rsqrt(jnp.mean(y * y, axis=-1, keepdims=True) + self.epsilon)
        if self.rms:
            y *= self.param("scale", nn.initializers.ones, x.shape[-1:])
        return y.astype(x.dtype)


def patchify(
    images: Shaped[Array, "batch height width channels"], patch: int
) -> Shaped[Array, "batch height//{patch} width//{patch} channels*{patch}*{patch}"]:
    """Cuts images into tokens, each laid out (row, column, channel)."""
    batch, height, width, channels = images.shape
    split = images.reshape(batch, height // patch, patch, width // patch, patch, channels)
    return split.swapaxes(2, 3).reshape(batch, height // patch, width // patch, -1)


def unpatchify(
    tokens: Tokens, patch: int
) -> Float[Array, "batch rows*{patch} columns*{patch} channels"]:
    """Undoes `patchify`."""
    batch, rows, columns, _ = tokens.shape
    split = tokens.reshape(batch, rows, columns, patch, patch, -1)
    return split.swapaxes(2, 3).reshape(batch, rows * patch, columns * patch, -1)


def with_prefix(
    prefix: Float[Array, "batch count features"], tokens: Tokens
) -> Float[Array, "batch 1 count+rows*columns features"]:
    """Lays out the prefix, and then the grid of tokens, as one row."""
    batch, _, _, width = tokens.shape
    return jnp.concatenate([prefix, tokens.reshape(batch, -1, width)], axis=1)[:, None]


def without_prefix(
    tokens: Float[Array, "batch _rows _columns features"], rows: int, columns: int
) -> Float[Array, "batch {rows} {columns} features"]:
    """Undoes `with_prefix`."""
    batch, _, _, width = tokens.shape
    last = tokens.reshape(batch, -1, width)[:, -rows * columns :]
    return last.reshape(batch, rows, columns, width)
