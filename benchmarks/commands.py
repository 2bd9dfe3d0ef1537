"""Runs `diffuse` commands as children, and says what they cost. It works on Linux and macOS."""

import csv
import os
import pathlib
import subprocess
import sys
import tempfile
import time
from typing import NamedTuple

DIFFUSE = [sys.executable, "-m", "diffuse"]
# Made in a process of its own, because a child's peak starts from its parent's memory.
_MAKE_MODEL = """
import sys, jax
from diffuse.diffusion import Process, Sampler
from diffuse.models import export
from diffuse.models.description import Description
from diffuse.models.model import Model
from diffuse.nn import DiT

network = DiT(width=16, depth=1, heads=2, patch=8)
description = Description(network, Process(), (32, 32, 3), sampler=Sampler(steps=1))
export.write(Model(description, jax.jit(description.init_params)(jax.random.key(0))), sys.argv[1])
"""


class Cost(NamedTuple):
    seconds: float
    megabytes: float


def write_micro_model(folder: pathlib.Path) -> None:
    """A DiT on 32×32 colour images, so small that any growth comes from the code around it."""
    subprocess.run([sys.executable, "-c", _MAKE_MODEL, folder], check=True)


def cost(arguments: list[str], cache: pathlib.Path | None = None) -> Cost:
    """Shows the command's output only if it fails. `cache` replaces the user's cache folder."""
    environment = os.environ | ({"DIFFUSE_CACHE": str(cache)} if cache else {})
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        held = [(os.POSIX_SPAWN_DUP2, output.fileno(), stream) for stream in (1, 2)]
        start = time.perf_counter()
        child = os.posix_spawn(DIFFUSE[0], [*DIFFUSE, *arguments], environment, file_actions=held)
        _, status, usage = os.wait4(child, 0)
        if status:
            output.seek(0)
            sys.exit(f"{output.read()}This failed: diffuse {' '.join(arguments)}")
    unit = 1 if sys.platform == "darwin" else 1024
    return Cost(time.perf_counter() - start, usage.ru_maxrss * unit / 1e6)


def train(config: str, folder: os.PathLike[str], *flags: str) -> None:
    """Shows the launcher's output on stderr, and exits if it fails."""
    command = [*DIFFUSE, "train", f"--cfg={config}", f"--workdir={folder}", *flags]
    if status := subprocess.call(command, stdout=sys.stderr):
        sys.exit(status)


def children_seconds() -> float:
    """The processor time of the commands that have ended."""
    times = os.times()
    return times.children_user + times.children_system


def sweep_rows(config: str, folder: pathlib.Path, *flags: str) -> list[dict[str, str]]:
    """Runs the sweep that `flags` name, and returns its results."""
    train(config, folder, *flags)
    with open(folder / "results.csv", newline="") as file:
        return list(csv.DictReader(file))
