"""Reads the measurements and the operator that `diffuse restore` is given."""

import io
import zipfile
from typing import Any

import numpy as np

from diffuse import kinds, operators
from diffuse.cli import input_files, own_code
from diffuse.cli.input_files import Rows
from diffuse.data import open_dataset
from diffuse.data.query import options_for
from diffuse.data.readers import variable_files
from diffuse.errors import UserError, suggest
from diffuse.models import steering
from diffuse.models.description import Description
from diffuse.utils import files

_FORMS = {
    "mask": "mask:FILE",
    "downsample": "downsample:FACTOR",
    "blur": "blur:WIDTH or blur:KERNEL.npy",
    "fourier": "fourier:MASK",
    "radon": "radon, or radon:DEGREES.npy",
    "sensors": "sensors:PLACES.npy",
    "identity": "identity",
}
_OF_VARIABLES = (*variable_files.NETCDF, *variable_files.HDF5, ".zarr")
_KEYS = ("measured", "arr_0", "images")


def operator_files(text: str) -> list[str]:
    """Returns what may be a file that the operator reads."""
    return [part for part in text.partition(":")[::2] if "." in part]


def read(
    path: str, operator: str, model: Description, white: float | None = None, **reading: Any
) -> tuple[Rows, steering.Function]:
    """Each may need the other's shape: image files the operator's, and a sinogram its own.

    `reading` has options of `open_dataset`, for measurements that have the axes of an example.
    """
    if path.lower().endswith((".npy", ".npz")) and not reading:
        rows = input_files.array_rows(path) if input_files.is_array(path) else Rows(_stored(path))
        return rows, _operator(operator, model, rows.values.shape)
    function = _operator(operator, model, ())
    row = steering.row_of(model, function, "operator")
    is_data_set = reading or not model.is_image or path.lower().endswith(_OF_VARIABLES)
    if is_data_set and len(row.shape) == len(model.kind.axes) and row.dtype.kind != "c":
        reading = options_for(model.kind, row.shape) | {"image_size": None} | reading
        data = open_dataset(path, kind=model.kind, floats=model.is_float, split="all", **reading)
        return Rows(data.read(range(len(data)), fields=["image"])["image"]), function
    if (
        reading
        or len(row.shape) != 3
        or row.dtype.kind == "c"
        or path.lower().endswith((".csv", ".txt"))
    ):
        raise UserError(
            f"The operator gives {row.dtype} of shape {row.shape}, which cannot be read from "
            f"{path}. Give the measurements as a .npy or a .npz, with a row for each."
        )
    options = {"floats": model.is_float, "may_resize": False}
    return input_files.images(path, row.shape, white=white, **options), function


def _stored(path: str) -> np.ndarray:
    file = files.absolute(path)
    try:
        with np.load(io.BytesIO(file.read_bytes())) as stored:
            keys = [key for key in _KEYS if key in stored][:1] or stored.files
            found = stored[keys[0]] if len(keys) == 1 else None
    except (OSError, ValueError, EOFError, TypeError, zipfile.BadZipFile) as error:
        cause = "is not a whole .npz file" if file.exists() else "does not exist"
        raise UserError(f"{path} {cause}. Save it with numpy.savez.") from error
    if found is None:
        raise UserError(f"{path} holds the arrays {keys}. Name the measurements `measured`.")
    return np.asarray(found)


def _operator(text: str, model: Description, measured: tuple[int, ...]) -> steering.Function:
    name, _, value = text.partition(":")
    if value.isidentifier():
        function: steering.Function = own_code.imported("--operator", text)
        return function
    if (name := name.lower()) not in _FORMS:
        raise UserError(
            f"There is no operator {name!r}. {suggest(name, _FORMS)} Give your own as "
            "module:function."
        )
    sides = model.image_shape[:-1]
    if name == "identity" and not value:
        return lambda x: x
    if name == "radon" and len(measured) > 1:
        has_channels = len(measured) > 2 and measured[-1] == model.channels
        detectors, count = measured[-3:-1] if has_channels else measured[-2:]
        return operators.Radon(_numbers(text, value).squeeze() if value else count, detectors)
    if not value or name in ("identity", "radon"):
        of_arrays = ", with the sinogram in a .npy or a .npz" * (name == "radon")
        raise UserError(f"Give this operator as --operator={_FORMS[name]}{of_arrays}.")
    if name in ("mask", "fourier"):
        if not input_files.is_array(value):
            kinds.require_images(model.kind, f"A mask such as {value}", "Give a .npy of booleans")
        mask = input_files.array(value) if input_files.is_array(value) else _picture(value, sides)
        return operators.Mask(mask) if name == "mask" else operators.Fourier(mask)
    numbers = _numbers(text, value)
    if name == "blur" and input_files.is_array(value):
        return operators.Blur(kernel=numbers)
    if name == "sensors":
        return operators.Sensors(numbers)
    return (
        operators.Blur(numbers.tolist())
        if name == "blur"
        else operators.Downsample(numbers.tolist())
    )


def _picture(path: str, sides: tuple[int, ...]) -> np.ndarray:
    """A mask that was resized would no longer be the one that measured."""
    found = input_files.masks(path, sides, "white")
    if list(found.sizes) != [sides]:
        raise UserError(f"{path} must be one image of {sides[0]}×{sides[1]}. Give it that size.")
    return np.asarray(found.values[0])


def _numbers(text: str, value: str) -> np.ndarray:
    if input_files.is_array(value):
        return input_files.array(value)
    try:
        return np.array([float(part) for part in value.split(",")])
    except ValueError:
        raise UserError(
            f"--operator={text} needs numbers with commas between, or a .npy, after the colon."
        ) from None
