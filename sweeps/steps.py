"""Solver steps for one trained run. Add --from_run=runs/dit --eval_names=fid.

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
