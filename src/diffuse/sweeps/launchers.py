"""What a launcher of jobs must do, and the one that runs them on this machine."""

import collections
import contextlib
import importlib.util
import math
import os
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from typing import IO, NamedTuple, Protocol, TypeVar

from diffuse.errors import UserError
from diffuse.utils import files
from diffuse.utils.progress import say

_OF_A_JOB = ("SLURM_", "SLURMD_", "SRUN_", "SUBMITIT_")
_OF_THE_CLUSTER = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS", "SLURM_JWT")
_Unit = TypeVar("_Unit")
# The fraction of a GPU's memory that JAX takes for itself by default.
_MEMORY_FRACTION = 0.75


class Job(NamedTuple):
    name: str
    command: list[str]
    log: str


class Launcher(Protocol):
    def submit(self, jobs: Sequence[Job]) -> None: ...

    def poll(self) -> dict[str, int | str]:
        """Returns, by name, the exit status of each job that has just ended, and `queued` or
        `running` for the others that have been handed over."""

    def stop(self, *, force: bool) -> None:
        """Starts no more jobs, and makes the started ones save and exit, or else kills them."""

    def leave(self) -> dict[str, int | str]:
        """Stops the jobs that cannot go on without this process, and returns a last `poll`."""

    @property
    def is_busy(self) -> bool: ...


@contextlib.contextmanager
def outside_any_job() -> Iterator[None]:
    """Hides the Slurm job that this process runs in, whose tasks a point would take for its own.

    submitit's `clean_env` would also hide where the cluster is, and the user's `SBATCH_*` defaults.
    """
    names = [name for name in os.environ if name.startswith(_OF_A_JOB)]
    is_in_a_job = "SLURM_JOB_ID" in names
    hidden = {n: os.environ.pop(n) for n in names if is_in_a_job and n not in _OF_THE_CLUSTER}
    try:
        yield
    finally:
        os.environ.update(hidden)


@contextlib.contextmanager
def open_log(path: str) -> Iterator[IO[bytes]]:
    """Opens a log for a process to add to. An object store gets its copy at the end."""
    log = files.absolute(path)
    log.parent.mkdir(parents=True, exist_ok=True)
    if not files.is_remote(path):
        with open(path, "ab") as file:
            yield file
        return
    with tempfile.TemporaryFile("a+b") as held:
        held.write(log.read_bytes() if log.exists() else b"")
        held.flush()
        try:
            yield held
        finally:
            held.seek(0)
            log.write_bytes(held.read())


class Allocation(NamedTuple):
    """The cores that a point may use (all, if none are named), and what it sees of the GPUs."""

    cores: tuple[int, ...] = ()
    environment: dict[str, str] = {}  # noqa: RUF012


def allocate(count: int, platforms: str | None) -> list[Allocation]:
    """Divides this machine among `count` points. `platforms` is `--jax_platforms`."""
    if count == 1:
        return [Allocation()]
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


def divide(count: int, cores: Sequence[int], gpus: Sequence[str]) -> list[Allocation]:
    allocations = []
    for index in range(count):
        environment = {"CUDA_VISIBLE_DEVICES": ",".join(_part(gpus, index, count))} if gpus else {}
        if 0 < len(gpus) < count and "XLA_PYTHON_CLIENT_MEM_FRACTION" not in os.environ:
            fraction = _MEMORY_FRACTION / math.ceil(count / len(gpus))
            environment["XLA_PYTHON_CLIENT_MEM_FRACTION"] = f"{fraction:.3f}"
        # Pinning points that must share cores would leave some cores idle.
        pinned = _part(cores, index, count) if count <= len(cores) else ()
        allocations.append(Allocation(tuple(pinned), environment))
    return allocations


class _Started(NamedTuple):
    process: subprocess.Popen[bytes]
    allocation: Allocation
    cleanup: contextlib.ExitStack


class LocalLauncher:
    """Runs jobs on this machine, each on its part of the cores and GPUs."""

    def __init__(self, allocations: Sequence[Allocation]) -> None:
        self._free = list(reversed(allocations))
        self._waiting: collections.deque[Job] = collections.deque()
        self._started: dict[str, _Started] = {}

    @property
    def is_busy(self) -> bool:
        return bool(self._waiting or self._started)

    def submit(self, jobs: Sequence[Job]) -> None:
        self._waiting.extend(jobs)

    def poll(self) -> dict[str, int | str]:
        news: dict[str, int | str] = {}
        for name, started in list(self._started.items()):
            if (status := started.process.poll()) is not None:
                news[name] = status
                self._free.append(self._started.pop(name).allocation)
                started.cleanup.close()
        while self._waiting and self._free:
            job = self._waiting.popleft()
            self._started[job.name] = _start(job, self._free.pop())
        return news | dict.fromkeys(self._started, "running")

    def stop(self, *, force: bool) -> None:
        self._waiting.clear()
        for started in self._started.values():
            started.process.kill() if force else started.process.terminate()

    def leave(self) -> dict[str, int | str]:
        self.stop(force=False)
        for started in self._started.values():
            started.process.wait()
        return self.poll()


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


def _start(job: Job, allocation: Allocation) -> _Started:
    with contextlib.ExitStack() as cleanup, _pinned(allocation.cores), outside_any_job():
        process = subprocess.Popen(
            job.command,
            stdin=subprocess.PIPE,
            stdout=cleanup.enter_context(open_log(job.log)),
            stderr=subprocess.STDOUT,
            env=os.environ | allocation.environment,
            # Out of the terminal's reach, so that one Ctrl-C arrives once, through `stop`.
            process_group=0,
        )
        cleanup.enter_context(process)
        return _Started(process, allocation, cleanup.pop_all())


@contextlib.contextmanager
def _pinned(cores: Sequence[int]) -> Iterator[None]:
    """A child inherits this thread's cores, before it can size any thread pool."""
    if not cores:
        yield
        return
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, cores)
    try:
        yield
    finally:
        os.sched_setaffinity(0, before)
