"""Holds SIGTERM and Ctrl-C back until the trainer is between two updates, and can save."""

import contextlib
import signal
import threading
import time
from collections.abc import Iterator
from typing import Any, Self

# `uv run` and job schedulers may pass on a signal that the process has had already.
_SECONDS_OF_ECHO = 1.0


class Interrupted(KeyboardInterrupt):
    """Training stopped for a signal. The checkpoint of `step` is whole."""

    def __init__(self, number: int, step: int) -> None:
        super().__init__(f"Stopped by {signal.Signals(number).name}. Step {step} is saved.")
        self.number, self.step = number, step


class Abandoned(BaseException):
    """Ends work that can be done again later."""


class Signals:
    """Notes the first signal in `received`. A second Ctrl-C stops the process as usual."""

    def __init__(self) -> None:
        self.received = 0
        self._first_interrupt: float | None = None
        self._may_abandon = False
        self._earlier: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            numbers = signal.SIGTERM, signal.SIGINT
            self._earlier = {number: signal.signal(number, self._note) for number in numbers}
        return self

    def __exit__(self, *exception: object) -> None:
        for number, handler in self._earlier.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    @contextlib.contextmanager
    def abandoning(self) -> Iterator[None]:
        """Within it, a signal raises `Abandoned` at once."""
        self._may_abandon = True
        try:
            if self.received:
                raise Abandoned
            yield
        finally:
            self._may_abandon = False

    def _note(self, number: int, frame: object) -> None:
        self.received = self.received or number
        if number == signal.SIGINT:
            self._first_interrupt = self._first_interrupt or time.monotonic()
            if time.monotonic() - self._first_interrupt > _SECONDS_OF_ECHO:
                raise KeyboardInterrupt
        if self._may_abandon:
            self._may_abandon = False
            raise Abandoned
