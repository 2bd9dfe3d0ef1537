"""Evaluates a run's checkpoints, beside its trainer or after it."""

import time
from typing import TYPE_CHECKING, Any

from diffuse.config import changes
from diffuse.errors import UserError, suggest
from diffuse.progress import say
from diffuse.runs import ownership, record
from diffuse.training import resuming

if TYPE_CHECKING:
    from diffuse.training.trainer import Trainer

_SECONDS_BETWEEN_LOOKS = 1.0


def watch(trainer: "Trainer", names: list[str]) -> dict[str, Any]:
    """Returns each evaluator's result on the last checkpoint."""
    for name in names:
        if name not in trainer.evals:
            raise UserError(f"There is no evaluator {name!r}. {suggest(name, trainer.evals)}")
    run = trainer.checkpointer.run
    if record.read(run) is None and not ownership.is_held(run):
        raise UserError(f"There is no run in {run}. Train it first, or set --workdir.")
    if trainer.raw_cfg is not None:
        resuming.check_evaluation(run, changes.as_json(trainer.raw_cfg))
    evaluators = [trainer.evals[name] for name in names]
    for evaluator in evaluators:
        if hasattr(evaluator, "check"):
            evaluator.check()
    like = trainer.state_shapes
    if all(evaluator.discard_opt for evaluator in evaluators):
        like = like.replace(opt_state=None)

    results, evaluated, has_waited = {}, 0, False
    while True:
        # Asked first, so that a checkpoint saved just before the trainer exits is not missed.
        is_training = ownership.is_held(run)
        step = trainer.saved_step
        if step > evaluated:
            state = trainer.checkpointer.read(like, step)
            results = {e.name: e.evaluate(state, step) for e in evaluators}
            evaluated = step
        elif is_training:
            if not has_waited:
                say("Waiting for the trainer's next checkpoints.")
            has_waited = True
            time.sleep(_SECONDS_BETWEEN_LOOKS)
        elif evaluated:
            return results
        else:
            raise UserError(f"{run} has no checkpoint, and no trainer is running. Train it first.")
