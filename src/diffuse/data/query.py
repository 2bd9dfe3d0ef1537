"""The arguments of `open_dataset`, as every reader gets them."""

import dataclasses
import math
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from diffuse import kinds
from diffuse.data.dataset import ENCODED_FIELDS, OWN_MASKS, STANDARD_FIELDS, DatasetInfo, Reader
from diffuse.data.transforms import MAX_PIXELS
from diffuse.errors import UserError

# The field that each setting is for, and a config that reads it.
_FIELD_SETTINGS = {
    "source_column": ("source", "paired"),
    "vector_columns": ("vector", "fields"),
    "caption_column": ("text", "text"),
    "caption_template": ("text", "text"),
}
VOCABULARY = ("vocabulary_size", "characters", "tokenizer", "by_line")
KIND_FIELDS = ("channel_names", "spacing", "normalised", "fps", *VOCABULARY)
"""The fields of a kind that its data may state."""


@dataclasses.dataclass
class Report:
    """What a reader finds for the summary, which `DatasetInfo` does not keep.

    Attributes:
        split: The data's name for the split that was read, if it has one.
        other_splits: The names of those that were not.
        values: The range of the stored values, and how it was scaled.
        unread: What the data holds for fields that were not requested.
        found_label_column: Whether the reader had what `label_column` names.
        used: Which of `columns` and `variables` the reader had a use for.
    """

    split: str = ""
    other_splits: Sequence[str] = ()
    values: str = "in 8 bits"
    unread: list[str] = dataclasses.field(default_factory=list)
    found_label_column: bool = False
    used: set[str] = dataclasses.field(default_factory=set)


@dataclasses.dataclass(frozen=True)
class Query:
    """`None` leaves a choice to the data. The reader fills in `report`."""

    name: str
    kind: kinds.Kind = kinds.Image()
    image_size: Any = None
    channels: int | None = None
    split: str = "train"
    on_error: str = "stop"
    masks: str | None = None
    floats: bool = False
    extra_fields: Sequence[str] = ()
    source_column: str | None = None
    vector_columns: Sequence[str] = ()
    caption_column: str | None = None
    caption_template: str | None = None
    label_column: str | None = None
    white: float | None = None
    all_images: bool = False
    turn_masks: bool | None = None
    length: int | None = None
    stride: int | None = None
    columns: Sequence[str] = ()
    variables: Sequence[str] = ()
    normalise: bool | None = None
    report: Report = dataclasses.field(default_factory=Report)

    def checked(self) -> "Query":
        """Refuses what no data could satisfy, and returns the rest in one form each."""
        is_image = isinstance(kind := kinds.named(self.kind), kinds.Image)
        query = dataclasses.replace(
            self,
            name=os.fspath(self.name),
            kind=kind,
            image_size=_size(self.image_size, kind),
            split=str(self.split),
            floats=(self.floats or kind.dtype == "float32") and not isinstance(kind, kinds.Tokens),
            extra_fields=_names(self.extra_fields),
            vector_columns=_names(self.vector_columns),
            columns=_names(self.columns),
            variables=_names(self.variables),
            label_column=None if self.label_column is None else str(self.label_column),
            turn_masks=self.turn_masks if is_image else False,
        )
        query._check_values()
        query._check_fields()
        return query

    @property
    def is_image(self) -> bool:
        return isinstance(self.kind, kinds.Image)

    @property
    def is_volume(self) -> bool:
        return isinstance(self.kind, kinds.Volume)

    @property
    def is_video(self) -> bool:
        return isinstance(self.kind, kinds.Video)

    @property
    def is_tokens(self) -> bool:
        return isinstance(self.kind, kinds.Tokens)

    @property
    def has_time(self) -> bool:
        """Whether an example may be cut from a longer recording."""
        return self.kind.axes[0] == "time" and (len(self.kind.axes) > 1 or self.is_tokens)

    def fitted(self, **found: Any) -> "Query":
        """Gives the kind what the data says of it, where it has such a field."""
        own = {field.name for field in dataclasses.fields(self.kind)}  # type: ignore[arg-type]
        changes: dict[str, Any] = {
            name: tuple(value) if isinstance(value, list) else value
            for name, value in found.items()
            if name in own & set(KIND_FIELDS) and value is not None
        }
        if isinstance(given := self.kind, kinds.Tokens):
            stated = kinds.Tokens(**changes)
            is_other = (given.characters, given.tokenizer) != (stated.characters, stated.tokenizer)
            if given.is_text and stated.is_text and is_other:
                raise UserError(
                    f"The tokens of {self.name} are numbered by another vocabulary. Give its text."
                )
            changes = {} if given.vocabulary_size else changes
        return dataclasses.replace(self, kind=dataclasses.replace(self.kind, **changes))  # type: ignore[type-var]

    @property
    def axes(self) -> str:
        return f"({', '.join(self.kind.axes)})"

    @property
    def skip_errors(self) -> bool:
        return self.on_error == "skip"

    @property
    def wants_masks(self) -> bool:
        return self.masks in ("auto", OWN_MASKS) or "mask" in self.extra_fields

    @property
    def custom_fields(self) -> list[str]:
        """The extra fields that the user has named, such as `temperature`."""
        return sorted(set(self.extra_fields) - set(STANDARD_FIELDS))

    @property
    def numeric_columns(self) -> dict[str, Sequence[str]]:
        """The columns of a table that make each field of numbers."""
        vector = {"vector": self.vector_columns} if self.vector_columns else {}
        return vector | {field: [field] for field in self.custom_fields}

    @property
    def source_head(self) -> str:
        return self.source_column or "conditioning_image"

    @property
    def label_name(self) -> str | None:
        """The column that `label_column` names, if it is not one of its two keywords."""
        return None if self.label_column in ("none", "folders") else self.label_column

    @property
    def reads_label_columns(self) -> bool:
        return self.label_column == self.label_name

    def shape(self, stored: Sequence[int]) -> tuple[int, ...]:
        """Returns the shape of an example after the crop."""
        size = self.image_size or ()
        return *stored[: -1 - len(size)], *size, self.channels or stored[-1]

    def array_shape(self, stored: tuple[int, ...]) -> tuple[int, ...]:
        """Checks the rank of an example that is not an image, and adds a missing channel axis."""
        rank = len(self.kind.axes)
        if rank - len(stored) not in (0, 1) or 0 in stored:
            raise ValueError(
                f"an example has the shape {stored}, and must be {self.axes}. Only a last axis of "
                "one channel may be left out"
            )
        return (*stored, 1)[:rank]

    def require_images(self) -> None:
        """For a source that holds nothing else."""
        if not self.is_image:
            raise UserError(
                f"{self.name} holds only images, and an example must be an array of {self.axes}. "
                "Give data of that kind, such as a .npy or a .npz."
            )

    def info(
        self, reader: Reader, fingerprint: str, class_names: Sequence[str] = (), **details: Any
    ) -> DatasetInfo:
        """Describes what a reader gives."""
        details.setdefault("masks", OWN_MASKS if "mask" in reader.fields else None)
        spec, names = reader.spec(), tuple(class_names)
        return DatasetInfo(self.name, spec, names, fingerprint, self.kind, **details)

    def _check_values(self) -> None:
        if self.on_error not in ("stop", "skip"):
            raise UserError(f"on_error is {self.on_error!r}. It must be 'stop' or 'skip'.")
        for setting in "channels", "length", "stride":
            if (value := getattr(self, setting)) is not None and not _is_count(value):
                raise UserError(f"{setting} is {value!r}. It must be a positive whole number.")
        if (self.length or self.stride) and not self.has_time:
            raise UserError(
                f"length and stride are for series and video, or text, and an example is "
                f"{self.axes}. Leave them unset."
            )
        if not isinstance(self.normalise, bool | None) or (self.normalise and not self.is_volume):
            raise UserError(f"normalise is {self.normalise!r}. It is True or False, for volumes.")
        for setting, names in ("columns", self.columns), ("variables", self.variables):
            if len(set(names)) < len(names):
                raise UserError(f"{setting} is {', '.join(names)}. Name each only once.")
        white = self.white
        if white is not None and not (isinstance(white, int | float) and 0 < white < math.inf):
            raise UserError(f"white is {white!r}. It must be a positive number.")
        if not isinstance(self.all_images, bool) or not isinstance(self.turn_masks, bool | None):
            raise UserError("all_images and turn_masks must be True or False.")
        for setting in () if self.is_image else ("masks", "white")[: 2 - self.is_video]:
            if (value := getattr(self, setting)) not in (None, OWN_MASKS):
                raise UserError(
                    f"{setting} is {value!r}, which is for images. Examples of {self.axes} are "
                    "read as they are stored, so set it to None."
                )

    def _check_fields(self) -> None:
        for field in self.extra_fields:
            if not isinstance(field, str) or not field or field in ENCODED_FIELDS:
                raise UserError(
                    f"A field cannot be called {field!r}. Choose a name other than "
                    f"{', '.join(ENCODED_FIELDS)}, which prepared latents and features have."
                )
            if field.endswith("s") and field[:-1] in STANDARD_FIELDS:
                raise UserError(f"extra_fields has {field!r}. List {field[:-1]}, in the singular.")
        for setting, (field, config) in _FIELD_SETTINGS.items():
            if getattr(self, setting) and field not in self.extra_fields:
                raise UserError(
                    f"{setting} is set, and nothing reads the field {field!r}. Leave it unset, "
                    f"train with --cfg={config}, or add that field to extra_fields."
                )


