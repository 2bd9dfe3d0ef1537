"""DetCon's contrastive loss, and the pooling of features under masks that it compares."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from diffuse.nn.embeddings import patchify

Views = Sequence[jax.Array]
"""An array for each of the two views."""


def detcon_loss(
    prediction_1: jax.Array,
    prediction_2: jax.Array,
    target_1: jax.Array,
    target_2: jax.Array,
    mask_id_1: jax.Array,
    mask_id_2: jax.Array,
    temperature: float = 0.1,
) -> jax.Array:
    """InfoNCE over the batch's masks. A prediction's positive is its mask in the other view.

    Predictions and targets are (batch, masks, width), and ids (batch, masks). Sharded arrays
    stand for the global batch, so negatives come from every device. Targets get no gradient.
    """
    losses, _ = contrast(
        (prediction_1, prediction_2), (target_1, target_2), (mask_id_1, mask_id_2), temperature
    )
    return losses.mean()


def contrast(
    predictions: Views, targets: Views, ids: Views, temperature: float
) -> tuple[jax.Array, jax.Array]:
    """Returns each image's loss, and the fraction of masks whose positive ranks first."""
    predictions = [_l2_normalise(prediction) / temperature for prediction in predictions]
    targets = [_l2_normalise(jax.lax.stop_gradient(target)) for target in targets]
    same_image = jnp.eye(len(ids[0]), dtype=bool)[:, None, :, None]
    losses, hits, total = jnp.zeros(len(ids[0])), jnp.zeros(()), jnp.zeros(())
    for this, other in ((0, 1), (1, 0)):
        duplicates, positives = (
            ids[this][:, :, None] == ids[view][:, None] for view in (this, other)
        )
        across, within = (
            jnp.einsum("amd,bnd->ambn", predictions[this], targets[view]) for view in (other, this)
        )
        within -= 1e9 * (same_image & duplicates[:, :, None])
        logits = jnp.concatenate([across, within], axis=-1).reshape(*ids[this].shape, -1)
        paired = jnp.einsum("amd,and->amn", predictions[this], targets[other])
        matching = (positives * paired).sum(-1) / jnp.maximum(positives.sum(-1), 1)
        weights = positives.any(-1) / duplicates.sum(-1)
        losses += (weights * (jax.nn.logsumexp(logits, axis=-1) - matching)).mean(-1)
        hits += (weights * (matching > logits.max(-1) - 1e-3)).sum()
        total += weights.sum()
    return losses, hits / jnp.maximum(total, 1)


def _l2_normalise(x: jax.Array) -> jax.Array:
    return x * jax.lax.rsqrt(jnp.maximum(jnp.square(x).sum(-1, keepdims=True), 1e-12))


def majority_ids(masks: jax.Array, rows: int, columns: int) -> jax.Array:
    """Returns (batch, rows·columns): the commonest id in each cell, or the least of several."""
    batch, height, width = masks.shape
    side = max(-(-height // rows), -(-width // columns))
    masks = jax.image.resize(masks, (batch, rows * side, columns * side), "nearest")
    # Sorting counts the ids with no table of all that there might be.
    ids = patchify(masks[..., None], (side, side)).reshape(batch, rows * columns, -1).sort()
    index = jnp.arange(side**2)
    run_starts = jax.lax.cummax(jnp.where(ids != jnp.roll(ids, 1, -1), index, 0), axis=2)
    longest = (index - run_starts).argmax(-1, keepdims=True)
    return jnp.take_along_axis(ids, longest, axis=-1)[..., 0]


def sample_ids(key: jax.Array, cells: jax.Array, count: int) -> jax.Array:
    """Samples from each image's distinct ids, uniformly and with replacement."""
    sizes = (cells[:, :, None] == cells[:, None]).sum(-1)
    chosen = jax.random.categorical(key, -jnp.log(sizes)[:, None], shape=(len(cells), count))
    return jnp.take_along_axis(cells, chosen, axis=-1)


def pool(features: jax.Array, cells: jax.Array, ids: jax.Array) -> jax.Array:
    """Maps NHWC features to (batch, ids, channels): their mean over the cells of each id."""
    inside = ids[:, :, None] == cells[:, None]
    weights = inside / inside.sum(-1, keepdims=True)
    return weights @ features.reshape(len(features), -1, features.shape[-1])
