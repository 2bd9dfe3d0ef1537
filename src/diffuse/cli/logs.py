"""Sends libraries' log records and warnings to a file, so that the terminal stays readable.

Native code still writes to the terminal, where `runtime.quieten_libraries` leaves only its crashes.
"""

import contextlib
import logging
import os
import sys
from collections.abc import Iterator

from etils import epath

from diffuse.runs import metrics
from diffuse.utils import files, progress


class Log(logging.Handler):
    """Holds the records in memory until there is a run folder to keep them in."""

    def __init__(self, stack: contextlib.ExitStack) -> None:
        super().__init__()
        self.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(name)s: %(message)s"))
        self._stack, self._is_kept = stack, True
        self._unwritten: list[str] = []
        self._path: epath.Path | None = None

    def emit(self, record: logging.LogRecord) -> None:
        # A full disk is reported once, by the write that matters.
        with contextlib.suppress(Exception):
            if self._is_kept:
                self._unwritten.append(f"{self.format(record)}\n")
                self._write()

    def keep_in(self, path: epath.Path) -> None:
        if not self._is_kept:
            return
        local = metrics.local_folder(path.parent) / path.name
        with files.writing(str(path)):
            local.parent.mkdir(parents=True, exist_ok=True)
            if local != path and path.exists():
                local.write_bytes(path.read_bytes())
            self._path = local
            self._write()
        self._stack.callback(_upload, path.parent)

    def discard_all(self) -> None:
        """For each process but the first. A command prints its error after this has ended."""
        self._is_kept = False
        nowhere = self._stack.enter_context(open(os.devnull, "w"))  # noqa: SIM115
        os.dup2(nowhere.fileno(), 1)  # Gloo's native code reports each connection there.
        self._stack.enter_context(contextlib.redirect_stderr(nowhere))

    def _write(self) -> None:
        if self._path:
            lines, self._unwritten = self._unwritten, []
            with open(self._path, "a", encoding="utf-8", errors="backslashreplace") as file:
                file.writelines(lines)


@contextlib.contextmanager
def quiet_libraries() -> Iterator[Log]:
    """Diverts logging and warnings. diffuse's messages go both to the log and to the terminal."""
    with contextlib.ExitStack() as stack:
        log = Log(stack)
        # Abseil may have given the root logger a handler for the terminal.
        stack.callback(setattr, logging.root, "handlers", logging.root.handlers)
        logging.root.handlers = [log]
        progress.LOGGER.addHandler(log)
        stack.callback(progress.LOGGER.removeHandler, log)
        stack.callback(progress.LOGGER.setLevel, progress.LOGGER.level)
        progress.LOGGER.setLevel(logging.DEBUG)
        # After a failed save, TensorStore's callbacks complain through this hook.
        report_unraisable = sys.unraisablehook
        stack.callback(setattr, sys, "unraisablehook", report_unraisable)
        sys.unraisablehook = lambda found: (
            logging.warning("Ignored: %r", found.exc_value)
            if isinstance(found.exc_value, Exception)
            else report_unraisable(found)
        )
        logging.captureWarnings(True)
        stack.callback(logging.captureWarnings, False)
        stack.enter_context(progress.plain_warnings())
        yield log


def _upload(run: epath.Path) -> None:
    with contextlib.suppress(Exception):  # It must not hide the error that ended the command.
        metrics.publish(run)
