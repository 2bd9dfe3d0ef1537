"""Solver steps, on one training. For a trained run, add --from_run=DIR --eval_names=fid.

`steps.py:count,solver` gives a curve for each solver.
"""

from collections.abc import Iterator


def sweep_count() -> Iterator[dict[str, object]]:
    for steps in (2, 4, 8, 16, 32):
        yield {"aux.sample_steps": steps}


def sweep_solver() -> Iterator[dict[str, object]]:
    for solver in ("euler", "heun"):
        yield {"aux.solver": solver}


sweep = sweep_count
