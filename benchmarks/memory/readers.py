"""Measures the peak memory and the rate of each reader, at two sizes of data.

    python -m benchmarks.memory.readers [--megabytes 50 400] [--only NetCDF]

Each source is opened, checked and surveyed, and gives batches of 16, as it does in training. The
sizes are those of the decoded values. Nothing is kept in memory, as with data past 1 GiB. It needs
Linux, and the netcdf, zarr, nifti and video extras.
"""

import argparse
import itertools
import os
import pathlib
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from benchmarks.common import commands
from diffuse import data
from diffuse.data import caching, windows
from diffuse.data.field_statistics import FieldSurvey

_FRAME = (128, 128)
_FRAMES_IN_A_MEGABYTE = 16
_BATCH_SIZE, _BATCHES = 16, 20


def frames(megabytes: int) -> np.ndarray:
    first = np.random.default_rng(0).random(_FRAME, np.float32).round(2)
    return first + np.arange(megabytes * _FRAMES_IN_A_MEGABYTE, dtype=np.float32)[:, None, None]


def weather(megabytes: int) -> Any:
    import xarray

    values = frames(megabytes)
    return xarray.Dataset({"u": (("time", "y", "x"), values)}, {"time": np.arange(len(values))})


def write_recording(path: pathlib.Path, megabytes: int) -> None:
    np.save(path, frames(megabytes).reshape(-1, 2))


def write_parquet(path: pathlib.Path, megabytes: int) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    columns = frames(megabytes).reshape(16, -1)
    table = pa.table({f"c{n}": column for n, column in enumerate(columns)})
    pq.write_table(table, path, row_group_size=2**16)


def write_csv(path: pathlib.Path, megabytes: int) -> None:
    rows = "".join(",".join(map(str, row)) + "\n" for row in frames(1).reshape(-1, 16))
    path.write_text(",".join(f"c{n}" for n in range(16)) + "\n" + rows * megabytes)


def write_months(path: pathlib.Path, megabytes: int) -> None:
    path.mkdir()
    whole, size = weather(megabytes), 10 * _FRAMES_IN_A_MEGABYTE
    for first in range(0, whole.sizes["time"], size):
        part = whole.isel(time=slice(first, first + size))
        encoding = {"zlib": True, "complevel": 1, "chunksizes": (part.sizes["time"], 32, 32)}
        part.to_netcdf(path / f"{first}.nc", encoding={"u": encoding})


def write_hdf5(path: pathlib.Path, megabytes: int) -> None:
    import h5py

    with h5py.File(path, "w") as file:
        file["u"] = frames(megabytes)


def write_scans(path: pathlib.Path, megabytes: int) -> None:
    import nibabel

    path.mkdir()
    for n, volume in enumerate(frames(megabytes).reshape(-1, 64, 64, 64)):
        nibabel.save(nibabel.Nifti1Image(volume, np.eye(4)), path / f"{n}.nii")


def write_videos(path: pathlib.Path, megabytes: int) -> None:
    import av

    path.mkdir()
    picture = np.uint8(255 * frames(1)[:1].repeat(3, axis=0).transpose(1, 2, 0))
    with av.open(str(path / "0.mp4"), "w") as container:
        stream = container.add_stream("libx264", rate=25, options={"g": "25"})
        stream.height, stream.width = _FRAME
        for n in range(10 * 2**20 // picture.nbytes):
            frame = av.VideoFrame.from_ndarray(np.roll(picture, n, axis=1), format="rgb24")
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    for n in range(1, megabytes // 10):
        os.link(path / "0.mp4", path / f"{n}.mp4")


class Items:
    """Makes each example when it is asked for."""

    def __init__(self, megabytes: int) -> None:
        self._count, self._first = megabytes * _FRAMES_IN_A_MEGABYTE, frames(1)[0]

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> np.ndarray:
        return self._first + index


_FIELDS, _SERIES = {"floats": True}, {"kind": "series", "length": 512}
# A file's name, what writes it, and the options that read it.
CASES: dict[str, tuple[str, Callable[[pathlib.Path, int], object], dict[str, Any]]] = {
    "`.npy` recording, windows of 512×2": ("a.npy", write_recording, _SERIES),
    "CSV, windows of 512×16": ("a.csv", write_csv, _SERIES),
    "Parquet, points of 16": ("a.parquet", write_parquet, {"kind": "points"}),
    "NetCDF, frames of 128×128": ("a.nc", lambda p, size: weather(size).to_netcdf(p), _FIELDS),
    "NetCDF, compressed months": ("months", write_months, _FIELDS),
    "Zarr, a chunk for each frame": (
        "a.zarr",
        lambda path, size: weather(size).to_zarr(
            path, consolidated=False, encoding={"u": {"chunks": (1, *_FRAME)}}
        ),
        _FIELDS,
    ),
    "HDF5": ("a.h5", write_hdf5, _FIELDS),
    "NIfTI, 64×64×64": ("scans", write_scans, {"kind": "volumes"}),
    "MP4, clips of 8×128×128": ("films", write_videos, {"kind": "video", "length": 8}),
    "Python items": ("", lambda path, size: None, _FIELDS),
}


def train_on(case: str, path: str, megabytes: str) -> None:
    """Prints the CPU seconds to start, the examples for each CPU second, and peak megabytes."""
    caching.MAX_BYTES = 0
    name, _, options = CASES[case]
    dataset = data.open_dataset(path if name else Items(int(megabytes)), **options)
    if dataset.info.floats:
        FieldSurvey(dataset).moments("image")
    stream: Iterator[Any] = data.batches(
        windows.sliding(dataset), batch_size=_BATCH_SIZE, seed=0, num_workers=0
    )
    next(stream)
    start = time.process_time()
    count = _BATCH_SIZE * sum(1 for _ in itertools.islice(stream, _BATCHES))
    rate = count / (time.process_time() - start)
    print(f"{start:.1f} s", f"{rate:,.0f}", f"{commands.own_cost().split()[2]} MB", sep="|")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--megabytes", type=int, nargs=2, default=[50, 400])
    parser.add_argument("--only", default="", help="run the sources whose titles hold this")
    args = parser.parse_args()
    if min(args.megabytes) < 10:
        parser.error("--megabytes must each be at least 10.")
    small, large = args.megabytes
    print(f"| source | peak at {small} MB | at {large} MB | first start | examples a second |")
    print("|---|---|---|---|---|")
    for case, (name, write, _) in CASES.items():
        found = []
        for size in args.megabytes if args.only in case else ():
            with tempfile.TemporaryDirectory() as folder:
                write(path := pathlib.Path(folder, name), size)
                command = commands.call(__spec__.name, train_on, case, str(path), str(size))
                environment = commands.environment() | {"DIFFUSE_CACHE": f"{folder}/cache"}
                done = subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True)
                found.append(done.stdout.decode().strip().split("|"))
        if found:
            (*_, first_peak), (start, rate, peak) = found
            print(f"| {case} | {first_peak} | {peak} | {start} | {rate} |", flush=True)


if __name__ == "__main__":
    main()
