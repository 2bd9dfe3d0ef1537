"""Runs and sweeps' points as tables show them: their fields, status and measurements.

It finds them in a folder, and reads and writes `sweep.json`, which lists a sweep's points.
"""

import collections
import contextlib
import dataclasses
import json
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, Self

from etils import epath

from diffuse import migrations
from diffuse.config.fields import all_keys, experiment_fields, flattened, is_number, shown
from diffuse.errors import UserError
from diffuse.runs import checkpoints, locking, metrics, record
from diffuse.utils import files
from diffuse.utils.trees import Json

NFE = "nfe"
"""The network evaluations that each of a score's samples took."""
COUNTS = (
    *(NFE, "k", "real_count", "fake_count", "real_rows", "fake_rows"),
    *("real_pairs", "fake_pairs", "real_captions_cut", "fake_captions_cut"),
)
# These say what was measured, and may differ within a ranking. Any other setting must be equal.
_OF_THE_MODEL = (
    *("sampler", "ema", "guide", "guide_step", "guide_scale", "from_run", "trained_on", "seed"),
    *("metrics", NFE),
)
# These may change under one path: the real images, the features' weights, the evaluator's code.
_HASHED_INPUTS = ("real", "features", "code")
# The config's fields that give a loss its units.
_OF_ANY_LOSS = ("model.process.path", "model.process.parameterization", "model.codec")
_OF_THE_TRAINING_LOSS = ("model.objective",)
SWEEP_FILENAME = "sweep.json"
OUTPUT_FILENAME = "output.log"
_COLUMNS_FILENAME = "table_columns.json"
FORMAT_VERSION = 1
_DEEPEST = 4


class Measurement(NamedTuple):
    """`value` is None where it was not finite."""

    value: float | None
    step: int
    settings: Json

    @property
    def protocol(self) -> str:
        """The evaluation protocol: equal for values that may be ranked together, at one step."""
        kept = {p: v for p, v in self.settings.items() if p.split(".")[0] not in _OF_THE_MODEL}
        return json.dumps(kept, sort_keys=True)

    @property
    def procedure(self) -> str:
        """Equal for values that may be averaged, at one step."""
        return json.dumps(self.settings | {"metrics": None, NFE: None}, sort_keys=True)

    @property
    def sample_count(self) -> float:
        return self.settings.get("fake_count") or self.settings.get("num_samples") or 0


