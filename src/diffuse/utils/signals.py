"""What Ctrl-C and SIGTERM do: to a command, and to the training loop, which saves first.

It imports nothing slow, so that a command has its handler from the start.
"""

import contextlib
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import NoReturn, Self

INTERRUPTED_STATUS = 128 + signal.SIGINT
_SECONDS_TO_CLEAN_UP = 3.0
# `uv run` and job schedulers may pass on a signal that the process has had already.
_SECONDS_OF_ECHO = 1.0


class _CtrlC(KeyboardInterrupt):
    """Once a plain one has passed through `exec`, `python -m` ignores the exit status."""


@contextlib.contextmanager
def handling(handler: Callable[[int], object], *numbers: int) -> Iterator[None]:
    """Calls `handler` for these signals during the block. Only the main thread can set one."""
    is_main = threading.current_thread() is threading.main_thread()
    earlier = {n: signal.signal(n, lambda got, _: handler(got)) for n in numbers if is_main}
    try:
        yield
    finally:
        for number, before in earlier.items():
            signal.signal(number, signal.SIG_DFL if before is None else before)


def exiting_at_ctrl_c() -> contextlib.AbstractContextManager[None]:
    """For start-up: there is nothing to clean up, and an exception may crash a native import."""
    return handling(lambda _: _exit_now(), signal.SIGINT)


def interruptible(command: Callable[[], int]) -> int:
    """Returns the command's exit status, which is 130 after Ctrl-C.

    Ctrl-C raises `KeyboardInterrupt` once, so that the command can clean up. A library may swallow
    that exception, so the process ends a few seconds later in any case.
    """
    deadline = threading.Timer(_SECONDS_TO_CLEAN_UP, _exit_now)
    report_unraisable = sys.unraisablehook

    def interrupt(number: int) -> None:
        if deadline.ident is None:
            deadline.start()
            raise _CtrlC

    def unraisable(found: "sys.UnraisableHookArgs") -> None:
        if isinstance(found.exc_value, KeyboardInterrupt):  # As in JAX's garbage collector hook.
            _exit_now()
        report_unraisable(found)

    sys.unraisablehook = unraisable
    try:
        with handling(interrupt, signal.SIGINT):
            status = command()
        if deadline.ident is None:
            return status
    except BaseException as error:
        # A library may have turned the interruption into another error.
        if deadline.ident is None and not isinstance(error, KeyboardInterrupt):
            raise
    finally:
        deadline.cancel()
        sys.unraisablehook = report_unraisable
    print("Interrupted.", file=sys.stderr, flush=True)
    return INTERRUPTED_STATUS


class Interrupted(KeyboardInterrupt):
    """Training stopped for a signal. The checkpoint of `step` is whole."""

    def __init__(self, number: int, step: int) -> None:
        super().__init__(f"Stopped by {signal.Signals(number).name}. Step {step} is saved.")
        self.number, self.step = number, step


class Abandoned(BaseException):
    """Ends work that can be done again later."""


class Signals(contextlib.ExitStack):
    """Holds SIGTERM and Ctrl-C back until the trainer is between two updates, and can save.

    It notes the first signal in `received`. A second Ctrl-C raises `KeyboardInterrupt`.
    """

    received = 0
    _first_interrupt: float | None = None
    _may_abandon = False

    def __enter__(self) -> Self:
        self.enter_context(handling(self._note, signal.SIGTERM, signal.SIGINT))
        return self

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

    def _note(self, number: int) -> None:
        self.received = self.received or number
        if number == signal.SIGINT:
            self._first_interrupt = self._first_interrupt or time.monotonic()
            if time.monotonic() - self._first_interrupt > _SECONDS_OF_ECHO:
                raise KeyboardInterrupt
        if self._may_abandon:
            self._may_abandon = False
            raise Abandoned


def _exit_now() -> NoReturn:
    cursor = "\x1b[?25h" * os.isatty(2)  # A progress bar may have hidden it.
    with contextlib.suppress(OSError):
        os.write(2, f"{cursor}Interrupted.\n".encode())
    os._exit(INTERRUPTED_STATUS)
