"""Each channel's value histogram and power spectra, and how far two sets differ in them."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Self

import numpy as np
import numpy.typing as npt

from diffuse import plots
from diffuse.data import Dataset
from diffuse.data.field_statistics import FieldSurvey
from diffuse.errors import UserError
from diffuse.pictures import Scale
from diffuse.scores.gaps import Gaps, filled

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
        along: The same for each axis alone, from 1 wave to half its length.
        gaps: The examples' own missing values.
    """

    scale: Scale
    fractions: np.ndarray
    power: np.ndarray
    std: np.ndarray
    along: tuple[np.ndarray, ...]
    gaps: Gaps

    @classmethod
    def of(cls, batches: Iterable[np.ndarray], scale: Scale, others: Gaps | None = None) -> Self:
        """`others` are another set's gaps, which these examples get too."""
        scale, channels, count, own = _for_comparing(scale), len(scale.mean), 0, Gaps()
        counts, sums, power = np.zeros(_BINS * channels), np.zeros((2, channels)), np.zeros(())
        for batch in batches:
            axes = tuple(range(batch.ndim - 2))
            for example in batch:
                own.add(x := scale.standardised(example))
                x = others.cut_into(x) if others else x
                observed, values = ~np.isnan(x), np.nan_to_num(x)
                bins = ((np.arcsinh(values) + _REACH) * _BINS / (2 * _REACH)).clip(0, _BINS - 1)
                places = bins.astype(int) * channels + np.arange(channels)
                counts += np.bincount(places[observed], minlength=len(counts))
                sums += values.sum(axis=axes), np.square(values).sum(axis=axes)
                waves = np.fft.fftn(filled(x[None], 0)[0], axes=axes, norm="ortho")
                power = power + np.abs(waves) ** 2
            count += len(batch)
        by_bin, power = counts.reshape(_BINS, channels), power / count
        totals = np.maximum(by_bin.sum(axis=0), 1)
        mean, square = sums / totals
        return cls(
            scale,
            by_bin / totals,
            np.maximum(_by_ring(power), _LEAST_POWER),
            np.sqrt(np.maximum(square - mean**2, _LEAST_POWER)),
            tuple(np.maximum(_along(power, axis), _LEAST_POWER) for axis in axes),
            own,
        )


def summaries(
    real: Callable[[], Iterable[np.ndarray]], fake: Iterable[np.ndarray], scale: Scale
) -> tuple[Summary, Summary]:
    """Summarises both sides with the same gaps. The samples are read only once."""
    first = Summary.of(real(), scale)
    second = Summary.of(fake, scale, first.gaps)
    return Summary.of(real(), scale, second.gaps) if second.gaps else first, second


def distances(
    real: npt.ArrayLike, fake: npt.ArrayLike, axes: Sequence[str] = ()
) -> dict[str, float]:
    """Returns the mean `errors` between two arrays of examples, with channels last."""
    x, y = np.asarray(real), np.asarray(fake)
    found = errors(*summaries(lambda: [x], [y], Scale.of(x)), axes)
    return {name: float(values.mean()) for name, values in found.items()}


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


def _along(power: np.ndarray, axis: int) -> np.ndarray:
    """By Parseval's theorem, this is the mean spectrum of all the lines along that axis."""
    side, channels = power.shape[axis], power.shape[-1]
    return np.moveaxis(power, axis, 0).reshape(side, -1, channels).mean(axis=1)[1 : side // 2 + 1]


def errors(real: Summary, fake: Summary, axes: Sequence[str] = ()) -> dict[str, np.ndarray]:
    """Returns each channel's Wasserstein distance in stds, and mean |ln| of its power ratio.

    The last is given over rings, and along each of the `axes`, as in `spectrum_error_time`.
    """
    moved = np.abs(np.cumsum(real.fractions - fake.fractions, axis=0))
    found = {"histogram_error": np.diff(_EDGES) @ moved}
    names = ["spectrum_error", *(f"spectrum_error_{axis}" for axis in axes)]
    spectra = zip(names, (real.power, *real.along), (fake.power, *fake.along), strict=False)
    return found | {name: np.abs(np.log(b / a)).mean(axis=0) for name, a, b in spectra if len(a)}


def picture(
    real: Summary, fake: Summary, axes: Sequence[str] = (), names: Sequence[str] = ()
) -> np.ndarray:
    """Plots each channel's histogram and spectrum, in the data's own units, as uint8 RGB.

    With `axes` it plots the spectrum along each, and not the radial one.
    """
    channels, sides = len(real.std), (("data", real, "k-"), ("samples", fake, "C1--"))
    titles = {n: f"spectrum along {axis}" for n, axis in enumerate(axes[: len(real.along)], 1)}
    titles = titles or {0: "power spectrum"}
    panels, across = 1 + len(titles), math.ceil(math.sqrt(channels / 4))
    down = math.ceil(channels / across)
    figure = plots.figure((3 * panels + 3) * across, 2.8 * down, layout="constrained")
    edges = _EDGES[::_BINS_PLOTTED_AS_ONE]
    for channel, (mean, std) in enumerate(zip(*real.scale, strict=True)):
        places = panels * channel + np.arange(1, panels + 1)
        values, *spectra = (figure.add_subplot(down, panels * across, n) for n in places.tolist())
        name = plots.as_text(names[channel]) if names else f"Channel {channel}"
        for label, side, style in sides:
            fractions = side.fractions[:, channel].reshape(-1, _BINS_PLOTTED_AS_ONE).sum(axis=1)
            if fractions.any():
                first, last = np.flatnonzero(fractions)[[0, -1]]
                shown = mean + std * edges[first : last + 2]
                density = fractions[first : last + 1] / np.diff(shown)
                values.semilogy(shown.repeat(2)[1:-1], density.repeat(2), style, label=label)
        values.set(title=f"{name}: histogram", xlabel="value", ylabel="density")
        values.locator_params(axis="x", nbins=5)
        for waves, (which, title) in zip(spectra, titles.items(), strict=True):
            for label, side, style in sides:
                power = (side.power, *side.along)[which][:, channel] * std**2
                waves.loglog(np.arange(1, len(power) + 1), power, style, marker=".", label=label)
            waves.set(title=f"{name}: {title}", xlabel="waves across", ylabel="power")
            ticks = 2 ** np.arange(len(power).bit_length())
            waves.set_xticks(ticks, ticks.astype(str))
            waves.set_xticks([], minor=True)
        spectra[0].legend()
    return plots.rendered(figure)
