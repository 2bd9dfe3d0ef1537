"""Writes forecasts a start at a time: as one array, or with the data's names and coordinates."""

import collections
import zipfile
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from etils import epath

from diffuse.data.readers import npy
from diffuse.errors import UserError, require_extra
from diffuse.models.forecasting import RollOut
from diffuse.utils import files

_START, _MEMBER, _LEAD = "start", "member", "lead"
# They describe the stored values, which may have been packed.
_OF_STORAGE = ("valid_range", "valid_min", "valid_max", "actual_range", "bounds", "coordinates")


def check_writable(path: epath.Path) -> None:
    suffix = path.suffix.lower()
    if suffix not in (".npz", ".nc", ".zarr"):
        raise UserError(f"A forecast cannot be written to {path.name}. Give a .nc, .zarr or .npz.")
    if suffix == ".zarr":
        require_extra("zarr", ["xarray", "zarr"], f"write {path.name}")
        files.check_unused(path)
    elif path.is_dir():
        raise UserError(f"{path} is a folder, but its name asks for a file. Choose another path.")
    elif suffix == ".nc":
        require_extra("netcdf", ["xarray", "netCDF4"], f"write {path.name}")
        if files.is_remote(path):
            raise UserError("NetCDF cannot be written to a bucket. Give a local path, or a .zarr.")


def write(path: epath.Path, job: RollOut, forecasts: Iterable[np.ndarray]) -> None:
    suffix = path.suffix.lower()
    with (files.filling if suffix == ".zarr" else files.replacing)(path) as partial:
        {".npz": _write_npz, ".nc": _write_netcdf, ".zarr": _write_zarr}[suffix](
            partial, job, forecasts
        )


def _write_npz(path: epath.Path, job: RollOut, forecasts: Iterable[np.ndarray]) -> None:
    shape = len(job.starts), job.members, job.leads, *job.frames.shape
    with path.open("wb") as stream, zipfile.ZipFile(stream, "w") as archive:
        with archive.open("arr_0.npy", "w", force_zip64=True) as entry:
            npy.write_header(entry, shape, np.dtype(np.float32))
            for forecast in forecasts:
                entry.write(forecast.tobytes())
        with archive.open("starts.npy", "w") as entry:
            np.save(entry, job.starts)


def _write_netcdf(path: epath.Path, job: RollOut, forecasts: Iterable[np.ndarray]) -> None:
    """Xarray writes a variable in parts only through Dask."""
    import netCDF4

    skeleton, variables = _layout(job)
    skeleton.to_netcdf(str(path), engine="netcdf4")
    sizes = dict(zip(_grid_dims(job), job.frames.shape, strict=False))
    with netCDF4.Dataset(str(path), "a") as file:
        for dim in sizes.keys() - file.dimensions.keys():
            file.createDimension(dim, sizes[dim])
        others = " ".join(str(name) for name in skeleton.coords if name not in skeleton.dims)
        for name, (dims, _, attributes) in variables.items():
            file.createVariable(name, "f4", dims, fill_value=np.nan).setncatts(
                attributes | ({"coordinates": others} if others else {})
            )
        for index, forecast in enumerate(forecasts):
            for name, values in _by_variable(forecast, variables):
                file[name][index] = values


def _write_zarr(path: epath.Path, job: RollOut, forecasts: Iterable[np.ndarray]) -> None:
    import zarr

    skeleton, variables = _layout(job)
    skeleton.to_zarr(str(path), mode="w-", zarr_format=2, consolidated=False)
    sizes = dict(skeleton.sizes) | dict(zip(_grid_dims(job), job.frames.shape, strict=False))
    group, stored = zarr.open_group(str(path), mode="a"), {}
    others = " ".join(str(name) for name in skeleton.coords if name not in skeleton.dims)
    for name, (dims, _, attributes) in variables.items():
        shape = tuple(sizes[dim] for dim in dims)
        plain = {key: np.asarray(value).tolist() for key, value in attributes.items()}
        plain |= {"_ARRAY_DIMENSIONS": list(dims)} | ({"coordinates": others} if others else {})
        stored[name] = group.create_array(
            name,
            shape=shape,
            chunks=(1, 1, *shape[2:]),
            dtype="f4",
            fill_value=np.nan,
            attributes=plain,
        )
    for index, forecast in enumerate(forecasts):
        for name, values in _by_variable(forecast, variables):
            stored[name][index] = values
    zarr.consolidate_metadata(str(path))


_Variables = dict[str, tuple[tuple[str, ...], list[int], dict[str, Any]]]
"""The dimensions, the channels and the attributes of each."""


def _grid_dims(job: RollOut) -> tuple[str, ...]:
    return job.frames.dims or job.kind.dims or ("y", "x")[-len(job.kind.sides) :]


def _layout(job: RollOut) -> tuple[Any, _Variables]:
    """Returns an `xarray.Dataset` of the coordinates, and the variables that go on them."""
    import xarray

    frames, recording, grid = job.frames, job.frames.recording, _grid_dims(job)
    coordinates: dict[str, Any] = {
        name: (dims, values, _kept(attributes))
        for name, (dims, values, attributes) in recording.coordinates.items()
    }
    stamps = job.starts if recording.times is None else recording.times[job.starts]
    coordinates |= {
        _START: (_START, stamps, {"long_name": "the last known frame"}),
        _MEMBER: np.arange(job.members),
        _LEAD: (_LEAD, np.arange(1, job.leads + 1), {"long_name": "frames after the start"}),
    }
    if job.times is not None:
        coordinates[recording.dims[0] if recording.dims else "time"] = (_START, _LEAD), job.times
    channels = collections.defaultdict(list)
    for index, name in enumerate(names := frames.names or job.kind.channel_names):
        channels[frames.variable_of(name) or name.partition("[")[0]].append(index)
    variables: _Variables = {}
    file = frames.first_file()
    for name, own in (channels or {"forecast": list(range(frames.shape[-1]))}).items():
        levels: tuple[str, ...] = ()
        if len(own) > 1:
            dims = file.variables[name].dims if file else ()
            stored = file.coordinates if file else {}
            found = [
                d for d in dims if d not in grid and d in stored and len(stored[d][1]) == len(own)
            ]
            levels = (found[-1] if found else f"{name}_channel",)
            labels = [names[n] for n in own] if names else own
            coordinates[levels[0]] = stored[found[-1]] if found else labels
        dims = _START, _MEMBER, _LEAD, *levels, *grid
        variables[name.replace("/", "_")] = dims, own, _kept(recording.variables.get(name, {}))
    return xarray.Dataset(coords=coordinates, attrs=_kept(recording.attributes)), variables


def _kept(attributes: Any) -> dict[str, Any]:
    """NetCDF has no booleans or mappings, which Zarr and HDF5 may hold."""
    return {
        key: value if np.asarray(value).dtype.kind in "iufU" else str(value)
        for key, value in attributes.items()
        if key not in _OF_STORAGE and not key.startswith("_")
    }


def _by_variable(forecast: np.ndarray, variables: _Variables) -> Iterator[tuple[str, np.ndarray]]:
    for name, (_, own, _) in variables.items():
        yield name, np.moveaxis(forecast[..., own], -1, 2) if own[1:] else forecast[..., own[0]]
