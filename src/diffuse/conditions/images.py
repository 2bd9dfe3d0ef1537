"""Conditions that join the input: a paired image, a class map, or a part of the image itself."""

import colorsys
import dataclasses
import functools
from collections.abc import Sequence
from types import ModuleType
from typing import Self

import numpy as np
from PIL import Image, ImageDraw

from diffuse import pixels
from diffuse.conditions.protocol import Arrays, Condition, Randoms, Survey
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

    @property
    def takes_missing(self) -> bool:
        return bool(self.mean)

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


def _library(values: np.ndarray) -> ModuleType:
    """NumPy, or `jax.numpy` while an export traces `encode` and `impose`."""
    return values.__array_namespace__()


def standardised(values: np.ndarray, scale: Scale) -> np.ndarray:
    """What was constant in training stays 0, even where held-out data differs."""
    return _library(values).where(scale.is_constant, 0, scale.standardised(values))


def with_presence(values: np.ndarray) -> np.ndarray:
    """Appends a 1 along the last axis, which tells an input of zeros from no input.

    A missing value becomes 0, and lowers that 1 by a part that tells which channel it is in.
    """
    xp = _library(values)
    present, missing = xp.ones_like(values[..., :1]), xp.isnan(values)
    if xp is not np or missing.any():
        parts = np.arange(1.0, values.shape[-1] + 1)
        present, values = 1 - missing @ parts[:, None] / parts.sum(), xp.where(missing, 0, values)
    return xp.concatenate([values, present], axis=-1, dtype=np.float32)


def as_dtype_of(images: np.ndarray, values: np.ndarray) -> np.ndarray:
    is_bytes = images.dtype == np.uint8
    return (values.round().clip(0, 255) if is_bytes else values).astype(images.dtype)


@dataclasses.dataclass(frozen=True, kw_only=True)
class PairedImage(ImageCondition):
    """It joins the noisy image as channels, as in Palette (arXiv 2111.05826)."""

    name, fields, inputs = "source", ("source",), ("source",)

    def from_data(self, batch: Arrays, randoms: Randoms) -> Arrays:
        return {"source": batch["source"]}

    def input_shape(self, name: str) -> tuple[int, ...]:
        return self.shape

    def encode(self, given: Arrays) -> np.ndarray:
        return with_presence(self._scaled(given["source"]))

    def picture(self, given: Arrays) -> np.ndarray:
        return given["source"]

    def _where_it_goes(self) -> str:
        return (
            "paired images. Put them in `sources/` beside `images/`, in a table's "
            "`conditioning_image` column, or under `sources` in a .npz"
        )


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


@dataclasses.dataclass(frozen=True, kw_only=True)
class LowResolution(ImageCondition):
    """Each small pixel is the mean of a block. It is enlarged bicubically, as in SR3 (2104.07636).

    Attributes:
        factor: How many times smaller each side is.
        noise: In training, the small image gets Gaussian noise of a std sampled up to this, where
            pixels span 2 (arXiv 2106.15282). The model then copes with imperfect inputs. Without
            noise, each block of a sample is shifted to have exactly its small pixel's mean.
    """

    name, fields, inputs = "source", ("image",), ("source",)
    factor: int = 4
    noise: float = 0.0

    def for_data(self, data: Survey) -> Self | None:
        fitted = super().for_data(data)
        assert fitted is not None
        self._check_is_image(fitted.shape)
        height, width, _ = fitted.shape
        if self.factor < 2 or height % self.factor or width % self.factor:
            raise UserError(
                f"The factor is {self.factor}. It must be 2 or more, and divide both sides of the "
                f"{height}×{width} images. Change aux.factor or aux.image_size."
            )
        if not 0 <= self.noise < np.inf:
            raise UserError(f"The small image's noise is a std of 0 or more, not {self.noise}.")
        return fitted

    def from_data(self, batch: Arrays, randoms: Randoms) -> Arrays:
        return {"source": as_dtype_of(batch["image"], self._shrunk(batch["image"]))}

    def input_shape(self, name: str) -> tuple[int, ...]:
        height, width, channels = self.shape
        return height // self.factor, width // self.factor, channels

    def encode(self, given: Arrays) -> np.ndarray:
        small = self._scaled(given["source"])
        xp = _library(small)
        large = self._smoothly_enlarged(xp.nan_to_num(small))
        return with_presence(xp.where(self._enlarged(xp.isnan(small)), np.nan, large))

    def disturbed(self, encoded: np.ndarray, randoms: Randoms) -> np.ndarray:
        if self.noise:
            shape = self.input_shape("source")
            noise = [r.normal(0, r.uniform(0, self.noise), shape) for r in randoms]
            encoded[..., :-1] += self._smoothly_enlarged(np.stack(noise))
        return encoded

    def impose(self, images: np.ndarray, given: Arrays) -> np.ndarray:
        if self.noise:
            return images
        shift = _library(images).nan_to_num(given["source"] - self._shrunk(images))
        return as_dtype_of(images, images + self._enlarged(shift))

    def picture(self, given: Arrays) -> np.ndarray:
        return self._enlarged(given["source"])

    def _shrunk(self, images: np.ndarray) -> np.ndarray:
        rows, columns, channels = self.input_shape("source")
        blocks = images.reshape(len(images), rows, self.factor, columns, self.factor, channels)
        return blocks.mean(axis=2, dtype=float).mean(axis=3)

    def _enlarged(self, small: np.ndarray) -> np.ndarray:
        return small.repeat(self.factor, axis=1).repeat(self.factor, axis=2)

    def _smoothly_enlarged(self, small: np.ndarray) -> np.ndarray:
        down, across = (_bicubic(side, self.factor) for side in small.shape[1:3])
        return (down @ small.transpose(0, 3, 1, 2) @ across.T).transpose(0, 2, 3, 1)


