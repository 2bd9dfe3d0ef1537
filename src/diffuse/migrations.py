"""Upgrades what earlier releases stored, as it is read. No other file knows of a release."""

from typing import Any

Record = dict[str, Any]

STATE_ADDED_LATER = ("collections.skipped_updates.causes",)
"""Arrays of the train state that an earlier checkpoint lacks. They start at zero."""
_LABELS = [{"label_column": column} for column in ("none", "folders", 2, 3, 4)]
# The options that give what the first two releases read, where the default has changed since.
_EARLIER_READINGS: list[Record] = [
    *_LABELS,
    *({"split": "all"} | labels for labels in ({}, *_LABELS)),
    *({"white": white} for white in (65535, 255, 1)),
    {"all_images": True},
    {"all_images": True, "label_column": "folders"},
    {"turn_masks": False},
    {"caption_column": "txt"},
    {"on_error": "skip"},
]
_GRID_OF_STUDENTS = {"type": "karras_grid", "sigma_min": 0.6, "sigma_max": 20.0}


def checkpoint(contents: Record) -> Record:
    """Takes the contents of a checkpoint."""
    if contents["format_version"] < 3 and contents.get("data"):
        contents["data"] = data(contents["data"], contents["config"])
    return contents


def data(record: Record, config: Record | None) -> Record:
    """Takes a run's record of its data, and its config."""
    if "settings" in record:
        return record
    given = (config or {}).get("train_ds", {})
    settings = {name: value for name, value in given.items() if not isinstance(value, dict)}
    source = settings.get("source", record["name"])
    settings |= {"flip": given.get("flip", False)} if config else {}
    kept = {"kept": {"picking": "even"}, "readings": _EARLIER_READINGS}
    return record | {"source": source, "settings": settings, **kept}


def config(stored: Record, trained_on: Record | None) -> Record:
    """Takes the `config.json` of a run, and the record of the data that it trained on."""
    source = stored.get("train_ds", {}).get("source")
    is_teachers = isinstance(source, dict) and source["__qualname__"].endswith(":data_of")
    if is_teachers and trained_on and "fingerprint" not in stored["train_ds"]:
        # It took only the name of the teacher's data, or else Fashion-MNIST.
        source["instead"] = stored["aux"]["data"] = source.get("instead") or trained_on["name"]
    return stored


def model(record: Record) -> Record:
    """Takes a `model.json`."""
    if record["format_version"] < 3 and record.get("task") == "generation":
        grid = record.get("sampler", {}).get("grid", {})
        is_student = _GRID_OF_STUDENTS.items() <= grid.items()
        record["objective"] = {"type": "consistency"} if is_student else None
    return record
