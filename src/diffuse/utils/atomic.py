"""Temporary names for atomic writes, and the removal of those that killed processes left.

A writer holds a lock on a file beside its work, and the system frees it however the writer ends.
"""

import contextlib
import os
import re
import uuid
from collections.abc import Callable, Iterator

import filelock
from etils import epath

SUFFIX = ".partial"
_TAG = r"[0-9a-f]{8}"
_LOCK_SUFFIX = f".lock{SUFFIX}"
_NO_LOCK = (OSError, NotImplementedError)


@contextlib.contextmanager
def claimed(folder: epath.Path, prefix: str) -> Iterator[epath.Path]:
    """Yields an unused name in the folder. Whatever has that name at the end is removed."""
    with contextlib.ExitStack() as stack:
        while True:
            stem = f"{prefix}{uuid.uuid4().hex[:8]}"
            if not _needs_locks(folder) or _hold(folder / f"{stem}{_LOCK_SUFFIX}", stack):
                break
        partial = folder / f"{stem}{SUFFIX}"
        stack.callback(remove, partial)
        yield partial


def remove_abandoned(
    folder: epath.Path, prefix: str, undo: Callable[[epath.Path], None] = lambda partial: None
) -> None:
    """Removes what dead processes claimed with this prefix, after showing each to `undo`."""
    if not _needs_locks(folder):
        return
    pattern = re.compile(rf"({re.escape(prefix)}{_TAG})(\.lock)?{re.escape(SUFFIX)}")
    for stem in {found[1] for found in map(pattern.fullmatch, os.listdir(folder)) if found}:
        lock, partial = folder / f"{stem}{_LOCK_SUFFIX}", folder / f"{stem}{SUFFIX}"
        # It stays if its writer lives, if it is another user's, or if there are no locks to tell.
        with contextlib.suppress(*_NO_LOCK), filelock.FileLock(lock, timeout=0):
            undo(partial)
            remove(partial)
            lock.unlink(missing_ok=True)


def remove(path: epath.Path) -> None:
    if path.is_dir():
        path.rmtree()
    else:
        path.unlink(missing_ok=True)


def _needs_locks(folder: epath.Path) -> bool:
    """An object store has none. What lies inside a claimed folder goes with that folder."""
    return not re.search(rf"://|\.{_TAG}{re.escape(SUFFIX)}(/|$)", os.fspath(folder))


def _hold(lock: epath.Path, stack: contextlib.ExitStack) -> bool:
    """Returns False if another process took the new file for abandoned before it was locked."""
    stack.callback(lock.unlink, missing_ok=True)
    try:
        stack.enter_context(filelock.FileLock(lock))
    except _NO_LOCK:  # Some file systems have none. Any other fault shows in the write itself.
        return True
    return lock.exists()
