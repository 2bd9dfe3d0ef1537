"""Notices updates that were not finite, and ends a run that makes no others."""

from kauldron import kd

from diffuse.errors import RunFailure
from diffuse.progress import say
from diffuse.training.step import MOST_SKIPPED_IN_A_ROW, SKIPPED


class SkippedUpdates:
    def __init__(self, state: kd.train.TrainState) -> None:
        self._reported = int(state.collections[SKIPPED]["total"])

    def check(self, state: kd.train.TrainState, step: int) -> bool:
        """Says whether the last update was skipped. It waits for the devices."""
        total, in_a_row = (int(state.collections[SKIPPED][name]) for name in ("total", "in_a_row"))
        if in_a_row >= MOST_SKIPPED_IN_A_ROW:
            raise RunFailure(
                diverged(
                    f"the loss or its gradient was not finite for {MOST_SKIPPED_IN_A_ROW} updates "
                    f"in a row, from step {step - in_a_row + 1} on"
                )
            )
        if total != self._reported:
            say(
                f"warning: Updates skipped by step {step}, for a loss or gradient that was not "
                f"finite: {total}."
            )
        self._reported = total
        return in_a_row > 0


def diverged(what: str) -> str:
    return (
        f"Training diverged: {what}. No checkpoint holds such values. The likely causes are too "
        "high a learning rate (lower aux.learning_rate, or clip the gradients), bfloat16 (set "
        "model.network.dtype=float32), and values in the data that are not finite. To go on from "
        "the last checkpoint with a change, add --accept_changes."
    )
