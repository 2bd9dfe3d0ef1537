"""`results.csv`, with a row for each point, and `summary.csv`, with means over seeds."""

import csv
import io

from etils import epath

from diffuse.reports import tables
from diffuse.runs import ranking
from diffuse.runs.ranking import Entry
from diffuse.runs.trials import Group
from diffuse.runs.values import all_keys, shown
from diffuse.utils import files

RESULTS_FILENAME = "results.csv"
SUMMARY_FILENAME = "summary.csv"


def write(sweep: Group) -> None:
    paths = all_keys(trial.fields for trial in sweep.trials)
    scalars = [name for name in all_keys(t.scalars for t in sweep.trials) if name not in paths]
    entries = ranking.singles(sweep)
    rows: list[list[object]] = [
        [
            *(trial.fields.get(path, "") for path in paths),
            *(trial.status, str(trial.folder)),
            *(trial.scalars.get(name, "") for name in scalars),
        ]
        for trial in sweep.trials
    ]
    _write(sweep.folder / RESULTS_FILENAME, [*paths, "status", "workdir", *scalars], rows, entries)

    entries = [e for league in ranking.leagues(sweep, ranking.repeats(sweep)) for e in league]
    if len(entries) == len(sweep.trials):
        (sweep.folder / SUMMARY_FILENAME).unlink(missing_ok=True)
        return
    paths = all_keys(entry.fields for entry in entries)
    headers = [*paths, "seeds", *(f"{n}_{kind}" for n in scalars for kind in ("mean", "std", "n"))]
    rows = [
        [
            *(entry.fields.get(path, "") for path in paths),
            entry.seed_count,
            *(value for name in scalars for value in _summary(entry, name)),
        ]
        for entry in entries
    ]
    _write(sweep.folder / SUMMARY_FILENAME, headers, rows, entries)


def _summary(entry: Entry, name: str) -> list[object]:
    return [*("" if v is None else v for v in entry.summary(name)), len(entry.measurements(name))]


def _write(
    path: epath.Path, headers: list[str], rows: list[list[object]], entries: list[Entry]
) -> None:
    """Adds how the rows' scores differ in their settings, and their steps if any is behind."""
    more = {
        name: [c.text for c in cells] for name, cells in tables.unlike_settings(entries).items()
    }
    if any(entry.score and entry.score.step < entry.counted[0].step for entry in entries):
        more["scored.step"] = [str(entry.score.step) if entry.score else "" for entry in entries]
    body = ([*row, *rest] for row, *rest in zip(rows, *more.values(), strict=True))
    text = io.StringIO()
    csv.writer(text).writerows(map(_cell, row) for row in ([*headers, *more], *body))
    files.write_text(path, text.getvalue())


def _cell(value: object) -> object:
    """A leading quote keeps a spreadsheet from running text as a formula."""
    if isinstance(value, int | float):
        return value
    text = shown(value)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
