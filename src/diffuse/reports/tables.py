"""The tables of results, as rows of cells that a terminal and a page both show."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from diffuse.runs import ranking
from diffuse.runs.trials import Group, Trial
from diffuse.runs.values import all_keys, figure, is_number, shown


class Cell(NamedTuple):
    """Text to show, and the number to sort it by, if it is one."""

    text: str
    number: float | None = None


class Table(NamedTuple):
    headers: list[str]
    rows: list[list[Cell]]


def differing(trials: Sequence[Trial]) -> list[str]:
    """Returns the fields that are not the same everywhere, or all those of a lone trial."""
    return [
        path
        for path in all_keys(trial.fields for trial in trials)
        if len(trials) == 1 or len({_field(trial.fields, path).text for trial in trials}) > 1
    ]


def label(fields: dict[str, Any], paths: Sequence[str]) -> str:
    """Spells out the given fields, each by its last name unless that is ambiguous."""
    names = [path.rpartition(".")[2] for path in paths]
    words = (
        f"{name if names.count(name) == 1 else path}={shown(fields[path])}"
        for name, path in zip(names, paths, strict=True)
        if path in fields
    )
    return " ".join(words)


def of_trials(group: Group, trials: Sequence[Trial]) -> Table:
    """Returns a row for each of `trials`, under the whole group's columns."""
    paths, scalars = differing(group.trials), ranking.headline(group)
    rows = [
        [
            *(_field(trial.fields, path) for path in paths),
            Cell(trial.status),
            *(_scalar(trial, name) for name in ("step", *scalars)),
        ]
        for trial in trials
    ]
    return Table([*paths, "status", "step", *scalars], rows)


def of_seeds(group: Group) -> Table | None:
    """Returns means and standard deviations, best first, if any trials differ only in a seed."""
    found = ranking.ranked_repeats(group)
    if not ranking.has_seeds(found):
        return None
    varied = differing(group.trials)
    paths = [path for path in all_keys(each.fields for each in found) if path in varied]
    scalars = ranking.headline(group)
    rows = [
        [
            *(_field(each.fields, path) for path in paths),
            Cell(str(len(each.counted)), len(each.counted)),
            *(_mean(*each.summary(name)) for name in scalars),
        ]
        for each in found
    ]
    return Table([*paths, "seeds", *scalars], rows)


def _field(fields: dict[str, Any], path: str) -> Cell:
    value = fields.get(path, "")
    return Cell(shown(value), value if is_number(value) else None)


def _scalar(trial: Trial, name: str) -> Cell:
    value = trial.scalars.get(name)
    is_stale = value is not None and trial.steps[name] < trial.steps["step"]
    return Cell(figure(value) + (f" at step {trial.steps[name]}" if is_stale else ""), value)


def _mean(mean: float | None, deviation: float | None) -> Cell:
    return Cell(figure(mean) + ("" if deviation is None else f" ± {deviation:.2g}"), mean)
