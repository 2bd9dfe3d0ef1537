"""Makes Ctrl-C end a command with status 130, whatever code it strikes."""

import contextlib
import os
import signal
import sys
import threading
import time
import traceback
import weakref
from collections.abc import Callable
from types import FrameType
from typing import NoReturn

STATUS = 128 + signal.SIGINT
# `uv run` may pass on a signal that the process has had already.
_SECONDS_OF_ECHO = 1.0

before_leaving: list[Callable[[], None]] = []
"""Called when the process ends with no unwinding."""


class _CtrlC(KeyboardInterrupt):
    """Unlike its base, it can be watched through a weak reference."""


def guarded(command: Callable[[], int]) -> int:
    """Runs a command that Ctrl-C unwinds, so that it can tidy up.

    The process ends on the spot where that cannot work: in an import, which an exception may
    crash, when a library swallows the exception, and at a second Ctrl-C.
    """
    first_time = 0.0
    watches: list[weakref.ref[_CtrlC]] = []

    def watched() -> _CtrlC:
        error = _CtrlC()
        watches.append(weakref.ref(error, lambda _: _leave()))
        return error

    def interrupt(number: int, frame: FrameType | None) -> None:
        nonlocal first_time
        if first_time and time.monotonic() - first_time < _SECONDS_OF_ECHO:
            return
        if first_time or _is_importing(frame):
            _leave()
        first_time = time.monotonic()
        raise watched()

    is_main = threading.current_thread() is threading.main_thread()
    earlier = signal.signal(signal.SIGINT, interrupt) if is_main else None
    try:
        status = command()
        return STATUS if first_time else status  # A library may have caught it, and kept it.
    except BaseException as error:
        # A library may have turned the interruption into an error of its own.
        if not (first_time or isinstance(error, KeyboardInterrupt)):
            raise
        watches.clear()
        print("Interrupted.", file=sys.stderr, flush=True)
        return STATUS
    finally:
        if earlier is not None:
            signal.signal(signal.SIGINT, earlier)


def _is_importing(frame: FrameType | None) -> bool:
    files = (caller.f_code.co_filename for caller, _ in traceback.walk_stack(frame))
    return "<frozen importlib._bootstrap>" in files


def _leave() -> NoReturn:
    with contextlib.suppress(Exception):
        for callback in before_leaving:
            callback()
        cursor = "\x1b[?25h" * sys.stderr.isatty()  # A progress bar may have hidden it.
        os.write(sys.stderr.fileno(), f"{cursor}Interrupted.\n".encode())
    os._exit(STATUS)
