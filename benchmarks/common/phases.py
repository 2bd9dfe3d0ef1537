"""Splits a process's time into start-up, compiling and work, by sampling its threads' stacks.

It imports no library, so that a command loads them in its own order.
"""

import collections
import json
import os
import resource
import sys
import threading
import time
import types
from collections.abc import Iterator

from benchmarks.common.timing import Clock, peak_host_bytes

START_UP, COMPILING, WORK = PHASES = "start-up", "compiling", "work"
_INTERVAL = 0.01
_IMPORTING = "_find_and_load"
# JAX's functions that trace, lower, and compile or read the compilation cache.
_COMPILING = {"trace_to_jaxpr", "trace_to_jaxpr_dynamic", "lower_sharding_computation"}
_COMPILING |= {"from_hlo", "compile_or_get_cached"}


def processor_seconds() -> float:
    """Of this process, and of its children that have ended."""
    times = os.times()
    return time.process_time() + times.children_user + times.children_system


CLOCKS: dict[str, Clock] = {"wall": time.perf_counter, "processor": processor_seconds}


class Stopwatch:
    """Start-up is the time in imports, whenever they happen."""

    def __init__(self, clock: Clock) -> None:
        self._clock, self._last = clock, clock()
        self._seconds, self._lock = collections.Counter[str](), threading.Lock()
        self._seconds[START_UP] = time.process_time()  # The interpreter's own.
        threading.Thread(target=self._watch, daemon=True).start()

    def lap(self) -> dict[str, float]:
        """Returns the seconds of each phase since the last lap, and the peak bytes so far."""
        with self._lock:
            self._add(WORK)
            seconds = {phase: self._seconds.pop(phase, 0.0) for phase in PHASES}
        children = peak_host_bytes(resource.getrusage(resource.RUSAGE_CHILDREN))
        return seconds | {"peak": max(peak_host_bytes(), children)}

    def _watch(self) -> None:
        while True:
            time.sleep(_INTERVAL)
            with self._lock:
                self._add(_phase())

    def _add(self, phase: str) -> None:
        now = self._clock()
        self._seconds[phase] += now - self._last
        self._last = now


def _phase() -> str:
    names = {name for frame in sys._current_frames().values() for name in _callers(frame)}
    return START_UP if _IMPORTING in names else COMPILING if names & _COMPILING else WORK


def _callers(frame: types.FrameType | None) -> Iterator[str]:
    while frame:
        yield frame.f_code.co_name
        frame = frame.f_back


def of_command(clock: str, *arguments: str) -> None:
    """Runs a `diffuse` command, and prints its lap on the last line."""
    stopwatch = Stopwatch(CLOCKS[clock])
    from diffuse.cli.main import main

    if status := main(arguments):
        sys.exit(status)
    print(json.dumps(stopwatch.lap()))
