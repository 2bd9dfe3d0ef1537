"""What a model is told besides its class."""

import dataclasses
import unicodedata
import warnings
from typing import Any

import numpy as np
import torch
from PIL import Image

from .inputs import batch_of, byte_images, masks, texts

# A condition has `inputs`, which are arguments of the pipeline. `parse` checks one of them, and
# `encode` turns them into the network's input, channels last. Zeros there mean nothing is known.
Arrays = dict[str, np.ndarray]


def with_presence(values: np.ndarray) -> np.ndarray:
    """Appends a 1, which tells an input of zeros from no input."""
    return np.concatenate([values, np.ones_like(values[..., :1])], axis=-1)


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
            return batch_of(name, given, self.source_shape(), np.asarray).astype(np.float32)
        return byte_images(given, self.source_shape())

    def source_shape(self) -> tuple[int, ...]:
        return tuple(self.shape)

    def scaled(self, images: np.ndarray) -> np.ndarray:
        return (images - np.array(self.mean or 127.5)) / np.array(self.std or 127.5)

    def encode(self, given: Arrays, pipeline: Any) -> np.ndarray:
        return with_presence(self.scaled(given["source"]))


class KnownPixels(PairedImage):
    """Inpainting: it draws where the mask is not zero."""

    def parse(self, name: str, given: Any) -> np.ndarray:
        if name == "mask":
            return masks(given, tuple(self.shape[:2]), are_classes=False)[..., None] != 0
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
        values = masks(given, tuple(self.shape), are_classes=True)
        if len(unknown := np.setdiff1d(values, self.ids)):
            raise ValueError(f"The class map holds {unknown[0]}. The classes are {self.ids}.")
        return values

    def encode(self, given: Arrays, pipeline: Any) -> np.ndarray:
        return given["mask"][..., None] == np.array(self.ids)


@dataclasses.dataclass
class Vector(Condition):
    mean: list[float]
    std: list[float]

    def parse(self, name: str, given: Any) -> np.ndarray:
        return batch_of(name, [given], (len(self.mean),), np.asarray)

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

    def encode(self, given: Arrays, pipeline: Any) -> np.ndarray:
        encoded = np.zeros((len(given["prompt"]), self.max_tokens, self.width + 1), np.float32)
        for text in set(given["prompt"]) - {""}:
            *ids, end = pipeline.tokenizer(text).input_ids
            if len(ids) >= self.max_tokens:
                warnings.warn(f"{text[:60]!r} is cut at {self.max_tokens} tokens.", stacklevel=1)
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
