"""The trainer's own step, as a job to time. No benchmark has a step of its own."""

import contextlib
from collections.abc import Mapping
from typing import Any

import jax
from kauldron import konfig

import diffuse
from benchmarks.common.timing import Job
from diffuse import training

diffuse.configure()


def trainer_of(config: str, overrides: Mapping[str, object] | None = None) -> training.Trainer:
    return konfig.resolve(diffuse.load_config(config, overrides))


def updates(trainer: training.Trainer, count: int, state: Any = None) -> Job:
    """Returns the job of queueing that many updates, on one batch that stays on the device."""
    state = trainer.init_state() if state is None else state
    with contextlib.closing(iter(trainer.train_ds)) as batches:
        batch = jax.device_put(next(batches), trainer.sharding.batch)

    def job() -> None:
        nonlocal state
        for _ in range(count):
            state, _ = trainer.trainstep.step(state, batch)
        jax.block_until_ready(state)

    return job
