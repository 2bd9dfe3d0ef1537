"""Real launcher processes that start quickly, with faults that strike at an exact moment.

They are forked from a server that has imported the trainer and has not started JAX.
"""

import atexit
import dataclasses
import functools
import multiprocessing
import multiprocessing.forkserver
import os
import pathlib
import re
import runpy
import signal
import sys
import tempfile
import time
from collections.abc import Callable
from unittest import mock

import psutil

PATIENCE = 600
# Read while the libraries are imported. No process may look for a cloud's metadata server.
_SERVER_ENVIRONMENT = {
    "TQDM_DISABLE": "1",
    "TF_CPP_MIN_LOG_LEVEL": "3",
    "NO_GCE_CHECK": "true",
    "EPATH_USE_TF": "0",
    "FSSPEC_GCS_TOKEN": "anon",
    "GCSFS_NO_TELEMETRY": "1",
    "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
}


@dataclasses.dataclass
class Trap:
    """Acts when the process itself makes a file operation on a matching path for the n-th time."""

    event: str
    path: str
    action: signal.Signals | Callable[[], None]
    count: int = 1

    def __call__(self, event, arguments):
        if event == self.event and re.search(self.path, " ".join(map(str, arguments[:2]))):
            self.count -= 1
            if self.count == 0 and callable(self.action):
                self.action()
            elif self.count == 0:
                signal.raise_signal(self.action)


class Call:
    """A function of a test file. pytest gives those files names that cannot be imported."""

    def __init__(self, function, *arguments):
        self._file, self._name = function.__code__.co_filename, function.__name__
        self._arguments = arguments

    def __call__(self):
        return runpy.run_path(self._file)[self._name](*self._arguments)


@dataclasses.dataclass
class Gate:
    """As a trap's action, it holds one thread until the test opens it."""

    folder: pathlib.Path

    def __call__(self):
        (self.folder / "reached").touch()
        wait_for((self.folder / "opened").exists)

    def is_reached(self):
        return (self.folder / "reached").exists()

    def open(self):
        (self.folder / "opened").touch()


def at_row(number, action):
    """Strikes as the process is about to log its n-th row of training."""
    return Trap("open", r"(metrics|\d+-\w+)\.jsonl a$", action, number)


class Process:
    """Runs `diffuse` with these arguments, or else a `Call`. Use it in a `with` block."""

    def __init__(self, work, *traps, environment=None):
        self._folder = tempfile.TemporaryDirectory()
        self._output = pathlib.Path(self._folder.name) / "output"
        self._output.touch()
        arguments = work, traps, environment or {}, self._output
        self._process = _server().Process(target=_main, args=arguments)
        self._process.start()
        self.pid = self._process.pid

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._process.kill()
        self._process.join()
        self._last_output = self.output
        self._folder.cleanup()

    @property
    def output(self):
        return self._output.read_text() if self._output.exists() else self._last_output

    @property
    def status(self):
        return self._process.exitcode

    def wait(self):
        self._process.join(PATIENCE)
        assert self.status is not None, f"It did not end.\n{self.output}"
        return self.status

    def send(self, *numbers):
        for number in numbers:
            os.kill(self.pid, number)

    def wait_for(self, condition):
        wait_for(lambda: self.status is not None or condition())
        assert condition(), f"It ended with {self.status}.\n{self.output}"

    def wait_until_stopped(self):
        self.wait_for(lambda: state_of(self.pid) == psutil.STATUS_STOPPED)


def run(work, *traps, environment=None):
    with Process(work, *traps, environment=environment) as process:
        process.wait()
    return process


def wait_for(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "It never happened."
        time.sleep(0.05)


def state_of(pid):
    try:
        return psutil.Process(pid).status()
    except psutil.NoSuchProcess:
        return psutil.STATUS_DEAD


def is_gone(pid):
    return state_of(pid) in (psutil.STATUS_DEAD, psutil.STATUS_ZOMBIE)


@functools.cache
def _server():
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["diffuse.training", "diffuse.cli.single_run", "pytest"])
    with mock.patch.dict(os.environ, _SERVER_ENVIRONMENT):
        multiprocessing.forkserver.ensure_running()
    return context


def _main(work, traps, environment, output):
    from diffuse.cli.main import main

    os.environ.update(environment)
    with open(output, "a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    for trap in traps:
        sys.addaudithook(trap)
    status = work() if callable(work) else main(work)
    atexit._run_exitfuncs()  # A forked process would skip them.
    sys.exit(status)
