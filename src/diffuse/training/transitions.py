"""Feeds a forecast model."""

import dataclasses
import math

from diffuse import data
from diffuse.conditions import Condition
from diffuse.data.field_statistics import FieldSurvey
from diffuse.data.frames import Frames, open_frames
from diffuse.data.transitions import transitions
from diffuse.errors import UserError
from diffuse.training.pipeline import Images


@dataclasses.dataclass(frozen=True, kw_only=True, eq=True)
class Transitions(Images):
    """Batches of the change to a frame, beside the frames before it, its time and static fields.

    Attributes:
        history: The frames that the model is given.
        hold_out: The frames to keep from training: at the end of the record, or as whole
            sequences if there are ten or more. `None` keeps about a tenth.
        grid_axes: 1 or 2. By default 2, wherever the data has enough axes for that.
        periodic: The names or numbers of the axes that wrap round. By default a longitude that
            goes round the globe, and any coordinate with the attribute `modulo`.
        static: Variables of the data that have no time, or files of such fields.
    """

    history: int = 2
    hold_out: int | None = None
    floats: bool = True
    grid_axes: int | None = None
    periodic: tuple[str | int, ...] | str | int | None = None
    static: tuple[str, ...] | str | None = None
    _frames: dict[object, Frames] = dataclasses.field(
        default_factory=dict, compare=False, repr=False
    )

    @property
    def held_out_frames(self) -> Frames:
        """What `held_out` is cut from."""
        return self._open_frames(self.split if self._held_out_count else "val")

    @property
    def model_conditions(self) -> tuple[Condition, ...]:
        """Windows that do not overlap may all end at one hour, so the calendar sees every one."""
        found = []
        for condition in self._conditions:
            examples = self.sliding if condition.fields == ("phases",) else self.dataset
            fit = condition.for_data
            found.append(self._once(condition, lambda f=fit, e=examples: f(FieldSurvey(e))))  # type: ignore[misc]
        return tuple(filter(None, found))

    def _open(self, split: str) -> data.Dataset:
        if split == "val" and self.split != "train":
            raise data.MissingSplitError(f"The split {self.split} may hold the validation rows.")
        frames = self._open_frames(self.split if split == "train" else split)
        key = frames, self.history, repr(self.periodic), repr(self.static)
        if key not in self._opened:
            static = frames.static(self.static) if self.static else None
            periodic = frames.periodic_axes(self.periodic)
            self._opened[key] = transitions(frames, self.history, periodic, static)
        return self._opened[key]

    def _open_frames(self, split: str) -> Frames:
        if self.image_size is not None or self.length is not None:
            raise UserError(
                "A forecast keeps the data's grid, and aux.history sets its windows. Leave "
                "aux.image_size and train_ds.length unset."
            )
        options = {name: getattr(self, name) for name in ("variables", "channels", "on_error")}
        if (key := (self.source, self.grid_axes, split, repr(options))) not in self._frames:
            rank = self.grid_axes
            if split != self.split:
                rank = len(self._open_frames(self.split).shape) - 1
            self._frames[key] = open_frames(self.source, rank, split=split, **options)
        return self._frames[key]

    @property
    def _held_out_count(self) -> int:
        if self.hold_out is None:
            if (count := super()._held_out_count) and len(self._open("train")) < 3:
                raise UserError(
                    f"{self.source} is too short to train on a history of {self.history} frames "
                    "and hold some out. Lower aux.history, or give a longer recording."
                )
            return count
        count, whole = math.ceil(self.hold_out / (self.history + 1)), len(self._open("train"))
        if not 0 <= count < whole * 0.9:
            raise UserError(
                f"train_ds.hold_out is {self.hold_out} frames, and {self.source} has "
                f"{len(self._open_frames(self.split)):,}. Hold out fewer."
            )
        return count