@dataclasses.dataclass
class Trial:
    """One row of results.

    Attributes:
        fields: Values by path that distinguish it from the others: a point's overrides.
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
        values = {name: options[-1].value for name, options in self.measured.items()}
        return {name: value for name, value in values.items() if value is not None}

    @property
    def step(self) -> int:
        """How far it was trained, or if it borrows its weights, the step that it scored."""
        return self.measured["step"][-1].step if self.measured else 0

    def measurement(self, name: str) -> Measurement | None:
        options = self.measured.get(name)
        return options[-1] if options and options[-1].value is not None else None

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
        self.measured = _newest(self.folder, rows)
        return self


def choose_measurements(trials: Sequence[Trial]) -> None:
    """Of several scores at one step, counts the one most like the other trials', then the largest.

    So scoring one run again, on a few samples or with another seed, changes no table.
    """
    for name in {n for trial in trials for n, options in trial.measured.items() if options[1:]}:
        choices = [trial.measured[name] for trial in trials if name in trial.measured]
        uses = collections.Counter(
            key for options in choices for key in {k for m in options for k in _likeness(m)}
        )
        for options in choices:
            options.sort(key=lambda m: (*(uses[key] for key in _likeness(m)), m.sample_count))


@dataclasses.dataclass
class Group:
    """Trials that are compared with each other: a sweep's points, or a folder's runs.

    Attributes:
        commands: Those that trained a sweep, in order.
        rank_by: `NAME`, `NAME:min` or `NAME:max`.
        columns: Those that the user has chosen for its tables, with their headings.
    """

    folder: epath.Path
    trials: list[Trial]
    commands: list[list[str]] = dataclasses.field(default_factory=list)
    rank_by: str | None = None
    columns: dict[str, str] = dataclasses.field(default_factory=dict)


def status_counts(group: Group) -> str:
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
    record = files.read_record(folder / SWEEP_FILENAME, FORMAT_VERSION)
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
    commands = [record["command"], *record.get("later_commands", ())]
    return Group(folder, trials, commands, record["rank_by"])


def write_columns(group: Group) -> None:
    """They have a file of their own, since a sweep that is running rewrites its `sweep.json`."""
    path = group.folder / _COLUMNS_FILENAME
    if group.columns:
        files.write_json(path, {"format_version": FORMAT_VERSION, "columns": group.columns})
    else:
        path.unlink(missing_ok=True)


def is_point(folder: epath.Path) -> bool:
    return (folder.parent / SWEEP_FILENAME).exists() and (folder / OUTPUT_FILENAME).exists()


def find_groups(folder: epath.Path) -> list[Group]:
    """Returns the runs that belong to no sweep as one group, and then each sweep."""
    if not folder.is_dir():
        raise UserError(f"There is no folder {folder}. Name a run, a sweep, or a folder of them.")
    places = list(_places(folder, _DEEPEST))
    runs = [_found_run(place) for place in places if _is_run(place)]
    _keep_differences(runs)
    found = [Group(folder, runs)] if runs else []
    found += [_found_sweep(place) for place in places if _is_sweep(place)]
    if not found:
        raise UserError(f"There is no run or sweep in {folder}. Name one, such as runs/dit.")
    for group in found:
        choose_measurements(group.trials)
        chosen = files.read_record(group.folder / _COLUMNS_FILENAME, FORMAT_VERSION) or {}
        group.columns = {name: str(text) for name, text in chosen.get("columns", {}).items()}
    return found


def _newest(run: epath.Path, rows: Iterable[metrics.Row]) -> dict[str, list[Measurement]]:
    """Returns each scalar's values at its newest step. Of the same name, the trainer's wins."""
    found: dict[str, list[metrics.Row]] = {}
    for row in sorted(rows, key=_precedence):
        for name in (name for name, value in row.items() if value is None or is_number(value)):
            is_tie = name in found and _precedence(found[name][0]) == _precedence(row)
            found[name] = [*found[name], row] if is_tie else [row]
    config, data = {}, None
    with contextlib.suppress(UserError):  # The report says what is damaged.
        config = experiment_fields(record.read_config(run) or {})
        data = (record.read(run) or {}).get("data", {}).get("fingerprint")
    return {
        name: [Measurement(r[name], r["step"], _settings(name, r, config, data)) for r in options]
        for name, options in found.items()
    }


def _settings(name: str, row: metrics.Row, config: Json, data: str | None) -> Json:
    is_training = row["collection"] == metrics.TRAIN
    settings = flattened(row.get("settings") or {}) | {k: row[k] for k in COUNTS if k in row}
    settings["data" if is_training else "trained_on"] = data
    content = row.get("fingerprints") or {}
    settings |= {f"content.{part}": content.get(part) for part in _HASHED_INPUTS}
    if "loss" in name:
        units = _OF_ANY_LOSS + (_OF_THE_TRAINING_LOSS if is_training else ())
        settings |= {p: v for p, v in config.items() if p == "model" or p.startswith(units)}
        settings.pop("model.objective.label_dropout", None)
    return {path: value for path, value in settings.items() if value is not None}


def _precedence(row: metrics.Row) -> tuple[bool, int]:
    return row["collection"] == metrics.TRAIN, row["step"]


def _likeness(measurement: Measurement) -> tuple[str, str]:
    return measurement.protocol, measurement.procedure


def _places(folder: epath.Path, depth: int) -> Iterator[epath.Path]:
    if _is_run(folder) or _is_sweep(folder):
        yield folder
    elif depth:
        for name in files.names_in(folder):
            if not name.startswith(".") and (folder / name).is_dir():
                yield from _places(folder / name, depth - 1)


def _is_run(folder: epath.Path) -> bool:
    return (folder / record.FILENAME).exists() or (folder / metrics.FILENAME).exists()


def _is_sweep(folder: epath.Path) -> bool:
    return (folder / SWEEP_FILENAME).exists()


def _found_sweep(folder: epath.Path) -> Group:
    sweep, is_followed = read_sweep(folder), locking.is_held(folder)
    for trial in sweep.trials:
        trial.refresh()
        # The command that kept these up to date is gone, and Slurm may have gone on without it.
        if trial.status in ("running", "queued") and not is_followed:
            has_started = (trial.folder / record.FILENAME).exists()
            if has_started or trial.status == "running":
                trial.status = _found_run(trial.folder).status if has_started else "interrupted"
    return sweep


def _found_run(folder: epath.Path) -> Trial:
    trial = Trial(folder, {}).refresh()
    try:
        config = record.read_config(folder) or {}
        record.read(folder)
        trial.status = _status(trial, config)
    except UserError:  # One damaged run should not hide the others. The page gives the cause.
        trial.status = "unreadable"
        return trial
    trial.fields = experiment_fields(config)
    return trial


def _status(trial: Trial, config: Json) -> str:
    if locking.is_held(trial.folder):
        return "running"
    if record.read_failure(trial.folder):
        return "failed"
    # The last step is always logged, and the log outlasts checkpoints that were deleted.
    reached = max(checkpoints.saved_step(trial.folder), trial.step)
    if reached >= (config.get("num_train_steps") or 0):
        return "done"
    return "paused" if reached == config.get("stop_after_steps") else "interrupted"


def _keep_differences(runs: list[Trial]) -> None:
    """Leaves out what is the same, what follows from `aux`, and the insides of unlike objects."""
    known = [run for run in runs if run.fields]
    columns = {
        path: [shown(run.fields[path]) if path in run.fields else None for run in known]
        for path in all_keys(run.fields for run in known)
    }
    sources = {
        path: column
        for path, column in columns.items()
        if path.startswith("aux.") or path == "num_train_steps"
    }

    def is_informative(path: str, column: list[str | None]) -> bool:
        if path not in sources and path != "seed" and column in sources.values():
            return False
        owners = (c for p, c in columns.items() if path.startswith(f"{p}."))
        is_comparable = all(len(set(owner)) == 1 for owner in owners)
        return len(set(column) if is_comparable else set(column) - {None}) > 1

    kept = [path for path, column in columns.items() if is_informative(path, column)]
    for run in runs:
        run.fields = {path: run.fields[path] for path in kept if path in run.fields}
