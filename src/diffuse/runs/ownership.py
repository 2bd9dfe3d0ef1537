"""At most one trainer holds a run folder. The system frees the lock when its holder dies."""

import contextlib
from collections.abc import Iterator

import filelock
from etils import epath

from diffuse.errors import UserError

_LOCK = ".trainer.lock"


@contextlib.contextmanager
def held(run: epath.Path) -> Iterator[None]:
    lock = filelock.FileLock(run / _LOCK)
    try:
        # `is_held` takes the lock for an instant, which must not turn a trainer away.
        lock.acquire(timeout=1)
    except filelock.Timeout as error:
        raise UserError(taken(run)) from error
    try:
        yield
    finally:
        lock.release()


def is_held(run: epath.Path) -> bool:
    if not (run / _LOCK).exists():
        return False
    try:
        with filelock.FileLock(run / _LOCK, timeout=0.2):
            return False
    except filelock.Timeout:
        return True


def taken(run: epath.Path) -> str:
    return f"Another trainer is writing to {run}. Stop it, or choose another --workdir."
