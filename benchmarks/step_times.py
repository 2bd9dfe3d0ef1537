"""Times the trainer's own step for several configs, in turns, so that load hits them all alike."""

import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

from diffuse.utils import runtime

_STEPS_IN_A_TURN = 4


def stepper(cfg: Any, clock: Callable[[], float] = time.perf_counter) -> Callable[[int], float]:
    """Returns a function that makes some updates on one batch, and gives the seconds of each."""
    runtime.configure()
    import jax
    from kauldron import kd, konfig

    trainer = konfig.resolve(cfg)
    state, batches = trainer.init_state(), iter(trainer.train_ds)
    batch = kd.sharding.device_put(next(batches), trainer.sharding.batch)
    batches.close()

    def run(steps: int) -> float:
        nonlocal state
        start = clock()
        for _ in range(steps):
            state, _ = trainer.trainstep.step(state, batch)
        jax.block_until_ready(state)
        return (clock() - start) / steps

    run(2)
    return run


def medians(steppers: Mapping[str, Callable[[int], float]], rounds: int = 15) -> dict[str, float]:
    turns = [{name: run(_STEPS_IN_A_TURN) for name, run in steppers.items()} for _ in range(rounds)]
    return {name: statistics.median(turn[name] for turn in turns) for name in steppers}
