"""Generated Gaussian random fields: float data whose distribution is known exactly."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from diffuse.data.dataset import KEEP_FLOATS, Dataset, Examples, FloatDataError, Reader, digest
from diffuse.data.query import Query
from diffuse.data.sources import parse_options, random_state
from diffuse.errors import UserError

NAME = "random_fields"
SCALES = (1.0, 1000.0)
"""The std of each channel, at amplitude 1."""
SLOPES = (1.5, 2.5)
"""Each channel's power falls as the wavenumber to minus this."""
AMPLITUDES = (0.5, 2.0)
"""The amplitude is uniform between these, unless an option fixes it."""
# Raise this with any change to the fields, so that runs refuse to resume on others.
_VERSION = 1
_SIDE, _HELD_OUT_COUNT = 32, 2_000


@dataclasses.dataclass(frozen=True)
class _Options:
    """What may follow `random_fields:`. An amplitude of 0 stands for a random one."""

    count: int = 20_000
    seed: int = 0
    amplitude: float = 0.0


def spectrum(height: int = _SIDE, width: int = _SIDE, amplitude: float = 1.0) -> np.ndarray:
    """Returns the mean of `abs(np.fft.fft2(field, axes=(0, 1), norm="ortho")) ** 2`, as HWC.

    These are also the eigenvalues of the covariance. The constant mode has the power of the
    longest wave, so that none is zero and the fields have a density.
    """
    waves = np.hypot(np.fft.fftfreq(height)[:, None], np.fft.fftfreq(width)) * max(height, width)
    power = np.maximum(waves, 1)[..., None] ** -np.array(SLOPES)
    return power / power.mean(axis=(0, 1)) * (amplitude * np.array(SCALES)) ** 2


def open_random_fields(query: Query) -> Dataset:
    """Each field is filtered white noise, from the seed, the split and the index."""
    options, split = parse_options(query, _Options(), "val", _HELD_OUT_COUNT)
    if not query.floats:
        raise FloatDataError(f"{query.name} is float data. {KEEP_FLOATS}.")
    shape = query.shape((_SIDE, _SIDE, len(SCALES)))
    if shape[2] != len(SCALES):
        raise UserError(f"{query.name} has 2 channels, not {shape[2]}. Leave the channels unset.")
    gains = np.sqrt(spectrum(*shape[:2]))

    def read(rows: np.ndarray, fields: Sequence[str]) -> Examples:
        amplitudes, noise = np.empty((len(rows), 1), np.float32), np.empty((len(rows), *shape))
        for index, row in enumerate(rows.tolist()):
            rng = random_state(options.seed, split, row)
            amplitudes[index] = options.amplitude or rng.uniform(*AMPLITUDES)
            if "image" in fields:
                noise[index] = rng.standard_normal(shape)
        batch: Examples = {"label": np.zeros(len(rows), np.int32), "vector": amplitudes}
        if "image" in fields:
            waves = np.fft.rfft2(noise, axes=(1, 2))
            waves *= gains[:, : waves.shape[2]] * amplitudes[..., None, None]
            batch["image"] = np.fft.irfft2(waves, shape[:2], axes=(1, 2)).astype(np.float32)
        return {field: batch[field] for field in fields}

    fields = ["image", "label"]
    fingerprint = digest(NAME, _VERSION, dataclasses.asdict(options), split, shape)
    if "vector" in query.extra_fields and not options.amplitude:
        fields, fingerprint = [*fields, "vector"], digest(fingerprint, "vector", "amplitude")
    query.report.values = "as float32"
    reader = Reader(options.count, fields, read)
    return Dataset(reader, query.info(reader, fingerprint))
