"""`run.json`: what ran, with which code, on which data and devices."""

import importlib.metadata
import pathlib
import platform
import subprocess
import sys
from collections.abc import Sequence
from typing import Any

from etils import epath

from diffuse import files

FILENAME = "run.json"
CONFIG_FILENAME = "config.json"
FORMAT_VERSION = 1
_PACKAGES = ("diffuse", "jax", "flax", "optax", "kauldron", "orbax-checkpoint", "grain", "numpy")


def write(
    run: epath.Path, *, command: Sequence[str], devices: Sequence[str], data: dict[str, Any]
) -> None:
    versions = {name: importlib.metadata.version(name) for name in _PACKAGES}
    record = {
        "format_version": FORMAT_VERSION,
        "command": list(command or sys.argv),
        "commit": commit(),
        "packages": {"python": platform.python_version(), **versions},
        "devices": list(devices),
        "data": data,
    }
    files.write_json(run / FILENAME, record)


def read(run: epath.Path) -> dict[str, Any] | None:
    if not (run / FILENAME).exists():
        return None
    record = files.read_json(run / FILENAME)
    files.check_format_version(record, FORMAT_VERSION, run / FILENAME)
    return record


def read_config(run: epath.Path) -> dict[str, Any] | None:
    path = run / CONFIG_FILENAME
    return files.read_json(path) if path.exists() else None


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
