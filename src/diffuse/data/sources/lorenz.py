"""Generated series: stretches of the Lorenz system's chaotic orbits."""

import dataclasses

import numpy as np

from diffuse.data.dataset import Dataset, Reader, digest
from diffuse.data.query import Query
from diffuse.data.sources import parse_options, random_state
from diffuse.errors import UserError

TIME_STEP = 0.025
# Raise this with any change to the series, so that runs refuse to resume on others.
_VERSION = 1
_LENGTH, _SPIN_UP, _HELD_OUT_COUNT, _MOST_STEPS = 128, 400, 1_000, 10**8


@dataclasses.dataclass(frozen=True)
class _Options:
    count: int = 8_000
    seed: int = 0


def advance(state: np.ndarray) -> np.ndarray:
    """One Runge-Kutta step, for x, y and z along the first axis."""

    def rate(state: np.ndarray) -> np.ndarray:
        x, y, z = state
        return TIME_STEP * np.stack([10 * (y - x), x * (28 - z) - y, x * y - 8 / 3 * z])

    first = rate(state)
    second = rate(state + first / 2)
    third = rate(state + second / 2)
    return state + (first + 2 * second + 2 * third + rate(state + third)) / 6


def open_lorenz(query: Query) -> Dataset:
    """Sums and products round alike on every machine, so chaos parts no two machines' data."""
    options, split = parse_options(query, _Options(), "val", _HELD_OUT_COUNT, "series")
    length = query.length or _LENGTH
    if options.count * length > _MOST_STEPS:
        raise UserError(
            f"{options.count:,} series of {length:,} steps are past {_MOST_STEPS:,} steps in all. "
            "Ask for fewer, as in lorenz:count=100."
        )
    starts = random_state(options.seed, split).uniform(-15, 15, (options.count, 3))
    starts[:, 2] += 25
    state, series = starts.T.copy(), np.empty((options.count, length, 3), np.float32)
    for step in range(-_SPIN_UP, length):
        state = advance(state)
        if step >= 0:
            series[:, step] = state.T
    columns = {"image": series.__getitem__, "label": lambda rows: np.zeros(len(rows), np.int32)}
    reader, query.report.values = Reader.of(options.count, columns), "as float32"
    fingerprint = digest("lorenz", _VERSION, dataclasses.asdict(options), split, length)
    return Dataset(reader, query.info(reader, fingerprint))
