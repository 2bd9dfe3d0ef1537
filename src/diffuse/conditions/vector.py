"""A few numbers for each image, such as the parameters of a simulation."""

import dataclasses
from collections.abc import Sequence
from typing import Self

import numpy as np

from diffuse.conditions.images import fitted_scale, standardised, with_presence
from diffuse.conditions.protocol import Arrays, Condition, Randoms, Survey
from diffuse.errors import UserError
from diffuse.pictures import Scale


@dataclasses.dataclass(frozen=True, kw_only=True)
class Vector(Condition):
    """Users give it in the data's own units.

    Attributes:
        optional: Leaves the condition out if the data has no vectors.
        mean, std: They standardise each number. Unless set, the trainer fills them from the data.
        columns: The name of each number, if the data had names. The trainer fills them in.
    """

    name, fields, inputs = "vector", ("vector",), ("vectors",)
    role = "modulation"
    dropout: float = 0.1
    optional: bool = False
    mean: tuple[float, ...] = ()
    std: tuple[float, ...] = ()
    columns: tuple[str, ...] = dataclasses.field(default=(), compare=False)
    # Where the training data has each number. `model.json` does not keep it.
    _order: tuple[int, ...] = dataclasses.field(default=(), init=False, compare=False, repr=False)

    def for_data(self, data: Survey) -> Self | None:
        if (example := data.example("vector")) is None:
            if self.optional:
                return None
            raise UserError(
                f"{data.name} has no vectors. Save them under `vectors` in a .npz, or name a "
                f"table's columns, as in train_ds.vector_columns={self.columns or ('a', 'b')}."
            )
        if self.mean and not len(example) == len(self.mean) == len(self.std):
            raise UserError(
                f"The vectors of {data.name} have {len(example)} numbers, and the model's have "
                f"{len(self.mean)}. Give data with the same columns."
            )
        if len(data.vector_columns) not in (0, len(example)):
            raise UserError(
                f"train_ds.vector_columns must name each of the {len(example)} numbers in the "
                f"vectors of {data.name}."
            )
        order = self.places_in(data.vector_columns)
        base = Scale(self.mean, self.std) if self.mean else None
        mean, std = fitted_scale(base, data, "vector", order)
        columns = self.columns or data.vector_columns
        fitted = dataclasses.replace(self, mean=mean, std=std, columns=columns)
        object.__setattr__(fitted, "_order", tuple(order))
        return fitted

    def places_in(self, names: Sequence[object]) -> list[int]:
        """Returns where each of its numbers is among those names. With none, it takes any."""
        if not (self.columns and names):
            return list(range(len(names)))
        places = {str(name).casefold(): place for place, name in enumerate(names)}
        places |= {str(name): place for place, name in enumerate(names)}
        found = [places.get(name, places.get(name.casefold(), -1)) for name in self.columns]
        if -1 in found:
            raise UserError(
                f"The model's vector is {','.join(self.columns)}, and the columns "
                f"{','.join(map(str, names))} lack {self.columns[found.index(-1)]!r}. Give them "
                "the model's names (vector_columns)."
            )
        return found

    def from_data(self, batch: Arrays, randoms: Randoms) -> Arrays:
        return {"vectors": batch["vector"][:, list(self._order) or slice(None)]}

    def input_shape(self, name: str) -> tuple[int, ...]:
        return (len(self.mean),)

    def parse(self, name: str, values: np.ndarray) -> np.ndarray:
        Scale(self.mean, self.std).check_constants(values, "The vector's number", self.columns)
        return values

    def encode(self, given: Arrays) -> np.ndarray:
        return with_presence(standardised(given["vectors"], Scale(self.mean, self.std)))
