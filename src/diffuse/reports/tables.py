"""The tables of results, as rows of cells that a terminal and a page both show."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from diffuse.config.fields import all_keys, formatted, is_number, shown
from diffuse.reports import ranking
from diffuse.reports.ranking import Entry
from diffuse.reports.trials import Group, Trial
from diffuse.utils.trees import Json

RANK = "rank"
_FINGERPRINTS = ("data", "trained_on", "content.")


class Cell(NamedTuple):
    """Text to show, and the number to sort it by. A score's `text` ends with its `caveat`."""

    text: str
    number: float | None = None
    std: float | None = None
    caveat: str = ""


class Table(NamedTuple):
    """A row for each entry. The first `field_count` columns are fields, and the rest results."""

    headers: list[str]
    rows: list[list[Cell]]
    field_count: int
    entries: list[Entry]


def differing(trials: Sequence[Trial]) -> list[str]:
    """Returns the fields that are not the same everywhere, or all those of a lone trial."""
    return [
        path
        for path in all_keys(trial.fields for trial in trials)
        if len(trials) == 1 or len({_field(trial.fields, path).text for trial in trials}) > 1
    ]


def label(fields: Json, paths: Sequence[str]) -> str:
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
    cohorts = ranking.cohorts(group, ranking.singles(group))
    entries = [entry for cohort in cohorts for entry in cohort]
    results = {
        "status": [Cell(entry.trials[0].status) for entry in entries],
        "step": [_score(entry, "step") for entry in entries],
    }
    table = _table(group, cohorts, differing(group.trials), results)
    places = {entry.trials[0].folder: place for place, entry in enumerate(entries)}
    order = [places[trial.folder] for trial in trials]
    return table._replace(rows=[table.rows[i] for i in order], entries=[entries[i] for i in order])


def of_seeds(group: Group) -> Table | None:
    """Returns the means and standard deviations that exist, if any trials differ only in a seed."""
    measured = [entry for entry in ranking.repeats(group) if entry.seed_count]
    return of_repeats(group, measured) if any(entry.trials[1:] for entry in measured) else None


def of_repeats(group: Group, only: Sequence[Entry] = ()) -> Table:
    cohorts = ranking.cohorts(group, only or ranking.repeats(group))
    entries = [entry for cohort in cohorts for entry in cohort]
    varied = differing(group.trials)
    paths = [path for path in all_keys(entry.fields for entry in entries) if path in varied]
    results = {"seeds": [_value(entry.seed_count) for entry in entries]}
    seeds = [path for path in varied if path not in paths]
    unlike = [[t for t in entry.furthest if t not in entry.counted] for entry in entries]
    if any(unlike):
        names = (", ".join(label(trial.fields, seeds) for trial in each) for each in unlike)
        results["left out"] = list(map(Cell, names))
    if len({entry.counted[0].step for entry in entries if not entry.has_failed}) > 1:
        results["step"] = [_value(entry.counted[0].step or "") for entry in entries]
    if any(entry.has_failed for entry in entries):
        results["status"] = [Cell(entry.counted[0].status) for entry in entries]
    return _table(group, cohorts, paths, results)


def unlike_settings(entries: Sequence[Entry]) -> dict[str, list[Cell]]:
    """Returns a column for each difference in how they were scored that no field shows already."""
    scored = [(entry.fields, entry.score.settings) for entry in entries if entry.score]
    seen = [[fields.get(path) for fields, _ in scored] for path in all_keys(f for f, _ in scored)]
    columns = {}
    for path in all_keys(settings for _, settings in scored):
        values = [settings.get(path) for _, settings in scored]
        if values not in seen and any(value != values[0] for value in values):
            seen.append(values)
            cells = [_field(entry.score.settings if entry.score else {}, path) for entry in entries]
            short = [Cell(cell.text[:8]) for cell in cells]
            columns[f"scored.{path}"] = short if path.startswith(_FINGERPRINTS) else cells
    return columns


def _table(
    group: Group, cohorts: list[list[Entry]], paths: list[str], results: dict[str, list[Cell]]
) -> Table:
    entries = [entry for cohort in cohorts for entry in cohort]
    columns = [(path, [_field(entry.fields, path) for entry in entries]) for path in paths]
    columns += results.items()
    columns += [(name, [_score(e, name) for e in entries]) for name in ranking.main_scalars(group)]
    stages = [cohort[0].progress for cohort in cohorts if cohort[0].score]
    if len(set(stages)) < len(stages):
        columns.append((RANK, list(_ranks(cohorts))))
    columns += unlike_settings(entries).items()
    rows = [list(row) for row in zip(*(cells for _, cells in columns), strict=True)]
    return Table([header for header, _ in columns], rows, len(paths), entries)


def _ranks(cohorts: list[list[Entry]]) -> Iterable[Cell]:
    """A1, A2, B1: only ranks with the same letter compare."""
    for index, cohort in enumerate(cohorts):
        letter = chr(ord("A") + index % 26) * (1 + index // 26)
        for place, entry in enumerate(cohort, 1):
            yield Cell(f"{letter}{place}" if entry.score and not entry.has_failed else "")


def _field(fields: Json, path: str) -> Cell:
    return _value(fields.get(path, ""))


def _value(value: object) -> Cell:
    return Cell(shown(value), value if is_number(value) else None)


def _score(entry: Entry, name: str) -> Cell:
    if not (found := entry.measurements(name)):
        return Cell("")
    mean, std = entry.summary(name) if found[1:] else (found[0].value, None)
    caveat = f" at step {found[0].step}" * (found[0].step < entry.counted[0].step)
    caveat += f" (n = {len(found)})" * (len(found) < len(entry.counted))
    spread = "" if std is None else f" ± {formatted(float(f'{std:.2g}'))}"
    return Cell(formatted(mean) + spread + caveat, mean, std, caveat)
