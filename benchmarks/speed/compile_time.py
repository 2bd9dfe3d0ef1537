"""Times the tracing and compiling of a DiT's training step, with scanned and unrolled blocks.

    python -m benchmarks.speed.compile_time [--model=XL/2]

It allocates no weights. `of_each_layout`, the `blocks` part of accelerator.py, also runs the step.
"""

import argparse
import time
from collections.abc import Iterator

import jax

from benchmarks.common import steps, timing
from benchmarks.speed import jax_side
from benchmarks.speed.workloads import Row, Shape, row_or_error
from diffuse import training
from diffuse.utils import memory


def compiled(trainer: training.Trainer) -> Row:
    """Compiles the trainer's step, and says what that took and what the step needs."""
    jax.config.update("jax_enable_compilation_cache", False)
    _ = trainer.state_shapes  # Tracing the initialisation does not count.
    start = time.perf_counter()
    lowered = trainer.trace_step().lower()
    traced = time.perf_counter()
    program = lowered.compile()
    return {
        "trace_seconds": traced - start,
        "compile_seconds": time.perf_counter() - traced,
        "step_bytes": memory.needed_by(program),
    }


def of_each_layout(shape: Shape) -> Iterator[Row]:
    if jax.default_backend() != "cpu":
        # XLA times its choices of kernel once in a process. The first layout must not pay for all.
        row_or_error(_of_layout, shape._replace(depth=1, seconds=0), scan=False, remat=False)
    for remat in (False, True):
        for scan in (True, False):
            yield row_or_error(_of_layout, shape, scan=scan, remat=remat)


def _of_layout(shape: Shape, scan: bool, remat: bool) -> Row:
    trainer = jax_side.trainer_of(shape, scan=scan, remat=remat)
    row = compiled(trainer)
    seconds = timing.medians({"train": jax_side.training_job(trainer, shape)}, 3, shape.seconds / 2)
    return row | {"step_ms": 1e3 * seconds["train"] / shape.updates}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="XL/2")
    config = f"imagenet/dit:{parser.parse_args().model}"
    for scan in (True, False):
        overrides = {"aux.data": "synthetic:256x256x3:1000", "model.network.scan": scan}
        row = compiled(steps.trainer_of(config, overrides))
        times = "traced in {trace_seconds:.0f} s, compiled in {compile_seconds:.0f} s"
        print(f"scan={scan}: {times.format(**row)}")


if __name__ == "__main__":
    main()
