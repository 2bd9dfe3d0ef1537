"""`results.csv`, with a row for each point, and `summary.csv`, with means over seeds."""

import csv
import io
from collections.abc import Iterable
from typing import Any

from etils import epath

from diffuse import files
from diffuse.runs import ranking
from diffuse.runs.trials import Group
from diffuse.runs.values import all_keys, shown

RESULTS_FILENAME = "results.csv"
SUMMARY_FILENAME = "summary.csv"


def write(sweep: Group) -> None:
    paths = all_keys(trial.fields for trial in sweep.trials)
    scalars = [name for name in all_keys(t.scalars for t in sweep.trials) if name not in paths]
    rows = (
        [
            *(trial.fields.get(path, "") for path in paths),
            trial.status,
            str(trial.folder),
            *(trial.scalars.get(name, "") for name in scalars),
        ]
        for trial in sweep.trials
    )
    _write(sweep.folder / RESULTS_FILENAME, [*paths, "status", "workdir", *scalars], rows)
    _write_summary(sweep, scalars)


def _write_summary(sweep: Group, scalars: list[str]) -> None:
    found = ranking.ranked_repeats(sweep)
    if not ranking.has_seeds(found):
        (sweep.folder / SUMMARY_FILENAME).unlink(missing_ok=True)
        return
    paths = all_keys(each.fields for each in found)
    headers = [*paths, "seeds", *(f"{name}_{kind}" for name in scalars for kind in ("mean", "std"))]
    rows = (
        [
            *(each.fields.get(path, "") for path in paths),
            len(each.counted),
            *("" if v is None else v for name in scalars for v in each.summary(name)),
        ]
        for each in found
    )
    _write(sweep.folder / SUMMARY_FILENAME, headers, rows)


def _write(path: epath.Path, headers: list[str], rows: Iterable[list[Any]]) -> None:
    text = io.StringIO()
    csv.writer(text).writerows(map(_cell, row) for row in (headers, *rows))
    files.write_text(path, text.getvalue())


def _cell(value: Any) -> Any:
    """A leading quote keeps a spreadsheet from running text as a formula."""
    if isinstance(value, int | float):
        return value
    text = shown(value)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
