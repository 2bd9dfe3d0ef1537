"""Starts `diffuse` and the benchmarks' own functions in child processes."""

import os
import pathlib
import re
import subprocess
import sys
import time
from collections.abc import Callable, Mapping

ROOT = pathlib.Path(__file__).absolute().parents[2]
DIFFUSE = [sys.executable, "-m", "diffuse"]


def environment() -> dict[str, str]:
    """In it, a child finds the benchmarks and this checkout's package, installed or not."""
    folders = str(ROOT), str(ROOT / "src"), os.environ.get("PYTHONPATH")
    return os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, folders))}


def run(*arguments: object, **flags: object) -> str:
    """Runs a `diffuse` command, and returns its stdout. If it fails, so does the benchmark."""
    given = [f"--{name}={value}" for name, value in flags.items() if value is not None]
    command = [*DIFFUSE, *map(str, arguments), *given]
    done = subprocess.run(command, stdout=subprocess.PIPE, text=True, env=environment())
    if done.returncode:
        sys.exit(done.returncode)
    return done.stdout


def train(
    config: str,
    folder: str | pathlib.Path,
    *flags: str,
    overrides: Mapping[str, object] | None = None,
) -> float:
    """Runs `diffuse train`, and returns its processor seconds."""
    fields = (f"--cfg.{path}={value}" for path, value in (overrides or {}).items())
    before = children_seconds()
    run("train", f"--cfg={config}", f"--workdir={folder}", *fields, *flags)
    return children_seconds() - before


def children_seconds() -> float:
    """The processor time of the children that have ended."""
    times = os.times()
    return times.children_user + times.children_system


def call(module: str, function: Callable[..., object], *arguments: str) -> list[str]:
    """Returns the command that calls a function of a module in a fresh process."""
    code = f"import sys, {module} as it; it.{function.__name__}(*sys.argv[1:])"
    return [sys.executable, "-c", code, *arguments]


def own_cost() -> str:
    """This process's processor time and peak memory so far. It needs Linux."""
    # getrusage would report the parent's peak, which a new process inherits.
    peak = re.findall(r"VmHWM:\s*(\d+)", pathlib.Path("/proc/self/status").read_text())[0]
    return f"{time.process_time():6.1f} s {int(peak) / 1024:6.0f} MB"
