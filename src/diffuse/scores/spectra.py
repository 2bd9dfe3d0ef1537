"""Each channel's value histogram and radial power spectrum, and how far two sets differ in them."""

import dataclasses
import functools
import math
from collections.abc import Iterable
from typing import Self

import numpy as np

from diffuse.data import Dataset
from diffuse.data.field_statistics import FieldSurvey
from diffuse.errors import UserError
from diffuse.pictures import Scale

METRICS = ("histogram_error", "spectrum_error")
# In stds. Bins are 0.004 wide at the mean and widen outwards, to hold heavy tails of 1,490.
_REACH, _BINS, _BINS_PLOTTED_AS_ONE = 8, 4096, 32
_EDGES = np.sinh(np.linspace(-_REACH, _REACH, _BINS + 1))
# As a fraction of the variance. It lies above float32's rounding, and keeps a ratio finite.
_LEAST_POWER = 1e-10


def scale_of(dataset: Dataset) -> Scale:
    return _for_comparing(Scale(*FieldSurvey(dataset).moments("image")))


def _for_comparing(scale: Scale) -> Scale:
    """Measures a constant channel by its own size. Its tiny std would magnify mere rounding."""
    std = np.where(scale.is_constant, [abs(mean) or 1 for mean in scale.mean], scale.std)
    return Scale(scale.mean, tuple(std.tolist()))


@dataclasses.dataclass(frozen=True)
class Summary:
    """A set of examples, with each channel standardised. Arrays have a last axis of channels.

    Attributes:
        fractions: Of the values, in each bin.
        power: The mean of |FFT|² over the number of pixels, in each ring of wavenumbers from 1 to
            half the longest side. White noise has its variance in every ring.
    """

    scale: Scale
    fractions: np.ndarray
    power: np.ndarray
    std: np.ndarray

    @classmethod
    def of(cls, batches: Iterable[np.ndarray], scale: Scale) -> Self:
        scale, channels, count = _for_comparing(scale), len(scale.mean), 0
        counts, sums, power = np.zeros(_BINS * channels), np.zeros((2, channels)), np.zeros(())
        for batch in batches:
            axes = tuple(range(batch.ndim - 2))
            for example in batch:
                x = scale.standardised(example)
                bins = ((np.arcsinh(x) + _REACH) * _BINS / (2 * _REACH)).clip(0, _BINS - 1)
                places = bins.astype(int) * channels + np.arange(channels)
                counts += np.bincount(places.ravel(), minlength=len(counts))
                sums += x.mean(axis=axes), np.square(x).mean(axis=axes)
                power = power + np.abs(np.fft.fftn(x, axes=axes, norm="ortho")) ** 2
            count += len(batch)
        mean, square = sums / count
        return cls(
            scale,
            counts.reshape(_BINS, channels) * channels / counts.sum(),
            np.maximum(_by_ring(power / count), _LEAST_POWER),
            np.sqrt(np.maximum(square - mean**2, _LEAST_POWER)),
        )


def check_has_spectrum(shape: tuple[int, ...], what: str) -> None:
    if max(shape[:-1], default=1) < 2:
        raise UserError(
            f"{what} needs a spectrum, and examples with one value in each channel have none. "
            "Leave it out."
        )


def _by_ring(power: np.ndarray) -> np.ndarray:
    *size, channels = power.shape
    side = max(size, default=1)
    frequencies = np.meshgrid(*map(np.fft.fftfreq, size), indexing="ij")
    rings = np.rint(side * functools.reduce(np.hypot, frequencies, 0.0))
    means = [power[rings == ring].mean(axis=0) for ring in range(1, side // 2 + 1)]
    return np.reshape(means, (-1, channels))


def errors(real: Summary, fake: Summary) -> dict[str, np.ndarray]:
    """Returns each channel's Wasserstein distance in stds, and mean |ln| of its power ratio."""
    moved = np.abs(np.cumsum(real.fractions - fake.fractions, axis=0))
    found = {"histogram_error": np.diff(_EDGES) @ moved}
    if len(real.power):
        found["spectrum_error"] = np.abs(np.log(fake.power / real.power)).mean(axis=0)
    return found


def picture(real: Summary, fake: Summary) -> np.ndarray:
    """Plots each channel's histogram and spectrum, in the data's own units, as uint8 RGB."""
    from matplotlib.backends.backend_agg import FigureCanvasAgg  # They are slow to load.
    from matplotlib.figure import Figure

    channels = len(real.std)
    across = math.ceil(math.sqrt(channels / 4))
    down = math.ceil(channels / across)
    figure = Figure((9 * across, 2.8 * down), dpi=100, layout="constrained")
    edges = _EDGES[::_BINS_PLOTTED_AS_ONE]
    for channel, (mean, std) in enumerate(zip(*real.scale, strict=True)):
        values, waves = (figure.add_subplot(down, 2 * across, 2 * channel + n) for n in (1, 2))
        for label, side, style in ("data", real, "k-"), ("samples", fake, "C1--"):
            fractions = side.fractions[:, channel].reshape(-1, _BINS_PLOTTED_AS_ONE).sum(axis=1)
            first, last = np.flatnonzero(fractions)[[0, -1]]
            shown = mean + std * edges[first : last + 2]
            density = fractions[first : last + 1] / np.diff(shown)
            values.semilogy(shown.repeat(2)[1:-1], density.repeat(2), style, label=label)
            power = side.power[:, channel] * std**2
            waves.loglog(np.arange(1, len(power) + 1), power, style, marker=".", label=label)
        values.set(title=f"Channel {channel}: histogram", xlabel="value", ylabel="density")
        waves.set(title=f"Channel {channel}: power spectrum", xlabel="waves across", ylabel="power")
        values.locator_params(axis="x", nbins=5)
        ticks = 2 ** np.arange(len(real.power).bit_length())
        waves.set_xticks(ticks, ticks.astype(str))
        waves.set_xticks([], minor=True)
        waves.legend()
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    return np.array(canvas.buffer_rgba())[..., :3]
