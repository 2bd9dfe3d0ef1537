"""Measurement operators for `Model.restore`. Any JAX function of a batch is one too.

Each takes a batch with channels last. It reads uint8 as pixels from 0 to 1, so `operator(images)`
simulates a measurement.
"""

import dataclasses
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import jax.scipy.ndimage
import numpy as np
import numpy.typing as npt

from diffuse.errors import UserError, suggest

__all__ = ["Blur", "Downsample", "Fourier", "Mask", "Radon", "Sensors"]

_EDGES = {"reflect": "symmetric", "wrap": "wrap", "nearest": "edge", "constant": "constant"}
"""From the names of `scipy.ndimage` to those of `numpy.pad`."""
_WIDTHS_KEPT = 4


@dataclasses.dataclass(frozen=True, eq=False)
class Mask:
    """Keeps the values where `known` is true, and gives 0 elsewhere.

    `known` has an example's shape, with or without the channels.
    """

    known: npt.ArrayLike

    def __call__(self, x: jax.typing.ArrayLike) -> jax.Array:
        x, known = _floats(x), _numbers(self.known, "The mask") != 0
        known = known[..., None] if known.shape == x.shape[1:-1] else known
        if known.shape not in (x.shape[1:], (*x.shape[1:-1], 1)):
            raise UserError(
                f"The mask has shape {known.shape}, and an example {x.shape[1:]}. Give it that "
                "shape, with or without the channels."
            )
        return jnp.where(known, x, 0)


