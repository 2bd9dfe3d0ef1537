"""Shares this machine's GPUs and cores among the points that run side by side."""

import importlib.util
import math
import os
import subprocess
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

from diffuse.errors import UserError
from diffuse.utils.progress import say

_Unit = TypeVar("_Unit")
# The fraction of a GPU's memory that JAX takes for itself by default.
_MEMORY_FRACTION = 0.75


class Share(NamedTuple):
    """The cores that a point may use (all, if none are named), and what it sees of the GPUs."""

    cores: tuple[int, ...] = ()
    environment: dict[str, str] = {}  # noqa: RUF012


def of_this_machine(count: int, platforms: str | None) -> list[Share]:
    """`platforms` is the value of `--jax_platforms`."""
    if count == 1:
        return [Share()]
    is_cpu = (platforms or os.environ.get("JAX_PLATFORMS")) == "cpu"
    if not is_cpu and importlib.util.find_spec("libtpu"):
        raise UserError("One process takes all of a host's TPU chips. Drop --parallel.")
    # macOS cannot pin a process to cores.
    cores = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
    gpus = [] if is_cpu or not importlib.util.find_spec("jax_plugins") else _gpus()
    units, kind = (gpus, "GPUs") if gpus else (cores, "cores")
    if 0 < len(units) < count:
        say(f"note: --parallel={count} is more than the {kind} here ({len(units)}), so some share.")
    return divide(count, cores, gpus)


def divide(count: int, cores: Sequence[int], gpus: Sequence[str]) -> list[Share]:
    shares = []
    for index in range(count):
        environment = {"CUDA_VISIBLE_DEVICES": ",".join(_part(gpus, index, count))} if gpus else {}
        if 0 < len(gpus) < count and "XLA_PYTHON_CLIENT_MEM_FRACTION" not in os.environ:
            fraction = _MEMORY_FRACTION / math.ceil(count / len(gpus))
            environment["XLA_PYTHON_CLIENT_MEM_FRACTION"] = f"{fraction:.3f}"
        # Pinning points that must share cores would leave some cores idle.
        pinned = _part(cores, index, count) if count <= len(cores) else ()
        shares.append(Share(tuple(pinned), environment))
    return shares


def _part(units: Sequence[_Unit], index: int, count: int) -> Sequence[_Unit]:
    """Parts are equal, so that a batch which suits one suits them all."""
    size = max(1, len(units) // count)
    start = index * size % len(units)
    return units[start : start + size]


def _gpus() -> list[str]:
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return [name.strip() for name in visible.split(",") if name.strip() not in ("", "-1")]
    try:
        query = ["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"]
        return subprocess.run(query, capture_output=True, text=True, check=True).stdout.split()
    except (OSError, subprocess.CalledProcessError):
        return []
