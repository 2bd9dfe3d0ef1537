"""The tables of results, as rows of cells that a terminal and a page both show."""

import os
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from diffuse.config.fields import all_keys, formatted, is_number, shown
from diffuse.errors import UserError, suggest
from diffuse.reports import ranking
from diffuse.reports.ranking import Entry
from diffuse.reports.trials import NFE, Group, Trial
from diffuse.utils.trees import Json

RANK, _NAME = "rank", "name"
_FINGERPRINTS = ("data", "trained_on", "content.")


class Cell(NamedTuple):
    """Text to show, and the number to sort it by. A score's `text` ends with its `caveat`."""

    text: str
    number: float | None = None
    std: float | None = None
    caveat: str = ""


class Table(NamedTuple):
    """A row for each entry. The first `field_count` columns are fields, and the rest results.

    Attributes:
        names: Of the columns. They are the `headers` too, unless the user has chosen others.
    """

    headers: list[str]
    rows: list[list[Cell]]
    field_count: int
    entries: list[Entry]
    names: list[str]


def parse_columns(texts: Sequence[str]) -> dict[str, str]:
    """Reads lists of `NAME` or `NAME=HEADING`. A heading's own comma has a backslash before it."""
    columns = {}
    for item in (item for text in texts for item in re.split(r"(?<!\\),", text) if item.strip()):
        name, has_heading, heading = (part.strip() for part in item.partition("="))
        if name in columns:
            raise UserError(f"--columns names {name!r} twice. Name each column once.")
        columns[name] = heading.replace("\\,", ",") if has_heading else name
    return columns


def resolved(name: str, known: Sequence[str]) -> str | None:
    """Finds a column in any letter case, and a field by its last names too."""
    ending = f".{name}".casefold()
    found = [each for each in known if f".{each}".casefold().endswith(ending)]
    found = [name] if name in known else [f for f in found if not f.startswith("scored.")] or found
    if len(found) > 1:
        raise UserError(f"The column {name!r} could be {' or '.join(found[:4])}. Give it in full.")
    return found[0] if found else None


def choose_columns(groups: Sequence[Group], chosen: dict[str, str]) -> None:
    """Gives each group those of the columns that it has, and refuses one that none has."""
    offered = [column_names(group) for group in groups]
    for name in chosen:
        if not any(resolved(name, known) for known in offered):
            hint = suggest(name, {each for known in offered for each in known})
            raise UserError(f"There is no column {name!r}. {hint} Write a heading's comma as \\,")
    for group, known in zip(groups, offered, strict=True):
        group.columns = {
            full: heading for name, heading in chosen.items() if (full := resolved(name, known))
        }


def column_names(group: Group) -> list[str]:
    entries = ranking.repeats(group)
    return list(_every_column(group, entries) | unlike_settings(entries))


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
        # What only some solvers have, such as `eta`, differs only if it does among those.
        kinds = [settings.get(f"{path.rpartition('.')[0]}.type") for _, settings in scored]
        kinds = [None] * len(values) if path.endswith(".type") else kinds
        differs = len(set(zip(kinds, map(shown, values), strict=True))) > len(set(kinds))
        if differs and path != NFE and values not in seen:
            seen.append(values)
            cells = [_field(entry.score.settings if entry.score else {}, path) for entry in entries]
            short = [Cell(cell.text[:8]) for cell in cells]
            columns[f"scored.{path}"] = short if path.startswith(_FINGERPRINTS) else cells
    return columns


def _table(
    group: Group, cohorts: list[list[Entry]], paths: list[str], results: dict[str, list[Cell]]
) -> Table:
    entries = [entry for cohort in cohorts for entry in cohort]
    columns = {path: [_field(entry.fields, path) for entry in entries] for path in paths}
    columns |= results
    if any(cell.text for cell in _evaluations(entries)):
        columns[NFE] = _evaluations(entries)
    columns |= {name: [_score(e, name) for e in entries] for name in ranking.main_scalars(group)}
    stages = [cohort[0].progress for cohort in cohorts if cohort[0].score]
    if len(set(stages)) < len(stages):
        columns[RANK] = list(_ranks(cohorts))
    columns |= unlike_settings(entries)
    if group.columns:
        # No choice hides that the rows were not scored alike.
        every = _every_column(group, entries) | columns
        kept = [*group.columns, *[RANK] * (RANK in columns)]
        columns = {name: every[name] for name in kept if name in every} or columns
    rows = [list(row) for row in zip(*columns.values(), strict=True)]
    headers = [group.columns.get(name, name) for name in columns]
    return Table(headers, rows, 0 if group.columns else len(paths), entries, list(columns))


def _every_column(group: Group, entries: Sequence[Entry]) -> dict[str, list[Cell]]:
    scalars = all_keys(trial.scalars for trial in group.trials)
    columns = {name: [_score(entry, name) for entry in entries] for name in scalars}
    for path in all_keys(trial.fields for trial in group.trials):
        columns[path] = [_field(entry.fields, path) for entry in entries]
    names = [[os.path.relpath(t.folder, group.folder) for t in entry.counted] for entry in entries]
    return columns | {
        _NAME: [Cell(", ".join(group.folder.name if n == "." else n for n in ns)) for ns in names],
        "status": [Cell(entry.counted[0].status) for entry in entries],
        "step": [_value(entry.counted[0].step or "") for entry in entries],
        "seeds": [_value(entry.seed_count) for entry in entries],
        NFE: _evaluations(entries),
    }


def _evaluations(entries: Sequence[Entry]) -> list[Cell]:
    """Those behind the score that ranks: another evaluator may sample otherwise."""
    return [_field(entry.score.settings if entry.score else {}, NFE) for entry in entries]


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
