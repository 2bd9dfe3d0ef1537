"""Opens NetCDF, Zarr and HDF5 files as named variables, unpacked and with NaN for fill values."""

import contextlib
import dataclasses
import math
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from etils import epath

from diffuse.data import storage
from diffuse.data.dataset import UnreadableError
from diffuse.errors import UserError, first_line, require_extra

NETCDF, HDF5, ZARR = (".nc", ".nc4", ".cdf", ".netcdf"), (".h5", ".hdf5", ".hdf", ".he5"), ".zarr"
ZARR_MARKS = ("zarr.json", ".zgroup", ".zarray")
_TIME_NAMES = ("time", "valid_time", "t", "date", "step")
# What NetCDF gives the values that were never written.
_DEFAULT_FILL = 9.969209968386869e36
_LOCK = threading.Lock()


@dataclasses.dataclass(frozen=True, eq=False)
class Variable:
    """`read` takes a slice for each axis. `dims` and `chunks` are empty if the file has none."""

    shape: tuple[int, ...]
    dtype: np.dtype
    read: Callable[[tuple[slice, ...]], np.ndarray]
    dims: tuple[str, ...] = ()
    chunks: tuple[int, ...] = ()
    attributes: Mapping[str, Any] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True, eq=False)
class File:
    """`stamp` changes with its content. `time` names a dimension, whose coordinate is `times`."""

    name: str
    stamp: str
    variables: Mapping[str, Variable]
    time: str | None = None
    times: np.ndarray | None = None
    coordinates: Mapping[str, tuple[Any, ...]] = dataclasses.field(default_factory=dict)
    attributes: Mapping[str, Any] = dataclasses.field(default_factory=dict)


def open_file(path: epath.Path, name: str) -> File:
    with _refusing(name, UserError):
        if path.is_dir():
            return _open_zarr(path, name)
        is_hdf5 = path.name.lower().endswith(HDF5)
        return (_open_hdf5 if is_hdf5 else _open_netcdf)(storage.local_copy(path), name)


@contextlib.contextmanager
def _refusing(name: str, kind: type[UserError]) -> Iterator[None]:
    try:
        yield
    except (UserError, MemoryError):
        raise
    except Exception as error:  # Damaged files raise errors of almost every type.
        cause = getattr(error, "strerror", None) or first_line(error)
        raise kind(
            f"Cannot read {name}: {cause.rstrip('.')}. If it is damaged or cut short, copy or "
            "download it again."
        ) from error


def _open_netcdf(path: str, name: str) -> File:
    require_extra("netcdf", ["xarray", "netCDF4"], f"read {name}")
    import xarray

    with xarray.backends.NetCDF4DataStore.open(path) as store:
        opened = xarray.open_dataset(store, cache=False, decode_timedelta=False)
        _check_classic_is_whole(path, opened.variables.values())
        return of_xarray(opened, name, storage.stamp([path]), store.close)


def _check_classic_is_whole(path: str, variables: Iterable[Any]) -> None:
    """The NetCDF library reads zeros past the end of a file in its classic formats."""
    if (magic := storage.read_range(path, 0, 4)) in (b"CDF\x01", b"CDF\x02"):
        import scipy.io

        try:
            scipy.io.netcdf_file(path, mmap=True).close()
        except ValueError:
            raise OSError("it is shorter than its variables") from None
    elif magic == b"CDF\x05":  # SciPy does not know this one.
        size = sum(v.size * np.dtype(v.encoding["dtype"]).itemsize for v in variables)
        if storage.size_and_time(path)[0] <= size:
            raise OSError("it is shorter than its variables")


def _open_zarr(path: epath.Path, name: str) -> File:
    require_extra("zarr", ["xarray", "zarr"], f"read {name}")
    import xarray
    import zarr

    root: Any = zarr.open(str(path), mode="r")
    stamp = storage.stamp(path / part for part in sorted(storage.walk(path)))
    stamp += storage.stamp(sorted([*path.glob(".z*"), *path.glob("*/.z*")]))
    stored = {"images": root} if isinstance(root, zarr.Array) else dict(root.arrays())
    if not isinstance(root, zarr.Array) and all(
        "_ARRAY_DIMENSIONS" in array.attrs
        or getattr(array.metadata, "dimension_names", None)
        or not array.ndim
        for array in stored.values()
    ):
        options: dict[str, Any] = {"cache": False, "decode_timedelta": False, "consolidated": False}
        return of_xarray(xarray.open_dataset(str(path), engine="zarr", **options), name, stamp)
    return _plain_file({k: _plain(v, v.__getitem__, name) for k, v in stored.items()}, name, stamp)


