"""Runs a compiled program over many examples, a batch at a time, on all of the devices."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from diffuse.errors import UserError
from diffuse.models.description import Description
from diffuse.nn import mesh
from diffuse.utils import memory, runtime

IMAGES_PER_DEVICE = 32
_FEWEST_IN_A_LANE = 2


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
    part: tuple[int, int] = (0, 1),
) -> Iterator[tuple[jax.Array, np.ndarray]]:
    """Yields `program(*settings, *weights, seed, rows, *inputs_at(rows))`, with those rows.

    `part=(i, n)` yields only every n-th batch from the i-th on, for one of n processes.
    """
    devices = jax.local_devices()
    split = mesh.by_example()
    weights = jax.device_put(weights, split.update(spec=jax.P()))
    size = min(batch_size or IMAGES_PER_DEVICE * len(devices), -(-num // part[1]))
    size += -size % len(devices)
    task = f"Sampling {size:,} images at once", "Lower the batch size (--batch_size)."
    memory.require(4 * size // len(devices) * math.prod(settings[0].shape), *task)
    lanes = _lanes(size)
    for start in range(part[0] * size, num, part[1] * size):
        # The last batch is padded, so that one compilation serves them all.
        count, places = min(size, num - start), np.arange(size + -size % lanes)
        rows = (start + np.minimum(places, count - 1)).astype(np.uint32)
        parts = [
            (*weights, np.uint32(seed), *jax.device_put((lane, *inputs_at(lane)), split))
            for lane in np.split(rows, lanes)
        ]
        if start == part[0] * size:
            traced = program.trace(*settings, *parts[0])
            memory.check(traced, *task, at_once=lanes)
            # Compiling here keeps the caller's JAX settings, which other threads do not see.
            compiled = traced.lower().compile() if lanes > 1 else None
        found = _side_by_side(compiled, parts) if compiled else program(*settings, *parts[0])
        yield found[:count], rows[:count]


def _lanes(size: int) -> int:
    """Cores that each sample their own images beat cores that share every operation."""
    if not mesh.is_one_cpu() or jax.config.values["jax_disable_jit"]:
        return 1
    return max(min(runtime.usable_cores(), size // _FEWEST_IN_A_LANE), 1)


def _side_by_side(compiled: jax.stages.Compiled, parts: Sequence[tuple[PyTree, ...]]) -> jax.Array:
    """JAX runs one thread's calls in index, so each is started from a thread of its own."""
    with contextlib.ExitStack() as stack:
        threads = [stack.enter_context(futures.ThreadPoolExecutor(1)) for _ in parts]
        calls = [
            thread.submit(compiled, *part) for thread, part in zip(threads, parts, strict=True)
        ]
    return jnp.concatenate([call.result() for call in calls])


def per_row(
    sample: Callable[[jax.Array], jax.Array],
    seed: jax.Array,
    rows: jax.Array,
    index: jax.Array | int,
) -> jax.Array:
    """Samples for each row from a key that the seed, the row and the index alone decide."""
    keys = jax.vmap(functools.partial(jax.random.fold_in, jax.random.key(seed)))(rows)
    return jax.vmap(lambda key: sample(jax.random.fold_in(key, index)))(keys)
