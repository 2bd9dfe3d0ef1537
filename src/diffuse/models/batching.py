"""Runs a compiled program over many examples, a batch at a time, on all of the devices."""

import functools
import math
from collections.abc import Callable, Iterator

import jax
import numpy as np
from jaxtyping import PyTree

from diffuse import memory
from diffuse.errors import UserError
from diffuse.models.description import Description
from diffuse.nn import mesh

IMAGES_PER_DEVICE = 32


def check(num: int, seed: int, batch_size: int | None) -> None:
    if num < 1 or (batch_size is not None and batch_size < 1):
        raise UserError("The number of images and the batch size must each be at least 1.")
    if not 0 <= seed < 2**32:
        raise UserError(f"The seed must be from 0 to {2**32 - 1}, not {seed}.")


def run(
    program: jax.stages.Wrapped,
    settings: tuple[Description, *tuple[object, ...]],
    weights: tuple[PyTree, ...],
    inputs_at: Callable[[np.ndarray], tuple[PyTree, ...]],
    num: int,
    seed: int,
    batch_size: int | None,
    share: tuple[int, int] = (0, 1),
) -> Iterator[tuple[jax.Array, np.ndarray]]:
    """Yields `program(*settings, *weights, seed, rows, *inputs_at(rows))`, with those rows.

    `share=(i, n)` yields only every n-th batch from the i-th on, for one of n processes.
    """
    devices = jax.local_devices()
    split = mesh.by_example()
    weights = jax.device_put(weights, split.update(spec=jax.P()))
    size = min(batch_size or IMAGES_PER_DEVICE * len(devices), -(-num // share[1]))
    size += -size % len(devices)
    drawing = f"Drawing {size:,} images at once", "Lower the batch size (--batch_size)."
    memory.require(4 * size // len(devices) * math.prod(settings[0].shape), *drawing)
    for start in range(share[0] * size, num, share[1] * size):
        # The last batch is padded, so that one compilation serves them all.
        rows = np.minimum(np.arange(start, start + size), num - 1).astype(np.uint32)
        inputs = jax.device_put((rows, *inputs_at(rows)), split)
        arguments = *settings, *weights, np.uint32(seed), *inputs
        if start == share[0] * size:
            memory.check(program.trace(*arguments), *drawing)
        yield program(*arguments)[: num - start], rows[: num - start]


def per_row(
    draw: Callable[[jax.Array], jax.Array], seed: jax.Array, rows: jax.Array, turn: jax.Array | int
) -> jax.Array:
    """Draws for each row from a key that the seed, the row and the turn alone decide."""
    keys = jax.vmap(functools.partial(jax.random.fold_in, jax.random.key(seed)))(rows)
    return jax.vmap(lambda key: draw(jax.random.fold_in(key, turn)))(keys)
