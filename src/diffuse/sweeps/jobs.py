"""What a launcher is given, and what it must do."""

import contextlib
import os
import tempfile
from collections.abc import Iterator, Sequence
from typing import IO, NamedTuple, Protocol

from diffuse.utils import files

_OF_A_JOB = ("SLURM_", "SLURMD_", "SRUN_", "SUBMITIT_")
_OF_THE_CLUSTER = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS", "SLURM_JWT")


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
        """Starts no more jobs, and asks the started ones to save and exit, or else kills them."""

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
