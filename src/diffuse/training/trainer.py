"""The trainer, and its loop."""

import contextlib
from collections.abc import Callable, Sequence

import jax
from kauldron import kd
from kauldron.data import utils as data_utils
from kauldron.train.auxiliaries import AuxiliariesState

from diffuse.runs import checkpoints, descriptions, layout
from diffuse.training import continuous_eval, cost, hosts, precision, restoring, resuming, starting
from diffuse.training.base import TrainerBase
from diffuse.training.divergence import SkippedUpdates
from diffuse.training.encoding import Examples
from diffuse.training.evaluators.base import Evaluator
from diffuse.training.signals import Abandoned, Interrupted, Signals
from diffuse.training.timing import Alarm, Timer
from diffuse.utils.progress import Progress, say
from diffuse.utils.trees import Json


class Trainer(TrainerBase):
    """A `kd.train.Trainer` that makes exactly `num_train_steps` updates of a `tasks.Task`.

    Attributes:
        averages: Weight averages by name. The first is the one that is sampled and scored.
        accept_changes: Resumes even if the config, the user's modules or the data have changed.
        log_metrics_seconds: Also logs when the last row is this old.
        fsdp: Splits the weights, the averages and the optimiser's state among the devices.
        microbatches: Computes each update's gradient in this many parts, to save memory.
        bfloat16_products: Rounds the inputs of large float32 matrix products, for a CPU's 16-bit
            units. By default, a new generative run does where there are such units.
    """

    def train(
        self,
        *,
        command: Sequence[str] = (),
        show_progress: bool = False,
        on_start: Callable[[int], None] = lambda step: None,
    ) -> tuple[kd.train.TrainState, AuxiliariesState | None]:
        """Trains from the newest checkpoint on, and returns the last state and its logged values.

        At SIGTERM or Ctrl-C it saves, and raises `Interrupted`.

        Args:
            command: Recorded in `run.json`; by default the process's own.
            show_progress: Shows a progress display.
            on_start: Gets the step resumed from, once the run folder is this trainer's.
        """
        self.check()
        if hosts.on_first(lambda: self.saved_step) < self.last_step:
            hosts.together(lambda: cost.check_memory(self))
        with contextlib.ExitStack() as stack:
            start, check_still_ours = starting.take_folder(self, command, stack)
            on_start(start)
            stack.enter_context(self.writer.session(self.config, "train"))
            if start >= self.last_step:
                return self._finish_only(start), None
            progress = Progress("train", self.last_step, unit="steps", shown=show_progress)
            signals = Signals()
            for context in (progress, signals, contextlib.closing(self.checkpointer)):
                stack.enter_context(context)

            # Restore. From here on, `step` is the number of updates that `state` has had.
            state, timer = self._restored(start) if start else self._initialised()
            batches = stack.enter_context(contextlib.closing(self.train_ds.batches(start)))
            skipped, ballot = SkippedUpdates(state), hosts.Ballot()
            save_alarm = Alarm(60 * (self.checkpointer.save_interval_minutes or 0))
            log_alarm = Alarm(self.log_metrics_seconds)
            step = saved = int(state.step)
            aux, note, owes_save = None, "", False
            notes: Json = {
                "config": self.config,
                "data": self.data_record,
                "frozen": self.frozen_record,
                resuming.VALUES: self.live_values,
            }
            notes[precision.KEY] = self.bfloat16_products

            def save() -> None:
                nonlocal saved, owes_save
                if step > saved:
                    with timer.paused():
                        self.checkpointer.save(state, step=step, notes=notes | timer.notes())
                saved, owes_save = step, False
                save_alarm.reset()

            # The last trainer may have been stopped between a save and its pictures.
            signal = self._evaluate(self._due_at_start(step), state, step, signals)
            timer.restart()
            while step < self.last_step and not signal:
                # Step.
                has_summaries = bool(self.train_summaries) and not step % self.log_summaries_every
                before = aux
                state, aux = self._update(state, next(batches), has_summaries)
                # JAX would queue 32 updates, and a signal's save would wait for them all.
                jax.block_until_ready(before)
                if hosts.is_first():
                    self.profiler(step)
                step += 1
                timer.count_step()
                self.checkpointer.check_for_errors()
                check_still_ours()

                # All processes take each decision that depends on a clock or a signal together.
                signal, is_time_to_save, is_time_to_log = ballot.vote(
                    signals.received,
                    hosts.is_first() and save_alarm.rings(),
                    hosts.is_first() and log_alarm.rings(),
                )

                # Log. Until now, nothing has waited for this update.
                is_last = step == self.last_step
                logs = is_time_to_log or is_last or step == 1 or not step % self.log_metrics_every
                if logs or has_summaries:
                    loss = self.writer.write_update(step, aux, self.schedules, timer, has_summaries)
                    note = f"loss {loss:.4f}"
                    log_alarm.reset()
                progress.update(step, note)
                if jax.process_count() == 1:  # There is no vote to wait for.
                    signal = signals.received

                # Save. While updates are skipped, a save would only push a better checkpoint out.
                due = self.evaluators_due(step)
                owes_save |= bool(is_time_to_save) or self.checkpointer.should_save(step)
                if logs or owes_save or signal or due:
                    is_skipping = skipped.check(state, step)
                    if is_last or (owes_save and not is_skipping):
                        save()

                # Evaluate.
                if due and not signal:
                    try:
                        with timer.paused():
                            signal = self._evaluate(due, state, step, signals)
                    except Exception:
                        save()
                        raise

            save()
            hosts.together(self.checkpointer.wait_until_finished)
            if signal:
                raise Interrupted(signal, step)
            return state, aux

    def continuous_eval(
        self, names: str | Sequence[str], *, all_checkpoints: bool = False
    ) -> continuous_eval.Results:
        """Evaluates the newest checkpoint, and each later one for as long as a trainer runs."""
        chosen = [names] if isinstance(names, str) else list(names)
        return continuous_eval.watch(self, chosen, all_checkpoints)

    def _initialised(self) -> tuple[kd.train.TrainState, Timer]:
        state, spec = self.init_state(), self.train_ds.element_spec
        self.writer.write_config(self.raw_cfg)
        self.writer.write_element_spec(
            0, data_utils.get_global_elem_spec(spec, self.sharding.batch)
        )
        self.exporter.export(model=self.model, state=state, element_spec=spec, is_training=True)
        return state, Timer(self.train_ds.batch_size)

    def _restored(self, step: int) -> tuple[kd.train.TrainState, Timer]:
        folder = layout.checkpoint_folder(self.workdir, step)
        timer = Timer(self.train_ds.batch_size, checkpoints.contents(folder)["seconds"])
        return restoring.read(folder, self.state_shapes), timer

    def _update(
        self, state: kd.train.TrainState, batch: Examples, has_summaries: bool
    ) -> tuple[kd.train.TrainState, AuxiliariesState]:
        state, aux = self.trainstep.step(
            state,
            kd.sharding.device_put(batch, self.sharding.batch),
            return_summaries=has_summaries,
            checkify_error_categories=self.checkify_error_categories,
        )
        if self.checkify_error_categories:
            jax.device_get(aux.error).throw()
        return state, aux

    def _evaluate(
        self,
        evaluators: list[kd.evals.EvaluatorBase],
        state: kd.train.TrainState,
        step: int,
        signals: Signals,
    ) -> int:
        """Returns the signal that cut it short, or 0. A resumed run does what is missing."""
        # No process may leave the others in the middle.
        may_leave = bool(evaluators) and jax.process_count() == 1
        try:
            with signals.abandoning() if may_leave else contextlib.nullcontext():
                for evaluator in evaluators:
                    evaluator.evaluate(state, step)
        except Abandoned:
            return signals.received
        return 0

    def _due_at_start(self, step: int) -> list[kd.evals.EvaluatorBase]:
        """After an accepted change, the saved weights are not this config's to evaluate."""
        described = hosts.on_first(lambda: descriptions.folder(self.workdir, step))
        return self.evaluators_due(step) if described == self.workdir else []

    def _finish_only(self, step: int) -> kd.train.TrainState:
        status = "complete" if step >= self.num_train_steps else "already paused"
        say(f"The run is {status}, at step {step}.")
        state, _ = self._restored(step)
        for evaluator in self._due_at_start(step):
            if isinstance(evaluator, Evaluator):  # Kauldron's own would repeat themselves.
                evaluator.evaluate(state, step)
        return state
