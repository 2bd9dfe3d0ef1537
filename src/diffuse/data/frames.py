"""A recording of fields on a grid, a frame at a time, and what its files say of that grid."""

import dataclasses
import functools
import re
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from etils import epath

from diffuse import kinds
from diffuse.data import times
from diffuse.data.dataset import Dataset, DatasetInfo, Reader
from diffuse.data.opening import open_dataset
from diffuse.data.readers import variable_files
from diffuse.data.recordings import Recording
from diffuse.errors import UserError, suggest
from diffuse.utils import files

_LATITUDE, _LONGITUDE = "lat|latitude", "lon|long|longitude"
_MOST_CHANNELS = 4


@dataclasses.dataclass(frozen=True)
class _Lines(kinds.Kind):
    """Frames of a grid with one axis."""

    channel_names: tuple[str, ...] = ()
    axes = ("time", "position", "channels")


def open_frames(
    source: Any, rank: int | None = None, names: tuple[str, ...] = (), **options: Any
) -> "Frames":
    """Opens anything that `open_dataset` does, on a grid of one axis or two.

    Without `rank`, it has two wherever the data has enough axes for that. `names` are the
    channels to look for, in a file that names its variables.
    """
    if rank not in (None, 1, 2):
        raise UserError(f"A forecast's grid has 1 or 2 axes, not {rank}. Change aux.grid_axes.")

    def opened(axes: int) -> Frames:
        kind = kinds.Video(names) if axes == 2 else _Lines(names)
        return Frames(open_dataset(source, kind=kind, floats=True, length=1, **options))

    if rank:
        return opened(rank)
    try:
        frames = opened(2)
    except UserError as error:
        try:
            frames = opened(1)
        except UserError:
            raise error from error.__cause__
        if any("[" in name for name in frames.names):  # A second axis has passed for channels.
            raise
        return frames
    height, width, channels = frames.shape
    if channels == 1 and width <= _MOST_CHANNELS < height and not frames.recording.dims:
        lines = opened(1)
        return lines if lines.shape == (height, width) and len(lines) == len(frames) else frames
    return frames


