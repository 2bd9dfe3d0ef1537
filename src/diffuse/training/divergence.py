"""The guard against NaN: the step skips updates that are not finite, and the host reports them."""

import jax
import jax.numpy as jnp
import numpy as np
from kauldron import kd

from diffuse.errors import RunFailure
from diffuse.utils.progress import warn
from diffuse.utils.trees import Params

SKIPPED = "skipped_updates"
"""The collection that counts skipped updates: `total`, `in_a_row`, and by `causes`."""
CAUSES = ("loss", "gradient", "update")
"""What may not be finite. A skipped update counts for the first."""
MOST_SKIPPED_IN_A_ROW = 5

_RATE = "too high a learning rate (lower aux.learning_rate, or clip the gradients)"
_BFLOAT16 = "bfloat16 (set model.network.dtype=float32)"
_LIKELY = {
    "loss": f"The likely causes are {_RATE}, {_BFLOAT16}, and values in the data that are not "
    "finite.",
    "gradient": "The loss itself was finite. The likely causes are a root, logarithm or norm taken "
    f"at 0, {_BFLOAT16}, and {_RATE}.",
    "update": "The loss and its gradient were finite, so the fault lies in the optimiser: look at "
    "its settings, its schedule and its state.",
}


def none_skipped() -> Params:
    zero = jnp.int32(0)
    return {"total": zero, "in_a_row": zero, "causes": jnp.zeros(len(CAUSES), int)}


def guard(
    skipped: Params, loss: jax.Array, grad_norm: jax.Array, update_norm: jax.Array
) -> tuple[jax.Array, Params]:
    """Within the step, returns whether to keep this update, and the new counts."""
    is_bad = ~jnp.isfinite(jnp.stack([loss, grad_norm, update_norm]))
    # The host looks only when it logs or saves. Until then, a run that has diverged stays so.
    is_kept = ~is_bad.any() & (skipped["in_a_row"] < MOST_SKIPPED_IN_A_ROW)
    return is_kept, {
        "total": skipped["total"] + ~is_kept,
        "in_a_row": jnp.where(is_kept, 0, skipped["in_a_row"] + 1),
        "causes": skipped["causes"] + (is_bad & (is_bad.cumsum() == 1)),
    }


class SkippedUpdates:
    """On the host, warns of skipped updates, and ends a run that makes no others."""

    def __init__(self, state: kd.train.TrainState) -> None:
        self._reported = np.array(state.collections[SKIPPED]["causes"])

    def check(self, state: kd.train.TrainState, step: int) -> bool:
        """Says whether the last update was skipped. It waits for the devices."""
        skipped = jax.device_get(state.collections[SKIPPED])
        counts, in_a_row = skipped["causes"] - self._reported, int(skipped["in_a_row"])
        cause = CAUSES[counts.argmax()]
        if in_a_row >= MOST_SKIPPED_IN_A_ROW:
            what = (
                f"the {cause} was not finite for {MOST_SKIPPED_IN_A_ROW} updates in a row, from "
                f"step {step - in_a_row + 1} on"
            )
            raise RunFailure(diverged(what, cause))
        if counts.any():
            causes = " or ".join(name for name, count in zip(CAUSES, counts, strict=True) if count)
            warn(
                f"Updates skipped by step {step}: {skipped['total']}. In the latest, the "
                f"{causes} was not finite."
            )
        self._reported += counts
        return in_a_row > 0


def diverged(what: str, cause: str) -> str:
    return (
        f"Training diverged: {what}. No checkpoint holds such values. {_LIKELY[cause]} To go on "
        "from the last checkpoint with a change, add --accept_changes."
    )
