"""Writes `report.html`: one file that holds its own data, pictures and scripts."""

import datetime
import importlib.resources
import os
import shlex

import jinja2
from etils import epath

from diffuse.reports import charts, facts, galleries, papers, tables
from diffuse.runs import finding, ranking, trials
from diffuse.runs.trials import Group, Trial
from diffuse.runs.values import shortened_apart
from diffuse.utils import files

FILENAME = "report.html"
# The leaders are drawn in full, and at once. The rest are drawn with less detail, when asked for.
_LEADERS, _MOST_DRAWN = len(charts.COLOURS), 100
_LONGEST_NAME = 120


def write(folder: epath.Path) -> epath.Path:
    """Reports on a run, a sweep or a folder of them, and returns the page's path."""
    groups = finding.groups(folder)
    for sweep in (group for group in groups if group.commands):
        papers.write(sweep)
    sections = [_section(group, folder) for group in groups]
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("diffuse.reports", "assets"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters["command"] = shlex.join
    plotly = importlib.resources.files("plotly") / "package_data" / "plotly.min.js"
    page = templates.get_template("report.html").render(
        title=folder.name,
        written=datetime.datetime.now().astimezone().strftime("%Y-%m-%d %H:%M %Z"),
        sections=sections,
        plotly=plotly.read_text(encoding="utf-8"),
    )
    # A file's name on Linux need not be valid UTF-8.
    files.write_text(folder / FILENAME, page.encode(errors="replace").decode())
    return folder / FILENAME


def _section(group: Group, root: epath.Path) -> dict[str, object]:
    ordered, paths = ranking.ranked(group), tables.differing(group.trials)
    is_sweep, headline = bool(group.commands), ranking.headline(group)
    names = [
        (is_sweep and tables.label(trial.fields, paths)) or _name(trial.folder, root)
        for trial in ordered
    ]
    labels = shortened_apart(names, _LONGEST_NAME)
    drawn = ordered[:_MOST_DRAWN]
    curves = charts.over_steps(drawn, labels[:_MOST_DRAWN], _LEADERS)
    main = [curves.pop(name) for name in headline if name in curves]
    seeds = tables.of_seeds(group)
    return {
        "title": _name(group.folder, root) if is_sweep else "Runs",
        "is_sweep": is_sweep,
        "commands": group.commands,
        "census": trials.census(group),
        "criterion": ranking.criterion(group),
        "table": _laid_out(tables.of_trials(group, ordered), names),
        "seeds": seeds and _laid_out(seeds, _names_of_means(group, seeds.entries, root)),
        "over_fields": charts.over_fields(group),
        "curves": main,
        "other_curves": list(curves.values()),
        "galleries": galleries.collect(drawn, _LEADERS),
        "leaders": _LEADERS,
        "drawn": len(drawn),
        "runs": [
            _run(trial, labels[place], place, headline) for place, trial in enumerate(ordered)
        ],
    }


def _laid_out(table: tables.Table, names: list[str]) -> dict[str, object]:
    """A narrow window shows only the first columns: the name, and the score that ranks.

    Each cell comes with the text that there is room for.
    """
    columns = list(zip(table.headers, zip(*table.rows, strict=True), strict=True))
    fields, results = columns[: table.field_count], columns[table.field_count :]
    results.sort(key=lambda column: column[0] != table.entries[0].by)
    shown = [zip(map(tables.Cell, names), shortened_apart(names, _LONGEST_NAME), strict=True)]
    for _, cells in results + fields:
        shown.append(zip(cells, shortened_apart([cell.text for cell in cells]), strict=True))
    headers = [header for header, _ in results + fields]
    return {"headers": headers, "rows": list(zip(*shown, strict=True))}


def _names_of_means(group: Group, entries: list[ranking.Entry], root: epath.Path) -> list[str]:
    if not group.commands:
        return [", ".join(_name(trial.folder, root) for trial in e.counted) for e in entries]
    paths = tables.differing(group.trials)
    return [tables.label(entry.fields, paths) or "defaults" for entry in entries]


def _run(trial: Trial, label: str, place: int, headline: list[str]) -> dict[str, object]:
    return {
        "label": label,
        "folder": os.fspath(trial.folder),
        "colour": charts.colour(place) if place < _MOST_DRAWN else "transparent",
        "status": trial.status,
        "scalars": facts.scalars(trial, headline),
        "commands": facts.commands(trial),
        "facts": facts.about(trial),
        "log": facts.last_words(trial) if trial.status == "failed" else None,
    }


def _name(folder: epath.Path, root: epath.Path) -> str:
    return root.name if folder == root else os.fspath(folder).removeprefix(f"{os.fspath(root)}/")
