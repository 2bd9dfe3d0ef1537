"""The training loop: restore; then step, log, save and evaluate until done."""

import contextlib
import functools
import math
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import jax
import numpy as np
from kauldron import kd
from kauldron.data import utils as data_utils
from kauldron.train.auxiliaries import AuxiliariesState

from diffuse.config import links
from diffuse.runs import checkpoints, descriptions, locking, metrics, modules, record
from diffuse.training import checkpointer, cost, hosts, resuming
from diffuse.training.divergence import SkippedUpdates
from diffuse.training.encoding import Examples
from diffuse.training.evaluators.base import Evaluator
from diffuse.training.writer import Timer
from diffuse.utils import files
from diffuse.utils.progress import Progress, say
from diffuse.utils.signals import Abandoned, Interrupted, Signals
from diffuse.utils.trees import Json

if TYPE_CHECKING:
    from diffuse.training.trainer import Trainer

_SECONDS_QUEUED = 0.25
_MOST_QUEUED = 25


def train(
    trainer: "Trainer", command: Sequence[str], show_progress: bool, on_start: Callable[[int], None]
) -> tuple[kd.train.TrainState, AuxiliariesState | None]:
    trainer.check()
    if hosts.on_first(lambda: trainer.saved_step) < trainer.last_step:
        hosts.together(lambda: cost.check_memory(trainer))
    with contextlib.ExitStack() as stack:
        start, check_still_ours = _take_folder(trainer, command, stack)
        on_start(start)
        stack.enter_context(trainer.writer.session(trainer.config, "train"))
        if start >= trainer.last_step:
            return _finish_only(trainer, start), None
        progress = Progress("train", trainer.last_step, unit="steps", shown=show_progress)
        signals = Signals()
        for context in (progress, signals, contextlib.closing(trainer.checkpointer)):
            stack.enter_context(context)

        # Restore. From here on, `step` is the number of updates that `state` has had.
        state, timer = _restored(trainer, start) if start else _initialised(trainer)
        batches = stack.enter_context(contextlib.closing(trainer.train_ds.batches(start)))
        skipped, ballot, queue = SkippedUpdates(state), hosts.Ballot(), DispatchQueue()
        save_alarm = Alarm(60 * (trainer.checkpointer.save_interval_minutes or 0))
        log_alarm = Alarm(trainer.log_metrics_seconds)
        step = saved = int(state.step)
        aux, note, owes_save = None, "", False
        notes: Json = {
            "config": trainer.config,
            "data": trainer.data_record,
            "frozen": trainer.frozen_record,
            resuming.VALUES: trainer.live_values,
            "bfloat16_products": trainer.bfloat16_products,
        }

        def save() -> None:
            nonlocal saved, owes_save
            if step > saved:
                with timer.paused():
                    trainer.checkpointer.save(state, step=step, notes=notes | timer.notes())
            saved, owes_save = step, False
            save_alarm.reset()

        # The last trainer may have been stopped between a save and its pictures.
        signal = _evaluate(trainer, _due_at_start(trainer, step), state, step, signals)
        timer.restart()
        while step < trainer.last_step and not signal:
            # Step.
            has_summaries = bool(trainer.train_summaries) and not step % trainer.log_summaries_every
            state, aux = _update(trainer, state, next(batches), has_summaries)
            queue.add(aux)
            if hosts.is_first():
                trainer.profiler(step)
            step += 1
            timer.count_step()
            trainer.checkpointer.check_for_errors()
            check_still_ours()

            # All processes take each decision that depends on a clock or a signal together.
            signal, is_time_to_save, is_time_to_log = ballot.vote(
                signals.received,
                hosts.is_first() and save_alarm.rings(),
                hosts.is_first() and log_alarm.rings(),
            )

            # Log. Until now, nothing has waited for this update.
            is_last = step == trainer.last_step
            logs = is_time_to_log or is_last or step == 1 or not step % trainer.log_metrics_every
            if logs or has_summaries:
                loss = trainer.writer.write_update(
                    step, aux, trainer.schedules, timer, has_summaries
                )
                note = f"loss {loss:.4f}"
                log_alarm.reset()
            progress.update(step, note)
            if jax.process_count() == 1:  # There is no vote to wait for.
                signal = signals.received

            # Save. While updates are skipped, a save would only push a better checkpoint out.
            due = trainer.evaluators_due(step)
            owes_save |= bool(is_time_to_save) or trainer.checkpointer.should_save(step)
            if logs or owes_save or signal or due:
                is_skipping = skipped.check(state, step)
                if is_last or (owes_save and not is_skipping):
                    save()

            # Evaluate.
            if due and not signal:
                try:
                    with timer.paused():
                        signal = _evaluate(trainer, due, state, step, signals)
                except Exception:
                    save()
                    raise

        save()
        hosts.together(trainer.checkpointer.wait_until_finished)
        if signal:
            raise Interrupted(signal, step)
        return state, aux


def _initialised(trainer: "Trainer") -> tuple[kd.train.TrainState, Timer]:
    state, spec = trainer.init_state(), trainer.train_ds.element_spec
    trainer.writer.write_config(trainer.raw_cfg)
    trainer.writer.write_element_spec(
        0, data_utils.get_global_elem_spec(spec, trainer.sharding.batch)
    )
    trainer.exporter.export(model=trainer.model, state=state, element_spec=spec, is_training=True)
    return state, Timer(trainer.train_ds.batch_size)


