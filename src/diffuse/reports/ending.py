"""Writes the report when a run or a sweep ends, however it ends."""

import contextlib
import logging
from collections.abc import Iterator

from etils import epath

from diffuse.errors import RunFailure, UserError
from diffuse.reports import page
from diffuse.runs import failures, trials
from diffuse.utils import files
from diffuse.utils.progress import say, warn


def report(folder: epath.Path) -> None:
    """A fault here is only a warning. A sweep's points leave the page to their sweep."""
    try:
        if not trials.is_point(folder):
            say(f"Report    {files.shortened(page.write(folder))}")
    except Exception as error:
        logging.getLogger(__name__).info("The report failed.", exc_info=True)
        warn(f"No report was written ({_cause(error)}). Try `diffuse report` later.")


@contextlib.contextmanager
def of_training(run: epath.Path) -> Iterator[None]:
    """Notes why training failed, if it does, and then reports."""
    failures.forget(run)
    try:
        yield
    except Exception as error:
        with contextlib.suppress(OSError):
            failures.write(run, _cause(error))
        raise
    finally:
        report(run)


def _cause(error: Exception) -> str:
    if isinstance(error, UserError | RunFailure):
        return str(error)
    return f"{type(error).__name__}: {error}"[:2000]
