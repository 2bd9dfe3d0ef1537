"""Token dropping: in training, a random part of the tokens skips a run of blocks.

They rejoin unchanged, as in TREAD (arXiv 2501.04765), so there are no weights to add. Those that
stay are spread over the grid, as in SPRINT (arXiv 2510.21986).
"""

import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Integer, PRNGKeyArray

from diffuse.nn.layers import Tokens
from diffuse.nn.transformer import BlockInputs

Kept = Integer[Array, "batch kept"]
"""The indices of the patches that each example keeps."""


def choose(key: PRNGKeyArray, batch: int, grid: Sequence[int], dropout: float) -> Kept:
    """Keeps one patch from each of equal runs along a Z-order curve.

    For a dropout of 0.75 on a grid with even sides, that is one from each 2×2 group.
    """
    count = math.prod(grid)
    starts = np.linspace(0, count, max(round(count * (1 - dropout)), 1) + 1).round().astype(int)
    places = jax.random.randint(key, (batch, len(starts) - 1), starts[:-1], starts[1:])
    return jnp.asarray(_z_order(grid))[places]


def _z_order(grid: Sequence[int]) -> np.ndarray:
    positions = np.indices(grid).reshape(len(grid), -1)
    bits = [axis >> bit & 1 for bit in range(max(grid).bit_length()) for axis in positions[::-1]]
    return np.lexsort(bits)


def on_kept(
    run: Callable[[Tokens, BlockInputs], list[Tokens]],
    tokens: Tokens,
    inputs: BlockInputs,
    kept: Kept,
    prefix: int,
) -> list[Tokens]:
    """Runs blocks on the first `prefix` tokens and the kept patches, and returns all after each."""
    always = np.tile(np.arange(prefix), (len(kept), 1))
    indices = jnp.concatenate([always, kept + prefix], axis=1)
    if inputs.rope is not None:
        inputs = inputs._replace(rope=inputs.rope[0, indices])
    outputs = run(_take(tokens, indices), inputs)
    return [_put(tokens, indices, each) for each in outputs]


# Under `vmap` the batch is an axis of its own, so no example's tokens leave their device.
@jax.vmap
def _take(tokens: jax.Array, indices: jax.Array) -> jax.Array:
    return tokens.at[indices].get(mode="promise_in_bounds", unique_indices=True)


@jax.vmap
def _put(tokens: jax.Array, indices: jax.Array, values: jax.Array) -> jax.Array:
    return tokens.at[indices].set(values, mode="promise_in_bounds", unique_indices=True)
