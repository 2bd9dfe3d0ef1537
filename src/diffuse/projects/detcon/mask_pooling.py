"""Averages a feature map under some of an image's masks."""

import jax
import jax.numpy as jnp

from diffuse.nn.layers import patchify


def majority_ids(masks: jax.Array, rows: int, columns: int) -> jax.Array:
    """Returns (batch, rows·columns): the commonest id in each cell, or the least of several."""
    batch, height, width = masks.shape
    side = max(-(-height // rows), -(-width // columns))
    masks = jax.image.resize(masks, (batch, rows * side, columns * side), "nearest")
    # Sorting counts the ids with no table of all that there might be.
    ids = patchify(masks[..., None], side).reshape(batch, rows * columns, -1).sort()
    places = jnp.arange(side**2)
    run_starts = jax.lax.cummax(jnp.where(ids != jnp.roll(ids, 1, -1), places, 0), axis=2)
    longest = (places - run_starts).argmax(-1, keepdims=True)
    return jnp.take_along_axis(ids, longest, axis=-1)[..., 0]


def sample_ids(key: jax.Array, cells: jax.Array, count: int) -> jax.Array:
    """Draws from each image's distinct ids, uniformly and with replacement."""
    sizes = (cells[:, :, None] == cells[:, None]).sum(-1)
    chosen = jax.random.categorical(key, -jnp.log(sizes)[:, None], shape=(len(cells), count))
    return jnp.take_along_axis(cells, chosen, axis=-1)


def pool(features: jax.Array, cells: jax.Array, ids: jax.Array) -> jax.Array:
    """Maps NHWC features to (batch, ids, channels): their mean over the cells of each id."""
    inside = ids[:, :, None] == cells[:, None]
    weights = inside / inside.sum(-1, keepdims=True)
    return weights @ features.reshape(len(features), -1, features.shape[-1])
