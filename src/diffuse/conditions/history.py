"""What a forecast knows: the frames before it, the time, and fields that never change."""

import base64
import dataclasses
import functools
import zlib
from typing import Any, Self

import numpy as np

from diffuse.conditions.protocol import Arrays, Condition, Randoms, Survey
from diffuse.errors import UserError
from diffuse.pictures import Scale

# A year in these many parts. Records that leave one out do not go round it.
_PARTS_OF_A_YEAR = 12
# Chosen on three weeks of hourly ERA5 temperatures.
_INFLATION_FRAMES, _MOST_INFLATION = 60, 1.2


@dataclasses.dataclass(frozen=True, kw_only=True)
class History(Condition):
    """The last frames, oldest first. The network gets the newest, and each change before it.

    The trainer fills its fields from the data.

    Attributes:
        shape: (frames, *grid, channels).
        mean, std: Of each channel.
        change_std: That of its change from one frame to the next.
        conserved: The channels whose mean over the grid never changes in the data. A roll-out
            keeps it too, since a network cannot learn to undo a drift that it never saw.
        inflation: A roll-out's factor on the sampler's noise. A model of a short record is too
            sure of itself, so unless set it is 1 + 60 over the frames trained on, and at most 1.2.
    """

    name, fields, inputs = "history", ("history",), ("history",)
    role, takes_missing, dropout = "input", True, 0.0
    shape: tuple[int, ...] = ()
    mean: tuple[float, ...] = ()
    std: tuple[float, ...] = ()
    change_std: tuple[float, ...] = ()
    conserved: tuple[int, ...] = ()
    inflation: float | None = None

    def for_data(self, data: Survey) -> Self:
        if (example := data.example("history")) is None:
            raise UserError(
                f"This is a forecast model, and {data.name} is not read as one's data. Train with "
                "--cfg=forecast, whose train_ds is training.Transitions."
            )
        mean, std = data.moments("history")
        change_std = data.moments("image")[1]
        drifts = np.concatenate([_over_the_grid(changes) for changes in data.batches("image")])
        # Independent cells would drift by 1 std, in these units.
        is_conserved = np.abs(drifts).max(axis=0) < 0.03 * np.array(change_std)
        usual = 1 + _INFLATION_FRAMES / (len(drifts) * (len(example) + 1))
        inflation = (
            round(min(usual, _MOST_INFLATION), 3) if self.inflation is None else self.inflation
        )
        check_inflation(inflation)
        return dataclasses.replace(
            self,
            shape=example.shape,
            mean=mean,
            std=std,
            change_std=change_std,
            conserved=tuple(np.flatnonzero(is_conserved).tolist()),
            inflation=inflation,
        )

    def from_data(self, batch: Arrays, randoms: Randoms) -> Arrays:
        return {"history": batch["history"]}

    def input_shape(self, name: str) -> tuple[int, ...]:
        return self.shape

    def encode(self, given: Arrays) -> np.ndarray:
        """A roll-out traces it, so it takes JAX's arrays too."""
        frames: Any = given["history"]
        xp = frames.__array_namespace__()
        frames = xp.astype(frames, xp.float32)
        mean, std, change_std = (np.array(x, "f4") for x in (self.mean, self.std, self.change_std))
        changes = (frames[:, 1:] - frames[:, :-1]) / change_std
        values = xp.concat([(frames[:, -1:] - mean) / std, changes], axis=1)
        values = xp.moveaxis(xp.where(xp.isnan(values), 0, values), 1, -2)
        return xp.reshape(values, (*values.shape[:-2], -1))


def check_inflation(inflation: float) -> None:
    if not (isinstance(inflation, int | float) and 0 <= inflation <= 2):
        raise UserError(f"The inflation is {inflation!r}. It must be from 0 to 2, and 1 is none.")


def _over_the_grid(values: np.ndarray) -> np.ndarray:
    """Returns each example's sum of each channel, over the root of the number of cells."""
    cells = values.reshape(len(values), -1, values.shape[-1])
    return np.nansum(cells, axis=1, dtype=np.float64) / np.sqrt(cells.shape[1])


@dataclasses.dataclass(frozen=True, kw_only=True)
class Calendar(Condition):
    """The hour of the day and the day of the year of the frame that is drawn, if it has a date.

    Its input is the fraction of each that has passed, or NaN where the time is not known.

    Attributes:
        daily, yearly: The harmonics of each cycle. The trainer sets those of a cycle to 0 if the
            data does not go round it: a network would only memorise the date by them.
    """

    name, fields, inputs = "calendar", ("phases",), ("phases",)
    role, takes_missing = "modulation", True
    dropout: float = 0.05
    daily: int = 12
    yearly: int = 2

    def for_data(self, data: Survey) -> Self | None:
        if data.example("phases") is None:
            return None
        day, year = np.concatenate(list(data.batches("phases"))).T
        seasons = np.unique((year * _PARTS_OF_A_YEAR).astype(int))
        daily = min(self.daily, len(np.unique(day.round(4))) // 2)
        yearly = self.yearly if len(seasons) >= _PARTS_OF_A_YEAR else 0
        return dataclasses.replace(self, daily=daily, yearly=yearly) if daily or yearly else None

    def from_data(self, batch: Arrays, randoms: Randoms) -> Arrays:
        return {"phases": batch["phases"]}

    def input_shape(self, name: str) -> tuple[int, ...]:
        return (2,)

    def encode(self, given: Arrays) -> np.ndarray:
        day, year = np.split(given["phases"].astype(np.float32), 2, axis=-1)
        turns = [day * np.arange(1, self.daily + 1), year * np.arange(1, self.yearly + 1)]
        angles = 2 * np.pi * np.concatenate(turns, axis=-1)
        waves = np.concatenate([np.sin(angles), np.cos(angles), 1 + 0 * day], axis=-1)
        return np.nan_to_num(waves).astype(np.float32)


@dataclasses.dataclass(frozen=True, kw_only=True)
class StaticFields(Condition):
    """Fields that never change, such as a terrain. The model keeps them, so it takes no input.

    It is left out if the data has none. The trainer fills its fields.

    Attributes:
        packed: The standardised values, as compressed float16.
    """

    name, fields, inputs = "static", ("static",), ()
    role, dropout = "input", 0.0
    shape: tuple[int, ...] = ()
    packed: str = dataclasses.field(default="", repr=False)

    def for_data(self, data: Survey) -> Self | None:
        if (values := data.example("static")) is None:
            return None
        halves = np.nan_to_num(Scale.of(values).standardised(values)).astype("<f2")
        packed = base64.b64encode(zlib.compress(halves.tobytes())).decode()
        return dataclasses.replace(self, shape=values.shape, packed=packed)

    @functools.cached_property
    def values(self) -> np.ndarray:
        halves = np.frombuffer(zlib.decompress(base64.b64decode(self.packed)), "<f2")
        return halves.reshape(self.shape).astype(np.float32)

    def from_data(self, batch: Arrays, randoms: Randoms) -> Arrays:
        return {"static": batch["static"]}

    def input_shape(self, name: str) -> tuple[int, ...]:
        return self.shape

    def encoded_shape(self) -> tuple[int, ...]:
        return self.shape

    def encode(self, given: Arrays) -> np.ndarray:
        """Any other input says how many examples there are."""
        return np.broadcast_to(self.values, (len(next(iter(given.values()))), *self.shape))
