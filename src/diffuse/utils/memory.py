"""Refuses work that cannot fit in memory, before the system starts to thrash.

Each limit is the most that this process could ever get, so work that fits is never refused.
"""

import contextlib
import math
import pathlib
import resource
import shutil
import sys
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import jax
import psutil
from jax.extend import core

from diffuse.errors import UserError, first_line, is_out_of_memory

# Files of a control group, in version 2 and version 1. Only version 1's swap includes the memory.
_MEMORY_FILES = ("memory.max", "memory.limit_in_bytes")
_SWAP_FILE, _BOTH_FILE = "memory.swap.max", "memory.memsw.limit_in_bytes"


class Limit(NamedTuple):
    """The bytes that each of this process's devices can have, and whose limit that is."""

    size: float
    owner: str

    def __str__(self) -> str:
        return f"{self.owner} has {in_units(self.size, 'B', 1024)}"


def device_limit() -> Limit:
    device, count = jax.local_devices()[0], jax.local_device_count()
    if device.platform != "cpu":
        size = (device.memory_stats() or {}).get("bytes_limit") or math.inf
        return Limit(size, f"each {device.device_kind}")
    size, owner = host_limit()
    return Limit(size / count, owner if count == 1 else f"each of {count} devices in {owner}")


def host_limit(root: pathlib.Path = pathlib.Path("/")) -> Limit:
    """The least of the machine's memory, its control groups' and `ulimit -v`, swap included."""
    memory = psutil.virtual_memory().total
    # macOS adds swap for as long as its disk has room.
    swap = shutil.disk_usage("/").free if sys.platform == "darwin" else psutil.swap_memory().total
    groups = list(_control_groups(root))
    allowed = min(memory, _least(groups, *_MEMORY_FILES)) + min(swap, _least(groups, _SWAP_FILE))
    addresses = resource.getrlimit(resource.RLIMIT_AS)[0]
    limits = [
        Limit(memory + swap, "this machine"),
        Limit(min(allowed, _least(groups, _BOTH_FILE)), "this job or container"),
        Limit(addresses if addresses > 0 else math.inf, "this process, by `ulimit -v`,"),
    ]
    return min(limits, key=lambda limit: limit.size)


def check(program: jax.stages.Traced, what: str, advice: str, at_once: int = 1) -> None:
    """Raises `UserError` if that many calls cannot run together on the same weights.

    Only a program that may not fit is compiled to see.
    """
    if at_once * _all_values(program.jaxpr.jaxpr) <= device_limit().size:
        return
    try:
        compiled = program.lower().compile()
    except jax.errors.JaxRuntimeError as error:
        if not is_out_of_memory(error):  # An accelerator's compiler may refuse it first.
            raise
        raise UserError(f"{what} does not fit in memory ({first_line(error)}). {advice}") from error
    require(needed_by(compiled, at_once), what, advice)


def require(size: int, what: str, advice: str) -> None:
    """Raises `UserError` if a device cannot hold that many bytes."""
    if size > (limit := device_limit()).size:
        needed = in_units(size, "B", 1024)
        raise UserError(f"{what} needs at least {needed} of memory, and {limit}. {advice}")


def needed_by(compiled: jax.stages.Compiled, at_once: int = 1) -> int:
    """Returns the bytes on each device, or 0 if the backend does not say."""
    if (sizes := compiled.memory_analysis()) is None:
        return 0
    outputs = sizes.output_size_in_bytes - sizes.alias_size_in_bytes
    return sizes.argument_size_in_bytes + at_once * (outputs + sizes.temp_size_in_bytes)


def in_units(value: float, unit: str, base: int) -> str:
    power = min(int(math.log(max(value, 1), base)), 5)
    prefix = " KMGTP"[power].strip() + "i" * (base == 1024 and power > 0)
    return f"{value / base**power:.4g} {prefix}{unit}"


def largest_product(program: jax.stages.Traced) -> int:
    """Returns the bytes of the largest result of a matmul or a convolution."""
    names = ("dot_general", "conv_general_dilated")
    steps = (step for step in _steps(program.jaxpr.jaxpr) if step.primitive.name in names)
    return max((_bytes(step.outvars) for step in steps), default=0)


def _all_values(program: core.Jaxpr) -> int:
    """The bytes that it would take if no value were ever fused away, freed or split."""
    return _bytes(program.invars) + sum(_bytes(step.outvars) for step in _steps(program))


def _steps(program: core.Jaxpr) -> Iterator[core.JaxprEqn]:
    yield from program.eqns
    for inner in core.subjaxprs(program):
        yield from _steps(inner)


def _bytes(values: Iterable[core.Var]) -> int:
    arrays = (value.aval for value in values if isinstance(value.aval, jax.core.ShapedArray))
    return sum(array.size * array.dtype.itemsize for array in arrays)


def _control_groups(root: pathlib.Path) -> Iterator[pathlib.Path]:
    """Yields this process's groups and their parents. A container sees its own as the top."""
    with contextlib.suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            if not controllers or "memory" in controllers.split(","):
                top, group = root / "sys/fs/cgroup" / controllers, pathlib.Path(name.lstrip("/"))
                if ".." not in group.parts:  # Otherwise the visible groups do not hold us.
                    yield from (top / part for part in (group, *group.parents))


def _least(groups: list[pathlib.Path], *names: str) -> float:
    found = [math.inf]
    for path in (group / name for group in groups for name in names):
        with contextlib.suppress(OSError, ValueError):  # No such file, or "max".
            found.append(int(path.read_text()))
    return min(found)
