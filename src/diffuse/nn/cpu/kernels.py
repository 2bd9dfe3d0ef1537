"""Attention, GELU and the residual stream, with their derivatives written out."""

import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from diffuse.diffusion.network import Elementwise

Queries = Float[Array, "batch tokens heads size"]
"""Queries, or the output of attention."""
Keys = Float[Array, "batch keys heads size"]
"""Keys or values."""
KeyMask = Bool[Array, "batch keys"]
"""The keys that may be attended to. Each example needs at least one."""

# In these, the first axis has every head of every example.
_Q = Float[Array, "folded tokens size"]
_K = Float[Array, "folded keys size"]
_Mask = Bool[Array, "folded keys"]
_Weights = Float[Array, "folded tokens keys"]
_Residuals = tuple[_Q, _K, _K, _Weights, Float[Array, "folded tokens 1"], _Q]

_GELU_LINEAR, _GELU_CUBIC = math.sqrt(2 / math.pi), 0.044715


def attention(q: Queries, k: Keys, v: Keys, mask: KeyMask | None, *, custom_vjp: bool) -> Queries:
    """softmax(q·kᵀ/√size)·v. With `custom_vjp` its gradient is faster, and `jax.jvp` fails."""
    batch, tokens, heads, size = q.shape
    # XLA's batched matmul is fastest with a single batch axis.
    q, k, v = (x.swapaxes(1, 2).reshape(batch * heads, -1, size) for x in (q, k, v))
    inputs = q * size**-0.5, k, v, None if mask is None else mask.repeat(heads, axis=0)
    out = _attention(*inputs) if custom_vjp else _attention_forward(*inputs)[0]
    return out.reshape(batch, heads, tokens, size).swapaxes(1, 2)


@jax.custom_vjp
def _attention(q: _Q, k: _K, v: _K, mask: _Mask | None) -> _Q:
    return _attention_forward(q, k, v, mask)[0]


def _attention_forward(q: _Q, k: _K, v: _K, mask: _Mask | None) -> tuple[_Q, _Residuals]:
    logits = jnp.einsum("bqd,bkd->bqk", q, k, preferred_element_type=jnp.float32)
    if mask is not None:
        logits = jnp.where(mask[:, None], logits, -jnp.inf)
    weights = jnp.exp(logits - jax.lax.stop_gradient(logits.max(axis=-1, keepdims=True)))
    # Normalising the output and not the weights saves a pass over the largest array.
    inverse_sum = (1 / weights.sum(axis=-1, keepdims=True)).astype(v.dtype)
    weights = weights.astype(v.dtype)
    out = weights @ v * inverse_sum
    return out, (q, k, v, weights, inverse_sum, out)


def _attention_backward(residuals: _Residuals, gradient: _Q) -> tuple[_Q, _K, _K, None]:
    """As in Appendix B.2 of FlashAttention (arXiv 2205.14135), whose D is `baseline`."""
    q, k, v, weights, inverse_sum, out = residuals
    gradient *= inverse_sum
    baseline = jnp.sum(gradient * out, axis=-1, keepdims=True)
    d_logits = weights * (gradient @ v.swapaxes(1, 2) - baseline)
    d_k, d_v = _transposed_matmul(d_logits, q), _transposed_matmul(weights, gradient)
    return d_logits @ k, d_k, d_v, None


_attention.defvjp(_attention_forward, _attention_backward)


def _transposed_matmul(square: _Weights, narrow: _Q) -> _K:
    """Returns squareᵀ·narrow, and transposes only the smaller arrays.

    The barriers make real copies. Folded into a batched matmul, a transpose sends XLA down a far
    slower path.
    """
    barrier = jax.lax.optimization_barrier
    return barrier(barrier(narrow.swapaxes(1, 2)) @ square).swapaxes(1, 2)


@jax.custom_jvp
def with_stored_gradient(x: Elementwise) -> Elementwise:
    """Makes the backward pass materialise the gradient of a residual stream here.

    Otherwise XLA sums it again from every later block, wherever it is read. It fuses no
    concatenation into its readers, and the barrier keeps it from seeing through this one.
    """
    return x


with_stored_gradient.defjvps(
    lambda tangent, *_: jnp.concatenate(jax.lax.optimization_barrier(jnp.array_split(tangent, 2)))
)


@jax.custom_jvp
def gelu(x: Elementwise) -> Elementwise:
    """The tanh approximation, from Section 2 of arXiv 1606.08415."""
    return 0.5 * x * (1 + jnp.tanh(x * (_GELU_LINEAR + _GELU_LINEAR * _GELU_CUBIC * x * x)))


@gelu.defjvp
def _gelu_jvp(
    primals: tuple[Elementwise], tangents: tuple[Elementwise]
) -> tuple[Elementwise, Elementwise]:
    # The gate is written as a sigmoid here, so that XLA computes it again in the backward pass.
    # That is faster than storing the tanh and reading it back.
    (x,), (tangent,) = primals, tangents
    gate = jax.nn.sigmoid(x * (2 * _GELU_LINEAR + 2 * _GELU_LINEAR * _GELU_CUBIC * x * x))
    slope = 2 * _GELU_LINEAR + 6 * _GELU_LINEAR * _GELU_CUBIC * x * x
    return gelu(x), tangent * gate * (1 + x * (1 - gate) * slope)
