"""A run or a sweep's point as tables show it, and `sweep.json`, which lists a sweep's points."""

import collections
import dataclasses
from collections.abc import Sequence
from typing import Self

from etils import epath

from diffuse import migrations
from diffuse.runs import measurements, metrics
from diffuse.runs.measurements import Measurement
from diffuse.utils import files
from diffuse.utils.trees import Json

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
        measured: Each scalar's values at its newest step. The last one counts.
    """

    folder: epath.Path
    fields: Json
    status: str = "pending"
    command: list[str] = dataclasses.field(default_factory=list)
    settings: Json = dataclasses.field(default_factory=dict)
    measured: dict[str, list[Measurement]] = dataclasses.field(default_factory=dict)

    @property
    def scalars(self) -> dict[str, float]:
        """A value that was not finite hides the older ones."""
        values = {name: rivals[-1].value for name, rivals in self.measured.items()}
        return {name: value for name, value in values.items() if value is not None}

    @property
    def step(self) -> int:
        """How far it was trained, or if it borrows its weights, the step that it scored."""
        return self.measured["step"][-1].step if self.measured else 0

    def measurement(self, name: str) -> Measurement | None:
        rivals = self.measured.get(name)
        return rivals[-1] if rivals and rivals[-1].value is not None else None

    def refresh(self, step: int | None = None) -> Self:
        """Reads the scalars again: the newest, or only those of a step."""
        rows = (
            row
            for row in metrics.read(self.folder)
            if step in (None, row["step"])
            and (
                row["collection"] not in self.settings
                or row.get("settings") in (None, self.settings[row["collection"]])
            )
        )
        self.measured = measurements.newest(self.folder, rows)
        return self


def settle(trials: Sequence[Trial]) -> None:
    """Of several scores at one step, counts the one most like the other trials', then the largest.

    So scoring one run again, on a few samples or with another seed, changes no table.
    """
    for name in {n for trial in trials for n, rivals in trial.measured.items() if rivals[1:]}:
        contests = [trial.measured[name] for trial in trials if name in trial.measured]
        uses = collections.Counter(
            key for rivals in contests for key in {k for m in rivals for k in _likeness(m)}
        )
        for rivals in contests:
            rivals.sort(key=lambda m: (*(uses[key] for key in _likeness(m)), m.sample_count))


@dataclasses.dataclass
class Group:
    """Trials that are compared with each other: a sweep's points, or a folder's runs.

    Attributes:
        commands: Those that trained a sweep, in turn.
        rank_by: `NAME`, `NAME:min` or `NAME:max`.
    """

    folder: epath.Path
    trials: list[Trial]
    commands: list[list[str]] = dataclasses.field(default_factory=list)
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
    first, *later = sweep.commands or [[]]
    record = {"command": first, "later_commands": later, "rank_by": sweep.rank_by, "points": points}
    files.write_json(sweep.folder / SWEEP_FILENAME, {"format_version": FORMAT_VERSION} | record)


def read_sweep(folder: epath.Path) -> Group:
    record = files.read_json(folder / SWEEP_FILENAME)
    files.check_format_version(record, FORMAT_VERSION, folder / SWEEP_FILENAME)
    trials = [
        Trial(
            folder / p["name"],
            p["overrides"],
            p["status"],
            p["command"],
            migrations.settings(p["settings"]),
        )
        for p in record["points"]
    ]
    return Group(
        folder, trials, [record["command"], *record.get("later_commands", ())], record["rank_by"]
    )


def is_point(folder: epath.Path) -> bool:
    return (folder.parent / SWEEP_FILENAME).exists() and (folder / OUTPUT_FILENAME).exists()


def last_lines(log: epath.Path, count: int) -> list[str]:
    if not log.exists():
        return []
    with log.open("rb") as file:
        file.seek(max(0, log.stat().length - 2**15))
        lines = file.read().decode(errors="replace").splitlines()
    return [line for line in lines if line.strip()][-count:]


def _likeness(measurement: Measurement) -> tuple[str, str]:
    return measurement.yardstick, measurement.procedure
