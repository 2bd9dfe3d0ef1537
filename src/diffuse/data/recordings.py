"""Steps in time order: where they break, their windows, and which of those are held out."""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np

from diffuse.data.times import as_numbers

# A step this many times the usual one has skipped a value. Months differ by less.
_GAP = 1.5


@dataclasses.dataclass(frozen=True, eq=False)
class Recording:
    """The steps that a data set's examples are cut from, and what their files say of them.

    Steps are counted through all sequences. Example `i` begins at the step `dataset.starts[i]`.

    Attributes:
        sequences: The first step of each independent sequence, such as a video, and then the total.
        gaps: The steps that do not follow on from the one before. No window crosses one.
        length: The steps in an example. It is 1 where each example is one frame, with no time axis.
        times: The time of each step, if the file has a time coordinate.
        dims: The file's names for the time axis, and for the other axes but the channels.
        coordinates: For each coordinate of the grid, its dimensions, values and attributes, as
            `xarray.Dataset(coords=…)` takes them.
        variables: The attributes, such as `units`, of each variable, in the channels' order.
        attributes: Those of the file.
    """

    sequences: np.ndarray
    gaps: np.ndarray = dataclasses.field(default_factory=lambda: np.arange(0))
    length: int = 1
    times: np.ndarray | None = None
    dims: tuple[str, ...] = ()
    coordinates: Mapping[str, tuple[Any, ...]] = dataclasses.field(default_factory=dict)
    variables: Mapping[str, Mapping[str, Any]] = dataclasses.field(default_factory=dict)
    attributes: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    @classmethod
    def of(cls, lengths: Sequence[int] | np.ndarray, **details: Any) -> Self:
        """For sequences of these many steps."""
        return cls(np.cumsum([0, *lengths]), **details)

    @property
    def edges(self) -> np.ndarray:
        """The first step of each unbroken run, and then the total."""
        return np.union1d(self.sequences, self.gaps)

    def sequence_of(self, steps: np.ndarray) -> np.ndarray:
        return np.searchsorted(self.sequences, steps, "right") - 1

    def run_end(self, steps: np.ndarray) -> np.ndarray:
        edges = self.edges
        return edges[np.searchsorted(edges, steps, "right")]

    def windows(self) -> np.ndarray:
        """Returns the first step of each window, where none overlap."""
        edges = self.edges
        return _starts(edges[:-1], edges[1:], self.length, self.length)

    def sliding(self, starts: np.ndarray, stride: int) -> np.ndarray:
        """Returns windows `stride` apart, over the steps that the given ones cover.

        They also take the end of a run, where that is too short to be a window of its own.
        """
        starts = np.unique(starts)
        stops, run_ends = starts + self.length, self.run_end(starts)
        is_last = np.append((starts[1:] > stops[:-1]) | (np.diff(run_ends) != 0), True)
        stops = np.where(run_ends - stops < self.length, run_ends, stops)
        return _starts(starts[np.roll(is_last, 1)], stops[is_last], self.length, stride)

    def held_out_ends(self, starts: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Divides examples in time order into those that train, and `count` that are held out.

        Each sequence gives its part, as one block at its end. The examples just before that block,
        a tenth as many, are in neither, since neighbours in time are nearly copies.
        """
        _, firsts = np.unique(self.sequence_of(starts), return_index=True)
        trains, is_held_out = np.ones(len(starts), bool), np.zeros(len(starts), bool)
        for first, stop in itertools.pairwise([*firsts.tolist(), len(starts)]):
            part = count * stop // len(starts) - count * first // len(starts)
            is_held_out[stop - part : stop] = True
            trains[max(stop - part - -(-part // 10), first) : stop] = False
        return np.flatnonzero(trains), np.flatnonzero(is_held_out)


def _starts(firsts: np.ndarray, stops: np.ndarray, length: int, stride: int) -> np.ndarray:
    counts = np.maximum((stops - firsts - length) // stride + 1, 0)
    offsets = firsts - (np.cumsum(counts) - counts) * stride
    return np.repeat(offsets, counts) + np.arange(counts.sum()) * stride


def gaps_in(times: np.ndarray, sequences: Sequence[int] | np.ndarray = ()) -> np.ndarray:
    """Returns the steps at which time skips, stands still or goes back.

    `sequences` are the steps at which it may start anew.
    """
    steps = as_numbers(np.diff(times))
    starts = np.asarray(sequences, np.int64)
    within = np.delete(steps, starts[(starts > 0) & (starts < len(times))] - 1)
    if not len(within := within[~np.isnan(within)]):
        return np.arange(0)
    if (usual := np.quantile(within, 0.5, method="lower")) <= 0:
        raise ValueError("its time does not increase from step to step. Sort it by time")
    return np.flatnonzero(~((steps > 0) & (steps <= _GAP * usual))) + 1
