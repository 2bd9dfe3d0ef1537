"""At most one trainer holds a run folder: by a lock on a disk, or a lease on an object store."""

import contextlib
from collections.abc import Callable, Iterator

import filelock
from etils import epath

from diffuse.errors import UserError
from diffuse.runs import lease
from diffuse.utils import files

_LOCK = ".trainer.lock"


@contextlib.contextmanager
def held(run: epath.Path) -> Iterator[Callable[[], None]]:
    """Yields a check that raises once the folder is lost, which only a lease can be."""
    if files.is_remote(run):
        with lease.held(run, taken(run)) as check:
            yield check
        return
    # The system frees the lock when its holder dies.
    lock = filelock.FileLock(run / _LOCK)
    try:
        # `is_held` takes the lock for an instant, which must not turn a trainer away.
        lock.acquire(timeout=1)
    except filelock.Timeout as error:
        raise UserError(taken(run)) from error
    try:
        yield lambda: None
    finally:
        lock.release()


def is_held(run: epath.Path) -> bool:
    if files.is_remote(run):
        return lease.is_held(run)
    if not (run / _LOCK).exists():
        return False
    try:
        with filelock.FileLock(run / _LOCK, timeout=0.2):
            return False
    except filelock.Timeout:
        return True
    except OSError:  # A folder that we may only read.
        return False


def check_free(run: epath.Path) -> None:
    if not (lease.is_free(run) if files.is_remote(run) else not is_held(run)):
        raise UserError(taken(run))


def taken(run: epath.Path) -> str:
    return f"Another trainer is writing to {run}. Stop it, or choose another --workdir."
