"""Checks the inputs of a call, and encodes them as conditions."""

import dataclasses
import os
import unicodedata
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps

from ...models.masks import marked_pixels

IMAGE_MODES = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}


def batch_of(name: str, given: Any, shape: tuple[int, ...], read: Any) -> np.ndarray:
    """Stacks PIL images, files, arrays (channels last) or tensors (channels first).

    `read` turns a PIL image into an array.
    """
    parts = []
    for item in given if isinstance(given, list | tuple) else [given]:
        if isinstance(item, str | os.PathLike):
            item = np.load(item) if str(item).lower().endswith(".npy") else Image.open(item)
        if isinstance(item, Image.Image):
            upright = ImageOps.exif_transpose(item)
            upright.format = item.format
            item = read(upright)
        if isinstance(item, torch.Tensor):
            has_channels = item.ndim == 4 or item.ndim == len(shape) == 3
            item = (item.movedim(-3, -1) if has_channels else item).detach().cpu()
            item = item.float() if item.is_floating_point() else item
        values = np.asarray(item)
        # One example needs no batch axis, and one channel needs no axis, but may have one.
        forms = [shape, shape[:-1] if shape[-1] == 1 else (*shape, 1)]
        if not any(form in (values.shape, values.shape[1:]) for form in forms):
            raise ValueError(
                f"`{name}` has shape {values.shape}, and this model takes {shape}, with a first "
                "axis for several. Arrays have their channels last, and tensors first."
            )
        if values.dtype.kind not in "buif" or not np.isfinite(values).all():
            raise ValueError(f"`{name}` must hold finite numbers.")
        parts.append(values.reshape(-1, *shape))
    if not sum(map(len, parts)):
        raise ValueError(f"`{name}` is empty. Give one or more.")
    if name == "source" and len({part.dtype.kind for part in parts}) > 1:
        raise ValueError("`source` mixes whole numbers and floats. Give one kind.")
    return np.concatenate(parts)


def byte_images(given: Any, shape: tuple[int, ...]) -> np.ndarray:
    """Floats run from 0 to 1, as they do throughout diffusers."""

    def read(image: Image.Image) -> np.ndarray:
        if image.mode.startswith(("I", "F")):
            raise ValueError("`source` has more than 8 bits a channel. Convert it to bytes.")
        if shape[-1] in (1, 3):
            white = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(white, image.convert("RGBA"))
        return np.asarray(image.convert(IMAGE_MODES.get(shape[-1])))

    values = batch_of("source", given, shape, read)
    if values.dtype.kind == "f" and 0 <= values.min() <= values.max() <= 1:
        return np.rint(255 * values).astype(np.uint8)
    if values.dtype != np.uint8:
        raise ValueError(
            f"`source` is {values.dtype} from {values.min():g} to {values.max():g}. Give uint8, or "
            "floats from 0 to 1."
        )
    return values


def inpainted_pixels(mask: Image.Image | np.ndarray) -> np.ndarray:
    try:
        return marked_pixels(mask)
    except ValueError as error:
        raise ValueError(f"`mask` is unclear: {error}. Give True to inpaint.") from None


def inpainting_masks(given: Any, size: tuple[int, ...]) -> np.ndarray:
    """Returns NHW1 booleans. An array may have colours and transparency, as a PIL image may."""
    parts = []
    for item in given if isinstance(given, list | tuple) else [given]:
        has_channels = isinstance(item, np.ndarray) and item.shape[-3:-1] == size != item.shape[1:]
        shape = item.shape[-3:] if has_channels else size
        parts += [inpainted_pixels(one) for one in batch_of("mask", item, shape, inpainted_pixels)]
    return batch_of("mask", parts, size, inpainted_pixels)[..., None]


def class_ids(image: Image.Image) -> np.ndarray:
    if image.format == "JPEG":
        raise ValueError("JPEG blurs a class map's values. Save it as PNG.")
    if len(image.getbands()) == 1:
        return np.asarray(image)
    rgba = np.asarray(image.convert("RGBA"))
    colours = rgba[..., :3] * (rgba[..., 3:] > 0)
    if (colours != colours[..., :1]).any():
        raise ValueError("The class map is in colour. Save each class as a grey value.")
    return colours[..., 0]


