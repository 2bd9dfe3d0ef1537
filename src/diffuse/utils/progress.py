"""Messages for the user, and one progress display: a bar, or plain lines in a log."""

import contextlib
import datetime
import logging
import sys
import time
import warnings
from collections.abc import Iterator
from typing import Any, Self

import rich.console
import rich.progress

from diffuse.errors import DiffuseWarning

_SECONDS_BETWEEN_LINES = 15.0


class _Stderr(logging.Handler):
    """It follows `sys.stderr` when that is redirected, and leaves stdout to results."""

    def emit(self, record: logging.LogRecord) -> None:
        print(record.getMessage(), file=sys.stderr, flush=True)


LOGGER = logging.getLogger("diffuse")
LOGGER.addHandler(_Stderr(logging.INFO))
LOGGER.setLevel(LOGGER.level or logging.INFO)
# Libraries give the root logger a handler, which would say everything twice.
LOGGER.propagate = False


def say(message: str) -> None:
    """Logs to the `diffuse` logger, which writes to stderr."""
    LOGGER.info(message)


def warn(message: str) -> None:
    """Issues a `DiffuseWarning`."""
    warnings.warn(message, DiffuseWarning, stacklevel=2)


@contextlib.contextmanager
def plain_warnings() -> Iterator[None]:
    """Shows each of diffuse's warnings once, with no file or line, as commands do."""
    shown, show_other = set[str](), warnings.showwarning

    def show(message: Warning | str, category: type[Warning], *place: Any) -> None:
        if not issubclass(category, DiffuseWarning):
            show_other(message, category, *place)
        elif str(message) not in shown:
            shown.add(str(message))
            LOGGER.warning("warning: %s", message)

    with warnings.catch_warnings(action="always", category=DiffuseWarning):
        warnings.showwarning = show  # type: ignore[assignment]
        yield


class Progress:
    """Counts finished work, and shows speed and time left.

    The clock starts at the first update, so that compilation does not count as slow work.
    """

    def __init__(self, title: str, total: int, *, unit: str = "images", shown: bool = True) -> None:
        self._is_shown = shown and LOGGER.isEnabledFor(logging.INFO)
        self._title, self._total, self._unit = title, total, unit
        self._first: tuple[float, int] | None = None
        self._last_line = time.monotonic()
        # A notebook shows a carriage return as a terminal does, and needs no widget for it.
        self._is_notebook = type(sys.stderr).__module__.startswith("ipykernel.")
        self._has_line = False
        self._bar: rich.progress.Progress | None = None

    def __enter__(self) -> Self:
        if self._is_shown and sys.stderr.isatty() and not self._is_notebook:
            self._bar = rich.progress.Progress(
                rich.progress.TextColumn("{task.description}", markup=False),
                rich.progress.BarColumn(bar_width=20),
                rich.progress.TextColumn("{task.fields[status]}", markup=False),
                console=rich.console.Console(file=sys.stderr),
                refresh_per_second=2,
                redirect_stdout=False,
                transient=self._unit == "images",
            )
            self._task = self._bar.add_task(self._title, total=self._total, status="starting")
            self._bar.start()
        return self

    def __exit__(self, *exception: object) -> None:
        if self._bar is not None:
            self._bar.stop()
        if self._has_line:
            print()

    def update(self, done: int, note: str = "") -> None:
        """Records that `done` units are finished in all."""
        if not self._is_shown:
            return
        now = time.monotonic()
        self._first = self._first or (now, done)
        parts = [f"{done}/{self._total}", note]
        elapsed, advanced = now - self._first[0], done - self._first[1]
        if elapsed > 0 and advanced > 0:
            left = datetime.timedelta(seconds=round((self._total - done) * elapsed / advanced))
            parts += [f"{advanced / elapsed:.1f} {self._unit}/s", f"{left} left"]
        status = "  ".join(filter(None, parts))
        if self._bar is not None:
            self._bar.update(self._task, completed=done, status=status)
        elif self._is_notebook:
            if now - self._last_line >= 0.5 or (self._has_line and done == self._total):
                self._last_line, self._has_line = now, True
                bar = "█" * (20 * done // self._total)
                print(f"\r{self._title}  {bar:░<20}  {status:<60}", end="", flush=True)
        elif now - self._last_line >= _SECONDS_BETWEEN_LINES:
            self._last_line = now
            say(f"{self._title}  {status}")
