"""Self-attention and cross-attention, by the fastest kernel that the device has."""

import contextlib
import functools
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from diffuse.nn.cpu import kernels
from diffuse.nn.cpu.kernels import KeyMask, Keys, Queries
from diffuse.nn.embeddings import Rope, apply_rope
from diffuse.nn.layers import Linear, Norm, Tokens
from diffuse.utils import runtime

_FORWARD_MODE = jax.make_user_context(default_value=False)


def in_forward_mode() -> contextlib.AbstractContextManager[None]:
    """Networks that are traced within it work under `jax.jvp`, which the fast kernels do not."""
    return _FORWARD_MODE(True)


def dot_product_attention(
    q: Queries, k: Keys, v: Keys, *, mask: KeyMask | None = None, forward_mode: bool = False
) -> Queries:
    """Equation 1 of arXiv 1706.03762, in the layout (batch, tokens, heads, size).

    `jax.jvp` can differentiate it only with `forward_mode`, or within `in_forward_mode`.
    """
    if forward_mode or _FORWARD_MODE.value:
        return kernels.attention(q, k, v, mask, custom_vjp=False)
    if _has_cudnn(q, k, mask is not None):
        return _cudnn(q, k, v, mask)
    return kernels.attention(q, k, v, mask, custom_vjp=jax.default_backend() == "cpu")


def _cudnn(q: Queries, k: Keys, v: Keys, mask: KeyMask | None = None) -> Queries:
    shape = len(q), 1, q.shape[1], k.shape[1]
    allowed = None if mask is None else jnp.broadcast_to(mask[:, None, None], shape)
    return jax.nn.dot_product_attention(q, k, v, mask=allowed, implementation="cudnn")


def _has_cudnn(q: Queries, k: Keys, is_masked: bool) -> bool:
    """Its kernel needs 16-bit inputs and an Ampere GPU or later. It sums gradients in any order."""
    if q.dtype != jnp.bfloat16 or runtime.is_deterministic():
        return False
    major = str(getattr(jax.local_devices()[0], "compute_capability", "")).partition(".")[0]
    return major.isdecimal() and int(major) >= 8 and _cudnn_accepts(q.shape, k.shape, is_masked)


@functools.cache
def _cudnn_accepts(queries: tuple[int, ...], keys: tuple[int, ...], is_masked: bool) -> bool:
    """JAX checks the installed cuDNN, the head size and the lengths as it traces."""
    qkv = (jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in (queries, keys, keys))
    mask = jax.ShapeDtypeStruct(keys[:2], bool) if is_masked else None
    try:
        jax.eval_shape(jax.grad(lambda *inputs: _cudnn(*inputs).sum()), *qkv, mask)
    except (RuntimeError, ValueError):
        return False
    return True


def split_heads(
    x: Float[Array, "batch *grid features"], heads: int
) -> Float[Array, "batch tokens {heads} features//{heads}"]:
    return x.reshape(len(x), -1, heads, x.shape[-1] // heads)


class SelfAttention(nn.Module):
    """It knows where a token is only by `rope`, so it takes any subset of a grid, in any order."""

    heads: int
    qk_norm: bool = False
    qkv_bias: bool = True
    forward_mode: bool = False

    @nn.compact
    def __call__(self, x: Tokens, rope: Rope | None = None) -> Tokens:
        width = x.shape[-1]
        qkv = Linear(3 * width, use_bias=self.qkv_bias, name="qkv")(x)
        q, k, v = (split_heads(part, self.heads) for part in jnp.split(qkv, 3, axis=-1))
        if self.qk_norm:
            q, k = Norm(rms=True, name="q_norm")(q), Norm(rms=True, name="k_norm")(k)
        if rope is not None:
            q, k = apply_rope(q, rope), apply_rope(k, rope)
        out = dot_product_attention(q, k, v, forward_mode=self.forward_mode)
        return Linear(width, name="out")(out.reshape(x.shape))


class Context(NamedTuple):
    """Tokens to attend to, and which of them are not padding. An example may have none."""

    tokens: Float[Array, "batch length size"]
    mask: Bool[Array, "batch length"]


class ContextAttention(nn.Module):
    """Cross-attention (arXiv 1706.03762, Section 3.2.3). It starts at zero.

    Padding never changes its result. It gives zero to an example with no tokens, so the empty
    caption adds nothing.
    """

    heads: int
    forward_mode: bool = False

    @nn.compact
    def __call__(
        self, x: Float[Array, "batch *grid features"], context: Context
    ) -> Float[Array, "batch *grid features"]:
        batch, width = len(x), x.shape[-1]
        q = Linear(width, name="q")(x)
        k, v = jnp.split(Linear(2 * width, name="kv")(context.tokens.astype(x.dtype)), 2, axis=-1)
        q, k, v = (split_heads(part, self.heads) for part in (q, k, v))
        has_any = context.mask.any(axis=-1, keepdims=True)
        # A fused kernel would divide by zero on a row with no key.
        mask = context.mask | ~has_any
        out = dot_product_attention(q, k, v, mask=mask, forward_mode=self.forward_mode)
        out = Linear(width, nn.initializers.zeros, name="out")(out.reshape(batch, -1, width))
        return jnp.where(has_any[..., None], out, 0).reshape(x.shape)
