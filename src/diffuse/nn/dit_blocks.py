"""The blocks of a DiT (arXiv 2212.09748, Section 3.2 and Figure 3)."""

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

from diffuse.nn.attention import attend, merge_heads, split_heads
from diffuse.nn.cpu_kernels import gelu
from diffuse.nn.embeddings import rotate_by_position
from diffuse.nn.layers import Linear, Norm
from diffuse.nn.shapes import Modulation, Tokens
from diffuse.nn.text import Context, ContextAttention


def _modulation(
    condition: Modulation, width: int, count: int
) -> list[Float[Array, "batch _rows _columns {width}"]]:
    """Starts at zero, so that each branch starts as the identity (adaLN-Zero)."""
    values = Linear(count * width, nn.initializers.zeros, name="modulation")(nn.silu(condition))
    return jnp.split(values, count, axis=-1)


class Attention(nn.Module):
    heads: int
    rope: bool
    qk_norm: bool
    forward_mode: bool

    @nn.compact
    def __call__(self, x: Tokens) -> Tokens:
        batch, rows, columns, width = x.shape
        q, k, v = (
            split_heads(part.reshape(batch, -1, width), self.heads)
            for part in jnp.split(Linear(3 * width, name="qkv")(x), 3, axis=-1)
        )
        if self.qk_norm:
            q, k = Norm(rms=True, name="q_norm")(q), Norm(rms=True, name="k_norm")(k)
        if self.rope:
            q, k = rotate_by_position(q, rows, columns), rotate_by_position(k, rows, columns)
        mixed = attend(q, k, v, forward_mode=self.forward_mode)
        return Linear(width, name="out")(merge_heads(mixed, self.heads).reshape(x.shape))


class MLP(nn.Module):
    ratio: float
    swiglu: bool

    @nn.compact
    def __call__(self, x: Tokens) -> Tokens:
        width = x.shape[-1]
        if self.swiglu:
            # Equation 6 of arXiv 2002.05202. Two thirds of the width keeps the parameter count.
            hidden_width = int(width * self.ratio) * 2 // 3
            gate, value = jnp.split(Linear(2 * hidden_width, name="first")(x), 2, axis=-1)
            hidden = nn.silu(gate) * value
        else:
            hidden = gelu(Linear(int(width * self.ratio), name="first")(x))
        return Linear(width, name="second")(hidden)


class Block(nn.Module):
    """Attention and an MLP, modulated by a condition for each image or for each token.

    Given a context, it attends to that first.
    """

    heads: int
    mlp_ratio: float
    rms_norm: bool
    swiglu: bool
    rope: bool
    qk_norm: bool
    forward_mode: bool

    @nn.compact
    def __call__(self, x: Tokens, condition: Modulation, context: Context | None = None) -> Tokens:
        if context is not None:
            x += ContextAttention(self.heads, self.forward_mode, name="context")(Norm()(x), context)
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
    def __call__(
        self, x: Tokens, condition: Modulation
    ) -> Float[Array, "batch rows columns {self.features}"]:
        shift, scale = _modulation(condition, x.shape[-1], 2)
        modulated = Norm(self.rms_norm, name="norm")(x) * (1 + scale) + shift
        # Predictions in bfloat16 would have fewer levels than the pixels they stand for.
        return Linear(self.features, nn.initializers.zeros, name="out")(modulated.astype("float32"))
