"""The base of the conditions that join the input."""

import dataclasses
from collections.abc import Sequence
from typing import Self

import numpy as np

from diffuse import pixels
from diffuse.conditions.protocol import Condition, Survey
from diffuse.errors import UserError
from diffuse.pictures import Scale


@dataclasses.dataclass(frozen=True, kw_only=True)
class ImageCondition(Condition):
    """The trainer fills all but `dropout` from the data.

    Attributes:
        shape: Of the field that it reads.
        mean, std: Of each channel of float data. Both are empty for bytes.
    """

    role = "input"
    dropout: float = 0.1
    shape: tuple[int, ...] = ()
    mean: tuple[float, ...] = ()
    std: tuple[float, ...] = ()

    def for_data(self, data: Survey) -> Self | None:
        (field,) = self.fields
        if (example := data.example(field)) is None:
            raise UserError(f"{data.name} has no {self._where_it_goes()}.")
        mean, std = self.mean, self.std
        if example.dtype.kind == "f":
            fits = len(mean) == example.shape[-1]
            mean, std = fitted_scale(Scale(mean, std) if fits else None, data, field)
        return dataclasses.replace(self, shape=example.shape, mean=mean, std=std)

    def _check_is_image(self, shape: tuple[int, ...]) -> None:
        if len(shape) != 3:
            raise UserError(
                f"{type(self).__name__} is for images, and an example's shape is {shape}."
            )

    def parse(self, name: str, values: np.ndarray) -> np.ndarray:
        if self.mean:
            Scale(self.mean, self.std).check_constants(values, f"The {name}'s channel")
            return values.astype(np.float32)
        if values.dtype != np.uint8:
            raise UserError(
                f"The {name} is {values.dtype}, and this model was trained on bytes. Give uint8 "
                "pixels from 0 to 255."
            )
        return values

    def _where_it_goes(self) -> str:
        return "pixels. Use the original images, or prepare them with --keep_pixels"

    def _scaled(self, images: np.ndarray) -> np.ndarray:
        if not self.mean:
            return pixels.to_unit_range(images)
        return standardised(images, Scale(self.mean, self.std)).astype(np.float32)


def fitted_scale(
    base: Scale | None, data: Survey, field: str, order: Sequence[int] | None = None
) -> Scale:
    """A base model's statistics stay, but for those of what it never saw vary."""
    if base and not base.is_constant.any():
        return base
    own = np.array(data.moments(field))[:, order or slice(None)]
    mean, std = (np.where(base.is_constant, own, base) if base else own).tolist()
    return Scale(tuple(mean), tuple(std))


def standardised(values: np.ndarray, scale: Scale) -> np.ndarray:
    """What was constant in training stays 0, even where held-out data differs."""
    return np.where(scale.is_constant, 0, scale.standardised(values))


def with_presence(values: np.ndarray) -> np.ndarray:
    """Appends a 1 along the last axis, which tells an input of zeros from no input."""
    return np.concatenate([values, np.ones_like(values[..., :1])], axis=-1, dtype=np.float32)


def as_dtype_of(images: np.ndarray, values: np.ndarray) -> np.ndarray:
    is_bytes = images.dtype == np.uint8
    return (np.rint(values).clip(0, 255) if is_bytes else values).astype(images.dtype)
