"""Softmax attention on (batch, tokens, size), with the heads folded into the batch."""

import jax
import jax.numpy as jnp

_Saved = tuple[jax.Array, ...]


def attend(q: jax.Array, k: jax.Array, v: jax.Array, *, forward_mode: bool = False) -> jax.Array:
    """Only with `forward_mode` can the result be differentiated by `jax.jvp`."""
    if forward_mode or jax.default_backend() != "cpu":
        return _forward(q, k, v)[0]
    return _attend_on_cpu(q, k, v)


def _forward(q: jax.Array, k: jax.Array, v: jax.Array) -> tuple[jax.Array, _Saved]:
    logits = jnp.einsum("bqd,bkd->bqk", q, k, preferred_element_type=jnp.float32)
    peak = jax.lax.stop_gradient(logits.max(axis=-1, keepdims=True))
    weights = jnp.exp((logits - peak) * q.shape[-1] ** -0.5)
    # Normalising the mixture and not the weights saves a pass over the largest array.
    share = (1 / weights.sum(axis=-1, keepdims=True)).astype(v.dtype)
    weights = weights.astype(v.dtype)
    mixed = weights @ v * share
    return mixed, (q, k, v, weights, share, mixed)


def _transposed(x: jax.Array) -> jax.Array:
    """A real copy. Folded into a batched product, a transpose sends XLA down a far slower path."""
    return jax.lax.optimization_barrier(x.swapaxes(1, 2))


def _backward(saved: _Saved, gradient: jax.Array) -> _Saved:
    q, k, v, weights, share, mixed = saved
    gradient *= share
    baseline = jnp.sum(gradient * mixed, axis=-1, keepdims=True)
    of_logits = weights * (gradient @ v.swapaxes(1, 2) - baseline) * q.shape[-1] ** -0.5
    return of_logits @ k, _transposed(of_logits) @ q, _transposed(weights) @ gradient


@jax.custom_vjp
def _attend_on_cpu(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
    return _forward(q, k, v)[0]


_attend_on_cpu.defvjp(_forward, _backward)
