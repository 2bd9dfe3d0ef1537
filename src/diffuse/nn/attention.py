"""Self-attention and cross-attention, by the fastest kernel that the device has."""

import contextlib
import functools
import operator
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from diffuse.nn import mesh
from diffuse.nn.cpu import is_targeted, kernels
from diffuse.nn.cpu.kernels import KeyMask, Keys, Queries
from diffuse.nn.embeddings import Rope, apply_rope
from diffuse.nn.layers import Linear, Norm, Tokens
from diffuse.utils import runtime

_FORWARD_MODE = jax.make_user_context(default_value=False)
_CUDNN_MOST_HEADS = 2**16 - 1
"""Over all the examples of one call."""


def in_forward_mode() -> contextlib.AbstractContextManager[None]:
    """Networks that are traced within it work under `jax.jvp`, which the fast kernels do not."""
    return _FORWARD_MODE(True)


def dot_product_attention(
    q: Queries, k: Keys, v: Keys, *, mask: KeyMask | None = None, forward_mode: bool = False
) -> Queries:
    """Equation 1 of arXiv 1706.03762, in the layout (batch, tokens, heads, size).

    `jax.jvp` can differentiate it only with `forward_mode`, or within `in_forward_mode`.
    """
    forward_mode = forward_mode or _FORWARD_MODE.value
    if not forward_mode and _has_cudnn(q, k, mask is not None):
        return mesh.map_by_example(_cudnn, q, k, v, mask)
    if is_targeted():
        return kernels.attention(q, k, v, mask, custom_vjp=not forward_mode)
    return _plain(q, k, v, mask)


def _plain(q: Queries, k: Keys, v: Keys, mask: KeyMask | None) -> Queries:
    """An accelerator's matmuls read this layout as it is, so nothing is transposed."""
    logits = jnp.einsum("bqhd,bkhd->bhqk", q, k, preferred_element_type=jnp.float32)
    if mask is not None:
        logits = jnp.where(mask[:, None, None], logits, -jnp.inf)
    weights = jax.nn.softmax(logits * q.shape[-1] ** -0.5).astype(v.dtype)
    return jnp.einsum("bhqk,bkhd->bqhd", weights, v)


def _cudnn(q: Queries, k: Keys, v: Keys, mask: KeyMask | None) -> Queries:
    """Calls cuDNN's flash attention on one device's examples, in as many chunks as it needs."""
    rows = _CUDNN_MOST_HEADS // q.shape[2]
    chunks = (
        jax.tree.map(operator.itemgetter(slice(start, start + rows)), (q, k, v, mask))
        for start in range(0, len(q), rows)
    )
    return jnp.concatenate([_cudnn_chunk(*chunk) for chunk in chunks])


def _cudnn_chunk(q: Queries, k: Keys, v: Keys, mask: KeyMask | None) -> Queries:
    attend = functools.partial(jax.nn.dot_product_attention, implementation="cudnn")
    if not _needs_lengths(q, k, mask is not None):
        return attend(q, k, v)
    tokens, lengths = q.shape[1], k.shape[1] if mask is None else mask.sum(axis=1)
    if mask is not None:
        k, v = _unmasked_first(k, mask), _unmasked_first(v, mask)
    q, k, v = (jnp.pad(x, [(0, 0), (0, x.shape[1] % 2), (0, 0), (0, 0)]) for x in (q, k, v))
    # Under `jax.vmap`, as in a DiT's `init`, JAX needs lengths that are mapped along with `q`.
    q_lengths, k_lengths = (
        jnp.where(q[:, 0, 0, 0] > 0, each, each).astype(jnp.int32) for each in (q.shape[1], lengths)
    )
    return attend(q, k, v, query_seq_lengths=q_lengths, key_value_seq_lengths=k_lengths)[:, :tokens]


def _needs_lengths(q: Queries, k: Keys, is_masked: bool) -> bool:
    """JAX differentiates only even lengths, and makes a mask into a bias, which is slow."""
    return bool(is_masked or q.shape[1] % 2 or k.shape[1] % 2)


def _unmasked_first(keys: Keys, mask: KeyMask) -> Keys:
    """Lets a length stand for any mask. The order of the keys does not change attention."""
    # This also discards the gradient of the padding, which cuDNN need not write.
    keys = jnp.where(mask[..., None, None], keys, 0)
    order = jnp.argsort(~mask, axis=1, stable=True)
    return keys.at[jnp.arange(len(keys))[:, None], order].get(unique_indices=True)


def _has_cudnn(q: Queries, k: Keys, is_masked: bool) -> bool:
    """Its kernel needs 16-bit inputs and an Ampere GPU or later. It sums gradients in any order."""
    if q.dtype != jnp.bfloat16 or runtime.is_deterministic():
        return False
    # JAX's own partitioning of the kernel may split the examples and leave their lengths whole.
    if _needs_lengths(q, k, is_masked) and not mesh.is_known(q):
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