def texts(name: str, given: Any) -> np.ndarray:
    values = np.atleast_1d(np.array(given, object))
    if values.ndim > 1 or not values.size or not all(isinstance(text, str) for text in values):
        raise ValueError(f"`{name}` must be a text, or a list of one or more.")
    return values


def class_numbers(given: Any, names: list[str]) -> np.ndarray:
    """Text is first taken as a name, since a class may be called `2`."""
    given = given.cpu().numpy() if isinstance(given, torch.Tensor) else given
    folded, numbers = [name.casefold() for name in names], []
    for label in np.atleast_1d(np.array(given, object)):
        if isinstance(label, str) and label in names:
            numbers.append(names.index(label))
        elif isinstance(label, str) and folded.count(label.casefold()) == 1:
            numbers.append(folded.index(label.casefold()))
        elif str(label).isdecimal() and int(str(label)) < len(names):
            numbers.append(int(str(label)))
        else:
            raise ValueError(
                f"This model has no class {label!r}. Give a number from 0 to {len(names) - 1}, or "
                "one of the pipeline's `class_names`."
            )
    if not numbers:
        raise ValueError("`labels` is empty. Give one or more.")
    typed = [label for label in np.ravel(np.array(given, object)) if isinstance(label, str)]
    named = [t for t in typed if t.isdecimal() and t in names and names.index(t) != int(t)]
    if named and any(t.isdecimal() and t not in names for t in typed):
        raise ValueError("`labels` mixes names and positions. Give positions as integers.")
    return np.array(numbers)


# A condition has `inputs`, which are arguments of the pipeline. `parse` checks one of them, and
# `encode` turns them into the network's input, channels last. Zeros there mean nothing is known.
Arrays = dict[str, np.ndarray]


def with_presence(values: np.ndarray) -> np.ndarray:
    """Appends a 1, which distinguishes an input of zeros from no input."""
    return np.concatenate([values, np.ones_like(values[..., :1])], axis=-1)


def with_constants(
    name: str, values: np.ndarray, mean: list[float], std: list[float]
) -> np.ndarray:
    """What never varied in training has a std of a millionth of itself."""
    for place, (centre, scale) in enumerate(zip(mean, std, strict=True)):
        is_constant = np.isclose(scale, 1e-6 * (abs(centre) or 1), rtol=1e-5, atol=0)
        if is_constant and (np.abs(values[..., place] - centre) > 10 * scale).any():
            raise ValueError(
                f"Channel {place} of `{name}` was constant in training. Give it as {centre:.7g}."
            )
        if is_constant:
            values[..., place] = centre
    return values


class Condition:
    def impose(self, images: np.ndarray, given: Arrays) -> np.ndarray:
        """Corrects finished samples by whatever the inputs fix exactly."""
        return images


@dataclasses.dataclass
class PairedImage(Condition):
    """Float data has a `mean` and a `std` for each channel, and bytes have none."""

    shape: list[int]
    mean: list[float]
    std: list[float]

    def parse(self, name: str, given: Any) -> np.ndarray:
        if self.mean:
            values = batch_of(name, given, self.source_shape(), np.asarray).astype(np.float32)
            return with_constants(name, values, self.mean, self.std)
        return byte_images(given, self.source_shape())

    def source_shape(self) -> tuple[int, ...]:
        return tuple(self.shape)

    def scaled(self, images: np.ndarray) -> np.ndarray:
        return (images - np.array(self.mean or 127.5)) / np.array(self.std or 127.5)

    def encode(self, given: Arrays, pipeline: Any) -> np.ndarray:
        return with_presence(self.scaled(given["source"]))


class KnownPixels(PairedImage):
    """Inpainting: it samples where the mask is white."""

    def parse(self, name: str, given: Any) -> np.ndarray:
        if name == "mask":
            return inpainting_masks(given, tuple(self.shape[:2]))
        return super().parse(name, given)

    def encode(self, given: Arrays, pipeline: Any) -> np.ndarray:
        return np.where(given["mask"], 0, super().encode(given, pipeline))

    def impose(self, images: np.ndarray, given: Arrays) -> np.ndarray:
        return np.where(given["mask"], images, given["source"])


