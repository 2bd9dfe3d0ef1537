"""Arrays that are read only when they are indexed, and ways to put them together."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

import numpy as np

from diffuse.data import caching, threads


class Array(Protocol):
    """A NumPy array, or one on a disk. Indexing it by an array of rows gives a new array."""

    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def dtype(self) -> np.dtype: ...
    def __getitem__(self, rows: Any, /) -> np.ndarray: ...


class Lazy:
    """`read` gives the rows from a first to a stop. Consecutive rows take one call."""

    def __init__(
        self, shape: Sequence[int], dtype: Any, read: Callable[[int, int], np.ndarray]
    ) -> None:
        self.shape, self.dtype, self._read = tuple(shape), np.dtype(dtype), read

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        values = np.empty((len(rows), *self.shape[1:]), self.dtype)
        for place, first in runs(rows):
            values[place] = self._read(first, first + place.stop - place.start)
        return values


def runs(rows: np.ndarray) -> Iterator[tuple[slice, int]]:
    """Yields the place of each run of consecutive rows, and its first row."""
    stops = [*(np.flatnonzero(np.diff(rows) != 1) + 1).tolist(), len(rows)] if len(rows) else []
    for start, stop in zip([0, *stops], stops, strict=False):
        yield slice(start, stop), int(rows[start])


def nbytes(array: Array) -> int:
    return math.prod(array.shape) * array.dtype.itemsize


def row_groups(array: Array) -> Iterator[np.ndarray]:
    """Yields all the rows, in groups of a few megabytes."""
    row_bytes = max(math.prod(array.shape[1:]) * array.dtype.itemsize, 16)
    groups = threads.chunks(0, array.shape[0], max(1, 2**22 // row_bytes))
    return (np.arange(rows.start, rows.stop) for rows in groups)


def _in_parts(edges: np.ndarray, read: Callable[[int, int, int], np.ndarray]) -> Any:
    """`read` takes a part's number, and a first and a stop within it."""

    def read_across(first: int, stop: int) -> np.ndarray:
        low, high = np.searchsorted(edges, [first, stop - 1], "right") - 1
        spans = (
            (n, *np.clip([first, stop], *edges[n : n + 2]) - edges[n]) for n in range(low, high + 1)
        )
        return np.concatenate([read(n, int(a), int(b)) for n, a, b in spans if a < b])

    return read_across


def joined(parts: Sequence[Array]) -> Array:
    """As `np.concatenate`."""
    if len(parts) == 1:
        return parts[0]
    edges = np.cumsum([0, *(part.shape[0] for part in parts)])
    read = _in_parts(edges, lambda n, first, stop: parts[n][np.arange(first, stop)])
    dtype = np.result_type(*{part.dtype for part in parts})
    return Lazy((int(edges[-1]), *parts[0].shape[1:]), dtype, read)


def steps_of(sequences: Array) -> Array:
    """Merges the first two axes."""
    count, length, *rest = sequences.shape
    if hasattr(sequences, "reshape"):
        return sequences.reshape((count * length, *rest))
    edges = np.arange(count + 1) * length
    read = _in_parts(edges, lambda n, first, stop: sequences[np.array([n])][0, first:stop])
    return Lazy((count * length, *rest), sequences.dtype, read)


def kept(slow: Array) -> Array:
    """Keeps each row in memory from its first read on, if all of them fit."""
    if nbytes(slow) > caching.MAX_BYTES:
        return slow
    # The system gives these memory only as they are filled.
    values, is_kept = np.empty(slow.shape, slow.dtype), np.zeros(slow.shape[0], bool)

    def read(first: int, stop: int) -> np.ndarray:
        if not is_kept[first:stop].all():
            values[first:stop], is_kept[first:stop] = slow[np.arange(first, stop)], True
        return values[first:stop]

    return Lazy(slow.shape, slow.dtype, read)
