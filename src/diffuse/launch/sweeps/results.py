"""`results.csv`, and the table that ends a sweep."""

import csv
import dataclasses
import io
import math
import re
from collections.abc import Iterable, Sequence
from typing import Any

import rich.console
import rich.table
import rich.text
from etils import epath

from diffuse import files
from diffuse.launch.sweeps.points import Point, shown
from diffuse.runs import metrics

FILENAME = "results.csv"


@dataclasses.dataclass
class Outcome:
    """A point's state: pending, running, done, paused or failed."""

    point: Point
    workdir: epath.Path
    status: str = "pending"
    scalars: dict[str, float] = dataclasses.field(default_factory=dict)

    def update(self, status: str) -> None:
        self.status, self.scalars = status, metrics.last_scalars(self.workdir)


def write_csv(folder: epath.Path, outcomes: Sequence[Outcome]) -> None:
    paths = _union(outcome.point.overrides for outcome in outcomes)
    scalars = [name for name in _union(o.scalars for o in outcomes) if name not in paths]
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(map(_cell, [*paths, "status", "workdir", *scalars]))
    for outcome in outcomes:
        values = [outcome.point.overrides.get(path, "") for path in paths]
        values += [outcome.status, outcome.workdir]
        writer.writerow(map(_cell, values + [outcome.scalars.get(name, "") for name in scalars]))
    files.write_text(folder / FILENAME, text.getvalue())


def print_table(outcomes: Sequence[Outcome]) -> None:
    """Ranks by the Fréchet distance if there is one, or else by the last loss."""
    paths = _union(outcome.point.overrides for outcome in outcomes)
    names = _union(outcome.scalars for outcome in outcomes)
    distances = [n for n in names if re.fullmatch(r"fid|fd_.*(?<!_spread)(?<!_spatial)", n)]
    columns = [name for name in (*distances, "held_out_loss", "loss", "step") if name in names]

    def rank(outcome: Outcome) -> tuple[bool, float]:
        score = outcome.scalars.get(columns[0], math.inf) if columns else 0
        return outcome.status == "failed", score

    headers = (rich.table.Column(rich.text.Text(n)) for n in (*paths, "status", *columns))
    table = rich.table.Table(*headers, box=None)
    for outcome in sorted(outcomes, key=rank):
        cells = [shown(outcome.point.overrides.get(path, "")) for path in paths] + [outcome.status]
        values = (outcome.scalars.get(name, "") for name in columns)
        cells += [f"{value:.5g}" if isinstance(value, float) else str(value) for value in values]
        table.add_row(*map(rich.text.Text, cells))
    console = rich.console.Console()
    console.width = console.width if console.is_terminal else 1000
    console.print(table)


def _union(mappings: Iterable[dict[str, Any]]) -> list[str]:
    return list(dict.fromkeys(name for mapping in mappings for name in mapping))


def _cell(value: Any) -> Any:
    """A leading quote keeps a spreadsheet from running text as a formula."""
    if isinstance(value, int | float):
        return value
    text = shown(value)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
