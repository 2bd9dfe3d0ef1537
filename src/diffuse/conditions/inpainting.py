"""Inpainting: the model sees the part of the image that lies outside a mask."""

import dataclasses
from typing import Self

import numpy as np
from PIL import Image, ImageDraw

from diffuse.conditions.images import ImageCondition, with_presence
from diffuse.conditions.protocol import Arrays, Randoms, Survey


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
        return np.where(given["mask"][..., None], 0, with_presence(self._scaled(given["source"])))

    def impose(self, images: np.ndarray, given: Arrays) -> np.ndarray:
        return np.where(given["mask"][..., None], images, given["source"])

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
