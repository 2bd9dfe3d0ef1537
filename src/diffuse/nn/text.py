"""Attention to a sequence of tokens, such as a caption's. Padding never changes a result."""

from typing import NamedTuple

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from diffuse.nn.attention import attend, merge_heads, split_heads
from diffuse.nn.cpu_kernels import gelu
from diffuse.nn.layers import Linear, Norm

_HEAD_SIZE = 64


class Context(NamedTuple):
    """Tokens to attend to, and which of them are not padding. An example may have none."""

    tokens: Float[Array, "batch length size"]
    mask: Bool[Array, "batch length"]


class ContextAttention(nn.Module):
    """Cross-attention (arXiv 1706.03762, Section 3.2.3). It starts at zero.

    It also gives zero to an example with no tokens, so the empty caption adds nothing.
    """

    heads: int
    forward_mode: bool = False

    @nn.compact
    def __call__(
        self, x: Float[Array, "batch *places features"], context: Context
    ) -> Float[Array, "batch *places features"]:
        batch, width = len(x), x.shape[-1]
        q = Linear(width, name="q")(x).reshape(batch, -1, width)
        k, v = jnp.split(Linear(2 * width, name="kv")(context.tokens.astype(x.dtype)), 2, axis=-1)
        q, k, v = (split_heads(part, self.heads) for part in (q, k, v))
        has_any = context.mask.any(axis=-1, keepdims=True)
        # A fused kernel would divide by zero on a row with no key.
        mask = jnp.repeat(context.mask | ~has_any, self.heads, axis=0)
        mixed = merge_heads(attend(q, k, v, mask=mask, forward_mode=self.forward_mode), self.heads)
        out = Linear(width, nn.initializers.zeros, name="out")(mixed)
        return jnp.where(has_any[..., None], out, 0).reshape(x.shape)


class ContextEmbedding(nn.Module):
    """Maps a frozen encoder's tokens to `width`, and adapts them in `depth` blocks (MiniT2I).

    It reads the last channel as the mask. It returns them, and their mean as a vector.
    """

    width: int
    depth: int = 0
    forward_mode: bool = False

    @nn.compact
    def __call__(
        self, encoded: Float[Array, "batch length channels"]
    ) -> tuple[Context, Float[Array, "batch {self.width}"]]:
        width, mask = self.width, encoded[..., -1] > 0
        present = mask[..., None]
        # Encoders differ widely in scale.
        tokens = Linear(width, name="first")(Norm()(jnp.where(present, encoded[..., :-1], 0)))
        heads = 1 if width % _HEAD_SIZE else width // _HEAD_SIZE
        for index in range(self.depth):
            attention = ContextAttention(heads, self.forward_mode, name=f"attention_{index}")
            normed = Norm()(tokens)
            tokens += attention(normed, Context(normed, mask))
            hidden = gelu(Linear(4 * width, name=f"widen_{index}")(Norm()(tokens)))
            tokens += Linear(width, nn.initializers.zeros, name=f"narrow_{index}")(hidden)
        tokens = jnp.where(present, Norm()(tokens), 0)
        count = present.sum(axis=1)
        mean = tokens.sum(axis=1) / jnp.maximum(count, 1)
        pooled = Linear(width, nn.initializers.zeros, name="pooled")(mean)
        return Context(tokens, mask), jnp.where(count > 0, pooled, 0)
