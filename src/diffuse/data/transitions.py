"""A forecaster's examples: the change to each frame, beside the frames that came before it."""

import dataclasses
import re
from collections.abc import Sequence
from typing import Self

import numpy as np

from diffuse import kinds
from diffuse.data import messages, times
from diffuse.data.dataset import Dataset, DatasetInfo, Examples, Reader, digest
from diffuse.data.frames import Frames, are_same
from diffuse.errors import UserError

_SAME_UNITS = {"kelvin": "k", "degk": "k", "celsius": "degc", "°c": "degc", "m/s": "ms-1"}


@dataclasses.dataclass(frozen=True)
class Change(kinds.Kind):
    """The difference from one frame to the next, with all that other data must have in common.

    Attributes:
        sides: Of the grid.
        dims, coordinates: The name of each of its axes, and the numbers along it, where known.
        step: The time between frames, if the data had times. It may be `in_seconds`.
        periodic: The axes that wrap round.
        areas: The weight of each cell along `latitude_axis`, if the grid is global.
    """

    sides: tuple[int, ...]
    channel_names: tuple[str, ...] = ()
    units: tuple[str, ...] = ()
    dims: tuple[str, ...] = ()
    coordinates: tuple[tuple[float, ...], ...] = dataclasses.field(default=(), repr=False)
    step: float | None = None
    in_seconds: bool = False
    periodic: tuple[int, ...] = ()
    areas: tuple[float, ...] = dataclasses.field(default=(1.0,), repr=False)
    latitude_axis: int = 0

    @classmethod
    def of(cls, frames: Frames, periodic: tuple[int, ...] = ()) -> Self:
        areas = frames.areas()
        return cls(
            frames.shape[:-1],
            frames.names,
            frames.units,
            frames.dims,
            tuple(tuple(values.astype(float).tolist()) for values in frames.coordinates),
            frames.step,
            frames.in_seconds,
            periodic,
            tuple(areas.astype(np.float32).ravel().tolist()),
            int(np.argmax(areas.shape)),
        )

    @property
    def axes(self) -> tuple[str, ...]:
        return (*("height", "width")[-len(self.sides) :], "channels")

    @property
    def weights(self) -> np.ndarray:
        """Of each cell in the loss and the scores. They broadcast over a frame, and average 1."""
        shape = [-1 if axis == self.latitude_axis else 1 for axis in range(len(self.axes))]
        return np.array(self.areas, np.float32).reshape(shape)

    def check(self, frames: Frames, channels: int) -> None:
        """Refuses data that is not like the model's, wherever both say enough to tell."""
        name, theirs = frames.name, Change.of(frames)
        if theirs.dims != self.dims and set(theirs.dims) == set(self.dims):
            raise UserError(
                f"The grid of {name} has the axes {', '.join(theirs.dims)}, and the model's has "
                f"{', '.join(self.dims)}. Transpose it."
            )
        if theirs.sides != self.sides:
            raise UserError(
                f"The grid of {name} is {_size(theirs.sides)}, and the model's is "
                f"{_size(self.sides)}. Regrid the data, or train on its grid."
            )
        for dim, given, own in zip(theirs.dims, theirs.coordinates, self.coordinates, strict=False):
            if given and own and not are_same(np.array(given), np.array(own)):
                raise UserError(
                    f"{name} is on another grid: its `{dim}` runs from {given[0]:g} to "
                    f"{given[-1]:g}, and the model's from {own[0]:g} to {own[-1]:g}. Regrid it "
                    "to the model's points, in their order."
                )
        are_named = theirs.channel_names and self.channel_names
        if frames.shape[-1] != channels or (are_named and not self._has_levels_of(theirs)):
            raise UserError(
                f"The variables of {name} are {_variables(theirs, frames.shape[-1])}, and the "
                f"model's are {_variables(self, channels)}. Give data with the same variables."
            )
        for variable, unit, own_unit in zip(frames.names, theirs.units, self.units, strict=False):
            if unit and own_unit and _spelled_alike(unit) != _spelled_alike(own_unit):
                raise UserError(
                    f"`{variable}` in {name} has the units {unit}, and the model's are {own_unit}. "
                    "Convert it."
                )
        if theirs.step and self.step and theirs.in_seconds == self.in_seconds:
            steps = [
                times.in_words(k.step or 0, in_seconds=self.in_seconds) for k in (theirs, self)
            ]
            if not times.are_alike(self.step, theirs.step, in_seconds=self.in_seconds):
                raise UserError(
                    f"The time step of {name} is {steps[0]}, and the model's is {steps[1]}. "
                    "Resample the data, or train at its step."
                )

    def _has_levels_of(self, other: "Change") -> bool:
        """Variables are chosen by name, perhaps by other names. Their levels are not."""
        own, given = (
            [name.partition("[")[2].replace(".0]", "]") for name in kind.channel_names]
            for kind in (self, other)
        )
        return own == given


def _size(sides: Sequence[int]) -> str:
    return "×".join(map(str, sides))


def _variables(kind: Change, channels: int) -> str:
    return messages.preview(kind.channel_names, 10) or messages.counted(channels, "channel")


def _spelled_alike(units: str) -> str:
    """Case counts in a prefix, as in mPa and MPa."""
    text = re.sub(r"[\s*^_]", "", re.sub("degrees?", "deg", units))
    return _SAME_UNITS.get(text.lower(), text.lower() if text in ("K", "degC") else text)


def transitions(
    frames: Frames, history: int, periodic: tuple[int, ...], static: np.ndarray | None
) -> Dataset:
    """Returns windows that do not overlap, each of `history` frames and the next.

    `image` is the change from the last of `history` to that next frame, and `phases` is its time.
    """
    if isinstance(history, bool) or not isinstance(history, int) or history < 1:
        raise UserError(f"aux.history is {history!r}. It must be a whole number, 1 or more.")
    recording = dataclasses.replace(frames.recording, length=history + 1)
    starts = recording.windows()
    if not len(starts := starts[np.isin(starts, frames.dataset.starts)]):
        longest = messages.counted(int(np.diff(recording.edges).max()), "frame")
        raise UserError(
            f"{frames.name} has at most {longest} in a row, and a history of {history} with the "
            f"next frame takes {history + 1}. Lower aux.history, or give a longer recording."
        )
    stamps = recording.times
    phases = times.phases(stamps) if stamps is not None and times.are_dates(stamps) else None

    def read(rows: np.ndarray, fields: Sequence[str]) -> Examples:
        batch: Examples = {"label": np.zeros(len(rows), np.int32)}
        if {"image", "history"} & set(fields):
            window = frames.read(rows[:, None] + np.arange(history + 1))
            batch |= {"image": window[:, -1] - window[:, -2], "history": window[:, :-1]}
        if phases is not None:
            batch["phases"] = phases[rows + history]
        if static is not None:
            batch["static"] = np.repeat(static[None], len(rows), axis=0)
        return {field: batch[field] for field in fields}

    extras = [name for name, x in {"phases": phases, "static": static}.items() if x is not None]
    fields, stored = ("image", "label", "history", *extras), frames.dataset.info
    reader = Reader(len(frames), fields, read, frames.dataset.reader.decodes)
    fingerprint = digest(stored.fingerprint, "transitions", history, phases, static)
    kind = Change.of(frames, periodic)
    info = DatasetInfo(stored.name, reader.spec(), (), fingerprint, kind, stored.has_missing)
    return Dataset(reader, info, rows=starts, recording=recording)
