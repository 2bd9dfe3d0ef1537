"""What a sweep's point still has to do."""

import dataclasses
from collections.abc import Sequence

from etils import epath

from diffuse.runs import layout
from diffuse.runs.trials import Trial


@dataclasses.dataclass
class Plan:
    """A checked point.

    Attributes:
        arguments: The launcher's, less those that say whether to train or evaluate.
        steps: The length of its training.
        weights: The folder of its checkpoints.
        trains: Whether this command trains it.
        evaluation: The further arguments that evaluate it, if this command does.
        has_loose_ends: Whether the trainer has work at the saved step: a config that has changed
            in fields that may, or an evaluation that was cut short.
        is_cleared: Whether it has finished, and its checkpoints have been deleted since.
        is_evaluated: Whether the saved step has every result that was asked for.
    """

    trial: Trial
    arguments: list[str]
    steps: int
    weights: epath.Path
    trains: bool = True
    evaluation: Sequence[str] = ()
    has_loose_ends: bool = False
    is_cleared: bool = False
    is_evaluated: bool = False

    @property
    def saved_step(self) -> int:
        return self.steps if self.is_cleared else layout.saved_step(self.weights)

    @property
    def resting_status(self) -> str:
        is_borrowed = self.weights != self.trial.folder
        return "done" if is_borrowed or self.saved_step >= self.steps else "paused"

    def stages(self, stop_at: int | None) -> list[list[str]]:
        """Returns the launcher's arguments for each thing left to do up to a step."""
        if self.is_cleared:  # Training it anew would erase its scores.
            return []
        saved, last = self.saved_step, min(stop_at or self.steps, self.steps)
        stages = []
        if self.trains and (saved < last or (saved == last and self.has_loose_ends)):
            stages.append(self.arguments + [f"--stop_at={last}"] * (last < self.steps))
        if self.evaluation and (stages or not self.is_evaluated):
            stages.append([*self.arguments, *self.evaluation])
        return stages

    def note_success(self) -> None:
        self.has_loose_ends, self.is_evaluated = False, True
        self.trial.status = self.resting_status
