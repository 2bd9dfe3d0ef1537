"""Super-resolution: the model sees a smaller copy of its image."""

import dataclasses
import functools
from typing import Self

import numpy as np
from PIL import Image

from diffuse.conditions.images import ImageCondition, as_dtype_of, with_presence
from diffuse.conditions.protocol import Arrays, Randoms, Survey
from diffuse.errors import UserError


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
        return with_presence(self._smoothly_enlarged(self._scaled(given["source"])))

    def disturbed(self, encoded: np.ndarray, randoms: Randoms) -> np.ndarray:
        if self.noise:
            shape = self.input_shape("source")
            noise = [r.normal(0, r.uniform(0, self.noise), shape) for r in randoms]
            encoded[..., :-1] += self._smoothly_enlarged(np.stack(noise))
        return encoded

    def impose(self, images: np.ndarray, given: Arrays) -> np.ndarray:
        if self.noise:
            return images
        return as_dtype_of(images, images + self._enlarged(given["source"] - self._shrunk(images)))

    def picture(self, given: Arrays) -> np.ndarray:
        return self._enlarged(given["source"])

    def _shrunk(self, images: np.ndarray) -> np.ndarray:
        rows, columns, channels = self.input_shape("source")
        blocks = images.reshape(len(images), rows, self.factor, columns, self.factor, channels)
        return blocks.mean(axis=2, dtype=np.float64).mean(axis=3)

    def _enlarged(self, small: np.ndarray) -> np.ndarray:
        return small.repeat(self.factor, axis=1).repeat(self.factor, axis=2)

    def _smoothly_enlarged(self, small: np.ndarray) -> np.ndarray:
        down, across = (_bicubic(side, self.factor) for side in small.shape[1:3])
        return np.moveaxis(down @ np.moveaxis(small, -1, 1) @ across.T, 1, -1)


@functools.cache
def _bicubic(side: int, factor: int) -> np.ndarray:
    """Returns the matrix that enlarges one axis."""
    identity = Image.fromarray(np.eye(side, dtype=np.float32))
    return np.asarray(identity.resize((side, side * factor), Image.Resampling.BICUBIC))
