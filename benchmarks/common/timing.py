"""Times jobs. It needs only the standard library, so that PyTorch's side can import it."""

import resource
import statistics
import sys
import time
from collections.abc import Callable, Mapping

Job = Callable[[], object]
"""It must wait for the device before it returns."""
Clock = Callable[[], float]


def seconds_of(job: Job, at_least: float = 0.0, clock: Clock = time.perf_counter) -> float:
    """Repeats a job for at least that long, and returns the seconds of one call."""
    started, repeats = clock(), 0
    while (elapsed := clock() - started) < at_least or not repeats:
        job()
        repeats += 1
    return elapsed / repeats


def medians(
    jobs: Mapping[str, Job], rounds: int, at_least: float = 0.0, clock: Clock = time.perf_counter
) -> dict[str, float]:
    """Interleaves the jobs, so that other load hits them alike. A first round only compiles."""
    for job in jobs.values():
        job()
    seconds = [
        {k: seconds_of(job, at_least, clock) for k, job in jobs.items()} for _ in range(rounds)
    ]
    return {name: statistics.median(each[name] for each in seconds) for name in jobs}


def peak_host_bytes(usage: resource.struct_rusage | None = None) -> int:
    """Of this process, unless a child's `usage` is given."""
    unit = 1 if sys.platform == "darwin" else 1024
    return (usage or resource.getrusage(resource.RUSAGE_SELF)).ru_maxrss * unit
