"""Runs jobs on this machine, each on its share of the cores and GPUs."""

import collections
import contextlib
import os
import subprocess
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from diffuse.sweeps.jobs import Job, open_log, outside_any_job
from diffuse.sweeps.resources import Share


class _Started(NamedTuple):
    process: subprocess.Popen[bytes]
    share: Share
    resources: contextlib.ExitStack


class LocalLauncher:
    def __init__(self, shares: Sequence[Share]) -> None:
        self._free = list(reversed(shares))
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
                self._free.append(self._started.pop(name).share)
                started.resources.close()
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


def _start(job: Job, share: Share) -> _Started:
    with contextlib.ExitStack() as resources, _pinned(share.cores), outside_any_job():
        process = subprocess.Popen(
            job.command,
            stdin=subprocess.PIPE,
            stdout=resources.enter_context(open_log(job.log)),
            stderr=subprocess.STDOUT,
            env=os.environ | share.environment,
            # Out of the terminal's reach, so that one Ctrl-C arrives once, through `stop`.
            process_group=0,
        )
        resources.enter_context(process)
        return _Started(process, share, resources.pop_all())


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
