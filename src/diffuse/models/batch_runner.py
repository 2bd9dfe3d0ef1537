"""Runs a compiled program over many examples, a batch at a time, on all of the devices.

A program is compiled for a number of examples, so each batch is cut into calls of a usual size.
"""

import collections
import functools
import itertools
import math
import operator
import weakref
from collections.abc import Callable, Iterable, Iterator
from concurrent import futures
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import PyTree

from diffuse.diffusion.network import Labels
from diffuse.errors import UserError
from diffuse.models import device_weights
from diffuse.models.description import Description
from diffuse.nn import mesh
from diffuse.utils import memory, runtime

_IMAGES_PER_DEVICE = 32
_FEWEST_IN_A_LANE = 2
_FITTING = weakref.WeakKeyDictionary[object, int]()
"""The calls of each program that are known to fit in memory at once. Checking takes a while."""


class _Sizes(NamedTuple):
    """The sizes of calls on one core or device, and a call's fixed cost, as a number of images."""

    usual: tuple[int, ...]
    overhead: float


_ON_A_DEVICE = _Sizes((1, 4, 16, _IMAGES_PER_DEVICE), 4.0)
# Each size is a compilation. A large network loses more by calls of one image.
_SMALL_ON_A_CORE, _LARGE_ON_A_CORE = _Sizes((1, 8, 16), 0.3), _Sizes((1, 4, 16), 0.5)
_LARGE_FROM_WEIGHTS = 10**7


def check(num: int, seed: int, batch_size: int | None) -> None:
    if num < 1 or (batch_size is not None and batch_size < 1):
        raise UserError("The number of images and the batch size must each be at least 1.")
    if not 0 <= seed < 2**32:
        raise UserError(f"The seed must be from 0 to {2**32 - 1}, not {seed}.")