def _restored(trainer: "Trainer", step: int) -> tuple[kd.train.TrainState, Timer]:
    folder = checkpoints.checkpoint_folder(trainer.workdir, step)
    timer = Timer(trainer.train_ds.batch_size, checkpoints.contents(folder)["seconds"])
    return checkpointer.read_state(folder, trainer.state_shapes), timer


def _update(
    trainer: "Trainer", state: kd.train.TrainState, batch: Examples, has_summaries: bool
) -> tuple[kd.train.TrainState, AuxiliariesState]:
    state, aux = trainer.trainstep.step(
        state,
        _on_devices(batch, trainer.sharding.batch),
        return_summaries=has_summaries,
        checkify_error_categories=trainer.checkify_error_categories,
    )
    if trainer.checkify_error_categories:
        jax.device_get(aux.error).throw()
    return state, aux


def _on_devices(batch: Examples, sharding: jax.NamedSharding) -> Examples:
    """A jitted call copies its arguments in C++, in a sixth of the time of `jax.device_put`."""
    if sharding.num_devices == 1 and all(isinstance(x, np.ndarray) for x in batch.values()):
        return _jitted_identity(sharding)(batch)
    return kd.sharding.device_put(batch, sharding)


@functools.cache
def _jitted_identity(sharding: jax.NamedSharding) -> Callable[[Examples], Examples]:
    return jax.jit(lambda batch: batch, out_shardings=sharding)


def _evaluate(
    trainer: "Trainer",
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


def _due_at_start(trainer: "Trainer", step: int) -> list[kd.evals.EvaluatorBase]:
    """After an accepted change, the saved weights are not this config's to evaluate."""
    described = hosts.on_first(lambda: descriptions.folder(trainer.workdir, step))
    return trainer.evaluators_due(step) if described == trainer.workdir else []


def _finish_only(trainer: "Trainer", step: int) -> kd.train.TrainState:
    status = "complete" if step >= trainer.num_train_steps else "already paused"
    say(f"The run is {status}, at step {step}.")
    state, _ = _restored(trainer, step)
    for evaluator in _due_at_start(trainer, step):
        if isinstance(evaluator, Evaluator):  # Kauldron's own would repeat themselves.
            evaluator.evaluate(state, step)
    return state


def _take_folder(
    trainer: "Trainer", command: Sequence[str], stack: contextlib.ExitStack
) -> tuple[int, Callable[[], None]]:
    """Holds it until `stack` ends. Returns the step to resume from, and a check that it is held."""
    run, checks = trainer.workdir, [lambda: None]

    def take() -> int:
        trainer.check_resume()
        with files.writing(f"to {run}"):
            run.mkdir(parents=True, exist_ok=True)
            checks.append(stack.enter_context(locking.held(run)))
        start = checkpoints.recover(run)
        if (notice := trainer.check_resume()) and start < trainer.last_step:
            say(f"note: {notice}")
        return start

    start = hosts.on_first(take)
    if start:
        checkpointer.check_fit(checkpoints.checkpoint_folder(run, start), trainer.state_shapes)
    hosts.on_first(lambda: _prepare(trainer, start, command))
    hosts.together(lambda: trainer.setup.run(trainer))
    return start, checks[-1]


def _prepare(trainer: "Trainer", start: int, command: Sequence[str]) -> None:
    run, config = trainer.workdir, trainer.config
    with files.writing(f"to {run}"):
        if start <= trainer.num_train_steps:
            # In this order, since the first downloads what the second records by hash.
            frozen, model = trainer.frozen_record, trainer.task.to_json()
            sources = modules.needed(modules.named_in([config, model]))
            descriptions.update(run, start, model, sources)
            if config is not None:
                files.write_json(run / record.CONFIG_FILENAME, config)
            found = {} if config is None else links.find(trainer.raw_cfg)
            if start < trainer.last_step or not (ran := record.read(run)):
                devices = [device.device_kind for device in jax.devices()]
                ran = record.of_training(run, command, start, devices, trainer.data_record)
            files.write_json(run / record.FILENAME, ran | {"links": found, "frozen": frozen})
        if start < trainer.last_step:
            metrics.forget_after(run, start)
            checkpoints.remove_snapshots_after(run, start)
            _keep_bases(trainer, start)


def _keep_bases(trainer: "Trainer", start: int) -> None:
    """Keeps the checkpoints that this run is built on, and its own finished one for others."""
    run = trainer.workdir
    if start and start == (resuming.stored(run)["config"] or {}).get("num_train_steps"):
        checkpoints.keep(run, start)
    for base in trainer.frozen_record.values():
        if base.get("saved_step") and not trainer.train_ds.is_smoke_test:
            with contextlib.suppress(OSError):  # It may be someone else's.
                checkpoints.keep(files.absolute(base["source"]), base["saved_step"])


class DispatchQueue:
    """Lets the host dispatch a quarter of a second's updates in a row, and then makes it wait.

    JAX alone would queue 32 of any length, and a signal's save would wait for them all. A host that
    waits after each one runs on caches that the step has emptied, and is several times slower.
    """

    def __init__(self) -> None:
        self._newest: object = None
        self._length, self._count, self._since = 1, 0, -math.inf

    def add(self, result: object) -> None:
        """Takes an output of the update that was just dispatched."""
        before, self._newest = self._newest, result
        self._count += 1
        if self._count < self._length:
            return
        # The newest keeps the devices busy while the host wakes.
        jax.block_until_ready(before)
        now = time.perf_counter()
        rate = self._count / (now - self._since)
        self._length = min(int(rate * _SECONDS_QUEUED), _MOST_QUEUED)
        self._count, self._since = 0, now


class Alarm:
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
