"""Sends what the libraries print to a log file, so that the terminal stays readable."""

import contextlib
import logging
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from typing import IO

from etils import epath

_STDERR = 2


class Log:
    """Holds the output in a temporary file until there is a run folder to keep it in."""

    def __init__(self, held: IO[bytes]) -> None:
        self._held = held

    def keep_in(self, path: epath.Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self._held.seek(0)
        with open(path, "ab") as file:
            shutil.copyfileobj(self._held, file)
            file.flush()
            os.dup2(file.fileno(), _STDERR)


@contextlib.contextmanager
def quiet_libraries() -> Iterator[Log]:
    """Diverts logging, warnings and native code's stderr. `sys.stderr` still reaches the user."""
    sys.stderr.flush()
    with contextlib.ExitStack() as stack:
        terminal = stack.enter_context(open(os.dup(_STDERR), "w", 1, errors="backslashreplace"))
        if sys.stderr is sys.__stderr__:
            stack.enter_context(contextlib.redirect_stderr(terminal))
        held = stack.enter_context(tempfile.TemporaryFile("a+b"))
        os.dup2(held.fileno(), _STDERR)
        stack.callback(os.dup2, terminal.fileno(), _STDERR)

        stream = stack.enter_context(open(_STDERR, "w", errors="backslashreplace", closefd=False))
        handler = logging.StreamHandler(stream)
        handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(name)s: %(message)s"))
        logging.root.addHandler(handler)
        stack.callback(logging.root.removeHandler, handler)
        logging.getLogger("diffuse").setLevel(logging.INFO)
        logging.captureWarnings(True)
        stack.callback(logging.captureWarnings, False)
        yield Log(held)
