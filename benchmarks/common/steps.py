"""The trainer's own step as a job to time, and a step that does nothing to time its loop."""

import contextlib
import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from kauldron import konfig

import diffuse
from benchmarks.common.timing import Job
from diffuse import training
from diffuse.training import step

diffuse.configure()


def trainer_of(config: str, overrides: Mapping[str, object] | None = None) -> training.Trainer:
    return konfig.resolve(diffuse.load_config(config, overrides))


def updates(trainer: training.Trainer, count: int, state: Any = None) -> Job:
    """Returns the job of queueing that many updates, on one batch that stays on the device.

    It raises if an update is skipped, since a step that has diverged has no speed to report.
    """
    state = trainer.init_state() if state is None else state
    with contextlib.closing(iter(trainer.train_ds)) as batches:
        batch = jax.device_put(next(batches), trainer.sharding.batch)

    def job() -> None:
        nonlocal state
        for _ in range(count):
            state, _ = trainer.trainstep.step(state, batch)
        jax.block_until_ready(state)
        if skipped := int(state.collections[step.SKIPPED]["total"]):
            raise RuntimeError(f"{skipped} of {state.step} updates were not finite.")

    return job


@dataclasses.dataclass(kw_only=True, eq=False, frozen=True)
class EmptyStep(step.TrainStep):
    """Takes and returns all the arrays that the real step does, and only counts."""

    def step(self, state: Any, batch: step.Batch, **options: Any) -> Any:
        return _count(self, state, batch, self.frozen)


@functools.partial(jax.jit, static_argnames="setup", donate_argnames="state", keep_unused=True)
def _count(setup: EmptyStep, state: Any, batch: step.Batch, frozen: Any) -> Any:
    _, logs = jax.eval_shape(functools.partial(step.update, setup), state, batch, frozen)
    return state.replace(step=state.step + 1), jax.tree.map(jnp.ones_like, logs)
