"""Sends what the libraries print to a log file, so that the terminal stays readable."""

import contextlib
import faulthandler
import logging
import os
import sys
import tempfile
from collections.abc import Iterator
from typing import IO

from etils import epath

from diffuse.cli import interrupts, last_words
from diffuse.runs import metrics, staging
from diffuse.utils import files, progress

_STDOUT, _STDERR = 1, 2


class Log:
    """Holds the output in a temporary file until there is a run folder to keep it in."""

    def __init__(self, terminal: IO[str], stack: contextlib.ExitStack) -> None:
        self._terminal, self._stack, self._is_kept = terminal, stack, True
        with tempfile.NamedTemporaryFile() as named:  # Nameless from here on, so none is left.
            self._held = stack.enter_context(open(named.name, "a+b"))  # noqa: SIM115
            self._watcher = last_words.Watcher(named.name, terminal)
        stack.callback(lambda: self._watcher.close())
        _divert(_STDERR, self._held, stack)

    def mark_as_survived(self) -> None:
        """What the log holds so far is not the cause of any later crash."""
        self._watcher.forget()

    def keep_in(self, path: epath.Path) -> None:
        if not self._is_kept:
            return
        local = staging.folder(path.parent) / path.name
        with files.writing(str(path)):
            local.parent.mkdir(parents=True, exist_ok=True)
            if local != path and path.exists():
                local.write_bytes(path.read_bytes())
            self._held.seek(0)
            with open(local, "ab") as file:
                file.write(self._held.read())
                file.flush()
                os.dup2(file.fileno(), _STDERR)
            self._watcher.close()
            self._watcher = last_words.Watcher(local, self._terminal)
        self._stack.callback(_upload, path.parent)

    def discard_all(self) -> None:
        """For each process but the first. A command prints its error after this has ended."""
        self._is_kept = False
        nowhere = self._stack.enter_context(open(os.devnull, "w"))  # noqa: SIM115
        self._stack.enter_context(contextlib.redirect_stdout(nowhere))
        self._stack.enter_context(contextlib.redirect_stderr(nowhere))
        _divert(_STDOUT, nowhere, self._stack)


class _Handler(logging.Handler):
    """It has no buffer, which on a full disk would fail again at the end."""

    def __init__(self, log: Log) -> None:
        super().__init__()
        self._log = log

    def emit(self, record: logging.LogRecord) -> None:
        with contextlib.suppress(Exception):
            os.write(_STDERR, f"{self.format(record)}\n".encode(errors="backslashreplace"))
            self._log.mark_as_survived()


@contextlib.contextmanager
def quiet_libraries() -> Iterator[Log]:
    """Diverts logging, warnings and native code's stderr. `sys.stderr` still reaches the user."""
    sys.stderr.flush()
    with contextlib.ExitStack() as stack:
        terminal = stack.enter_context(open(os.dup(_STDERR), "w", 1, errors="backslashreplace"))
        if sys.stderr is sys.__stderr__:
            stack.enter_context(contextlib.redirect_stderr(terminal))
        log = Log(terminal, stack)
        interrupts.before_leaving.append(log.mark_as_survived)
        stack.callback(interrupts.before_leaving.pop)
        if not faulthandler.is_enabled():  # A segmentation fault has no words of its own.
            faulthandler.enable(_STDERR, all_threads=False)
            stack.callback(faulthandler.disable)

        handler = _Handler(log)
        handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(name)s: %(message)s"))
        logging.root.addHandler(handler)
        stack.callback(logging.root.removeHandler, handler)
        progress.LOGGER.addHandler(handler)
        stack.callback(progress.LOGGER.removeHandler, handler)
        stack.callback(progress.LOGGER.setLevel, progress.LOGGER.level)
        progress.LOGGER.setLevel(logging.DEBUG)
        # A full disk is reported once, by the write that matters, and not by every handler.
        stack.callback(setattr, logging, "raiseExceptions", logging.raiseExceptions)
        logging.raiseExceptions = False
        # After a failed save, TensorStore's callbacks complain through this hook.
        stack.callback(setattr, sys, "unraisablehook", sys.unraisablehook)
        sys.unraisablehook = lambda found: logging.warning("Ignored: %r", found.exc_value)
        logging.captureWarnings(True)
        stack.callback(logging.captureWarnings, False)
        stack.enter_context(progress.plain_warnings())
        yield log


def _divert(descriptor: int, file: IO[bytes] | IO[str], stack: contextlib.ExitStack) -> None:
    earlier = os.dup(descriptor)
    stack.callback(os.close, earlier)
    stack.callback(os.dup2, earlier, descriptor)
    os.dup2(file.fileno(), descriptor)


def _upload(run: epath.Path) -> None:
    with contextlib.suppress(Exception):  # It must not hide the error that ended the command.
        metrics.publish(run)
