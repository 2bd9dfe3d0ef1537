"""A run's records: `run.json` (command, code, data, devices), `config.json`, `failure.json`."""

import importlib.metadata
import itertools
import pathlib
import platform
import subprocess
import sys
from collections.abc import Sequence

from etils import epath

from diffuse import migrations
from diffuse.utils import files
from diffuse.utils.trees import Json

FILENAME = "run.json"
CONFIG_FILENAME = "config.json"
_FAILURE_FILENAME = "failure.json"
FORMAT_VERSION = 1
_FAILURE_FORMAT_VERSION = 1
_PACKAGES = ("diffuse", "jax", "flax", "optax", "kauldron", "orbax-checkpoint", "grain", "numpy")


def of_training(
    run: epath.Path, command: Sequence[str], start: int, devices: Sequence[str], data: Json
) -> Json:
    """Returns the record of a command that trains from step `start` on, after any others."""
    earlier = (read(run) or {}) if start else {}
    command = list(command or sys.argv)
    stages = [s for s in earlier.get("earlier_commands", ()) if s["from_step"] < start]
    last = {"command": earlier.get("command"), "from_step": earlier.get("from_step", 0)}
    stages += [last] if earlier and last["from_step"] < start else []
    if stages and stages[-1]["command"] == command:
        start = stages.pop()["from_step"]
    versions = {name: importlib.metadata.version(name) for name in _PACKAGES}
    return {
        "format_version": FORMAT_VERSION,
        "command": command,
        "from_step": start,
        "earlier_commands": stages,
        "commit": commit(),
        "packages": {"python": platform.python_version(), **versions},
        "devices": list(devices),
        "data": data,
    }


def commands_to_repeat(record: Json) -> list[list[str]]:
    """Returns the commands that make the run again, in order. Most runs have one."""
    stages = [*record.get("earlier_commands", ()), record]
    paused = [[*a["command"], f"--stop_at={b['from_step']}"] for a, b in itertools.pairwise(stages)]
    return [*paused, record["command"]]


def read(run: epath.Path) -> Json | None:
    return files.read_record(run / FILENAME, FORMAT_VERSION)


def read_config(run: epath.Path) -> Json | None:
    path = run / CONFIG_FILENAME
    return migrations.config(files.read_json(path)) if path.exists() else None


def read_failure(run: epath.Path) -> str | None:
    """Returns why the run's last attempt failed, if it did."""
    record = files.read_record(run / _FAILURE_FILENAME, _FAILURE_FORMAT_VERSION)
    return record["message"] if record else None


def write_failure(run: epath.Path, message: str) -> None:
    record = {"format_version": _FAILURE_FORMAT_VERSION, "message": message}
    files.write_json(run / _FAILURE_FILENAME, record)


def clear_failure(run: epath.Path) -> None:
    (run / _FAILURE_FILENAME).unlink(missing_ok=True)


def commit() -> str | None:
    """Returns the commit of the checkout that diffuse runs from, or else of the current folder."""
    checkout = pathlib.Path(__file__).parents[3]
    try:
        described = subprocess.run(
            ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"],
            cwd=checkout if (checkout / "kd_main.py").exists() else None,
            capture_output=True,
            text=True,
        )
    except OSError:
        return None
    return described.stdout.strip() or None
