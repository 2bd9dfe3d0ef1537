"""A sweep's results as files: CSV for spreadsheets, and Markdown and LaTeX for a paper."""

import csv
import io
import math
import re
from collections.abc import Callable, Iterable
from typing import NamedTuple

from etils import epath

from diffuse.config.fields import all_keys, printable, shown
from diffuse.reports import ranking, tables
from diffuse.reports.ranking import Entry
from diffuse.reports.tables import Cell
from diffuse.reports.trials import COUNTS, NFE, Group
from diffuse.utils import files

RESULTS_FILENAME = "results.csv"
SUMMARY_FILENAME = "summary.csv"
_DIGITS = 4
_LATEX = {
    **{sign: f"\\{sign}" for sign in "&%$#_{}"},
    **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"},
    **{"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "`": r"\`{}"},
    # After a row's end, LaTeX would read these two as its options.
    **{"[": "{[}", "*": "{*}", '"': r'\texttt{"}'},
}


def write_csv(sweep: Group) -> None:
    """Writes a row for each point, and a summary with means over seeds if there are any."""
    paths = all_keys(trial.fields for trial in sweep.trials)
    scalars = [name for name in all_keys(t.scalars for t in sweep.trials) if name not in paths]
    entries = ranking.singles(sweep)
    rows: list[list[object]] = [
        [
            *(trial.fields.get(path, "") for path in paths),
            *(trial.status, str(trial.folder)),
            *(_scalar(entry, name) for name in scalars),
        ]
        for trial, entry in zip(sweep.trials, entries, strict=True)
    ]
    _write_rows(
        sweep.folder / RESULTS_FILENAME, [*paths, "status", "workdir", *scalars], rows, entries
    )

    entries = [e for cohort in ranking.cohorts(sweep, ranking.repeats(sweep)) for e in cohort]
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
    _write_rows(sweep.folder / SUMMARY_FILENAME, headers, rows, entries)


class _Markup(NamedTuple):
    escaped: Callable[[str], str]
    number: str
    bold: str
    plus_minus: str
    arrows: tuple[str, str]


def write_paper_tables(sweep: Group) -> None:
    for name, text in (("table.md", markdown(sweep)), ("table.tex", latex(sweep))):
        files.write_text(sweep.folder / name, text)
    table, columns = tables.of_repeats(sweep), list[list[object]]()
    for header, cells in zip(table.headers, zip(*table.rows, strict=True), strict=True):
        columns.append(
            [header, *(cell.text if cell.number is None else cell.number for cell in cells)]
        )
        if any(cell.std is not None for cell in cells):
            columns.append([f"{header} std", *("" if c.std is None else c.std for c in cells)])
        if any(cell.caveat for cell in cells):
            columns.append([f"{header} note", *(cell.caveat.strip() for cell in cells)])
    _write_cells(sweep.folder / "table.csv", zip(*columns, strict=True))


def markdown(sweep: Group) -> str:
    # An underscore within a word is no emphasis, and names are easier to read without a backslash.
    special = re.compile(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])")
    markup = _Markup(lambda text: special.sub(r"\\\g<0>", text), "{}", "**{}**", "±", ("↓", "↑"))
    alignment, (head, *body) = _paper_rows(sweep, markup)
    rule = [{"l": ":--", "r": "--:"}[side] for side in alignment]
    return "".join(f"| {' | '.join(row)} |\n" for row in (head, rule, *body))


def latex(sweep: Group) -> str:
    def escaped(text: str) -> str:
        return re.sub("-(?=-)", "-{}", text.translate(str.maketrans(_LATEX)))

    markup = _Markup(escaped, "${}$", r"\mathbf{{{}}}", r"\pm", (r"$\downarrow$", r"$\uparrow$"))
    alignment, rows = _paper_rows(sweep, markup)
    head, *body = (" & ".join(row) + r" \\" for row in rows)
    lines = [r"% Needs \usepackage{booktabs}.", rf"\begin{{tabular}}{{{alignment}}}", r"\toprule"]
    return "\n".join([*lines, head, r"\midrule", *body, r"\bottomrule", r"\end{tabular}", ""])


def _scalar(entry: Entry, name: str) -> object:
    of_score = entry.score.settings.get(name) if entry.score and name == NFE else None
    return of_score or entry.trials[0].scalars.get(name, "")


def _summary(entry: Entry, name: str) -> list[object]:
    return [*("" if v is None else v for v in entry.summary(name)), len(entry.measurements(name))]


def _write_rows(
    path: epath.Path, headers: list[str], rows: list[list[object]], entries: list[Entry]
) -> None:
    """Adds how the rows' scores differ in their settings, and their steps if any is behind."""
    more = {
        name: [c.text for c in cells] for name, cells in tables.unlike_settings(entries).items()
    }
    if any(entry.score and entry.score.step < entry.counted[0].step for entry in entries):
        more["scored.step"] = [str(entry.score.step) if entry.score else "" for entry in entries]
    body = ([*row, *rest] for row, *rest in zip(rows, *more.values(), strict=True))
    _write_cells(path, ([*headers, *more], *body))


def _write_cells(path: epath.Path, rows: Iterable[Iterable[object]]) -> None:
    text = io.StringIO()
    csv.writer(text).writerows(map(_csv_cell, row) for row in rows)
    files.write_text(path, text.getvalue())


def _csv_cell(value: object) -> object:
    """A leading quote keeps a spreadsheet from running text as a formula."""
    if isinstance(value, int | float):
        return value
    text = shown(value)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def _paper_rows(sweep: Group, markup: _Markup) -> tuple[str, list[list[str]]]:
    """Returns each column's side, `l` or `r`, and the rows, with the headers first."""
    table = tables.of_repeats(sweep)
    scalars = {name for trial in sweep.trials for name in trial.scalars} - {"step", *COUNTS}
    by, (leaders, *_) = ranking.criterion(sweep), ranking.cohorts(sweep, ranking.repeats(sweep))
    alignment, columns = "", []
    by_column = zip(*table.rows, strict=True)
    for name, header, cells in zip(table.names, table.headers, by_column, strict=True):
        title = markup.escaped(printable(header))
        alignment += "r" if any(cell.number is not None for cell in cells) else "l"
        if name == by.name:
            title += f" {markup.arrows[by.is_higher_better]}"
        if name in scalars:
            # Rows that were measured otherwise have no common winner.
            has_winner = name == by.name and len(leaders) > 1 and tables.RANK not in table.names
            columns.append([title, *_numbers(cells, markup, has_winner)])
        else:
            columns.append([title, *(markup.escaped(printable(cell.text)) for cell in cells)])
    return alignment, [list(row) for row in zip(*columns, strict=True)]


def _numbers(cells: tuple[Cell, ...], markup: _Markup, has_winner: bool) -> list[str]:
    """One column has one number of decimals, so that its digits line up."""
    smallest = min((abs(cell.number) for cell in cells if cell.number), default=1)
    decimals = max(0, _DIGITS - 1 - math.floor(math.log10(smallest)))
    texts = []
    for cell in cells:
        if cell.number is None:
            texts.append("")
            continue
        text = f"{cell.number:.{decimals}f}"
        text = markup.bold.format(text) if has_winner and cell == cells[0] else text
        text += "" if cell.std is None else f" {markup.plus_minus} {cell.std:.{decimals}f}"
        texts.append(markup.number.format(text) + cell.caveat)
    return texts
