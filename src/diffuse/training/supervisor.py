"""What happens between two updates of Kauldron's loop: logging, saving, evaluating, stopping."""

import contextlib
import dataclasses
import math
import time
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import jax
from kauldron import kd
from kauldron.checkpoints import checkpointer

from diffuse.errors import RunFailure
from diffuse.progress import Progress, say
from diffuse.runs import checkpoints, layout
from diffuse.training import processes, restoring
from diffuse.training.checkpointer import diverged
from diffuse.training.evaluator import OnRequest
from diffuse.training.pipeline import Batches
from diffuse.training.signals import Abandoned, Interrupted, Signals
from diffuse.training.step import MOST_SKIPPED_IN_A_ROW, SKIPPED

if TYPE_CHECKING:
    from diffuse.training.trainer import Trainer


class _Finished(BaseException):
    """Leaves Kauldron's loop, which would make one more update."""

    def __init__(self, state: kd.train.TrainState) -> None:
        self.state = state


class _Alarm:
    """Goes off once for each period, however many steps pass before it is answered."""

    def __init__(self, seconds: float | None) -> None:
        self._seconds = seconds or math.inf
        self.reset()

    def reset(self) -> None:
        self._due = time.monotonic() + self._seconds

    def rings(self) -> bool:
        if time.monotonic() < self._due:
            return False
        self.reset()
        return True


