"""Keeps what is computed from real images in the user's cache, and rebuilds what is damaged."""

import contextlib
from collections.abc import Callable, Iterator
from typing import TypeVar

import filelock
import numpy as np
from etils import epath

from diffuse.utils import files
from diffuse.utils.progress import say, warn

_Entry = TypeVar("_Entry")


def cached(
    name: str,
    compute: Callable[[], _Entry],
    read: Callable[[epath.Path], _Entry],
    write: Callable[[_Entry, epath.Path], None],
) -> _Entry:
    """Returns the entry of that name. `read` raises any error for one that is not whole."""
    path = files.cache_dir("statistics") / f"{name}.npz"
    with _alone(name):
        try:
            if path.exists():
                return read(path)
        except Exception:  # zipfile and NumPy raise many types for garbled bytes.
            say(f"Replacing the damaged cache entry {path}.")
        entry = compute()
        try:
            write(entry, path)
        except OSError as error:
            warn(f"The statistics were not cached ({error}). Set DIFFUSE_CACHE elsewhere.")
        return entry


def cached_numbers(name: str, compute: Callable[[], list[float]]) -> list[float]:
    """They are stored as `.npz`, whose checksum would show a changed digit."""

    def read(path: epath.Path) -> list[float]:
        with path.open("rb") as stream, np.load(stream) as arrays:
            if arrays.zip.testzip():
                raise ValueError("Its checksum is wrong.")
            return arrays["numbers"].tolist()

    def write(numbers: list[float], path: epath.Path) -> None:
        with files.replacing(path) as partial, partial.open("wb") as stream:
            np.savez(stream, numbers=numbers)

    return cached(name, compute, read, write)


@contextlib.contextmanager
def _alone(name: str) -> Iterator[None]:
    """Of a sweep's points that need the same entry, one computes it and the rest wait."""
    path = files.cache_dir("locks") / name
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError, NotImplementedError):  # Then each computes its own.
            if not files.is_remote(path):
                stack.enter_context(filelock.FileLock(path))
        yield
