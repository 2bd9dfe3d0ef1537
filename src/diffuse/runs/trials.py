"""A run or a sweep's point as tables show it, and `sweep.json`, which lists a sweep's points."""

import collections
import dataclasses
from typing import Any, Self

from etils import epath

from diffuse import files
from diffuse.runs import metrics
from diffuse.runs.values import is_number

SWEEP_FILENAME = "sweep.json"
OUTPUT_FILENAME = "output.log"
FORMAT_VERSION = 1


@dataclasses.dataclass
class Trial:
    """One row of results.

    Attributes:
        fields: Values by path that tell it from the others: a point's overrides.
        status: pending, queued, running, done, paused, dropped, interrupted, failed or unreadable.
        command: Repeats it alone.
        settings: By evaluator, the settings that count when it has been scored with several.
        scalars: Each scalar's newest value.
        steps: The step that each of those values is from.
    """

    folder: epath.Path
    fields: dict[str, Any]
    status: str = "pending"
    command: list[str] = dataclasses.field(default_factory=list)
    settings: dict[str, Any] = dataclasses.field(default_factory=dict)
    scalars: dict[str, float] = dataclasses.field(default_factory=dict)
    steps: dict[str, int] = dataclasses.field(default_factory=dict)

    def rows(self) -> list[metrics.Row]:
        return [
            row
            for row in metrics.read(self.folder)
            if row["collection"] not in self.settings
            or row.get("settings") in (None, self.settings[row["collection"]])
        ]

    def refresh(self) -> Self:
        """Reads the scalars again. Of the same name, the trainer's wins."""
        self.scalars, self.steps = {}, {}
        for row in sorted(self.rows(), key=_precedence):
            # A null stands for a value that was not finite, and hides the older one.
            for name in (name for name, value in row.items() if value is None):
                self.scalars.pop(name, None)
            numbers = {name: value for name, value in row.items() if is_number(value)}
            self.scalars |= numbers
            self.steps |= dict.fromkeys(numbers, int(row["step"]))
        return self

    def scalars_at(self, step: int) -> dict[str, float]:
        rows = sorted((row for row in self.rows() if row["step"] == step), key=_precedence)
        return {name: value for row in rows for name, value in row.items() if is_number(value)}


@dataclasses.dataclass
class Group:
    """Trials that are compared with each other: a sweep's points, or a folder's runs.

    Attributes:
        command: The sweep's own.
        rank_by: `NAME`, `NAME:min` or `NAME:max`.
    """

    folder: epath.Path
    trials: list[Trial]
    command: list[str] = dataclasses.field(default_factory=list)
    rank_by: str | None = None


def census(group: Group) -> str:
    counts = collections.Counter(trial.status for trial in group.trials)
    return ", ".join(f"{count:,} {status}" for status, count in counts.most_common())


def write_sweep(sweep: Group) -> None:
    points = [
        {
            "name": trial.folder.name,
            "overrides": trial.fields,
            "status": trial.status,
            "command": trial.command,
            "settings": trial.settings,
        }
        for trial in sweep.trials
    ]
    record = {"command": sweep.command, "rank_by": sweep.rank_by, "points": points}
    files.write_json(sweep.folder / SWEEP_FILENAME, {"format_version": FORMAT_VERSION} | record)


def read_sweep(folder: epath.Path) -> Group:
    record = files.read_json(folder / SWEEP_FILENAME)
    files.check_format_version(record, FORMAT_VERSION, folder / SWEEP_FILENAME)
    trials = [
        Trial(folder / p["name"], p["overrides"], p["status"], p["command"], p["settings"])
        for p in record["points"]
    ]
    return Group(folder, trials, record["command"], record["rank_by"])


def is_point(folder: epath.Path) -> bool:
    return (folder.parent / SWEEP_FILENAME).exists() and (folder / OUTPUT_FILENAME).exists()


def last_lines(log: epath.Path, count: int) -> list[str]:
    if not log.exists():
        return []
    with log.open("rb") as file:
        file.seek(max(0, log.stat().length - 2**15))
        lines = file.read().decode(errors="replace").splitlines()
    return [line for line in lines if line.strip()][-count:]


def _precedence(row: metrics.Row) -> tuple[bool, int]:
    return row["collection"] == metrics.TRAIN, row["step"]