class Supervisor:
    """Runs Kauldron's loop from `start`, and takes every decision in all processes at once.

    Args:
        notes: Stored with each checkpoint.
        checks: Called after each update. They raise if training must not go on.
    """

    def __init__(
        self,
        trainer: "Trainer",
        start: int,
        notes: Mapping[str, Any],
        progress: Progress,
        checks: Sequence[Callable[[], None]],
    ) -> None:
        self._trainer, self._start, self._notes = trainer, start, notes
        self._progress, self._checks = progress, [trainer.checkpointer.check_for_errors, *checks]
        self._signals, self._ballot = Signals(), processes.Ballot()
        self._save_alarm = _Alarm(60 * (trainer.checkpointer.save_interval_minutes or 0))
        self._log_alarm = _Alarm(trainer.log_metrics_seconds)
        self._saved, self._owes_save, self._has_logged, self._signal = start, False, False, 0
        self._skipped = 0
        self._loss, self._aux = math.nan, None
        self._timer: Any = None
        self._cleanup = contextlib.ExitStack()

    def run(self) -> tuple[kd.train.TrainState, Any]:
        """Returns the last state, and the values of the last update."""
        # Kauldron's loop evaluates before it saves, and ends without a save. So it gets stand-ins
        # for its checkpointer and evaluators, and offers every update to the writer.
        loop = self._trainer.replace(
            stop_after_steps=None,
            log_metrics_every=1,
            checkpointer=_Start(step=self._start, begin=self._begin),
            evals={"supervisor": _Hook(call=self._between_updates)},
            writer=self._trainer.writer.replace(listener=self),
        )
        with self._signals, self._cleanup:
            self._cleanup.callback(self._trainer.checkpointer.close)
            try:
                kd.train.Trainer.train(loop)
            except _Finished as finished:
                return finished.state, self._aux
        raise AssertionError("The loop ended before the last step.")

    def after_update(self, step: int, aux: Any) -> bool:
        """Says whether the update is logged. It does not wait for it."""
        self._aux = aux
        for check in self._checks:
            check()
        is_first = processes.is_first()
        self._signal, save, log = self._ballot.vote(
            self._signals.received,
            is_first and self._save_alarm.rings(),
            is_first and self._log_alarm.rings(),
        )
        self._owes_save |= bool(save) or self._trainer.checkpointer.should_save(step)
        is_due = step % self._trainer.log_metrics_every == 0 or step in (1, self._trainer.last_step)
        self._has_logged = is_due or bool(log)
        return self._has_logged

    def note_loss(self, loss: float) -> None:
        self._loss = loss
        self._log_alarm.reset()

    def _begin(self, state: Any, timer: Any, batches: Any) -> tuple[Any, Any, Any]:
        if self._start:
            folder = layout.checkpoint_folder(self._trainer.checkpointer.run, self._start)
            state = restoring.read(folder, state, donate=True)
            seconds = checkpoints.contents(folder).get("seconds", 0.0)
            timer = dataclasses.replace(timer, _global_total_time=seconds)
            self._skipped = int(state.collections[SKIPPED]["total"])
        if isinstance(batches, Batches):
            batches.seek(self._start)
            self._cleanup.callback(batches.close)
        self._timer = timer
        return state, timer, batches

    def _between_updates(self, step: int, state: kd.train.TrainState) -> None:
        if step > self._start:
            self._progress.update(step, f"loss {self._loss:.4f}" * math.isfinite(self._loss))
            if jax.process_count() == 1:  # There is no vote to wait for.
                self._signal = self._signals.received
        is_last = step >= self._trainer.last_step
        due = self._trainer.evaluators_due(step)
        if not (self._has_logged or self._owes_save or self._signal or due or is_last):
            return
        # While updates are skipped, a save would only push a better checkpoint out.
        is_skipping = self._check_skipped(step, state)
        if is_last or self._signal or (self._owes_save and not is_skipping):
            self._save(step, state)
        if due and not self._signal:
            self._evaluate(due, step, state)
        if self._signal or is_last:
            self._save(step, state)
            processes.together(self._trainer.checkpointer.wait_until_finished)
            raise Interrupted(self._signal, step) if self._signal else _Finished(state)

    def _check_skipped(self, step: int, state: kd.train.TrainState) -> bool:
        with jax.transfer_guard("allow"):
            counts = {name: int(count) for name, count in state.collections[SKIPPED].items()}
        if counts["in_a_row"] >= MOST_SKIPPED_IN_A_ROW:
            raise RunFailure(
                diverged(
                    f"the loss or its gradient was not finite for {MOST_SKIPPED_IN_A_ROW} updates "
                    f"in a row, from step {step - counts['in_a_row'] + 1} on"
                )
            )
        if counts["total"] != self._skipped:
            say(
                f"warning: Updates skipped by step {step}, for a loss or gradient that was not "
                f"finite: {counts['total']}."
            )
        self._skipped = counts["total"]
        return counts["in_a_row"] > 0

    def _save(self, step: int, state: kd.train.TrainState) -> None:
        if step > self._saved:
            notes = {**self._notes, "seconds": self._timer._global_total_time}
            self._trainer.checkpointer.save(state, step=step, notes=notes)
        self._saved, self._owes_save = step, False
        self._save_alarm.reset()

    def _evaluate(self, evaluators: list[Any], step: int, state: kd.train.TrainState) -> None:
        if jax.process_count() > 1:  # No process may leave the others in the middle.
            for evaluator in evaluators:
                evaluator.evaluate(state, step)
            return
        try:
            with self._signals.abandoning():
                for evaluator in evaluators:
                    evaluator.evaluate(state, step)
        except Abandoned:  # A resumed run starts with what is missing.
            self._signal = self._signals.received
        except Exception:
            self._save(step, state)
            raise


@dataclasses.dataclass(frozen=True, eq=True, kw_only=True)
class _Start(checkpointer.NoopCheckpointer):
    step: int
    begin: Callable[..., tuple[Any, Any, Any]]

    @property
    def latest_step(self) -> int | None:
        return self.step or None

    def restore(self, state: Any, **options: Any) -> Any:
        return self.begin(*state)


class _Hook(kd.evals.EvaluatorBase):
    call: Callable[[int, kd.train.TrainState], None]
    run: Any = OnRequest()

    def maybe_eval(self, *, step: int, state: kd.train.TrainState) -> None:
        self.call(step, state)