def _open_hdf5(path: str, name: str) -> File:
    import h5py

    found = {}

    def visit(key: str, item: Any) -> None:
        def read(index: tuple[slice, ...]) -> np.ndarray:
            with h5py.File(path) as file:  # Thousands of files then need no descriptors.
                return file[key][index]

        if isinstance(item, h5py.Dataset) and item.shape is not None:
            found[key] = _plain(item, read, name)

    with h5py.File(path) as file:
        file.visititems(visit)
    return _plain_file(found, name, storage.stamp([path]))


def _plain_file(variables: dict[str, Variable], name: str, stamp: str) -> File:
    """Its axes have no names, so a `time` beside the variables is taken for their first."""
    time = variables.get("time")
    if time is None or len(time.shape) != 1 or time.dtype.kind not in "iufM":
        return File(name, stamp, variables)
    return File(
        name,
        stamp,
        {k: v for k, v in variables.items() if v is not time},
        times=time.read((slice(None),)),
    )


def _plain(array: Any, read: Callable[[Any], Any], name: str) -> Variable:
    """Honours the CF conventions' attributes, as xarray does, which HDF5 files do not need."""
    attributes, dtype = dict(array.attrs), array.dtype
    fills = [attributes.pop(key) for key in ("_FillValue", "missing_value") if key in attributes]
    is_changed = bool(fills or attributes.keys() & {"scale_factor", "add_offset"})
    scale, offset = attributes.pop("scale_factor", 1), attributes.pop("add_offset", 0)
    is_text, is_changed = dtype.kind in "OT", is_changed and dtype.kind in "iuf"

    def unpacked(index: tuple[slice, ...]) -> np.ndarray:
        with _refusing(name, UnreadableError):
            values = np.asarray(read(index))
        if not is_changed:
            return np.array(values.tolist()) if is_text else values
        is_missing = np.isin(values, np.hstack([[], *fills]).astype(values.dtype))
        return np.where(is_missing, np.nan, values.astype(np.float64) * scale + offset)

    if is_text:
        texts = unpacked(())
        return Variable(texts.shape, texts.dtype, texts.__getitem__)
    dtype = np.dtype(np.float64) if is_changed else dtype
    return Variable(array.shape, dtype, unpacked, (), array.chunks or (), attributes)


def of_xarray(opened: Any, name: str, stamp: str, close: Callable[[], None] | None = None) -> File:
    """`close` is called after each read, since every open file has a large cache of chunks."""

    def variable(stored: Any) -> Variable:
        def read(index: tuple[slice, ...]) -> np.ndarray:
            with _LOCK if close else contextlib.nullcontext(), _refusing(name, UnreadableError):
                values = stored[index].values
                if close:
                    close()
            if values.dtype.kind == "f" and values.itemsize > 2:
                return np.where(values == _DEFAULT_FILL, np.nan, values)
            return values

        dims = tuple(map(str, stored.dims))
        if stored.dtype.kind in "OT":
            texts = np.array(read(()).tolist(), str)
            return Variable(texts.shape, texts.dtype, texts.__getitem__, dims)
        chunks = stored.encoding.get("chunksizes") or stored.encoding.get("chunks") or ()
        return Variable(stored.shape, stored.dtype, read, dims, tuple(chunks), dict(stored.attrs))

    bounds = {c.attrs.get("bounds") for c in opened.coords.values()}
    variables = {str(k): variable(opened.variables[k]) for k in opened.data_vars if k not in bounds}
    dated = [k for k, c in opened.indexes.items() if c.dtype.kind == "M" or hasattr(c, "calendar")]
    named = [k for key in _TIME_NAMES for k in opened.dims if str(k).lower() == key]
    time = next(iter(dated or named), None)
    coordinates = {
        str(key): (stored.dims, stored.values, dict(stored.attrs))
        for key, stored in opened.coords.items()
        if time not in stored.dims and math.prod(stored.shape) * 8 < storage.MAX_ENTRY_BYTES
    }
    times = opened[time].values if time in opened.coords else None
    times = times if times is None or dated or times.dtype.kind in "iufm" else None
    return File(name, stamp, variables, time, times, coordinates, dict(opened.attrs))
