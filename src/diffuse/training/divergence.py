"""Notices updates that were not finite, and ends a run that makes no others."""

import jax
import numpy as np
from kauldron import kd

from diffuse.errors import RunFailure
from diffuse.training.step import CAUSES, MOST_SKIPPED_IN_A_ROW, SKIPPED
from diffuse.utils.progress import warn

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


class SkippedUpdates:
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
