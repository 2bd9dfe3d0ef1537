"""A condition that is one number: each image's `temperature`, from an array or a table's column.

python kd_main.py --cfg=docs/examples/scalar_condition.py --cfg.aux.data=images.npz
diffuse sample runs/scalar_condition --allow_imports --input temperature=280,300 --out=grid.png
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Self

import numpy as np
from kauldron import konfig

from diffuse import conditions, load_config

with konfig.imports(lazy=True):
    import scalar_condition

Arrays = Mapping[str, np.ndarray]


@dataclasses.dataclass(frozen=True)
class Temperature(conditions.Condition):
    name, fields, inputs = "temperature", ("temperature",), ("temperature",)
    role = "modulation"
    dropout: float = 0.1
    lowest: float = 0.0
    highest: float = 1.0

    def for_data(self, data: conditions.Survey) -> Self:
        values = np.concatenate(list(data.batches("temperature")))
        return dataclasses.replace(self, lowest=float(values.min()), highest=float(values.max()))

    def from_data(self, batch: Arrays, randoms: Sequence[np.random.Generator]) -> Arrays:
        return {"temperature": batch["temperature"]}

    def input_shape(self, name: str) -> tuple[int, ...]:
        return ()

    def encode(self, given: Arrays) -> np.ndarray:
        """Maps the data's range to [-1, 1]."""
        return 2 * (given["temperature"] - self.lowest) / (self.highest - self.lowest) - 1

    def null(self) -> np.ndarray:
        """Zero is a temperature like any other, so "unknown" lies well outside the range."""
        return np.array(-4.0)


def get_config() -> konfig.ConfigDict:
    cfg = load_config("flow")
    cfg.model.conditions = (scalar_condition.Temperature(),)
    cfg.aux.guidance = 1.0
    return cfg
