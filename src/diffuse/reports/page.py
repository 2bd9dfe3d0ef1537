"""Writes `report.html`: one file that holds its own data, pictures and scripts."""

import datetime
import importlib.resources
import os
import shlex
import urllib.parse

import jinja2
from etils import epath

from diffuse import files
from diffuse.reports import charts, facts, galleries, papers, tables
from diffuse.runs import finding, ranking, trials
from diffuse.runs.trials import Group, Trial
from diffuse.runs.values import shortened

FILENAME = "report.html"
_MOST_DRAWN = len(charts.COLOURS)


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
    templates.filters |= {"command": shlex.join, "shortened": shortened}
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
    is_sweep = bool(group.commands)
    labels = [
        (is_sweep and tables.label(trial.fields, paths)) or _name(trial.folder, root)
        for trial in ordered
    ]
    drawn, drawn_labels = ordered[:_MOST_DRAWN], labels[:_MOST_DRAWN]
    curves = charts.over_steps(drawn, drawn_labels)
    main = [curves.pop(name) for name in ranking.headline(group) if name in curves]
    seeds = tables.of_seeds(group)
    return {
        "title": _name(group.folder, root) if is_sweep else "Runs",
        "is_sweep": is_sweep,
        "commands": group.commands,
        "census": trials.census(group),
        "criterion": ranking.criterion(group),
        "table": tables.of_trials(group, ordered).results_first(),
        "seeds": seeds and seeds.results_first(),
        "over_fields": charts.over_fields(group),
        "curves": main,
        "other_curves": list(curves.values()),
        "galleries": galleries.collect(drawn, drawn_labels),
        "drawn": len(drawn),
        "runs": [
            _run(*each, index, root) for index, each in enumerate(zip(ordered, labels, strict=True))
        ],
    }


def _run(trial: Trial, label: str, rank: int, root: epath.Path) -> dict[str, object]:
    has_page = trial.folder != root and (trial.folder / FILENAME).exists()
    address = urllib.parse.quote(os.fsencode(f"{_name(trial.folder, root)}/{FILENAME}"))
    return {
        "page": address if has_page else None,
        "label": label,
        "colour": charts.COLOURS[rank] if rank < _MOST_DRAWN else "transparent",
        "status": trial.status,
        "commands": facts.commands(trial),
        "facts": facts.about(trial),
        "log": facts.last_words(trial) if trial.status == "failed" else None,
    }


def _name(folder: epath.Path, root: epath.Path) -> str:
    return root.name if folder == root else os.fspath(folder).removeprefix(f"{os.fspath(root)}/")
