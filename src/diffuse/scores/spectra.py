"""Each channel's value histogram and radial power spectrum, and how far two sets differ in them."""

import dataclasses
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
_REACH, _BINS, _BINS_DRAWN_AS_ONE = 8, 4096, 32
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
    """A set of images, with each channel standardised. Arrays have a last axis of channels.

    Attributes:
        fractions: Of the values, in each bin.
        power: The mean of |FFT|² over the number of pixels, in each ring of wavenumbers from 1 to
            half the longer side. White noise has its variance in every ring.
    """

    scale: Scale
    fractions: np.ndarray
    power: np.ndarray
    std: np.ndarray

    @classmethod
    def of(cls, batches: Iterable[np.ndarray], scale: Scale) -> Self:
        """Reads a stream of NHWC batches."""
        scale, channels, count = _for_comparing(scale), len(scale.mean), 0
        counts, sums, power = np.zeros(_BINS * channels), np.zeros((2, channels)), np.zeros(())
        for batch in batches:
            for image in batch:
                x = scale.standardised(image)
                bins = ((np.arcsinh(x) + _REACH) * _BINS / (2 * _REACH)).clip(0, _BINS - 1)
                places = bins.astype(int) * channels + np.arange(channels)
                counts += np.bincount(places.ravel(), minlength=len(counts))
                sums += x.mean(axis=(0, 1)), np.square(x).mean(axis=(0, 1))
                power = power + np.abs(np.fft.fft2(x, axes=(0, 1), norm="ortho")) ** 2
            count += len(batch)
        mean, square = sums / count
        return cls(
            scale,
            counts.reshape(_BINS, channels) * channels / counts.sum(),
            np.maximum(_by_ring(power / count), _LEAST_POWER),
            np.sqrt(np.maximum(square - mean**2, _LEAST_POWER)),
        )


def _by_ring(power: np.ndarray) -> np.ndarray:
    height, width, _ = power.shape
    if (side := max(height, width)) < 2:
        raise UserError("Images of one pixel have no spectrum. Leave it out.")
    rings = np.rint(side * np.hypot(np.fft.fftfreq(height)[:, None], np.fft.fftfreq(width)))
    return np.stack([power[rings == ring].mean(axis=0) for ring in range(1, side // 2 + 1)])


def errors(real: Summary, fake: Summary) -> dict[str, np.ndarray]:
    """Returns each channel's Wasserstein distance in stds, and mean |ln| of its power ratio."""
    moved = np.abs(np.cumsum(real.fractions - fake.fractions, axis=0))
    return {
        "histogram_error": np.diff(_EDGES) @ moved,
        "spectrum_error": np.abs(np.log(fake.power / real.power)).mean(axis=0),
    }


def picture(real: Summary, fake: Summary) -> np.ndarray:
    """Plots each channel's histogram and spectrum, in the data's own units, as uint8 RGB."""
    from matplotlib.backends.backend_agg import FigureCanvasAgg  # They are slow to load.
    from matplotlib.figure import Figure

    channels = len(real.std)
    across = math.ceil(math.sqrt(channels / 4))
    down = math.ceil(channels / across)
    figure = Figure((9 * across, 2.8 * down), dpi=100, layout="constrained")
    edges = _EDGES[::_BINS_DRAWN_AS_ONE]
    for channel, (mean, std) in enumerate(zip(*real.scale, strict=True)):
        values, waves = (figure.add_subplot(down, 2 * across, 2 * channel + n) for n in (1, 2))
        for label, side, style in ("data", real, "k-"), ("samples", fake, "C1--"):
            fractions = side.fractions[:, channel].reshape(-1, _BINS_DRAWN_AS_ONE).sum(axis=1)
            first, last = np.flatnonzero(fractions)[[0, -1]]
            own = mean + std * edges[first : last + 2]
            density = fractions[first : last + 1] / np.diff(own)
            values.semilogy(own.repeat(2)[1:-1], density.repeat(2), style, label=label)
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
