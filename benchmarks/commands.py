"""Runs a `diffuse` command as a child and says what it cost. It works on Linux and macOS."""

import os
import pathlib
import subprocess
import sys
import time
from typing import NamedTuple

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


def cost(arguments: list[str], cache: pathlib.Path) -> Cost:
    command = [sys.executable, "-m", "diffuse", *arguments]
    environment = {**os.environ, "DIFFUSE_CACHE": str(cache)}
    quiet = [(os.POSIX_SPAWN_OPEN, stream, os.devnull, os.O_WRONLY, 0) for stream in (1, 2)]
    start = time.perf_counter()
    child = os.posix_spawn(sys.executable, command, environment, file_actions=quiet)
    _, status, usage = os.wait4(child, 0)
    if status:
        sys.exit(f"This failed: diffuse {' '.join(arguments)}")
    unit = 1 if sys.platform == "darwin" else 1024
    return Cost(time.perf_counter() - start, usage.ru_maxrss * unit / 1e6)
