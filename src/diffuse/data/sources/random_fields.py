"""Generated Gaussian random fields: float data whose distribution is known exactly."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from diffuse.data.dataset import (
    KEEP_FLOATS,
    Dataset,
    DatasetInfo,
    Examples,
    FloatDataError,
    Query,
    basic_spec,
    digest,
    mirror,
)
from diffuse.data.sources import generated
from diffuse.errors import UserError

NAME = "random_fields"
SCALES = (1.0, 1000.0)
"""The std of each channel, at amplitude 1."""
SLOPES = (1.5, 2.5)
"""Each channel's power falls as the wavenumber to minus this."""
AMPLITUDES = (0.5, 2.0)
"""The amplitude is uniform between these, unless an option fixes it."""
# Raise this with any change to what is drawn, so that runs refuse to resume on other fields.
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


def open_random_fields(spec: str, query: Query) -> Dataset:
    """Opens `random_fields` or `random_fields:OPTION=NUMBER`, at the size that is asked for."""
    options = _Options(**generated.parse_options(spec, dataclasses.asdict(_Options())))
    if not query.floats:
        raise FloatDataError(f"{spec} is float data. {KEEP_FLOATS}.")
    split = generated.choose_split(query, "val", "fields")
    shape = query.shape((_SIDE, _SIDE, len(SCALES)))
    if shape[2] != len(SCALES):
        raise UserError(f"{spec} has 2 channels, not {shape[2]}. Leave the channels unset.")
    if split != "train":
        options = dataclasses.replace(options, count=_HELD_OUT_COUNT)
    fingerprint = digest(NAME, _VERSION, dataclasses.asdict(options), split, shape)
    info = DatasetInfo(spec, basic_spec(shape, floats=True), (), fingerprint)
    if "vector" in query.extra_fields and not options.amplitude:
        info = info.with_field("vector", (1,), np.float32, "amplitude")
    query.account.values = "as float32"
    return Dataset(_Fields(options, split, np.sqrt(spectrum(*shape[:2]))), info)


@dataclasses.dataclass(frozen=True, eq=False)
class _Fields:
    """Filters white noise on demand, which is drawn from the seed, the split and the index."""

    options: _Options
    split: str
    gains: np.ndarray
    decodes = False

    def __len__(self) -> int:
        return self.options.count

    def read(self, indices: np.ndarray, flipped: np.ndarray, fields: Sequence[str]) -> Examples:
        amplitudes = np.empty((len(indices), 1), np.float32)
        noise = np.empty((len(indices), *self.gains.shape))
        for place, index in enumerate(indices.tolist()):
            # NumPy promises the same draws in every release only from `RandomState`.
            seed = [self.options.seed, int(self.split != "train"), index]
            chance = np.random.RandomState(np.random.PCG64(seed))
            amplitudes[place] = self.options.amplitude or chance.uniform(*AMPLITUDES)
            if "image" in fields:
                noise[place] = chance.standard_normal(self.gains.shape)
        batch = {"label": np.zeros(len(indices), np.int32), "vector": amplitudes}
        if "image" in fields:
            waves = np.fft.rfft2(noise, axes=(1, 2))
            waves *= self.gains[:, : waves.shape[2]] * amplitudes[..., None, None]
            images = np.fft.irfft2(waves, self.gains.shape[:2], axes=(1, 2))
            batch["image"] = mirror(images.astype(np.float32), flipped)
        return {field: batch[field] for field in fields}
