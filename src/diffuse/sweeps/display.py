"""A sweep on the terminal: one live table, or plain lines when there is no terminal."""

import sys
import time
from collections.abc import Iterable
from typing import Self

import rich.console
import rich.live
import rich.table
import rich.text

from diffuse.config.fields import formatted, printable, shortened
from diffuse.reports import ranking, tables, trials
from diffuse.reports.trials import Group, Trial
from diffuse.utils import files
from diffuse.utils.progress import say

_SECONDS_BETWEEN_LINES = 30.0
_MOST_ROWS, _MOST_FAILURES, _LOG_LINES = 50, 5, 6
_STYLES = {"running": "cyan", "done": "green", "failed": "red", "interrupted": "yellow"}


class Display:
    def __init__(self, sweep: Group) -> None:
        self._sweep, self._paths = sweep, tables.differing(sweep.trials)
        self._live: rich.live.Live | None = None
        self._last_line = time.monotonic()

    def __enter__(self) -> Self:
        if sys.stderr.isatty():
            console = rich.console.Console(file=sys.stderr)
            self._live = rich.live.Live(console=console, auto_refresh=False, transient=True)
            self._live.start()
        return self

    def __exit__(self, *exception: object) -> None:
        if self._live is not None:
            self._live.stop()

    def update(self, changed: Iterable[Trial]) -> None:
        if self._live is not None:
            self._live.update(self._table(self._live.console.height - 4), refresh=True)
            return
        if time.monotonic() - self._last_line >= _SECONDS_BETWEEN_LINES:
            changed = [*changed, *(t for t in self._sweep.trials if t.status == "running")]
        for trial in {trial.folder: trial for trial in changed}.values():
            self._last_line = time.monotonic()
            names = ["step", ranking.criterion(self._sweep).name]
            values = [f"{n} {formatted(trial.scalars[n])}" for n in names if n in trial.scalars]
            say("  ".join([f"{trial.status:<8}", _label(trial, self._paths), *values]))

    def _table(self, height: int) -> rich.table.Table:
        shown = self._sweep.trials
        if len(shown) > height:
            ordered = sorted(ranking.ranked(self._sweep), key=lambda t: t.status != "running")
            shown = ordered[: max(1, height)]
        table = _rendered(tables.of_trials(self._sweep, shown))
        table.caption, table.caption_justify = trials.status_counts(self._sweep), "left"
        return table


def print_results(sweep: Group) -> None:
    """Prints the points, best first, and then any means over seeds."""
    console = rich.console.Console()
    console.width = console.width if console.is_terminal else 1000
    for table in (tables.of_trials(sweep, ranking.ranked(sweep)), tables.of_seeds(sweep)):
        if table is not None:
            console.print("", _rendered(table._replace(rows=table.rows[:_MOST_ROWS])))
            if len(table.rows) > _MOST_ROWS:
                console.print(f" and {len(table.rows) - _MOST_ROWS:,} more")
            if tables.RANK in table.headers:
                console.print(" Not all were scored alike: only ranks with one letter compare.")
    console.print()


def print_failures(sweep: Group) -> None:
    paths = tables.differing(sweep.trials)
    for trial in [trial for trial in sweep.trials if trial.status == "failed"][:_MOST_FAILURES]:
        log = trial.folder / trials.OUTPUT_FILENAME
        say(f"\n{_label(trial, paths)} failed. The end of {files.shortened(log)}:")
        for line in files.last_lines(log, _LOG_LINES):
            say(f"  {printable(line)}")


def _label(trial: Trial, paths: list[str]) -> str:
    return shortened(printable(tables.label(trial.fields, paths)), 200) or trial.folder.name


def _rendered(table: tables.Table) -> rich.table.Table:
    """`Text` keeps rich from reading a value's brackets as markup."""
    headers = (rich.text.Text(printable(header)) for header in table.headers)
    rendered = rich.table.Table(*(rich.table.Column(h, overflow="fold") for h in headers), box=None)
    for row in table.rows:
        texts = (printable(shortened(cell.text)) for cell in row)
        rendered.add_row(*(rich.text.Text(text, _STYLES.get(text, "")) for text in texts))
    return rendered
