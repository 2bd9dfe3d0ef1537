"""Muon's orthogonalisation of updates, by a few Newton-Schulz iterations."""

import collections
import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from diffuse.utils.trees import Params

_Stack = Float[Array, "matrices rows columns"]
_A, _B, _C = 3.4445, -4.7750, 2.0315
_EPSILON = 1e-8


def orthogonalised(updates: Params, turbo: bool, dtype: jnp.dtype) -> Params:
    """An array is a matrix whose columns are its last axis. Equal shapes go as one batch."""
    leaves, structure = jax.tree.flatten(updates)
    by_shape = collections.defaultdict(list)
    for index, leaf in enumerate(leaves):
        by_shape[leaf.shape].append(index)
    for shape, indices in by_shape.items():
        stack = jnp.stack([leaves[index].reshape(-1, shape[-1]) for index in indices])
        is_tall = stack.shape[1] > stack.shape[2]
        stack = _of_wide(stack.mT, turbo, dtype).mT if is_tall else _of_wide(stack, turbo, dtype)
        for index, matrix in zip(indices, stack, strict=True):
            leaves[index] = matrix.reshape(shape).astype(leaves[index].dtype)
    return jax.tree.unflatten(structure, leaves)


def _of_wide(x: _Stack, turbo: bool, dtype: jnp.dtype) -> _Stack:
    steps = 3 if turbo else 5
    if not turbo:
        x /= jnp.linalg.norm(x, axis=(1, 2), keepdims=True) + _EPSILON
    x = x.astype(dtype)
    # Iterating on the Gram matrix alone is cheaper for a wide one, but unstable in fewer bits,
    # and an accelerator's float32 matmuls have fewer.
    is_exact = dtype == jnp.float32 and jax.default_backend() == "cpu"
    if is_exact and x.shape[2] >= 2 * x.shape[1]:
        return _iterated(x, steps, rescale=turbo)
    for step in range(steps):
        x = _iterated(x, 1, rescale=turbo and not step)
    return x


def _iterated(x: _Stack, steps: int, rescale: bool) -> _Stack:
    """Applies x ← (a + b·G + c·G²)·x, where G = x·xᵀ, and multiplies by x only once.

    `rescale` first bounds the singular values by 1, as in Turbo-Muon (arXiv 2512.04632).
    """
    gram, factors = x @ x.mT, list[jax.Array]()
    if rescale:
        scale = jax.lax.rsqrt(jnp.maximum(abs(gram).sum(axis=2, keepdims=True), _EPSILON))
        x, gram = x * scale, gram * scale * scale.mT
    for _ in range(steps):
        factor = _A * jnp.eye(x.shape[1], dtype=x.dtype) + _B * gram + _C * (gram @ gram)
        factors.insert(0, factor)
        gram = factor @ gram @ factor
    return functools.reduce(jnp.matmul, factors) @ x
