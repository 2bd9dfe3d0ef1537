"""Training batches that depend only on the seed and the step, so they need no saved state."""

import contextlib
import copy
import functools
import itertools
import time
from collections.abc import Callable, Generator, Iterator, Sequence

import numpy as np

from diffuse.data import caching, captions, threads
from diffuse.data.dataset import Dataset, Examples, Texts, UnreadableError
from diffuse.errors import UserError
from diffuse.utils.progress import warn

Transform = Callable[[dict[str, np.ndarray], np.random.Generator], dict[str, np.ndarray]]
"""Maps one example's fields, and a source of randomness, to fields of the same shapes and types."""
# Handing a thread's result over costs more than a small batch does, so one task reads as many
# batches as fit both of these.
_TASK_SECONDS, _TASK_BYTES = 0.005, 2**21


def batches(
    dataset: Dataset,
    *,
    batch_size: int,
    seed: int,
    start_step: int = 0,
    flip: bool = False,
    fields: Sequence[str] | None = None,
    process_index: int = 0,
    process_count: int = 1,
    num_workers: int | None = None,
    transform: Transform | None = None,
) -> Generator[Examples, None, None]:
    """Returns an endless iterator over this process's part of each global batch.

    Args:
        dataset: Shuffled anew for each epoch. A batch may span several epochs. If it must be
            decoded and is small, each example is decoded once and then kept in memory.
        batch_size: Over all processes. Each takes one run of consecutive rows.
        seed: Decides the order and the flips.
        start_step: The number of batches to skip, at no cost.
        flip: Mirrors each example with probability one half, in all of its fields.
        fields: The keys to read. By default, all.
        process_index: Which part to read.
        process_count: How many parts there are.
        num_workers: Threads that read ahead; 0 reads on demand. By default one, or one for each
            core when images must be decoded. Call `close()` on the iterator to end them.
        transform: Changes each example after the flip. The seed and the example's position in the
            stream alone decide its random numbers.
    """
    if batch_size < 1 or batch_size % process_count:
        raise UserError(
            f"The batch size is {batch_size}. It must be a positive multiple of the number of "
            f"processes, {process_count}."
        )
    if not 0 <= process_index < process_count:
        raise ValueError(f"There is no process {process_index} among {process_count}.")
    if not len(dataset):
        raise UserError(f"{dataset.info.name} has no examples left to train on.")
    # Fields or flips that were never stored are refused here, and not at the first batch.
    dataset.read([], fields=fields, flipped=flip)
    local_size = batch_size // process_count
    if num_workers is None:
        num_workers = threads.default_count() if dataset.reader.decodes else 1
    order, reader = _Order(len(dataset), seed), _SkippingReader(caching.cached(dataset), fields)

    def batches_at(steps: range) -> list[Examples]:
        indices, flipped = (
            values.reshape(len(steps), process_count, local_size)[:, process_index].ravel()
            for values in order.take(steps.start * batch_size, len(steps) * batch_size)
        )
        examples, found = reader.read(indices, flipped & flip), []
        for step, row in zip(steps, range(0, len(indices), local_size), strict=True):
            batch = {field: values[row : row + local_size] for field, values in examples.items()}
            first = step * batch_size + process_index * local_size
            found.append(batch if transform is None else transformed(batch, transform, seed, first))
        return found

    if num_workers == 0:
        return (batches_at(range(step, step + 1))[0] for step in itertools.count(start_step))
    return _read_ahead(batches_at, start_step, num_workers)


def _read_ahead(
    batches_at: Callable[[range], list[Examples]], start_step: int, num_workers: int
) -> Generator[Examples, None, None]:
    """Yields the batches in order. The first tasks read one each, so that training starts soon."""
    steps_per_task = 1

    def tasks() -> Iterator[range]:
        steps = range(start_step, start_step)
        while True:
            yield (steps := range(steps.stop, steps.stop + steps_per_task))

    def timed(steps: range) -> tuple[list[Examples], float]:
        start = time.perf_counter()
        return batches_at(steps), time.perf_counter() - start

    with contextlib.closing(threads.ordered_map(timed, tasks(), num_workers)) as results:
        for found, seconds in results:
            size = len(found) * sum(values.nbytes for values in found[0].values())
            load = max(seconds / _TASK_SECONDS, size / _TASK_BYTES)
            steps_per_task = max(int(len(found) / load), 1)
            yield from found


