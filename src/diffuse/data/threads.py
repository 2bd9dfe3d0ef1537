"""Parallel work on threads, which leave no orphans. Pillow and file reads release the GIL."""

import collections
import sys
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from diffuse.utils.runtime import usable_cores

Item = TypeVar("Item")
Result = TypeVar("Result")


def default_count() -> int:
    return min(usable_cores(), 16)


def ordered_map(
    function: Callable[[Item], Result], items: Iterable[Item], count: int | None = None
) -> Generator[Result, None, None]:
    """Yields results in order. Unlike `Executor.map`, it works only a few items ahead."""
    count = count or default_count()
    pending: collections.deque[Future[Result]] = collections.deque()
    pool = ThreadPoolExecutor(count)
    is_exiting = sys.is_finalizing  # By then the threads have ended, and even `sys` may be gone.
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        if not is_exiting():
            pool.shutdown(cancel_futures=True)


def chunks(start: int, stop: int, size: int) -> Iterator[range]:
    return (range(first, min(first + size, stop)) for first in range(start, stop, size))
