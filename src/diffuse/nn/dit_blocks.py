"""The blocks of a DiT. Tokens are (batch, rows, columns, width) throughout."""

import flax.linen as nn
import jax
import jax.numpy as jnp

from diffuse.nn.attention import attend
from diffuse.nn.embeddings import rotate_by_position
from diffuse.nn.layers import Linear, Norm, gelu


def _modulation(condition: jax.Array, width: int, count: int) -> list[jax.Array]:
    """Starts at zero, so that each branch starts as the identity (adaLN-Zero)."""
    values = Linear(count * width, nn.initializers.zeros, name="modulation")(nn.silu(condition))
    return jnp.split(values, count, axis=-1)


class Attention(nn.Module):
    heads: int
    rope: bool
    qk_norm: bool
    forward_mode: bool

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        batch, rows, columns, width = x.shape
        size = width // self.heads
        # One batch axis for images and heads both is the form that XLA's CPU backend runs fastest.
        q, k, v = (
            part.reshape(batch, -1, self.heads, size)
            .swapaxes(1, 2)
            .reshape(-1, rows * columns, size)
            for part in jnp.split(Linear(3 * width, name="qkv")(x), 3, axis=-1)
        )
        if self.qk_norm:
            q, k = Norm(rms=True, name="q_norm")(q), Norm(rms=True, name="k_norm")(k)
        if self.rope:
            q, k = rotate_by_position(q, rows, columns), rotate_by_position(k, rows, columns)
        mixed = attend(q, k, v, forward_mode=self.forward_mode)
        merged = mixed.reshape(batch, self.heads, -1, size).swapaxes(1, 2).reshape(x.shape)
        return Linear(width, name="out")(merged)


class MLP(nn.Module):
    ratio: float
    swiglu: bool

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        width = x.shape[-1]
        if self.swiglu:
            # Two thirds of the width keeps the number of parameters.
            hidden_width = int(width * self.ratio) * 2 // 3
            gate, value = jnp.split(Linear(2 * hidden_width, name="first")(x), 2, axis=-1)
            hidden = nn.silu(gate) * value
        else:
            hidden = gelu(Linear(int(width * self.ratio), name="first")(x))
        return Linear(width, name="second")(hidden)


class Block(nn.Module):
    """Attention and an MLP, modulated by a condition for each image or for each token."""

    heads: int
    mlp_ratio: float
    rms_norm: bool
    swiglu: bool
    rope: bool
    qk_norm: bool
    forward_mode: bool

    @nn.compact
    def __call__(self, x: jax.Array, condition: jax.Array) -> jax.Array:
        values = _modulation(condition, x.shape[-1], 6)
        branches = (
            Attention(self.heads, self.rope, self.qk_norm, self.forward_mode, name="attention"),
            MLP(self.mlp_ratio, self.swiglu, name="mlp"),
        )
        for branch, (shift, scale, gate) in zip(branches, (values[:3], values[3:]), strict=True):
            normed = Norm(self.rms_norm, name=f"{branch.name}_norm")(x)
            x += gate * branch(normed * (1 + scale) + shift)
        return x


class FinalLayer(nn.Module):
    features: int
    rms_norm: bool

    @nn.compact
    def __call__(self, x: jax.Array, condition: jax.Array) -> jax.Array:
        shift, scale = _modulation(condition, x.shape[-1], 2)
        modulated = Norm(self.rms_norm, name="norm")(x) * (1 + scale) + shift
        # Predictions in bfloat16 would have fewer levels than the pixels they stand for.
        return Linear(self.features, nn.initializers.zeros, name="out")(modulated.astype("float32"))
