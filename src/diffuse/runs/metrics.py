"""`metrics.jsonl`: one object a line, with `step`, `collection` and scalars by name."""

import json
import math
from collections.abc import Iterable, Mapping
from typing import Any

import filelock
from etils import epath

from diffuse import files

FILENAME = "metrics.jsonl"
TRAIN = "train"
Row = dict[str, Any]


def read(run: epath.Path) -> list[Row]:
    path = run / FILENAME
    rows = []
    for line in path.read_text().splitlines() if path.exists() else []:
        try:
            rows.append(json.loads(line))
        except ValueError:
            continue  # A killed writer leaves half a line.
    return rows


def find(run: epath.Path, step: int, collection: str, settings: Mapping[str, Any]) -> Row | None:
    """Returns the row that an evaluator has already written with these settings."""
    key = step, collection, json.loads(json.dumps(settings))
    rows = read(run)
    return next((r for r in rows if (r["step"], r["collection"], r.get("settings")) == key), None)


def append(run: epath.Path, row: Row) -> None:
    with _lock(run), (run / FILENAME).open("ab") as file:
        file.write(_lines([row]).encode())


def forget_after(run: epath.Path, step: int) -> None:
    """Drops the rows of updates that were lost with a stopped trainer, and will be made again."""
    with _lock(run):
        files.write_text(run / FILENAME, _lines(row for row in read(run) if row["step"] <= step))


def last_scalars(run: epath.Path) -> dict[str, float]:
    """Returns each scalar's newest value. Of the same name, the trainer's wins."""
    scalars: dict[str, float] = {}
    for row in sorted(read(run), key=lambda row: (row["collection"] == TRAIN, row["step"])):
        scalars |= {name: value for name, value in row.items() if isinstance(value, int | float)}
    return scalars


def _lines(rows: Iterable[Row]) -> str:
    """JSON has no NaN, so values that are not finite become null."""
    cleaned = (
        {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in row.items()}
        for row in rows
    )
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in cleaned)


def _lock(run: epath.Path) -> filelock.BaseFileLock:
    return filelock.FileLock(run / ".metrics.lock")
