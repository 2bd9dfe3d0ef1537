"""Softmax attention (arXiv 1706.03762, Equation 1), by the fastest kernel that the device has."""

import contextlib
import contextvars
import functools
from collections.abc import Iterator

import jax
import jax.numpy as jnp

from diffuse import runtime
from diffuse.nn import cpu_kernels
from diffuse.nn.shapes import Heads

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


def attend(q: Heads, k: Heads, v: Heads, *, forward_mode: bool = False) -> Heads:
    """Only with `forward_mode` can the result be differentiated by `jax.jvp`."""
    if not forward_mode and _has_fused_kernel(q):
        return _fused(q, k, v)
    q *= q.shape[-1] ** -0.5
    if forward_mode or jax.default_backend() != "cpu":
        return cpu_kernels.attend_and_save(q, k, v)[0]
    return cpu_kernels.attend(q, k, v)


def _fused(q: Heads, k: Heads, v: Heads) -> Heads:
    q, k, v = (x[:, :, None] for x in (q, k, v))
    return jax.nn.dot_product_attention(q, k, v, implementation="cudnn")[:, :, 0]


def _has_fused_kernel(q: Heads) -> bool:
    """cuDNN's needs 16-bit inputs and an Ampere GPU or later. It sums gradients in any order."""
    if q.dtype != jnp.bfloat16 or runtime.is_deterministic():
        return False
    major = str(getattr(jax.local_devices()[0], "compute_capability", "")).partition(".")[0]
    return major.isdecimal() and int(major) >= 8 and _cudnn_accepts(q.shape)


@functools.cache
def _cudnn_accepts(shape: tuple[int, ...]) -> bool:
    """JAX checks the installed cuDNN and the head size as it traces."""
    inputs = (jax.ShapeDtypeStruct(shape, jnp.bfloat16),) * 3
    try:
        jax.eval_shape(jax.grad(lambda *qkv: _fused(*qkv).sum()), *inputs)
    except (RuntimeError, ValueError):
        return False
    return True