def transformed(batch: Examples, transform: Transform, seed: int, first: int) -> Examples:
    """Changes a batch in place. `first` is the position of its first example in the stream."""
    for row in range(len(next(iter(batch.values())))):
        random = np.random.default_rng([seed % 2**64, first + row, 1])
        changed = transform(
            {field: copy.copy(values[row]) for field, values in batch.items()}, random
        )
        for field, values in batch.items():
            if field == "text":
                values[row] = _captions_in(changed)
                continue
            new = np.asarray(changed.get(field) if isinstance(changed, dict) else None)
            # Floats in place of bytes would be truncated silently.
            is_number = values.ndim == 1 and np.can_cast(new.dtype, values.dtype, "same_kind")
            is_number &= field != "label" or new.dtype.kind in "iu"
            if new.shape != values.shape[1:] or (new.dtype != values.dtype and not is_number):
                found = "nothing" if new.dtype == object else f"{new.dtype} {new.shape}"
                raise UserError(
                    f"The transform must return a dict whose {field!r} is {values.dtype} "
                    f"{values.shape[1:]}, as it came. It gave {found}."
                )
            values[row] = new
    return batch


def _captions_in(changed: object) -> Texts:
    """A transform may rewrite the captions, as when a flip turns left into right."""
    texts = changed.get("text") if isinstance(changed, dict) else None
    texts = [texts] if isinstance(texts, str) else texts
    if not isinstance(texts, list | tuple) or not all(isinstance(text, str) for text in texts):
        raise UserError(
            f"The transform must return a dict whose 'text' holds strings. It gave {texts!r}."
        )
    return captions.of_value(texts)


class _Order:
    """The endless sequence of shuffled epochs, and whether each example in it is flipped."""

    def __init__(self, count: int, seed: int) -> None:
        self._count, self._seed = count, seed % 2**64
        self._epoch = functools.lru_cache(maxsize=2)(self._shuffle)

    def take(self, start: int, length: int) -> tuple[np.ndarray, np.ndarray]:
        indices, flips = [], []
        for epoch in range(start // self._count, (start + length - 1) // self._count + 1):
            offset = start - epoch * self._count
            part = slice(max(offset, 0), offset + length)
            order, epoch_flips = self._epoch(epoch)
            indices.append(order[part])
            flips.append(epoch_flips[part])
        return np.concatenate(indices), np.concatenate(flips)

    def _shuffle(self, epoch: int) -> tuple[np.ndarray, np.ndarray]:
        # NumPy promises the same raw bits in every release, but not the same `permutation`.
        bits = np.random.PCG64(np.random.SeedSequence(self._seed, spawn_key=(epoch,)))
        order = np.argsort(bits.random_raw(self._count), kind="stable")
        return order, bits.random_raw(self._count) >= 2**63


class _SkippingReader:
    """Reads the next example in place of one that became unreadable after the data was opened."""

    def __init__(self, dataset: Dataset, fields: Sequence[str] | None) -> None:
        self._dataset, self._fields = dataset, fields
        self._lost: set[int] = set()
        # Past this, the disk has gone, and training on what is left would be a silent fault.
        self._max_lost = min(max(10, len(dataset) // 100), len(dataset) - 1)

    def read(self, indices: np.ndarray, flipped: np.ndarray) -> Examples:
        try:
            return self._dataset.read(indices, fields=self._fields, flipped=flipped)
        except UnreadableError:
            rows = [self._read_one(int(i), f) for i, f in zip(indices, flipped, strict=True)]
            return {field: np.concatenate([row[field] for row in rows]) for field in rows[0]}

    def _read_one(self, index: int, flipped: bool) -> Examples:
        while True:
            try:
                return self._dataset.read([index], fields=self._fields, flipped=flipped)
            except UnreadableError as error:
                is_new = index not in self._lost
                self._lost.add(index)
                if len(self._lost) > self._max_lost:
                    raise UserError(
                        f"{len(self._lost)} examples of {self._dataset.info.name} have become "
                        f"unreadable. Restore the data and run again. The last: {error}"
                    ) from error
                if is_new:
                    warn(f"{error} The next one stands in ({len(self._lost)} so far).")
                index = (index + 1) % len(self._dataset)
