"""Evaluates a run's checkpoints, beside its trainer or after it."""

import contextlib
import time
from typing import TYPE_CHECKING, Any

from etils import epath

from diffuse import files
from diffuse.config import changes
from diffuse.errors import RunFailure, UserError, suggest
from diffuse.progress import say
from diffuse.runs import checksums, layout, ownership, record, retention
from diffuse.training import processes, restoring, resuming
from diffuse.training.evaluator import Evaluator
from diffuse.training.step import SKIPPED

if TYPE_CHECKING:
    from diffuse.training.trainer import Trainer

_SECONDS_BETWEEN_LOOKS = 1.0
_SECONDS_BETWEEN_REMOTE_LOOKS = 5.0


def watch(trainer: "Trainer", names: list[str], all_checkpoints: bool = False) -> dict[str, Any]:
    """Returns each evaluator's result on the last checkpoint."""
    evaluators = _checked_evaluators(trainer, names)
    config = None if trainer.raw_cfg is None else changes.as_json(trainer.raw_cfg)
    with trainer.writer.session(config, "eval"):
        return _follow(trainer, evaluators, all_checkpoints)


def _follow(trainer: "Trainer", evaluators: list[Any], all_checkpoints: bool) -> dict[str, Any]:
    run = trainer.checkpointer.run
    queue = _Queue(run, all_checkpoints)
    results: dict[int, dict[str, Any]] = {}
    has_waited = False
    while True:
        # In this order, so that a checkpoint saved just before the trainer exits is not missed.
        is_training, step = processes.on_first(lambda: (ownership.is_held(run), queue.next()))
        if step is not None:
            if (found := _evaluate(trainer, evaluators, step)) is None:
                queue.pass_over(step)
            else:
                results[step] = found
        elif is_training:
            if not has_waited:
                say("Waiting for the trainer's next checkpoints.")
            has_waited = True
            is_remote = files.is_remote(run)
            time.sleep(_SECONDS_BETWEEN_REMOTE_LOOKS if is_remote else _SECONDS_BETWEEN_LOOKS)
        elif not results:
            raise UserError(
                f"{run} has no checkpoint that is whole, and no trainer is running. Train it first."
            )
        else:
            length = (record.read_config(run) or {}).get("num_train_steps") or 0
            if has_waited and (saved := trainer.saved_step) < length:
                say(
                    f"note: The trainer has ended. Its last checkpoint is step {saved} of {length}."
                )
            return results[max(results)]


class _Queue:
    """Gives each checkpoint once, and again only if it has been written anew."""

    def __init__(self, run: epath.Path, all_checkpoints: bool) -> None:
        self._run, self._takes_all = run, all_checkpoints
        self._given: dict[int, bytes] = {}
        self._unusable: set[int] = set()

    def next(self) -> int | None:
        steps = layout.checkpoint_steps(self._run)
        for step in steps if self._takes_all else reversed(steps):
            identity = checksums.identity(layout.checkpoint_folder(self._run, step))
            if self._given.get(step) != identity:
                self._given[step] = identity
                self._unusable.discard(step)
                return step
            if not self._takes_all and step not in self._unusable:
                break
        return None

    def pass_over(self, step: int) -> None:
        self._unusable.add(step)


def _checked_evaluators(trainer: "Trainer", names: list[str]) -> list[Any]:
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
    return evaluators


def _evaluate(trainer: "Trainer", evaluators: list[Any], step: int) -> dict[str, Any] | None:
    """Returns None if the checkpoint is gone or damaged."""
    run, results, failure = trainer.checkpointer.run, {}, None
    with contextlib.ExitStack() as stack:
        if trainer.checkpointer.keep_best and run == trainer.workdir and processes.is_first():
            owner = "_".join(evaluator.name for evaluator in evaluators)
            stack.enter_context(retention.claimed(run, step, owner))
        state = None
        if not processes.on_first(lambda: all(_is_recorded(e, step) for e in evaluators)):
            state = _read(trainer, evaluators, step)
            if state is None:
                return None
        for evaluator in evaluators:
            try:
                results[evaluator.name] = evaluator.evaluate(state, step)
            except (UserError, RunFailure) as error:  # The others still get their turn.
                failure = failure or type(error)(f"{evaluator.name}, at step {step}: {error}")
    if failure:
        raise failure
    return results


def _is_recorded(evaluator: Any, step: int) -> bool:
    return isinstance(evaluator, Evaluator) and evaluator.recorded(step) is not None


def _read(trainer: "Trainer", evaluators: list[Any], step: int) -> Any:
    folder = layout.checkpoint_folder(trainer.checkpointer.run, step)
    like = trainer.state_shapes
    like = like.replace(collections={k: v for k, v in like.collections.items() if k != SKIPPED})
    if all(evaluator.discard_opt for evaluator in evaluators):
        like = like.replace(opt_state=None)
    # A trainer may remove it at any moment, and Orbax and TensorStore then raise many types.
    if not (damage := processes.on_first(lambda: checksums.damage(folder))):
        try:
            return restoring.read(folder, like)
        except Exception:
            if not (damage := checksums.damage(folder)):
                raise
    cause = f"is damaged ({damage})" if folder.exists() else "has been removed"
    say(f"warning: The checkpoint of step {step} {cause}, so it is passed over.")
    return None
