"""Finds the checkpoints that must outlive the newest few: the best, and those being scored."""

import contextlib
from collections.abc import Collection, Iterator

from etils import epath

from diffuse import files
from diffuse.runs import layout, metrics

_CLAIM = ".scoring_"


def best_step(run: epath.Path, steps: Collection[int], name: str, mode: str) -> int | None:
    """Compares by a scalar, or by an evaluator's first. Only like settings are compared."""
    scored = [(row, _score(row, name)) for row in metrics.read(run)]
    known = [(row, score) for row, score in scored if score is not None and row["step"] in steps]
    if not known:
        return None
    source = metrics.key(known[-1][0])[1:]
    sign = 1 if mode == "min" else -1
    return min((sign * s, row["step"]) for row, s in known if metrics.key(row)[1:] == source)[1]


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


def claimed_steps(run: epath.Path) -> set[int]:
    steps = set()
    for name in files.names_in(run / layout.CHECKPOINTS):
        if name.startswith(_CLAIM):
            with contextlib.suppress(FileNotFoundError, ValueError):
                steps.add(int((run / layout.CHECKPOINTS / name).read_bytes()))
    return steps


def _score(row: metrics.Row, name: str) -> float | None:
    scalars = {k: v for k, v in row.items() if k != "step" and isinstance(v, int | float)}
    first = next(iter(scalars.values()), None) if row["collection"] == name else None
    return scalars.get(name, first)
