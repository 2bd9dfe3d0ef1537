"""Semantic image synthesis: the model sees a class for each pixel."""

import colorsys
import dataclasses
from typing import Self

import numpy as np

from diffuse.conditions.protocol import Arrays, Condition, Randoms, Survey
from diffuse.errors import UserError

_MOST_CLASSES = 256


@dataclasses.dataclass(frozen=True, kw_only=True)
class ClassMap(Condition):
    """The data's masks, as one-hot channels. The trainer fills all but `dropout` from the data.

    Attributes:
        ids: The value in a mask that each channel stands for.
    """

    name, fields, inputs = "mask", ("mask",), ("mask",)
    role = "input"
    dropout: float = 0.1
    shape: tuple[int, ...] = ()
    ids: tuple[int, ...] = ()

    def for_data(self, data: Survey) -> Self:
        if (example := data.example("mask")) is None:
            raise UserError(
                f"{data.name} has no masks. Put them in `masks/` beside `images/`, or under "
                "`masks` in a .npz."
            )
        if data.mask_ids_vary:
            raise UserError(
                f"The masks of {data.name} are numbered one file at a time, as colours and "
                "segments are, so they cannot be class maps. Save them as grey PNG files with "
                "each class as one value, and give `diffuse prepare` the flag --class_maps."
            )
        ids = sorted({int(value) for batch in data.batches("mask") for value in np.unique(batch)})
        if len(ids) > _MOST_CLASSES:
            raise UserError(
                f"The masks of {data.name} hold {len(ids):,} different values, and a class map "
                f"may have {_MOST_CLASSES}. Give each class one value, the same in every mask."
            )
        if self.ids:  # Those of a base model stay.
            self.parse("mask", np.array(ids))
        return dataclasses.replace(self, shape=example.shape, ids=self.ids or tuple(ids))

    def from_data(self, batch: Arrays, randoms: Randoms) -> Arrays:
        return {"mask": batch["mask"]}

    def input_shape(self, name: str) -> tuple[int, ...]:
        return self.shape

    def parse(self, name: str, values: np.ndarray) -> np.ndarray:
        if len(unknown := np.setdiff1d(values, self.ids)):
            raise UserError(
                f"The mask holds the value {unknown[0]}, and this model's classes are "
                f"{', '.join(map(str, self.ids))}. Save each pixel's class as its value."
            )
        return values

    def encode(self, given: Arrays) -> np.ndarray:
        return (given["mask"][..., None] == np.array(self.ids)).astype(np.float32)

    def picture(self, given: Arrays) -> np.ndarray:
        # The golden ratio keeps any number of hues apart. The first class is black.
        colours = [colorsys.hsv_to_rgb(0.618 * n % 1, 0.6, n > 0) for n in range(len(self.ids))]
        return (self.encode(given) @ (255 * np.array(colours))).astype(np.uint8)
