"""Softmax attention (arXiv 1706.03762, Equation 1), by the fastest kernel that the device has."""

import contextlib
import contextvars
import functools
from collections.abc import Iterator

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from diffuse.nn import cpu_kernels
from diffuse.nn.shapes import Heads, KeyMask, Keys
from diffuse.utils import runtime

_FORWARD_MODE = contextvars.ContextVar("forward_mode", default=False)


@contextlib.contextmanager
def in_forward_mode() -> Iterator[None]:
    """Networks that are traced within it work under `jax.jvp`, which the fast kernels do not."""
    earlier = _FORWARD_MODE.set(True)
    try:
        yield
    finally:
        _FORWARD_MODE.reset(earlier)


def is_forward_mode() -> bool:
    return _FORWARD_MODE.get()


def split_heads(
    x: Float[Array, "batch tokens features"], heads: int
) -> Float[Array, "batch*{heads} tokens features//{heads}"]:
    """One batch axis for images and heads both is the form that XLA's CPU backend runs fastest."""
    batch, tokens, _ = x.shape
    return x.reshape(batch, tokens, heads, -1).swapaxes(1, 2).reshape(batch * heads, tokens, -1)


def merge_heads(x: Heads, count: int) -> Float[Array, "heads//{count} tokens size*{count}"]:
    """Undoes `split_heads`."""
    _, tokens, size = x.shape
    return x.reshape(-1, count, tokens, size).swapaxes(1, 2).reshape(-1, tokens, count * size)


def attend(
    q: Heads, k: Keys, v: Keys, *, mask: KeyMask | None = None, forward_mode: bool = False
) -> Heads:
    """Only with `forward_mode` can the result be differentiated by `jax.jvp`."""
    if not forward_mode and _has_fused_kernel(q, k, mask is not None):
        return _fused(q, k, v, mask)
    q *= q.shape[-1] ** -0.5
    if forward_mode or jax.default_backend() != "cpu":
        return cpu_kernels.attend_and_save(q, k, v, mask)[0]
    return cpu_kernels.attend(q, k, v, mask)


def _fused(q: Heads, k: Keys, v: Keys, mask: KeyMask | None = None) -> Heads:
    shape = len(q), 1, q.shape[1], k.shape[1]
    allowed = None if mask is None else jnp.broadcast_to(mask[:, None, None], shape)
    q, k, v = (x[:, :, None] for x in (q, k, v))
    return jax.nn.dot_product_attention(q, k, v, mask=allowed, implementation="cudnn")[:, :, 0]


def _has_fused_kernel(q: Heads, k: Keys, is_masked: bool) -> bool:
    """cuDNN's needs 16-bit inputs and an Ampere GPU or later. It sums gradients in any order."""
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
        jax.eval_shape(jax.grad(lambda *inputs: _fused(*inputs).sum()), *qkv, mask)
    except (RuntimeError, ValueError):
        return False
    return True
