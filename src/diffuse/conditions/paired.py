"""Image-to-image: the model sees the image that is paired with the one that it draws."""

import dataclasses

import numpy as np

from diffuse.conditions.images import ImageCondition, with_presence
from diffuse.conditions.protocol import Arrays, Randoms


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