def _names(given: Sequence[str]) -> tuple[str, ...]:
    return tuple(map(str.strip, given.split(",")) if given and isinstance(given, str) else given)


def _is_count(value: object) -> bool:
    return isinstance(value, int | np.integer) and not isinstance(value, bool) and int(value) > 0


def sides_of(kind: kinds.Kind) -> int:
    """Returns the number of axes that `image_size` sets. They lie just before the channels."""
    return 3 if isinstance(kind, kinds.Volume) else 2 * isinstance(kind, kinds.Image | kinds.Video)


def options_for(kind: kinds.Kind, shape: Sequence[int]) -> dict[str, Any]:
    """Returns the options that read other data as examples of this kind and shape."""
    return {
        "image_size": tuple(shape[-1 - count : -1]) if (count := sides_of(kind)) else None,
        "length": shape[0] if Query("", kind).has_time else None,
        "normalise": kind.normalised if isinstance(kind, kinds.Volume) else None,
    }


def _size(image_size: int | tuple[int, ...] | None, kind: kinds.Kind) -> tuple[int, ...] | None:
    if image_size is None:
        return None
    if not (count := sides_of(kind)):
        raise UserError(
            f"image_size is {image_size!r}, which is for images, video and volumes. Examples of "
            f"({', '.join(kind.axes)}) are read as they are stored, so set it to None."
        )
    sides = image_size if isinstance(image_size, tuple | list) else (image_size,) * count
    if len(sides) != count or not all(map(_is_count, sides)):
        each = "a pair (height, width)" if count == 2 else "three, as in (32, 48, 32)"
        raise UserError(
            f"The image size is {image_size!r}. It must be a positive whole number, or {each}."
        )
    if math.prod(sides) > MAX_PIXELS:
        raise UserError(f"The image size {image_size} is past {MAX_PIXELS:,} pixels.")
    return tuple(map(int, sides))
