"""What stored values mean: which are black and white, and which mark missing data."""

import math
from collections.abc import Sequence

import numpy as np

from diffuse.data import messages
from diffuse.data.dataset import KEEP_FLOATS, FloatDataError
from diffuse.errors import UserError
from diffuse.utils.progress import warn

_MARK_OR_FILL = "Fill in those pixels, or in float data write NaN there"
_FULL_SCALES = (255, 1023, 4095, 16383)
# What GDAL, NetCDF and NumPy's masked arrays write by default.
_FILL_VALUES = (float(np.finfo(np.float32).max), 9.969209968386869e36, 1e20)


def is_dark(high: float, white: float) -> bool:
    """A quarter of the range is what 14 bits fill of 16."""
    return high < white / 4


def white_of_dark(
    what: str, low: float, high: float, white: float, *, is_all: bool = True
) -> float:
    """Returns the white of values that stay far below their type's, or refuses them.

    `is_all` is false if other files of the same type are bright.
    """
    if is_all and white == 65535 and high in _FULL_SCALES:
        return high
    reach = f"The values of {what} reach only {high:,g} where white is {white:,g}"
    # Dark 8-bit images lose nothing, unless they are zeros and ones for black and white.
    if not high or (white == 255 and (low, high) != (0, 1)) or (white == 1 and high > 1 / 16):
        warn(f"{reach}, so the images are dark. `white` sets another.")
        return white
    likely = high if white == 1 else 2 ** math.ceil(math.log2(high + 1)) - 1
    raise FloatDataError(
        f"{reach}, so the images would be nearly black. Say which value is white, as in "
        f"{messages.option('white', f'{likely:g}')}. {KEEP_FLOATS}."
    )


def of_array(
    name: str, dtype: np.dtype, low: float, high: float, stated: float | None
) -> tuple[float, float]:
    """Returns the values that stand for black and white. `stated` is the user's white."""
    black, white = usual_range(dtype, low, high) or (0, None)
    if stated and (low >= -1e-3 or stated == white):
        return black, stated
    if white is None:
        raise FloatDataError(
            f"The range of {name} is ambiguous: its {dtype.name} values run from {low:g} to "
            f"{high:g}, which is not clearly [0, 1], [-1, 1] or [0, 255]. Save the images as uint8"
            + f", or state their white, as in {messages.option('white', f'{high:g}')}"
            * bool(low >= 0)
            + f". {KEEP_FLOATS}."
        )
    if black == 0 and is_dark(high, white):
        return 0, white_of_dark(name, low, max(high, 0), white)
    return black, white


def usual_range(dtype: np.dtype, low: float, high: float) -> tuple[float, float] | None:
    slack = 1e-3
    if dtype == np.uint8:
        return 0, 255
    if dtype.kind == "u" and dtype.itemsize == 2:
        return 0, 65535
    if low >= -slack and high <= 1 + slack:
        return 0, 1
    if dtype.kind == "f" and -1 - slack <= low <= -0.25 and high <= 1 + slack:
        return -1, 1
    if low >= -slack and 64 <= high <= 255 + slack:
        return 0, 255
    return None


def describe(low: float, high: float, black: float, white: float) -> str:
    scale = "" if (black, white) == (0, 255) else f" (black is {black:,g}, white {white:,g})"
    return f"{low:,g} to {high:,g}{scale}"


def describe_floats(low: float, high: float) -> str:
    return f"{low:,g} to {high:,g}, as float32"


def are_finite(values: np.ndarray | Sequence[float]) -> np.ndarray:
    """Marks the values that are still finite as float32."""
    return np.abs(np.asarray(values, np.float64)) <= np.finfo(np.float32).max


def extremes(values: np.ndarray) -> tuple[float, float]:
    """Returns the least and the greatest, passing over NaN unless there is nothing else."""
    return float(np.fmin.reduce(values, None)), float(np.fmax.reduce(values, None))


def check_no_fill_value(low: float, high: float) -> None:
    for value in low, high:
        if np.isclose(abs(value), _FILL_VALUES, rtol=1e-6).any():
            raise ValueError(f"it holds {value:g}, a usual no-data value. {_MARK_OR_FILL}")


def check_float32_resolves(what: str, low: float, high: float) -> None:
    if 0 < high - low < 16 * float(np.spacing(np.float32(abs(high)))):
        raise UserError(
            f"The values of {what} differ by only {high - low:g} around {high:g}, which float32 "
            "cannot resolve. Subtract that offset first."
        )


def check_no_data(values: np.ndarray, declared: object) -> None:
    """Refuses values that equal the no-data value which their file declares."""
    fill = float(np.ravel(declared)[0])  # type: ignore[call-overload]
    with np.errstate(over="ignore"):
        missing = values == (values.dtype.type(fill) if values.dtype.kind == "f" else fill)
    if values.dtype == np.uint8 and values.ndim > 2 and values.shape[-1] == 3:
        missing = missing.all(-1)  # Pure red has no green, and is not missing.
    if missing.any():
        raise ValueError(f"it holds its declared no-data value, {fill:g}. {_MARK_OR_FILL}")
