"""A few numbers for each image, such as the parameters of a simulation."""

import dataclasses
from typing import Self

import numpy as np

from diffuse.conditions.images import with_presence
from diffuse.conditions.protocol import Arrays, Condition, Randoms, Survey
from diffuse.errors import UserError


@dataclasses.dataclass(frozen=True, kw_only=True)
class Vector(Condition):
    """Users give it in the data's own units.

    Attributes:
        optional: Leaves the condition out if the data has no vectors.
        mean, std: They standardise each number. Unless set, the trainer fills them from the data.
    """

    name, fields, inputs = "vector", ("vector",), ("vectors",)
    dropout: float = 0.1
    optional: bool = False
    mean: tuple[float, ...] = ()
    std: tuple[float, ...] = ()

    def for_data(self, data: Survey) -> Self | None:
        if (example := data.example("vector")) is not None:
            mean, std = (self.mean, self.std) if self.mean else data.moments("vector")
            if not len(example) == len(mean) == len(std):
                raise UserError(
                    f"The vectors of {data.name} have {len(example)} numbers, and the model's have "
                    f"{len(mean)}. Give data with the same columns."
                )
            return dataclasses.replace(self, mean=mean, std=std)
        if self.optional:
            return None
        raise UserError(
            f"{data.name} has no vectors. Save them under `vectors` in a .npz, or name a table's "
            "columns in train_ds.vector_columns."
        )

    def from_data(self, batch: Arrays, randoms: Randoms) -> Arrays:
        return {"vectors": batch["vector"]}

    def input_shape(self, name: str) -> tuple[int, ...]:
        return (len(self.mean),)

    def encode(self, given: Arrays) -> np.ndarray:
        return with_presence((given["vectors"] - np.array(self.mean)) / np.array(self.std))
