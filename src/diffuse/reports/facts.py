"""What the page says about one run."""

import collections
import contextlib
from collections.abc import Sequence

from diffuse.errors import UserError
from diffuse.runs import failures, record, trials
from diffuse.runs.trials import Trial
from diffuse.runs.values import figure, shown
from diffuse.utils import files

_LOG_LINES, _MOST_CLASSES = 15, 50


def scalars(trial: Trial, first: Sequence[str]) -> dict[str, str]:
    """Returns the last value of every scalar."""
    found = {name: trial.measurement(name) for name in (*first, "step", *trial.measured)}
    return {
        name: figure(last.value) + f" at step {last.step}" * (last.step < trial.step)
        for name, last in found.items()
        if last
    }


def about(trial: Trial) -> dict[str, str]:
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


def commands(trial: Trial) -> list[list[str]]:
    """Returns those that trained it, in turn, or else its sweep's command for it."""
    with contextlib.suppress(UserError):  # `about` names the fault.
        if ran := record.read(trial.folder):
            return record.commands_to_repeat(ran)
    return [trial.command] if trial.command else []


def last_words(trial: Trial) -> str:
    """Returns the end of a failed run's log."""
    if lines := trials.last_lines(trial.folder / trials.OUTPUT_FILENAME, _LOG_LINES):
        return "\n".join(lines)
    lines = trials.last_lines(trial.folder / "train.log", _LOG_LINES)
    cause = failures.read(trial.folder)
    return "\n".join(lines + ([f"error: {cause}"] if cause else []))
