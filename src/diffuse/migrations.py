"""Upgrades what earlier releases stored, as it is read. No other file knows of a release."""

from typing import Any

Record = dict[str, Any]

STATE_ADDED_LATER = ("collections.skipped_updates.causes",)
"""Arrays of the train state that an earlier checkpoint lacks. They start at zero."""
_GRID_OF_STUDENTS = {"type": "karras_grid", "sigma_min": 0.6, "sigma_max": 20.0}


def checkpoint(contents: Record) -> Record:
    """Takes the contents of a checkpoint."""
    if contents["format_version"] < 3 and "data" in contents:
        config = contents["config"] or {}
        flip = config.get("train_ds", {}).get("flip", False)
        contents["data"] |= {"picking": "even", "flip": flip if config else None}
    return contents


def config(stored: Record, data: Record) -> Record:
    """Takes the `config.json` of a run, and the record of the data that it trained on."""
    source = stored.get("train_ds", {}).get("source")
    is_teachers = isinstance(source, dict) and source["__qualname__"].endswith(":data_of")
    if is_teachers and source.get("instead") is None and data and "path" not in data:
        # It took only the name of the teacher's data, or else Fashion-MNIST.
        source["instead"] = stored["aux"]["data"] = data["name"]
    return stored


def model(record: Record) -> Record:
    """Takes a `model.json`."""
    if record["format_version"] < 3 and record.get("task") == "generation":
        grid = record.get("sampler", {}).get("grid", {})
        is_student = _GRID_OF_STUDENTS.items() <= grid.items()
        record["objective"] = {"type": "consistency"} if is_student else None
    return record