@dataclasses.dataclass(frozen=True, eq=False)
class Downsample:
    """The means of blocks. `factor` is their side, or one for each axis but the channels."""

    factor: int | Sequence[int]

    def __call__(self, x: jax.typing.ArrayLike) -> jax.Array:
        x = _floats(x)
        sides, factors = _sides(x, "Downsampling"), _for_each_axis(self.factor, x, "factor")
        if any(f < 1 or f % 1 or side % f for side, f in zip(sides, factors, strict=True)):
            raise UserError(
                f"The factor must be a whole number that divides the sides {sides}, and "
                f"{self.factor} is not."
            )
        split = [int(n) for side, f in zip(sides, factors, strict=True) for n in (side // f, f)]
        return x.reshape(len(x), *split, -1).mean(axis=range(2, len(split) + 1, 2))


@dataclasses.dataclass(frozen=True, eq=False)
class Blur:
    """Convolves each channel, as `scipy.ndimage.gaussian_filter` or `convolve` does.

    Attributes:
        width: A Gaussian's std in pixels, or one for each axis but the channels.
        kernel: In place of a width, a point spread function over the last such axes. It is used
            as it is, so it should add up to 1.
        edges: What lies beyond them: `reflect`, `wrap`, `nearest`, or `constant` for 0.
    """

    width: float | Sequence[float] | None = None
    kernel: npt.ArrayLike | None = None
    edges: str = "reflect"

    def __call__(self, x: jax.typing.ArrayLike) -> jax.Array:
        if self.edges not in _EDGES:
            raise UserError(f"There are no edges {self.edges!r}. {suggest(self.edges, _EDGES)}")
        x = _floats(x)
        for kernel in self._kernels(x):
            margins = [((side - 1) // 2, side // 2) for side in kernel.shape]
            x = _convolved(jnp.pad(x, margins, _EDGES[self.edges]), kernel)
        return x

    def _kernels(self, x: jax.Array) -> list[np.ndarray]:
        """Returns those to apply in turn, each with the batch's rank."""
        rank = len(sides := _sides(x, "Blurring"))
        if (self.width is None) == (self.kernel is None):
            raise UserError("A blur takes either a `width` or a `kernel`. Give one.")
        if self.kernel is not None:
            kernel = _numbers(self.kernel, "The kernel")
            if not 0 < kernel.ndim <= rank:
                raise UserError(
                    f"The kernel has shape {kernel.shape}, and an example's sides are {sides}. "
                    "Give it at most that many axes, and none for channels."
                )
            return [kernel.reshape(*[1] * (1 + rank - kernel.ndim), *kernel.shape, 1)]
        kernels = []
        for axis, width in enumerate(_for_each_axis(self.width, x, "width"), 1):
            if not 0 <= width <= x.shape[axis]:
                raise UserError(f"The width must be from 0 to {x.shape[axis]}, not {width:g}.")
            if radius := int(_WIDTHS_KEPT * width + 0.5):
                bell = np.exp(-((np.arange(-radius, radius + 1) / width) ** 2) / 2)
                shape = [-1 if other == axis else 1 for other in range(x.ndim)]
                kernels.append((bell / bell.sum()).reshape(shape))
        return kernels


@dataclasses.dataclass(frozen=True, eq=False)
class Fourier:
    """The k-space of MRI where `mask` is true, and 0 elsewhere.

    The transform is orthonormal and centred: fftshift(fftn(ifftshift(x))).

    Attributes:
        mask: With frequency 0 at index side // 2. It broadcasts against an example without its
            channels, so one of a single axis chooses columns.
        rank: How many of the last axes before the channels are transformed. By default, all.
    """

    mask: npt.ArrayLike
    rank: int | None = None

    def __call__(self, x: jax.typing.ArrayLike) -> jax.Array:
        x = _floats(x)
        axes = self._axes(x)
        spectrum = jnp.fft.fftn(jnp.fft.ifftshift(x, axes), axes=axes, norm="ortho")
        return self._masked(jnp.fft.fftshift(spectrum, axes))

    def zero_filled(self, measured: jax.typing.ArrayLike) -> jax.Array:
        """Returns the complex examples that have 0 at each frequency that was not measured."""
        spectrum = self._masked(jnp.asarray(measured))
        axes = self._axes(spectrum)
        x = jnp.fft.ifftn(jnp.fft.ifftshift(spectrum, axes), axes=axes, norm="ortho")
        return jnp.fft.fftshift(x, axes)

    @classmethod
    def columns(cls, width: int, fraction: float, seed: int = 0) -> "Fourier":
        """Keeps that fraction of the columns: a third of them at the centre, the rest at random."""
        if not 0 < fraction <= 1:
            raise UserError(f"The fraction must be above 0 and at most 1, not {fraction:g}.")
        count = max(round(fraction * width), 1)
        order = np.argsort(np.abs(np.arange(width) - width // 2), kind="stable")
        centre, others = np.split(order, [math.ceil(count / 3)])
        drawn = np.random.default_rng(seed).choice(others, count - len(centre), replace=False)
        return cls(np.isin(np.arange(width), [*centre, *drawn]))

    def _axes(self, x: jax.Array) -> tuple[int, ...]:
        rank = len(_sides(x, "A Fourier mask"))
        return tuple(range(1, rank + 1))[-(self.rank or rank) :]

    def _masked(self, spectrum: jax.Array) -> jax.Array:
        mask, sides = _numbers(self.mask, "The mask") != 0, spectrum.shape[1:-1]
        mask = mask[..., 0] if mask.shape == (*sides, 1) else mask
        pairs = zip(mask.shape[::-1], sides[::-1], strict=False)
        if mask.ndim > len(sides) or any(own not in (1, side) for own, side in pairs):
            raise UserError(
                f"The mask has shape {mask.shape}, and an example's sides are {sides}. Give it "
                "that shape, or a value for each column."
            )
        return jnp.where(mask[..., None], spectrum, 0)


@dataclasses.dataclass(frozen=True, eq=False)
class Radon:
    """The sinogram of parallel-beam CT, as `skimage.transform.radon` gives it.

    An image's is (detectors, angles, channels). A volume has one for each slice.

    Attributes:
        angles: In degrees, or how many to spread evenly over 180.
        detectors: They are a pixel apart. By default they span the diagonal, as with scikit-image's
            `circle=False`.
    """

    angles: int | npt.ArrayLike
    detectors: int | None = None

    def __call__(self, x: jax.typing.ArrayLike) -> jax.Array:
        x, angles = _floats(x), _numbers(self.angles, "The angles")
        if x.ndim < 4:
            raise UserError(f"A Radon transform needs images or volumes, not {x.shape[1:]}.")
        if angles.ndim > 1 or (not angles.ndim and (angles < 1 or angles % 1)):
            raise UserError("`angles` must be a list of degrees, or a whole number from 1.")
        angles = angles if angles.ndim else np.linspace(0, 180, int(angles), endpoint=False)
        height, width = x.shape[-3:-1]
        length = math.ceil(math.sqrt(2) * max(height, width))
        along, across = (np.arange(n) - n // 2 for n in (length, self.detectors or length))
        planes = jnp.moveaxis(x, (-3, -2), (0, 1))

        @jax.checkpoint
        def projection(angle: jax.Array) -> jax.Array:
            cos, sin = jnp.cos(angle), jnp.sin(angle)
            rows = height // 2 + cos * along[:, None] - sin * across
            columns = width // 2 + sin * along[:, None] + cos * across
            return _interpolated(planes, [rows, columns]).sum(axis=0)

        # All angles at once would take hundreds of times an image's memory.
        sinogram = jax.lax.map(projection, np.deg2rad(angles, dtype=np.float32))
        return jnp.moveaxis(sinogram, (1, 0), (-3, -2))


@dataclasses.dataclass(frozen=True, eq=False)
class Sensors:
    """Every channel at some places, as (sensors, channels).

    `places` has a row for each sensor, with its index along each axis but the channels. Between
    whole indices, values are interpolated linearly.
    """

    places: npt.ArrayLike

    def __call__(self, x: jax.typing.ArrayLike) -> jax.Array:
        x, places = _floats(x), _numbers(self.places, "The places")
        sides = _sides(x, "A sensor")
        places = places.reshape(-1, 1) if places.ndim < 2 and len(sides) == 1 else places
        if places.shape[1:] != (len(sides),):
            raise UserError(
                f"The places have shape {places.shape}. Give a row of {len(sides)} indices for "
                "each sensor."
            )
        if (outside := ((places < 0) | (places > np.array(sides) - 1)).any(axis=1)).any():
            raise UserError(
                f"The sensor at {places[outside][0].tolist()} lies outside the sides {sides}. "
                "Give indices, counted from 0."
            )
        return _interpolated(jnp.moveaxis(x, 0, -2), list(places.T)).swapaxes(0, 1)


def _convolved(x: jax.Array, kernel: np.ndarray) -> jax.Array:
    """Returns the part that needs no padding. SciPy's `fftconvolve` in JAX does not broadcast."""
    axes = [axis for axis, side in enumerate(kernel.shape) if side > 1] or [1]
    sides = [x.shape[axis] for axis in axes]
    spectrum = jnp.fft.rfftn(x, axes=axes) * np.complex64(np.fft.rfftn(kernel, sides, axes))
    return jnp.fft.irfftn(spectrum, sides, axes)[tuple(slice(n - 1, None) for n in kernel.shape)]


def _interpolated(values: jax.Array, coordinates: Sequence[jax.typing.ArrayLike]) -> jax.Array:
    """Interpolates linearly along the first axes, with 0 beyond them."""
    sides, others = values.shape[: len(coordinates)], values.shape[len(coordinates) :]
    found = jax.vmap(lambda grid: jax.scipy.ndimage.map_coordinates(grid, coordinates, 1), -1, -1)(
        values.reshape(*sides, -1)
    )
    return found.reshape(*found.shape[:-1], *others)


def _floats(x: jax.typing.ArrayLike) -> jax.Array:
    x = jnp.asarray(x)
    return x / 255 if x.dtype == np.uint8 else x.astype(jnp.result_type(x, jnp.float32))


def _numbers(given: npt.ArrayLike, what: str) -> np.ndarray:
    values = np.asarray(given)
    if values.dtype.kind not in "buif" or not values.size or not np.isfinite(values).all():
        raise UserError(f"{what} must hold finite real numbers. Remove any NaN, infinity or text.")
    return values.astype(np.float32)


def _sides(x: jax.Array, what: str) -> tuple[int, ...]:
    if x.ndim < 3:
        raise UserError(
            f"{what} needs examples with an axis besides the channels, and this batch has the "
            f"shape {x.shape}. For some columns of a table, use a mask."
        )
    return x.shape[1:-1]


def _for_each_axis(given: npt.ArrayLike | None, x: jax.Array, name: str) -> list[float]:
    values, rank = _numbers(np.asarray(given), f"The {name}"), x.ndim - 2
    if values.shape not in ((), (1,), (rank,)):
        raise UserError(
            f"The {name} has shape {values.shape}. Give one number, or one for each of the sides "
            f"{x.shape[1:-1]}."
        )
    return list(np.broadcast_to(values, rank).tolist())
