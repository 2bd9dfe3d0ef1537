"""NetCDF, Zarr and HDF5 files."""

import copy
import importlib.util

import h5py
import numpy as np
import pytest

from diffuse.data import open_dataset
from diffuse.data.readers import arrays, variables
from diffuse.errors import UserError
from diffuse.training.pipeline import Images

pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata")
U = np.arange(40 * 3 * 4).reshape(40, 3, 4) / 4 + 280
U[:, 0, 0] = np.nan
BOTH = np.float32(np.stack([U, -U], axis=-1))
HOURS = np.datetime64("2019-03-01T00", "ns") + np.r_[:25, 30:45] * np.timedelta64(1, "h")
GRID = ("time", "lat", "lon")
PACKED = {"dtype": "int16", "scale_factor": 0.25, "add_offset": 280.0, "_FillValue": -32767}
FRAMES, CLIPS = {"floats": True}, {"kind": "video", "floats": True, "length": 10}


@pytest.fixture
def xarray():
    return pytest.importorskip("xarray", reason="needs the netcdf and zarr extras")


@pytest.fixture
def whole(xarray):
    return xarray.Dataset(
        {"u": (GRID, U, {"units": "K"}), "v": (GRID, -U)},
        {"time": HOURS, "lat": ("lat", [52.0, 51, 50], {"units": "degrees_north"})},
        {"source": "made up"},
    )


def values_of(dataset):
    return dataset.read(range(len(dataset)))["image"]


@pytest.fixture(params=["small", "in place", "unpacked"])
def access(request, monkeypatch):
    if request.param != "small":
        monkeypatch.setattr(arrays, "IN_MEMORY_BYTES", 0)
    if request.param == "in place":
        monkeypatch.setattr(variables, "_SMALLEST_READ", 0)
        monkeypatch.setattr(variables, "_MOST_WASTE", 100)


@pytest.fixture(params=["netcdf", "classic", "time last", "months", "zarr", "hdf5", "python"])
def weather(request, whole, tmp_path):
    form, path = request.param, tmp_path / "weather.nc"
    if form == "netcdf":
        whole.to_netcdf(path, encoding={"u": PACKED | {"zlib": True, "chunksizes": (16, 2, 2)}})
    elif form == "classic":
        whole.to_netcdf(path, format="NETCDF3_CLASSIC", encoding={"u": PACKED})
    elif form == "time last":
        whole.expand_dims(level=[850]).transpose("level", "lat", "lon", "time").to_netcdf(path)
    elif form == "months":
        (path := tmp_path / "months").mkdir()
        for name, part in ("march", slice(13)), ("april", slice(13, None)):
            whole.isel(time=part).to_netcdf(path / f"{name}.nc")
    elif form == "zarr":
        whole.to_zarr(
            path := tmp_path / "weather.zarr", encoding={"u": PACKED | {"chunks": (7, 2, 4)}}
        )
    elif form == "hdf5":
        with h5py.File(path := tmp_path / "weather.h5", "w") as file:
            file["u"], file["v"] = np.int16(np.nan_to_num((U - 280) * 4, nan=-32767)), -U
            file["u"].attrs.update({key: PACKED[key] for key in PACKED if key != "dtype"})
            file["time"] = np.r_[:25, 30:45]
    return whole if form == "python" else path


def test_variables_become_channels(weather, access):
    frames = open_dataset(weather, variables="v,u", **FRAMES)
    np.testing.assert_array_equal(values_of(frames), BOTH[..., ::-1], strict=True)
    assert frames.info.kind.channel_names == ("v", "u") and frames.info.has_missing
    clips = open_dataset(weather, stride=5, **CLIPS)
    assert clips.starts.tolist() == [0, 5, 10, 15, 25, 30]
    np.testing.assert_array_equal(clips[4]["image"], BOTH[25:35])


def test_frames_are_held_out_by_time_and_keep_their_coordinates(tmp_path, xarray, whole):
    whole.to_netcdf(tmp_path / "a.nc")
    data = Images(source=str(tmp_path / "a.nc"), batch_size=8, seed=0, floats=True, hold_out=None)
    record = data.held_out.recording
    np.testing.assert_array_equal(record.times[data.held_out.starts], HOURS[36:])
    assert data.sliding.starts.tolist() == list(range(35))
    assert np.argwhere(data.never_observed).tolist() == [[0, 0, 0], [0, 0, 1]]
    assert (record.dims, record.attributes) == (GRID, {"source": "made up"})
    assert record.variables == {"u": {"units": "K"}, "v": {}}
    assert xarray.Dataset(coords=record.coordinates).lat.identical(whole.lat)