@functools.cache
def _bicubic(side: int, factor: int) -> np.ndarray:
    """Returns the matrix that enlarges one axis."""
    identity = Image.fromarray(np.eye(side, dtype=np.float32))
    return np.asarray(identity.resize((side, side * factor), Image.Resampling.BICUBIC))


@dataclasses.dataclass(frozen=True, kw_only=True)
class KnownPixels(ImageCondition):
    """It trains on random boxes and strokes. Samples keep the known pixels exactly."""

    name, fields, inputs = "source", ("image",), ("source", "mask")

    def for_data(self, data: Survey) -> Self | None:
        if fitted := super().for_data(data):
            self._check_is_image(fitted.shape)
        return fitted

    def from_data(self, batch: Arrays, randoms: Randoms) -> Arrays:
        masks = [random_mask(self.shape[0], self.shape[1], random) for random in randoms]
        return {"source": batch["image"], "mask": np.stack(masks)}

    def input_shape(self, name: str) -> tuple[int, ...]:
        return self.shape[:2] if name == "mask" else self.shape

    def parse(self, name: str, values: np.ndarray) -> np.ndarray:
        return values != 0 if name == "mask" else super().parse(name, values)

    def encode(self, given: Arrays) -> np.ndarray:
        known = with_presence(self._scaled(given["source"]))
        return _library(known).where(given["mask"][..., None], 0, known)

    def impose(self, images: np.ndarray, given: Arrays) -> np.ndarray:
        source, xp = given["source"], _library(images)
        return xp.where(given["mask"][..., None] | xp.isnan(source), images, source)

    def picture(self, given: Arrays) -> np.ndarray:
        blank = np.asarray(self.mean or 128, given["source"].dtype)
        return np.where(given["mask"][..., None], blank, given["source"])


def random_mask(height: int, width: int, random: np.random.Generator) -> np.ndarray:
    """Returns one to three boxes and strokes, as booleans. Boxes may run over an edge."""
    mask, sides = Image.new("1", (width, height)), np.array([width, height])
    draw = ImageDraw.Draw(mask)
    for _ in range(random.integers(1, 4)):
        start = random.uniform(size=2) * sides
        if random.uniform() < 0.5:
            half = random.uniform(0.1, 0.45, 2) * sides
            draw.rectangle([*(start - half), *(start + half)], fill=1)
        else:
            turns = random.normal(0, 0.25, (random.integers(2, 6), 2)) * sides
            points = np.vstack([start, start + turns.cumsum(axis=0)]).clip(0, sides - 1)
            thickness = max(round(random.uniform(0.05, 0.2) * sides.min()), 1)
            draw.line(points.ravel().tolist(), fill=1, width=thickness, joint="curve")
    return np.asarray(mask).astype(bool)