@dataclasses.dataclass(frozen=True, eq=False)
class Frames:
    """Frames are numbered through all sequences. `dataset` has an example for each."""

    dataset: Dataset

    @classmethod
    def of(cls, values: np.ndarray, name: str) -> Self:
        """Takes one sequence, with channels last."""
        if values.dtype.kind not in "buif" or np.isinf(values).any():
            raise UserError(f"{name} must hold numbers, with NaN for any that is missing.")
        reader = Reader.of(len(values), {"image": values[:, None].astype(np.float32).__getitem__})
        info = DatasetInfo(name, reader.spec(), (), "")
        return cls(Dataset(reader, info, recording=Recording.of([len(values)])))

    def __len__(self) -> int:
        return int(self.recording.sequences[-1])

    @property
    def name(self) -> str:
        return self.dataset.info.name

    @property
    def shape(self) -> tuple[int, ...]:
        """Of one frame, with channels last."""
        return self.dataset.info.image_shape[1:]

    @property
    def names(self) -> tuple[str, ...]:
        """Of the channels, if they have any."""
        return self.dataset.info.kind.channel_names

    @property
    def recording(self) -> Recording:
        if self.dataset.recording is None:
            raise UserError(f"{self.name} holds no frames in time order. Give a recording.")
        return self.dataset.recording

    @property
    def dims(self) -> tuple[str, ...]:
        """The file's names for the grid's axes, if it has any."""
        return self.recording.dims[1:]

    @property
    def units(self) -> tuple[str, ...]:
        stored = self.recording.variables
        return tuple(str(stored.get(self.variable_of(n), {}).get("units", "")) for n in self.names)

    @functools.cached_property
    def step(self) -> float | None:
        """The time between frames: in seconds if `in_seconds`, and else in the file's units."""
        stamps = self.recording.times
        return None if stamps is None else times.usual_step(stamps, self.recording.edges)

    @property
    def in_seconds(self) -> bool:
        return self.recording.times is not None and self.recording.times.dtype.kind in "MmO"

    @property
    def coordinates(self) -> list[np.ndarray]:
        """The numbers along each axis of the grid. They are empty where the file has none."""
        found = (self._coordinate(axis)[0] for axis in range(len(self.shape) - 1))
        return [values if values.dtype.kind in "iuf" else np.zeros(0) for values in found]

    def variable_of(self, channel: str) -> str:
        return channel if channel in self.recording.variables else channel.rpartition("[")[0]

    def read(self, steps: np.ndarray) -> np.ndarray:
        """Returns a frame for each entry of an array of any shape."""
        found = self.dataset.reader.read(steps.ravel(), ["image"])["image"]
        return found.reshape(*steps.shape, *self.shape)

    def following(self, start: int, leads: int) -> np.ndarray:
        """Returns the frames after one. They are NaN past a gap or the end."""
        known = np.arange(
            start + 1, min(start + 1 + leads, self.recording.run_end(np.r_[start])[0])
        )
        unknown = np.full((leads - len(known), *self.shape), np.nan, np.float32)
        return np.concatenate([self.read(known), unknown])

    def periodic_axes(
        self, given: Sequence[str | int] | str | int | None = None
    ) -> tuple[int, ...]:
        """Takes names or numbers. By default, a longitude that goes round, or one with `modulo`."""
        axes = range(len(self.shape) - 1)
        if given is None:
            return tuple(
                a for a in axes if self._goes_round(a) or "modulo" in self._coordinate(a)[1]
            )
        known = {str(axis): axis for axis in axes} | {dim: a for a, dim in enumerate(self.dims)}
        for name in (names := listed(given)):
            if name not in known:
                raise UserError(
                    f"aux.periodic has {name!r}, which is no axis of the grid of {self.name}. "
                    + suggest(name, known)
                )
        return tuple(sorted({known[name] for name in names}))

    def areas(self) -> np.ndarray:
        """Returns each cell's area over the mean if the grid is global, and else ones.

        It has a frame's rank, and broadcasts over one.
        """
        axes, shape = range(len(self.shape) - 1), [1] * len(self.shape)
        for axis in (axis for axis in axes if self._is(axis, _LATITUDE, "n")):
            degrees = self.coordinates[axis].astype(float)
            if len(degrees) > 1 and (np.ptp(degrees) > 90 or any(map(self._goes_round, axes))):
                beyond = np.pad(degrees, 1, "reflect", reflect_type="odd")
                edges = np.clip((beyond[1:] + beyond[:-1]) / 2, -90, 90)
                bands, shape[axis] = np.abs(np.diff(np.sin(np.radians(edges)))), -1
                return (bands / bands.mean()).reshape(shape)
        return np.ones(shape)

    def static(self, given: Sequence[str] | str) -> np.ndarray:
        """Returns fields with no time, as channels. Each is a variable of the data, or a file."""
        fields = [field for name in listed(given) for field in self._static(name)]
        return np.stack(fields, axis=-1).astype(np.float32)

    def first_file(self) -> variable_files.File | None:
        """Has the variables that are not read as frames."""
        path = epath.Path(self.dataset.info.path)
        return variable_files.open_file(path, self.name) if self.dims and path.exists() else None

    def _static(self, name: str) -> list[np.ndarray]:
        stored, own = self.recording.coordinates, self.first_file()
        if name in stored:
            return [self._on_grid(name, stored[name][1], stored[name][0])]
        if own and name in own.variables:
            return [self._on_grid(name, own.variables[name].read(()), own.variables[name].dims)]
        if not (path := files.absolute(name)).exists():
            raise UserError(
                f"aux.static has {name!r}, which is neither a file nor a variable of {self.name}. "
                + suggest(name, own.variables if own else ())
            )
        if path.suffix.lower() == ".npy":
            try:
                with path.open("rb") as stream:
                    values = np.load(stream)
            except (ValueError, EOFError) as error:
                raise UserError(f"Cannot read {name}. Save it again with np.save.") from error
            layers = np.moveaxis(values, -1, 0) if values.ndim == len(self.shape) else [values]
            return [self._on_grid(name, layer) for layer in layers]
        file = variable_files.open_file(path, name)
        for dim, values in zip(self.dims, self.coordinates, strict=False):
            if dim in file.coordinates and not are_same(file.coordinates[dim][1], values):
                raise UserError(f"`{dim}` differs between {name} and {self.name}. Regrid {name}.")
        return [self._on_grid(key, v.read(()), v.dims) for key, v in sorted(file.variables.items())]

    def _on_grid(self, name: str, values: np.ndarray, dims: Sequence[str] = ()) -> np.ndarray:
        """ERA5 gives its invariant fields a time axis of one step."""
        stored, sides = values.shape, self.shape[:-1]
        if self.dims and set(self.dims) <= set(dims):
            values = np.moveaxis(values, [dims.index(d) for d in self.dims], range(-len(sides), 0))
        fits = values.shape[-len(sides) :] == sides and values.size == np.prod(sides)
        if not fits or values.dtype.kind not in "buif" or np.isinf(values).any():
            raise UserError(
                f"The static field {name} is {values.dtype} of shape {stored}. Give finite "
                f"numbers on the data's grid, {sides}, with no time."
            )
        return values.reshape(sides)

    def _coordinate(self, axis: int) -> tuple[np.ndarray, dict[str, Any]]:
        stored = self.recording.coordinates.get(self.dims[axis]) if self.dims else None
        return (stored[1], stored[2]) if stored else (np.zeros(0), {})

    def _is(self, axis: int, names: str, direction: str) -> bool:
        """By its name, or by its units as the CF conventions spell them."""
        units = str(self._coordinate(axis)[1].get("units", "")).lower()
        is_named = self.dims and re.fullmatch(names, self.dims[axis].lower())
        return bool(is_named or re.match(f"degrees?_?{direction}", units))

    def _goes_round(self, axis: int) -> bool:
        degrees = self.coordinates[axis].astype(float)
        if len(degrees) < 2 or not self._is(axis, _LONGITUDE, "e"):
            return False
        spacing = np.ptp(np.unwrap(degrees, period=360)) / (len(degrees) - 1)
        return bool(abs(spacing * len(degrees) - 360) < spacing / 2)


def listed(given: Sequence[str | int] | str | int) -> list[str]:
    """Takes a sequence, one value, or text with commas."""
    items = given if isinstance(given, tuple | list) else str(given).split(",")
    return [text for item in items if (text := str(item).strip())]


def are_same(coordinate: np.ndarray, other: np.ndarray) -> bool:
    """To a hundredth of a cell. A longitude may be counted from either meridian."""
    if coordinate.shape != other.shape:
        return False
    apart = np.abs(coordinate.astype(float) - other)
    room = np.abs(np.diff(other.astype(float))).min() / 100 if len(other) > 1 else 1e-6
    return bool((np.minimum(apart, np.abs(apart - 360)) <= room).all())
