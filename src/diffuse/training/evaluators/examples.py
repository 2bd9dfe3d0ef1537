"""Asks a model to draw some examples of the data, from their classes and conditions."""

import dataclasses
from typing import Self

import numpy as np

from diffuse.conditions.protocol import Arrays
from diffuse.data import Dataset
from diffuse.errors import UserError
from diffuse.models.description import Description
from diffuse.models.sample_request import SampleRequest
from diffuse.training.encoding import Encoding


def labels_for(model: Description, examples: Dataset, stored: np.ndarray) -> np.ndarray:
    """Gives the null class to examples that have no labels, as a held-out split may not."""
    if examples.info.class_names or not model.class_names:
        return stored
    if not model.network.null_class:
        raise UserError(
            f"The held-out split of {examples.info.name} has no labels, and this model needs one. "
            "Set train_ds.hold_out to keep some labelled examples out."
        )
    return np.full_like(stored, len(model.class_names))


@dataclasses.dataclass(frozen=True, eq=False)
class DataRequest(SampleRequest):
    """The examples repeat in turn. They are read a batch at a time, so memory stays flat."""

    examples: Dataset
    encoding: Encoding

    @classmethod
    def of(cls, model: Description, examples: Dataset, encoding: Encoding) -> Self:
        classes = examples.read(range(len(examples)), fields=["label"])["label"]
        classes = labels_for(model, examples, classes)
        return cls(model, classes.astype(np.int32), {}, examples, encoding)

    def inputs_at(self, rows: np.ndarray) -> Arrays:
        fields = {"label", *(field for c in self.model.conditions for field in c.fields)}
        stored = self.examples.read(rows % len(self.examples), fields=sorted(fields))
        # One at a time, so that a random mask follows from its row, whatever the batch size.
        each = [
            self.encoding.inputs({k: v[place, None] for k, v in stored.items()}, 0, int(row))
            for place, row in enumerate(rows)
        ]
        return {name: np.concatenate([one[name] for one in each]) for name in each[0]}

    def truth_at(self, rows: np.ndarray) -> np.ndarray:
        return self.examples.read(rows % len(self.examples), fields=["image"])["image"]
