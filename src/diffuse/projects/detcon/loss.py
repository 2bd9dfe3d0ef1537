"""DetCon's contrastive loss."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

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
    """Asks each prediction to pick out its own mask in the other view, among all of the batch's.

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
    """Returns each image's loss, and the share of masks in both views that were picked out."""
    predictions = [_unit(prediction) / temperature for prediction in predictions]
    targets = [_unit(jax.lax.stop_gradient(target)) for target in targets]
    same_image = jnp.eye(len(ids[0]), dtype=bool)[:, None, :, None]
    losses, hits, total = jnp.zeros(len(ids[0])), jnp.zeros(()), jnp.zeros(())
    for own, other in ((0, 1), (1, 0)):
        twins, positives = (ids[own][:, :, None] == ids[view][:, None] for view in (own, other))
        across, within = (
            jnp.einsum("amd,bnd->ambn", predictions[own], targets[view]) for view in (other, own)
        )
        within -= 1e9 * (same_image & twins[:, :, None])
        logits = jnp.concatenate([across, within], axis=-1).reshape(*ids[own].shape, -1)
        paired = jnp.einsum("amd,and->amn", predictions[own], targets[other])
        matching = (positives * paired).sum(-1) / jnp.maximum(positives.sum(-1), 1)
        weights = positives.any(-1) / twins.sum(-1)
        losses += (weights * (jax.nn.logsumexp(logits, axis=-1) - matching)).mean(-1)
        hits += (weights * (matching > logits.max(-1) - 1e-3)).sum()
        total += weights.sum()
    return losses, hits / jnp.maximum(total, 1)


def _unit(x: jax.Array) -> jax.Array:
    return x * jax.lax.rsqrt(jnp.maximum(jnp.square(x).sum(-1, keepdims=True), 1e-12))
