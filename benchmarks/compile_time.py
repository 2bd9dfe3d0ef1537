"""Times the tracing and compiling of a DiT's training step, with and without the scan over blocks.

    python benchmarks/compile_time.py [--model=XL/2]

That is the trainer's own step, by shape alone. `of_each_layout` is the `blocks` part of
accelerator.py, which does without Kauldron and also runs the step.
"""

import argparse
import statistics
import time
from collections.abc import Callable, Iterator

import jax
import jax_side
from workloads import Row, Shape, row_or_error, seconds_of

import diffuse
from diffuse.utils import memory, runtime


def compiled(trace: Callable[[], jax.stages.Traced]) -> tuple[jax.stages.Compiled, Row]:
    """Returns the program, and the seconds that it took."""
    start = time.perf_counter()
    lowered = trace().lower()
    traced = time.perf_counter()
    program = lowered.compile()
    return program, {
        "trace_seconds": traced - start,
        "compile_seconds": time.perf_counter() - traced,
    }


def of_each_layout(shape: Shape) -> Iterator[Row]:
    runtime.configure()
    jax.config.update("jax_enable_compilation_cache", False)
    if jax.default_backend() != "cpu":
        # XLA times its choices of kernel once in a process. The first layout must not pay for all.
        row_or_error(_of_layout, shape._replace(depth=1, seconds=0), scan=False, remat=False)
    for remat in (False, True):
        for scan in (True, False):
            yield row_or_error(_of_layout, shape, scan=scan, remat=remat)


def _of_layout(shape: Shape, scan: bool, remat: bool) -> Row:
    task = jax_side.task_of(shape, scan=scan, remat=remat)
    state, batch = jax_side.start(jax_side.random_weights(task)), jax_side.batch_of(shape)
    step, row = compiled(lambda: jax_side.jitted_update(task).trace(state, batch))
    train = jax_side.trainer(step, state, shape)
    train()
    seconds = statistics.median(seconds_of(train, shape.seconds / 2) for _ in range(3))
    return row | {"step_ms": 1e3 * seconds / shape.updates, "step_bytes": memory.needed_by(step)}


def main() -> None:
    from kauldron import konfig

    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="XL/2")
    config = f"imagenet/dit:{parser.parse_args().model}"
    jax.config.update("jax_enable_compilation_cache", False)
    for scan in (True, False):
        overrides = {"aux.data": "synthetic:256x256x3:1000", "model.network.scan": scan}
        _, row = compiled(konfig.resolve(diffuse.load_config(config, overrides)).trace_step)
        times = "traced in {trace_seconds:.0f} s, compiled in {compile_seconds:.0f} s"
        print(f"scan={scan}: {times.format(**row)}")


if __name__ == "__main__":
    main()
