"""Generated recordings: the Kuramoto-Sivashinsky equation on a ring, with weak random forcing."""

import dataclasses
import functools

import numpy as np

from diffuse.data import windows
from diffuse.data.dataset import Dataset, Reader, digest
from diffuse.data.query import Query
from diffuse.data.recordings import Recording
from diffuse.data.sources import parse_options, random_state
from diffuse.errors import UserError

POINTS, SPACING = 64, 0.75
# Raise this with any change to the values, so that runs refuse to resume on others.
_VERSION = 1
_SUBSTEPS, _SPIN_UP, _FORCING, _HELD_OUT_COUNT, _MOST_FRAMES = 40, 100, 0.08, 8, 10**6


@dataclasses.dataclass(frozen=True)
class _Options:
    count: int = 64
    frames: int = 200
    seed: int = 0


def advance(u: np.ndarray) -> np.ndarray:
    """One unit of time of u_t = −u·u_x − u_xx − u_xxxx, with the ring along the first axis.

    Finite differences round alike on every machine, which an FFT does not.
    """
    for _ in range(_SUBSTEPS):
        wrapped = np.concatenate([u[-2:], u, u[:2]])
        second = (wrapped[2:] - 2 * wrapped[1:-1] + wrapped[:-2]) / SPACING**2
        fourth = (second[2:] - 2 * second[1:-1] + second[:-2]) / SPACING**2
        left, right = wrapped[1:-3], wrapped[3:-1]
        # This form of u·u_x keeps both the mean and the energy.
        advection = (left + u + right) * (right - left) / (6 * SPACING)
        u = u - (advection + second[1:-1] + fourth) / _SUBSTEPS
    return u


@functools.lru_cache(maxsize=2)
def _simulated(options: _Options, split: str) -> np.ndarray:
    random = random_state(options.seed, split)
    frames = np.empty((options.count, options.frames, POINTS), np.float32)
    u = np.zeros((POINTS, options.count))
    for step in range(-_SPIN_UP, options.frames):
        kick = random.uniform(-_FORCING, _FORCING, u.shape)
        u = advance(u) + kick - kick.mean(axis=0)  # The kicks add nothing to the mean.
        if step >= 0:
            frames[:, step] = u.T
    return frames.reshape(-1, POINTS, 1)


def open_kuramoto_sivashinsky(query: Query) -> Dataset:
    if query.kind.axes != ("time", "position", "channels"):
        raise UserError(f"{query.name} holds only fields on a ring. Use it with --cfg=forecast.")
    options, split = parse_options(query, _Options(), "val", _HELD_OUT_COUNT, None)
    if options.count * options.frames > _MOST_FRAMES:
        raise UserError(
            f"{options.count:,} sequences of {options.frames:,} frames are past {_MOST_FRAMES:,} "
            "in all. Ask for fewer, as in kuramoto_sivashinsky:count=8."
        )
    frames = _simulated(options, split)
    columns = {"image": frames.__getitem__, "label": lambda rows: np.zeros(len(rows), np.int32)}
    reader, query.report.values = Reader.of(options.count, columns), "as float32"
    fingerprint = digest("kuramoto_sivashinsky", _VERSION, dataclasses.asdict(options), split)
    ring = ("x",), SPACING * np.arange(POINTS), {"modulo": SPACING * POINTS}
    recording = Recording.of(
        [options.frames] * options.count,
        dims=("time", "x"),
        coordinates={"x": ring},
        variables={"u": {}},
    )
    query = query.fitted(channel_names=["u"])
    return windows.cut(Dataset(reader, query.info(reader, fingerprint)), recording, query)
