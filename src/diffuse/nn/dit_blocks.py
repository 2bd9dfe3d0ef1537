"""The blocks of a DiT (arXiv 2212.09748, Section 3.2 and Figure 3)."""

import functools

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
    """Self-attention. Given a `grid`, only the last tokens are patches, in that shape."""

    heads: int
    rope: bool
    qk_norm: bool
    forward_mode: bool
    grid: tuple[int, int] | None = None
    rope_span: float | None = None
    qkv_bias: bool = True

    @nn.compact
    def __call__(self, x: Tokens) -> Tokens:
        batch, rows, columns, width = x.shape
        qkv = Linear(3 * width, use_bias=self.qkv_bias, name="qkv")(x)
        q, k, v = (
            split_heads(part.reshape(batch, -1, width), self.heads)
            for part in jnp.split(qkv, 3, axis=-1)
        )
        if self.qk_norm:
            q, k = Norm(rms=True, name="q_norm")(q), Norm(rms=True, name="k_norm")(k)
        if self.rope:
            grid = self.grid or (rows, columns)
            q, k = (rotate_by_position(part, *grid, self.rope_span) for part in (q, k))
        mixed = attend(q, k, v, forward_mode=self.forward_mode)
        return Linear(width, name="out")(merge_heads(mixed, self.heads).reshape(x.shape))


class MLP(nn.Module):
    ratio: float
    swiglu: bool
    use_bias: bool = True
    exact_gelu: bool = False

    @nn.compact
    def __call__(self, x: Tokens) -> Tokens:
        width, linear = x.shape[-1], functools.partial(Linear, use_bias=self.use_bias)
        if self.swiglu:
            # Equation 6 of arXiv 2002.05202. Two thirds of the width keeps the parameter count.
            hidden_width = int(width * self.ratio) * 2 // 3
            gate, value = jnp.split(linear(2 * hidden_width, name="first")(x), 2, axis=-1)
            hidden = nn.silu(gate) * value
        else:
            hidden = linear(int(width * self.ratio), name="first")(x)
            hidden = nn.gelu(hidden, approximate=False) if self.exact_gelu else gelu(hidden)
        return linear(width, name="second")(hidden)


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
    grid: tuple[int, int] | None = None
    rope_span: float | None = None
    inner_bias: bool = True
    mlp_epsilon: float = 1e-6

    @nn.compact
    def __call__(self, x: Tokens, condition: Modulation, context: Context | None = None) -> Tokens:
        if context is not None:
            x += ContextAttention(self.heads, self.forward_mode, name="context")(Norm()(x), context)
        values = _modulation(condition, x.shape[-1], 6)
        options = self.rope, self.qk_norm, self.forward_mode, self.grid, self.rope_span
        attention = Attention(self.heads, *options, self.inner_bias, name="attention")
        mlp = MLP(self.mlp_ratio, self.swiglu, self.inner_bias, name="mlp")
        for branch, epsilon, (shift, scale, gate) in (
            (attention, Norm.epsilon, values[:3]),
            (mlp, self.mlp_epsilon, values[3:]),
        ):
            normed = Norm(self.rms_norm, epsilon, name=f"{branch.name}_norm")(x)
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
