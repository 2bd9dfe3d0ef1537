"""Finds the checkpoints that must outlive the newest few: the best, and those in use."""

import collections
import contextlib
from collections.abc import Collection, Iterator

from etils import epath

from diffuse.runs import layout, metrics
from diffuse.runs.measurements import is_floor
from diffuse.utils import files

_CLAIM = ".scoring_"
_KEPT = ".kept_"


def best_step(run: epath.Path, steps: Collection[int], name: str, mode: str) -> int | None:
    """Returns the best by the settings of the latest score."""
    return next(iter(best_steps(run, steps, name, mode)), None)


def best_steps(run: epath.Path, steps: Collection[int], name: str, mode: str) -> list[int]:
    """Compares by a scalar, or by an evaluator's first.

    Each way of scoring has its own best, so a quick rescoring cannot displace the true one.
    """
    costs = collections.defaultdict(list)
    for row in reversed(metrics.read(run)):
        if (score := _score(row, name)) is not None and row["step"] in steps:
            costs[metrics.key(row)[1:]].append((score if mode == "min" else -score, row["step"]))
    return [min(alike)[1] for alike in costs.values()]


@contextlib.contextmanager
def claimed(run: epath.Path, step: int, owner: str) -> Iterator[None]:
    """Asks the trainer to keep a checkpoint until its score is known.

    An owner that is killed leaves one claim, which its next one replaces.
    """
    path = run / layout.CHECKPOINTS / f"{_CLAIM}{owner}"
    files.write_text(path, str(step))
    try:
        yield
    finally:
        path.unlink(missing_ok=True)


def keep(run: epath.Path, step: int) -> None:
    """Asks the trainer never to remove a checkpoint, since other runs may be built on it."""
    files.write_text(run / layout.CHECKPOINTS / f"{_KEPT}{step}", str(step))


def claimed_steps(run: epath.Path) -> set[int]:
    steps = set()
    for name in files.names_in(run / layout.CHECKPOINTS):
        if name.startswith((_CLAIM, _KEPT)):
            with contextlib.suppress(FileNotFoundError, ValueError):
                steps.add(int((run / layout.CHECKPOINTS / name).read_bytes()))
    return steps


def _score(row: metrics.Row, name: str) -> float | None:
    scalars = {k: v for k, v in row.items() if k != "step" and isinstance(v, int | float)}
    first = next((v for k, v in scalars.items() if not is_floor(k)), None)
    return scalars.get(name, first if row["collection"] == name else None)
