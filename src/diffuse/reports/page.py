"""Writes `report.html`: one file that holds its data, images and scripts."""

import collections
import contextlib
import datetime
import importlib.resources
import logging
import os
import shlex
from collections.abc import Iterator, Sequence

import jinja2
from etils import epath

from diffuse.config.fields import formatted, shortened_apart, shown
from diffuse.errors import RunFailure, UserError
from diffuse.reports import charts, galleries, ranking, table_files, tables, trials
from diffuse.reports.trials import Group, Trial
from diffuse.runs import record
from diffuse.utils import files
from diffuse.utils.progress import say, warn

FILENAME = "report.html"
# The leaders are plotted in full, and at once. The rest are plotted with less detail, on request.
_LEADERS, _MOST_PLOTTED = len(charts.COLOURS), 100
_LONGEST_NAME = 120
_LOG_LINES, _MOST_CLASSES = 15, 50


def write(folder: epath.Path) -> epath.Path:
    """Reports on a run, a sweep or a folder of them, and returns the page's path."""
    groups = trials.find_groups(folder)
    for sweep in (group for group in groups if group.commands):
        table_files.write_paper_tables(sweep)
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


def write_at_end(folder: epath.Path) -> None:
    """Ends a command with the report. A fault is only a warning, and a point gets no page."""
    try:
        if not trials.is_point(folder):
            say(f"Report    {files.shortened(write(folder))}")
    except Exception as error:
        logging.getLogger(__name__).info("The report failed.", exc_info=True)
        warn(f"No report was written ({_cause(error)}). Try `diffuse report` later.")


@contextlib.contextmanager
def recording_outcome(run: epath.Path) -> Iterator[None]:
    """Surrounds training. Notes why it failed, if it does, and then writes the report."""
    record.clear_failure(run)
    try:
        yield
    except Exception as error:
        with contextlib.suppress(OSError):
            record.write_failure(run, _cause(error))
        raise
    finally:
        write_at_end(run)


def _section(group: Group, root: epath.Path) -> dict[str, object]:
    ordered, paths = ranking.ranked(group), tables.differing(group.trials)
    is_sweep, main_scalars = bool(group.commands), ranking.main_scalars(group)
    names = [
        (is_sweep and tables.label(trial.fields, paths)) or _name(trial.folder, root)
        for trial in ordered
    ]
    labels = shortened_apart(names, _LONGEST_NAME)
    plotted = ordered[:_MOST_PLOTTED]
    curves = charts.over_steps(plotted, labels[:_MOST_PLOTTED], _LEADERS)
    main = [curves.pop(name) for name in main_scalars if name in curves]
    seeds = tables.of_seeds(group)
    return {
        "title": _name(group.folder, root) if is_sweep else "Runs",
        "is_sweep": is_sweep,
        "commands": group.commands,
        "status_counts": trials.status_counts(group),
        "criterion": ranking.criterion(group),
        "table": _laid_out(tables.of_trials(group, ordered), names),
        "seeds": seeds and _laid_out(seeds, _names_of_means(group, seeds.entries, root)),
        "over_fields": charts.over_fields(group),
        "curves": main,
        "other_curves": list(curves.values()),
        "galleries": galleries.collect(plotted, _LEADERS),
        "leaders": _LEADERS,
        "plotted": len(plotted),
        "runs": [
            _run(trial, labels[place], place, main_scalars) for place, trial in enumerate(ordered)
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


def _run(trial: Trial, label: str, place: int, main_scalars: list[str]) -> dict[str, object]:
    return {
        "label": label,
        "folder": os.fspath(trial.folder),
        "colour": charts.colour(place) if place < _MOST_PLOTTED else "transparent",
        "status": trial.status,
        "scalars": _scalars(trial, main_scalars),
        "commands": _commands(trial),
        "facts": _about(trial),
        "log": _log_tail(trial) if trial.status == "failed" else None,
    }


def _name(folder: epath.Path, root: epath.Path) -> str:
    return root.name if folder == root else os.fspath(folder).removeprefix(f"{os.fspath(root)}/")


def _scalars(trial: Trial, first: Sequence[str]) -> dict[str, str]:
    """Returns the last value of every scalar."""
    found = {name: trial.measurement(name) for name in (*first, "step", *trial.measured)}
    return {
        name: formatted(last.value) + f" at step {last.step}" * (last.step < trial.step)
        for name, last in found.items()
        if last
    }


def _about(trial: Trial) -> dict[str, str]:
    try:
        ran, config = record.read(trial.folder) or {}, record.read_config(trial.folder) or {}
        model_file = trial.folder / "model.json"
        model = files.read_json(model_file) if model_file.exists() else {}
    except UserError as error:
        return {"Folder": str(trial.folder), "Fault": str(error)}
    classes = model.get("class_names") or []
    devices = collections.Counter[str](ran.get("devices", []))
    more = f", and {len(classes) - _MOST_CLASSES:,} more" * (len(classes) > _MOST_CLASSES)
    settings = (f"{name}={shown(value)}" for name, value in (config.get("aux") or {}).items())
    facts = {
        "Folder": str(trial.folder),
        "Network": shown((config.get("model") or {}).get("network", "")),
        "Settings": ", ".join(settings),
        "Data": ran.get("data", {}).get("name"),
        "Classes": ", ".join(map(str, classes[:_MOST_CLASSES])) + more,
        "Devices": ", ".join(f"{count} × {kind}" for kind, count in devices.items()),
        "Commit": ran.get("commit"),
    }
    return {name: text for name, text in facts.items() if text}


def _commands(trial: Trial) -> list[list[str]]:
    """Returns those that trained it, in order, or else its sweep's command for it."""
    with contextlib.suppress(UserError):  # `_about` names the fault.
        if ran := record.read(trial.folder):
            return record.commands_to_repeat(ran)
    return [trial.command] if trial.command else []


def _log_tail(trial: Trial) -> str:
    """Returns the end of a failed run's log."""
    if lines := files.last_lines(trial.folder / trials.OUTPUT_FILENAME, _LOG_LINES):
        return "\n".join(lines)
    lines = files.last_lines(trial.folder / "train.log", _LOG_LINES)
    cause = record.read_failure(trial.folder)
    return "\n".join(lines + ([f"error: {cause}"] if cause else []))


def _cause(error: Exception) -> str:
    if isinstance(error, UserError | RunFailure):
        return str(error)
    return f"{type(error).__name__}: {error}"[:2000]