def run(
    program: jax.stages.Wrapped,
    settings: tuple[Description, *tuple[object, ...]],
    shared: tuple[PyTree, ...],
    on_devices: device_weights.DeviceWeights,
    labels_at: Callable[[np.ndarray], Labels],
    inputs_at: Callable[[np.ndarray], tuple[PyTree, ...]],
    num: int,
    batch_size: int | None,
    part: tuple[int, int] = (0, 1),
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yields `program(*settings, *shared, rows, labels, *inputs_at(rows))`, with those rows.

    `part=(i, n)` yields only every n-th batch from the i-th on, for one of n processes.
    """
    own = math.ceil(num / part[1])
    is_large = sum(map(np.size, jax.tree.leaves(shared))) >= _LARGE_FROM_WEIGHTS
    size, lanes = _layout(own, batch_size, _cores(), is_large)
    task = f"Sampling {size * lanes:,} images at once", "Lower the batch size (--batch_size)."
    values = size * lanes // jax.local_device_count() * math.prod(settings[0].shape)
    memory.require(4 * values, *task)
    length = min(batch_size or _IMAGES_PER_DEVICE * jax.local_device_count(), own)
    # Processes must agree on the batches, and the size of a call depends on their cores.
    length += -length % (size if part[1] == 1 else jax.local_device_count())
    starts = range(part[0] * length, num, part[1] * length)
    if not starts:
        return

    def batches() -> Iterator[range]:
        return (range(start, min(start + length, num)) for start in starts)

    def arguments_for(batch: range) -> Iterator[tuple[PyTree, ...]]:
        labels = labels_at(np.array(batch, np.uint32))  # A text encoder is faster on many at once.
        for start in range(0, len(batch), size):
            places = np.minimum(np.arange(start, start + size), len(batch) - 1)
            rows = (batch.start + places).astype(np.uint32)
            own_labels = jax.tree.map(operator.itemgetter(places), labels)
            yield jax.device_put((rows, own_labels, *inputs_at(rows)), mesh.by_example())

    calls = itertools.chain.from_iterable(map(arguments_for, batches()))
    first = next(calls)
    traced, dtypes = device_weights.trace(
        lambda shared: program.trace(*settings, *shared, *first), shared
    )
    if _FITTING.get(traced.jaxpr, 0) < lanes:
        memory.check(traced, *task, at_once=lanes)
        _FITTING[traced.jaxpr] = lanes
    shared, calls = on_devices.put(shared, dtypes), itertools.chain([first], calls)
    results: Iterator[np.ndarray]
    if lanes == 1:
        results = (np.asarray(program(*settings, *shared, *call)) for call in calls)
    else:
        # Compiling here keeps the caller's JAX settings, which other threads do not see.
        compiled = traced.lower().compile()
        results = _side_by_side(lambda call: np.asarray(compiled(*shared, *call)), calls, lanes)
    for batch in batches():
        found = np.concatenate([next(results) for _ in batch[::size]])
        yield found[: len(batch)], np.array(batch, np.uint32)


def in_usual_sizes(function: Callable[[Any], Any], examples: np.ndarray) -> np.ndarray:
    """Applies a decoder, which compiles for each size of batch. One image keeps a CPU busy.

    No call is larger than the batch, since users lower that to fit the decoder in memory.
    """
    devices = jax.local_device_count()
    on_each = 1 if mesh.is_one_cpu() else max(math.ceil(len(examples) / devices), 1)
    size = devices * max(usual for usual in _ON_A_DEVICE.usual if usual <= on_each)
    padded = np.resize(examples, (len(examples) + -len(examples) % size, *examples.shape[1:]))
    batches = np.split(padded, range(size, len(padded), size))
    results = [np.asarray(function(mesh.over_local_devices(batch))) for batch in batches]
    return np.concatenate(results)[: len(examples)]


def _cores() -> int:
    """Cores that each sample their own images beat cores that share every operation."""
    is_compiled = not jax.config.values["jax_disable_jit"]
    return runtime.usable_cores() if mesh.is_one_cpu() and is_compiled else 1


def _layout(
    num: int, batch_size: int | None, cores: int, is_large: bool = False
) -> tuple[int, int]:
    """Returns the size of call that takes the least time, and the calls to run side by side."""
    on_a_core = _LARGE_ON_A_CORE if is_large else _SMALL_ON_A_CORE
    devices, sizes = jax.local_device_count(), on_a_core if mesh.is_one_cpu() else _ON_A_DEVICE
    at_once = batch_size or min(_IMAGES_PER_DEVICE, sizes.usual[-1] * cores) * devices
    lanes = max(min(cores, at_once // _FEWEST_IN_A_LANE), 1)
    largest = math.ceil(at_once / (lanes * devices))

    def time(size: int) -> float:
        return math.ceil(num / (size * lanes * devices)) * (size + sizes.overhead)

    size = devices * min((largest, *(size for size in sizes.usual if size < largest)), key=time)
    return size, max(min(lanes, math.ceil(num / size)), 1)


def _side_by_side(
    function: Callable[[PyTree], np.ndarray], arguments: Iterable[PyTree], lanes: int
) -> Iterator[np.ndarray]:
    """Keeps that many threads busy, also while the caller writes a result."""
    threads = futures.ThreadPoolExecutor(lanes)
    calls = collections.deque[futures.Future[np.ndarray]]()
    try:
        for each in arguments:
            calls.append(threads.submit(function, each))
            if len(calls) == 2 * lanes:
                yield calls.popleft().result()
        while calls:
            yield calls.popleft().result()
    finally:
        threads.shutdown(wait=False, cancel_futures=True)


def per_row(
    sample: Callable[[jax.Array], jax.Array],
    seed: jax.Array,
    rows: jax.Array,
    index: jax.Array | int,
) -> jax.Array:
    """Samples for each row from a key that the seed, the row and the index alone decide."""
    keys = jax.vmap(functools.partial(jax.random.fold_in, jax.random.key(seed)))(rows)
    return jax.vmap(lambda key: sample(jax.random.fold_in(key, index)))(keys)
