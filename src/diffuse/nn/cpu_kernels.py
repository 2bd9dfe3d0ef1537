"""Attention, convolution and more, in the forms whose gradients XLA's CPU backend runs fastest.

Each gives the plain formula's result, up to rounding. Nothing here changes what a network is.
"""

import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from diffuse.diffusion.shapes import Elementwise
from diffuse.nn.matmul import product
from diffuse.nn.shapes import NHWC, Heads, Kernel, KeyMask, Keys, Tokens

_SLOPE, _BEND = math.sqrt(2 / math.pi), 0.044715
_Square = Float[Array, "heads tokens keys"]
_Saved = tuple[Heads, Keys, Keys, _Square, Float[Array, "heads tokens 1"], Heads]


def attend_and_save(q: Heads, k: Keys, v: Keys, mask: KeyMask | None) -> tuple[Heads, _Saved]:
    """Returns softmax(q·kᵀ)·v, and what its backward pass needs."""
    logits = jnp.einsum("bqd,bkd->bqk", q, k, preferred_element_type=jnp.float32)
    if mask is not None:
        logits = jnp.where(mask[:, None], logits, -jnp.inf)
    weights = jnp.exp(logits - jax.lax.stop_gradient(logits.max(axis=-1, keepdims=True)))
    # Normalising the mixture and not the weights saves a pass over the largest array.
    share = (1 / weights.sum(axis=-1, keepdims=True)).astype(v.dtype)
    weights = weights.astype(v.dtype)
    mixed = weights @ v * share
    return mixed, (q, k, v, weights, share, mixed)


def _transposed_product(square: _Square, narrow: Heads) -> Keys:
    """Returns squareᵀ·narrow, and transposes only the smaller arrays.

    The barriers make real copies. Folded into a batched product, a transpose sends XLA down a far
    slower path.
    """
    barrier = jax.lax.optimization_barrier
    return barrier(barrier(narrow.swapaxes(1, 2)) @ square).swapaxes(1, 2)


def _attend_backward(saved: _Saved, gradient: Heads) -> tuple[Heads, Keys, Keys, None]:
    """As in Appendix B.2 of FlashAttention (arXiv 2205.14135), whose D is `baseline`."""
    q, k, v, weights, share, mixed = saved
    gradient *= share
    baseline = jnp.sum(gradient * mixed, axis=-1, keepdims=True)
    of_logits = weights * (gradient @ v.swapaxes(1, 2) - baseline)
    of_keys, of_values = _transposed_product(of_logits, q), _transposed_product(weights, gradient)
    return of_logits @ k, of_keys, of_values, None


@jax.custom_vjp
def attend(q: Heads, k: Keys, v: Keys, mask: KeyMask | None) -> Heads:
    """softmax(q·kᵀ)·v. It has no forward-mode derivative."""
    return attend_and_save(q, k, v, mask)[0]


attend.defvjp(attend_and_save, _attend_backward)


def convolve_by_matmul(x: NHWC, kernel: Kernel, stride: int) -> Tokens:
    """Copies every window into a row of one matrix (im2col)."""
    size, (_, height, width, _) = len(kernel), x.shape
    padded = jnp.pad(x, [(0, 0), (size // 2,) * 2, (size // 2,) * 2, (0, 0)])
    windows = [
        padded[:, top : top + height : stride, left : left + width : stride]
        for top in range(size)
        for left in range(size)
    ]
    columns = jnp.concatenate(windows, axis=-1)
    rows = product(columns.reshape(-1, columns.shape[-1]), kernel.reshape(-1, kernel.shape[-1]))
    return rows.reshape(*columns.shape[:-1], -1)


@jax.custom_jvp
def with_stored_gradient(tokens: Tokens) -> Tokens:
    """Makes the backward pass write down the gradient of a residual stream here.

    Otherwise XLA sums it again from every later block, wherever it is read. It copies no
    concatenation into its readers, and the barrier keeps it from seeing through this one.
    """
    return tokens


with_stored_gradient.defjvps(
    lambda change, *_: jnp.concatenate(jax.lax.optimization_barrier(jnp.array_split(change, 2)))
)


@jax.custom_jvp
def gelu(x: Elementwise) -> Elementwise:
    """The tanh approximation, from Section 2 of arXiv 1606.08415."""
    return 0.5 * x * (1 + jnp.tanh(x * (_SLOPE + _SLOPE * _BEND * x * x)))


@gelu.defjvp
def _gelu_jvp(
    primals: tuple[Elementwise], tangents: tuple[Elementwise]
) -> tuple[Elementwise, Elementwise]:
    # The gate is written as a sigmoid here, so that XLA computes it again in the backward pass.
    # That is faster than storing the tanh and reading it back.
    (x,), (tangent,) = primals, tangents
    gate = jax.nn.sigmoid(x * (2 * _SLOPE + 2 * _SLOPE * _BEND * x * x))
    steepness = 2 * _SLOPE + 6 * _SLOPE * _BEND * x * x
    return gelu(x), tangent * gate * (1 + x * (1 - gate) * steepness)
