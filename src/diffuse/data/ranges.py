"""What stored values mean: which one is white, and which ones are no data."""

import math

import numpy as np

from diffuse.data import account
from diffuse.data.dataset import KEEP_FLOATS, FloatDataError
from diffuse.errors import UserError
from diffuse.utils.progress import warn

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
    # Dark 8-bit pictures lose nothing, unless they are zeros and ones for black and white.
    if not high or (white == 255 and (low, high) != (0, 1)) or (white == 1 and high > 1 / 16):
        warn(f"{reach}, so the pictures are dark. `white` sets another.")
        return white
    likely = high if white == 1 else 2 ** math.ceil(math.log2(high + 1)) - 1
    raise FloatDataError(
        f"{reach}, so the pictures would be nearly black. Say which value is white, as in "
        f"{account.option('white', f'{likely:g}')}. {KEEP_FLOATS}."
    )


def check_no_fill_value(low: float, high: float) -> None:
    for value in low, high:
        if np.isclose(abs(value), _FILL_VALUES, rtol=1e-6).any():
            raise ValueError(f"it holds {value:g}, a usual no-data value. Fill in those pixels")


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
        raise ValueError(f"it holds its declared no-data value, {fill:g}. Fill in those pixels")
