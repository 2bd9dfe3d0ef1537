"""Lets the processes of one run agree. With a single process, each of these costs nothing."""

import itertools
import pickle
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils
from kauldron import kd

from diffuse.errors import RunFailure, UserError

T = TypeVar("T")


def is_first() -> bool:
    return jax.process_index() == 0


def gather(value: T) -> list[T]:
    """Returns each process's value. All must call it, and it waits for the devices."""
    if jax.process_count() == 1:
        return [value]
    data = pickle.dumps(value)
    # Each size compiles once, so sizes are powers of two. Pickle ignores what follows its end.
    size = 1 << max(10, int(multihost_utils.process_allgather(len(data)).max()).bit_length())
    padded = np.frombuffer(data.ljust(size), np.uint8)
    return [pickle.loads(row.tobytes()) for row in multihost_utils.process_allgather(padded)]


def together(function: Callable[[], T]) -> T:
    """Calls it in each process, and returns the first's result. One's error is raised in all."""
    if jax.process_count() == 1:
        return function()
    try:
        outcome: Any = function(), None
    except (UserError, RunFailure, OSError) as error:
        outcome = None, error
    results, errors = zip(*gather(outcome), strict=True)
    if failure := outcome[1] or next(filter(None, errors), None):
        raise failure
    return results[0]


def on_first(function: Callable[[], T]) -> T:
    """Calls it in the first process alone, and gives its result or its error to all."""
    return together(function if is_first() else lambda: None)  # type: ignore[arg-type,return-value]


def in_turn(local: Iterable[T]) -> Iterator[T]:
    """Yields every process's items, interleaved, in all of the processes."""
    for item in itertools.chain(local, itertools.repeat(None)):
        items = [other for other in gather(item) if other is not None]
        if not items:
            return
        yield from items


def whole(tree: Any) -> Any:
    """Returns arrays of which this process holds every element."""
    if jax.process_count() == 1:
        return tree
    return jax.tree.map(
        lambda x: np.asarray(jax.device_put(x, kd.sharding.REPLICATED).addressable_data(0)),
        tree,
    )


class Ballot:
    """Lets all processes learn, at the same step, whether any of them has set a flag.

    A vote is counted on the devices and read one step later, so they never wait for the host.
    """

    def __init__(self) -> None:
        self._counted: jax.Array | None = None
        self._count = jax.jit(lambda rows: rows.max(axis=0), out_shardings=kd.sharding.REPLICATED)

    def vote(self, *flags: int) -> list[int]:
        """Returns the largest value that any process gave for each flag."""
        if jax.process_count() == 1:
            return list(flags)
        rows = np.tile(np.array(flags, np.int32), (jax.local_device_count(), 1))
        earlier = self._counted
        self._counted = self._count(kd.sharding.device_put(rows, kd.sharding.FIRST_DIM))
        return [0] * len(flags) if earlier is None else np.asarray(earlier).tolist()
