"""`table.md` and `table.tex`: a sweep's means and standard deviations, to paste into a paper."""

import math
import re
from collections.abc import Callable
from typing import NamedTuple

from diffuse.reports import tables
from diffuse.reports.tables import Cell
from diffuse.runs import ranking
from diffuse.runs.trials import Group
from diffuse.runs.values import printable
from diffuse.utils import files

_DIGITS = 4
_LATEX = {
    **{sign: f"\\{sign}" for sign in "&%$#_{}"},
    **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"},
    **{"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "`": r"\`{}"},
    # After a row's end, LaTeX would read these two as its options.
    **{"[": "{[}", "*": "{*}", '"': r'\texttt{"}'},
}


class _Markup(NamedTuple):
    escaped: Callable[[str], str]
    number: str
    bold: str
    plus_minus: str
    arrows: tuple[str, str]


def write(sweep: Group) -> None:
    for name, text in (("table.md", markdown(sweep)), ("table.tex", latex(sweep))):
        files.write_text(sweep.folder / name, text)


def markdown(sweep: Group) -> str:
    # An underscore within a word is no emphasis, and names are easier to read without a backslash.
    special = re.compile(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])")
    markup = _Markup(lambda text: special.sub(r"\\\g<0>", text), "{}", "**{}**", "±", ("↓", "↑"))
    alignment, (head, *body) = _rows(sweep, markup)
    rule = [{"l": ":--", "r": "--:"}[side] for side in alignment]
    return "".join(f"| {' | '.join(row)} |\n" for row in (head, rule, *body))


def latex(sweep: Group) -> str:
    def escaped(text: str) -> str:
        return re.sub("-(?=-)", "-{}", text.translate(str.maketrans(_LATEX)))

    markup = _Markup(escaped, "${}$", r"\mathbf{{{}}}", r"\pm", (r"$\downarrow$", r"$\uparrow$"))
    alignment, rows = _rows(sweep, markup)
    head, *body = (" & ".join(row) + r" \\" for row in rows)
    lines = [r"% Needs \usepackage{booktabs}.", rf"\begin{{tabular}}{{{alignment}}}", r"\toprule"]
    return "\n".join([*lines, head, r"\midrule", *body, r"\bottomrule", r"\end{tabular}", ""])


def _rows(sweep: Group, markup: _Markup) -> tuple[str, list[list[str]]]:
    """Returns each column's side, `l` or `r`, and the rows, with the headers first."""
    table, scalars = tables.of_repeats(sweep), ranking.headline(sweep)
    by, (leaders, *_) = ranking.criterion(sweep), ranking.leagues(sweep, ranking.repeats(sweep))
    alignment, columns = "", []
    for header, cells in zip(table.headers, zip(*table.rows, strict=True), strict=True):
        title = markup.escaped(printable(header))
        alignment += "r" if any(cell.number is not None for cell in cells) else "l"
        if header == by.name:
            title += f" {markup.arrows[by.is_higher_better]}"
        if header in scalars:
            # Rows that were measured otherwise have no common winner.
            has_winner = header == by.name and len(leaders) > 1 and tables.RANK not in table.headers
            columns.append([title, *_figures(cells, markup, has_winner)])
        else:
            columns.append([title, *(markup.escaped(printable(cell.text)) for cell in cells)])
    return alignment, [list(row) for row in zip(*columns, strict=True)]


def _figures(cells: tuple[Cell, ...], markup: _Markup, has_winner: bool) -> list[str]:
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
