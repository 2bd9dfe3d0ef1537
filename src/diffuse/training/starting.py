"""Takes a run folder for a trainer, and describes the run in it."""

import contextlib
from collections.abc import Callable, Sequence

import jax

from diffuse.config import links
from diffuse.runs import (
    checkpoints,
    descriptions,
    layout,
    metrics,
    modules,
    ownership,
    record,
    retention,
)
from diffuse.training import hosts, restoring, resuming
from diffuse.training.base import TrainerBase
from diffuse.utils import files
from diffuse.utils.progress import say


def take_folder(
    trainer: TrainerBase, command: Sequence[str], stack: contextlib.ExitStack
) -> tuple[int, Callable[[], None]]:
    """Holds it until `stack` ends. Returns the step to resume from, and a check that it is held."""
    run, checks = trainer.workdir, [lambda: None]

    def take() -> int:
        trainer.check_resume()
        with files.writing(f"to {run}"):
            run.mkdir(parents=True, exist_ok=True)
            checks.append(stack.enter_context(ownership.held(run)))
        start = checkpoints.recover(run)
        if (notice := trainer.check_resume()) and start < trainer.last_step:
            say(f"note: {notice}")
        return start

    start = hosts.on_first(take)
    if start:
        restoring.check_fit(layout.checkpoint_folder(run, start), trainer.state_shapes)
    hosts.on_first(lambda: _prepare(trainer, start, command))
    hosts.together(lambda: trainer.setup.run(trainer))
    return start, checks[-1]


def _prepare(trainer: TrainerBase, start: int, command: Sequence[str]) -> None:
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


def _keep_bases(trainer: TrainerBase, start: int) -> None:
    """Keeps the checkpoints that this run is built on, and its own finished one for others."""
    run = trainer.workdir
    if start and start == (resuming.stored(run)["config"] or {}).get("num_train_steps"):
        retention.keep(run, start)
    for base in trainer.frozen_record.values():
        if base.get("saved_step") and not trainer.train_ds.is_smoke_test:
            with contextlib.suppress(OSError):  # It may be someone else's.
                retention.keep(files.absolute(base["source"]), base["saved_step"])
