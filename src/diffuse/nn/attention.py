"""Softmax attention on (batch, tokens, size), with the heads folded into the batch."""

import contextlib
import contextvars
import functools
import os
from collections.abc import Iterator

import jax
import jax.numpy as jnp

_Saved = tuple[jax.Array, ...]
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


def attend(q: jax.Array, k: jax.Array, v: jax.Array, *, forward_mode: bool = False) -> jax.Array:
    """Only with `forward_mode` can the result be differentiated by `jax.jvp`."""
    if not forward_mode and _has_fused_kernel(q):
        return _fused(q, k, v)
    q *= q.shape[-1] ** -0.5
    if forward_mode or jax.default_backend() != "cpu":
        return _forward(q, k, v)[0]
    return _attend_on_cpu(q, k, v)


def _fused(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
    q, k, v = (x[:, :, None] for x in (q, k, v))
    return jax.nn.dot_product_attention(q, k, v, implementation="cudnn")[:, :, 0]


def _has_fused_kernel(q: jax.Array) -> bool:
    """cuDNN's needs 16-bit inputs and an Ampere GPU or later. It sums gradients in any order."""
    if q.dtype != jnp.bfloat16 or "deterministic_ops=true" in os.environ.get("XLA_FLAGS", ""):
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


def _forward(q: jax.Array, k: jax.Array, v: jax.Array) -> tuple[jax.Array, _Saved]:
    logits = jnp.einsum("bqd,bkd->bqk", q, k, preferred_element_type=jnp.float32)
    weights = jnp.exp(logits - jax.lax.stop_gradient(logits.max(axis=-1, keepdims=True)))
    # Normalising the mixture and not the weights saves a pass over the largest array.
    share = (1 / weights.sum(axis=-1, keepdims=True)).astype(v.dtype)
    weights = weights.astype(v.dtype)
    mixed = weights @ v * share
    return mixed, (q, k, v, weights, share, mixed)


def _transposed_product(square: jax.Array, narrow: jax.Array) -> jax.Array:
    """Returns squareᵀ·narrow, and transposes only the smaller arrays.

    The barriers make real copies. Folded into a batched product, a transpose sends XLA down a far
    slower path.
    """
    barrier = jax.lax.optimization_barrier
    return barrier(barrier(narrow.swapaxes(1, 2)) @ square).swapaxes(1, 2)


def _backward(saved: _Saved, gradient: jax.Array) -> _Saved:
    q, k, v, weights, share, mixed = saved
    gradient *= share
    baseline = jnp.sum(gradient * mixed, axis=-1, keepdims=True)
    of_logits = weights * (gradient @ v.swapaxes(1, 2) - baseline)
    return of_logits @ k, _transposed_product(of_logits, q), _transposed_product(weights, gradient)


@jax.custom_vjp
def _attend_on_cpu(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
    return _forward(q, k, v)[0]


_attend_on_cpu.defvjp(_forward, _backward)