@pytest.mark.parametrize(
    ("dims", "options", "order", "names"),
    [
        (("time", "level", "lat", "lon"), FRAMES, (0, 2, 3, 1), ("a[0]", "a[1]", "a[2]")),
        (("case", "z", "y", "x"), {"kind": "volumes"}, (0, 1, 2, 3, 4), ("a",)),
        (("run", "time", "y", "x"), {"kind": "video", "floats": True}, (0, 1, 2, 3, 4), ("a",)),
        (("station", "time"), {"kind": "series"}, (0, 1, 2), ("a",)),
        (("case",), {"kind": "points"}, (0, 1), ("a",)),
    ],
)
def test_the_first_dimension_counts_examples_of_any_kind(
    tmp_path, xarray, access, dims, options, order, names
):
    values = np.random.default_rng(0).random((2, 3, 4, 5)[: len(dims)], np.float32)
    xarray.Dataset({"a": (dims, values)}).to_netcdf(tmp_path / "a.nc")
    dataset = open_dataset(tmp_path / "a.nc", **options)
    expected = values if len(order) == len(dims) else values[..., None]
    np.testing.assert_array_equal(values_of(dataset), expected.transpose(order), strict=True)
    assert dataset.info.kind.channel_names == names


def test_hdf5_may_be_laid_out_as_a_npz(tmp_path, pictures, assert_holds, access):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["train_images"], file["train_labels"] = pictures[:8], [0, 1] * 4
        file["test_images"], file["test_labels"] = pictures[8:], [1] * 4
        file["class_names"] = ["cat", "dog"]
    assert_holds(
        open_dataset(tmp_path / "a.h5", split="val"), pictures[8:], [1] * 4, ["cat", "dog"]
    )


def test_a_rewritten_chunk_changes_the_fingerprint(tmp_path, monkeypatch):
    monkeypatch.setattr(arrays.storage, "_SECONDS_WORTH_CACHING", 0)
    array = pytest.importorskip("zarr").create_array(tmp_path / "a.zarr", data=BOTH)
    before = open_dataset(tmp_path / "a.zarr", **FRAMES)
    np.testing.assert_array_equal(values_of(before), BOTH)
    array[3] = 0
    assert open_dataset(tmp_path / "a.zarr", **FRAMES).info.fingerprint != before.info.fingerprint


@pytest.mark.parametrize(
    ("other", "options", "message"),
    [
        (copy.copy, {"variables": "w"}, r"a\.nc in .* has no variable 'w'\. Choose from: u, v"),
        (
            lambda it: it.assign_coords(lat=[50.0, 51, 52]),
            {},
            r"another grid or other units in b\.nc",
        ),
        (lambda it: it.assign(v=it.v[0]), {}, "`v` and `u` in b.nc .* differ in their axes"),
        (copy.copy, CLIPS | {"length": 26}, "at most 25 frames between gaps in time"),
        (copy.copy, CLIPS | {"floats": False}, "holds NaN"),
        (copy.copy, {"kind": "points"}, r"`u` in a\.nc .* must be numbers with an axis"),
    ],
)
def test_variables_that_do_not_fit_are_named(tmp_path, whole, other, options, message):
    whole.to_netcdf(tmp_path / "a.nc")
    other(whole).to_netcdf(tmp_path / "b.nc")
    with pytest.raises(UserError, match=message):
        open_dataset(tmp_path, **FRAMES | options)


@pytest.mark.parametrize(
    ("name", "form"), [("a.nc", "NETCDF4"), ("a.nc", "NETCDF3_CLASSIC"), ("a.h5", "NETCDF4")]
)
def test_a_file_that_is_cut_short_is_named(tmp_path, whole, name, form):
    whole.to_netcdf(path := tmp_path / name, format=form, engine="netcdf4")
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(UserError, match=rf"Cannot read .*{name}.*cut short"):
        open_dataset(path, **FRAMES)


@pytest.mark.parametrize(
    ("name", "kind", "extra"),
    [
        ("a.nc", "images", "netcdf"),
        ("a.zarr/zarr.json", "images", "zarr"),
        ("a.nii", "volumes", "nifti"),
        ("a.mp4", "video", "video"),
    ],
)
def test_a_missing_library_gives_the_install_line(write_folder, monkeypatch, name, kind, extra):
    folder = write_folder({name: b"0"})
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(UserError, match=rf"pip install '\.\[{extra}\]'"):
        open_dataset(folder, kind=kind)
