"""What a launcher is given, and what it must do."""

import contextlib
import tempfile
from collections.abc import Iterator, Sequence
from typing import IO, NamedTuple, Protocol

from diffuse import files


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
