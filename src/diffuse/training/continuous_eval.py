"""Evaluates a run's checkpoints, beside its trainer or after it."""

import contextlib
import logging
import time
from typing import TYPE_CHECKING, Any

import jax
from etils import epath
from kauldron import kd

from diffuse.errors import Checked, RunFailure, UserError, brief, suggest
from diffuse.runs import checkpoints, descriptions, locking, modules, record
from diffuse.training import checkpointer, hosts
from diffuse.training.evaluators.base import Evaluator
from diffuse.training.step import SKIPPED
from diffuse.utils import files
from diffuse.utils.progress import say, warn

if TYPE_CHECKING:
    from diffuse.training.trainer import Trainer

Results = dict[str, Any]
"""What each evaluator returned, by its name."""
_POLL_SECONDS = 1.0
_REMOTE_POLL_SECONDS = 5.0


def watch(trainer: "Trainer", names: list[str], all_checkpoints: bool = False) -> Results:
    """Returns each evaluator's result on the last checkpoint."""
    evaluators = _checked_evaluators(trainer, names)
    failures: list[Exception] = []
    with trainer.writer.session(trainer.config, "eval"):
        results = _follow(trainer, evaluators, all_checkpoints, failures)
    if len(failures) == 1:
        raise failures[0]
    if failures:
        kind = UserError if all(isinstance(error, UserError) for error in failures) else RunFailure
        raise kind(f"{len(failures)} evaluations failed. The first: {failures[0]}")
    return results


def _follow(
    trainer: "Trainer",
    evaluators: list[kd.evals.EvaluatorBase],
    all_checkpoints: bool,
    failures: list[Exception],
) -> Results:
    run = trainer.checkpointer.run
    queue = _Queue(run, all_checkpoints)
    results: dict[int, Results] = {}
    has_waited = False
    while True:
        # In this order, so that a checkpoint saved just before the trainer exits is not missed.
        is_training, step = hosts.on_first(lambda: (locking.is_held(run), queue.next()))
        if step is not None:
            if (found := _evaluate(trainer, evaluators, step, failures)) is None:
                queue.skip(step)
            else:
                results[step] = found
        elif is_training:
            if not has_waited:
                say("Waiting for the trainer's next checkpoints.")
            has_waited = True
            is_remote = files.is_remote(run)
            time.sleep(_REMOTE_POLL_SECONDS if is_remote else _POLL_SECONDS)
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
    """Yields each checkpoint's step once, and again only if it has been written anew."""

    def __init__(self, run: epath.Path, all_checkpoints: bool) -> None:
        self._run, self._takes_all = run, all_checkpoints
        self._given: dict[int, bytes] = {}
        self._unusable: set[int] = set()

    def next(self) -> int | None:
        steps = checkpoints.checkpoint_steps(self._run)
        for step in steps if self._takes_all else reversed(steps):
            identity = checkpoints.identity(checkpoints.checkpoint_folder(self._run, step))
            if self._given.get(step) != identity:
                self._given[step] = identity
                self._unusable.discard(step)
                return step
            if not self._takes_all and step not in self._unusable:
                break
        return None

    def skip(self, step: int) -> None:
        self._unusable.add(step)


def _checked_evaluators(trainer: "Trainer", names: list[str]) -> list[kd.evals.EvaluatorBase]:
    for name in names:
        if name not in trainer.evals:
            raise UserError(f"There is no evaluator {name!r}. {suggest(name, trainer.evals)}")
    run = trainer.checkpointer.run
    if record.read(run) is None and not locking.is_held(run):
        raise UserError(f"There is no run in {run}. Train it first, or set --workdir.")
    trainer.check_evaluation()
    evaluators = [trainer.evals[name] for name in names]
    for evaluator in evaluators:
        if isinstance(evaluator, Checked):
            evaluator.check()
    return evaluators


def _evaluate(
    trainer: "Trainer",
    evaluators: list[kd.evals.EvaluatorBase],
    step: int,
    failures: list[Exception],
) -> Results | None:
    """Returns None if the checkpoint cannot be used. Evaluators' errors go to `failures`."""
    run, results = trainer.checkpointer.run, {}
    if hosts.on_first(lambda: _is_another_model(trainer, step)):
        warn(f"Step {step} was trained as another model, so it is skipped.")
        return None
    with contextlib.ExitStack() as stack:
        if trainer.checkpointer.keep_best and run == trainer.workdir and hosts.is_first():
            owner = "_".join(evaluator.name for evaluator in evaluators)
            stack.enter_context(checkpoints.claimed(run, step, owner))
        state = None
        if not hosts.on_first(lambda: all(_is_recorded(e, step) for e in evaluators)):
            state = _read(trainer, evaluators, step)
            if state is None:
                return None
        for evaluator in evaluators:
            try:
                results[evaluator.name] = evaluator.evaluate(state, step)
            except Exception as error:  # Other evaluators and checkpoints are still evaluated.
                if not isinstance(error, UserError | RunFailure) and jax.process_count() > 1:
                    raise  # The other processes may not have met it, and would wait for this one.
                logging.getLogger(__name__).debug("An evaluator failed.", exc_info=True)
                kind = UserError if isinstance(error, UserError) else RunFailure
                failures.append(kind(f"{evaluator.name}, at step {step}: {brief(error)}"))
                failures[-1].__cause__ = error
                if trainer.saved_step > step or locking.is_held(run) or len(failures) > 1:
                    warn(str(failures[-1]))
    return results


def _is_another_model(trainer: "Trainer", step: int) -> bool:
    """A run may have changed its model on the way, with `accept_changes`."""
    run, model = trainer.checkpointer.run, trainer.task.to_json()
    if model is None or descriptions.folder(run, step) == descriptions.folder(run, 0) == run:
        return False
    code = modules.needed(modules.named_in(model))
    return not descriptions.agree(descriptions.folder(run, step), model, code)


def _is_recorded(evaluator: kd.evals.EvaluatorBase, step: int) -> bool:
    return isinstance(evaluator, Evaluator) and evaluator.recorded(step) is not None


def _read(
    trainer: "Trainer", evaluators: list[kd.evals.EvaluatorBase], step: int
) -> kd.train.TrainState | None:
    folder = checkpoints.checkpoint_folder(trainer.checkpointer.run, step)
    like = trainer.state_shapes
    like = like.replace(collections={k: v for k, v in like.collections.items() if k != SKIPPED})
    if all(evaluator.discard_opt for evaluator in evaluators):
        like = like.replace(opt_state=None)
    # A trainer may remove it at any moment, and Orbax and TensorStore then raise many types.
    if not (damage := hosts.on_first(lambda: checkpoints.damage(folder))):
        try:
            return checkpointer.read_state(folder, like)
        except Exception:
            if not (damage := checkpoints.damage(folder)):
                raise
    cause = f"is damaged ({damage})" if folder.exists() else "has been removed"
    warn(f"The checkpoint of step {step} {cause}, so it is skipped.")
    return None
