"""What a model is told besides its class."""

import dataclasses
import unicodedata
from typing import Any

import numpy as np
import torch
from PIL import Image

from .inputs import batch_of, byte_images, class_ids, inpainting_masks, texts

# A condition has `inputs`, which are arguments of the pipeline. `parse` checks one of them, and
# `encode` turns them into the network's input, channels last. Zeros there mean nothing is known.
Arrays = dict[str, np.ndarray]


def with_presence(values: np.ndarray) -> np.ndarray:
    """Appends a 1, which tells an input of zeros from no input."""
    return np.concatenate([values, np.ones_like(values[..., :1])], axis=-1)


def with_constants(
    name: str, values: np.ndarray, mean: list[float], std: list[float]
) -> np.ndarray:
    """What never varied in training has a std of a millionth of itself."""
    for place, (centre, spread) in enumerate(zip(mean, std, strict=True)):
        is_constant = np.isclose(spread, 1e-6 * (abs(centre) or 1), rtol=1e-5, atol=0)
        if is_constant and (np.abs(values[..., place] - centre) > 10 * spread).any():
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
    """Inpainting: it draws where the mask is white."""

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