@dataclasses.dataclass
class LowResolution(PairedImage):
    """Unless it was trained with `noise`, each block of a sample gets its small pixel's mean."""

    factor: int
    noise: float

    def source_shape(self) -> tuple[int, ...]:
        return self.shape[0] // self.factor, self.shape[1] // self.factor, self.shape[2]

    def encode(self, given: Arrays, pipeline: Any) -> np.ndarray:
        down, across = map(self.bicubic, self.source_shape()[:2])
        planes = np.moveaxis(self.scaled(given["source"]), -1, 1)
        return with_presence(np.moveaxis(down @ planes @ across.T, 1, -1))

    def bicubic(self, side: int) -> np.ndarray:
        """Returns the matrix that enlarges one axis."""
        identity = Image.fromarray(np.eye(side, dtype=np.float32))
        return np.asarray(identity.resize((side, side * self.factor), Image.Resampling.BICUBIC))

    def impose(self, images: np.ndarray, given: Arrays) -> np.ndarray:
        if self.noise:
            return images
        rows, columns, channels = self.source_shape()
        blocks = images.reshape(-1, rows, self.factor, columns, self.factor, channels)
        blocks = blocks if self.mean else np.rint(blocks)
        means = blocks.mean(axis=(2, 4), dtype=np.float64, keepdims=True)
        return (blocks + (given["source"][:, :, None, :, None] - means)).reshape(images.shape)


@dataclasses.dataclass
class ClassMap(Condition):
    """`ids` holds the value in a mask that each channel stands for."""

    shape: list[int]
    ids: list[int]

    def parse(self, name: str, given: Any) -> np.ndarray:
        values = batch_of(name, given, tuple(self.shape), class_ids)
        if len(unknown := np.setdiff1d(values, self.ids)):
            raise ValueError(f"The class map holds {unknown[0]}. The classes are {self.ids}.")
        return values

    def encode(self, given: Arrays, pipeline: Any) -> np.ndarray:
        return given["mask"][..., None] == np.array(self.ids)


@dataclasses.dataclass
class Vector(Condition):
    mean: list[float]
    std: list[float]
    columns: list[str] = dataclasses.field(default_factory=list)

    def parse(self, name: str, given: Any) -> np.ndarray:
        if self.columns and hasattr(given, "keys"):  # A mapping or a data frame.
            if not set(self.columns) <= set(given.keys()):
                raise ValueError(f"`vectors` needs the columns {self.columns}.")
            given = np.stack(np.broadcast_arrays(*(given[key] for key in self.columns)), axis=-1)
        values = batch_of(name, [given], (len(self.mean),), np.asarray).astype(np.float64)
        return with_constants(name, values, self.mean, self.std)

    def encode(self, given: Arrays, pipeline: Any) -> np.ndarray:
        return with_presence((given["vectors"] - np.array(self.mean)) / np.array(self.std))


@dataclasses.dataclass
class Text(Condition):
    """A T5's tokens. The last channel marks those that are not padding."""

    max_tokens: int
    width: int

    def parse(self, name: str, given: Any) -> np.ndarray:
        tidied = [" ".join(unicodedata.normalize("NFC", t).split()) for t in texts(name, given)]
        return np.array(tidied, object)

    def check_length(self, prompts: np.ndarray, tokenizer: Any) -> None:
        for text in prompts:
            if len(tokenizer(text).input_ids) > self.max_tokens:
                raise ValueError(
                    f"The prompt {text[:60]!r} is longer than the model's {self.max_tokens} "
                    "tokens. Shorten it, or pass cut_prompts=True."
                )

    def encode(self, given: Arrays, pipeline: Any) -> np.ndarray:
        encoded = np.zeros((len(given["prompt"]), self.max_tokens, self.width + 1), np.float32)
        for text in set(given["prompt"]) - {""}:
            *ids, end = pipeline.tokenizer(text).input_ids
            ids = [*ids[: self.max_tokens - 1], end]
            output = pipeline.text_encoder(torch.tensor([ids], device=pipeline.text_encoder.device))
            # In training they were rounded to float16 too.
            tokens = output.last_hidden_state[0].half().cpu().numpy()
            encoded[given["prompt"] == text, : len(ids)] = with_presence(tokens)
        return encoded


CONDITIONS = {
    "paired_image": PairedImage,
    "known_pixels": KnownPixels,
    "low_resolution": LowResolution,
    "class_map": ClassMap,
    "vector": Vector,
    "text": Text,
}
